"""No pair of GPUs is trusted before a pattern has crossed between them."""

import logging
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import places
from cases import Case

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
FORMS = ["blocking", "nonblocking", "persistent", "stream", "fused", "unexportable"]

pytestmark = pytest.mark.mpi(min_size=2)
on_the_fake = pytest.mark.skipif(places.REAL_GPU, reason="needs a link that lies")


@pytest.fixture(autouse=True)
def _nothing_is_known(monkeypatch):
    internals.forget_peer_access_tests(monkeypatch)


@pytest.fixture
def trials(monkeypatch):
    """Has an item for each pair that this rank has tested."""
    return internals.spy(monkeypatch, "test a pair of GPUs")


def check_sum(comm, gpu, form, count=300_000):
    array = gpu.put(np.arange(count) + RANK, "async" if form == "unexportable" else "plain")
    if form == "nonblocking":
        MPI.Request.Waitall([comm.Iallreduce(MPI.IN_PLACE, array)])
    elif form == "persistent":
        (request := comm.Allreduce_init(MPI.IN_PLACE, array)).Start()
        request.Wait()
        request.Free()
    elif form == "stream":
        gpu.get(array)
        comm.Allreduce(MPI.IN_PLACE, array, stream=(stream := gpu.new_stream()))
        gpu.finish(stream)
    elif form == "fused":
        comm.Allreduce_many([array])
    else:
        comm.Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(gpu.get(array), SIZE * np.arange(count) + sum(range(SIZE)))


@on_the_fake
def test_the_link_that_lies_would_ruin_a_sum(make_comm, lone_gpu, monkeypatch):
    internals.hook(monkeypatch, "require peer access", lambda _: None)
    monkeypatch.setattr(lone_gpu.device, "loses", ("reads",))
    with pytest.raises(AssertionError):
        check_sum(make_comm("direct", node_size=0), lone_gpu, "blocking")


@on_the_fake
@pytest.mark.parametrize("way", ["reads", "writes"])
@pytest.mark.parametrize("form", FORMS)
def test_all_ranks_leave_a_link_that_lies_on_one(make_comm, lone_gpu, takes, monkeypatch, caplog, trials, form, way):
    monkeypatch.setattr(lone_gpu.device, "loses", (way,) * (RANK == SIZE - 1))
    for comm in make_comm(node_size=0), make_comm(node_size=0):
        for count in 300_000, 200_000:
            with takes("staged", "corrupts data"):
                check_sum(comm, lone_gpu, form, count)
    warnings = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert len(warnings) == (RANK == 0) and all("NCCL_P2P_DISABLE=1" in each for each in warnings)
    assert len(trials) == SIZE - 1


@on_the_fake
@pytest.mark.parametrize("node_size", [1, 2])
def test_a_link_that_lies_inside_a_job_of_several_nodes(make_comm, lone_gpu, monkeypatch, node_size):
    monkeypatch.setattr(lone_gpu.device, "loses", ("writes",) * (RANK == 0))
    check_sum(make_comm(node_size=node_size), lone_gpu, "blocking")
    assert not all(MPI.COMM_WORLD.allgather(all(internals.peer_access_verdicts())))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("own_gpu", [False, True])
def test_each_sound_pair_is_tested_once_and_a_shared_gpu_never(make_comm, gpu, takes, trials, form, own_gpu):
    for _ in range(2):
        with takes(*["shared", "cannot export"] if form == "unexportable" else ["direct"]):
            check_sum(make_comm(node_size=0, own_gpu=own_gpu), gpu, form)
    assert len(trials) == (SIZE - 1) * own_gpu and all(internals.peer_access_verdicts())


@pytest.mark.parametrize("setting", ["NCCL_P2P_DISABLE=1", "NCCL_P2P_LEVEL=LOC"])
@pytest.mark.parametrize("form", ["blocking", "fused"])
def test_one_rank_may_turn_peer_access_off(make_comm, lone_gpu, takes, monkeypatch, setting, form):
    name, value = setting.split("=")
    if RANK == 1:
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(lone_gpu.device, "open", opened := mock.Mock())
    with takes("staged", f"rank 1: {name} turns peer access off"):
        check_sum(make_comm("direct,shared,staged", node_size=0), lone_gpu, form)
    assert not opened.called


@on_the_fake
def test_nccl_serves_a_machine_on_which_peer_access_is_turned_off(make_comm, lone_gpu, takes, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    monkeypatch.setattr(lone_gpu.device, "loses", ("reads", "writes"))
    with takes("nccl"):
        check_sum(make_comm(node_size=0), lone_gpu, "blocking")


@pytest.mark.parametrize("step", ["fill", "open", "prepare"])
def test_a_pair_that_cannot_be_tested_is_not_used_until_it_can(make_comm, lone_gpu, takes, monkeypatch, step):
    comm = make_comm("direct,staged", node_size=0)
    with monkeypatch.context() as patch, takes("staged", "cannot be tested on rank 1: RuntimeError: made to fail"):
        if RANK == 1 and step == "fill":
            internals.fail(patch, "fill a peer access test", RuntimeError("made to fail"))
        elif RANK == 1:
            patch.setattr(lone_gpu.device, step, mock.Mock(side_effect=RuntimeError("made to fail")))
        check_sum(comm, lone_gpu, "blocking")
    with takes("direct"):
        Case("Allreduce", 5000).prepare(comm, lone_gpu).run()


@pytest.mark.parametrize("form", ["blocking", "fused"])
def test_without_peer_access_all_ranks_fall_back_together(make_comm, lone_gpu, takes, monkeypatch, form):
    internals.deny_peer_access(monkeypatch, [b"GPU of rank 0"] * (RANK == SIZE - 1))
    monkeypatch.setattr(lone_gpu.device, "open", opened := mock.Mock())
    with takes("staged", f"the GPU of rank {SIZE - 1} has no peer access to that of rank 0"):
        check_sum(make_comm("direct,shared,staged", node_size=0), lone_gpu, form)
    assert not opened.called
