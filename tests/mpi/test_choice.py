"""Which transport a call takes, and how all ranks leave one together when it fails on some."""

import logging

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import places

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
KIB, MIB = 1 << 10, 1 << 20

pytestmark = pytest.mark.mpi(min_size=2)


def check_sum(comm, place, nbytes, **put):
    values = np.arange(nbytes // 4, dtype="i4")
    array = place.put(values + RANK, **put)
    comm.Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(place.get(array), values * SIZE + sum(range(SIZE)))


def fail(monkeypatch, rank, target, name, error):
    def broken(*arguments):
        raise error("made to fail")

    if rank == RANK:
        monkeypatch.setattr(target, name, broken)


@pytest.mark.parametrize(
    ("layout", "nbytes", "by_messages", "by_slots"),
    [
        ("host", 32, "native", "shared"),
        ("host", MIB, "native", "direct"),
        ("host", 2 * MIB, "shared", "direct"),
        ("gpu", 32, "staged", "direct"),
        ("gpu", 4 * KIB, "direct", "direct"),
        ("gpu", 4 * MIB, "direct", "direct"),
        ("mixed", 32, None, None),
        ("mixed", 4 * MIB, "staged", "staged"),
    ],
)
def test_default_choice(gpu, takes, layout, nbytes, by_messages, by_slots):
    place = gpu if layout == "gpu" or (layout == "mixed" and RANK) else places.HOST
    transport = by_slots if internals.agrees_through_slots(mpicache.comm) else by_messages
    with takes(transport or ("staged" if RANK else "native")):
        check_sum(mpicache.comm, place, nbytes)


@pytest.mark.parametrize(
    ("layout", "nbytes"), [("gpus", 2 * KIB), ("no gpu on rank 1", 2 * MIB - 8), ("several nodes", MIB - 8)]
)
def test_ranks_exchange_nothing_while_only_the_library_can_be_chosen(planned_comm, monkeypatch, layout, nbytes):
    internals.pretend_cupy(monkeypatch, installed=RANK != 1 or layout != "no gpu on rank 1")
    comm = planned_comm(node_size=int(layout == "several nodes"))
    rounds = internals.control_rounds(monkeypatch, comm)
    ones = np.ones(nbytes // 8)
    for spec in (ones, [ones, MPI.DOUBLE]):
        result = np.zeros_like(ones)
        comm.Allreduce(spec, result)
        assert_array_equal(result, SIZE)
    assert not rounds
    comm.Bcast(np.ones(len(ones) + 1))
    assert rounds


@pytest.mark.parametrize("op", [MPI.SUM, MPI.MAX], ids=["SUM", "MAX"])
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_small_numpy_calls_bypass_the_engine(planned_comm, takes, monkeypatch, op, dtype):
    """stats() says native either way, but the engine takes several times as long."""
    comm, send, recv = planned_comm(), np.ones(8, dtype), np.zeros(8, dtype)
    runs = internals.spy(monkeypatch, "run a call in the engine")
    with takes("native"):
        comm.Allreduce(send, recv, op)
        comm.Allreduce(MPI.IN_PLACE, recv, op)
        comm.Reduce(send, None if RANK else recv, op)
        comm.Bcast(recv)
        datatype = {"f4": MPI.FLOAT, "i8": MPI.LONG}[dtype]
        comm.Allreduce([send, datatype], [recv, datatype], op)
        comm.Reduce((send, datatype), (recv, datatype), op)
        comm.Bcast([recv, datatype])
    assert not runs
    assert_array_equal(recv, SIZE if op is MPI.SUM else 1)
    comm.Bcast(places.gpu().put(recv))
    assert runs


@pytest.mark.parametrize(("nbytes", "transport"), [(256 * KIB, "staged"), (MIB, "shared")])
def test_an_array_that_cannot_be_exported(gpu, takes, nbytes, transport):
    with takes(transport, node_fallback="rank 1 cannot export"):
        check_sum(mpicache.comm, gpu, nbytes, kind="async" if RANK == 1 else "plain")


def test_a_forced_transport_that_cannot_serve_is_reported(planned_comm, takes):
    with takes("staged", fallback="coll_mpicache_transport"):
        check_sum(planned_comm("direct"), places.HOST, 4 * KIB)


def test_a_misaligned_device_buffer_never_reaches_a_kernel(make_comm, gpu, takes):
    raw = np.zeros(4001, "u1")
    raw[1:].view("i4")[:] = 5
    array = gpu.put(raw)
    with takes("staged", node_fallback="not aligned"):
        make_comm("direct,shared").Allreduce(MPI.IN_PLACE, [array[1:], MPI.INT])
    assert_array_equal(gpu.get(array)[1:].view("i4"), 5 * SIZE)


@pytest.mark.parametrize("step", ["export", "open", "prepare"])
def test_a_gpu_failure_on_one_rank_moves_all_to_staged(planned_comm, gpu, takes, monkeypatch, step):
    """Rank 1's handle will not be made or opened, or the executor has no kernel."""
    gpu.release_memory()
    fail(monkeypatch, int(step == "export"), gpu.device, step, RuntimeError)
    comm = planned_comm()
    for _ in range(2):
        with takes("staged", node_fallback="made to fail"):
            check_sum(comm, gpu, 7 * MIB)


def test_a_failure_that_has_passed_is_tried_again(make_comm, gpu, takes, monkeypatch):
    comm, array = make_comm("direct,staged", eager_limit=0), gpu.put(np.zeros(8))
    fail(monkeypatch, 0, gpu.device, "open", RuntimeError)
    with takes("staged", node_fallback="made to fail"):
        comm.Allreduce(MPI.IN_PLACE, array)
    monkeypatch.undo()
    for _ in range(200):
        comm.Allreduce(MPI.IN_PLACE, array)
    with takes("direct"):
        comm.Allreduce(MPI.IN_PLACE, array)


@pytest.mark.parametrize("step", ["export", "open"])
def test_a_host_handle_that_fails_on_rank_1_alone(planned_comm, takes, monkeypatch, step):
    fail(monkeypatch, 1, places.HOST.device, step, OSError)
    with takes("native", node_fallback="rank 1: OSError: made to fail"):
        check_sum(planned_comm(), places.HOST, 2 * MIB)


@pytest.mark.skipif(places.REAL_GPU, reason="needs a GPU per rank")
def test_no_executor_starts_when_another_cannot_open_a_handle(make_comm, takes, monkeypatch):
    own = places.gpu(1)
    fail(monkeypatch, 1, own.device, "open", RuntimeError)
    with takes("staged", node_fallback="rank 1: RuntimeError: made to fail"):
        check_sum(make_comm("direct,shared,staged"), own, 2 * MIB)


@pytest.mark.parametrize("transport", ["direct", "shared"])
def test_a_kernel_that_fails_raises_on_all_ranks(launching_comm, gpu, monkeypatch, transport):
    def broken(stream=None):
        raise RuntimeError("made to fail")

    monkeypatch.setattr(gpu.device, "prepare", lambda *arguments: broken)
    with pytest.raises(mpicache.CollectiveError, match=r"rank 0.*made to fail"):
        check_sum(launching_comm(transport), gpu, 4 * KIB)


@pytest.mark.one_node
@pytest.mark.parametrize("way", ["gpu-shared", "gpu-staged", "host-shared"])
def test_one_rank_short_of_memory_shrinks_everyones_segments(make_comm, gpu, takes, way):
    layout, transport = way.split("-")
    comm = make_comm(transport, limit=600 * KIB if RANK == 1 else None)
    for _ in range(2):
        with takes(transport, fallback="rank 1: segments shrink"):
            check_sum(comm, gpu if layout == "gpu" else places.HOST, 3 * MIB + 4)
    assert RANK != 1 or 0 < max(pool["peak_bytes"] for pool in comm.pools.stats().values()) <= 600 * KIB


@pytest.mark.parametrize("nbytes", [KIB, MIB + 4])
def test_one_rank_with_no_scratch_at_all(make_comm, gpu, takes, nbytes):
    comm = make_comm("shared,staged", limit=0 if RANK == 1 else None)
    told = RANK == 1 or nbytes > 2 * KIB
    with takes("staged", fallback="ordinary host memory" if told else None):
        check_sum(comm, gpu, nbytes)


@pytest.mark.one_node
def test_the_log_says_what_ran_and_why(planned_comm, gpu, caplog):
    with caplog.at_level(logging.INFO, "mpicache"):
        comm = planned_comm()
        for _ in range(2):
            check_sum(comm, gpu, 256 * KIB)
            check_sum(comm, gpu, KIB)
    assert len(caplog.messages) == 2
    assert "Allreduce of 262144 bytes of int32, SUM takes direct: " in caplog.messages[0]
    assert "Allreduce takes staged up to the eager limit" in caplog.messages[1]
