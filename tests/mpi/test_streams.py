"""Stream-ordered collectives."""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import places
from cases import Case

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
METHODS = ["Allreduce", "Bcast", "Allgather", "Reduce_scatter_block"]
several_ranks = pytest.mark.mpi(min_size=2)


def queue(case, gpu, stream):
    """The arrays were filled on the default stream."""
    gpu.device.wait(None)
    case.keywords["stream"] = stream
    case.call()
    return case


@pytest.fixture(params=["direct", "direct-own", "shared", "shared-own"])
def way(request, make_comm):
    transport, _, own = request.param.partition("-")
    return make_comm(transport, node_size=0, own_gpu=bool(own), segment_size=1 << 15), transport


@pytest.mark.parametrize("in_place", [False, True])
def test_every_method_at_any_size(way, gpu, takes, in_place):
    (comm, transport), stream = way, gpu.new_stream()
    for seed, method in enumerate(METHODS):
        for count, dtype in (1, "f4"), (9001, "bfloat16"):
            with takes(transport):
                case = queue(Case(method, count, dtype, "SUM", seed % SIZE, in_place).prepare(comm, gpu), gpu, stream)
            gpu.finish(stream)
            case.check()


def test_calls_return_while_one_ranks_stream_is_held_up(way, gpu):
    """Each call reads what the one before has written, and they all use one block of scratch."""
    (comm, _), stream, calls = way, gpu.new_stream(), 5
    array, other = gpu.put(np.zeros(1000, "i8")), gpu.put(np.zeros(1000, "i8"))
    gpu.device.wait(None)

    def steps():
        with gpu.on(stream):
            gpu.fill(array, RANK + 1)
            for _ in range(calls):
                comm.Allreduce(MPI.IN_PLACE, array, stream=stream)
            comm.Allreduce(array, other, MPI.MAX, stream=stream)
            gpu.fill(array, -1)

    steps()
    gpu.finish(stream)
    with gpu.held(stream if RANK == SIZE - 1 else None) as is_held:
        steps()
        comm.Barrier()
        assert is_held()
    gpu.finish(stream)
    assert_array_equal(gpu.get(other), SIZE * (SIZE + 1) // 2 * SIZE ** (calls - 1))
    assert_array_equal(gpu.get(array), -1)


def test_streams_and_blocking_calls_share_the_scratch(make_comm, gpu):
    comm, streams = make_comm("shared", node_size=0), [gpu.new_stream() for _ in range(2)]
    pending = [Case("Allreduce", 5000, seed=seed).prepare(comm, gpu) for seed in range(6)]
    gpu.device.wait(None)
    for number, case in enumerate(pending):
        case.keywords.update({"stream": streams[number % 3]} if number % 3 < 2 else {})
        case.call()
    for case in pending:
        gpu.device.wait(None)
        case.check()


@several_ranks
def test_mappings_close_only_when_the_kernel_has_run(make_comm, gpu):
    comm, stream = make_comm(node_size=0, max_mapped_size=0), gpu.new_stream()
    array = gpu.put(np.zeros(5000))
    gpu.device.wait(None)
    with gpu.on(stream):
        gpu.fill(array, 1, slowly=True)
    comm.Allreduce(MPI.IN_PLACE, array, stream=stream)
    mpicache.empty_cache()
    gpu.finish(stream)
    assert_array_equal(gpu.get(array), SIZE)


@several_ranks
def test_an_array_that_cannot_be_exported_goes_through_scratch(make_comm, gpu, takes):
    case, stream = Case("Allreduce", 100).prepare(make_comm(node_size=0), places.OfKind(gpu, "async")), gpu.new_stream()
    with takes("shared", "cannot export"):
        queue(case, gpu, stream)
    gpu.finish(stream)
    case.check()


@several_ranks
def test_scratch_that_is_not_cached_makes_the_call_wait_and_say_so(make_comm, gpu, takes):
    case, stream = (
        Case("Allreduce", 100).prepare(make_comm("shared", node_size=0, max_cache_size=0), gpu),
        gpu.new_stream(),
    )
    with takes("shared", "cannot keep the scratch"):
        queue(case, gpu, stream)
    gpu.finish(stream)
    case.check()


@several_ranks
@pytest.mark.parametrize("cause", ["nodes", "host array", "no signal", "user op"])
def test_a_call_that_cannot_be_queued_waits_and_says_so(make_comm, gpu, takes, monkeypatch, cause):
    comm, stream = make_comm(node_size=int(cause == "nodes")), gpu.new_stream()
    place = places.HOST if cause == "host array" and RANK else gpu
    array, op = place.put(np.full(1000, RANK + 1.0 if place is places.HOST else 0.0)), MPI.SUM
    if cause == "no signal" and RANK == 1:
        monkeypatch.setattr(gpu.device.stream, "follower", lambda _: 1 / 0)
    if cause == "user op":
        op = MPI.Op.Create(lambda a, b, _: np.add(np.frombuffer(a), np.frombuffer(b), out=np.frombuffer(b)))
    gpu.device.wait(None)
    with gpu.on(stream), takes("staged", "can return before the GPU has finished"):
        if place is gpu:
            gpu.fill(array, RANK + 1, slowly=True)
        comm.Allreduce(MPI.IN_PLACE, array, op, stream=stream)
    op.free()
    assert_array_equal(place.get(array), SIZE * (SIZE + 1) // 2)


@several_ranks
@pytest.mark.parametrize("stream", [None, "default"])
def test_a_stream_that_one_rank_lacks_or_misspells(make_comm, gpu, stream):
    comm, array = make_comm(), gpu.put(np.ones(1 << 18))
    with pytest.raises(TypeError if stream and RANK else mpicache.MismatchError, match="stream"):
        comm.Allreduce(MPI.IN_PLACE, array, stream=stream if RANK else gpu.new_stream())
    assert_array_equal(gpu.get(array), 1)


def test_an_array_in_a_block_that_was_scratch(make_comm, gpu, monkeypatch):
    comm, stream = make_comm(node_size=0), gpu.new_stream()
    internals.set_default_cache(monkeypatch, comm.pools)
    for kind in "async", "cache", "async":
        array = mpicache.empty(4096, "f4") if kind == "cache" else gpu.put(np.zeros(4096, "f4"), kind)
        gpu.device.wait(None)
        with gpu.on(stream):
            gpu.fill(array, 1)
        comm.Allreduce(MPI.IN_PLACE, array, stream=stream)
        gpu.finish(stream)
        assert_array_equal(gpu.get(array), SIZE)
        del array


@pytest.mark.skipif(places.REAL_GPU, reason="needs two GPUs")
def test_a_stream_on_another_gpu_than_the_arrays(make_comm, gpu, takes):
    case = Case("Allreduce", 100).prepare(make_comm(node_size=0), places.gpu(1))
    case.keywords["stream"] = gpu.new_stream()
    with takes("direct", "another GPU"):
        case.run()


@several_ranks
@pytest.mark.skipif(places.REAL_GPU, reason="needs two GPUs")
@pytest.mark.parametrize("inter", [False, True])
def test_a_call_follows_a_stream_that_no_wait_for_the_arrays_gpu_covers(make_comm, gpu, inter):
    comm, other, stream = make_comm(node_size=0), places.gpu(1), gpu.new_stream()
    side = comm.Split(RANK > 0)
    joined = side.Create_intercomm(0, comm, int(RANK == 0))
    send, recv = other.put(np.zeros(100)), other.put(np.zeros(100))
    other.device.wait(None)
    with gpu.on(stream):
        gpu.fill(send, 1)
    (joined if inter else comm).Allreduce(send, recv, stream=stream)
    assert_array_equal(other.get(recv), joined.remote_size if inter else SIZE)
    joined.Free()
    side.Free()


def test_an_empty_array(make_comm, gpu, takes):
    comm, stream = make_comm(node_size=0), gpu.new_stream()
    queue(Case("Allreduce", 0).prepare(comm, gpu), gpu, stream)
    with takes("direct"):
        case = queue(Case("Allreduce", 1).prepare(comm, gpu), gpu, stream)
    gpu.finish(stream)
    case.check()
