"""The functions of CUDA's driver that the compiled module calls, on a fake GPU. It checks the jobs that they get."""

import ctypes
import itertools
import threading
import weakref
from ctypes import POINTER, c_int, c_uint, c_uint64

from mpicache._device.base import DriverTable, ReduceCopy

NOT_READY, INVALID_VALUE, FIRST_FAILURE = 600, 1, 10_000
OWN_STREAM, STRIDED_KERNEL = 1 << 40, 1 << 41
MESSAGE_STREAMS = OWN_STREAM + 1, OWN_STREAM + 2
_events = weakref.WeakValueDictionary()


def handle_of(event):
    _events[id(event)] = event
    return id(event)


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []


_thread = _Thread()


class Driver:
    def __init__(self, gpu):
        self._gpu, self._context, self._kernels, self._errors = gpu, id(gpu), [], []
        self._streams = {handle: gpu.new_stream() for handle in MESSAGE_STREAMS}
        for stream in self._streams.values():
            stream.on_strided = gpu.stream.on_strided
        word = POINTER(c_uint64)
        self._functions = [
            ctypes.CFUNCTYPE(c_int, *types)(self._reporting(function))
            for function, *types in [
                (self._get_context, word),
                (lambda context: _thread.contexts.append(context), c_uint64),
                (lambda _: _thread.contexts.pop() and 0, word),
                (lambda _: 0, word),
                (self._synchronize_context,),
                (self._synchronize_stream, c_uint64),
                (self._query_stream, c_uint64),
                (lambda event: NOT_READY * (not _events[event].done), c_uint64),
                (self._pointer_attribute, word, c_int, c_uint64),
                (self._launch, c_uint64, *[c_uint] * 7, c_uint64, POINTER(word), c_uint64),
                (self._copy, *[c_uint64] * 4),
                (self._copy_pitched, word, c_uint64),
                (self._batch_memory_ops, c_uint64, c_uint, word, c_uint),
                (self._is_capturing, c_uint64, POINTER(c_int)),
            ]
        ]
        addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in self._functions]
        self.table = DriverTable(self._context, OWN_STREAM, addresses, lambda code: self._errors[code - FIRST_FAILURE])

    def kernel(self, reduction, words):
        if (reduction, words) not in self._kernels:
            self._kernels.append((reduction, words))
        return self._kernels.index((reduction, words)) + 1

    def _reporting(self, function):
        def call(*arguments):
            try:
                return function(*arguments) or 0
            except BaseException as error:
                self._errors.append(f"{type(error).__name__}: {error}")
                return FIRST_FAILURE + len(self._errors) - 1

        return call

    def _require_current(self):
        assert _thread.contexts[-1:] == [self._context], "the GPU is not current"

    def _get_context(self, result):
        result[0] = _thread.contexts[-1] if _thread.contexts else 0

    def _synchronize_context(self):
        self._require_current()
        self._gpu.wait(None)

    def _synchronize_stream(self, stream):
        self._require_current()
        ours = self._gpu.stream if stream == OWN_STREAM else self._streams.get(stream)
        ours.synchronize() if ours else self._gpu.wait(stream)

    def _query_stream(self, stream):
        if stream in self._streams:
            return NOT_READY * (not self._streams[stream].record().done)
        return NOT_READY * bool(self._gpu.user_streams[stream].pending)

    def _copy(self, target, source, nbytes, stream):
        self._require_current()
        self._streams[stream].copy(target, source, nbytes)

    def _copy_pitched(self, copy, stream):
        source, source_pitch, target, target_pitch, width, height = (copy[at] for at in (4, 6, 11, 13, 14, 15))
        assert width <= min(source_pitch, target_pitch) and copy[2] == copy[9] == 4
        for row in range(height):
            self._copy(target + row * target_pitch, source + row * source_pitch, width, stream)

    def _batch_memory_ops(self, stream, count, ops, flags):
        self._require_current()
        self._gpu.stream_at(stream).operate([ops[6 * index : 6 * index + 3] for index in range(count)])

    def _is_capturing(self, stream, result):
        result[0] = bool(self._gpu.capture_of(stream))

    def _pointer_attribute(self, result, attribute, address):
        result[0] = (identity := self._gpu.identify(address)) and identity - 1
        return 0 if identity else INVALID_VALUE

    def _launch(self, kernel, blocks, rows, depth, threads, height, thickness, shared, stream, arguments, extra):
        self._require_current()
        if kernel == STRIDED_KERNEL:
            self._streams[stream].launch_strided(ctypes.string_at(arguments[0], 16 * 30 * 8), rows)
            return
        (reduction, capacity), job = self._kernels[kernel - 1], arguments[0]
        sources, targets, itemsize = job[0] & 0xFFFFFFFF, job[0] >> 32, reduction.dtype.itemsize
        width, lanes, copies = 3 + sources + targets, 16 // itemsize, []
        assert rows * width <= capacity
        for start in itertools.islice(itertools.count(1, width), rows):
            count, head, vectors, *pointers = job[start : start + width]
            assert head + vectors * lanes <= count and blocks * threads >= count - vectors * (lanes - 1)
            assert not vectors or not any((pointer + head * itemsize) % 16 for pointer in pointers)
            assert not any(pointer % reduction.dtype.alignment for pointer in pointers)
            copies.append(ReduceCopy(pointers[:sources], pointers[sources:], count * itemsize))
        on = self._gpu.stream if stream == OWN_STREAM else self._gpu.stream_at(stream)
        self._gpu.prepare(copies, reduction if sources > 1 else None)(on)
