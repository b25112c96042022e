"""The aware transport. With a real GPU it needs a CUDA-aware library; the fake GPU makes any library one."""

import functools

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import places
from cases import CARRIED, Case, counted

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
COUNT = 1 << 18

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.fixture(
    params=[{"node_size": 1}, {"node_size": 0, "direct_messages": False}], ids=["between nodes", "no channel"]
)
def library_comm(request, aware_library, make_comm):
    """As make_comm, in each way that leaves large messages to the library."""
    return functools.partial(make_comm, **request.param)


def refusals(seen):
    """The reasons of the fallbacks, apart from those which say why a message did not go from device to device."""
    return [reason for _, transport, reason in seen.fallbacks if transport != "direct"]


def ring(comm, send, recv, form):
    status = MPI.Status()
    if form == "Sendrecv":
        comm.Sendrecv(send, RIGHT, 5, recv, LEFT, status=status)
    elif form == "blocking":
        for sends in (True, False) if RANK == 0 else (False, True):
            comm.Send(send, RIGHT, 5) if sends else comm.Recv(recv, LEFT, status=status)
    elif form == "nonblocking":
        MPI.Request.Waitall([comm.Irecv(recv, LEFT), comm.Isend(send, RIGHT, 5)], [status, MPI.Status()])
    else:
        MPI.Prequest.Startall(requests := [comm.Recv_init(recv, LEFT), comm.Send_init(send, RIGHT, 5)])
        MPI.Request.Waitall(requests, [status, MPI.Status()])
        for request in requests:
            request.Free()
    return status.source, status.tag, status.Get_count(MPI.DOUBLE)


@pytest.mark.parametrize("form", ["blocking", "Sendrecv", "nonblocking", "persistent"])
def test_large_messages_need_no_scratch_and_follow_their_producer(library_comm, gpu, form):
    comm, send, recv = library_comm(), gpu.put(np.zeros(COUNT)), gpu.put(np.full(COUNT + 1, -1.0))
    gpu.get(recv)
    if form in ("blocking", "Sendrecv"):
        gpu.fill_slowly(send, np.full(COUNT, RANK + 1.0))
    else:
        send = gpu.put(np.full(COUNT, RANK + 1.0))
        gpu.get(send)
    with counted() as seen:
        assert ring(comm, send, recv, form) == (LEFT, 5, COUNT)
    assert seen.transports == {"aware"} and not refusals(seen)
    assert_array_equal(gpu.get(recv), [LEFT + 1] * COUNT + [-1])
    assert not any(pool["peak_bytes"] for pool in comm.pools.stats().values())


def test_the_library_gets_no_message_that_can_stay_in_the_node(aware_library, make_comm, gpu):
    comm, send, recv = make_comm(node_size=0), gpu.put(np.full(COUNT, RANK + 1.0)), gpu.put(np.zeros(COUNT))
    if not internals.offers_messages(comm, RIGHT):
        pytest.skip("needs a channel in shared memory")
    with counted() as seen:
        ring(comm, send, recv, "Sendrecv")
    # A receive that comes very late has its message staged.
    assert seen.transports <= {"direct", "staged"} and internals.library_gpu() is None
    assert_array_equal(gpu.get(recv), LEFT + 1)


def test_a_receive_does_not_overtake_earlier_work_on_its_buffer(library_comm, gpu):
    comm, send, recv = library_comm(), gpu.put(np.full(COUNT, 1.0)), gpu.put(np.zeros(COUNT))
    with gpu.fill_slowly(recv, np.full(COUNT, -1.0)):
        ring(comm, send, recv, "nonblocking")
    assert_array_equal(gpu.get(recv), 1)


@pytest.mark.parametrize(
    ("count", "kind", "transport", "reason"),
    [(64, "plain", None, None), (COUNT, "async", None, "cudaMalloc"), (COUNT, "plain", "staged", None)],
)
def test_other_messages_are_staged(library_comm, gpu, count, kind, transport, reason):
    send, recv = gpu.put(np.full(count, RANK + 1.0), kind), gpu.put(np.zeros(count), kind)
    comm = library_comm(transport)
    with counted() as seen:
        ring(comm, send, recv, "blocking")
    assert seen.transports == {"staged"}
    assert any(reason in words for words in refusals(seen)) if reason else not refusals(seen)
    assert_array_equal(gpu.get(recv), LEFT + 1)


def test_the_library_gets_a_stream_ordered_call_only_when_the_stream_is_done(aware_library, make_comm, gpu, takes):
    comm, stream, array = make_comm("aware"), gpu.new_stream(), gpu.put(np.zeros(COUNT))
    gpu.device.wait(None)
    with gpu.on(stream), takes("aware", "can return before the GPU has finished"):
        gpu.fill(array, RANK + 1, slowly=True)
        comm.Bcast(array, stream=stream)
    assert_array_equal(gpu.get(array), 1)


def test_the_other_end_may_be_staged_or_on_the_host(library_comm, gpu):
    place = [gpu, places.HOST, places.OfKind(gpu, "async")][RANK % 3]
    send, recv = place.put(np.full(COUNT, RANK + 1.0)), place.put(np.zeros(COUNT))
    ring(library_comm(), send, recv, "Sendrecv")
    assert_array_equal(place.get(recv), LEFT + 1)


def test_one_buffer_for_both_directions(library_comm, gpu):
    library_comm().Sendrecv_replace(array := gpu.put(np.full(COUNT, RANK + 1.0)), RIGHT, source=LEFT)
    assert_array_equal(gpu.get(array), LEFT + 1)


@pytest.mark.parametrize("form", ["blocking", "nonblocking"])
def test_copies_between_nodes(aware_library, make_comm, gpu, takes, form):
    comm = make_comm(node_size=1)
    for method in CARRIED["aware"]:
        with takes("aware"):
            Case(method, COUNT, root=1).prepare(comm, gpu).run(form)
    assert internals.library_gpu() is gpu.device
    with takes("staged"):
        Case("Allreduce", COUNT).prepare(comm, gpu).run(form)


def test_a_library_unaware_on_one_rank_gets_no_device_address(aware_library, make_comm, gpu, takes, monkeypatch):
    if RANK == 1:
        internals.pretend_not_aware(monkeypatch, "no support here")
    with takes("staged", "no support here"):
        Case("Bcast", COUNT).prepare(make_comm("aware", node_size=1), gpu).run()


def test_a_library_that_reports_no_support(make_comm, gpu, takes):
    if not internals.why_not_aware():
        pytest.skip("this library has it")
    comm, send, recv = make_comm("aware", node_size=1), gpu.put(np.ones(COUNT)), gpu.put(np.zeros(COUNT))
    with takes("staged", internals.why_not_aware()):
        Case("Bcast", COUNT).prepare(comm, gpu).run()
    with takes("staged", internals.why_not_aware()):
        ring(comm, send, recv, "blocking")
    with counted() as seen:
        ring(make_comm(node_size=1), send, recv, "blocking")
    assert seen.transports == {"staged"} and not refusals(seen)
    assert_array_equal(gpu.get(recv), 1)
