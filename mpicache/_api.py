"""The public functions that need no communicator."""

from typing import Any

from ._memory import figures, pools, registration


def stats() -> dict[str, Any]:
    """Return this rank's counters as a plain dict, ready for JSON.

    ``pools`` has the cache's figures for each pool, ``calls`` the count and bytes of each method on each
    transport, and ``fallbacks`` each reason why a call left the transport it would have taken. ``refusals`` has the
    largest need that each pool's limit refused. ``buckets`` divides a pool's figures by size class, and ``history``
    has the bytes that it held over time. ``last_calls`` lists the latest collectives, and ``libraries`` the known
    libraries that are imported. If calls are timed, ``seconds``, ``waited_seconds`` and ``pickling_seconds`` are
    filled, ``traffic`` divides the bytes among device arrays, host arrays and pickles, and ``used_gpu`` says whether
    the program has used a GPU.
    """
    return figures.collect()


def empty_cache() -> None:
    """Give back all the memory that this rank can without waiting for another.

    That is its idle blocks, those of its scopes and workspaces, and its mappings of other ranks' memory. Device
    scratch that another rank still has mapped follows at the next large collective on the communicator that used it,
    or when that is freed.
    """
    registration.close_all_idle()
    pools.default().empty()
