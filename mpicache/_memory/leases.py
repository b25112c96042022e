"""Memory for the user's arrays: where it comes from, and what stands in when a GPU's has run out."""

import gc
import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

from .._accelerator import Accelerator
from .._errors import OutOfMemoryError
from .._log import log
from .cache import BucketCache
from .pools import Pools


class Lease(Protocol):
    """The memory is the holder's for as long as this lives."""

    address: int


class UserStream(NamedTuple):
    """One of the user's streams, as a cache sees it. An event at every free would cost more than the allocation does,
    so a block that changes streams waits for the whole device instead."""

    gpu: Accelerator
    key: object

    def record(self) -> "UserStream":
        return self

    def synchronize(self) -> None:
        self.gpu.wait(None)


class Block:
    """A whole block of a cache, which goes back when this dies."""

    __slots__ = ("_cache", "_stream", "address")

    def __init__(self, cache: BucketCache, address: int, stream: UserStream | None) -> None:
        self._cache, self.address, self._stream = cache, address, stream

    def __del__(self) -> None:
        self._cache.drop(self.address, self._stream)


def block(cache: BucketCache, nbytes: int, stream: UserStream | None) -> Block:
    return Block(cache, cache.allocate(nbytes, stream), stream)


def managed(pools: Pools, nbytes: int, stream: UserStream) -> Block:
    cache = pools.managed(stream.gpu)
    lease = block(cache, nbytes, stream)
    # Advice outlives the array that asked for it.
    stream.gpu.advise(lease.address, cache.size_class(nbytes), False)
    return lease


def instead(pools: Pools, nbytes: int, stream: UserStream, shortage: str, retry: Callable[[int], Lease]) -> Lease:
    """For a request that `retry` has just failed to meet from device memory."""
    spill = pools.settings.spill
    if spill == "raise":
        # Dead arrays may be waiting in reference cycles.
        gc.collect()
        return retry(nbytes)
    lease = None
    if spill == "managed":
        try:
            lease = managed(pools, nbytes, stream)
        except OutOfMemoryError as error:
            spill, shortage = "pinned", f"{shortage}; and {error}"
    lease = lease or block(pools.unlimited(stream.gpu.staging), nbytes, stream)
    ledger = pools.of(stream.gpu.memory).ledger
    if ledger.guard.run(ledger.count_spill) == 1:
        log(logging.WARNING, f"arrays spill to {spill} memory, which is slower: {shortage}. stats() counts the spills")
    return lease
