"""What a rank needs to run steps: the names that their source uses, and the log of what they saw."""

import functools
import json
import os
import signal
import time
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
from mpi4py import MPI
from numpy.random import default_rng


class Interrupt(BaseException):
    """Like KeyboardInterrupt, it passes `except Exception`."""


def _interrupt(*_):
    raise Interrupt


def _values(seed, count, dtype, op):
    """Small integers, so that no order of combining up to six ranks rounds, overflows or sets an unsigned top bit."""
    dtype = np.dtype(dtype)
    low, high = (1, 2) if op == "PROD" else (0, 1) if dtype.kind == "b" else (0, 20) if dtype.kind == "u" else (-20, 20)
    # Repeating is far faster than drawing, and with a prime period a misplaced block still shows.
    period = default_rng(seed).integers(low, high + 1, min(count, 10007))
    if dtype.kind == "c" and op != "PROD":
        period = period + 1j * period[::-1]
    return np.resize(period.astype(dtype), count)


def unwrapped(comm):
    """In mpicache.wrap's place, on plain mpi4py."""
    return comm


def idle():
    time.sleep(1e-4)


def flush_buffer():
    """Wait until this rank's buffered messages have gone. MPI.Flush_buffer needs MPI 4.1."""
    MPI.Attach_buffer(MPI.Detach_buffer())


@functools.cache
def _vector(handle, *layout):
    return MPI.Datatype.f2py(handle).Create_vector(*layout).Commit()


def vector(datatype, rows, width, stride):
    return _vector(datatype.py2f(), rows, width, stride)


def error_class(call):
    try:
        call()
    except MPI.Exception as error:
        return MPI.Get_error_string(error.error_class)
    return "no error"


def in_threads(*calls):
    """The first call to fail raises here, while the others may be stuck."""
    pool = ThreadPoolExecutor(len(calls))
    for future in as_completed([pool.submit(call) for call in calls]):
        future.result()
    pool.shutdown()


def finish(method, requests):
    """Finish all the requests by this method of MPI.Request, and return their statuses."""
    call, done = getattr(MPI.Request, method), {}
    while len(done) < len(requests):
        statuses = [MPI.Status() for _ in requests]
        if method.endswith("all"):
            indices = range(len(requests)) if call(requests, statuses) else []
        elif method == "Waitany":
            indices = [call(requests, statuses[0])]
        elif method == "Testany":
            index, flag = call(requests, statuses[0])
            indices = [index] * flag
        else:
            indices = call(requests, statuses)
        assert indices is not None and MPI.UNDEFINED not in indices, f"{method} lost a request after {list(done)}"
        for index, status in zip(indices, statuses, strict=False):
            assert index not in done, f"{method} finished request {index} twice"
            done[index] = status
        if not indices:
            idle()
    return [done[index] for index in range(len(requests))]


