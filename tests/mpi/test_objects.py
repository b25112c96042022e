"""The lowercase methods on objects that hold device arrays."""

import contextlib
import copy
import gc
import io
import operator
import pickle
import tracemalloc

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
COUNT = 1000


@pytest.fixture(params=["short", "long", "long on one rank", "long with no private communicator"])
def comm(request, monkeypatch):
    """With a low limit these small objects travel as those past 2 GiB do. Ranks are in the world's reverse order."""
    mpicache.wrap(mpicache.comm)
    if request.param != "short" and (RANK == 0 or "one rank" not in request.param):
        internals.set_bound(monkeypatch, "bytes in a short pickle", 100)
    internals.set_bound(monkeypatch, "bytes in a piece of a long pickle", 3000)
    if "private" in request.param:
        internals.send_long_pickles_without_set_up(monkeypatch)
    reverse = mpicache.comm.Split(0, -RANK)
    yield reverse
    reverse.Free()
    WORLD.Barrier()
    # No rank may go on to the next test's messages before all have looked.
    assert not any(WORLD.allgather(WORLD.Iprobe()))


@pytest.fixture
def box(gpu):
    """Makes a container around an array, and reads the value back from one."""

    class Box:
        @staticmethod
        def of(value):
            array = gpu.put(np.full(COUNT, value))
            return {"name": "x", "arrays": [array, array]}

        @staticmethod
        def value(obj):
            first, second = obj["arrays"]
            assert first is second and type(first) is type(gpu.put([0]))
            (value,) = set(gpu.get(first).tolist())
            return value

    return Box


def test_collectives(comm, box):
    me, ranks, root = comm.rank, list(range(SIZE)), SIZE - 1
    assert box.value(comm.bcast(box.of(me), root)) == root
    assert list(map(box.value, comm.gather(box.of(me), root=root) or [])) == ranks * (me == root)
    assert box.value(comm.scatter((box.of(rank) for rank in ranks), root)) == me
    assert list(map(box.value, comm.allgather(box.of(me)))) == ranks
    assert list(map(box.value, comm.alltoall([box.of(10 * me + to) for to in ranks]))) == [10 * r + me for r in ranks]


def test_neighbours(comm, box):
    line = comm.Create_cart([SIZE])
    expected = [rank if rank >= 0 else None for rank in line.inedges]
    for received in (line.neighbor_allgather(box.of(line.rank)), line.neighbor_alltoall([box.of(line.rank)] * 2)):
        assert [each and box.value(each) for each in received] == expected
    line.Free()


def test_reductions_keep_rank_order(comm, box, gpu):
    me, ranks, mine = comm.rank, list(range(SIZE)), [box.of(comm.rank)]
    for result, expected in (
        (comm.allreduce(mine), ranks),
        (comm.reduce(mine, operator.add, root=SIZE - 1), ranks * (me == SIZE - 1)),
        (comm.scan(mine), ranks[: me + 1]),
        (comm.exscan(mine), ranks[:me]),
    ):
        assert list(map(box.value, result or [])) == expected
    total = comm.allreduce(gpu.put(np.full(COUNT, 5)) if me == 0 else 1)
    assert_array_equal(gpu.get(total), 5 + SIZE - 1)


def test_messages_reach_a_plain_communicator(comm, box):
    plain, me = MPI.Intracomm(comm), comm.rank
    left, right = (me - 1) % SIZE, (me + 1) % SIZE
    for name in ("send", "ssend", "isend", "issend"):
        receive = plain.irecv(source=left, tag=4)
        request = getattr(comm, name)(box.of(me), right, tag=4)
        assert box.value(MPI.Request.waitall([receive, request or MPI.Request()])[0]) == left
    assert box.value(comm.sendrecv(box.of(me), right, source=left)) == left
    request = comm.isend(box.of(me), right)
    assert box.value(comm.mprobe(left).recv()) == left
    request.wait()


@pytest.mark.mpi(min_size=2)
def test_an_intercommunicator(comm, box):
    local = comm.Split(comm.rank > 0)
    inter = local.Create_intercomm(0, comm, int(comm.rank == 0))
    theirs = [0] if comm.rank else list(range(1, SIZE))
    assert list(map(box.value, inter.allreduce([box.of(comm.rank)]))) == theirs
    assert list(map(box.value, inter.allgather(box.of(comm.rank)))) == theirs
    inter.Free()
    local.Free()


def test_with_no_private_communicator_a_receive_with_any_tag_gets_the_claim_first(box, monkeypatch):
    internals.set_bound(monkeypatch, "bytes in a short pickle", 100)
    internals.send_long_pickles_without_set_up(monkeypatch)
    request = mpicache.comm.isend(box.of(RANK), RIGHT)
    assert box.value(mpicache.comm.recv()) == LEFT
    request.wait()
    assert box.value(mpicache.comm.sendrecv(box.of(RANK), RIGHT)) == LEFT
    WORLD.Barrier()


