"""Requests: every way to finish one, their lifetime, and never waiting for another rank at the start."""

import contextlib
import gc
import time
import weakref
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import places
from cases import Case

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE


def until(condition):
    while not condition():
        time.sleep(1e-4)


FINISHES = {
    "Wait": lambda requests: [request.Wait() for request in requests[::-1]],
    "wait": lambda requests: [request.wait() for request in requests],
    "Test": lambda requests: [until(request.Test) for request in requests],
    "Get_status": lambda requests: [until(request.Get_status) for request in requests],
    "Waitall": MPI.Request.Waitall,
    "waitall": MPI.Request.waitall,
    "Testall": lambda requests: until(lambda: MPI.Request.Testall(requests)),
    "Waitany": lambda requests: until(lambda: MPI.Request.Waitany(requests) == MPI.UNDEFINED),
    "Waitsome": lambda requests: until(lambda: MPI.Request.Waitsome(requests) is None),
}


@pytest.fixture(params=[1, 5000])
def count(request):
    return request.param


@pytest.mark.parametrize("name", FINISHES)
def test_every_way_to_finish_a_mixed_list(make_comm, gpu, count, name):
    comm, plain = make_comm(), np.zeros(1)
    first, second, message = (gpu.put(np.full(count, value)) for value in (1.0, 5.0, 0.0))
    requests = [
        comm.Iallreduce(MPI.IN_PLACE, first),
        comm.Irecv(message, LEFT),
        WORLD.Irecv(plain, LEFT),
        comm.Iallreduce(MPI.IN_PLACE, second),
        comm.Isend(gpu.put(np.full(count, RANK + 1.0)), RIGHT),
        WORLD.Isend(np.ones(1), RIGHT),
        comm.Ibarrier(),
    ]
    assert all(isinstance(request, MPI.Request) for request in requests)
    FINISHES[name](requests)
    assert_array_equal(
        [gpu.get(each) for each in (first, second, message)], [[SIZE], [5 * SIZE], [LEFT + 1]] * np.ones(count)
    )
    assert plain == 1
    assert all(request.Test() for request in requests)
    assert all(request == MPI.REQUEST_NULL for request in requests)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("state", ["set up", "first call", "persistent"])
def test_a_start_does_not_wait_for_other_ranks(make_comm, gpu, count, state):
    comm = WORLD.Dup() if state == "first call" else make_comm()
    comm = type(mpicache.comm)(comm)
    arrays = [gpu.put(np.ones(count)) for _ in range(3)]
    prepared = [comm.Allreduce_init(MPI.IN_PLACE, array) for array in arrays if state == "persistent"]
    if RANK:
        WORLD.recv(source=0)
    MPI.Prequest.Startall(prepared)
    requests = prepared or [comm.Iallreduce(MPI.IN_PLACE, array) for array in arrays]
    for rank in range(1, SIZE if RANK == 0 else 0):
        WORLD.ssend(None, rank)
    MPI.Request.Waitall(requests)
    assert_array_equal([gpu.get(array) for array in arrays], SIZE)
    for owned in [*prepared, *[comm] * (state == "first call")]:
        owned.Free()


@pytest.mark.mpi(min_size=2)
def test_waiting_for_one_request_does_not_wait_for_a_later_one(make_comm, gpu, count):
    comm, arrays = make_comm(), [gpu.put(np.ones(count)) for _ in range(2)]
    first = comm.Iallreduce(MPI.IN_PLACE, arrays[0])
    if RANK == 1:
        WORLD.recv(source=0)
    second = comm.Iallreduce(MPI.IN_PLACE, arrays[1])
    time.sleep(0.01)
    first.Wait()
    if RANK == 0:
        WORLD.send(None, 1)
    second.Wait()
    assert_array_equal([gpu.get(array) for array in arrays], SIZE)


