"""The public functions that need no communicator."""

from typing import Any

from . import _stats
from ._accelerator import mappings
from ._memory import pools

STATS_VERSION = 1


def stats() -> dict[str, Any]:
    """Return this rank's counters as a plain dict, ready for JSON.

    ``pools`` has the cache's figures for each pool, ``calls`` the count and bytes of each method on each
    transport, and ``fallbacks`` each reason why a call left the transport it would have taken.
    """
    return {
        "version": STATS_VERSION,
        "pools": pools.default().stats(),
        "calls": _stats.calls(),
        "fallbacks": _stats.fallbacks(),
    }


def empty_cache() -> None:
    """Give back all the memory that this rank can without waiting for another.

    That is its idle blocks, those of its scopes and workspaces, and its mappings of other ranks' memory. Device
    scratch that another rank still has mapped follows at the next large collective on the communicator that used it,
    or when that is freed.
    """
    mappings.close_all_idle()
    pools.default().empty()
