"""Arrays on the fake GPU, in CuPy's place, and putting both under mpicache."""

import contextlib
import math
import os
import threading
import types
import weakref

import numpy as np

import fake_nccl
import mpicache
from fake_gpu import BYTE, FakeGpu, PinnedMemory, _allocate, _held_arrays, _reach, _region, _remove_region, _storage
from mpicache import _device
from mpicache._device.cuda import libnccl
from mpicache._device.host import view


class BaseMemory:
    """An allocation, and the object that keeps it alive. As in CuPy, the subclass says who owns it."""

    def __init__(self, ptr, size, owner, device_id=0):
        self.ptr, self.size, self.owner, self.device_id = ptr, size, owner, device_id


class Memory(BaseMemory):
    """Memory that CuPy got straight from the driver."""


class PooledMemory(BaseMemory):
    """Memory from CuPy's pool."""


class UnownedMemory(BaseMemory):
    """Memory that someone else may free."""


class Leased(UnownedMemory):
    """Memory from mpicache's cache."""

    leased = True


class MemoryPointer:
    """An address inside an allocation."""

    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


class Device(contextlib.nullcontext):
    """An array's GPU."""

    def __init__(self, ordinal):
        super().__init__(self)
        self.ordinal = ordinal

    def synchronize(self):
        _device.gpu(self.ordinal).wait(None)


cuda = types.SimpleNamespace(
    Memory=Memory,
    MemoryPointer=MemoryPointer,
    UnownedMemory=UnownedMemory,
    memory=types.SimpleNamespace(PooledMemory=PooledMemory),
    get_current_stream=lambda ordinal: types.SimpleNamespace(ptr=_device.frontend().stream),
)


class FakeArray:
    """Has the attributes of CuPy's array that the product reads, and can be pickled and added."""

    def __init__(self, layout, address, owner, stream):
        """`owner` is the allocation, or another array in it."""
        memory = owner.data.mem if isinstance(owner, FakeArray) else owner
        self.layout, self.address, self.stream = layout, address, stream
        self.data = MemoryPointer(memory, address - memory.ptr)

    @classmethod
    def like(cls, host, ordinal, stream, exportable=True):
        if not host.size:
            return cls(host, 0, Memory(0, 0, None, ordinal), stream)
        base = _allocate(host.nbytes, ordinal, exportable)
        order = "F" if host.flags.fnc else "C"
        layout = view(_reach(base, host.nbytes), host.nbytes, host.dtype).reshape(host.shape, order=order)
        memory = PooledMemory(base, host.nbytes, None, ordinal)
        weakref.finalize(memory, lambda: _storage.free(_remove_region(base))).atexit = False
        return cls(layout, base, memory, stream)

    nbytes = property(lambda self: self.layout.nbytes)
    dtype = property(lambda self: self.layout.dtype)
    shape = property(lambda self: self.layout.shape)
    flags = property(lambda self: self.layout.flags)
    strides = property(lambda self: self.layout.strides)
    device = property(lambda self: Device(self.data.device_id))

    def values(self):
        _device.gpu(0).wait(None)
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

    def reshape(self, shape):
        assert self.flags.c_contiguous
        return FakeArray(self.layout.reshape(shape), self.address, self, self.stream)

    def transpose(self, *axes):
        return FakeArray(self.layout.transpose(*axes), self.address, self, self.stream)

    @property
    def __cuda_array_interface__(self):
        return {**self.layout.__array_interface__, "data": (self.address, False), "stream": self.stream}


ndarray = FakeArray


def filled(values):
    array = FakeArray.like(values, 0, 7)
    np.copyto(array.layout, values)
    return array


class Frontend(threading.local):
    """Stands in for the CuPy front end. A stream is its number in `user_streams`."""

    ordinal, stream, chosen, OutOfMemoryError = 0, 7, None, mpicache.OutOfMemoryError

    locators = (lambda: 0), cuda.get_current_stream

    def count(self):
        return 2

    def select(self, ordinal):
        self.ordinal = ordinal

    def queue_of(self, stream):
        self.identify(stream)
        return next(gpu for gpu in _device._gpus.values() if stream in gpu.user_streams), stream

    def nccl(self):
        return libnccl.Library(fake_nccl)

    def current(self):
        return _device.gpu(0), self.stream

    def identify(self, stream):
        if not isinstance(stream, int | None):
            raise TypeError("stream must be a CUDA stream")
        return _device.gpu(0), stream or self.stream

    def allocator(self):
        return self.chosen or self._own_memory

    def _own_memory(self, nbytes):
        return FakeArray.like(np.empty(nbytes, BYTE), 0, self.stream).data

    @contextlib.contextmanager
    def using(self, allocator):
        before, self.chosen = self.chosen, allocator
        yield
        self.chosen = before

    def pointer(self, owner, lease, nbytes):
        _held_arrays.add(owner.identify(lease[0]))
        return MemoryPointer(Leased(lease[0], nbytes, lease[1], owner.ordinal), 0)

    def check_type(self, dtype):
        if dtype.kind in "SUM":
            raise ValueError(f"Unsupported dtype {dtype}")

    def array(self, shape, dtype, pointer, order):
        nbytes = math.prod(shape) * dtype.itemsize
        pointer = pointer or self.allocator()(nbytes)
        values = view(_reach(pointer.ptr, nbytes), nbytes, dtype) if nbytes else np.empty(0, dtype)
        return FakeArray(values.reshape(shape, order=order), pointer.ptr, pointer.mem, self.stream)

    def is_array(self, data):
        return isinstance(data, np.ndarray | FakeArray)

    def fill(self, target, source):
        np.copyto(target.layout, source.values() if isinstance(source, FakeArray) else source, "same_kind")

    def sparse_like(self, matrix):
        return types.SimpleNamespace(format=matrix.format, shape=matrix.shape)


def install():
    """GPU 0 is shared by all ranks, and each rank has a GPU 1 of its own."""
    # This starts MPI, which pytest's first process must not: Open MPI 4 then leaves variables for xdist's workers that
    # make their mpiexec fail.
    from mpicache._calls import adapters, pickling

    class Adapter(adapters.CuPy):
        """CuPy's adapter, on this module. Each fake array has its own stream, which only its interface names."""

        module, name = pickled_type = __name__, "ndarray"
        inspect, sketch, on_device = adapters.Adapter.inspect, adapters.Adapter.sketch, adapters.Adapter.on_device
        stream_of = adapters.Adapter.stream_of

    pinned = PinnedMemory()
    _device._gpus.update({0: FakeGpu(0, b"shared", pinned), 1: FakeGpu(1, b"%d" % os.getpid(), pinned)})
    frontend = Frontend()
    _device.gpus_possible = _device.has_gpu = lambda: True
    _device.frontend = lambda: frontend
    _device.driver.ordinal_of = lambda address, pinned_too: getattr(
        _region(address), "ordinal", 0 if pinned_too and PinnedMemory.holds(address) else None
    )
    adapters.ADAPTERS.append(Adapter)
    pickling.watch_libraries()
