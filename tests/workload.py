"""Seeded mixed calls, with every result checked."""

import collections
import math
import os
import random
import time

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import oracle
import places
from cases import FORMS, METHODS, UNTOUCHED, Case

WORLD = MPI.COMM_WORLD
KIB = 1 << 10
# Few, as a GPU compiles a kernel for each.
PAIRS = [("SUM", "f4"), ("SUM", "bfloat16"), ("MAX", "f2"), ("MIN", "i2"), ("BXOR", "u1"), ("PROD", "c16")]
# With these, calls that cost little take every transport, in several segments.
SMALL = {
    "eager_limit": 256,
    "shared_threshold": 8 * KIB,
    "host_shared_threshold": 4 * KIB,
    "gpu_combine_threshold": 16 * KIB,
    "twolevel_threshold": KIB,
    "segment_size": 256 * KIB,
}


def communicator(**settings):
    return internals.set_up(WORLD.Dup(), **settings)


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
                self.gpu.device.wait(None)
        else:
            array = (self.gpu or np).empty(shape, dtype)
        return array[self.offset :] if self.offset else array


def expect(place, array, values):
    assert_array_equal(place.get(array), values, strict=True)


def strided_message(comm, place, rows, width, dtype, seed, regular=True):
    """The first columns of a matrix go to the next rank, in place of its last ones."""
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    columns = 2 * width + 1
    mine, theirs = (oracle.values(rank, rows * columns, dtype, seed) for rank in (comm.rank, left))
    expected, size = mine.reshape(rows, columns).copy(), mine.itemsize
    expected[:, -width:] = theirs.reshape(rows, columns)[:, :width]
    # With two rows exchanged, no strides describe it.
    order = range(rows) if regular else [1, 0, *range(2, rows)]
    array = place.put(mine)
    datatype = MPI.BYTE.Create_indexed_block(width * size, [row * columns * size for row in order]).Commit()
    comm.Sendrecv([array, 1, datatype], right, 0, [array[width + 1 :], 1, datatype], left, 0)
    datatype.Free()
    expect(place, array, expected.ravel())


