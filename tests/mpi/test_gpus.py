"""Several GPUs in one node."""

from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import places
from cases import Case

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
several_ranks = pytest.mark.mpi(min_size=2)
several_gpus = pytest.mark.skipif(places.REAL_GPU, reason="needs two GPUs")


@pytest.fixture
def launches(gpu, monkeypatch):
    """Gives the bytes that this rank's kernels have been prepared to combine."""
    monkeypatch.setattr(gpu.device, "prepare", prepare := mock.Mock(wraps=gpu.device.prepare))
    return lambda: sum(work.nbytes for call in prepare.call_args_list if call.args[1] for work in call.args[0])


def test_ranks_do_not_pile_onto_one_gpu(place_ranks, monkeypatch):
    place_ranks("AB")
    monkeypatch.setattr(internals.frontend(), "count", lambda: 2)
    monkeypatch.setattr(internals.frontend(), "select", select := mock.Mock())
    assert mpicache.select_device() == [0, 0, 1, 1][RANK % 4]
    select.assert_called_once_with([0, 0, 1, 1][RANK % 4])


def test_select_device_makes_the_gpu_current():
    frontend = internals.frontend()
    try:
        assert internals.gpu_device(mpicache.select_device()).is_current()
    finally:
        frontend.select(0)


def test_select_device_without_a_gpu(monkeypatch):
    internals.pretend_no_gpu(monkeypatch)
    assert mpicache.select_device() is None


@several_gpus
@pytest.mark.parametrize("count", [4, 1 << 17])
def test_an_array_that_is_not_on_the_current_device(make_comm, count):
    Case("Allreduce", count).prepare(make_comm(), places.gpu(1)).run()
    assert internals.gpu_device(0).is_current()


@several_gpus
def test_dlpack_is_asked_with_the_arrays_gpu_current(make_comm, monkeypatch):
    """PyTorch refuses otherwise."""
    other, values, current = places.gpu(1).device, np.ones(4), []
    monkeypatch.setattr(other, "within", lambda function, *given: current.append(1) or function(*given))
    array = mock.Mock(spec=["__dlpack__", "__dlpack_device__"], __dlpack_device__=lambda: (2, 1))
    array.__dlpack__ = lambda **_: values.__dlpack__() if current else 1 / 0
    make_comm().Allreduce(array, total := np.zeros(4))
    assert_array_equal(total, SIZE)


@several_ranks
def test_gpus_that_all_have_the_number_0_are_told_apart(launching_comm, lone_gpu, takes, launches):
    with takes("direct"):
        Case("Allreduce", 1024 * SIZE).prepare(launching_comm("direct", node_size=0), lone_gpu).run()
    assert launches() == 4096


@several_ranks
@pytest.mark.parametrize("own_gpu", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_ranks_with_a_gpu_of_their_own_split_the_range(launching_comm, gpu, takes, launches, own_gpu, fused):
    comm, array = launching_comm(node_size=0, own_gpu=own_gpu), gpu.put(np.ones(SIZE << 17, "f4"))
    with takes("direct"):
        comm.Allreduce_many([array]) if fused else comm.Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(gpu.get(array), SIZE)
    assert launches() == (1 if own_gpu else SIZE * (RANK == 0)) << 19


@several_ranks
@several_gpus
@pytest.mark.parametrize("transport", ["direct", "shared"])
@pytest.mark.parametrize("method", ["Alltoall", "Gather", "Scatter", "Allgather", "Bcast", "Reduce_scatter_block"])
def test_each_byte_crosses_between_gpus_once(make_comm, lone_gpu, takes, transport, method):
    comm, block = make_comm(transport, node_size=0), 1 << 16
    Case("Allreduce", 1024).prepare(comm, lone_gpu).run()
    before = lone_gpu.device.link_bytes
    with takes(transport):
        Case(method, block // 4, "f4", root=1).prepare(comm, lone_gpu).run()
    crossed = comm.allreduce(lone_gpu.device.link_bytes - before)
    assert crossed == block * (SIZE - 1) * (1 if method in ("Gather", "Scatter", "Bcast") else SIZE)


@several_ranks
@pytest.mark.parametrize("form", ["blocking", "stream", "fused"])
def test_a_small_array_in_a_block_past_the_bound_stays_mapped(make_comm, gpu, takes, monkeypatch, form):
    comm, stream = make_comm(node_size=0, own_gpu=True, max_mapped_size=1 << 20), gpu.new_stream()
    parts = [gpu.put(np.ones(1 << 20, "f4"))[4096:8192] for _ in range(2)]
    gpu.get(parts[1])
    call = {
        "blocking": lambda part: comm.Allreduce(MPI.IN_PLACE, part),
        "stream": lambda part: comm.Allreduce(MPI.IN_PLACE, part, stream=stream) or gpu.finish(stream),
        "fused": lambda part: comm.Allreduce_many([part]),
    }[form]
    monkeypatch.setattr(gpu.device, "open", opened := mock.Mock(wraps=gpu.device.open))
    for turn in range(3):
        if turn == 1:
            assert opened.called
            opened.reset_mock()
        for part in parts:
            with takes("direct"):
                call(part)
    assert not opened.called
    assert_array_equal([gpu.get(part) for part in parts], SIZE**3)
