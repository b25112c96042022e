"""Host memory that the other processes of the node can map.

A block is an anonymous file, which peers open through /proc. It has no name to leave behind after a kill,
only its owner's user can read it, and it does not count against the size of /dev/shm.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import struct
from dataclasses import dataclass

import numpy as np

from .base import Allocation, Memory

_HANDLE = struct.Struct("<5Q")
_identities = itertools.count(1)

# Before Python 3.13 an mmap object holds a file descriptor, and every communicator maps a block of each peer.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def unavailable() -> str | None:
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        return None
    return "sharing host memory needs Linux's memfd_create and /proc"


@dataclass(frozen=True)
class _Block:
    mapping: mmap.mmap
    descriptor: int | None
    identity: int


class SharedMemory(Memory):
    pool = "host"

    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}
        self._opened_sizes: dict[int, int] = {}

    def allocate(self, nbytes: int) -> int:
        descriptor = None
        try:
            if unavailable():
                mapping = mmap.mmap(-1, nbytes)
            else:
                descriptor = os.memfd_create("mpicache")
                os.fchmod(descriptor, 0o600)
                # Reserving the pages turns a later SIGBUS into an error now.
                os.posix_fallocate(descriptor, 0, nbytes)
                mapping = mmap.mmap(descriptor, nbytes)
        except OSError as error:
            if descriptor is not None:
                os.close(descriptor)
            raise MemoryError(error.strerror) from error
        address = int(np.frombuffer(mapping, np.uint8).ctypes.data)
        self._blocks[address] = _Block(mapping, descriptor, next(_identities))
        return address

    def free(self, address: int) -> None:
        block = self._blocks.pop(address)
        if block.descriptor is not None:
            # Gives the pages back now. Where the kernel cannot, they go when the last peer closes the block.
            with contextlib.suppress(OSError):
                block.mapping.madvise(mmap.MADV_REMOVE)
            os.close(block.descriptor)
        block.mapping.close()

    def identify(self, address: int) -> int:
        """Only the start of a block is known, which is all that is ever exported."""
        block = self._blocks.get(address)
        return block.identity if block else 0

    def export(self, address: int) -> Allocation:
        descriptor = self._blocks[address].descriptor
        if descriptor is None:
            raise RuntimeError(unavailable())
        status = os.fstat(descriptor)
        handle = _HANDLE.pack(os.getpid(), descriptor, status.st_dev, status.st_ino, status.st_size)
        return Allocation(address, status.st_size, handle)

    def open(self, handle: bytes) -> int:
        process, descriptor, device, inode, size = _HANDLE.unpack(handle)
        path = f"/proc/{process}/fd/{descriptor}"
        status = os.stat(path)
        if (status.st_dev, status.st_ino) != (device, inode):
            raise OSError(f"{path} is not the peer's block: the ranks are in different PID namespaces")
        with open(path, "r+b", buffering=0) as file:
            address: int = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file.fileno(), 0)
            if address == -1:
                raise OSError(ctypes.get_errno(), f"cannot map {path}: {os.strerror(ctypes.get_errno())}")
        self._opened_sizes[address] = size
        return address

    def close(self, base: int) -> None:
        _libc.munmap(base, self._opened_sizes.pop(base))
