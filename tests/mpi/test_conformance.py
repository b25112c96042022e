"""What every transport must do, in each layout that it serves.

A transport that has no entry here is tried on the host and on one GPU, in one node. It may then refuse any call, if it
says why.
"""

import contextlib
import dataclasses

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import cases
import internals
import mpicache
import places
from cases import Case

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
SEGMENT = 8192
COUNT = 2100  # Of float32, it is more than a segment.


@dataclasses.dataclass
class Layout:
    """Where the arrays and the ranks are."""

    arrays: str = "gpu"
    """host, cache, gpu or mixed. With gpus, two ranks share one and the others have one each."""
    settings: dict = dataclasses.field(default_factory=dict)
    fixtures: tuple = ()
    min_ranks: int = 1

    def __str__(self):
        return "-".join([self.arrays, *(f"{name}={value}" for name, value in self.settings.items())])

    def place(self):
        if self.arrays == "gpus":
            return places.gpu(0 if RANK in (1, 2) else 1)
        if self.arrays == "gpu" or (self.arrays == "mixed" and RANK % 2):
            return places.gpu()
        return places.HOST_CACHE if self.arrays == "cache" else places.HOST


@dataclasses.dataclass
class Entry:
    """What a transport is to serve. The methods that it carries are in cases.CARRIED."""

    layouts: list
    refuses: tuple = ("user op", "derived datatype")
    not_in_place: tuple = ()
    persistent: bool = True
    """If not, a persistent collective goes another way, and counts no fallback."""
    more_on_gpus: bool = False
    """There it carries regular derived datatypes, and every method in place."""


NODE_EACH = {"node_size": 1}
OWN_GPU = Layout("gpu", {"own_gpu": True}) if places.REAL_GPU else Layout("gpus")
ENTRIES = {
    "native": Entry([Layout("host")], refuses=("float16",)),
    "staged": Entry(
        [Layout("host"), Layout("mixed"), Layout(), Layout("gpu", {**NODE_EACH, "gpu_combine_threshold": 0})],
        refuses=(),
    ),
    "shared": Entry([Layout("host"), Layout("mixed"), Layout(), OWN_GPU]),
    "direct": Entry(
        [Layout("cache"), Layout(), OWN_GPU],
        not_in_place=("Alltoall", "Alltoallv", "Reduce_scatter"),
        more_on_gpus=True,
    ),
    "twolevel": Entry([Layout(arrays, {"node_size": 2}, min_ranks=3) for arrays in ("host", "gpu")]),
    "nccl": Entry(
        [Layout(fixtures=("nccl_library", "lone_gpu"), min_ranks=2)], not_in_place=("Alltoall",), persistent=False
    ),
    "aware": Entry([Layout("gpu", NODE_EACH, ("aware_library",), min_ranks=2)], not_in_place=("Alltoall",)),
}
DEFAULT_ENTRY = Entry([Layout("host", min_ranks=2), Layout(min_ranks=2)])


class Fenced:
    """A place whose arrays lie between values that must stay. After `again` it refills them, in the same order."""

    WIDTH, VALUE = 3, 55

    def __init__(self, place):
        self.place, self.get = place, place.get
        self.wholes, self.arrays, self.refills = [], [], None

    def put(self, values):
        if self.refills is None:
            fence = np.full(self.WIDTH, self.VALUE, values.dtype)
            self.wholes.append(self.place.put(np.concatenate([fence, values, fence])))
            self.arrays.append(self.wholes[-1][self.WIDTH : -self.WIDTH])
            return self.arrays[-1]
        array = next(self.refills)
        if isinstance(array, np.ndarray):
            array[...] = values
        elif values.size:
            self.place.fill(array, values)
        return array

    def again(self):
        self.refills = iter(self.arrays)
        return self

    def check(self):
        for whole in map(self.get, self.wholes):
            assert (whole[: self.WIDTH] == self.VALUE).all() and (whole[-self.WIDTH :] == self.VALUE).all()


