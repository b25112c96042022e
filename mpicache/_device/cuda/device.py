"""The CUDA back end."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

from .. import descriptors
from ..base import DRIVER_FUNCTIONS, Device, DriverTable, Event, Launch, ReduceCopy
from ..exports import Allocation, Chunk
from ..reduction import Reduction
from . import capture, kernels, vmm
from .context import checked, context_of, on_its_gpu
from .driver import address_of, beside_captures
from .memory import DeviceMemory, ManagedMemory, PinnedMemory
from .stream import CudaEvent, CudaStream, Launcher

_T = TypeVar("_T")
_ATTRIBUTE = driver.CUpointer_attribute
_BUFFER_ID = _ATTRIBUTE.CU_POINTER_ATTRIBUTE_BUFFER_ID
_MANAGED = _ATTRIBUTE.CU_POINTER_ATTRIBUTE_IS_MANAGED
_EXPORTABLE = _ATTRIBUTE.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
_SET_READ_MOSTLY, _UNSET_READ_MOSTLY = 1, 2
_IPC_HANDLE_SIZE = 64


def _uuid_of(ordinal: int) -> bytes:
    # Before CUDA 13 the function without the suffix gives all MIG slices the UUID of their card.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    return bytes(checked(get_uuid(checked(driver.cuDeviceGet(ordinal)))).bytes)


class Cuda(Device):
    """One NVIDIA GPU, used through its primary context."""

    stream: CudaStream

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.ordinal = ordinal
        self.memory = DeviceMemory(ordinal, self.exports.sweep_soon)
        self.managed = ManagedMemory(ordinal)
        self.staging = PinnedMemory(ordinal)
        self.stream = CudaStream(ordinal)
        self._chunk_sizes: dict[int, list[int]] = {}
        device = checked(driver.cuDeviceGet(ordinal))
        self.uuid = _uuid_of(ordinal)
        # Under WSL and on Jetson managed pages do not move on demand, and a prefetch is an error.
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

    def wait_for_outsiders(self, address: int, stream: int | None) -> None:
        if stream:
            # For a default stream this is the current context.
            status, context = driver.cuStreamGetCtx(stream)
            if not status and int(context) != context_of(self.ordinal):
                checked(driver.cuStreamSynchronize(stream))
        if context := self._foreign_context(address):
            checked(driver.cuCtxPushCurrent(driver.CUcontext(context)))
            try:
                checked(driver.cuCtxSynchronize())
            finally:
                driver.cuCtxPopCurrent()

    def _foreign_context(self, address: int) -> int:
        """The context that allocated this memory, such as PyCUDA's. 0 if that is ours, or the memory has none."""
        status, context = driver.cuPointerGetAttribute(_ATTRIBUTE.CU_POINTER_ATTRIBUTE_CONTEXT, address)
        return 0 if status or int(context) == context_of(self.ordinal) else int(context)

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
        """Make the event stand for the work of every stream. False if the driver cannot."""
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

    def prepare(self, copies: Sequence[ReduceCopy], reduction: Reduction | None) -> Launch:
        return Launcher(kernels.combine(copies, reduction), self.stream).queue

    def driver_table(self) -> DriverTable:
        return DriverTable(
            context_of(self.ordinal),
            self.stream.handle,
            [address_of(name) for name in DRIVER_FUNCTIONS],
            lambda status: f"the CUDA driver failed with {driver.CUresult(status).name}",
        )

    def combine_kernel(self, reduction: Reduction, words: int) -> int:
        return self.stream.function(kernels.combiner(reduction, words))

    def strided_kernel(self) -> int:
        return self.stream.function(kernels.STRIDED)

    def message_streams(self) -> tuple[int, int]:
        return self._message_streams

    @functools.cached_property
    def _message_streams(self) -> tuple[int, int]:
        return self.new_stream().handle, self.new_stream().handle

    def current_stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self.ordinal).ptr)

    def new_stream(self) -> CudaStream:
        return CudaStream(self.ordinal)

    def stream_at(self, handle: int) -> CudaStream:
        return self.stream.alike(handle)

    def capture_of(self, stream: int) -> int:
        # The legacy default stream cannot be captured, and asking fails while another stream is.
        return self.within(capture.number_of, stream) if stream >= runtime.streamPerThread else 0

    def watch_graph(self, stream: int) -> Callable[[], bool]:
        return self.within(capture.GraphEnd, stream)

    @on_its_gpu
    def register(self, address: int, nbytes: int) -> int:
        checked(driver.cuMemHostRegister(address, nbytes, driver.CU_MEMHOSTREGISTER_DEVICEMAP))
        return int(checked(driver.cuMemHostGetDevicePointer(address, 0)))

    def unreachable(self) -> tuple[bytes, ...]:
        others = (other for other in range(runtime.getDeviceCount()) if other != self.ordinal)
        return tuple(_uuid_of(other) for other in others if not runtime.deviceCanAccessPeer(self.ordinal, other))

    def is_current(self) -> bool:
        return bool(cupy.cuda.driver.ctxGetCurrent() == context_of(self.ordinal))

    @on_its_gpu
    def within(self, function: Callable[..., _T], /, *arguments: Any) -> _T:
        return function(*arguments)

    def adopt_thread(self) -> None:
        checked(driver.cuCtxSetCurrent(context_of(self.ordinal)))

    def identify(self, address: int) -> int:
        status, identity = driver.cuPointerGetAttribute(_BUFFER_ID, address)
        return 0 if status else int(identity) + 1

    def is_managed(self, address: int) -> bool:
        status, managed = driver.cuPointerGetAttribute(_MANAGED, address)
        return bool(managed and not status)

    def exportable(self, address: int) -> bool:
        status, capable = driver.cuPointerGetAttribute(_EXPORTABLE, address)
        return bool(capable and not status)

    @on_its_gpu
    def export(self, address: int) -> Allocation:
        if not self.exportable(address):
            raise RuntimeError("CUDA IPC takes only cudaMalloc's memory: not managed, stream-ordered or virtual memory")
        status, base, size = driver.cuMemGetAddressRange(address)
        checked((status,))
        return Allocation(int(base), int(size), runtime.ipcGetMemHandle(int(base)))

    @on_its_gpu
    def chunk_at(self, address: int) -> Chunk:
        return Chunk(*vmm.chunk_at(address), self.identify(address))

    @on_its_gpu
    def descriptor_of(self, chunk: Chunk) -> int:
        with beside_captures():
            return vmm.descriptor_of(chunk)

    @on_its_gpu
    def open(self, handle: bytes) -> int:
        if len(handle) == _IPC_HANDLE_SIZE:
            return int(runtime.ipcOpenMemHandle(handle))
        base, sizes = vmm.map_chunks(self.ordinal, descriptors.fetch(handle))
        self._chunk_sizes[base] = sizes
        return base

    @on_its_gpu
    def close(self, base: int) -> None:
        if sizes := self._chunk_sizes.pop(base, None):
            vmm.unmap_chunks(base, sizes)
        else:
            runtime.ipcCloseMemHandle(base)
