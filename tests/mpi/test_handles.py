"""Communicators and requests as objects: copies, attributes, and methods that are called through mpi4py's classes."""

import copy
import copyreg
import pickle
import time

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import places

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
VENDOR, VERSION = MPI.get_vendor()
KINDS = {
    MPI.Intracomm: lambda: mpicache.wrap(WORLD.Dup()),
    MPI.Cartcomm: lambda: mpicache.comm.Create_cart([SIZE], [True]),
    MPI.Graphcomm: lambda: mpicache.comm.Create_graph(range(1, SIZE + 1), range(SIZE)),
    MPI.Distgraphcomm: lambda: mpicache.comm.Create_dist_graph_adjacent([LEFT], [RIGHT]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_copies_and_pickles(kind, monkeypatch):
    comm = KINDS[kind]()
    with pytest.raises(ValueError, match="cannot serialize"):
        pickle.dumps(comm)
    with monkeypatch.context() as patch:
        patch.setitem(copyreg.dispatch_table, kind, lambda each: (int, (each.size,)))
        assert pickle.loads(pickle.dumps(comm)) == copy.copy(comm) == SIZE
    assert type(comm).__new__(type(comm), comm) == comm
    comm.Free()
    for null in copy.copy(comm), copy.deepcopy(comm), pickle.loads(pickle.dumps(comm)):
        assert null == MPI.COMM_NULL and null is not comm and type(null) is type(comm)


@pytest.mark.parametrize("free", [lambda comm: comm.Free(), lambda comm: MPI.Intracomm(comm).free(), MPI.Comm.Free])
@pytest.mark.parametrize("users_first", [False, True])
def test_a_delete_callback_of_the_users_beside_a_topology(free, users_first):
    """On MPICH mpi4py crashes in any delete callback but a communicator's first."""
    deleted, kept = [], [KINDS[MPI.Cartcomm]()]
    keyval = MPI.Comm.Create_keyval(delete_fn=lambda comm, keyval, value: deleted.append(value))
    for number in range(20):
        kept.append(type(mpicache.comm)(WORLD.Dup()))
        kept[-1].Barrier()
        comm = type(mpicache.comm)(WORLD.Dup())
        steps = [(comm.Set_attr, keyval, number), (comm.Bcast, bytearray(4))]
        for step, *arguments in steps[:: 1 if users_first else -1]:
            step(*arguments)
        free(comm)
    assert deleted == list(range(20))
    for comm in kept:
        comm.Free()


@pytest.mark.parametrize("alias", [lambda comm: type(comm)(comm), MPI.Intracomm])
@pytest.mark.parametrize("name", ["Barrier", "barrier"])
def test_a_barrier_through_another_object_after_a_request_before_set_up(gpu, takes, alias, name):
    comm = type(mpicache.comm)(WORLD.Dup())
    (alias(comm) if RANK == 1 and alias is not MPI.Intracomm else comm).Iallreduce(MPI.IN_PLACE, np.ones(4)).Wait()
    getattr(comm if RANK else alias(comm), name)()
    with takes("direct"):
        comm.Iallreduce(MPI.IN_PLACE, array := gpu.put(np.ones(5000))).Wait()
    assert_array_equal(gpu.get(array), SIZE)
    comm.Free()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [1, 5000])
@pytest.mark.parametrize("library_has_them", [True, False])
def test_persistent_requests_copy_no_attribute_and_outlive_their_communicator(
    gpu, monkeypatch, kind, count, library_has_them
):
    if not library_has_them:
        internals.pretend_no_persistent_collectives(monkeypatch)
    comm, copies = KINDS[kind](), []
    comm.Set_attr(MPI.Comm.Create_keyval(lambda *_: copies.append(1)), 1)
    total, send, inbox = (gpu.put(np.full(count, value)) for value in (1.0, RANK + 1.0, 0.0))
    requests = [comm.Allreduce_init(MPI.IN_PLACE, total), comm.Barrier_init()]
    requests += [comm.Recv_init(inbox, LEFT), comm.Send_init(send, RIGHT)]
    if kind is not MPI.Intracomm:
        heard = gpu.put(np.zeros((comm.indegree, count)))
        sources = comm.inedges
        requests.append(comm.Neighbor_allgather_init(send, heard))
    comm.Free()
    for _ in range(2):
        for request in requests:
            MPI.Prequest.Start(request)
        for request in requests:
            MPI.Request.Wait(request)
    for request, free in zip(requests, [MPI.Request.Free, MPI.Request.free] * 3, strict=False):
        free(request)
        assert request == MPI.REQUEST_NULL
    assert_array_equal([gpu.get(total), gpu.get(inbox)], [[SIZE**2], [LEFT + 1]] * np.ones(count))
    assert kind is MPI.Intracomm or gpu.get(heard)[:, -1].tolist() == [source + 1 for source in sources]
    assert not copies


def test_a_persistent_message_checks_its_arguments_when_it_is_made_and_may_be_freed_under_way(make_comm, gpu):
    comm, array = make_comm(), gpu.put(np.ones(50_000))
    with pytest.raises(MPI.Exception):
        comm.Send_init(array, SIZE)
    (request := comm.Send_init(array, RIGHT)).Start()
    request.Free()
    comm.Recv(received := places.HOST.put(np.zeros(50_000)), LEFT)
    assert_array_equal(received, 1)
    comm.Barrier()
    while comm.pools.stats()["pinned"]["live_bytes"]:
        comm.Iprobe()


@pytest.mark.parametrize("count", [1, 5000])
@pytest.mark.parametrize("method", ["Iallreduce", "Allreduce_init"])
def test_a_bad_op_or_datatype_is_refused_at_the_call(make_comm, gpu, method, count):
    comm, array = make_comm(), gpu.put(np.ones(count))
    for spec, op in (array, MPI.BAND), (array, MPI.OP_NULL), ([array, 1, MPI.DATATYPE_NULL], MPI.SUM):
        with pytest.raises(MPI.Exception):
            getattr(comm, method)(MPI.IN_PLACE, spec, op)
    comm.Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(gpu.get(array), SIZE)


def test_a_communicator_may_be_freed_under_a_message(gpu):
    comm, inbox = mpicache.wrap(WORLD.Dup()), gpu.put(np.zeros(4))
    requests = [comm.Irecv(inbox, LEFT), comm.Isend(np.ones(4), RIGHT)]
    comm.Free()
    MPI.Request.Waitall(requests)
    assert_array_equal(gpu.get(inbox), 1)


class Subclass(MPI.Prequest):
    pass


@pytest.mark.parametrize("copy_of", [MPI.Prequest, Subclass, lambda request: MPI.Prequest.f2py(request.py2f())])
@pytest.mark.parametrize(("count", "op"), [(4, MPI.MAX), (300_000, MPI.SUM)], ids=["encoded", "large"])
def test_copies_of_a_persistent_collective_share_its_runs(make_comm, copy_of, count, op):
    if not internals.has_persistent_collectives() or (VENDOR == "Open MPI" and VERSION < (5,)):
        pytest.skip("the library has none that work")
    send, recv = np.zeros(count), np.zeros(count)
    original = make_comm().Allreduce_init(send, recv, op)
    twin = copy_of(original)
    assert twin == original
    for value, (start, wait) in enumerate(
        [
            (original.Start, twin.Wait),
            (twin.Start, original.Wait),
            (lambda: MPI.Prequest.Startall([twin]), lambda: MPI.Request.Waitall([twin])),
            (original.Start, lambda: MPI.Request(original).Wait()),
        ],
        1,
    ):
        send[:] = value
        start()
        wait()
        assert_array_equal(recv, value * (SIZE if op is MPI.SUM else 1))
    twin.Free()
    assert twin == MPI.REQUEST_NULL


@pytest.mark.mpi(min_size=2)
def test_a_persistent_collective_that_fails_raises_in_every_wait_and_can_start_again(make_comm, gpu, caplog):
    request = make_comm().Allreduce_init(MPI.IN_PLACE, gpu.put(np.ones(5000 + RANK)))
    for wait, pause, error in [
        (type(request).Wait, 0, mpicache.MismatchError),
        (lambda request: MPI.Request.Waitall([request]), 0, MPI.Exception),
        (type(request).Wait, 0.1, mpicache.MismatchError),
        (MPI.Request.Wait, 0, MPI.Exception),
        (lambda request: MPI.Request.Waitany([MPI.Prequest(request)]), 0, MPI.Exception),
    ]:
        request.Start()
        time.sleep(pause)
        with pytest.raises(error):
            wait(request)
    assert caplog.text.count("different calls") == 5
    request.Free()
