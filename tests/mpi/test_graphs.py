"""Calls that are captured into a CUDA graph."""

import gc
import time

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import places
from cases import CARRIED, METHODS, THROUGH_SCRATCH, Case
from libraries import LEFT, RANK, RIGHT, SIZE

several_ranks = pytest.mark.mpi(min_size=2)
needs_gpu = pytest.mark.skipif(not places.REAL_GPU, reason="needs a GPU")
REPLAYS = 10_000 if places.REAL_GPU else 30


def forget_graphs():
    """CUDA reports the end of a graph a moment after it."""
    deadline = time.monotonic() + 10
    while internals.live_graphs():
        assert time.monotonic() < deadline, "a graph that is gone still holds its mappings"
        gc.collect()
        mpicache.empty_cache()


@pytest.fixture
def stream(gpu, make_comm):
    """The graphs go before the communicators, whose caches must then be empty."""
    yield gpu.new_stream()
    gpu.device.wait(None)
    forget_graphs()
    MPI.COMM_WORLD.Barrier()


def replay_and_check(gpu, stream, made, replay):
    for _ in range(2):
        with gpu.on(stream):
            for case in made:
                case.fill_late(stream)
        replay()
        for case in made:
            case.check(stream)


def captured(gpu, stream, made):
    gpu.device.wait(None)
    for case in made:
        case.keywords["stream"] = stream
    return gpu.capture(stream, lambda: [case.call() for case in made])


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("changes", [{}, {"own_gpu": True}, {"control_plane": "mpi"}], ids=str)
def test_every_method_in_one_graph_as_the_first_calls(make_comm, gpu, stream, changes, in_place):
    comm = make_comm(node_size=0, **changes)
    methods = [each for each in METHODS if not (in_place and each.startswith("Alltoall"))]
    made = [Case(each, 3000, "i2", "MAX", n % SIZE, in_place, n).prepare(comm, gpu) for n, each in enumerate(methods)]
    replay_and_check(gpu, stream, made, captured(gpu, stream, made))


@several_ranks
@pytest.mark.parametrize(("kind", "transport"), [("async", "shared"), ("virtual", "direct")])
def test_other_kinds_of_memory(make_comm, gpu, stream, takes, kind, transport):
    comm = make_comm(node_size=0, segment_size=1 << 15)
    made = [Case(each, 9001, seed=n).prepare(comm, places.OfKind(gpu, kind)) for n, each in enumerate(THROUGH_SCRATCH)]
    with takes(transport, "cannot export" if kind == "async" else None):
        replay = captured(gpu, stream, made)
    for case in made:
        case.place = gpu
    # The scratch and the mappings are the graph's, whatever becomes of the communicator's.
    Case("Allreduce", 9001).prepare(comm, places.OfKind(gpu, "async")).run()
    mpicache.empty_cache()
    comm.Free()
    comm.pools.empty()
    replay_and_check(gpu, stream, made, replay)


@several_ranks
@pytest.mark.parametrize("own_gpu", [False, True])
def test_many_replays_with_changing_inputs_between_ordinary_calls(make_comm, gpu, stream, own_gpu):
    comm = make_comm(node_size=0, own_gpu=own_gpu)
    counter, total, shifted, other = (gpu.put(np.full(1000, RANK, "i8")) for _ in range(4))
    gpu.add(counter, 0)
    gpu.device.wait(None)

    def step():
        gpu.add(counter, 1)
        comm.Allreduce(counter, total, stream=stream)

    def shift():
        comm.Sendrecv(total, RIGHT, 0, shifted, LEFT, stream=stream)
        comm.Allreduce_many([shifted], MPI.MAX, stream=stream)

    graphs, replays = [gpu.capture(stream, each) for each in (step, shift)], REPLAYS // (10 if own_gpu else 1)
    before = mpicache.stats()["calls"]["Sendrecv"]
    for number in range(1, replays + 1):
        graphs[0]()
        if number % 7 == 0:
            comm.Allreduce(MPI.IN_PLACE, other, MPI.MAX, stream=stream if number % 2 else None)
        if number % 10 == 0:
            graphs[1]()
        gpu.finish(stream)
        for array in (total, shifted) if number % 10 == 0 else (total,):
            assert_array_equal(gpu.peek(array), SIZE * number + sum(range(SIZE)))
    assert mpicache.stats()["calls"]["Sendrecv"] == before


@several_ranks
def test_replays_that_are_queued_far_ahead_keep_in_step(make_comm, gpu, stream):
    comm = internals.set_up(MPI.COMM_WORLD.Create_cart([SIZE], [True]), node_size=0)
    own, halo = gpu.put(np.zeros(500, "i8")), gpu.put(np.zeros(1000, "i8"))
    gpu.add(own, 0)
    gpu.device.wait(None)

    def step():
        comm.Neighbor_allgather(own, halo, stream=stream)
        gpu.copy(own, halo[:500])
        gpu.add(own, 1)

    replay = gpu.capture(stream, step)
    time.sleep(0.02 * RANK)
    for _ in range(25):
        replay()
    gpu.finish(stream)
    assert_array_equal(gpu.peek(own), 25)
    comm.Free()


@several_ranks
def test_mappings_scratch_and_flags_go_with_their_graph(make_comm, gpu, stream):
    comm = make_comm(node_size=0)
    made = [Case("Allreduce", 100).prepare(comm, places.OfKind(gpu, kind)) for kind in ("unpooled", "async")]
    with internals.counting_mappings(gpu.device) as opened:
        for _ in range(3):
            replay = captured(gpu, stream, made)
            replay()
            made[0].check(stream)
            assert (opened or RANK) and comm.pools.stats()["device:0"]["live_bytes"]
            spare = internals.spare_flags()
            del replay
            forget_graphs()
            assert not (opened or comm.pools.stats()["device:0"]["live_bytes"]) and internals.spare_flags() > spare


