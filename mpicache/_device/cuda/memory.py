"""The kinds of memory that CUDA gives."""

from collections.abc import Callable
from typing import Any

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

from ..base import AddressRange, Memory
from . import vmm
from .context import checked, on_its_gpu

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


def _allocated(allocate: Callable[..., int], *arguments: int) -> int:
    try:
        return allocate(*arguments)
    except runtime.CUDARuntimeError as error:
        if error.status != _OUT_OF_MEMORY:
            raise
        raise MemoryError(str(error)) from None


class DeviceMemory(Memory):
    """A GPU's memory from cudaMalloc. Calls `freed` after each free."""

    def __init__(self, ordinal: int, freed: Callable[[], None]) -> None:
        self.ordinal = ordinal
        self.pool = f"device:{ordinal}"
        self._freed = freed

    @on_its_gpu
    def allocate(self, nbytes: int) -> int:
        return _allocated(runtime.malloc, nbytes)

    @on_its_gpu
    def free(self, address: int) -> None:
        runtime.free(address)
        self._freed()

    @on_its_gpu
    def reclaim(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()
        chosen = getattr(cupy.cuda.get_allocator(), "__self__", None)
        if isinstance(chosen, cupy.cuda.MemoryPool | cupy.cuda.MemoryAsyncPool):
            chosen.free_all_blocks()

    @on_its_gpu
    def reserve(self) -> AddressRange:
        return _DeviceRange(self.ordinal, runtime.memGetInfo()[1])


class _DeviceRange(AddressRange):
    """Reserved GPU addresses, mapped with the driver's virtual memory calls."""

    def __init__(self, ordinal: int, capacity: int) -> None:
        self.ordinal = ordinal
        self._kind = driver.CUmemAllocationProp()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = ordinal
        exports = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
        if checked(driver.cuDeviceGetAttribute(exports, checked(driver.cuDeviceGet(ordinal)))):
            self._kind.requestedHandleTypes = vmm.AS_DESCRIPTOR
        self._access = vmm.access_for(ordinal)
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.page = int(checked(driver.cuMemGetAllocationGranularity(self._kind, least)))
        self.size = 2 * (capacity + -capacity % self.page)
        self.base = int(checked(driver.cuMemAddressReserve(self.size, 0, 0, 0)))

    @on_its_gpu
    def map(self, address: int, nbytes: int) -> None:
        pages = _unless_full(driver.cuMemCreate(nbytes, self._kind, 0))
        try:
            _unless_full(driver.cuMemMap(address, nbytes, 0, pages, 0))
        finally:
            # From here the mapping alone keeps them.
            driver.cuMemRelease(pages)
        _unless_full(driver.cuMemSetAccess(address, nbytes, [self._access], 1))

    @on_its_gpu
    def unmap(self, address: int, nbytes: int) -> None:
        checked(driver.cuMemUnmap(address, nbytes))

    @on_its_gpu
    def close(self) -> None:
        checked(driver.cuMemAddressFree(self.base, self.size))


def _unless_full(result: tuple[Any, ...]) -> Any:
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    return checked(result)


class ManagedMemory(Memory):
    """Memory from cudaMallocManaged, whose pages move between the GPU and the host."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.pool = f"managed:{ordinal}"

    @on_its_gpu
    def allocate(self, nbytes: int) -> int:
        return _allocated(runtime.mallocManaged, nbytes)

    @on_its_gpu
    def free(self, address: int) -> None:
        runtime.free(address)


class PinnedMemory(Memory):
    """Page-locked host memory. Every GPU maps it, so one pool serves them all: `ordinal` only lends a context."""

    pool = "pinned"

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal

    @on_its_gpu
    def allocate(self, nbytes: int) -> int:
        return _allocated(runtime.hostAlloc, nbytes, runtime.hostAllocPortable)

    @on_its_gpu
    def free(self, address: int) -> None:
        runtime.freeHost(address)

    def reclaim(self) -> None:
        cupy.get_default_pinned_memory_pool().free_all_blocks()
