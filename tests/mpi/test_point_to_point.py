"""Messages between two ranks. Each rank sends to its right, around a ring that may be of one."""

import contextlib

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import oracle

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE


@pytest.fixture
def comm(make_comm, direct_messages):
    MPI.Attach_buffer(bytearray(1 << 20))
    yield make_comm(direct_messages=direct_messages)
    MPI.Detach_buffer()


def facts(status, datatype=MPI.DOUBLE):
    return status.source, status.tag, status.Get_count(datatype)


@pytest.mark.parametrize("count", [0, 1, 30_000])
@pytest.mark.parametrize("mode", ["Send", "Ssend", "Bsend", "Rsend"])
def test_every_mode_and_form_reaches_a_plain_communicator(comm, gpu, takes, mode, count):
    for name in (mode, f"I{mode.lower()}", f"{mode}_init"):
        received, status = np.zeros(count), MPI.Status()
        receive = MPI.Intracomm(comm).Irecv(received, LEFT, 3)
        comm.Barrier()
        with takes("staged", " ") if count else contextlib.nullcontext():
            request = getattr(comm, name)(gpu.put(oracle.values(RANK, count, "f8")), dest=RIGHT, tag=3)
            if name.endswith("_init"):
                request.Start()
            if request is not None:
                request.Wait()
                request.free()
        receive.Wait(status)
        assert_array_equal(received, oracle.values(LEFT, count, "f8"))
        assert facts(status) == (LEFT, 3, count)


def finished(request, status):
    MPI.Request.Waitall([request], [status])


def persistent(comm, array, status):
    request = comm.Recv_init(array)
    MPI.Prequest.Startall([request])
    finished(request, status)
    request.Free()


def polled(comm):
    while not (message := comm.Improbe()):
        pass
    return message


RECEIVES = {
    "Recv": lambda comm, array, status: comm.Recv(array, status=status),
    "Irecv": lambda comm, array, status: comm.Irecv(array).Wait(status),
    "Waitall": lambda comm, array, status: finished(comm.Irecv([array, MPI.DOUBLE]), status),
    "Recv_init": persistent,
    "Sendrecv": lambda comm, array, status: comm.Sendrecv(None, MPI.PROC_NULL, recvbuf=array, status=status),
    "Isendrecv": lambda comm, array, status: comm.Isendrecv(array, MPI.PROC_NULL, recvbuf=array).Wait(status),
    "Mprobe": lambda comm, array, status: comm.Mprobe().Recv(array, status),
    "Improbe": lambda comm, array, status: finished(polled(comm).Irecv(array), status),
    "Message.Probe": lambda comm, array, status: MPI.Message.Probe(comm).Recv(array, status),
}


@pytest.mark.parametrize("count", [0, 5, 30_000])
@pytest.mark.parametrize("name", RECEIVES)
def test_every_receive_takes_a_shorter_message_from_a_plain_communicator(comm, gpu, name, count):
    values = oracle.values(RANK, count, "f8")
    send, status = MPI.Intracomm(comm).Isend(values, RIGHT, 8), MPI.Status()
    array = gpu.put(np.zeros(count + 2))
    with gpu.fill_slowly(array, np.full(count + 2, 9.0)) if count == 5 else contextlib.nullcontext():
        RECEIVES[name](comm, array, status)
    send.Wait()
    assert_array_equal(gpu.get(array), [*oracle.values(LEFT, count, "f8"), *[9 * (count == 5)] * 2])
    assert facts(status) == (LEFT, 8, count)


def test_host_and_device_messages_keep_their_order_and_can_be_probed(comm, gpu):
    counts, status = [30_000, 1, 5, 40_000], MPI.Status()
    arrays = [np.full(count, float(count)) for count in counts]
    sends = [comm.Isend(array if index % 2 else gpu.put(array), RIGHT) for index, array in enumerate(arrays)]
    for count in counts:
        comm.Probe(status=status)
        assert facts(status) == (LEFT, 0, count)
        array = gpu.put(np.zeros(count))
        comm.Recv(array, LEFT)
        assert_array_equal(gpu.get(array), count)
    MPI.Request.Waitall(sends)


@pytest.mark.parametrize("name", ["Sendrecv_replace", "Isendrecv_replace"])
def test_replace_waits_for_the_producer(comm, gpu, name):
    array = gpu.put(np.zeros(20_000))
    gpu.fill_slowly(array, np.full(20_000, RANK + 1.0))
    if request := getattr(comm, name)(array, RIGHT, source=LEFT):
        request.Wait()
    assert_array_equal(gpu.get(array), LEFT + 1)


def test_send_and_recv_of_plain_data_need_no_mirror(comm, gpu, monkeypatch):
    """stats() says staged either way, but a mirror costs a small message a fifth of its time."""
    if not internals.has_channels(comm):
        pytest.skip("needs a channel")
    array, mirrors = gpu.put(np.zeros(4)), internals.spy(monkeypatch, "make bounce buffers")
    comm.Bsend(gpu.put(np.full(4, RANK + 1.0)), RIGHT)
    comm.Recv(array, LEFT)
    assert_array_equal(gpu.get(array), LEFT + 1)
    assert not mirrors


def test_proc_null_touches_nothing(comm, gpu):
    array, status = gpu.put(np.ones(4)), MPI.Status()
    comm.Send(array, MPI.PROC_NULL)
    comm.Recv(array, MPI.PROC_NULL)
    comm.Sendrecv_replace(array, MPI.PROC_NULL, source=MPI.PROC_NULL, status=status)
    MPI.Request.Waitall([comm.Isend(array, MPI.PROC_NULL), comm.Irecv(array, MPI.PROC_NULL)])
    comm.Mprobe(MPI.PROC_NULL).Recv(array)
    assert_array_equal(gpu.get(array), 1)
    assert status.source == MPI.PROC_NULL


@pytest.mark.parametrize("name", ["Recv", "Irecv", "Waitall"])
def test_a_message_that_is_too_long_raises(comm, gpu, name):
    send, array = comm.Isend(np.ones(9), RIGHT), gpu.put(np.zeros(4))
    comm.Probe()
    with pytest.raises(MPI.Exception) as caught:
        RECEIVES[name](comm, array, MPI.Status())
    assert caught.value.error_class in (MPI.ERR_TRUNCATE, MPI.ERR_IN_STATUS)
    send.Wait()


def test_a_bad_rank_leaves_no_receive_and_no_scratch_behind(comm, gpu):
    array = gpu.put(np.zeros(4))
    for call in (comm.Send, comm.Isend, comm.Irecv, lambda buf, rank: comm.Isendrecv(buf, rank, recvbuf=array)):
        with pytest.raises(MPI.Exception):
            call(array, SIZE)
    comm.Barrier()
    comm.Sendrecv(np.ones(4), RIGHT, recvbuf=array)
    assert_array_equal(gpu.get(array), 1)


@pytest.mark.parametrize("name", ["Psend_init", "Precv_init", "recv", "irecv"])
def test_the_few_methods_that_refuse_a_device_array_say_so(comm, gpu, name):
    with pytest.raises(mpicache.Error, match=f"{name} .*device array"):
        getattr(comm, name)(gpu.put(np.ones(4)), 1, 0)


@pytest.mark.skipif(MPI.Get_version() < (4, 1), reason="needs MPI 4.1")
def test_a_device_array_as_the_buffer_for_bsend(comm, gpu):
    comm.Attach_buffer(gpu.put(np.zeros(1000)))
    comm.Bsend(np.ones(50), RIGHT)
    comm.Recv(received := np.zeros(50))
    comm.Detach_buffer()
    assert_array_equal(received, 1)
