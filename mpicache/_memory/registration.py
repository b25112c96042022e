"""The registration cache: peers' allocations that are mapped here, and ours that peers may have mapped."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable

from .._device import flags
from .._device.base import Device
from .._device.exports import AllocationId, Exports, IpcHandle
from .._runtime.log import DEBUG, log
from .._runtime.shutdown import Step, at_exit
from .cache import BucketCache

MAX_COUNT = 4096
_Key = tuple[Device, int, AllocationId]

_caches: "weakref.WeakSet[RegistrationCache]" = weakref.WeakSet()
_caches_lock = threading.Lock()
before_closing_idle: list[Callable[[], None]] = []
"""What closes mappings that belong to no communicator."""


class RegistrationCache:
    """The memory that one communicator's ranks share. Hold `lock` for as long as mapped addresses are in use."""

    def __init__(self, max_bytes: int) -> None:
        self.lock = threading.Lock()
        self.stale = False
        """Set when addresses given out earlier must no longer be used. Whoever holds such addresses clears it."""
        self.promised = False
        """A call that has let go of the lock half way still needs them."""
        self.overfull = False
        """More is mapped than may stay so between calls."""
        self.bases: dict[int, int] = {}
        """The compiled ring's own index of the mappings. It is emptied whenever one is closed."""
        self._max_bytes = max_bytes
        self._bytes = 0
        self._open: dict[_Key, tuple[int, int]] = {}
        self._exported: dict[AllocationId, Exports] = {}
        self._held: set[tuple[BucketCache, int]] = set()
        self.frees_seen: dict[Exports, int] = {}
        """The counts of freed allocations when `take_freed` last looked."""
        self._evictions: dict[BucketCache, int] = {}
        self._process = os.getpid()
        with _caches_lock:
            _caches.add(self)

    def export(self, device: Device, address: int, nbytes: int = 0) -> IpcHandle:
        """Offer memory to the peers. Once it has been freed, `take_freed` lists it for them to unmap.

        It needs no lock, nor does `take_freed`. `nbytes` is as in Exports.ipc_handle.
        """
        exports = device.exports
        if exports not in self.frees_seen:
            self.frees_seen = {**self.frees_seen, exports: exports.deaths()}
        ipc_handle = exports.ipc_handle(address, nbytes)
        self._exported[ipc_handle.allocation] = exports
        return ipc_handle

    def take_freed(self) -> list[AllocationId]:
        """The exported allocations that have been freed since the last time."""
        for exports, seen in self.frees_seen.items():
            if exports.deaths() != seen:
                break
        else:
            return []
        self.frees_seen.update({exports: exports.deaths() for exports in self.frees_seen})
        dead = [allocation for allocation, exports in self._exported.copy().items() if exports.is_dead(allocation)]
        return [allocation for allocation in dead if self._exported.pop(allocation, None)]

    def hold(self, cache: BucketCache, address: int) -> None:
        """Keep a block of scratch from being freed under the peers' mappings."""
        if (cache, address) not in self._held:
            self._evictions.setdefault(cache, cache.condemnations())
            self._held.add((cache, address))
            cache.hold(address)

    def holds_evicted(self) -> bool:
        """Whether a cache may be waiting to free a block that is held."""
        for cache, seen in self._evictions.copy().items():  # noqa: SIM110
            if cache.condemnations() != seen:
                return True
        return False

    def release_holds(self) -> None:
        self._evictions.clear()
        while self._held:
            cache, address = self._held.pop()
            cache.release(address)

    def map(self, device: Device, rank: int, ipc_handle: IpcHandle, nbytes: int) -> int:
        """Where `device` can reach the memory of an IPC handle from `rank`, of which it will use `nbytes`.

        Only whole allocations can be mapped, but just the bytes that are used count against the bound. A pool may cut a
        small array from a block of any size.
        """
        key = (device, rank, ipc_handle.allocation)
        if key not in self._open:
            try:
                base = device.open(ipc_handle.handle)
            except Exception:
                # Another communicator's mappings may fill the address space, or hold the old life of this range.
                close_all_idle()
                base = device.open(ipc_handle.handle)
            self._open[key] = base, 0
            log(DEBUG, f"mapped {ipc_handle.size} bytes of rank {rank}")
        base, before = self._open[key]
        self._open[key] = base, (used := min(ipc_handle.size, before + nbytes))
        self._bytes += used - before
        self.overfull = self._bytes > self._max_bytes or len(self._open) > MAX_COUNT
        return base + ipc_handle.offset

    def unmap(self, dead: set[tuple[int, AllocationId]]) -> None:
        """Close the mappings of these ranks' allocations."""
        for key in [key for key in self._open if key[1:] in dead]:
            self._close(key)

    def unmap_of(self, rank: int, is_dead: Callable[[AllocationId], bool]) -> None:
        self.unmap({key[1:] for key in self._open if key[1] == rank and is_dead(key[2])})

    def unmap_all(self) -> None:
        # A forked child has no share in its parent's CUDA context.
        for key in list(self._open) if self._process == os.getpid() else ():
            self.stale = True
            self._close(key)

    def _close(self, key: _Key) -> None:
        base, used = self._open.pop(key)
        self.bases.clear()
        self._bytes -= used
        self.overfull = self._bytes > self._max_bytes or len(self._open) > MAX_COUNT
        # A stream-ordered call returns before its kernel has run.
        flags.wait_for_calls(key[0])
        key[0].stream.synchronize()
        key[0].close(base)


def close_all_idle() -> None:
    """Close the mappings of every communicator that is not in a call."""
    for action in before_closing_idle:
        action()
    with _caches_lock:
        caches = list(_caches)
    for cache in caches:
        if cache.lock.acquire(blocking=False):
            try:
                if not cache.promised:
                    cache.unmap_all()
            finally:
                cache.lock.release()


def _close_before_cuda_shuts_down() -> None:
    # After a CUDA error, which the program has already seen, every close fails too.
    with contextlib.suppress(RuntimeError):
        close_all_idle()


at_exit(Step.MEMORY, _close_before_cuda_shuts_down)
