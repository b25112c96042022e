"""Sharing memory from CUDA's virtual memory calls, as JAX, PyTorch's expandable segments and workspaces have.

CUDA IPC does not take it. Each chunk that cuMemCreate made is exported as a file descriptor instead.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cuda.bindings import driver

from ..exports import Chunk
from .context import checked

AS_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def access_for(ordinal: int) -> Any:
    """The description that lets one GPU read and write a mapping."""
    access = driver.CUmemAccessDesc()
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = ordinal
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access


def chunk_at(address: int) -> tuple[int, int]:
    """The base and size of the mapping that holds an address. Raises RuntimeError if it cannot be exported."""
    with _pages_at(address) as pages:
        kinds = checked(driver.cuMemGetAllocationPropertiesFromHandle(pages)).requestedHandleTypes
    if not int(kinds) & int(AS_DESCRIPTOR):
        raise RuntimeError("its library has not made it exportable as a file descriptor")
    status, base, size = driver.cuMemGetAddressRange(address)
    checked((status,))
    return int(base), int(size)


def descriptor_of(chunk: Chunk) -> int:
    """The caller closes it."""
    with _pages_at(chunk.base) as pages:
        return int(checked(driver.cuMemExportToShareableHandle(pages, AS_DESCRIPTOR, 0)))


def map_chunks(ordinal: int, descriptors: Iterable[tuple[int, int]]) -> tuple[int, list[int]]:
    """Map chunks side by side, from their descriptors and sizes. Returns the base, and the sizes for `unmap_chunks`."""
    with contextlib.ExitStack() as imported, contextlib.ExitStack() as undo:
        chunks = []
        for descriptor, size in descriptors:
            chunks.append((pages := checked(driver.cuMemImportFromShareableHandle(descriptor, AS_DESCRIPTOR)), size))
            # Once they are mapped, the mapping alone keeps them.
            imported.callback(driver.cuMemRelease, pages)
        total = sum(size for _, size in chunks)
        base = address = int(checked(driver.cuMemAddressReserve(total, 0, 0, 0)))
        undo.callback(driver.cuMemAddressFree, base, total)
        for pages, size in chunks:
            checked(driver.cuMemMap(address, size, 0, pages, 0))
            undo.callback(driver.cuMemUnmap, address, size)
            address += size
        checked(driver.cuMemSetAccess(base, total, [access_for(ordinal)], 1))
        undo.pop_all()
    return base, [size for _, size in chunks]


def unmap_chunks(base: int, sizes: Sequence[int]) -> None:
    address = base
    for size in sizes:
        checked(driver.cuMemUnmap(address, size))
        address += size
    checked(driver.cuMemAddressFree(base, sum(sizes)))


@contextlib.contextmanager
def _pages_at(address: int) -> Iterator[Any]:
    status, pages = driver.cuMemRetainAllocationHandle(address)
    if status:
        raise RuntimeError("it is neither from cudaMalloc nor from cuMemCreate")
    try:
        yield pages
    finally:
        driver.cuMemRelease(pages)