def test_a_wait_that_beats_the_thread_leaves_it_the_later_requests(make_comm, gpu, monkeypatch):
    internals.set_bound(monkeypatch, "nanoseconds before a thread takes a request", 50_000_000)
    comm, array = make_comm(), gpu.put(np.ones(5000))
    first, second = (comm.Iallreduce(MPI.IN_PLACE, array) for _ in range(2))
    first.Wait()
    MPI.Request.Waitall([second])
    assert_array_equal(gpu.get(array), SIZE**2)


def test_communicators_may_be_used_in_different_orders(make_comm, gpu, count):
    comms, arrays = [make_comm(), make_comm()], [gpu.put(np.full(count, value)) for value in (1, 10)]
    order = [RANK % 2, 1 - RANK % 2]
    MPI.Request.Waitall([comms[index].Iallreduce(MPI.IN_PLACE, arrays[index]) for index in order])
    assert [gpu.get(array)[-1] for array in arrays] == [SIZE, 10 * SIZE]


@pytest.mark.parametrize("layout", ["host", "gpu", "mixed"])
def test_persistent_collectives_may_start_in_different_orders(make_comm, gpu, count, layout):
    comm, place = make_comm(), gpu if layout == "gpu" or (layout == "mixed" and RANK % 2) else places.HOST
    arrays = [place.put(np.full(count, value)) for value in (1, 10)]
    requests = [comm.Allreduce_init(MPI.IN_PLACE, array, MPI.SUM, MPI.INFO_NULL) for array in arrays]
    order = requests[:: 1 if RANK % 2 else -1]
    for _ in range(3):
        MPI.Prequest.Startall(order)
        MPI.Request.Waitall(requests)
    assert [place.get(array)[-1] for array in arrays] == [SIZE**3, 10 * SIZE**3]
    for request in order:
        request.Free()


def test_persistent_requests_free_in_any_order_though_peers_have_mapped_their_scratch(make_comm, gpu, takes):
    comm, array = make_comm("shared"), gpu.put(np.ones(5000))
    requests = [comm.Allreduce_init(MPI.IN_PLACE, array) for _ in range(2)]
    for request in requests:
        with takes("shared"):
            request.Start()
            request.Wait()
    for request in requests[:: 1 if RANK % 2 else -1]:
        request.Free()
    assert_array_equal(gpu.get(array), SIZE**2)


def test_persistent_collectives_on_a_library_that_has_none(make_comm, gpu, monkeypatch):
    internals.refuse_persistent_collectives(monkeypatch)
    comm = make_comm()
    for method in ("Allreduce", "Allgatherv"):
        Case(method, 3).prepare(comm, gpu if RANK else places.HOST).run("persistent")
    barrier = comm.Barrier_init()
    for _ in range(2):
        barrier.Start()
        assert barrier.Wait() and barrier
    barrier.Free()


def test_only_so_many_persistent_collectives_get_communicators_of_their_own(make_comm, gpu, takes, monkeypatch):
    internals.set_bound(monkeypatch, "persistent collectives with a communicator", 1 if RANK == 0 else 9)
    comm = make_comm()
    first = Case("Allreduce", 5000).prepare(comm, gpu).call("persistent")
    with takes("staged", "free some"):
        Case("Allreduce", 5000).prepare(comm, gpu).run("persistent")
    first.Free()
    with takes("direct"):
        Case("Allreduce", 5000).prepare(comm, gpu).run("persistent")


def test_a_persistent_request_outlives_the_stream_that_it_was_made_on(make_comm, gpu, count, monkeypatch):
    comm, array = make_comm(sync_device=False), gpu.put(np.zeros(count))
    with gpu.fill_slowly(array, np.ones(count)):
        requests = [comm.Allreduce_init(MPI.IN_PLACE, array), comm.Recv_init(array, RANK)]
    for name in ("mark", "wait"):
        monkeypatch.setattr(gpu.device, name, mock.Mock(wraps=getattr(gpu.device, name)))
    requests[0].Start()
    requests[0].Wait()
    requests[1].Start()
    comm.Send(b"", RANK)
    requests[1].Wait()
    assert not any(call.args[0] for call in gpu.device.mark.mock_calls + gpu.device.wait.mock_calls)
    assert_array_equal(gpu.get(array), SIZE)
    for request in requests:
        request.Free()


