"""What ``stats()`` returns."""

from typing import Any

from .._memory import pools
from . import counters, flight_recorder

VERSION = 1


def collect(settle: bool = True) -> dict[str, Any]:
    """`settle` is that of `Pools.stats`."""
    cache = pools.default()
    timed = cache.settings.stats_dir is not None or cache.settings.stats_summary
    return {
        "version": VERSION,
        "pools": cache.stats(settle),
        "calls": counters.calls(),
        "fallbacks": counters.fallbacks(),
        "buckets": cache.buckets(),
        "history": cache.history(),
        "seconds": counters.seconds(),
        "waited_seconds": max(0.0, counters.clocks.collectives - counters.clocks.own_kernels) if timed else None,
        "last_calls": flight_recorder.last_calls(),
    }
