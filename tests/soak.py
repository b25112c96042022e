"""Seeded mixed calls, with every result checked. Fails unless the resources of every rank stay flat.

    mpiexec -n 4 python tests/soak.py --calls 100000 --memory host
    mpiexec -n 4 python tests/soak.py --calls 20000 --memory gpu
    mpiexec -n 3 compute-sanitizer --report-api-errors no --error-exitcode 1 python tests/soak.py --kernels

Samples are taken at rest, after the caches have been emptied: how full those are would hide a small leak.
"""

import argparse
import collections
import ctypes
import dataclasses
import faulthandler
import functools
import gc
import itertools
import os
import random
import signal
import statistics
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal

import mpicache
import oracle
import places
from cases import FORMS, METHODS, UNTOUCHED, Case
from mpicache._accelerator import mappings
from mpicache._communicator.state import engine_of
from mpicache._params import Settings

WORLD = MPI.COMM_WORLD
KIB, MIB = 1 << 10, 1 << 20
# Few, as a GPU compiles a kernel for each.
PAIRS = [("SUM", "f4"), ("SUM", "bfloat16"), ("MAX", "f2"), ("MIN", "i2"), ("BXOR", "u1"), ("PROD", "c16")]
STREAM_METHODS = ["Allreduce", "Bcast", "Allgather", "Reduce_scatter_block"]
# With these, calls that cost little take every transport, in several segments.
SMALL = {
    "eager_limit": 256,
    "shared_threshold": 8 * KIB,
    "host_shared_threshold": 4 * KIB,
    "gpu_combine_threshold": 16 * KIB,
    "twolevel_threshold": KIB,
    "segment_size": 256 * KIB,
}
# Tables that empty_cache() leaves alone. At their real sizes they would still be filling when the run ends.
SHORTER_TABLES = {
    "mpicache._transport.links._MAX_PLANS": 128,
    "mpicache._transport.fused.request._MAX_ARRAYS": 64,
    "mpicache._buffers.elements._MAX_DERIVED": 8,
}
WARM_UP, SAMPLES = 3, 9
# How much a figure may grow after the warm-up: in all, and for each call.
ALLOWED = {
    "busy RSS": (128 * MIB, 0),
    "RSS": (6 * MIB, 40),
    "malloc": (768 * KIB, 20),
    "objects": (4000, 0.02),
    "pools": (0, 0),
    "GPU": (64 * MIB, 0),
    "maps": (24, 0),
    "peer maps": (0, 0),
    "files": (2, 0),
    "threads": (3, 0),
}
# More for a run so short that the MPI library's free lists and Python's caches are still filling.
# It also runs beside other tests, and the GPU's figure is the whole card's.
UNSETTLED = {"malloc": 6 * MIB, "objects": 8000, "GPU": 1 << 50}
IN_BYTES = ["busy RSS", "RSS", "malloc", "pools", "GPU"]

libc = ctypes.CDLL(None)


class MallocInfo(ctypes.Structure):
    _fields_ = [("words", ctypes.c_size_t * 10)]