class Rank:
    """`memory` is plain, host, gpu or mixed. `log` is a file descriptor, which takes a line of JSON for each step."""

    def __init__(self, memory, log, world, aside, wrap, gpu):
        self.memory, self.log, self.gpu = memory, log, gpu
        self.seen, self.callbacks = [], []
        self.copied, self.unwatched = set(), set()
        delete = functools.partial(self._called, "delete")
        self.keys = {
            "copied": MPI.Comm.Create_keyval(functools.partial(self._called, "copy"), delete),
            "dropped": MPI.Comm.Create_keyval(None, delete),
        }
        self.names = {"MPI": MPI, "world": world, "aside": aside, "wrap": wrap, "keys": self.keys}
        self.names |= {"finish": finish, "flush_buffer": flush_buffer, "idle": idle, "sleep": time.sleep}
        self.names |= {"vector": vector, "error_class": error_class, "in_threads": in_threads}
        for name in "array", "refill", "overwrite", "get", "see", "refused", "interrupted", "clear_attributes":
            self.names[name] = getattr(self, name)
        MPI.Attach_buffer(np.empty(64 << 20, "u1"))
        signal.signal(signal.SIGALRM, _interrupt)

    def run(self, steps):
        for number, code in steps:
            try:
                exec(code, self.names)
            except BaseException as error:
                # Later steps would only hang on what this one left undone. Tracebacks cannot be formatted in __del__.
                frames = [f"{f.f_code.co_filename}:{n}" for f, n in traceback.walk_tb(error.__traceback__)]
                self.write(step=number, error="\n".join([*frames, f"{type(error).__name__}: {error}"]))
                os._exit(1)
            # MPI gives the callbacks of different keys no order.
            self.write(step=number, seen=self.seen + sorted(self.callbacks))
            self.seen, self.callbacks = [], []

    def write(self, **entry):
        os.write(self.log, json.dumps(entry).encode() + b"\n")

    def array(self, seed, count, dtype, op=None, host=False, beside=None):
        """In mixed memory the seed also picks the place, unless `beside` gives another seed for that."""
        values = _values(seed, count, dtype, op)
        on_gpu = self.memory == "gpu" or (self.memory == "mixed" and default_rng([beside or seed, 1]).integers(2))
        return self.gpu.put(values) if on_gpu and not host else values

    def refill(self, array, seed, op):
        values = _values(seed, len(array), array.dtype, op)
        if isinstance(array, np.ndarray):
            array[...] = values
        else:
            self.gpu.fill_slowly(array, values)

    def overwrite(self, array, seed):
        """As `refill`, but on the current stream and without its delay."""
        values = _values(seed, len(array), array.dtype, None)
        if isinstance(array, np.ndarray):
            array[...] = values
        else:
            self.gpu.fill(array, values)

    def get(self, array):
        return array if isinstance(array, np.ndarray) else self.gpu.get(array)

    def see(self, *things):
        self.seen += map(self._describe, things)

    def refused(self, call):
        try:
            call()
        except Exception as error:
            self.seen.append(f"raised {type(error).__module__}.{type(error).__name__}")
        else:
            assert self.memory != "plain", "mpi4py accepted a call that it was expected to refuse"
            self.seen.append("raised nothing")

    def interrupted(self, call):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.12)
            call()
            # The call need not have waited.
            time.sleep(3)
        except Interrupt:
            self.seen.append("the handler's exception arrived")
        else:
            self.seen.append("the handler's exception was lost")

    def clear_attributes(self, comm, copies_too=False):
        """Those on the duplicate that mpi4py makes for itself are out of reach, so all copies cease to be watched."""
        if copies_too:
            self.unwatched |= self.copied
        for key in self.keys.values():
            if comm.Get_attr(key) is not None:
                comm.Delete_attr(key)

    def _called(self, kind, comm, key, value):
        if kind == "copy":
            self.copied.add(value)
        if kind == "copy" or value not in self.unwatched:
            self.callbacks.append(f"{kind} callback for the value {value}")
        return value

    def _describe(self, thing):
        if isinstance(thing, list | tuple):
            return f"{type(thing).__name__}({', '.join(map(self._describe, thing))})"
        if isinstance(thing, dict):
            return f"dict of {self._describe(list(thing.items()))}"
        if isinstance(thing, MPI.Status):
            return f"status: source {thing.source}, tag {thing.tag}, {thing.Get_count()} bytes"
        if isinstance(thing, MPI.Comm):
            base = next(each for each in type(thing).__mro__ if each.__module__ == "mpi4py.MPI")
            return f"{base.__name__}: rank {thing.rank} of {thing.size}"
        if hasattr(thing, "dtype"):
            values = self.get(thing)
            ends = f"{values[:3].tolist()}...{values[-3:].tolist()}"
            return f"{values.dtype.str[1:]}{list(values.shape)} {ends} crc {zlib.crc32(values):08x}"
        return repr(thing)
