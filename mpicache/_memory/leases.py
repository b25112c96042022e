"""Memory for the user's arrays: where it comes from, and what stands in when a GPU's has run out."""

import gc
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._device import Device
from .._errors import OutOfMemoryError
from .._runtime.log import WARNING, log
from .cache import BucketCache
from .pools import Pools

Lease = tuple[int, object]
"""An address, and a token: the memory is its holder's for as long as that lives."""

# The cycle collector ignores NumPy arrays. An object that it knows would be finalized together with the user's own in a
# dead cycle, whose __del__ may yet use the memory.
new_token: Callable[[], object] = np.empty(0).view


class UserStream(NamedTuple):
    """One of the user's streams, as a cache sees it. It is its own event.

    An event at every free would cost more than the allocation, so a block that changes streams waits for the device.
    """

    gpu: Device
    key: object

    def record(self) -> "UserStream":
        return self

    def synchronize(self) -> None:
        self.gpu.wait(None)


def block(cache: BucketCache, nbytes: int, stream: UserStream | None) -> Lease:
    """Lease a whole block of a cache."""
    address, token = cache.allocate(nbytes, stream), new_token()
    weakref.finalize(token, cache.drop, address, stream).atexit = False
    return address, token


def managed(pools: Pools, nbytes: int, stream: UserStream) -> Lease:
    """Lease a block of managed memory."""
    cache = pools.managed(stream.gpu)
    lease = block(cache, nbytes, stream)
    # Advice outlives the array that asked for it.
    stream.gpu.advise(lease[0], cache.size_class(nbytes), False)
    return lease


def spill(pools: Pools, nbytes: int, stream: UserStream, shortage: str, retry: Callable[[int], Lease]) -> Lease:
    """Meet a request for which `retry` has just found no device memory, as the spill parameter says."""
    kind = pools.settings.spill
    if kind == "raise":
        # Dead arrays may be waiting in reference cycles.
        gc.collect()
        return retry(nbytes)
    lease = None
    if kind == "managed":
        try:
            lease = managed(pools, nbytes, stream)
        except OutOfMemoryError as error:
            kind, shortage = "pinned", f"{shortage}; and {error}"
    lease = lease or block(pools.unlimited(stream.gpu.staging), nbytes, stream)
    ledger = pools.of(stream.gpu.memory).ledger
    if ledger.guard.run(ledger.count_spill) == 1:
        log(WARNING, f"arrays spill to {kind} memory, which is slower: {shortage}. stats() counts the spills")
    return lease
