"""What ``stats()`` returns."""

from typing import Any

from .. import _journal, _stats
from .._memory import pools

VERSION = 1


def collect(settle: bool = True) -> dict[str, Any]:
    """`settle` is that of `Pools.stats`."""
    cache = pools.default()
    timed = cache.settings.stats_dir is not None or cache.settings.stats_summary
    return {
        "version": VERSION,
        "pools": cache.stats(settle),
        "calls": _stats.calls(),
        "fallbacks": _stats.fallbacks(),
        "buckets": cache.buckets(),
        "history": cache.history(),
        "seconds": _stats.seconds(),
        "waited_seconds": max(0.0, _stats.clocks.collectives - _stats.clocks.own_kernels) if timed else None,
        "last_calls": _journal.last_calls(),
    }
