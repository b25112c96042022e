"""CUDA streams and events. CuPy's runtime bindings cost least per call; cuda-bindings supplies what they lack."""

import contextlib
import copy
import ctypes
import struct
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from cupy.cuda import runtime

from ..base import Event, Launch, MemoryOp, Stream
from ..strides import StridedCopy
from . import kernels, nvrtc
from .context import checked, on_its_gpu
from .driver import batch_memory_ops

_HIGHEST_PRIORITY = -100  # The driver clamps it.
_SMALL_UPLOAD = 32 << 10
_MEMORY_OP = struct.Struct("=I4xQI28x")  # CUstreamBatchMemOpParams, with no flags.
_MOST_OPS = 255


class CudaEvent:
    """A CUDA event, made with its GPU current. A thread that tests it may have none, and must not use GPU 0."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle: int = runtime.eventCreateWithFlags(runtime.eventDisableTiming)

    @property
    @on_its_gpu
    def done(self) -> bool:
        (status,) = driver.cuEventQuery(self.handle)
        return bool(status != driver.CUresult.CUDA_ERROR_NOT_READY and checked((status, True)))

    @on_its_gpu
    def synchronize(self) -> None:
        runtime.eventSynchronize(self.handle)

    def __del__(self) -> None:
        # Unlike the runtime's, the driver's call needs no current context. At exit CUDA may have gone before it.
        with contextlib.suppress(Exception):
            driver.cuEventDestroy(self.handle)


class CudaStream(Stream):
    """A nonblocking CUDA stream of the highest priority, and the kernels that have been compiled for it."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = self._create()
        self._functions: dict[kernels.Variant, int] = {}
        self._ordering = threading.local()

    @on_its_gpu
    def _create(self) -> int:
        # Other ranks wait for this work, so it should not queue behind the blocks of the user's kernels.
        return int(checked(driver.cuStreamCreateWithPriority(runtime.streamNonBlocking, _HIGHEST_PRIORITY)))

    def alike(self, handle: int) -> "CudaStream":
        """Another stream of this GPU, which shares the kernels."""
        other = copy.copy(self)
        other.handle = handle
        return other

    @on_its_gpu
    def function(self, variant: kernels.Variant) -> int:
        if variant not in self._functions:
            cubin = nvrtc.compile_cubin(variant.source(), int(cupy.cuda.Device(self.ordinal).compute_capability))
            module = checked(driver.cuModuleLoadData(cubin))
            self._functions[variant] = int(checked(driver.cuModuleGetFunction(module, variant.name)))
        return self._functions[variant]

    @on_its_gpu
    def copy(self, target: int, source: int, nbytes: int) -> None:
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self.handle)

    @on_its_gpu
    def upload(self, target: int, source: int, nbytes: int) -> None:
        # A small plain upload goes through the compute engine and waits for this process's turn on a shared
        # GPU. A pitched copy stays on the copy engine. Two of them, each of two rows, cover the four quarters.
        row = -(-nbytes // 4)
        pitch = nbytes - 2 * row
        if nbytes >= _SMALL_UPLOAD or pitch <= row:
            runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self.handle)
            return
        for start in (0, row):
            runtime.memcpy2DAsync(
                target + start, pitch, source + start, pitch, row, 2, runtime.memcpyDefault, self.handle
            )

    def copy_runs(self, table: int, count: int) -> None:
        Launcher([kernels.copy_runs(table, count)], self).queue()

    def copy_boxes(self, table: int, rows: int, axes: int) -> None:
        Launcher([kernels.copy_boxes(table, rows, axes)], self).queue()

    def prepare_strided(self, copies: Sequence[StridedCopy]) -> Launch:
        return Launcher(kernels.copy_strided(copies), self).queue

    def convert(self, target: int, source: int, count: int, half: np.dtype[Any], widen: bool) -> None:
        Launcher([kernels.convert(target, source, count, half, widen)], self).queue()

    def follow(self, stream: int) -> None:
        self._order(stream, self.handle)

    def precede(self, stream: int) -> None:
        self._order(self.handle, stream)

    @on_its_gpu
    def _order(self, first: int, second: int) -> None:
        # A wait is for what the event stands for when the wait is queued, so each thread needs only one.
        if (event := getattr(self._ordering, "event", None)) is None:
            event = self._ordering.event = CudaEvent(self.ordinal)
        runtime.eventRecord(event.handle, first)
        runtime.streamWaitEvent(second, event.handle)

    @on_its_gpu
    def follow_event(self, event: Any) -> None:
        runtime.streamWaitEvent(self.handle, event.handle)

    @on_its_gpu
    def operate(self, ops: Sequence[MemoryOp]) -> None:
        for start in range(0, len(ops), _MOST_OPS):
            some = ops[start : start + _MOST_OPS]
            packed = b"".join(_MEMORY_OP.pack(*op) for op in some)
            checked((driver.CUresult(batch_memory_ops(self.handle, len(some), packed)),))

    @on_its_gpu
    def record(self) -> Event:
        event = CudaEvent(self.ordinal)
        runtime.eventRecord(event.handle, self.handle)
        return event

    @on_its_gpu
    def synchronize(self) -> None:
        runtime.streamSynchronize(self.handle)


class Launcher:
    """Kernels with their arguments packed, ready to be queued any number of times."""

    def __init__(self, launches: Iterable[kernels.Launch], stream: CudaStream) -> None:
        self.ordinal, self._stream = stream.ordinal, stream
        self._memory = []
        self._launches = []
        for launch in launches:
            job = ctypes.create_string_buffer(launch.job)
            table = ctypes.c_void_p(ctypes.addressof(job))
            self._memory.append((job, table))
            shape = (launch.blocks, launch.rows, 1, kernels.BLOCK, 1, 1, 0)
            self._launches.append(((stream.function(launch.variant), *shape), ctypes.addressof(table)))

    @on_its_gpu
    def queue(self, stream: Stream | None = None) -> None:
        for kernel, table in self._launches:
            cupy.cuda.driver.launchKernel(*kernel, (stream or self._stream).handle, table, 0)