def strided_exchange(comm, place, rows, width, dtype):
    """An Alltoall from the first columns of one matrix to the last ones of another, with the columns reversed."""
    shape, mine = (comm.size, rows, 2 * width + 1), comm.rank
    values = [oracle.values(rank, math.prod(shape), dtype).reshape(shape) for rank in range(comm.size)]
    expected = values[mine].copy()
    expected[..., :width:-1] = [each[mine, :, :width] for each in values]
    send, recv = (place.put(values[mine].ravel()) for _ in range(2))
    views = send.reshape(shape)[..., :width], recv.reshape(shape)[..., :width:-1]
    comm.Alltoall(*map(mpicache.strided, views))
    expect(place, recv, expected.ravel())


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
        self.rings = [comm.Create_cart([comm.size], [True]) for comm in self.comms[:2]]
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
            self.halo: 15,
            self.strided: 20,
            self.transpose: 15,
            self.neighbours: 15,
            self.fused: 35,
            self.sharded: 5,
            self.lowercase: 50,
            self.large_lowercase: 6,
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
        if case.count * np.dtype(case.dtype).itemsize <= internals.eager_limit(comm):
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
                case = self.case(comm).prepare(comm, self.place())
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

    def halo(self):
        """Faces in new allocations, which nothing but these messages can have made a peer map."""
        comm, count, seed = self.comm(), 2 ** self.common.randint(10, 16) + 1, self.seed()
        sides = [((comm.rank + step) % comm.size, (comm.rank - step) % comm.size) for step in (1, -1)]
        place, kind = self.gpu or places.HOST, ["unpooled"] * bool(self.gpu)
        sent = [place.put(oracle.values(comm.rank, count, "f4", seed + tag), *kind) for tag in range(2)]
        received = [place.put(np.full(count, UNTOUCHED, "f4"), *kind) for _ in range(2)]
        if self.gpu and not places.REAL_GPU:
            # The fake one fills them on its default stream, whichever is current.
            self.gpu.device.wait(None)
        persistent = self.own.random() < 0.3
        send, recv = (comm.Send_init, comm.Recv_init) if persistent else (comm.Isend, comm.Irecv)
        posts = [(send, sent[tag], dest, tag) for tag, (dest, _) in enumerate(sides)]
        posts += [(recv, received[tag], source, tag) for tag, (_, source) in enumerate(sides)]
        self.own.shuffle(posts)
        requests = [post(*arguments) for post, *arguments in posts]
        if persistent:
            MPI.Prequest.Startall(requests)
        self.finish(requests)
        for request in requests if persistent else ():
            request.Free()
        for tag, (_, source) in enumerate(sides):
            expect(place, received[tag], oracle.values(source, count, "f4", seed + tag))
        return 2

    def transpose(self):
        """Alltoallw on subarray types, from slabs of rows to slabs of columns."""
        comm, place, seed = self.comm(), self.place(), self.seed()
        rows, width, ranks = self.common.randint(1, 60), self.common.randint(1, 200), range(comm.size)
        slabs = [oracle.values(rank, rows * width * comm.size, "f4", seed) for rank in ranks]
        send, recv = place.put(slabs[comm.rank]), place.put(np.full_like(slabs[0], UNTOUCHED))
        block, blocks = [rows, width], ([1] * comm.size, [0] * comm.size)
        sent = [MPI.FLOAT.Create_subarray([rows, width * comm.size], block, [0, width * n]).Commit() for n in ranks]
        received = [MPI.FLOAT.Create_subarray([rows * comm.size, width], block, [rows * n, 0]).Commit() for n in ranks]
        self.call(comm, "Alltoallw", [send, blocks, sent], [recv, blocks, received])
        for datatype in sent + received:
            datatype.Free()
        expect(
            place, recv, np.hsplit(np.concatenate(slabs).reshape(rows * comm.size, -1), comm.size)[comm.rank].ravel()
        )
        return 1

    def neighbours(self):
        """Both get the same block: in a ring of two, libraries disagree on which is whose."""
        ring, place, count, seed = self.common.choice(self.rings), self.place(), self.nbytes() // 8, self.seed()
        mine, *theirs = (oracle.values(rank, count, "f4", seed) for rank in (ring.rank, *ring.Shift(0, 1)))
        method, copies = self.common.choice([("Neighbor_allgather", 1), ("Neighbor_alltoall", 2)])
        send, recv = place.put(np.tile(mine, copies)), place.put(np.full(2 * count, UNTOUCHED, "f4"))
        self.call(ring, method, send, recv)
        expect(place, recv, np.concatenate(theirs))
        return 1

    def call(self, comm, method, *arguments):
        """A collective, blocking or not."""
        if self.common.random() < 0.6:
            getattr(comm, method)(*arguments)
        else:
            self.finish([getattr(comm, f"I{method.lower()}")(*arguments)])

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

    def large_lowercase(self):
        comm, count, seed = self.comm(), int(2 ** self.common.uniform(16, 19)), self.seed()
        place, root = Arrays(self.gpu, "plain"), seed % comm.size
        values = [oracle.values(rank, count, "f4", seed) for rank in range(comm.size)]
        mine = place.put(values[comm.rank])
        match self.common.randrange(3):
            case 0:
                expect(place, comm.bcast([mine], root)[0], values[root])
            case 1:
                expect(place, comm.allreduce(mine), oracle.combined("SUM", values))
            case 2 if comm.rank == root:
                for source in range(comm.size):
                    if source != root:
                        expect(place, comm.recv(None, source, 1), values[source])
            case 2:
                comm.send(mine, root, 1)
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
                internals.cache_of(comm).empty()
        if self.gpu and self.own.random() < 0.5:
            self.gpu.release_memory()
        return 0
