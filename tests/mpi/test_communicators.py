"""Communicators made from a wrapped one, their own collectives, and what else takes a communicator."""

import contextlib
import ctypes
import pickle

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import cases
import internals
import mpicache
import places

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE


def idup(comm):
    new, request = comm.Idup()
    request.Wait()
    return new


DERIVED = {
    "Dup": (lambda comm: comm.Dup(), MPI.Intracomm),
    "Clone": (lambda comm: comm.Create_cart([SIZE]).Clone(), MPI.Cartcomm),
    "Idup": (lambda comm: idup(comm.Create_cart([SIZE])), MPI.Cartcomm),
    "Split": (lambda comm: comm.Split(RANK % 2, -RANK), MPI.Intracomm),
    "Split_type": (lambda comm: comm.Split_type(MPI.COMM_TYPE_SHARED), MPI.Intracomm),
    "Create": (lambda comm: comm.Create(comm.group), MPI.Intracomm),
    "Create_group": (lambda comm: comm.Create_group(comm.group.Incl([RANK])), MPI.Intracomm),
    "Sub": (lambda comm: comm.Create_cart([SIZE, 1]).Sub([True, False]), MPI.Cartcomm),
    "Create_graph": (lambda comm: comm.Create_graph(range(1, SIZE + 1), range(SIZE)), MPI.Graphcomm),
    "Create_dist_graph": (lambda comm: comm.Create_dist_graph([RANK], [1], [RIGHT]), MPI.Distgraphcomm),
    "Create_dist_graph_adjacent": (lambda comm: comm.Create_dist_graph_adjacent([], []), MPI.Distgraphcomm),
    "wrap": (lambda comm: mpicache.wrap(WORLD.Split(RANK // 2)), MPI.Intracomm),
    "wrap cart": (lambda comm: mpicache.wrap(WORLD.Create_cart([SIZE])), MPI.Cartcomm),
}


@pytest.mark.parametrize("name", DERIVED)
def test_derived_communicators_keep_their_class_and_take_device_arrays(gpu, name):
    derive, theirs = DERIVED[name]
    derived, data = derive(mpicache.comm), gpu.put(np.ones(100_000))
    derived.Allreduce(MPI.IN_PLACE, data)
    assert_array_equal(gpu.get(data), derived.size)
    assert isinstance(derived, theirs) and type(derived).__name__ == theirs.__name__
    assert internals.is_set_up(derived)
    held = internals.watch_release(derived)
    derived.Free()
    assert not held()
    for freed in (data, np.ones(1)):
        with pytest.raises(MPI.Exception):
            derived.Allreduce(MPI.IN_PLACE, freed)


def test_only_the_first_few_children_are_set_up_when_they_are_made(make_comm):
    parent = make_comm()
    children = [parent.Dup() for _ in range(12)]
    assert list(map(internals.is_set_up, children)) == [True] * 8 + [False] * 4
    for child in children:
        child.Free()


@pytest.fixture
def late_child(make_comm):
    """Makes children of a communicator that has had many."""
    parent, made = make_comm(), []
    for _ in range(9):
        parent.Dup().Free()
    yield lambda derive=lambda comm: comm.Dup(): made.append(derive(parent)) or made[-1]
    for each in made:
        each.Free()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("method", cases.METHODS)
def test_a_late_child_is_set_up_by_its_fourth_small_call(late_child, gpu, method, in_place):
    comm = late_child()
    for seed, (place, dtype) in enumerate([(gpu, "f4"), (places.HOST, "i8"), (gpu, "f2"), (gpu, "f4")]):
        with cases.counted() as seen:
            cases.Case(method, 300, dtype, "MAX", seed % SIZE, in_place, seed).prepare(comm, place).run()
        is_put_off = seed < 3 and method != "Reduce_scatter"
        assert internals.is_set_up(comm) != is_put_off
        assert any("set-up waits" in reason for *_, reason in seen.fallbacks) == is_put_off


def test_what_is_made_from_a_late_child_puts_set_up_off_too(late_child, gpu):
    group = late_child(lambda comm: comm.Create_group(comm.group))
    child = late_child(lambda _: group.Split(RANK % 2))
    cases.Case("Allreduce", 300).prepare(child, gpu).run()
    assert not (internals.is_set_up(group) or internals.is_set_up(child))


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("cause", ["a long block", "wrap", "a request", "a plain parent"])
def test_one_rank_is_enough_to_set_a_late_child_up(late_child, gpu, cause):
    plain = cause == "a plain parent" and RANK == 1
    comm = late_child(lambda comm: (MPI.Intracomm(comm) if plain else comm).Create_group(comm.group))
    counts = [1, 1 << 18 if cause == "a long block" else 1, *[1] * (SIZE - 2)]
    mine, joined = gpu.put(np.full(counts[RANK], RANK)), gpu.put(np.zeros(sum(counts), int))
    if cause == "a request":
        comm.Ibcast(np.zeros(1)).Wait()
    if plain or (cause == "wrap" and RANK == 1):
        comm = mpicache.wrap(comm)
    comm.Gatherv(mine, [joined, counts])
    assert internals.is_set_up(comm)
    assert_array_equal(gpu.get(joined), np.repeat(range(SIZE), counts) * (RANK == 0))


@pytest.mark.mpi(min_size=2)
@pytest.mark.skipif(not internals.agrees_through_slots() or internals.parameter("node_size"), reason="needs the slots")
@pytest.mark.parametrize("wrong", ["op", "size", "type", "method", "block"])
def test_calls_on_a_late_child_are_compared(late_child, wrong):
    comm, odd = late_child(), RANK == 1
    array = np.ones(SIZE * (1000 + (odd and wrong == "size")), "i8" if odd and wrong == "type" else "f8")
    with pytest.raises(mpicache.MismatchError):
        if wrong == "block":
            comm.Alltoallv([array, [1000 - (odd and rank == 0) for rank in range(SIZE)]], [array * 2, [999] * SIZE])
        else:
            method = comm.Scan if odd and wrong == "method" else comm.Allreduce
            method(MPI.IN_PLACE, array, MPI.MAX if odd and wrong == "op" else MPI.SUM)
    assert (array == 1).all()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("fault", ["its kernels", "its arguments"])
@pytest.mark.one_node
def test_a_failure_on_a_late_child_reaches_the_other_ranks(late_child, gpu, monkeypatch, fault):
    comm, array = late_child(), gpu.put(np.ones(50_000))
    with monkeypatch.context() as patch, pytest.raises(mpicache.MismatchError if RANK != 1 else Exception):
        if RANK == 1 and fault == "its kernels":
            patch.setattr(gpu.device, "wait", lambda _: 1 / 0)
        comm.Allreduce(MPI.IN_PLACE, array, "no op" if RANK == 1 and fault == "its arguments" else MPI.SUM)
    assert_array_equal(gpu.get(array), 1)


@pytest.mark.parametrize("method", ["Reduce_scatter", "Reduce_scatter_block"])
def test_ranks_may_use_different_objects_for_a_late_child(late_child, method):
    comm = late_child()
    comm.Barrier()
    getattr(comm if RANK else type(comm)(comm), method)(np.ones(3 * SIZE), result := np.zeros(3))
    assert_array_equal(result, SIZE)


def test_wrap_checks_its_argument():
    assert mpicache.wrap(mpicache.comm) is mpicache.comm
    assert mpicache.wrap(MPI.COMM_NULL) == mpicache.comm.Split(MPI.UNDEFINED) == MPI.COMM_NULL
    with pytest.raises(TypeError, match="communicator"):
        mpicache.wrap("world")


def test_c_code_takes_a_wrapped_communicator(tmp_path):
    comm = mpicache.comm
    handle = {4: ctypes.c_uint32, 8: ctypes.c_uint64}[MPI._sizeof(comm)].from_address(MPI._addressof(comm))
    assert handle.value == WORLD.handle % (1 << 8 * MPI._sizeof(comm))
    assert pickle.loads(pickle.dumps(comm)) is comm
    window = MPI.Win.Allocate(8, comm=comm)
    file = MPI.File.Open(comm, comm.bcast(str(tmp_path / "data")), MPI.MODE_CREATE | MPI.MODE_WRONLY)
    assert window.Get_group().size == file.Get_group().size == SIZE
    file.Close()
    window.Free()


def called(comm, method, form, *arguments, **keywords):
    if form == "blocking":
        return getattr(comm, method)(*arguments, **keywords)
    request = getattr(comm, f"I{method.lower()}" if form == "nonblocking" else f"{method}_init")(*arguments, **keywords)
    if form == "persistent":
        request.Start()
    MPI.Request.Waitall([request])
    return request.free()


@pytest.mark.parametrize("form", ["blocking", "nonblocking", "persistent"])
@pytest.mark.parametrize("kind", ["allgather", "allgatherv", "alltoall", "alltoallv", "alltoallw"])
def test_neighbours_on_a_line_whose_ends_receive_nothing(gpu, kind, form, direct_messages):
    line, place, n = mpicache.comm.Create_cart([SIZE]), places.HOST if RANK == 1 else gpu, 700
    if not direct_messages:
        line = internals.set_up(line, direct_messages=False)
    send = place.put(np.repeat([10 * RANK, 10 * RANK + 1][: 1 if "gather" in kind else 2], n).astype("i4"))
    recv = place.put(np.full(2 * n, -1, "i4"))
    spec = {"v": lambda a: [a, (n, n)], "w": lambda a: [a, [n, n], [0, 4 * n], [MPI.INT] * 2]}.get(
        kind[-1], lambda a: a
    )
    called(line, f"Neighbor_{kind}", form, send if "gather" in kind else spec(send), spec(recv))
    expected = [10 * LEFT + ("alltoall" in kind) if RANK else -1, 10 * RIGHT if RIGHT else -1]
    assert_array_equal(place.get(recv), np.repeat(expected, n))
    line.Free()


@pytest.fixture
def inter():
    """Rank 0 on one side, and the others on the other."""
    local = mpicache.comm.Split(RANK > 0)
    joined = local.Create_intercomm(0, mpicache.comm, int(RANK == 0))
    yield joined
    joined.Free()
    local.Free()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("form", ["blocking", "nonblocking", "persistent"])
@pytest.mark.parametrize("count", [3, 3000])
def test_collectives_on_an_intercommunicator(inter, gpu, takes, count, form):
    theirs = [0] if RANK else list(range(1, SIZE))
    root = {0: 0, 1: MPI.ROOT}.get(RANK, MPI.PROC_NULL)
    for method, blocks, keywords, expected in (
        ("Allreduce", 1, {}, [sum(rank + 1 for rank in theirs)]),
        ("Allgather", 1, {}, np.add(theirs, 1)),
        ("Alltoallv", len(theirs), {}, np.add(theirs, 1)),
        ("Reduce", 1, {"root": root}, [RANK == 1]),
        ("Gather", 1, {"root": root}, [RANK == 1]),
        ("Scatter", 1, {"root": root}, [2 * (RANK == 0)]),
    ):
        send, recv = gpu.put(np.full(blocks * count, RANK + 1, "f2")), gpu.put(np.zeros(len(expected) * count, "f2"))
        with takes("staged") if RANK < 2 else contextlib.nullcontext():
            called(inter, method, form, send, recv, **keywords)
        assert_array_equal(gpu.get(recv), np.repeat(expected, count), method)
    array = gpu.put(np.full(count, RANK))
    called(inter, "Bcast", form, array, root)
    assert_array_equal(gpu.get(array), RANK or 1)


@pytest.mark.mpi(min_size=2)
def test_an_intercommunicator_and_those_made_from_it_are_wrapped(inter, gpu):
    for derived in (inter.Dup(), inter.Split(), mpicache.wrap(MPI.Intercomm(inter).Dup()), inter.Merge()):
        array = gpu.put(np.ones(4))
        derived.Allreduce(gpu.put(np.ones(4)), array)
        assert_array_equal(gpu.get(array), derived.remote_size if isinstance(derived, MPI.Intercomm) else SIZE)
        derived.Free()
