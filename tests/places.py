"""Where a test's arrays live: the host, or a GPU, which is the real one if there is one."""

import contextlib
import functools
import threading
import time
import weakref

import numpy as np

import fake_cupy
import fake_gpu
import internals
import mpicache

REAL_GPU = internals.has_real_gpu()


class Host:
    device = internals.host_device()

    def put(self, values):
        return np.array(values, order="K")

    def get(self, array):
        return array


class HostCache(Host):
    """Host arrays that other ranks can map."""

    def put(self, values):
        values = np.asarray(values)
        array = mpicache.empty(values.size, values.dtype, "host").reshape(values.shape, order="CF"[values.flags.fnc])
        array[...] = values
        return array


class Fake:
    """An array's values arrive only when its stream is waited for, so every test needs that wait."""

    def __init__(self, ordinal):
        self.device = internals.gpu_device(ordinal)
        self.stream = self.device.user_streams[7] = fake_gpu.LateStream()

    def put(self, values, kind="plain"):
        values = np.asarray(values) if np.size(values) > 1 << 24 else np.array(values, order="K")
        exportable = "virtual" if kind == "virtual" else kind in ("plain", "unpooled")
        array = fake_cupy.FakeArray.like(values, self.device.ordinal, 7, exportable)
        self.stream.queue(lambda: np.copyto(array.layout, values))
        return array

    def get(self, array):
        """Waits for the user's streams, but not for mpicache's."""
        self.device.wait(None)
        return array.layout.copy(order="K")

    def fill_slowly(self, array, values):
        """On another stream. Returns a context in which that stream is the current one."""
        array.stream += 1
        self.stream.synchronize()
        stream = self.device.user_streams.setdefault(array.stream, fake_gpu.LateStream())
        stream.queue(lambda: np.copyto(array.layout, values))
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def blocked_stream(self):
        """Gives a function that queues work which takes a long time."""
        self.device.wait(None)
        yield lambda: self.stream.queue(lambda: None)

    def is_blocked(self):
        return bool(self.stream.pending)

    def message_streams(self):
        """Those on which the compiled module queues the copies of messages."""
        return list(self.device._driver._streams.values())

    def address(self, array):
        return array.address

    def release_memory(self):
        self.stream.synchronize()

    def empty(self, shape, dtype="u1"):
        """From whichever allocator is in force."""
        return internals.frontend().array(tuple(np.atleast_1d(shape).tolist()), np.dtype(dtype), None, "C")

    def new_stream(self):
        number = max(100, *(key for gpu in internals.known_gpus() for key in gpu.user_streams)) + 1
        self.device.user_streams[number] = fake_gpu.LateStream()
        return number

    @contextlib.contextmanager
    def on(self, stream):
        frontend = internals.frontend()
        before, frontend.stream = frontend.stream, stream
        yield
        frontend.stream = before

    def fill(self, array, value, slowly=False):
        """On the current stream, and without keeping the array alive."""
        layout = array.layout
        self.device.user_streams[internals.frontend().stream].queue(lambda: np.copyto(layout, value, "unsafe"))

    def peek(self, array):
        """As `get`, but it waits for no stream."""
        return array.layout.copy(order="K")

    def pause(self):
        """Keep the current stream busy for a few milliseconds."""
        self.device.user_streams[internals.frontend().stream].queue(lambda: time.sleep(0.005))

    def copy(self, target, source):
        self.fill(target, source.layout)

    def add(self, array, value):
        """As `fill`."""
        layout = array.layout
        self.device.user_streams[internals.frontend().stream].queue(lambda: np.add(layout, value, out=layout))

    def finish(self, stream):
        self.device.wait(stream)

    def capture(self, stream, work, branches=()):
        """Returns a function that replays what `work` has queued on the stream and on its parallel `branches`."""
        graph, captured = fake_gpu.Graph(), [self.device.user_streams[each] for each in (stream, *branches)]
        for each in captured:
            each.graph = graph
        try:
            with self.on(stream):
                work()
        finally:
            for each in captured:
                each.graph = None
        return lambda: graph.launch(captured[0])

    @contextlib.contextmanager
    def held(self, stream):
        """Later work on the stream, if there is one, waits for the block's end. Gives a test that it still does."""
        released, passed = threading.Event(), []
        if stream:
            self.device.user_streams[stream].queue(lambda: passed.append(released.wait(5)))
        yield lambda: not passed
        released.set()


