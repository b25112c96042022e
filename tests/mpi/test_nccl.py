"""The nccl transport. On a real GPU the ranks share it, and NCCL goes over loopback."""

import contextlib
import threading
import time
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import fake_nccl
import internals
import mpicache
import oracle
import places
from cases import Case

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LARGE = 1 << 19

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.usefixtures("nccl_library")]
fake_only = pytest.mark.skipif(places.REAL_GPU, reason="makes the fake NCCL misbehave")


def test_other_ops_and_types_and_fused_calls(make_comm, lone_gpu, takes):
    comm = make_comm("nccl", node_size=0, segment_size=1 << 16)
    pairs = [("PROD", "i1"), ("MAX", "u8"), ("MIN", "i4"), ("SUM", "f2")]
    for seed, method in enumerate(["Allreduce", "Reduce", "Reduce_scatter", "Reduce_scatter_block"]):
        for number, (op, dtype) in enumerate(pairs):
            with takes("nccl"):
                Case(method, 7000, dtype, op, seed % SIZE, number % 2, seed).prepare(comm, lone_gpu).run()
    arrays = [lone_gpu.put(np.full(count, RANK, dtype)) for count, dtype in [(30_001, "f4"), (5, "f4"), (9, "f2")]]
    with takes("nccl"):
        comm.Bcast_many(arrays, 1)
        comm.Allreduce_many(arrays)
    for array in arrays:
        assert_array_equal(lone_gpu.get(array), SIZE)


@pytest.mark.parametrize("node_size", [0, 1])
def test_the_default_for_large_messages_between_gpus(make_comm, lone_gpu, takes, node_size):
    comm, other = make_comm(node_size=node_size), "staged" if node_size else "direct"
    with takes(other):
        Case("Allreduce", 1024).prepare(comm, lone_gpu).run()
    assert not internals.live_nccl_communicators()
    with takes("nccl"):
        Case("Allreduce", LARGE).prepare(comm, lone_gpu).run()
    for op, dtype, reason in ("MAX", "f4", "drops a NaN"), ("SUM", "i2", "has no SUM"), ("BOR", "i4", "has no BOR"):
        with takes(other, reason):
            Case("Allreduce", LARGE, dtype, op).prepare(comm, lone_gpu).run()
    inputs = [np.full(LARGE, 2048 if rank == 0 else 0.75, "f2") for rank in range(SIZE)]
    with takes("nccl"):
        comm.Allreduce(MPI.IN_PLACE, array := lone_gpu.put(inputs[RANK]))
    assert_array_equal(lone_gpu.get(array), oracle.combined("SUM", inputs))
    with takes(other):
        Case("Allreduce", LARGE).prepare(comm, lone_gpu).run("persistent")


@pytest.mark.skipif(not internals.agrees_through_slots(), reason="needs the shared-memory control plane")
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_on_one_node_a_new_size_or_array_needs_no_new_plan(make_comm, lone_gpu, takes, monkeypatch, dtype):
    comm, plans = make_comm(node_size=0), internals.spy(monkeypatch, "plan a call")
    for method in "Allreduce", "Bcast", "Allgather":
        for more in range(3):
            with takes("nccl"):
                case = Case(method, 2 * LARGE + more, dtype, root=more % SIZE, seed=more).prepare(comm, lone_gpu)
                case.run(("blocking", "nonblocking")[more % 2])
    assert len(plans) == 3


@pytest.mark.parametrize("node_size", [0, 1])
def test_ranks_that_share_a_gpu_never_start_it(make_comm, gpu, takes, node_size):
    with takes("staged", "two ranks share a GPU"):
        Case("Allreduce", LARGE).prepare(make_comm("nccl", node_size=node_size), gpu).run()