class Subject:
    """A communicator on which one transport is forced."""

    def __init__(self, name, comm, place):
        self.name, self.comm, self.place = name, comm, place
        self.entry, self.is_described = ENTRIES.get(name, DEFAULT_ENTRY), name in ENTRIES
        self.methods = cases.CARRIED.get(name, cases.METHODS)
        if self.entry.more_on_gpus and not place.device.is_host:
            self.entry = dataclasses.replace(self.entry, refuses=("user op",), not_in_place=())

    def cases(self, count=COUNT, *arguments, methods=None, **keywords):
        for seed, method in enumerate(cases.METHODS):
            if method in (self.methods if methods is None else methods):
                case = Case(method, count + seed, *arguments, root=seed % SIZE, seed=seed, **keywords)
                yield case.prepare(self.comm, Fenced(self.place))

    @contextlib.contextmanager
    def carries(self, expected=True):
        """The calls inside take the transport and no fallback, or else they all leave it, with a reason."""
        with cases.counted() as seen:
            yield
        if expected if self.is_described else self.name in seen.transports:
            assert seen.transports == {self.name}
            # A stage of twolevel chooses for itself.
            assert not [each for each in seen.fallbacks if not each[0].endswith(cases.STAGES)]
        else:
            assert seen.transports == {"staged"}
            assert any(name == self.name and "can carry" not in why for _, name, why in seen.fallbacks), seen

    def run(self, case, form="blocking", carried=True):
        """A Case checks its sources and the holes between its blocks too."""
        with self.carries(carried):
            case.run(form)
        case.place.check()


def with_new_values(case):
    case.turn += 1
    return case.prepare(case.comm, case.place.again())


@pytest.fixture(
    params=[(name, layout) for name in internals.transports() for layout in ENTRIES.get(name, DEFAULT_ENTRY).layouts],
    ids=lambda param: f"{param[0]}-{param[1]}",
)
def subject(request):
    name, layout = request.param
    if layout.min_ranks > SIZE:
        pytest.skip(f"this layout of {name} needs {layout.min_ranks} ranks")
    for fixture in layout.fixtures:
        request.getfixturevalue(fixture)
    settings = {"node_size": 0, "eager_limit": 256, "segment_size": SEGMENT, "gpu_combine_segment_size": SEGMENT}
    # After those fixtures, so that it is freed before they end.
    comm = request.getfixturevalue("make_comm")(name, **settings | layout.settings)
    return Subject(name, comm, layout.place())


def test_every_entry_is_for_a_transport():
    assert {*ENTRIES, *cases.CARRIED} <= set(internals.transports())


def test_it_carries_its_methods_and_a_repeat_has_the_new_values(subject):
    with cases.counted() as seen:
        for case in subject.cases():
            subject.run(case)
            subject.run(with_new_values(case))
    assert subject.name in seen.transports or not subject.is_described


def test_in_place(subject):
    for case in subject.cases(in_place=True):
        single_copy = subject.place is places.HOST_CACHE and internals.agrees_through_slots(subject.comm)
        subject.run(case, carried=single_copy or case.method not in subject.entry.not_in_place)


