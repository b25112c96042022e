"""The CUDA back end. CuPy's runtime bindings cost least per call; cuda-bindings supplies what they lack."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

from . import kernels, nvrtc
from .base import Accelerator, Allocation, Event, Memory, Stream, Work
from .reduction import Reduction

_ATTRIBUTE = driver.CUpointer_attribute
_BUFFER_ID = _ATTRIBUTE.CU_POINTER_ATTRIBUTE_BUFFER_ID
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_HIGHEST_PRIORITY = -100  # The driver clamps it.
_SMALL_UPLOAD = 32 << 10
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


@functools.cache
def _context(ordinal: int) -> int:
    """The primary context, which CuPy and the other array libraries use too."""
    _checked(driver.cuInit(0))
    return int(_checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(ordinal)))))


def _on_its_gpu(method: _Method) -> _Method:
    """Run a method on the GPU that its object's `ordinal` names, and leave the thread's current one as it was."""
    current = cupy.cuda.driver.ctxGetCurrent

    @functools.wraps(method)
    def scoped(self: Any, *arguments: Any) -> Any:
        context = _context(self.ordinal)
        if current() == context:
            return method(self, *arguments)
        # Switching back with cudaSetDevice would create a context on a GPU that this rank may never use.
        _checked(driver.cuCtxPushCurrent(driver.CUcontext(context)))
        try:
            return method(self, *arguments)
        finally:
            driver.cuCtxPopCurrent()

    return cast(_Method, scoped)


def _allocated(allocate: Callable[..., int], *arguments: int) -> int:
    try:
        return allocate(*arguments)
    except runtime.CUDARuntimeError as error:
        if error.status != _OUT_OF_MEMORY:
            raise
        raise MemoryError(str(error)) from None


class DeviceMemory(Memory):
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.pool = f"device:{ordinal}"

    @_on_its_gpu
    def allocate(self, nbytes: int) -> int:
        return _allocated(runtime.malloc, nbytes)

    @_on_its_gpu
    def free(self, address: int) -> None:
        runtime.free(address)

    @_on_its_gpu
    def reclaim(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()
        chosen = getattr(cupy.cuda.get_allocator(), "__self__", None)
        if isinstance(chosen, cupy.cuda.MemoryPool | cupy.cuda.MemoryAsyncPool):
            chosen.free_all_blocks()


class PinnedMemory(Memory):
    """Page-locked for every GPU, so one pool serves them all. `ordinal` only lends its context."""

    pool = "pinned"

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal

    @_on_its_gpu
    def allocate(self, nbytes: int) -> int:
        return _allocated(runtime.hostAlloc, nbytes, runtime.hostAllocPortable)

    @_on_its_gpu
    def free(self, address: int) -> None:
        runtime.freeHost(address)

    def reclaim(self) -> None:
        cupy.get_default_pinned_memory_pool().free_all_blocks()


class CudaEvent:
    """Made with its GPU current. A thread that asks about it may have none, and must not come to use GPU 0."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle: int = runtime.eventCreateWithFlags(runtime.eventDisableTiming)

    @property
    @_on_its_gpu
    def done(self) -> bool:
        (status,) = driver.cuEventQuery(self.handle)
        return bool(status != driver.CUresult.CUDA_ERROR_NOT_READY and _checked((status, True)))

    @_on_its_gpu
    def synchronize(self) -> None:
        runtime.eventSynchronize(self.handle)

    def __del__(self) -> None:
        # Unlike the runtime's, the driver's call needs no current context. At exit CUDA may have gone before it.
        with contextlib.suppress(Exception):
            driver.cuEventDestroy(self.handle)


