"""The host back end: NumPy on shared memory. Its stream runs work at once."""

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base import Device, Event, ReduceCopy, Stream
from ..cuda import driver
from ..exports import Allocation
from ..reduction import Reduction
from .shared_memory import SharedMemory

# Bytes combined at a time, so that partial results stay in the CPU's cache. Less is slower: on AMD processors
# glibc copies blocks under the L2's size with an instruction that runs at a fraction of the usual rate.
_CHUNK = 1 << 20
_FLOAT = np.dtype(np.float32)

# A window on the address space. Cutting an array from it costs a third of making one through ctypes.
_ORIGIN = 1
_ADDRESS_SPACE = memoryview((ctypes.c_char * (sys.maxsize - _ORIGIN)).from_address(_ORIGIN))


def view(address: int, nbytes: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Host memory as an array. The caller keeps the memory alive."""
    return np.frombuffer(_ADDRESS_SPACE, dtype, nbytes // dtype.itemsize, address - _ORIGIN)


def strided(address: int, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.ndarray(shape, dtype, _ADDRESS_SPACE, address - _ORIGIN, strides)


class _Partial(threading.local):
    """Where a thread keeps a chunk's running result. Half types need twice the chunk."""

    def __init__(self) -> None:
        self.bytes = np.empty(2 * _CHUNK, np.uint8)


_partial = _Partial()


@np.errstate(all="ignore")
def _combine(sources: Sequence[int], targets: Sequence[int], nbytes: int, reduction: Reduction) -> None:
    dtype, ufunc, accumulator = reduction.dtype, reduction.ufunc, reduction.accumulator
    widened = None if accumulator is dtype else accumulator
    for start in range(0, nbytes, _CHUNK):
        length = min(_CHUNK, nbytes - start)
        total = view(sources[0] + start, length, dtype)
        # NumPy rounds a product of single complex numbers differently if it overwrites one of them.
        lone = len(total) == 1
        # A target may be a later source, so only the last operation writes to it.
        for middle in sources[1:-1]:
            partial = None if lone else _partial.bytes.view(accumulator)[: len(total)]
            total = ufunc(total, view(middle + start, length, dtype), out=partial, dtype=widened)
        result = view(targets[0] + start, length, dtype)
        total = ufunc(total, view(sources[-1] + start, length, dtype), out=None if lone else result, dtype=widened)
        if lone:
            result[:] = total
        for other in targets[1:]:
            ctypes.memmove(other + start, targets[0] + start, length)


class HostStream(Stream):
    """The host's stream. It runs work at once, so it is also its own event, which is always done."""

    done = True

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def copy_runs(self, table: int, count: int) -> None:
        for run in view(table, 24 * count, np.dtype(np.int64)).reshape(count, 3).tolist():
            self.copy(*run)

    @np.errstate(all="ignore")
    def convert(self, target: int, source: int, count: int, half: np.dtype[Any], widen: bool) -> None:
        to, from_ = (_FLOAT, half) if widen else (half, _FLOAT)
        view(target, count * to.itemsize, to)[:] = view(source, count * from_.itemsize, from_)

    def record(self) -> Event:
        return self

    def synchronize(self) -> None:
        """Nothing is ever pending."""


class Host(Device):
    """The host as a device."""

    is_host = True
    uuid = b"host"
    memory: SharedMemory

    def __init__(self) -> None:
        super().__init__()
        self.memory = self.staging = SharedMemory(self.exports.sweep_soon)
        self.stream = HostStream()

    def wait(self, stream: int | None) -> None:
        """Host arrays are always ready."""

    def mark(self, stream: int | None, whole_device: bool) -> None:
        """Host arrays have no unfinished work."""

    def wait_for_outsiders(self, address: int, stream: int | None) -> None:
        """Wait for the named stream: on Grace-Hopper, and with HMM, kernels work on ordinary memory."""
        if stream:
            driver.synchronize_stream(stream)

    def prepare(self, copies: Sequence[ReduceCopy], reduction: Reduction | None) -> Callable[[], None]:
        def run() -> None:
            for sources, targets, nbytes in copies:
                if reduction is not None and len(sources) > 1:
                    _combine(sources, targets, nbytes, reduction)
                    continue
                for target in targets:
                    if target != sources[0]:
                        ctypes.memmove(target, sources[0], nbytes)

        return run

    def identify(self, address: int) -> int:
        return self.memory.identify(address)

    def export(self, address: int) -> Allocation:
        return self.memory.export(address)

    def open(self, handle: bytes) -> int:
        return self.memory.open(handle)

    def close(self, base: int) -> None:
        self.memory.close(base)


HOST = Host()
