"""Stream-ordered collectives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import cases
import internals
import mpicache
import places
from cases import METHODS, THROUGH_SCRATCH, Case

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
several_ranks = pytest.mark.mpi(min_size=2)


def queue(case, gpu, stream):
    """The arrays were filled on the default stream."""
    gpu.device.wait(None)
    case.keywords["stream"] = stream
    case.call()
    return case


@pytest.fixture(params=["direct", "direct-own", "direct-mpi", "shared", "shared-own"])
def way(request, make_comm):
    transport, _, how = request.param.partition("-")
    changes = {"own": {"own_gpu": True}, "mpi": {"control_plane": "mpi"}, "": {}}[how]
    return make_comm(transport, node_size=0, segment_size=1 << 15, **changes), transport


@pytest.mark.parametrize("in_place", [False, True])
def test_every_method_at_any_size(way, gpu, takes, in_place):
    """The stream is the only order: it fills the arrays before the call, and it has read the results when it ends."""
    (comm, transport), stream = way, gpu.new_stream()
    if SIZE == 1 and in_place and transport == "shared":
        pytest.skip("one rank has nothing to move, so it needs no scratch")
    for seed, method in enumerate(METHODS):
        needs_scratch = in_place and method in ("Alltoall", "Alltoallv", "Reduce_scatter")
        is_queued = method in THROUGH_SCRATCH if transport == "shared" else not needs_scratch
        for count, dtype in (1, "f4"), (9001, "bfloat16"):
            case = Case(method, count, dtype, "SUM", seed % SIZE, in_place, seed).prepare(comm, gpu)
            with gpu.on(stream):
                case.fill_late(stream)
                case.keywords["stream"] = stream
                with takes(transport, None if is_queued else "can return before the GPU has finished"):
                    case.call()
            case.check(stream)


@several_ranks
@pytest.mark.parametrize("apart", ["streams", "communicators"])
def test_calls_do_not_wait_behind_those_on_another_stream(make_comm, gpu, apart):
    first = make_comm(node_size=0)
    comms = first, make_comm(node_size=0) if apart == "communicators" else first
    streams, arrays = [gpu.new_stream() for _ in comms], [gpu.put(np.ones(1000)) for _ in comms]
    gpu.device.wait(None)

    def calls():
        for comm, stream, array in zip(comms, streams, arrays, strict=True):
            comm.Allreduce(MPI.IN_PLACE, array, stream=stream)

    calls()
    gpu.device.wait(None)
    with gpu.held(streams[0] if RANK == SIZE - 1 else None) as is_held:
        calls()
        gpu.finish(streams[1])
        first.Barrier()
        assert is_held()
    gpu.device.wait(None)
    for array in arrays:
        assert_array_equal(gpu.get(array), SIZE**2)


@several_ranks
def test_threads_may_queue_on_one_stream_in_any_order(make_comm, gpu):
    comms, stream = [make_comm(node_size=0) for _ in range(2)], gpu.new_stream()
    arrays = [gpu.put(np.ones(100, "i8")) for _ in comms]
    gpu.device.wait(None)

    def calls(number):
        for _ in range(20):
            comms[number].Allreduce(MPI.IN_PLACE, arrays[number], stream=stream)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(calls, [RANK % 2, 1 - RANK % 2]))
    gpu.finish(stream)
    for array in arrays:
        assert_array_equal(gpu.get(array), SIZE**20)


@pytest.mark.skipif(not internals.agrees_through_slots(), reason="needs the slots")
@pytest.mark.parametrize("kind", ["plain", "virtual"])
def test_after_the_first_call_none_needs_a_plan(make_comm, gpu, takes, monkeypatch, kind):
    comm, stream = make_comm(node_size=0), gpu.new_stream()
    queue(Case("Bcast", 10).prepare(comm, gpu), gpu, stream).check(stream)
    plans = internals.spy(monkeypatch, "fingerprint a call")
    with takes("direct"):
        for count in 1, 50, 70_000:
            queue(Case("Allreduce", count).prepare(comm, places.OfKind(gpu, kind)), gpu, stream).check(stream)
    assert not plans


@pytest.mark.parametrize("method", METHODS)
def test_no_stream_is_the_blocking_call_and_requests_take_none(make_comm, gpu, method):
    comm = make_comm()
    for place in gpu, places.HOST:
        case = Case(method, 30).prepare(comm, place)
        case.keywords["stream"] = None
        case.run()
        with pytest.raises(TypeError, match="stream"):
            case.call("nonblocking")


@pytest.mark.parametrize("obstacle", [None, "gaps", "host", "async"])
@pytest.mark.parametrize("method", ["Allreduce_many", "Bcast_many", "Bcast_sharded"])
def test_fused_calls(make_comm, gpu, method, obstacle):
    comm, stream = make_comm(node_size=0), gpu.new_stream()
    arrays = [gpu.put(np.zeros(count), "async" if obstacle == "async" else "plain") for count in (1, 600, 70_000)]
    arrays[1] = arrays[1][::2] if obstacle == "gaps" else arrays[1]
    extra = [np.full(5, RANK + 1.0)] * (obstacle == "host")
    gpu.device.wait(None)
    for turn in range(2):
        with gpu.on(stream), cases.counted() as seen:
            for array in arrays:
                gpu.fill(array, RANK + 1 + turn, slowly=array is arrays[0] and turn == RANK)
            more = [arrays + extra, [[rank] for rank in range(SIZE)]] if "sharded" in method else []
            getattr(comm, method)(arrays + extra, *more, stream=stream)
        assert any(transport == "stream" for _, transport, _ in seen.fallbacks) == bool(obstacle) or SIZE == 1
        gpu.finish(stream)
        expected = sum(range(1 + turn, SIZE + 1 + turn)) if "Allreduce" in method else 1 + turn
        for array in arrays:
            assert_array_equal(gpu.peek(array), expected)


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
        internals.forget_flag_pages(comm)
        monkeypatch.setattr(gpu.device, "register", lambda *_: 1 / 0)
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


@pytest.mark.skipif(places.REAL_GPU, reason="needs two GPUs")
def test_a_fused_call_follows_both_its_stream_and_the_work_on_another_gpu(make_comm, gpu):
    comm, other, stream = make_comm(node_size=0), places.gpu(1), gpu.new_stream()
    first = other.put(np.zeros(100))
    other.device.wait(None)
    with gpu.on(stream):
        gpu.fill(first, 1)
    comm.Allreduce_many([first, second := other.put(np.ones(100))], stream=stream)
    assert_array_equal([other.peek(first), other.peek(second)], SIZE)


@several_ranks
@pytest.mark.parametrize("method", ["Alltoall", "Reduce_scatter"])
def test_a_call_that_blocks_waits_for_the_stream_of_every_rank(make_comm, gpu, method):
    comm, stream = make_comm(node_size=0), gpu.new_stream()
    case = Case(method, 500, in_place=True, seed=1).prepare(comm, gpu)
    case.keywords["stream"] = stream
    for _ in range(2):
        with gpu.on(stream):
            case.fill_late(stream)
        case.call()
        case.check(stream)


def test_an_empty_array(make_comm, gpu, takes):
    comm, stream = make_comm(node_size=0), gpu.new_stream()
    queue(Case("Allreduce", 0).prepare(comm, gpu), gpu, stream)
    with takes("direct"):
        case = queue(Case("Allreduce", 1).prepare(comm, gpu), gpu, stream)
    gpu.finish(stream)
    case.check()