def test_a_failure_in_the_polling_thread_ends_that_request_alone(make_comm, gpu, monkeypatch):
    comm, array = make_comm(direct_messages=False), gpu.put(np.zeros(4))
    broken = mock.Mock()
    type(broken).done = mock.PropertyMock(side_effect=RuntimeError("made to fail"))
    with mock.patch.object(gpu.device, "mark", return_value=broken):
        failing = comm.Irecv(array, RANK)
    for request in (failing, comm.Irecv(array, RANK)):
        comm.Send(np.ones(4), RANK)
        with pytest.raises(MPI.Exception) if request is failing else contextlib.nullcontext():
            MPI.Request.Waitall([request])
    assert_array_equal(gpu.get(array), 1)


@pytest.mark.skipif(places.REAL_GPU, reason="only the fake GPU's driver can be made to fail")
def test_a_failed_upload_ends_that_request_alone(make_comm, gpu, direct_messages):
    comm, array = make_comm(direct_messages=direct_messages), gpu.put(np.zeros(4))
    failing, sound = comm.Irecv(array, RANK), comm.Irecv(array, RANK)
    with mock.patch.object(type(gpu.device.stream), "copy", side_effect=RuntimeError("made to fail")):
        comm.Send(np.full(4, 2.0), RANK)
        with pytest.raises(RuntimeError, match="made to fail"):
            failing.Wait()
    comm.Send(np.ones(4), RANK)
    sound.Wait()
    assert_array_equal(gpu.get(array), 1)


def test_a_persistent_message_reads_its_buffer_at_each_start(make_comm, gpu, direct_messages):
    comm = make_comm(direct_messages=direct_messages)
    send, recv, host = gpu.put(np.zeros(9)), gpu.put(np.zeros(9)), np.zeros(1)
    requests = [comm.Recv_init(recv, LEFT, 1), comm.Send_init(send, RIGHT, 1)]
    requests += [WORLD.Recv_init(host, LEFT), WORLD.Send_init(np.ones(1), RIGHT)]
    assert MPI.Request.Testall(requests)
    with pytest.raises(TypeError):
        MPI.Prequest.Startall(iter(requests))
    for value in (1.0, 2.0):
        gpu.fill_slowly(send, np.full(9, value))
        MPI.Prequest.Startall(requests)
        with pytest.raises(MPI.Exception):
            requests[0].Start()
        MPI.Request.Waitall(requests, statuses := [])
        assert (gpu.get(recv)[-1], host, statuses[0].source, statuses[0].count) == (value, 1, LEFT, 72)
    for request in requests:
        assert isinstance(request, MPI.Prequest) and request and request != MPI.REQUEST_NULL
        request.Free()
        assert not request and request == MPI.REQUEST_NULL


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_request_keeps_its_buffers_until_it_is_finished(make_comm, gpu, count, on_gpu):
    comm, place = make_comm(), gpu if on_gpu else places.HOST
    spec, recv = [place.put(np.ones(count)), MPI.DOUBLE], place.put(np.zeros(count))
    alive = weakref.ref(spec[0])
    if RANK == 1:
        WORLD.recv(source=0)
    request = comm.Iallreduce(spec, recv)
    spec.clear()
    gc.collect(0)
    if RANK == 0 and SIZE > 1:
        assert alive() is not None
        WORLD.send(None, 1)
    request.Wait()
    assert_array_equal(place.get(recv), SIZE)
    until(lambda: alive() is None)


@pytest.mark.parametrize("ending", ["dropped", "freed"])
def test_a_send_that_nobody_waits_for_still_arrives(make_comm, gpu, ending, direct_messages):
    comm = make_comm(direct_messages=direct_messages)
    for value in range(3):
        request = comm.Isend(gpu.put(np.full(50_000, value)), RIGHT)
        if ending == "freed":
            request.Free()
    comm.Barrier()
    for value in range(3):
        comm.Recv(received := np.zeros(50_000, int))
        assert_array_equal(received, value)
    # An offer takes its bounce buffer only when the receiver comes with a host array.
    comm.Barrier()
    until(lambda: not comm.pools.stats()["pinned"]["live_bytes"])