class CudaStream(Stream):
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = self._create()
        self._functions: dict[kernels.Variant, int] = {}

    @_on_its_gpu
    def _create(self) -> int:
        # Other ranks wait for this work, so it should not queue behind the blocks of the user's kernels.
        return int(_checked(driver.cuStreamCreateWithPriority(runtime.streamNonBlocking, _HIGHEST_PRIORITY)))

    @_on_its_gpu
    def function(self, variant: kernels.Variant) -> int:
        if variant not in self._functions:
            cubin = nvrtc.compile_cubin(variant.source(), int(cupy.cuda.Device(self.ordinal).compute_capability))
            module = _checked(driver.cuModuleLoadData(cubin))
            self._functions[variant] = int(_checked(driver.cuModuleGetFunction(module, variant.name)))
        return self._functions[variant]

    @_on_its_gpu
    def copy(self, target: int, source: int, nbytes: int) -> None:
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self.handle)

    @_on_its_gpu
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
        _Launcher([kernels.copy_runs(table, count)], self).queue()

    @_on_its_gpu
    def record(self) -> Event:
        event = CudaEvent(self.ordinal)
        runtime.eventRecord(event.handle, self.handle)
        return event

    @_on_its_gpu
    def synchronize(self) -> None:
        runtime.streamSynchronize(self.handle)


class _Launcher:
    """Kernels with their arguments packed, ready to be queued any number of times."""

    def __init__(self, launches: Iterable[kernels.Launch], stream: CudaStream) -> None:
        self.ordinal = stream.ordinal
        self._memory = []
        self._launches = []
        for launch in launches:
            job = ctypes.create_string_buffer(launch.job)
            table = ctypes.c_void_p(ctypes.addressof(job))
            self._memory.append((job, table))
            shape = (launch.blocks, launch.rows, 1, kernels.BLOCK, 1, 1, 0)
            self._launches.append((stream.function(launch.variant), *shape, stream.handle, ctypes.addressof(table), 0))

    @_on_its_gpu
    def queue(self) -> None:
        for arguments in self._launches:
            cupy.cuda.driver.launchKernel(*arguments)


class Cuda(Accelerator):
    stream: CudaStream

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.ordinal = ordinal
        self.memory = DeviceMemory(ordinal)
        self.staging = PinnedMemory(ordinal)
        self.stream = CudaStream(ordinal)
        self.uuid = bytes(_checked(driver.cuDeviceGetUuid(_checked(driver.cuDeviceGet(ordinal)))).bytes)

    @_on_its_gpu
    def wait(self, stream: int | None) -> None:
        if stream is None:
            runtime.deviceSynchronize()
        else:
            runtime.streamSynchronize(stream)

    @_on_its_gpu
    def mark(self, stream: int | None, whole_device: bool) -> Event | None:
        # On a shared GPU an event needs this process's turn. A wait for streams that are idle does not.
        if stream is not None and driver.cuStreamQuery(stream)[0]:
            event = CudaEvent(self.ordinal)
            if not whole_device:
                runtime.eventRecord(event.handle, stream)
                return event
            # Drivers before CUDA 12.5 lack this call, and cuda-bindings then raises.
            with contextlib.suppress(RuntimeError):
                _checked(driver.cuCtxRecordEvent(_context(self.ordinal), event.handle))
                return event
        self.wait(None if whole_device else stream)
        return None

    def prepare(self, works: Sequence[Work], reduction: Reduction | None) -> Callable[[], None]:
        return _Launcher(kernels.combine(works, reduction), self.stream).queue

    def current_stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self.ordinal).ptr)

    def adopt_thread(self) -> None:
        _checked(driver.cuCtxSetCurrent(_context(self.ordinal)))

    def identify(self, address: int) -> int:
        status, identity = driver.cuPointerGetAttribute(_BUFFER_ID, address)
        return 0 if status else int(identity) + 1

    @_on_its_gpu
    def export(self, address: int) -> Allocation:
        capable = _ATTRIBUTE.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
        if not _checked(driver.cuPointerGetAttribute(capable, address)):
            raise RuntimeError("CUDA IPC takes only cudaMalloc's memory, not managed or stream-ordered memory")
        status, base, size = driver.cuMemGetAddressRange(address)
        _checked((status,))
        return Allocation(int(base), int(size), runtime.ipcGetMemHandle(int(base)))

    @_on_its_gpu
    def open(self, handle: bytes) -> int:
        return int(runtime.ipcOpenMemHandle(handle))

    @_on_its_gpu
    def close(self, base: int) -> None:
        runtime.ipcCloseMemHandle(base)
