"""Host memory that the other processes of the node can map.

A block is an anonymous file, which peers open through /proc. It has no name to leave behind after a kill,
only its owner's user can read it, and it does not count against the size of /dev/shm.
"""

import bisect
import ctypes
import errno
import itertools
import mmap
import os
import platform
import resource
import struct
import threading
from collections.abc import Callable
from typing import NamedTuple

from ..base import AddressRange, Memory
from ..exports import Allocation

_HANDLE = struct.Struct("<5Q")
_identities = itertools.count(1)

# Before Python 3.13 an mmap object holds a file descriptor, and every communicator maps a block of each peer.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = _libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MFD_CLOEXEC = 1
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}


def unavailable() -> str | None:
    """Why this system cannot share host memory, or None if it can."""
    if not os.path.isdir("/proc/self/fd"):
        return "sharing host memory needs Linux's /proc"
    if not (hasattr(_libc, "memfd_create") or platform.machine() in _SYS_MEMFD_CREATE):
        return "sharing host memory needs memfd_create, which this C library lacks"
    return None


def _anonymous_file() -> int:
    """Call memfd_create. A Python built for glibc before 2.27, as conda-forge's is, has none in `os`."""
    if hasattr(_libc, "memfd_create"):
        descriptor = _libc.memfd_create(b"mpicache", _MFD_CLOEXEC)
    else:
        number = ctypes.c_long(_SYS_MEMFD_CREATE[platform.machine()])
        descriptor = _libc.syscall(number, b"mpicache", ctypes.c_long(_MFD_CLOEXEC))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def _map(size: int, protection: int, flags: int, descriptor: int = -1) -> int:
    address: int = _libc.mmap(
        None, size, protection, flags | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0), descriptor, 0
    )
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


class _Block(NamedTuple):
    """One allocation. If it has no file descriptor, peers cannot map it, and `why_private` says why."""

    size: int
    descriptor: int | None
    identity: int
    why_private: str | None


class SharedMemory(Memory):
    """Allocates, exports and maps blocks of shared host memory. Calls `freed` after each free."""

    pool = "host"

    def __init__(self, freed: Callable[[], None] = lambda: None) -> None:
        self._freed = freed
        self._blocks: dict[int, _Block] = {}
        # Replaced whole, so that a reader needs no lock. A finalizer may free a block while its thread has this one.
        self._bases: list[int] = []
        self._lock = threading.RLock()
        self._opened_sizes: dict[int, int] = {}

    def allocate(self, nbytes: int) -> int:
        descriptor, why_private = None, unavailable()
        if not why_private and self.crowded():
            why_private = "shared blocks may take only half of the open files that ulimit -n allows"
        if not why_private:
            try:
                descriptor = _anonymous_file()
            except OSError as error:
                why_private = (
                    f"memfd_create failed: {error.strerror}{' (see ulimit -n)' * (error.errno == errno.EMFILE)}"
                )
        try:
            if descriptor is None:
                address = _map(nbytes, _READ_WRITE, mmap.MAP_PRIVATE)
            else:
                os.fchmod(descriptor, 0o600)
                # Reserving the pages turns a later SIGBUS into an error now. But the kernel would try for any number.
                if nbytes > _physical_memory():
                    raise OSError(errno.ENOMEM, "that is more than the machine has")
                os.posix_fallocate(descriptor, 0, nbytes)
                address = _map(nbytes, _READ_WRITE, mmap.MAP_SHARED, descriptor)
        except OSError as error:
            if descriptor is not None:
                os.close(descriptor)
            raise MemoryError(error.strerror) from error
        with self._lock:
            self._blocks[address] = _Block(nbytes, descriptor, next(_identities), why_private)
            self._bases = sorted(self._blocks)
        return address

    def free(self, address: int) -> None:
        with self._lock:
            block = self._blocks.pop(address)
            self._bases = sorted(self._blocks)
        if block.descriptor is not None:
            # Gives the pages back now. Where the kernel cannot, they go when the last peer closes the block.
            _libc.madvise(address, block.size, mmap.MADV_REMOVE)
            os.close(block.descriptor)
        _libc.munmap(address, block.size)
        self._freed()

    def crowded(self) -> bool:
        """Whether the blocks hold half of the allowed file descriptors. The program needs the rest."""
        return len(self._blocks) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2

    def worth_keeping(self, address: int) -> bool:
        return self._blocks[address].descriptor is not None or bool(unavailable())

    def reserve(self) -> AddressRange:
        return _PrivateRange()

    def identify(self, address: int) -> int:
        found = self._find(address)
        return found[1].identity if found else 0

    def export(self, address: int) -> Allocation:
        found = self._find(address)
        if found is None:
            raise RuntimeError("only host arrays from mpicache.empty can be shared")
        base, (size, descriptor, _, why_private) = found
        if descriptor is None:
            raise RuntimeError(why_private)
        return Allocation(base, size, _handle_of(descriptor, size))

    def _find(self, address: int) -> tuple[int, _Block] | None:
        bases = self._bases
        base = bases[index - 1] if (index := bisect.bisect(bases, address)) else 0
        block = self._blocks.get(base)
        return (base, block) if block and address < base + block.size else None

    def open(self, handle: bytes) -> int:
        address = map_segment(handle)
        self._opened_sizes[address] = _HANDLE.unpack(handle)[-1]
        return address

    def close(self, base: int) -> None:
        unmap_segment(base, self._opened_sizes.pop(base))


class Segment:
    """Zeroed memory that processes can map by its `handle` until it is closed. A page takes room once it is touched."""

    def __init__(self, size: int) -> None:
        self._descriptor = _anonymous_file()
        try:
            os.fchmod(self._descriptor, 0o600)
            os.ftruncate(self._descriptor, size)
            self.handle = _handle_of(self._descriptor, size)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._descriptor)


def _handle_of(descriptor: int, size: int) -> bytes:
    status = os.fstat(descriptor)
    return _HANDLE.pack(os.getpid(), descriptor, status.st_dev, status.st_ino, size)


def map_segment(handle: bytes) -> int:
    """Map a segment or a block by its handle, and return its address."""
    process, descriptor, device, inode, size = _HANDLE.unpack(handle)
    path = f"/proc/{process}/fd/{descriptor}"
    status = os.stat(path)
    if (status.st_dev, status.st_ino) != (device, inode):
        raise OSError(f"{path} is not the peer's block: the ranks are in different PID namespaces")
    with open(path, "r+b", buffering=0) as file:
        return _map(size, _READ_WRITE, mmap.MAP_SHARED, file.fileno())


def unmap_segment(address: int, size: int) -> None:
    _libc.munmap(address, size)


class _PrivateRange(AddressRange):
    """Reserved host addresses, which only this process can use."""

    page = max(64 << 10, mmap.PAGESIZE)

    def __init__(self) -> None:
        self.size = 2 * _physical_memory()
        self.base = _map(self.size, 0, mmap.MAP_PRIVATE)

    def map(self, address: int, nbytes: int) -> None:
        if _libc.mprotect(address, nbytes, _READ_WRITE):
            raise MemoryError(os.strerror(ctypes.get_errno()))

    def unmap(self, address: int, nbytes: int) -> None:
        _libc.madvise(address, nbytes, mmap.MADV_DONTNEED)
        _libc.mprotect(address, nbytes, 0)

    def close(self) -> None:
        _libc.munmap(self.base, self.size)