def malloc_bytes():
    if not hasattr(libc, "mallinfo2"):
        return 0
    libc.mallinfo2.restype = MallocInfo
    words = libc.mallinfo2().words
    return words[4] + words[7]  # hblkhd and uordblks.


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def resources(gpu, comms):
    """Collective. What this rank holds once it has given back all that it can."""
    figures = {"busy RSS": resident_bytes()}
    pools = [engine_of(comm).context.pools for comm in comms]
    # A rank that has closed a mapping has all forget their plans in the next call, and release their scratch.
    for _ in range(2):
        for comm in comms:
            comm.Allreduce(MPI.IN_PLACE, np.zeros(2 * MIB, "u1"), MPI.BOR)
        gc.collect()
        mpicache.empty_cache()
        for each in pools:
            each.empty()
    for each in gc.get_objects():
        if type(each) is type(opened_mappings) and each.cache_info().maxsize:
            each.cache_clear()
    on_the_card = gpu and places.REAL_GPU
    if gpu:
        gpu.accelerator.wait(None)
        gpu.release_memory()
    if on_the_card:
        gpu.async_pool.free_all_blocks()
        gpu.cupy.get_default_pinned_memory_pool().free_all_blocks()
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    WORLD.Barrier()
    free, total = gpu.accelerator.free_and_total() if on_the_card else (0, 0)
    WORLD.Barrier()
    tallies = [pool for each in set(pools) for pool in each.stats().values()]
    return figures | {
        "RSS": resident_bytes(),
        "malloc": malloc_bytes(),
        "objects": sys.getallocatedblocks(),
        "pools": sum(pool["live_bytes"] + pool["cached_bytes"] for pool in tallies),
        "GPU": total - free,
        "maps": len(Path("/proc/self/maps").read_bytes().splitlines()),
        "peer maps": len(opened_mappings(gpu)),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


@functools.cache
def opened_mappings(gpu):
    """From the first call on. They are counted at the back end, where one that its table has lost still shows."""
    opened = []

    def watch(accelerator):
        open_, close = accelerator.open, accelerator.close

        def opening(handle):
            opened.append(base := open_(handle))
            return base

        def closing(base):
            close(base)
            opened.remove(base)

        accelerator.open, accelerator.close = opening, closing

    mappings.close_all_idle()
    for place in filter(None, [places.HOST, gpu]):
        watch(place.accelerator)
    return opened


def growth(samples):
    """A line for each figure that grew from the first third of the samples to the last. Each has its `calls`."""
    third = max(1, len(samples) // 3)

    def change(name):
        early, late = (statistics.median(each[name] for each in part) for part in (samples[:third], samples[-third:]))
        return late - early

    calls = change("calls")
    return [
        f"{name} grew by {change(name):,.0f} in {calls:,.0f} calls"
        for name, (in_all, each_call) in ALLOWED.items()
        if change(name) > in_all + each_call * calls + UNSETTLED.get(name, 0) * (samples[0]["calls"] < 1000)
    ]


def communicator(**settings):
    plain = WORLD.Dup()
    engine_of(plain, dataclasses.replace(Settings(), **settings))
    return mpicache.wrap(plain)


def transports():
    counts = collections.Counter()
    for by_transport in mpicache.stats()["calls"].values():
        counts.update({transport: tally["count"] for transport, tally in by_transport.items()})
    return counts


class Arrays:
    """A place for a Case, which fills its arrays on the current stream. After `again` it gives out the same ones."""

    def __init__(self, gpu, kind, offset=0):
        self.gpu, self.kind, self.offset = gpu, kind, offset
        self.made, self.given = [], 0

    def again(self):
        self.given = 0
        return self

    def put(self, values):
        index, self.given = self.given, self.given + 1
        if index >= len(self.made) or self.made[index].shape != values.shape:
            self.made[index : index + 1] = [self._empty(values.shape, values.dtype)]
        array = self.made[index]
        if not self.gpu:
            array[...] = values
        elif values.size:
            self.gpu.fill(array, values)
        return array

    def get(self, array):
        return self.gpu.get(array) if self.gpu else array

    def _empty(self, shape, dtype):
        shape = (shape[0] + self.offset, *shape[1:])
        if self.kind == "cache":
            array = mpicache.empty(shape, dtype, "device" if self.gpu else "host")
        elif self.kind == "async":
            array = self.gpu.put(np.zeros(shape, dtype), "async")
            if not places.REAL_GPU:
                # The fake one fills it on its default stream, whichever is current.
                self.gpu.accelerator.wait(None)
        else:
            array = (self.gpu or np).empty(shape, dtype)
        return array[self.offset :] if self.offset else array


def expect(place, array, values):
    assert_array_equal(place.get(array), values, strict=True)


def strided_message(comm, place, rows, width, dtype, seed):
    """The first columns of a matrix go to the next rank, in place of its last ones."""
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    columns = 2 * width + 1
    mine, theirs = (oracle.values(rank, rows * columns, dtype, seed) for rank in (comm.rank, left))
    expected, size = mine.reshape(rows, columns).copy(), mine.itemsize
    expected[:, -width:] = theirs.reshape(rows, columns)[:, :width]
    array, datatype = place.put(mine), MPI.BYTE.Create_vector(rows, width * size, columns * size).Commit()
    comm.Sendrecv([array, 1, datatype], right, 0, [array[width + 1 :], 1, datatype], left, 0)
    datatype.Free()
    expect(place, array, expected.ravel())


def fused_call(comm, place, shapes, op, dtype, seed, step=1):
    """Bcast_many if there is no op. With a `step`, the arrays are strided views."""
    root, key = seed % comm.size, (slice(None), slice(None, None, step))

    def values(rank):
        return [oracle.values(rank, a * b, dtype, seed + n).reshape(a, b) for n, (a, b) in enumerate(shapes)]

    inputs = [values(rank) for rank in range(comm.size)]
    arrays = [place.put(each) for each in inputs[comm.rank]]
    if op:
        comm.Allreduce_many([array[key] for array in arrays] if step > 1 else arrays, getattr(MPI, op))
    else:
        comm.Bcast_many({f"layer {n}": array[key] if step > 1 else array for n, array in enumerate(arrays)}, root)
    for array, *parts in zip(arrays, *inputs, strict=True):
        expected = parts[comm.rank].copy()
        expected[key] = (oracle.combined(op, parts) if op else parts[root])[key]
        expect(place, array, expected)


class Soak:
    """Whatever the ranks must agree on is drawn from `common`, in the same way on all. Steps return their calls."""

    def __init__(self, gpu, seed):
        self.gpu = gpu
        self.common, self.own = random.Random(seed), random.Random(f"{seed} {WORLD.rank}")
        self.comms = [mpicache.comm, communicator(**SMALL), communicator(**SMALL, transport=("staged",))]
        self.streams = [gpu.new_stream() for _ in range(3)] if gpu else []
        # Without a live array, the stream-ordered pool gives its memory back at every wait, which is slow.
        self.anchor = gpu and gpu.put(np.zeros(1), "async")
        self.kept = collections.deque(maxlen=6)
        self.weights = {
            self.collective: 380,
            self.repeat: 200,
            self.in_flight: 60,
            self.persistent: 25,
            self.message: 90,
            self.strided: 20,
            self.fused: 35,
            self.sharded: 5,
            self.lowercase: 50,
            self.short_lived_communicator: 8,
            self.give_back: 3,
            self.on_a_stream: 70 * bool(gpu),
        }

    def step(self):
        (step,) = self.common.choices(list(self.weights), list(self.weights.values()))
        self.dawdle()
        if not self.gpu or self.own.random() < 0.5:
            return step()
        with self.gpu.on(self.own.choice(self.streams)):
            return step()

    def dawdle(self):
        if self.own.random() < 0.04:
            time.sleep(self.own.expovariate(2000))

    def comm(self):
        return self.common.choices(self.comms, [5, 4, 1])[0]

    def seed(self):
        return self.common.getrandbits(24)

    def nbytes(self):
        low, high = self.common.choices([(0, 0), (0, 10), (10, 15), (15, 19), (20, 22.3)], [2, 30, 57, 10, 1])[0]
        return int(2 ** self.common.uniform(low, high)) if high else 0

    def place(self):
        kinds = {"plain": 5, "cache": 3, "async": 2 * bool(self.gpu), "any": 1}
        (kind,) = self.common.choices(list(kinds), list(kinds.values()))
        gpu = self.gpu
        if kind == "any":
            kind, gpu = self.own.choice(["plain", "cache"]), self.own.choice([gpu, None])
        return Arrays(gpu, kind, self.own.choice([0, 0, 0, 1, 3]))

    def case(self, comm, methods=METHODS):
        method, (op, dtype), seed = self.common.choice(methods), self.common.choice(PAIRS), self.seed()
        blocks = 1 if method in ("Allreduce", "Reduce", "Scan", "Exscan", "Bcast") else comm.size
        count = self.nbytes() // np.dtype(dtype).itemsize // blocks
        return Case(method, count, dtype, op, seed % comm.size, self.common.random() < 0.3, seed)

    def collective(self, comm=None):
        comm, place = comm or self.comm(), self.place()
        case = self.case(comm).prepare(comm, place)
        case.run(self.common.choice(["blocking", "blocking", "nonblocking"]))
        if comm in self.comms and case.count < 20_000 and self.common.random() < 0.05:
            self.kept.append(case)
        return 1

    def refill(self, case):
        """The same arrays, with other values unless that would change the counts."""
        case.seed += not case.uneven
        return case.prepare(case.comm, case.place.again())

    def repeat(self):
        if not self.kept:
            return 0
        self.refill(self.common.choice(self.kept)).run(self.common.choice(FORMS[:2]))
        return 1

    def in_flight(self):
        comms = [self.comm() for _ in range(self.common.randint(2, 5))]
        cases = [self.case(comm).prepare(comm, self.place()) for comm in comms]
        requests = [case.call("nonblocking") for case in cases]
        calls = len(cases) + self.common.choice([self.collective, self.message, int])()
        self.dawdle()
        self.finish(requests)
        for case in cases:
            case.check()
        return calls

    def finish(self, requests):
        self.own.shuffle(requests)
        way = self.own.random()
        if way < 0.3:
            MPI.Request.Waitall(requests)
            return
        for request in requests:
            while way < 0.5 and not request.Test():
                os.sched_yield()
            request.Wait()

    def persistent(self):
        comm, starts = self.comm(), self.common.randint(1, 3)
        case = self.case(comm)
        # Open MPI 5.0 never frees the scratch of a persistent collective of its own, which is as long as the message.
        if case.count * np.dtype(case.dtype).itemsize <= engine_of(comm).eager_limit:
            case.count %= 5
        request = case.prepare(comm, self.place()).call("persistent")
        for start in range(starts):
            if start:
                self.refill(case)
            request.Start()
            self.finish([request])
            case.check()
        request.Free()
        return starts

    def on_a_stream(self):
        comm, queued = self.comm(), []
        for _ in range(self.common.randint(1, 3)):
            stream = self.own.choice(self.streams)
            with self.gpu.on(stream):
                case = self.case(comm, STREAM_METHODS).prepare(comm, self.place())
            case.keywords["stream"] = stream
            case.call()
            queued.append((case, stream))
        for case, stream in queued:
            self.gpu.finish(stream)
            case.check()
        return len(queued)

    def message(self):
        comm, place, count, seed = self.comm(), self.place(), self.nbytes() // 4, self.seed()
        left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        send = place.put(oracle.values(comm.rank, count, "f4", seed))
        recv = place.put(np.full(count, UNTOUCHED, "f4"))
        match self.own.randrange(5):
            case 0:
                comm.Sendrecv(send, right, 0, recv, left, 0)
            case 1:
                comm.Sendrecv_replace(recv := send, right, 0, left, 0)
            case 2:
                self.finish([comm.Irecv(recv, left, 0), comm.Isend(send, right, 0)])
            case 3:
                request = comm.Isend(send, right, 0)
                comm.Recv(recv, left, 0)
                request.Wait()
            case 4:
                request = comm.Recv_init(recv, left, 0)
                request.Start()
                comm.Send(send, right, 0)
                request.Wait()
                request.Free()
        expect(place, recv, oracle.values(left, count, "f4", seed))
        return 1

    def strided(self):
        rows, width, dtype = self.common.randint(1, 300), self.common.randint(1, 9), self.common.choice(PAIRS)[1]
        place = self.place()
        # mpi4py, which gets the host's arrays, has no bfloat16.
        strided_message(self.comm(), place, rows, width, dtype.replace("bfloat16", "f8"), self.seed())
        return 1

    def fused(self):
        op, dtype = self.common.choice(PAIRS)
        shapes = [(self.common.randint(1, 60), self.common.randint(0, 90)) for _ in range(self.common.randint(1, 4))]
        op, step = self.common.choice([op, None]), self.common.choice([1, 1, 2])
        fused_call(self.comm(), self.place(), shapes, op, dtype, self.seed(), step)
        return 1

    def sharded(self):
        comm, place, width = self.comm(), self.place(), self.common.randint(1, 50)
        whole = oracle.values(0, 40 * width * comm.size, "f4", self.seed()).reshape(40, -1)
        shard = place.put(np.zeros((40, width), "f4"))
        comm.Bcast_sharded(None if comm.rank else [place.put(whole)], [shard], [list(range(comm.size))], 1)
        expect(place, shard, np.hsplit(whole, comm.size)[comm.rank])
        return 1

    def lowercase(self):
        comm, count, seed = self.comm(), self.nbytes() // 4 // WORLD.size, self.seed()
        place, root, left = Arrays(self.gpu, "plain"), seed % comm.size, (comm.rank - 1) % comm.size
        values = [oracle.values(rank, count, "f4", seed) for rank in range(comm.size)]
        mine = {"rank": comm.rank, "array": place.put(values[comm.rank])}
        match self.common.randrange(5):
            case 0:
                received = {root: comm.bcast(mine, root)}
            case 1:
                received = dict(enumerate(comm.allgather(mine)))
            case 2:
                received = dict(enumerate(comm.alltoall([mine] * comm.size)))
            case 3:
                received = {left: comm.sendrecv(mine, (comm.rank + 1) % comm.size, 1, None, left, 1)}
            case 4:
                received = dict(enumerate(comm.gather(mine, root) or []))
        for rank, message in received.items():
            assert message["rank"] == rank
            expect(place, message["array"], values[rank])
        return 1

    def short_lived_communicator(self):
        parent, colours = self.comm(), self.common.randrange(3)
        comm = parent.Split(parent.rank % colours, -parent.rank) if colours else parent.Dup()
        calls = sum(self.collective(comm) for _ in range(3))
        comm.Free()
        return calls

    def give_back(self):
        """On some ranks only."""
        if self.own.random() < 0.5:
            mpicache.empty_cache()
            for comm in self.comms[1:]:
                engine_of(comm).context.pools.empty()
        if self.gpu and self.own.random() < 0.5:
            self.gpu.release_memory()
        return 0


def tour_of_kernels(gpu, pairs):
    """Launch each kernel on odd lengths and misaligned slices. Returns the names of those that no rank launched."""
    launched, stream = set(), type(gpu.accelerator.stream)
    ways = {"combine": (type(gpu.accelerator), "prepare")}
    ways |= {name: (stream, name) for name in ("convert", "copy_runs", "copy_boxes")}
    originals = {kernel: getattr(*way) for kernel, way in ways.items()}

    def spy(kernel):
        return lambda *arguments: launched.add(kernel) or originals[kernel](*arguments)

    for kernel, way in ways.items():
        setattr(*way, spy(kernel))
    direct, shared, staged = (communicator(**SMALL, transport=(name,)) for name in ("direct", "shared", "staged"))
    # Only a call that is combined twice widens its halves.
    nodes = communicator(**SMALL, node_size=2, transport=("twolevel", "direct", "staged"))
    aligned, shifted, askew = (functools.partial(Arrays, gpu, "plain", offset) for offset in (0, 1, WORLD.rank))
    for seed, (op, dtype) in enumerate(pairs):
        for place, count in (aligned, 4099), (shifted, 1031), (askew, 517):
            Case("Allreduce", count, dtype, op, in_place=count < 1000, seed=seed).prepare(direct, place()).run()
    for method, (op, dtype) in zip(METHODS, itertools.cycle(PAIRS), strict=False):
        for comm in direct, shared:
            Case(method, 1003, dtype, op).prepare(comm, askew()).run()
    Case("Allreduce", 9001).prepare(staged, shifted()).run()
    for op, dtype in ("SUM", "bfloat16"), ("MAX", "f2"):
        Case("Allreduce", 3001, dtype, op).prepare(nodes, askew()).run()
    for dtype in "u1", "i2", "f4", "f8", "c16":
        strided_message(direct, shifted(), 101, 37, dtype, 0)
        for comm in direct, shared:
            fused_call(comm, askew(), [(33, 47), (1, 5), (129, 3)], None, dtype, 0, step=2)
    fused_call(shared, askew(), [(33, 47), (129, 3)], "SUM", "f4", 0, step=3)
    # So many arrays take the kernel with the longest list of arguments.
    fused_call(direct, aligned(), [(3, 5 + n) for n in range(40)], "SUM", "f4", 0)
    for comm in direct, shared, staged, nodes:
        pools = engine_of(comm).context.pools
        comm.Free()
        pools.empty()
    for kernel, way in ways.items():
        setattr(*way, originals[kernel])
    return set(ways).difference(*WORLD.allgather(launched))


def say(*words, sep=" "):
    if WORLD.rank == 0:
        print(*words, sep=sep, flush=True)


def check_kernels():
    gpu = places.gpu()
    if places.REAL_GPU:
        # A pool's arrays lie side by side, where the sanitizer cannot see an access past the end of one.
        gpu.cupy.cuda.set_allocator(None)
    missed = tour_of_kernels(gpu, oracle.PAIRS)
    say("transports:", dict(transports()))
    return [f"{kernel} was not launched (convert needs three ranks)" for kernel in sorted(missed)]


def check_soak(calls, gpu, seed):
    # Each sample collects garbage, which would otherwise walk all the modules.
    gc.freeze()
    for name, size in SHORTER_TABLES.items():
        mock.patch(name, size).start()
    opened_mappings(gpu)
    if gpu:
        tour_of_kernels(gpu, PAIRS)
    before = transports()
    soak, samples, made, start = Soak(gpu, seed), [], 0, time.monotonic()
    say("The most on any rank, with bytes in MiB:")
    say("".join(f"{name:>10}" for name in ("calls", "seconds", *ALLOWED)))
    for number in range(1, WARM_UP + SAMPLES + 1):
        while made < calls * number // (WARM_UP + SAMPLES):
            try:
                made += soak.step()
            except Exception as error:
                error.add_note(f"on rank {WORLD.rank}, after {made} calls with seed {seed}")
                raise
        soak.kept.clear()
        samples.append(resources(gpu, soak.comms) | {"calls": made})
        everyone = WORLD.allgather(samples[-1])
        most = {name: max(each[name] for each in everyone) for name in ALLOWED}
        cells = [f"{value / MIB:10.2f}" if name in IN_BYTES else f"{value:10}" for name, value in most.items()]
        say(f"{made:10}{time.monotonic() - start:10.1f}{''.join(cells)}", "warm-up" * (number <= WARM_UP))
    taken = WORLD.allreduce(transports() - before)
    say("transports, over all ranks:", dict(taken))
    wanted = ["native", "staged", "shared", "direct"] if engine_of(mpicache.comm).context.one_node else []
    grown = WORLD.allreduce([f"rank {WORLD.rank}: {line}" for line in growth(samples[WARM_UP:])])
    return grown + [f"no call took {name}" for name in wanted if not taken[name] and not (gpu and name == "native")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--memory", choices=["host", "gpu"], default="host")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kernels", action="store_true", help="only launch every kernel, for compute-sanitizer")
    options = parser.parse_args()
    faulthandler.enable()
    # A job that is ended for taking too long shows where it was.
    faulthandler.register(signal.SIGTERM, chain=True)
    try:
        if options.kernels:
            problems = check_kernels()
        else:
            problems = check_soak(options.calls, places.gpu() if options.memory == "gpu" else None, options.seed)
    except Exception:
        traceback.print_exc()
        WORLD.Abort(1)
    say("\n".join(f"FAILED: {problem}" for problem in problems) or "passed")
    WORLD.Barrier()
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