@several_ranks
@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("host array", "on the host"),
        ("nodes", "only direct, shared and nccl"),
        ("user op", "only the MPI library can apply"),
        ("in place", "needs scratch"),
        ("view", "strided view"),
        ("list", "gaps"),
        ("message", "not on the stream's GPU"),
        ("one rank", "captured into a graph"),
    ],
)
def test_a_call_that_cannot_be_captured_raises_on_all_ranks(make_comm, gpu, stream, cause, words):
    comm, odd = make_comm(node_size=int(cause == "nodes")), RANK == 1
    array, host = gpu.put(np.ones(2 * SIZE)), np.ones(2 * SIZE)
    op = MPI.Op.Create(lambda *_: None)
    gpu.device.wait(None)
    call = {
        "host array": lambda: comm.Allreduce(MPI.IN_PLACE, host if odd else array, stream=stream),
        "user op": lambda: comm.Allreduce(MPI.IN_PLACE, array, op, stream=stream),
        "in place": lambda: comm.Alltoall(MPI.IN_PLACE, array, stream=stream),
        "view": lambda: comm.Allreduce(
            MPI.IN_PLACE, mpicache.strided(array[::2]) if odd else array[:SIZE], stream=stream
        ),
        "list": lambda: comm.Bcast_many([array[::2]], stream=stream),
        "message": lambda: comm.Sendrecv(array, RIGHT, 0, host, LEFT, stream=stream),
    }.get(cause, lambda: comm.Allreduce(MPI.IN_PLACE, array, stream=stream))

    def refused():
        with pytest.raises((mpicache.UnsupportedError, mpicache.MismatchError), match=words):
            call()

    refused() if cause == "one rank" and odd else gpu.capture(stream, refused)
    op.Free()
    comm.Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(gpu.get(array), SIZE)


@several_ranks
@pytest.mark.parametrize("need", ["scratch", "a test of peer access", "the end of an earlier graph"])
def test_a_capture_never_waits_for_the_gpu(make_comm, gpu, stream, monkeypatch, need):
    """The cache's idle blocks were arrays of the program's, for which it would."""
    comm = make_comm(node_size=0, own_gpu=need == "a test of peer access")
    internals.set_default_cache(monkeypatch, comm.pools)
    internals.forget_peer_access_tests(monkeypatch)
    made = [Case("Allreduce", 8192).prepare(comm, places.OfKind(gpu, "async" if need == "scratch" else "unpooled"))]
    if need == "the end of an earlier graph":
        captured(gpu, stream, made)
        time.sleep(0.1)
    with gpu.on(stream):
        for nbytes in [kib << 10 for kib in (32, 64, 192, 320, 448, 576)]:
            mpicache.empty(nbytes, "u1")
    captured(gpu, stream, made)()
    made[0].check(stream)
    assert internals.live_graphs() == 1


def test_an_empty_call_is_captured_as_nothing(make_comm, gpu, stream):
    made = [Case("Allreduce", count).prepare(make_comm(node_size=0), gpu) for count in (0, 5)]
    captured(gpu, stream, made)()
    made[1].check(stream)


@several_ranks
@pytest.mark.parametrize("dtype", ["f4", "bfloat16"])
def test_between_nodes_the_call_is_nccl_s(nccl_library, lone_gpu, make_comm, stream, takes, dtype):
    comm = make_comm(node_size=1)
    made = [Case(each, 3000, dtype, seed=n).prepare(comm, lone_gpu) for n, each in enumerate(CARRIED["nccl"])]

    def too_early():
        with pytest.raises(mpicache.UnsupportedError, match="make the call once before"):
            comm.Allreduce(MPI.IN_PLACE, array, stream=stream)

    array = lone_gpu.put(np.ones(5))
    lone_gpu.device.wait(None)
    lone_gpu.capture(stream, too_early)
    comm.Allreduce(MPI.IN_PLACE, array, stream=stream)
    with takes("nccl"):
        replay = captured(lone_gpu, stream, made)
    replay_and_check(lone_gpu, stream, made, replay)


@several_ranks
def test_calls_on_parallel_branches(make_comm, gpu, stream):
    comms, branches = [make_comm(node_size=0) for _ in range(3)], [gpu.new_stream() for _ in range(3)]
    made = [Case("Allreduce", 5000, seed=n).prepare(comm, gpu) for n, comm in enumerate(comms)]
    gpu.device.wait(None)

    def calls():
        for number, (case, branch) in enumerate(zip(made, branches, strict=True)):
            with gpu.on(branch):
                if number == RANK:
                    gpu.pause()
            case.keywords["stream"] = branch
            case.call()

    replay_and_check(gpu, stream, made, gpu.capture(stream, calls, branches))


@needs_gpu
def test_in_a_graph_of_pytorch_s_with_its_temporaries(make_comm, stream, torch):
    comm, graph, x = make_comm(node_size=0), torch.cuda.CUDAGraph(), torch.zeros(5000, device="cuda")
    with torch.cuda.graph(graph):
        y = x + RANK
        comm.Allreduce(MPI.IN_PLACE, y, stream=torch.cuda.current_stream())
        z = 2 * y
    for value in range(50):
        x.fill_(value)
        graph.replay()
        assert (z == 2 * (SIZE * value + sum(range(SIZE)))).all()
