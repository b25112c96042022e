"""A GPU for machines that have none, built to expose mistakes.

Its addresses fault when the host touches them, its streams run work only when something waits for it, and
it refuses to free scratch that another process still has mapped. Like a real one, it reuses addresses.
"""

import ctypes
import itertools
import mmap
import os
import pickle
import threading
import weakref
from collections import deque
from typing import NamedTuple

import numpy as np

from mpicache import _accelerator
from mpicache._accelerator import HOST, kernels
from mpicache._accelerator.base import Accelerator, Allocation, Memory, Stream, Work
from mpicache._accelerator.host import view
from mpicache._accelerator.shared_memory import SharedMemory
from mpicache._buffers import arrays, pickling
from mpicache._log import launch_rank

BYTE = np.dtype("u1")
HEADER = 256  # Before an allocation's data: one byte per rank, which counts that rank's mappings of it.

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_size_t
_libc.mmap.argtypes = [
    ctypes.c_size_t,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
]
_libc.munmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
_storage = SharedMemory()
_identities = itertools.count(1)
_running = threading.RLock()


class Region(NamedTuple):
    base: int
    size: int
    storage: int
    identity: int
    ordinal: int
    exportable: bool


_regions = {}


def _add_region(size, storage, ordinal, exportable):
    base = _libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    _regions[base] = Region(base, size, storage, next(_identities), ordinal, exportable)
    return base


def _remove_region(base):
    region = _regions.pop(base)
    _libc.munmap(base, region.size)
    return region.storage


def _region(address):
    return next((each for each in list(_regions.values()) if each.base <= address < each.base + each.size), None)


def _reach(address, nbytes):
    """Where the bytes really are."""
    region = _region(address)
    if region is None:
        return address
    assert address + nbytes <= region.base + region.size, "access past the end of an allocation"
    return region.storage + HEADER + address - region.base


def _allocate(nbytes, ordinal, exportable=True):
    return _add_region(nbytes, _storage.allocate(HEADER + nbytes), ordinal, exportable)


class LateStream(Stream):
    def __init__(self):
        self.pending = deque()
        self.finished = 0

    def queue(self, work):
        self.pending.append(work)

    def copy(self, target, source, nbytes):
        self.queue(lambda: ctypes.memmove(_reach(target, nbytes), _reach(source, nbytes), nbytes))

    def copy_runs(self, table, count):
        def kernel():
            for target, source, nbytes in view(table, 24 * count, np.dtype("i8")).reshape(-1, 3).tolist():
                assert PinnedMemory.holds(table) and (PinnedMemory.holds(target) or PinnedMemory.holds(source))
                ctypes.memmove(_reach(target, nbytes), _reach(source, nbytes), nbytes)

        self.queue(kernel)

    def run_to(self, mark):
        with _running:
            while self.finished < mark:
                self.finished += 1
                self.pending.popleft()()

    def record(self):
        with _running:
            return LateEvent(self, self.finished + len(self.pending))

    def synchronize(self):
        self.record().synchronize()


class LateEvent(NamedTuple):
    stream: LateStream
    mark: int

    @property
    def done(self):
        """Asking moves the stream on by one piece of work."""
        was_done = self.stream.finished >= self.mark
        self.stream.run_to(min(self.mark, self.stream.finished + 1))
        return was_done

    def synchronize(self):
        self.stream.run_to(self.mark)


class AllOf(tuple):
    @property
    def done(self):
        return all(event.done for event in self)

    def synchronize(self):
        for event in self:
            event.synchronize()


class DeviceMemory(Memory):
    def __init__(self, ordinal):
        self.ordinal = ordinal
        self.pool = f"device:{ordinal}"

    def allocate(self, nbytes):
        return _allocate(nbytes, self.ordinal)

    def free(self, address):
        assert not view(_regions[address].storage, HEADER, BYTE).any(), "scratch freed while a peer has it mapped"
        _storage.free(_remove_region(address))


class PinnedMemory(SharedMemory):
    pool = "pinned"

    @staticmethod
    def holds(address):
        blocks = list(_accelerator.gpu(0).staging._blocks.items())
        return any(0 <= address - base < len(block.mapping) for base, block in blocks)


