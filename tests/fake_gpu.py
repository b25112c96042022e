"""A GPU for machines that have none, built to expose mistakes.

Its addresses fault when the host touches them, its streams run work only when something waits for it, and
it refuses to free scratch that another process still has mapped. Like a real one, it reuses addresses.
"""

import ctypes
import functools
import itertools
import mmap
import os
import struct
import threading
import time
import weakref
from collections import deque
from typing import NamedTuple

import numpy as np

import fake_driver
from mpicache import _device
from mpicache._device import HOST, descriptors
from mpicache._device.base import WAIT, WRITE, AddressRange, Device, Memory, ReduceCopy, Stream
from mpicache._device.cuda import kernels
from mpicache._device.exports import Allocation, Chunk
from mpicache._device.host import view
from mpicache._device.host.shared_memory import SharedMemory, _handle_of
from mpicache._runtime.log import launch_rank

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
_combine = HOST.prepare  # Out of reach of tests that make the host fail.
_storage = SharedMemory()
_identities = itertools.count(1)


class Region(NamedTuple):
    """Addresses of the fake GPU, and the shared host memory that holds their bytes."""

    base: int
    size: int
    storage: int
    identity: int
    ordinal: int
    exportable: bool | str
    """Or "virtual", for memory that can be shared only by a file descriptor."""


_regions = {}
_registered = []
_held_arrays = set()  # The identities of regions that have been the user's, which may be freed under a mapping.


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


def _words(addresses, word):
    """An array that holds the words at these addresses, and their indices in it."""
    low, nbytes = int(addresses.min()), int(np.ptp(addresses)) + word
    assert not (addresses % word).any(), "a word is not aligned"
    assert _region(low) or PinnedMemory.holds(low), "a kernel was given ordinary host memory"
    return view(_reach(low, nbytes), nbytes, np.dtype(f"V{word}")), (addresses - low) // word


class LateStream(Stream):
    """A stream that runs its work only when something waits for it."""

    def __init__(self):
        self.pending = deque()
        self.queued = self.finished = 0
        self.handle, self.user_streams = self, {}
        self.queueing, self.running = threading.RLock(), threading.RLock()
        self.graph = None

    def queue(self, work):
        if self.graph is not None:
            self.graph.nodes.append(work)
            return
        with self.queueing:
            self.pending.append(work)
            self.queued += 1

    def copy(self, target, source, nbytes):
        self.queue(lambda: ctypes.memmove(_reach(target, nbytes), _reach(source, nbytes), nbytes))

    def copy_runs(self, table, count):
        def kernel():
            for target, source, nbytes in view(table, 24 * count, np.dtype("i8")).reshape(-1, 3).tolist():
                assert PinnedMemory.holds(table) and (PinnedMemory.holds(target) or PinnedMemory.holds(source))
                ctypes.memmove(_reach(target, nbytes), _reach(source, nbytes), nbytes)

        self.queue(kernel)

    def copy_boxes(self, table, rows, axes):
        def kernel():
            assert PinnedMemory.holds(table)
            for row in view(table, 8 * rows * (5 + 3 * axes), np.dtype("i8")).reshape(rows, -1).tolist():
                first, count, word = row[2:5]
                lengths, *strides = np.reshape(row[5:], (axes, 3)).T
                indices = np.unravel_index(np.arange(first, first + count), lengths, order="F")
                target, source = (_words(base + each @ indices, word) for base, each in zip(row, strides, strict=False))
                target[0][target[1]] = source[0][source[1]]

        self.queue(kernel)

    def prepare_strided(self, copies):
        launches = list(kernels.copy_strided(copies))
        return lambda stream=self: [stream.launch_strided(launch.job, launch.rows) for launch in launches]

    def launch_strided(self, job, rows):
        """Queue what strided.cu does with this argument."""
        table = np.frombuffer(job, "i8").reshape(16, 30)[:rows].tolist()

        def kernel():
            # Copies come in no particular order.
            for count, word, *layouts in reversed(table):
                ends = []
                for address, depth, *axes in layouts[:14], layouts[14:]:
                    lengths, strides = np.reshape(axes[: 2 * depth], (depth, 2)).T
                    indices = np.unravel_index(np.arange(count), lengths, order="F")
                    ends.append(_words(address + strides @ indices, word))
                (target, to), (source, from_) = ends
                target[to] = source[from_]
                self.on_strided(layouts[0], layouts[14], count * word)

        self.queue(kernel)

    def on_strided(self, target, source, nbytes):
        """A GPU replaces this, to count what crosses its link."""

    def convert(self, target, source, count, half, widen):
        kernels.convert(target, source, count, half, widen)
        self.queue(lambda: HOST.stream.convert(_reach(target, count), _reach(source, count), count, half, widen))

    def follow(self, stream):
        self.queue(self.user_streams.get(stream, stream).record().synchronize)

    def precede(self, stream):
        self.user_streams.get(stream, stream).queue(self.record().synchronize)

    def follow_event(self, event):
        """The streams of one capture add to one list."""
        assert event.graph == self.graph.number
        if self.graph.last_to_signal is event.stream:
            self.graph.last_to_signal = self

    def operate(self, ops):
        if self.graph is not None:
            assert self.graph.last_to_signal in (None, self), "two branches may run in any order, and deadlock"
            self.graph.last_to_signal = self
        for kind, address, value in ops:
            assert any(0 <= address - page < size for page, size in _registered), "the word is not registered"
            self.queue(functools.partial(_operate, kind, view(address, 4, np.dtype("u4")), value))
        if self.graph is None and any(kind == WRITE for kind, *_ in ops):
            self.run_soon()

    def run_soon(self):
        """Another process may be waiting for the work so far."""
        timer = threading.Timer(0.003, self.record().synchronize)
        timer.daemon = True
        timer.start()

    def run_to(self, mark):
        while self.finished < mark:
            # The thread that has the lock may be at work past the mark, which waits for this one.
            if self.running.acquire(timeout=1e-3):
                due = self.finished < mark
                try:
                    if due:
                        self.pending.popleft()()
                finally:
                    self.finished += due
                    self.running.release()

    def record(self):
        return LateEvent(self, self.queued, self.graph and self.graph.number)

    def synchronize(self):
        self.record().synchronize()