@pytest.mark.mpi(min_size=3)
def test_between_the_nodes_where_ranks_share_a_gpu_in_each(make_comm, lone_gpu, takes, monkeypatch):
    monkeypatch.setattr(lone_gpu.device, "uuid", b"GPU of node %d" % (RANK // 2))
    comm = make_comm(node_size=2)
    for method in ("Allreduce", "Reduce", "Bcast", "Allgather", "Reduce_scatter_block"):
        with takes("twolevel"):
            Case(method, LARGE, root=1).prepare(comm, lone_gpu).run()
        assert RANK % 2 or "nccl" in mpicache.stats()["calls"][f"{method} between nodes"]


def test_it_does_not_load_on_one_rank(make_comm, lone_gpu, takes, monkeypatch):
    if RANK == 1:
        monkeypatch.setattr(internals.frontend(), "nccl", mock.Mock(side_effect=ImportError("no library")))
    comm = make_comm(node_size=0)
    for _ in range(2):
        with takes("direct", "NCCL does not load on rank 1"):
            Case("Allreduce", LARGE).prepare(comm, lone_gpu).run()


def test_it_is_not_used_where_it_would_block(make_comm, lone_gpu, takes, monkeypatch):
    if RANK == 1:
        monkeypatch.setenv("NCCL_COMM_BLOCKING", "1")
    with takes("direct", "NCCL_COMM_BLOCKING"):
        Case("Allreduce", LARGE).prepare(make_comm(node_size=0), lone_gpu).run()


@pytest.mark.parametrize("absent", [0, 1])
@pytest.mark.parametrize("cause", ["error", "silence"])
def test_it_does_not_start_while_ranks_wait_in_it(make_comm, lone_gpu, takes, monkeypatch, cause, absent):
    start = mock.Mock(side_effect=RuntimeError("made to fail") if cause == "error" else None)
    if absent == RANK:
        internals.hook(monkeypatch, "NCCL start", start)
        internals.hook(monkeypatch, "NCCL ready", lambda _: False)
    internals.set_bound(monkeypatch, "seconds to wait for NCCL", 0.3 if cause == "silence" else 1e6)
    comm = make_comm(node_size=0)
    for count in LARGE, 2 * LARGE:
        with takes("direct", "NCCL did not start on rank"):
            Case("Allreduce", count).prepare(comm, lone_gpu).run()
    assert start.call_count == (absent == RANK)


def test_it_does_not_connect_while_ranks_wait_in_it(make_comm, lone_gpu, takes, monkeypatch):
    if RANK == 1:
        internals.fail(monkeypatch, "NCCL broadcast", RuntimeError("made to fail"))
    with takes("direct", "NCCL did not connect on rank"):
        Case("Allreduce", LARGE, in_place=True).prepare(make_comm(node_size=0), lone_gpu).run()


@fake_only
@pytest.mark.parametrize("fault", ["error", "silence"])
@pytest.mark.parametrize("ranks", [[1], range(SIZE)])
@pytest.mark.parametrize("step", ["start", "connect", "launch", "finalize"])
def test_a_call_in_progress_that_never_takes_effect(
    make_comm, lone_gpu, takes, monkeypatch, caplog, step, ranks, fault
):
    number = ["start", "connect", "launch", "finalize"].index(step)
    monkeypatch.setattr(fake_nccl, "faults", {number: fault} if RANK in ranks else {})
    internals.set_bound(monkeypatch, "seconds to wait for NCCL", 0.5 if fault == "silence" else 1e6)
    comm = make_comm(node_size=0)
    case = Case("Allreduce", LARGE, in_place=True).prepare(comm, lone_gpu)
    if step == "launch":
        with pytest.raises(mpicache.CollectiveError, match="NCCL failed on rank"):
            case.run()
    elif step == "finalize":
        case.run()
        internals.close_nccl(comm)
        assert "NCCL failed on rank" in caplog.text
    else:
        with takes("direct", f"NCCL did not {step} on rank"):
            case.run()
    assert not fake_nccl.live


def test_only_the_callers_thread_enters_nccl(make_comm, lone_gpu, monkeypatch):
    calls = internals.libnccl_calls(monkeypatch)
    finished, failed = make_comm(node_size=0), make_comm(node_size=0)
    for comm in finished, failed:
        Case("Allreduce", LARGE).prepare(comm, lone_gpu).run()
    internals.close_nccl(finished)
    internals.fail(monkeypatch, "launch on NCCL", MemoryError())
    Case("Allreduce", LARGE).prepare(failed, lone_gpu).run()
    assert {thread for thread, _ in calls} == {threading.get_ident()}
    assert {name for _, name in calls} >= {"ncclCommFinalize", "ncclCommDestroy", "ncclCommAbort"}


def test_trouble_on_one_rank(make_comm, lone_gpu, takes, monkeypatch):
    comm = make_comm(node_size=0)
    case = Case("Allreduce", LARGE).prepare(comm, lone_gpu)
    case.run()
    with internals.nccl_turn() if RANK == 1 else contextlib.nullcontext(), takes("direct", "another thread"):
        case.run()
    if RANK == 1:
        internals.fail(monkeypatch, "launch on NCCL", RuntimeError("made to fail"))
    with pytest.raises(mpicache.CollectiveError, match="made to fail"):
        case.run()
    with takes("direct", "NCCL failed on rank 1"):
        case.run()


def test_a_first_launch_that_fails_everywhere_falls_back(make_comm, lone_gpu, takes, monkeypatch):
    internals.fail(monkeypatch, "launch on NCCL", MemoryError())
    with takes("direct", "NCCL failed on rank"):
        Case("Allreduce", LARGE, in_place=True).prepare(make_comm(node_size=0), lone_gpu).run()


@pytest.mark.parametrize("stream_ordered", [False, True])
def test_no_fallback_hides_that_an_earlier_call_was_cancelled(make_comm, lone_gpu, monkeypatch, stream_ordered):
    comm, stream = make_comm(node_size=0), lone_gpu.new_stream()
    first, second = (lone_gpu.put(np.ones(count, "f4")) for count in (LARGE, 2 * LARGE))
    lone_gpu.get(second)
    comm.Allreduce(MPI.IN_PLACE, first, stream=stream)
    internals.fail(monkeypatch, "launch on NCCL", MemoryError())
    with pytest.raises(mpicache.CollectiveError, match="Earlier stream-ordered calls may not have finished"):
        comm.Allreduce(MPI.IN_PLACE, second, stream=stream if stream_ordered else None)
    lone_gpu.finish(stream)


def test_an_error_that_one_rank_sees_later_ends_the_wait_of_all(make_comm, lone_gpu, monkeypatch):
    comm = make_comm(node_size=0)
    case = Case("Allreduce", LARGE).prepare(comm, lone_gpu)
    case.run()
    event = mock.Mock(done=False)
    record = mock.Mock(side_effect=RuntimeError("made to fail")) if RANK == 1 else lambda: event
    internals.hook(monkeypatch, "launch on NCCL", lambda _: None)
    monkeypatch.setattr(internals.nccl_stream(lone_gpu.device), "record", record)
    with pytest.raises(mpicache.CollectiveError, match=r"rank 1.*made to fail"):
        case.call()


def test_a_call_in_rounds_is_never_started_again(make_comm, lone_gpu, takes, monkeypatch):
    """Another thread gets no turn between its rounds, and a failure in a later one is no reason to fall back."""
    comm, turns = make_comm(node_size=0, segment_size=1 << 19), []
    times_asked, is_held = internals.nccl_turns(monkeypatch)

    def failing_later(launch):
        turns.append(is_held())
        return launch() if len(turns) < 3 else 1 / 0

    internals.hook(monkeypatch, "launch on NCCL", failing_later)
    with pytest.raises(mpicache.CollectiveError, match="in the middle of the call"):
        Case("Allreduce", LARGE, "f2", in_place=True).prepare(comm, lone_gpu).run()
    assert (turns, times_asked()) == ([True] * 3, 1)


def test_a_request_on_nccl_beside_a_stream_ordered_call(make_comm, lone_gpu, monkeypatch):
    """Rank 0 queues the two in one order, and the others in the other."""
    first, second, stream = make_comm(node_size=0), make_comm(node_size=0), lone_gpu.new_stream()
    large, small = Case("Allreduce", LARGE).prepare(first, lone_gpu), Case("Allreduce", 9).prepare(second, lone_gpu)
    small.keywords["stream"] = stream
    large.run()
    internals.hook(monkeypatch, "launch on NCCL", lambda launch: time.sleep(0.2 * bool(RANK)) or launch())
    request = large.call("nonblocking")
    time.sleep(0.1)
    small.call()
    request.Wait()
    lone_gpu.finish(stream)
    large.check()
    small.check()


@pytest.mark.skipif(places.REAL_GPU, reason="needs two GPUs")
def test_arrays_on_other_gpus_than_it_was_started_for(make_comm, lone_gpu, takes):
    comm = make_comm(node_size=0)
    Case("Allreduce", LARGE).prepare(comm, lone_gpu).run()
    with takes("direct", "started for the GPUs of an earlier call"):
        Case("Allreduce", LARGE).prepare(comm, places.gpu(RANK % 2)).run()


@pytest.mark.parametrize("step", ["start", "broadcast", "all_reduce", "finalize"])
def test_mpi_moves_on_while_a_rank_waits_for_nccl(make_comm, lone_gpu, monkeypatch, step):
    """Rank 1's step needs a message that rank 0's library can finish only while rank 0 waits for that step."""
    comm, message = make_comm(node_size=0), np.full(1 << 18, RANK)
    request = MPI.COMM_WORLD.Irecv(message, 1) if RANK == 0 else MPI.REQUEST_NULL
    if RANK == 1:
        internals.hook(monkeypatch, f"NCCL {step}", lambda proceed: MPI.COMM_WORLD.Ssend(message, 0) or proceed())
    Case("Allreduce", LARGE).prepare(comm, lone_gpu).run()
    internals.close_nccl(comm)
    request.Wait()
    assert_array_equal(message, RANK or 1)


@pytest.mark.parametrize("node_size", [0, 1])
@pytest.mark.parametrize("first", ["NCCL's stream", "the program's"])
def test_stream_ordered(make_comm, lone_gpu, takes, node_size, first):
    comm, stream = make_comm(node_size=node_size), lone_gpu.new_stream()
    for dtype in "f4", "f2":
        array = lone_gpu.put(np.zeros(LARGE, dtype))
        lone_gpu.get(array)
        with lone_gpu.on(stream), takes("nccl"):
            lone_gpu.fill(array, RANK + 1, slowly=True)
            comm.Allreduce(MPI.IN_PLACE, array, stream=stream)
        # The fake GPU runs first what is waited for first.
        if first == "NCCL's stream":
            internals.nccl_stream(lone_gpu.device).synchronize()
        lone_gpu.finish(stream)
        assert_array_equal(lone_gpu.peek(array), SIZE * (SIZE + 1) // 2)