class FakeGpu(Accelerator):
    def __init__(self, ordinal, uuid, staging):
        super().__init__()
        self.ordinal, self.uuid = ordinal, uuid
        self.memory, self.staging = DeviceMemory(ordinal), staging
        self.stream = LateStream()
        self.user_streams = {}
        self.mapped = set()

    def wait(self, stream):
        self.mark(stream, stream is None).synchronize()

    def mark(self, stream, whole_device):
        streams = list(self.user_streams.values()) if whole_device or stream is None else [self.user_streams[stream]]
        return AllOf(each.record() for each in streams)

    def prepare(self, works, reduction):
        list(kernels.combine(works, reduction))
        # Works come in no particular order.
        works = list(works)[::-1]

        def kernel():
            for *sides, nbytes in works:
                assert all(map(_region, itertools.chain(*sides))), "a kernel was given an address that is not mapped"
                reached = ([_reach(address, nbytes) for address in side] for side in sides)
                HOST.prepare([Work(*reached, nbytes)], reduction)()

        return lambda: self.stream.queue(kernel)

    def identify(self, address):
        region = _region(address)
        return region.identity if region else 0

    def export(self, address):
        region = _region(address)
        if not region.exportable:
            raise RuntimeError("memory of this kind cannot be shared")
        return Allocation(region.base, region.size, pickle.dumps((_storage.export(region.storage), region.size)))

    def open(self, handle):
        allocation, size = pickle.loads(handle)
        storage = _storage.open(allocation.handle)
        view(storage, HEADER, BYTE)[launch_rank()] += 1
        base = _add_region(size, storage, self.ordinal, False)
        self.mapped.add(base)
        return base

    def close(self, base):
        self.mapped.remove(base)
        storage = _remove_region(base)
        counts = view(storage, HEADER, BYTE)
        counts[launch_rank()] -= bool(counts[launch_rank()])  # The owner may have freed it, which wipes it.
        _storage.close(storage)


class FakeArray:
    """Shows the product the CUDA array interface, and can be pickled and added."""

    def __init__(self, layout, address, owner, stream):
        self.layout, self.address, self.owner, self.stream = layout, address, owner, stream

    @classmethod
    def like(cls, host, ordinal, stream, exportable=True):
        if not host.size:
            return cls(host, 0, None, stream)
        base = _allocate(host.nbytes, ordinal, exportable)
        order = "F" if host.flags.fnc else "C"
        layout = view(_reach(base, host.nbytes), host.nbytes, host.dtype).reshape(host.shape, order=order)
        array = cls(layout, base, None, stream)
        weakref.finalize(array, lambda: _storage.free(_remove_region(base))).atexit = False
        return array

    nbytes = property(lambda self: self.layout.nbytes)
    dtype = property(lambda self: self.layout.dtype)

    def values(self):
        _accelerator.gpu(0).wait(None)
        return self.layout.copy(order="K")

    def __add__(self, other):
        return filled(self.values() + (other.values() if isinstance(other, FakeArray) else other))

    __radd__ = __add__

    def __reduce__(self):
        """Like CuPy's, it does not wait for other streams."""
        return filled, (self.layout.copy(order="K"),)

    def __len__(self):
        return len(self.layout)

    def __getitem__(self, index):
        part = self.layout[index]
        if not isinstance(part, np.ndarray):
            return self.values()[index]
        return FakeArray(part, self.address + part.ctypes.data - self.layout.ctypes.data, self, self.stream)

    @property
    def __cuda_array_interface__(self):
        return {**self.layout.__array_interface__, "data": (self.address, False), "stream": self.stream}


def filled(values):
    array = FakeArray.like(values, 0, 7)
    np.copyto(array.layout, values)
    return array


def install():
    """GPU 0 is shared by all ranks, and each rank has a GPU 1 of its own."""
    pinned = PinnedMemory()
    _accelerator._gpus.update({0: FakeGpu(0, b"shared", pinned), 1: FakeGpu(1, b"%d" % os.getpid(), pinned)})
    _accelerator.gpus_possible = lambda: True
    arrays.is_fixed = lambda array: type(array) is FakeArray
    _accelerator.driver.ordinal_of = lambda address: getattr(_region(address), "ordinal", None)
    pickling.LIBRARIES.append(pickling._Library(__name__, "FakeArray", lambda array: (filled, (array.values(),))))
    pickling.watch_libraries()