def _operate(kind, word, value):
    if kind == WRITE:
        word[0] = value
    while kind == WAIT and (int(word[0]) - value) & 1 << 31:
        time.sleep(1e-4)


class Graph:
    """The work that streams were given while they were being captured."""

    def __init__(self):
        self.nodes, self.number, self.last_to_signal = [], next(_identities), None

    def launch(self, stream):
        # CUDA too keeps a graph until its last replay is over.
        for node in *self.nodes, lambda: self:
            stream.queue(node)
        stream.run_soon()


class LateEvent(NamedTuple):
    """A position in a LateStream."""

    stream: LateStream
    mark: int
    graph: int | None

    @property
    def done(self):
        """Asking moves the stream on by one piece of work."""
        assert self.graph is None, "a stream that is being captured was queried"
        was_done = self.stream.finished >= self.mark
        self.stream.run_to(min(self.mark, self.stream.finished + 1))
        return was_done

    def synchronize(self):
        assert self.graph is None, "a stream that is being captured was waited for"
        self.stream.run_to(self.mark)


class AllOf(list):
    """An event that stands for several."""

    handle = property(fake_driver.handle_of)

    @property
    def done(self):
        return all(event.done for event in self)

    def synchronize(self):
        for event in self:
            event.synchronize()


class DeviceMemory(Memory):
    """The fake GPU's own or managed memory."""

    def __init__(self, gpu, kind="device"):
        self.gpu, self.exportable = gpu, kind == "device"
        self.pool = f"{kind}:{gpu.ordinal}"

    def allocate(self, nbytes):
        return _allocate(nbytes, self.gpu.ordinal, self.exportable)

    def free(self, address):
        mapped = view(_regions[address].storage, HEADER, BYTE).any()
        assert _regions[address].identity in _held_arrays or not mapped, "scratch freed while a peer has it mapped"
        _storage.free(_remove_region(address))
        self.gpu.exports.sweep_soon()

    def reserve(self):
        return Reserved(self.gpu.ordinal)


class Reserved(AddressRange):
    """Reserved addresses on the fake GPU."""

    page, size = 2 << 20, 1 << 30

    def __init__(self, ordinal):
        self.real = _storage.reserve()
        self.base = _add_region(self.size, self.real.base - HEADER, ordinal, False)

    def map(self, address, nbytes):
        self.real.map(_reach(address, nbytes), nbytes)

    def unmap(self, address, nbytes):
        self.real.unmap(_reach(address, nbytes), nbytes)

    def close(self):
        _remove_region(self.base)
        self.real.close()


class PinnedMemory(SharedMemory):
    """Host memory that the fake GPU's kernels may use."""

    pool = "pinned"

    @staticmethod
    def holds(address):
        return bool(_device.gpu(0).staging.identify(address))


