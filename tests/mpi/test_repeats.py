"""A call with the arguments of an earlier one is not described again. It must still do what they mean now."""

import gc
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import places

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


@pytest.fixture(params=[8, 5000])
def count(request):
    return request.param


@pytest.mark.one_node
def test_a_repeat_looks_at_no_array_and_keeps_none_alive(planned_comm, gpu, count, monkeypatch):
    comm, array = planned_comm(), gpu.put(np.ones(count))
    spies = [internals.spy(monkeypatch, step) for step in ("inspect an array", "fingerprint a call")]
    comm.Allreduce(MPI.IN_PLACE, array)
    first = list(map(len, spies))
    comm.Allreduce(MPI.IN_PLACE, array)
    assert first[0] and list(map(len, spies)) == first
    assert_array_equal(gpu.get(array), SIZE**2)
    alive = weakref.ref(array)
    del array
    assert alive() is None


def test_a_repeated_request_forgets_the_stream_of_the_first(planned_comm, gpu, monkeypatch):
    comm, array = planned_comm(), gpu.put(np.zeros(5000))
    with gpu.fill_slowly(array, np.ones(5000)):
        first = comm.Iallreduce(MPI.IN_PLACE, array)
    monkeypatch.setattr(gpu.device, "mark", mark := mock.Mock(wraps=gpu.device.mark))
    first.Wait()
    comm.Iallreduce(MPI.IN_PLACE, array).Wait()
    assert mark.call_args.args[0] == (0 if places.REAL_GPU else array.stream)
    assert_array_equal(gpu.get(array), SIZE**2)


def test_a_repeat_is_not_planned_again(route, monkeypatch):
    array, exchanges = route.place.put(np.zeros(5000)), internals.spy(monkeypatch, "exchange peer info")
    for _ in range(20):
        route.comm.Allreduce(MPI.IN_PLACE, array)
    # Besides the first call, news of an array that an earlier test freed may make the ranks plan anew.
    assert len(exchanges) < 10
    assert exchanges or internals.agrees_through_slots(route.comm)


def test_the_same_arrays_in_another_call(make_comm, gpu, count):
    comm, total = make_comm(), SIZE * (SIZE + 1) // 2
    send, recv = gpu.put(np.full(count, RANK + 1)), gpu.put(np.zeros(count, int))
    for _ in range(2):
        for op, expected in (MPI.SUM, total), (MPI.MIN, 1):
            comm.Allreduce(send, recv, op)
            assert_array_equal(gpu.get(recv), expected)
        for root in range(SIZE):
            comm.Reduce(send, recv, MPI.SUM, root)
            assert_array_equal(gpu.get(recv), total if root >= RANK else 1)


def test_a_dead_arrays_call_is_forgotten_where_no_signal_can_interrupt(planned_comm, gpu, count):
    """Signal handlers run only in Python code, and a new array may get the dead one's id."""
    comm, whole, events = planned_comm(), gpu.put(np.ones(count + 1)), []
    part = whole[1:]
    comm.Allreduce(MPI.IN_PLACE, part)
    assert internals.remembered_calls(comm)
    gc.disable()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del part
    sys.setprofile(None)
    gc.enable()
    assert "call" not in events
    assert not internals.remembered_calls(comm)


def test_a_spec_that_is_changed_between_calls(make_comm, gpu, count):
    comm, first, second = make_comm(), gpu.put(np.ones(count)), gpu.put(np.ones(count))
    spec = [first, MPI.DOUBLE]
    comm.Allreduce(MPI.IN_PLACE, spec)
    spec[0] = second
    comm.Allreduce(MPI.IN_PLACE, spec)
    assert_array_equal([gpu.get(first), gpu.get(second)], SIZE)


@pytest.mark.parametrize("sync_device", [True, False])
def test_a_repeat_waits_for_the_stream_that_fills_the_array_now(make_comm, gpu, count, sync_device):
    comm, array = make_comm(sync_device=sync_device), gpu.put(np.zeros(count))
    comm.Allreduce(MPI.IN_PLACE, array)
    with gpu.fill_slowly(array, np.ones(count)):
        comm.Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(gpu.get(array), SIZE)


@pytest.mark.skipif(not places.REAL_GPU, reason="is about CuPy")
def test_only_memory_that_cupy_owns_is_trusted_to_stay(gpu):
    cuda, array = gpu.cupy.cuda, gpu.put(np.ones(8))
    unowned = cuda.MemoryPointer(cuda.UnownedMemory(array.data.ptr, array.nbytes, None), 0)
    assert internals.stays_in_place(array[1:])
    assert not internals.stays_in_place(gpu.cupy.ndarray(8, float, unowned))


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("sync_device", [True, False])
def test_a_repeated_send_has_the_arrays_new_values_and_forgets_a_dead_array(
    make_comm, gpu, sync_device, direct_messages
):
    comm, received = make_comm(sync_device=sync_device, direct_messages=direct_messages), np.zeros(300)
    for length in (300, 100, 200):
        array = gpu.put(np.zeros(length))
        for value in (1.0, 2.0):
            if comm.rank == 0:
                with gpu.fill_slowly(array, np.full(length, value)):
                    comm.Send(array, 1)
                    comm.Send(array, MPI.PROC_NULL)
            elif comm.rank == 1:
                comm.Recv(received, 0, status=(status := MPI.Status()))
                assert (status.Get_count(MPI.DOUBLE), received[length - 1]) == (length, value)
        gpu.device.wait(None)
        alive = weakref.ref(array)
        del array
        assert alive() is None


def test_a_send_in_a_channel_is_not_described_by_python(make_comm, gpu, monkeypatch):
    comm, array, received = make_comm(), gpu.put(np.ones(8)), np.zeros((2, 8))
    if not internals.has_channels(comm):
        pytest.skip("needs the compiled module")
    requests = [comm.Irecv(row, RANK) for row in received]
    described = internals.spy(monkeypatch, "describe a message")
    for _ in range(2):
        comm.Send(array, RANK)
        assert not described
    MPI.Request.Waitall(requests)
    assert_array_equal(received, 1)


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_repeated_list_is_neither_checked_nor_planned_nor_tabled_again(make_comm, gpu, monkeypatch, kind):
    comm, arrays = make_comm(shared_threshold=0), [gpu.put(np.ones(3000), kind) for _ in range(3)]
    steps = "describe a list", "plan a list", "make a table of strided copies"
    spies = [internals.spy(monkeypatch, step) for step in steps]
    # A plan is not remembered while there is news of freed memory.
    for _ in range(3):
        comm.Allreduce_many(arrays)
    before = list(map(len, spies))
    comm.Allreduce_many(list(arrays))
    assert all(before[:2]) and list(map(len, spies)) == before
    assert_array_equal(gpu.get(arrays[2]), SIZE**4)


def test_the_driver_is_not_asked_about_arrays_that_hold_their_memory(make_comm, gpu, monkeypatch):
    comm, arrays = make_comm(), [gpu.put(np.ones(8)), mpicache.empty(8)]
    first = internals.described_list(monkeypatch, comm, arrays, MPI.SUM)
    with mock.patch.object(gpu.device, "identify", wraps=gpu.device.identify) as identify:
        assert internals.described_list(monkeypatch, comm, arrays, MPI.SUM) == first
    assert not identify.called
