"""What ``stats()`` returns and a statistics file holds: the pools' figures, joined to those of the calls."""

from typing import Any

from .._diagnostics import counters, flight_recorder, statistics
from . import history, pools


def record_at_exit() -> None:
    """Have statistics written at exit, if the parameters ask. Call it again once MPI, which knows the rank, runs."""
    statistics.start(collect, history.now)


def collect(settle: bool = True) -> dict[str, Any]:
    """This rank's figures. Without `settle` it waits for no lock, and an arena's dead arrays may count as live."""
    cache = pools.default()
    timed = cache.settings.stats_dir is not None or cache.settings.stats_summary
    return {
        "version": statistics.VERSION,
        "pools": cache.stats(settle),
        "calls": counters.calls(),
        "fallbacks": counters.fallbacks(),
        "refusals": counters.refusals(),
        "buckets": cache.buckets(),
        "history": cache.history(),
        "seconds": counters.seconds(),
        "waited_seconds": max(0.0, counters.clocks.collectives - counters.clocks.own_kernels) if timed else None,
        "last_calls": flight_recorder.last_calls(),
    }