def test_sendrecv_is_counted_under_its_own_name(box):
    def count():
        return mpicache.stats()["calls"].get("sendrecv", {}).get("staged", {}).get("count", 0)

    before = count()
    mpicache.comm.sendrecv(box.of(RANK), RIGHT, source=LEFT)
    assert count() == before + 1


def test_a_wildcard_receive_never_sees_a_parcel(box, monkeypatch):
    internals.set_bound(monkeypatch, "bytes in a short pickle", 100)
    comm = mpicache.wrap(mpicache.comm)
    receive = comm.irecv()
    assert box.value(comm.bcast(box.of(3))) == 3
    comm.send("only this", RIGHT)
    assert receive.wait() == "only this"


@pytest.mark.parametrize("name", ["bcast", "allreduce"])
def test_the_producer_is_waited_for(gpu, takes, name):
    array = gpu.put(np.zeros(COUNT))
    gpu.fill_slowly(array, np.ones(COUNT))
    with takes("staged") if RANK == 0 else contextlib.nullcontext():
        result = getattr(mpicache.comm, name)(array)
    assert_array_equal(gpu.get(result), 1 if name == "bcast" else SIZE)


def test_host_objects_are_sent_once_and_not_looked_through(monkeypatch):
    spies = [internals.spy(monkeypatch, step) for step in ("send an object again", "search an operand for arrays")]
    assert mpicache.comm.bcast({"a": [np.ones(2).sum(), RANK]}) == {"a": [2, 0]}
    assert mpicache.comm.allreduce(np.float64(1)) == SIZE
    assert mpicache.comm.allreduce([1.5]) == [1.5] * SIZE
    assert not any(spies)


def test_a_device_array_is_noticed_by_the_quick_look(gpu):
    array, pickling = gpu.put(np.ones(1)), internals.unit("pickling")
    pickling.watch_libraries()
    for obj in (array, [array], {1: array}, ((array,),)):
        gc.collect()
        assert gc.is_tracked(obj) and pickling.may_hold_device_arrays(obj)


class Copies:
    """Pickles a device array by itself while it is being unpickled, inside the call."""

    def __reduce__(self):
        return Copies.rebuild, ()

    @staticmethod
    def rebuild():
        return pickle.loads(pickle.dumps(places.gpu().put(np.ones(2)))) is not None


def test_other_pickling_is_as_it_was(gpu):
    assert mpicache.comm.bcast(Copies()) is True
    array = gpu.put(np.arange(4))
    gpu.get(array)
    for duplicate in (pickle.loads(pickle.dumps(array)), copy.copy(array), WORLD.bcast(array)):
        assert_array_equal(gpu.get(duplicate), range(4))


class ByItself:
    """Copies its array to the host, with no wait, as CuPy's get does."""

    def __init__(self, array):
        self.parts = {"inner": [array]}

    def __reduce__(self):
        (array,) = self.parts["inner"]
        return places.gpu_array, (array.get() if places.REAL_GPU else array.layout.copy(),)


class Nested(ByItself):
    def __reduce__(self):
        return pickle.loads, (pickle.dumps(self.parts["inner"][0]),)


def with_its_own_table(obj, protocol):
    pickler = pickle.Pickler(file := io.BytesIO(), protocol)
    pickler.dispatch_table = {}
    pickler.dump(obj)
    return file.getvalue()


DUMPS = {
    "mpi4py's": None,
    "a function": lambda obj, protocol: pickle.dumps(obj, protocol),
    "a pickler": with_its_own_table,
    "in Python": pickle._dumps,
}


@pytest.mark.parametrize("dumps", DUMPS)
@pytest.mark.parametrize("holder", ["none", "subclass", "nested", "by itself", "far down"])
@pytest.mark.parametrize("name", ["bcast", "sendrecv", "allreduce"])
def test_the_producer_is_waited_for_however_the_array_is_pickled(gpu, dumps, holder, name):
    array = gpu.put(np.zeros(COUNT))
    gpu.fill_slowly(array, np.ones(COUNT))
    if holder == "subclass":
        subclass = type("Subclass", (type(array),), {})
        array = array.view(subclass) if places.REAL_GPU else subclass(array.layout, array.address, array, array.stream)
    obj = [
        *[[]] * 2000 * (holder == "far down"),
        {"nested": Nested, "by itself": ByItself}.get(holder, lambda x: x)(array),
    ]
    obj += [[]] * 2000 * (holder == "far down")
    MPI.pickle.__init__(DUMPS[dumps], pickle.loads, pickle.HIGHEST_PROTOCOL)
    try:
        result = getattr(mpicache.comm, name)(obj, *[RIGHT] * (name == "sendrecv"))
    finally:
        MPI.pickle.__init__()
    assert_array_equal(gpu.get(next(each for each in result if type(each) is not list)), 1)
    WORLD.Barrier()


@pytest.mark.parametrize("references", [10, 1000])
def test_a_part_that_many_refer_to_is_not_looked_at_for_each(gpu, references):
    table = [0] * 100_000
    obj = [(number, table) for number in range(references)]
    tracemalloc.start()
    try:
        assert mpicache.comm.bcast(obj)[-1] == (references - 1, table)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
