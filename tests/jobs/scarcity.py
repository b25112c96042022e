"""The scenarios of test_scarcity.py, for two ranks."""

import contextlib
import ctypes
import json
import os
import re
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
from mpi4py import MPI
from ways import run, taking, ways

import footprint
import mpicache
import places
import soak
from cases import Case
from mpicache import comm

WORLD = MPI.COMM_WORLD
CAP_IPC_LOCK = 14


def small_dev_shm():
    """Each rank shares more than it holds."""
    room = shutil.disk_usage("/dev/shm")
    assert room.total == 64 << 20
    for array, transport in (
        (np.empty(10 << 20), ways()["host-large"].transport),
        (mpicache.empty(10 << 20, "f8", "host"), "direct"),
    ):
        array[:] = comm.rank + 1
        with taking(transport):
            comm.Allreduce(MPI.IN_PLACE, array)
        assert (array == 3).all()
    assert shutil.disk_usage("/dev/shm").used - room.used < 4 << 20


def no_locked_memory():
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
    # Root is exempt from the limit while it has this capability.
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert footprint.libc.capget(header, sets) == 0
    sets[0] &= ~(1 << CAP_IPC_LOCK)
    assert footprint.libc.capset(header, sets) == 0
    for way in ways().values():
        with taking(way.transport):
            way.case(comm).run()


def survive(shortage, calls):
    """Make the calls, each a Case and a form, during a shortage. Returns those that raised, as they must on all."""
    errors = []
    with shortage:
        for case, form in calls:
            try:
                request = case.call(form)
                if form == "nonblocking":
                    request.Wait()
                errors.append(None)
            except mpicache.Error as error:
                errors.append(repr(error))
    assert WORLD.allgather(errors) == [errors] * comm.size
    for (case, _), error in zip(calls, errors, strict=True):
        if not error:
            case.check()
    for way in ways().values():
        way.case(comm).run()
    return [(*call, error) for call, error in zip(calls, errors, strict=True) if error]


def unused_calls(dtype, op):
    """On a new communicator and with empty caches, so that each needs its kernel, its mappings and its scratch."""
    child = comm.Dup()
    calls = [(way.case(child, dtype, op), form) for form in ("blocking", "nonblocking") for way in ways().values()]
    # A call above the eager limit releases the scratch that peers had mapped.
    for _ in range(2):
        mpicache.empty_cache()
        comm.Allreduce(MPI.IN_PLACE, np.zeros(5000))
    places.gpu().device.wait(None)
    return calls


@contextlib.contextmanager
def no_files_on(rank):
    limits, files = resource.getrlimit(resource.RLIMIT_NOFILE), []
    if comm.rank == rank:
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 8, limits[1]))
        with contextlib.suppress(OSError):
            while True:
                files.append(os.open(os.devnull, os.O_RDONLY))
    yield
    for file in files:
        os.close(file)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def no_open_files():
    """The job's first request is among the calls."""
    for rank, op in enumerate(["MAX", "MIN"]):
        failed = survive(no_files_on(rank), unused_calls("f4", op))
        assert not failed, failed
    assert "open files" in str(mpicache.stats()["fallbacks"])


@contextlib.contextmanager
def full_card(gpu):
    runtime, blocks = gpu.cupy.cuda.runtime, []
    gpu.release_memory()
    gpu.async_pool.free_all_blocks()
    WORLD.Barrier()
    # In turn, as each process has leftovers of its own.
    for rank in range(comm.size):
        size = 1 << 36 if rank == comm.rank else 0
        while size >= 512:
            try:
                blocks.append(runtime.malloc(size))
            except runtime.CUDARuntimeError:
                size //= 2
        WORLD.Barrier()
    try:
        mpicache.empty(16 << 20, "u1")
    except mpicache.OutOfMemoryError:
        pass
    else:
        raise AssertionError("the GPU is not full")
    yield
    WORLD.Barrier()
    for block in blocks:
        runtime.free(block)
    WORLD.Barrier()


def full_gpu():
    gpu = places.gpu()
    calls, child = unused_calls("i4", "PROD"), comm.Dup()
    for place in gpu, places.OfKind(gpu, "async"):
        for method in "Allreduce", "Alltoall", "Bcast":
            calls.append((Case(method, 3 << 20).prepare(child, place), "blocking"))
        queued = Case("Allreduce", 1 << 20, "f2", "MAX").prepare(child, place)
        queued.keywords["stream"] = gpu.cupy.cuda.get_current_stream()
        calls.append((queued, "blocking"))
    gpu.device.wait(None)
    failed = survive(full_card(gpu), calls)
    fallbacks = mpicache.stats()["fallbacks"]
    soak.say(*failed, *fallbacks, sep="\n")
    assert any(each["transport"] == "shared" for each in fallbacks)


def in_dev_shm():
    paths = set(re.findall(r"/dev/shm/\S+", Path("/proc/self/maps").read_text()))
    return paths | {str(path) for file in Path("/proc/self/fd").iterdir() if "/dev/shm/" in str(path := file.resolve())}


def kill(name, victim):
    """Rank 0 does it when it first waits for its copies or its kernel. Both ranks are inside the call then."""
    WORLD.Allreduce(MPI.IN_PLACE, np.zeros(1 << 19))
    of_the_library, every = in_dev_shm(), ways()
    for each in "host-large", "host-cached", name:
        with taking(every[each].transport):
            (case := every[each].case(comm)).run()
    pids = WORLD.allgather(os.getpid())
    soak.say(json.dumps({"pids": pids, "files": WORLD.allreduce(list(in_dev_shm() - of_the_library))}))
    if comm.rank == 0:
        stream = places.gpu().device.stream
        synchronize = stream.synchronize

        def strike():
            del stream.synchronize
            os.kill(pids[victim], signal.SIGKILL)
            synchronize()

        stream.synchronize = strike
    case.call()


def kill_the_owner_on_direct():
    kill("gpu-direct", 1)


def kill_the_executor_on_shared():
    kill("gpu-shared", 0)


if __name__ == "__main__":
    run(globals())
