"""`workspace`: temporary arrays from a stream's arena."""

import functools
from typing import Any, Self

from .. import _device
from .._device import HOST, Device
from .._errors import ClosedError
from . import arrays, pools
from .growing import GrowingArena
from .leases import UserStream
from .ledger import Ledger

_arenas: dict[tuple[Ledger, int], GrowingArena] = {}


class Workspace:
    """What `workspace` returns: a source of temporary arrays for one stream."""

    def __init__(self, stream: Any, memory: str | None) -> None:
        if isinstance(stream, str):
            raise TypeError(f"stream must be a CUDA stream, not {stream!r}. The kind of memory is a keyword")
        if memory is None:
            memory = "host" if stream is None and not _device.has_gpu() else "device"
        arrays.check_kind(memory, ("device", "host"))
        if memory == "host" and stream is not None:
            raise ValueError("a workspace in host memory has no stream")
        self._on_host, self._stream = memory == "host", stream
        self._closed = False
        self._where()

    def empty(self, shape: Any, dtype: Any = float) -> Any:
        """Return an uninitialized array. Its memory is free for the next one as soon as it is dropped."""
        self._check_open()
        layout, (place, key) = arrays.layout(shape, dtype), self._where()
        ledger = pools.default().of(place.memory).ledger
        arena = _arenas.get((ledger, key)) or _arenas.setdefault((ledger, key), GrowingArena(ledger, place, key))
        if self._on_host:
            return arrays.on_host(layout, arena.allocate)
        stream = UserStream(place, key)
        return arrays.on_gpu(layout, stream, functools.partial(arrays.spilling, stream, arena.allocate))

    def close(self) -> None:
        """Hand out no more arrays. Those that are alive stay valid, and the arena keeps its memory."""
        self._closed = True

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _where(self) -> tuple[Device, int]:
        """The device and the stream's key. With no stream of its own, a workspace follows the current one."""
        return (HOST, 0) if self._on_host else _device.frontend().identify(self._stream)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("this workspace is closed: make another with mpicache.workspace()")


def workspace(stream: Any = None, *, memory: str | None = None) -> Workspace:
    """Return a context manager whose ``empty`` gives temporary arrays for work on `stream`, or on the current one.

    ``memory`` is ``"device"`` for CuPy arrays or ``"host"`` for NumPy arrays. The default is the GPU, if there is one.
    """
    return Workspace(stream, memory)
