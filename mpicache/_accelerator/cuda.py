"""The CUDA back end. CuPy's runtime bindings cost least per call; cuda-bindings supplies what they lack."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Sequence

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

from . import kernels, nvrtc
from .base import Accelerator, Allocation, Event, Stream, Work
from .cuda_context import checked, context_of, on_its_gpu
from .cuda_memory import DeviceMemory, ManagedMemory, PinnedMemory
from .reduction import Reduction

_ATTRIBUTE = driver.CUpointer_attribute
_BUFFER_ID = _ATTRIBUTE.CU_POINTER_ATTRIBUTE_BUFFER_ID
_HIGHEST_PRIORITY = -100  # The driver clamps it.
_SMALL_UPLOAD = 32 << 10
_SET_READ_MOSTLY, _UNSET_READ_MOSTLY = 1, 2


class CudaEvent:
    """Made with its GPU current. A thread that asks about it may have none, and must not come to use GPU 0."""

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
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = self._create()
        self._functions: dict[kernels.Variant, int] = {}

    @on_its_gpu
    def _create(self) -> int:
        # Other ranks wait for this work, so it should not queue behind the blocks of the user's kernels.
        return int(checked(driver.cuStreamCreateWithPriority(runtime.streamNonBlocking, _HIGHEST_PRIORITY)))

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
        _Launcher([kernels.copy_runs(table, count)], self).queue()

    def copy_boxes(self, table: int, rows: int, axes: int) -> None:
        _Launcher([kernels.copy_boxes(table, rows, axes)], self).queue()

    @on_its_gpu
    def record(self) -> Event:
        event = CudaEvent(self.ordinal)
        runtime.eventRecord(event.handle, self.handle)
        return event

    @on_its_gpu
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

    @on_its_gpu
    def queue(self) -> None:
        for arguments in self._launches:
            cupy.cuda.driver.launchKernel(*arguments)


class Cuda(Accelerator):
    stream: CudaStream

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.ordinal = ordinal
        self.memory = DeviceMemory(ordinal, self.exports.sweep_soon)
        self.managed = ManagedMemory(ordinal)
        self.staging = PinnedMemory(ordinal)
        self.stream = CudaStream(ordinal)
        device = checked(driver.cuDeviceGet(ordinal))
        self.uuid = bytes(checked(driver.cuDeviceGetUuid(device)).bytes)
        # Under WSL and on Jetson they do not, and a prefetch is an error.
        on_demand = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS
        self._pages_move = bool(checked(driver.cuDeviceGetAttribute(on_demand, device)))

    @on_its_gpu
    def wait(self, stream: int | None) -> None:
        if stream is None:
            runtime.deviceSynchronize()
        else:
            runtime.streamSynchronize(stream)

    @on_its_gpu
    def mark(self, stream: int | None, whole_device: bool) -> Event | None:
        # On a shared GPU an event needs this process's turn. A wait for streams that are idle does not.
        if stream is not None and driver.cuStreamQuery(stream)[0]:
            event = CudaEvent(self.ordinal)
            if not whole_device:
                runtime.eventRecord(event.handle, stream)
                return event
            if self._record_all(event):
                return event
        self.wait(None if whole_device else stream)
        return None

    @on_its_gpu
    def follow_all(self, stream: int) -> bool:
        if stream > runtime.streamPerThread and runtime.streamIsCapturing(stream):
            return False
        event = CudaEvent(self.ordinal)
        if stream >= 0 and self._record_all(event):
            runtime.streamWaitEvent(stream, event.handle)
        else:
            self.wait(None)
        return True

    def _record_all(self, event: CudaEvent) -> bool:
        # Drivers before CUDA 12.5 lack this call, and cuda-bindings then raises.
        with contextlib.suppress(RuntimeError):
            checked(driver.cuCtxRecordEvent(context_of(self.ordinal), event.handle))
            return True
        return False

    @on_its_gpu
    def free_and_total(self) -> tuple[int, int]:
        free, total = runtime.memGetInfo()
        return free, total

    @on_its_gpu
    def advise(self, address: int, nbytes: int, read_mostly: bool) -> None:
        if self._pages_move:
            runtime.memAdvise(address, nbytes, _SET_READ_MOSTLY if read_mostly else _UNSET_READ_MOSTLY, self.ordinal)

    @on_its_gpu
    def prefetch(self, address: int, nbytes: int) -> None:
        if self._pages_move:
            runtime.memPrefetchAsync(address, nbytes, self.ordinal, self.stream.handle)
            self.stream.synchronize()

    def prepare(self, works: Sequence[Work], reduction: Reduction | None) -> Callable[[], None]:
        return _Launcher(kernels.combine(works, reduction), self.stream).queue

    def current_stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self.ordinal).ptr)

    def adopt_thread(self) -> None:
        checked(driver.cuCtxSetCurrent(context_of(self.ordinal)))

    def identify(self, address: int) -> int:
        status, identity = driver.cuPointerGetAttribute(_BUFFER_ID, address)
        return 0 if status else int(identity) + 1

    @on_its_gpu
    def export(self, address: int) -> Allocation:
        capable = _ATTRIBUTE.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
        if not checked(driver.cuPointerGetAttribute(capable, address)):
            raise RuntimeError("CUDA IPC takes only cudaMalloc's memory: not managed, stream-ordered or a workspace's")
        status, base, size = driver.cuMemGetAddressRange(address)
        checked((status,))
        return Allocation(int(base), int(size), runtime.ipcGetMemHandle(int(base)))

    @on_its_gpu
    def open(self, handle: bytes) -> int:
        return int(runtime.ipcOpenMemHandle(handle))

    @on_its_gpu
    def close(self, base: int) -> None:
        runtime.ipcCloseMemHandle(base)