@pytest.mark.parametrize(("count", "dtype", "op"), [(SEGMENT - 1, "u1", "MAX"), (3 * SEGMENT // 16 + 5, "c16", "SUM")])
def test_ragged_sizes_and_several_segments(subject, count, dtype, op):
    """The methods' counts go up by one, so bytes fall short of a segment, fill it, and pass it."""
    for case in subject.cases(count, dtype, op):
        subject.run(case)


def test_nonblocking_calls_alone_and_in_flight_together(subject):
    pending = list(subject.cases())
    for case in pending:
        subject.run(case, "nonblocking")
    MPI.Request.Waitall([with_new_values(case).call("nonblocking") for case in pending])
    for case in pending:
        case.check()
        case.place.check()


def test_a_persistent_request_reads_its_buffers_at_each_start(subject):
    # Each takes a communicator, which is slow to make.
    for case in subject.cases(methods={"Allreduce", "Bcast", "Allgatherv", "Alltoallv"} & {*subject.methods}):
        checked = subject.is_described and subject.entry.persistent
        with subject.carries() if checked else contextlib.nullcontext():
            request = case.call("persistent")
            for _ in range(2):
                with_new_values(case)
                request.Start()
                request.Wait()
                case.check()
            request.Free()
        case.place.check()


def test_lists_of_arrays_whether_it_carries_them_or_not(subject):
    place = Fenced(subject.place)
    arrays = [place.put(np.full(count, RANK + 1, "f4")) for count in (9, COUNT, 1)]
    for call, value in (subject.comm.Bcast_many, 1), (subject.comm.Allreduce_many, SIZE):
        call(arrays)
        for array in arrays:
            assert_array_equal(place.get(array), value)
    place.check()


def test_what_it_cannot_carry_goes_another_way_with_a_reason(subject):
    for case in subject.cases(methods=set(cases.METHODS) - set(subject.methods)):
        subject.run(case, carried=False)

    def add(left, right, _):
        np.frombuffer(right, "f4")[:] += np.frombuffer(left, "f4")

    reduces, refuses = "Allreduce" in subject.methods, subject.entry.refuses
    (case,) = subject.cases(COUNT, "f2", methods=["Allreduce"])
    subject.run(case, carried=reduces and "float16" not in refuses)

    (case,) = subject.cases(methods=["Allreduce"])
    case.keywords["op"] = op = MPI.Op.Create(add, commute=True)
    subject.run(case, carried=reduces and "user op" not in refuses)
    op.Free()

    place, halves = Fenced(subject.place), MPI.FLOAT.Create_vector(2, COUNT, 2 * COUNT).Commit()
    array = place.put(np.full(3 * COUNT, RANK + 1, "f4"))
    with subject.carries("derived datatype" not in refuses):
        subject.comm.Bcast([array, 1, halves])
    halves.Free()
    assert_array_equal(place.get(array), np.repeat([1, RANK + 1, 1], COUNT))
    place.check()


@pytest.mark.mpi(min_size=2)
def test_calls_that_differ_raise_on_all_ranks_and_change_nothing(subject):
    comm, place, odd = subject.comm, Fenced(subject.place), RANK == SIZE - 1
    send, recv = (place.put(np.full(count, RANK + 1, "f4")) for count in (COUNT, COUNT * SIZE))
    # The others' calls then have plans, which must not run.
    comm.Bcast(spare := subject.place.put(np.zeros(COUNT, "f4")))
    for call in (
        lambda: comm.Bcast(send if odd else spare, int(odd)),
        lambda: comm.Bcast(send[odd:]),
        lambda: comm.Ibcast(send[odd:]).Wait(),
        lambda: comm.Bcast([send, MPI.INT if odd else MPI.FLOAT]),
        lambda: comm.Allreduce(MPI.IN_PLACE, send, MPI.MAX if odd else MPI.SUM),
        lambda: comm.Allgather(send, recv) if odd else comm.Bcast(recv),
    ):
        with pytest.raises(mpicache.MismatchError, match=f"rank {SIZE - 1}"):
            call()
        for array in send, recv:
            assert_array_equal(place.get(array), RANK + 1)
    place.check()
    subject.run(next(subject.cases()))


def test_nothing_is_left_after_free(subject, monkeypatch):
    mapped = set()

    def watch(device):
        open_, close = device.open, device.close
        monkeypatch.setattr(device, "open", lambda handle: mapped.add(base := open_(handle)) or base)
        monkeypatch.setattr(device, "close", lambda base: mapped.discard(base) or close(base))

    for device in {places.HOST.device, places.gpu().device, subject.place.device}:
        watch(device)
    comm, kept = subject.comm, list(subject.cases(methods=subject.methods[:3]))
    for case, form in zip(kept, cases.FORMS, strict=False):
        case.run(form)
    held = internals.watch_release(comm)
    assert held()
    comm.Free()
    assert not held() and not mapped
    comm.pools.empty()
    assert not any(pool["live_bytes"] or pool["cached_bytes"] for pool in comm.pools.stats().values())
