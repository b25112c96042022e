"""What ``stats()`` returns and a statistics file holds: the pools' figures, joined to those of the calls."""

from typing import Any

from .. import _device
from .._diagnostics import counters, flight_recorder, libraries, statistics, traffic
from . import history, pools


def record_at_exit() -> None:
    """Have statistics written at exit, if the parameters ask. Call it again once MPI, which knows the rank, runs."""
    statistics.start(collect, history.now)


def collect(settle: bool = True) -> dict[str, Any]:
    """This rank's figures. Without `settle` it waits for no lock, and an arena's dead arrays may count as live."""
    cache = pools.default()
    timed = cache.settings.is_timed
    held, calls = cache.stats(settle), counters.calls()
    return {
        "version": statistics.VERSION,
        "pools": held,
        "calls": calls,
        "fallbacks": counters.fallbacks(),
        "refusals": counters.refusals(),
        "buckets": cache.buckets(),
        "history": cache.history(),
        "seconds": counters.seconds(),
        "waited_seconds": max(0.0, counters.clocks.collectives - counters.clocks.own_kernels) if timed else None,
        "pickling_seconds": counters.pickling_seconds(),
        "last_calls": flight_recorder.last_calls(),
        "traffic": traffic.divide(calls) if timed else None,
        "used_gpu": _used_gpu(held) if timed else None,
        "libraries": [library.name for library in libraries.imported()],
    }


def _used_gpu(held: dict[str, Any]) -> bool:
    """A GPU's pools serve only the program's arrays, and the calls on them."""
    on_gpus = (pool for name, pool in held.items() if name.startswith(("device:", "managed:")))
    return any(pool["misses"] for pool in on_gpus) or _device.program_used_gpu()
