"""One cache per kind of memory, shared by all communicators."""

import dataclasses
import os
import threading

from .. import _params
from .._device import HOST, Device
from .._device.base import Memory
from .cache import BucketCache
from .history import History, together

# A card with less than this share free counts as full.
_MARGIN = 1 / 16
_STEP = 128 << 20


class Pools:
    """A process's bucket caches, each made when its kind of memory is first used."""

    def __init__(self, settings: _params.Settings) -> None:
        self.settings = settings
        self._caches: dict[str, BucketCache] = {}
        self._unlimited: dict[str, BucketCache] = {}
        self.of(HOST.memory)

    def of(self, memory: Memory) -> BucketCache:
        cache = self._caches.get(memory.pool)
        return cache or self._caches.setdefault(memory.pool, BucketCache(memory, self.settings))

    def unlimited(self, memory: Memory) -> BucketCache:
        """The cache with no limit, for memory that stands in where the limit has run out."""
        cache = self._unlimited.get(memory.pool)
        return cache or self._unlimited.setdefault(
            memory.pool, BucketCache(memory, dataclasses.replace(self.settings, limit=None))
        )

    def managed(self, gpu: Device) -> BucketCache:
        return self.unlimited(gpu.managed if self.settings.oversubscribe else _BoundedManagedMemory(gpu))

    def empty(self) -> None:
        for cache in self._all():
            cache.empty()

    def stats(self, settle: bool = True) -> dict[str, dict[str, int]]:
        """Each pool's figures. Without `settle` it takes no lock, and an arena's dead arrays may count as live."""
        pools: dict[str, dict[str, int]] = {}
        for cache in self._all():
            _add(pools.setdefault(cache.memory.pool, {}), cache.stats() if settle else cache.ledger.stats())
        return pools

    def buckets(self) -> dict[str, dict[str, dict[str, int]]]:
        pools: dict[str, dict[str, dict[str, int]]] = {}
        for cache in self._all():
            buckets = pools.setdefault(cache.memory.pool, {})
            for name, figures in cache.buckets().items():
                total = buckets.setdefault(name, {})
                largest = max(total.get("block_bytes", 0), figures["block_bytes"])
                _add(total, figures)
                total["block_bytes"] = largest
        return pools

    def history(self) -> dict[str, list[list[float]]]:
        pools: dict[str, list[History]] = {}
        for cache in self._all():
            pools.setdefault(cache.memory.pool, []).append(cache.ledger.history)
        return {pool: [list(point) for point in together(each)] for pool, each in pools.items()}

    def _all(self) -> list[BucketCache]:
        return [*self._caches.values(), *self._unlimited.values()]


def _add(total: dict[str, int], figures: dict[str, int]) -> None:
    total.update({name: total.get(name, 0) + value for name, value in figures.items()})


class _BoundedManagedMemory(Memory):
    """Managed memory, but no more than the card has free: more can hang the GPU."""

    def __init__(self, gpu: Device) -> None:
        self.pool = gpu.managed.pool
        self._gpu = gpu

    def allocate(self, nbytes: int) -> int:
        self._check_room(nbytes)
        address = self._gpu.managed.allocate(nbytes)
        try:
            # The driver counts a page only once it is on the GPU. In steps, as other ranks may be doing the same.
            for start in range(0, nbytes, _STEP):
                self._check_room(nbytes - start)
                self._gpu.prefetch(address + start, min(_STEP, nbytes - start))
        except BaseException:
            self.free(address)
            raise
        return address

    def free(self, address: int) -> None:
        self._gpu.managed.free(address)

    def _check_room(self, nbytes: int) -> None:
        free, total = self._gpu.free_and_total()
        if nbytes > (room := max(0, free - int(total * _MARGIN))):
            raise MemoryError(f"the GPU has room for {room}, and allocator_devicebucket_oversubscribe is false")


_default: Pools | None = None
_lock = threading.Lock()


def default() -> Pools:
    """The pools that this process's parameters describe."""
    global _default
    with _lock:
        if _default is None:
            _default = Pools(_params.current().settings)
        return _default


def _start_afresh() -> None:
    """A forked child shares the host blocks of its parent, which will use the idle ones again."""
    global _default, _lock
    _default, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_start_afresh)