class Cuda:
    def __init__(self):
        import cupy

        self.cupy = cupy
        self.device = internals.gpu_device(0)
        self.spin = cupy.RawKernel(
            'extern "C" __global__ void spin(long long n) { long long t = clock64(); while (clock64() - t < n); }',
            "spin",
        )

    def put(self, values, kind="plain"):
        cuda = self.cupy.cuda
        allocator = {
            "plain": cuda.get_allocator,
            "async": lambda: self.async_pool.malloc,
            "managed": lambda: cuda.malloc_managed,
            "unpooled": lambda: None,
            "virtual": lambda: self._virtual,
        }[kind]()
        with cuda.using_allocator(allocator):
            return self.cupy.array(values, order="K")

    def _virtual(self, nbytes):
        """From the driver's virtual memory calls, in chunks of one page."""
        space, cuda = self.device.memory.reserve(), self.cupy.cuda
        pages = range(space.base, space.base + nbytes, space.page)
        for page in pages:
            space.map(page, space.page)
        owner = np.empty(0)
        weakref.finalize(
            owner, lambda: ([space.unmap(page, space.page) for page in pages], space.close())
        ).atexit = False
        return cuda.MemoryPointer(cuda.UnownedMemory(space.base, nbytes, owner, self.device.ordinal), 0)

    @functools.cached_property
    def async_pool(self):
        return self.cupy.cuda.MemoryAsyncPool()

    def get(self, array):
        return array.get(order="A")

    def fill_slowly(self, array, values):
        ready = self.put(values)
        self.cupy.cuda.Device().synchronize()
        self.stream = self.cupy.cuda.Stream(non_blocking=True)
        with self.stream:
            self.spin((1,), (1,), (np.int64(200_000_000),))  # About 100 ms.
            array[...] = ready
        self.keep = ready
        return self.stream

    @contextlib.contextmanager
    def blocked_stream(self):
        self.stream = self.cupy.cuda.Stream(non_blocking=True)
        self.spin((1,), (1,), (np.int64(1),), stream=self.stream)
        self.stream.synchronize()
        yield lambda: self.spin((1,), (1,), (np.int64(1_500_000_000),), stream=self.stream)
        self.stream.synchronize()

    def is_blocked(self):
        return not self.stream.done

    def address(self, array):
        return array.data.ptr

    def release_memory(self):
        self.cupy.get_default_memory_pool().free_all_blocks()

    def empty(self, shape, dtype="u1"):
        return self.cupy.empty(shape, dtype)

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def on(self, stream):
        return stream

    def fill(self, array, value, slowly=False):
        if slowly:
            self.spin((1,), (1,), (np.int64(100_000_000),))
        if np.ndim(value):
            array.set(np.asarray(value, array.dtype))
        else:
            array.fill(value)

    def peek(self, array):
        with self.cupy.cuda.Stream(non_blocking=True):
            return self.get(array)

    def pause(self):
        self.spin((1,), (1,), (np.int64(10_000_000),))

    def copy(self, target, source):
        target.data.copy_from_device_async(source.data, source.nbytes)

    def add(self, array, value):
        array += value

    def finish(self, stream):
        stream.synchronize()

    def capture(self, stream, work, branches=()):
        with stream:
            stream.begin_capture(self.cupy.cuda.runtime.streamCaptureModeGlobal)
            try:
                for branch in branches:
                    branch.wait_event(stream.record())
                work()
                for branch in branches:
                    stream.wait_event(branch.record())
            finally:
                graph = stream.end_capture()
        return lambda: graph.launch(stream)

    @contextlib.contextmanager
    def held(self, stream):
        if stream:
            self.spin((1,), (1,), (np.int64(1_000_000_000),), stream=stream)
            event = stream.record()
        yield lambda: not (stream and event.done)


class OfKind:
    """A GPU whose arrays all come from one kind of allocator."""

    def __init__(self, place, kind):
        self.put, self.get = functools.partial(place.put, kind=kind), place.get


def gpu(ordinal=0):
    return _gpu(ordinal)


@functools.cache
def _gpu(ordinal):
    if REAL_GPU:
        return Cuda()
    if not internals.known_gpus():
        fake_cupy.install()
    return Fake(ordinal)


HOST, HOST_CACHE = Host(), HostCache()


def gpu_array(values):
    """For a pickle to name."""
    return gpu().put(values)