@pytest.mark.parametrize("cancel", [lambda request: request.Cancel(), MPI.Request.Cancel, MPI.Request.cancel])
def test_a_cancelled_receive(make_comm, gpu, cancel, direct_messages):
    comm, array, status = make_comm(direct_messages=direct_messages), gpu.put(np.ones(4)), MPI.Status()
    request = comm.Irecv(array)
    assert not request.Test()
    cancel(request)
    MPI.Request.Waitany([request], status)
    assert status.Is_cancelled()
    assert_array_equal(gpu.get(array), 1)


@pytest.mark.parametrize("sync_device", [True, False])
def test_a_request_follows_the_kernels_that_came_before_it(make_comm, gpu, count, sync_device):
    comm, array = make_comm(sync_device=sync_device), gpu.put(np.zeros(count))
    with gpu.fill_slowly(array, np.full(count, 2.0)):
        request = comm.Iallreduce(MPI.IN_PLACE, array)
    MPI.Request.Waitall([request])
    assert_array_equal(gpu.get(array), 2 * SIZE)


def test_a_request_does_not_wait_for_the_kernels_that_come_after_it(make_comm, gpu):
    comm, array = make_comm(), gpu.put(np.ones(1 << 18))
    comm.Allreduce(MPI.IN_PLACE, array)
    with gpu.blocked_stream() as block:
        request = comm.Iallreduce(MPI.IN_PLACE, array)
        block()
        request.Wait()
        assert gpu.is_blocked()
    assert_array_equal(gpu.get(array), SIZE**2)


@pytest.mark.mpi(min_size=2)
def test_an_error_arrives_in_wait_as_itself_and_in_waitall_as_mpis(make_comm, gpu, capfd):
    comm, array = make_comm(), gpu.put(np.ones(1000 + RANK))
    with pytest.raises(mpicache.MismatchError, match="different calls"):
        comm.Iallreduce(MPI.IN_PLACE, array).Wait()
    with pytest.raises(MPI.Exception):
        MPI.Request.Waitall([comm.Iallreduce(MPI.IN_PLACE, array)])
    assert "different calls" in capfd.readouterr().err
    Case("Allreduce", 1000).prepare(comm, gpu).run("nonblocking")


def test_a_communicator_may_be_freed_with_requests_pending(gpu):
    comm, arrays = mpicache.wrap(WORLD.Dup()), [gpu.put(np.ones(150_000)) for _ in range(3)]
    requests = [comm.Iallreduce(MPI.IN_PLACE, array) for array in arrays]
    comm.Free()
    MPI.Request.Waitall(requests)
    assert_array_equal([gpu.get(array) for array in arrays], SIZE)


def test_before_set_up_a_request_is_staged_and_the_next_barrier_sets_up(gpu, takes):
    comm = type(mpicache.comm)(WORLD.Dup())
    with takes("staged", "not set up"):
        Case("Allreduce", 5000).prepare(comm, gpu).run("nonblocking")
    comm.Barrier()
    child = comm.Dup()
    for each in (comm, child):
        with takes("direct"):
            Case("Allreduce", 5000).prepare(each, gpu).run("nonblocking")
        each.Free()


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("count", [8, 100_000])
def test_a_nonblocking_call_follows_earlier_kernels_with_or_without_the_check(make_comm, gpu, count, check):
    """The check moves small calls into the queue."""
    comm, array = make_comm(check=check), gpu.put(np.zeros(count))
    comm.Iallreduce(MPI.IN_PLACE, array).Wait()
    with gpu.fill_slowly(array, np.full(count, comm.rank + 1.0)):
        request = comm.Iallreduce(MPI.IN_PLACE, array)
    request.Wait()
    assert (gpu.get(array) == sum(range(comm.size + 1))).all()
