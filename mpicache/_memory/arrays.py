"""Arrays that live in the cache."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import _device
from .._device import HOST
from .._errors import OutOfMemoryError
from . import leases, pools
from .leases import Lease, UserStream

_KINDS = ("device", "pinned", "managed", "host")
_MAX_DIMENSIONS = 64


class Layout(NamedTuple):
    """The checked shape, type, size and order of an array that is to be made."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    order: str = "C"


def layout(shape: Any, dtype: Any) -> Layout:
    try:
        shape = tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)
    except TypeError:
        raise TypeError(f"a shape is an integer or a sequence of integers, not {shape!r}") from None
    dtype = np.dtype(dtype)
    if dtype.hasobject or not dtype.itemsize or dtype.shape:
        raise TypeError(f"the cache cannot hold arrays of type {dtype}")
    if shape and min(shape) < 0:
        raise ValueError(f"the shape {shape} has a negative length")
    nbytes = math.prod(shape) * dtype.itemsize
    if len(shape) > _MAX_DIMENSIONS or nbytes >> 62:
        raise ValueError(f"no array can have the shape {shape}")
    return Layout(shape, dtype, nbytes)


def check_kind(memory: object, kinds: tuple[str, ...]) -> None:
    if not isinstance(memory, str) or memory not in kinds:
        raise ValueError(f"memory must be one of {', '.join(map(repr, kinds))}, not {memory!r}")


class _Exposed:
    """Shows a lease's bytes to NumPy, and keeps the lease for as long as an array is based on it."""

    def __init__(self, lease: Lease, nbytes: int) -> None:
        self._lease = lease
        self.__array_interface__ = {"data": (lease[0], False), "shape": (nbytes,), "typestr": "|u1", "version": 3}


def on_host(layout: Layout, allocate: Callable[[int], Lease]) -> Any:
    """A NumPy array on memory from `allocate`."""
    if not layout.nbytes:
        return np.empty(layout.shape, layout.dtype)
    return np.ndarray(layout.shape, layout.dtype, np.asarray(_Exposed(allocate(layout.nbytes), layout.nbytes)))


def on_gpu(layout: Layout, stream: UserStream, allocate: Callable[[int], Lease]) -> Any:
    """A CuPy array on memory from `allocate`."""
    frontend = _device.frontend()
    frontend.check_type(layout.dtype)
    pointer = frontend.pointer(stream.gpu, allocate(layout.nbytes), layout.nbytes) if layout.nbytes else None
    return frontend.array(layout.shape, layout.dtype, pointer, layout.order)


def spilling(stream: UserStream, allocate: Callable[[int], Lease], nbytes: int) -> Lease:
    """Call `allocate`, and spill if the GPU's memory has run out."""
    try:
        return allocate(nbytes)
    except OutOfMemoryError as error:
        shortage = str(error)
    return leases.spill(pools.default(), nbytes, stream, shortage, allocate)


def current_stream() -> UserStream:
    return UserStream(*_device.frontend().current())


def empty(shape: Any, dtype: Any = float, memory: str = "device") -> Any:
    """Return an uninitialized array whose memory goes back to the cache when the array and its views are dropped.

    It is a CuPy array for ``"device"`` and ``"managed"`` memory, and a NumPy array for ``"pinned"`` and ``"host"``.
    """
    check_kind(memory, _KINDS)
    wanted, caches = layout(shape, dtype), pools.default()
    if memory == "host":
        return on_host(wanted, functools.partial(leases.block, caches.of(HOST.memory), stream=None))
    stream = current_stream()
    if memory == "managed":
        return on_gpu(wanted, stream, functools.partial(leases.managed, caches, stream=stream))
    if memory == "pinned":
        # The host writes it at once, while a copy may still be reading the last array. So no stream is its own.
        unique = stream._replace(key=object())
        return on_host(wanted, functools.partial(leases.block, caches.of(stream.gpu.staging), stream=unique))
    from_cache = functools.partial(leases.block, caches.of(stream.gpu.memory), stream=stream)
    return on_gpu(wanted, stream, functools.partial(spilling, stream, from_cache))
