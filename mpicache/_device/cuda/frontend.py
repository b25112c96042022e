"""CuPy as the user meets it: the current GPU and stream, its allocator, and arrays on memory of ours."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from ... import _errors
from ..base import Device
from . import libnccl

_PER_THREAD = cupy.cuda.runtime.streamPerThread  # Another stream in every thread.
_ordinal, _stream, _pointer = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream, cupy.cuda.MemoryPointer


class Leased(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """Memory of ours under a CuPy array. Unlike other unowned memory, it cannot be freed under the array."""

    __slots__ = ()
    leased = True


def _key(handle: int) -> int:
    return -threading.get_ident() if handle == _PER_THREAD else handle


class Frontend:
    """All that the layers above ask of CuPy.

    A stream's key is its handle, or a negative number for a thread's own default stream.
    """

    class OutOfMemoryError(_errors.OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
        """The error that our allocator raises. It is CuPy's too, which programs and CuPy itself catch."""

        __init__, __reduce__ = MemoryError.__init__, MemoryError.__reduce__

    locators = _ordinal, _stream
    """For the compiled allocator: the functions that give this thread's GPU, and its stream object on one."""

    def __init__(self, gpu: Callable[[int], Device]) -> None:
        self._gpu = gpu

    def current(self) -> tuple[Device, int]:
        """This thread's GPU, and the key of its stream."""
        ordinal = _ordinal()
        handle = _stream(ordinal).ptr
        return self._gpu(ordinal), _key(handle) if handle else 0

    def identify(self, stream: Any) -> tuple[Device, int]:
        """The GPU and key of a stream, or of the current one for None."""
        if stream is None:
            return self.current()
        device, handle = self.queue_of(stream)
        return device, _key(handle)

    def count(self) -> int:
        """How many GPUs this process can see."""
        return int(cupy.cuda.runtime.getDeviceCount())

    def select(self, ordinal: int) -> None:
        cupy.cuda.Device(ordinal).use()

    def queue_of(self, stream: Any) -> tuple[Device, int]:
        """The GPU and the handle of a stream that has the CUDA stream protocol."""
        if not hasattr(stream, "__cuda_stream__"):
            raise TypeError(f"stream must be a CUDA stream, such as cupy.cuda.Stream(), not {type(stream).__name__}")
        ordinal = getattr(stream, "device_id", getattr(stream, "device_index", -1))
        return self._gpu(_ordinal() if ordinal < 0 else ordinal), stream.__cuda_stream__()[1]

    def nccl(self) -> libnccl.Library:
        """The NCCL that CuPy loads. Raises ImportError if it finds none, or one that is too old."""
        from cupy.cuda import nccl

        if not nccl.available:
            raise ImportError("CuPy finds no NCCL")
        # The name stands for the copy that is loaded, wherever CuPy found it.
        return libnccl.Library(ctypes.CDLL("libnccl.so.2"))

    def nvtx(self) -> Any:
        """CuPy's NVTX binding. Raises ImportError if it has none."""
        from cupy.cuda import nvtx

        if not nvtx.available:
            raise ImportError("CuPy was built without NVTX")
        return nvtx

    def allocator(self) -> Callable[[int], Any]:
        allocator: Callable[[int], Any] = cupy.cuda.get_allocator()
        return allocator

    def using(self, allocator: Callable[[int], Any]) -> contextlib.AbstractContextManager[None]:
        """A context in which this thread's CuPy arrays come from `allocator`."""
        switch: contextlib.AbstractContextManager[None] = cupy.cuda.using_allocator(allocator)
        return switch

    def pointer(self, owner: Device, lease: tuple[int, object], nbytes: int) -> Any:
        """A CuPy pointer, as an allocator returns, to a lease: an address and an object that must stay alive."""
        return _pointer(Leased(lease[0], nbytes, lease[1], owner.ordinal), 0)

    @staticmethod
    @functools.cache
    def check_type(dtype: np.dtype[Any]) -> None:
        """Raises if CuPy has no arrays of this type."""
        cupy.ndarray(0, dtype)

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], pointer: Any, order: str) -> Any:
        return cupy.ndarray(shape, dtype, pointer, None, order)

    def is_array(self, data: object) -> bool:
        return isinstance(data, np.ndarray | cupy.ndarray) and not np.ma.isMaskedArray(data)

    def fill(self, target: Any, source: Any) -> None:
        """Copy `source` into `target`, after all work on the source's GPU, and wait for the copy."""
        if isinstance(source, np.ndarray):
            target.set(np.asarray(source, target.dtype, order="C" if target.flags.c_contiguous else "F"))
        else:
            source.device.synchronize()
            cupy.copyto(target, source)
        _stream().synchronize()

    def sparse_like(self, matrix: Any) -> Any:
        """An empty CuPy matrix of the same format, shape and type."""
        import cupyx.scipy.sparse

        # In a sparse array, as opposed to a matrix, * is elementwise.
        name = f"{matrix.format}_{'array' if type(matrix).__name__.endswith('_array') else 'matrix'}"
        if not hasattr(cupyx.scipy.sparse, name):
            raise TypeError(f"this CuPy has no {name}: pass a {matrix.format}_matrix")
        # Its row pointers are about to be replaced, so no pool should keep them.
        with cupy.cuda.using_allocator(None):
            return getattr(cupyx.scipy.sparse, name)(matrix.shape, dtype=matrix.dtype)
