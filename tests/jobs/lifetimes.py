"""The scenarios of test_threads_and_lifetime.py, for two ranks."""

import contextlib
import gc
import itertools
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mpi4py import MPI
from ways import run, taking, ways

import footprint
import mpicache
import places
import workload
from mpicache import comm

WORLD = MPI.COMM_WORLD
PENDING = []


@contextlib.contextmanager
def ahead(rank):
    """The other rank starts the block only when this one has ended it, so what this one starts there is pending."""
    if comm.rank != rank:
        WORLD.recv(source=rank, tag=0)
    yield
    if comm.rank == rank:
        WORLD.send(None, 1 - rank)


def threads():
    """They share the caches, the exports and mpicache's stream, and each is on another transport at any time."""
    every, comms = list(ways().values()), [comm.Dup() for _ in range(4)]
    for way in every:
        with taking(way.transport):
            way.case(comm).run()

    def work(number):
        for seed, form in enumerate(["blocking", "nonblocking"], 2 * number):
            for way in every[2 * number :] + every[: 2 * number]:
                way.case(comms[number], seed=seed).run(form)
            mpicache.empty_cache()

    # The call after an empty_cache may take a plan to free lent scratch, and that sends a medium host array to MPI.
    with taking(*(way.transport for way in every), perhaps=["native"]), ThreadPoolExecutor(len(comms)) as pool:
        list(pool.map(work, range(len(comms))))
    for each in comms:
        each.Free()


def communicators():
    """Each is set up at once. With the private ones, they are twice as many as MPICH can have at a time."""
    gpu, samples = places.gpu(), []
    footprint.opened_mappings(gpu)
    # On a shared GPU, mapping an array takes milliseconds.
    chosen = [ways()[name] for name in ["gpu-shared", "host-large", *["gpu-direct", "gpu-staged"] * 9]]
    chosen += [ways()["host-cached"]] * (250 - len(chosen))
    cases = {way: way.case(comm) for way in set(chosen)}
    for made in range(250, 2001, 250):
        with taking("staged", "shared", "direct"):
            for number, way in enumerate(chosen):
                case = cases[way]
                case.comm = mpicache.wrap(comm.Dup() if number % 2 else comm.Split(0, comm.rank))
                case.call()
                if number % 10 == 3:
                    case.call("nonblocking").Wait()
                case.comm.Free()
        for case in cases.values():
            case.check()
        samples.append(footprint.resources(gpu, [comm]) | {"calls": made})
    assert not (grown := footprint.growth(samples[2:])), grown


def dropped_arrays():
    """A pending request is all that holds an array. Had its memory gone back, the next array would get it."""
    gpu = places.gpu()
    kinds = [(None, "plain"), (None, "cache"), (gpu, "plain"), (gpu, "cache"), (gpu, "async")]
    for (memory, kind), count, first in itertools.product(kinds, [100, 1 << 19], range(2)):

        def full(value, memory=memory, kind=kind, count=count):
            return workload.Arrays(memory, kind).put(np.full(count, value, "f4"))

        total, restarted, received = full(0), full(0), full(0)
        persistent = comm.Allreduce_init(full(5), restarted)
        with ahead(first):
            persistent.Start()
            requests = [comm.Iallreduce(full(comm.rank + 1), total), comm.Ibcast(full(6), 1 - first), persistent]
            requests += [comm.Irecv(full(0), tag=1), comm.Irecv(received, tag=2)]
            requests += [comm.Isend(full(7), 1 - comm.rank, 1), comm.Isend(full(8), 1 - comm.rank, 2)]
            mpicache.empty_cache()
            gpu.release_memory()
            successors = [full(-1) for _ in range(6)]
        MPI.Request.Waitall(requests)
        persistent.Free()
        for array, value in (total, 3), (restarted, 10), (received, 8), *((each, -1) for each in successors):
            assert ((memory or places.HOST).get(array) == value).all(), (kind, count, first, value)


def load(inherited, results):
    """A worker that drops what it has inherited, and uses the cache itself."""
    inherited.clear()
    gc.collect()
    batches = [mpicache.empty(count, "f4", "host") for count in (5000, 1 << 19)]
    for batch in batches:
        batch[:] = 9
    results.put(float(batches[0].sum()))
    batches.clear()
    mpicache.empty_cache()


def fork_a_loader(inherited):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    worker = context.Process(target=load, args=[inherited, results], daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0 and results.get() == 45000


def forks():
    every = list(ways().values())
    inherited = [places.HOST_CACHE.put(np.arange(5000.0))]
    cases = [way.case(comm) for way in every]
    for case in cases:
        case.run()

    fork_a_loader(inherited)
    for way in every:
        with taking(way.transport):
            way.case(comm, seed=1).run()

    for first in range(2):
        cases = [way.case(comm, seed=2 + first) for way in every]
        with ahead(first):
            requests = [case.call("nonblocking") for case in cases]
            fork_a_loader(inherited)
        MPI.Request.Waitall(requests)
        for case in cases:
            case.check()

    forked = threading.Event()

    def train():
        while not comm.allreduce(forked.is_set(), MPI.LAND):
            for case in cases:
                case.run()

    with ThreadPoolExecutor() as pool:
        training = pool.submit(train)
        try:
            for _ in range(3):
                fork_a_loader(inherited)
        finally:
            forked.set()
        training.result()
    assert (inherited[0] == np.arange(5000)).all()


def leave_pending():
    """Rank 0 waits for none of its requests. Rank 1 gets the results of one half, and never starts the other."""
    forsaken = mpicache.wrap(comm.Dup())
    for way in ways().values():
        # A process that ends waits only so long for its requests, and a GPU's first kernel has to be compiled.
        way.case(comm).run()
    matched, unmatched = ([way.case(each) for way in ways().values()] for each in (comm, forsaken))
    if comm.rank == 0:
        PENDING.extend(case.call("nonblocking") for case in matched + unmatched)
    WORLD.Barrier()
    if comm.rank == 1:
        for case in matched:
            case.run("nonblocking")


def finalize_with_pending():
    leave_pending()
    MPI.Finalize()


if __name__ == "__main__":
    gc.freeze()
    run(globals())