class FakeGpu(Device):
    """A device whose kernels are the host's, run late."""

    def __init__(self, ordinal, uuid, staging):
        super().__init__()
        self.ordinal, self.uuid = ordinal, uuid
        self.memory, self.managed, self.staging = DeviceMemory(self), DeviceMemory(self, "managed"), staging
        self.read_mostly, self.resident = {}, {}
        self.stream = LateStream()
        self.stream.on_strided = self._count_strided
        self.user_streams = self.stream.user_streams
        self._driver = fake_driver.Driver(self)
        self.mapped = set()
        self.owners = {}
        """The UUID of the GPU that each mapping's memory is on."""
        self.link_bytes = 0
        """What its kernels have read from other GPUs and written to them."""
        self.loses = ()
        """Its link to other GPUs may lose the end of "reads" or of "writes", and report nothing."""

    def wait(self, stream):
        self.mark(stream, stream is None).synchronize()

    def mark(self, stream, whole_device):
        streams = list(self.user_streams.values()) if whole_device or stream is None else [self.user_streams[stream]]
        return AllOf(each.record() for each in streams)

    def prepare(self, copies, reduction):
        list(kernels.combine(copies, reduction))
        # Copies come in no particular order.
        copies = list(copies)[::-1]

        def kernel():
            for *sides, nbytes in copies:
                assert all(map(self.reaches, itertools.chain(*sides))), (
                    "a kernel was given an address that is not mapped"
                )
                remote = [sum(map(self._is_remote, side)) for side in sides]
                self.link_bytes += sum(remote) * nbytes
                lost = any(count and way in self.loses for way, count in zip(("reads", "writes"), remote, strict=True))
                reached = ([_reach(address, nbytes) for address in side] for side in sides)
                _combine([ReduceCopy(*reached, max(0, nbytes - 16 * lost))], reduction)()

        return lambda stream=self.stream: stream.queue(kernel)

    def driver_table(self):
        return self._driver.table

    def combine_kernel(self, reduction, words):
        kernels.combiner(reduction, words)
        return self._driver.kernel(reduction, words)

    def message_streams(self):
        return fake_driver.MESSAGE_STREAMS

    def strided_kernel(self):
        return fake_driver.STRIDED_KERNEL

    def _count_strided(self, target, source, nbytes):
        self.link_bytes += nbytes * (self._is_remote(target) + self._is_remote(source))

    def _is_remote(self, address):
        region = _region(address)
        return bool(region) and self.owners.get(region.base, self.uuid) != self.uuid

    def follow_all(self, stream):
        self.user_streams.setdefault(stream, LateStream()).queue(self.mark(None, True).synchronize)
        return True

    def free_and_total(self):
        return (16 << 30) - sum(n for address, n in self.resident.items() if _region(address)), 16 << 30

    def advise(self, address, nbytes, read_mostly):
        self.read_mostly[address] = read_mostly

    def prefetch(self, address, nbytes):
        self.resident[address] = nbytes

    def identify(self, address):
        region = _region(address)
        return region.identity if region else 0

    def reaches(self, address):
        return bool(_region(address)) or PinnedMemory.holds(address)

    def new_stream(self):
        return LateStream()

    def stream_at(self, handle):
        stream = self.user_streams[handle]
        stream.on_strided = self._count_strided
        return stream

    def capture_of(self, stream):
        return getattr(self.user_streams[stream].graph, "number", 0)

    def watch_graph(self, stream):
        graph = weakref.ref(self.user_streams[stream].graph)
        return lambda: graph() is None

    def register(self, address, nbytes):
        _registered.append((address, nbytes))
        return address

    def is_current(self):
        return _device.frontend().ordinal == self.ordinal

    def exportable(self, address):
        return getattr(_region(address), "exportable", False) is True

    def export(self, address):
        region = _region(address)
        if not self.exportable(address):
            raise RuntimeError("memory of this kind cannot be shared")
        handle = struct.pack("Q", region.size) + _storage.export(region.storage).handle + self.uuid
        return Allocation(region.base, region.size, handle)

    def chunk_at(self, address):
        if getattr(region := _region(address), "exportable", False) != "virtual":
            raise RuntimeError("memory of this kind cannot be shared")
        return Chunk(region.base, region.size, region.identity)

    def descriptor_of(self, chunk):
        return os.dup(_storage._blocks[_regions[chunk.base].storage].descriptor)

    def open(self, handle):
        if len(handle) < 48:
            owner = self.uuid
            for descriptor, size in descriptors.fetch(handle):
                storage = _storage.open(_handle_of(descriptor, HEADER + size))
        else:
            size, storage, owner = *struct.unpack("Q", handle[:8]), _storage.open(handle[8:48]), handle[48:]
        view(storage, HEADER, BYTE)[launch_rank()] += 1
        base = _add_region(size, storage, self.ordinal, False)
        self.mapped.add(base)
        self.owners[base] = owner
        return base

    def close(self, base):
        self.mapped.remove(base)
        del self.owners[base]
        storage = _remove_region(base)
        counts = view(storage, HEADER, BYTE)
        counts[launch_rank()] -= bool(counts[launch_rank()])  # The owner may have freed it, which wipes it.
        _storage.close(storage)
