"""`cached` and `uncached`: which allocator a thread's CuPy arrays come from."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

from .. import _device
from .._core import native
from .._device import Device
from .._errors import ClosedError, OutOfMemoryError, ReentryError
from . import leases, pools
from .arena import Arena

# Arrays under this size get blocks of their own, so that a loss which the loop keeps cannot pin a large one.
_SMALL = 1 << 20

_Allocator = Callable[[int], Any]
_Arenas = dict[tuple[Device, int, bool], Arena]

_unowned: list[_Arenas] = []
"""The arenas of scopes that were dropped without being closed. The next scope takes them over."""


class _Thread(threading.local):
    """The scopes that a thread has entered, innermost last."""

    def __init__(self) -> None:
        self.entered: list[contextlib.AbstractContextManager[None]] = []
        self.outside: _Allocator
        """What CuPy used when the outermost scope was entered."""

    def enter(self, allocator: _Allocator | None) -> None:
        """Switch CuPy to this allocator, or to `outside` for None."""
        switch: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if _device.has_gpu():
            frontend = _device.frontend()
            if not self.entered:
                self.outside = frontend.allocator()
            switch = frontend.using(allocator or self.outside)
        switch.__enter__()
        self.entered.append(switch)

    def leave(self) -> None:
        self.entered.pop().__exit__(None, None, None)


_thread = _Thread()


class Scope:
    """What `cached` returns: a CuPy allocator with two arenas for each stream, for small and for large arrays."""

    def __init__(self) -> None:
        self._arenas: _Arenas = {}
        self._found: dict[int, Arena] = {}
        self._closed = False
        self._lock = threading.RLock()
        self._pools = pools.default()
        if _device.has_gpu():
            self._frontend = _device.frontend()

    def __enter__(self) -> Self:
        if self._closed:
            raise ClosedError("this scope is closed: make another with mpicache.cached()")
        allocator: _Allocator = self._allocate
        if native and _device.has_gpu():
            allocator = native.Allocator(allocator, self._small_arena, self._found, _SMALL, *self._frontend.locators)
        _thread.enter(allocator)
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        _thread.leave()
        for arena in list(self._arenas.values()) if kind else ():
            arena.ledger.guard.run_or_leave(arena.evict)

    def close(self) -> None:
        """Give the memory back to the driver. Arrays that are alive stay valid, and their blocks follow them."""
        with self._lock:
            self._closed = True
            arenas, self._arenas = self._arenas, {}
            self._found.clear()
        for arena in arenas.values():
            arena.ledger.guard.run_or_leave(arena.limit_idle, 0)

    def __del__(self) -> None:
        # Watching the small arrays too would slow a loop that makes a scope, and keeps a loss, in every step.
        for (_, _, small), arena in self._arenas.items():
            if not small:
                arena.ledger.guard.soon(arena.limit_idle, self._pools.settings.max_idle_size)
        if self._arenas:
            _unowned.append(self._arenas)

    def _allocate(self, nbytes: int) -> Any:
        gpu, stream = self._frontend.current()
        key = (gpu, stream, nbytes < _SMALL)
        arena = self._arenas.get(key) or self._add_arena(key)
        if not (arena and nbytes):
            return _thread.outside(nbytes)
        try:
            return self._frontend.pointer(gpu, arena.allocate(nbytes), nbytes)
        except ReentryError:
            return _thread.outside(nbytes)
        except OutOfMemoryError as error:
            shortage = str(error)
        try:
            lease = leases.spill(self._pools, nbytes, leases.UserStream(gpu, stream), shortage, arena.allocate)
        except OutOfMemoryError as error:
            raise self._frontend.OutOfMemoryError(error) from None
        return self._frontend.pointer(gpu, lease, nbytes)

    def _small_arena(self) -> Arena | None:
        return self._arenas.get((*self._frontend.current(), True))

    def _add_arena(self, key: tuple[Device, int, bool]) -> Arena | None:
        gpu, stream, small = key
        with self._lock:
            if self._closed:
                return None
            if not self._arenas:
                with contextlib.suppress(IndexError):
                    self._arenas = _unowned.pop()
                for arena in self._arenas.values():
                    arena.ledger.guard.soon(arena.limit_idle, None)
            if key not in self._arenas:
                arena = Arena(self._pools.of(gpu.memory).ledger, gpu, stream)
                for (other_gpu, _, other_small), other in self._arenas.items():
                    if (other_gpu, other_small) == (gpu, small):
                        arena.siblings = other.siblings
                arena.siblings.append(arena)
                self._arenas[key] = arena
            return self._arenas[key]


def cached() -> Scope:
    """Return a scope inside which this thread's CuPy arrays come from the cache.

    Enter it with ``with`` any number of times, and ``close()`` it to give its memory back.
    Without a GPU it does nothing.
    """
    return Scope()


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    """Inside this, CuPy allocates as it did outside every `cached` scope."""
    _thread.enter(None)
    try:
        yield
    finally:
        _thread.leave()
