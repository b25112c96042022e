"""One rank's allocation, export, open or registration fails: each that a call makes in turn, once or from then on."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import places
from cases import Case

WORLD = MPI.COMM_WORLD
pytestmark = pytest.mark.mpi(min_size=2)


class Trouble:
    """Counts this rank's steps that can fail, and fails the chosen ones."""

    def __init__(self, monkeypatch):
        self._patch, self.fails, self.steps, self.struck = monkeypatch.setattr, None, 0, None
        gpus = [places.gpu(ordinal).device for ordinal in range(1 if places.REAL_GPU else 2)]
        self.devices = [places.HOST.device, *gpus]
        for memory in {each for one in self.devices for each in (one.memory, one.staging)}:
            self.watch(memory, "allocate", MemoryError)
        internals.hook(monkeypatch, "export an array", functools.partial(self._step, "export", RuntimeError))
        for each in self.devices:
            self.watch(each, "open")
            self.watch(each, "prepare")
        for each in gpus:
            self.watch(each, "register")

    def watch(self, owner, name, kind=RuntimeError):
        original = getattr(owner, name)

        def step(*arguments, **keywords):
            return self._step(name, kind, functools.partial(original, *arguments, **keywords))

        self._patch(owner, name, step)

    def _step(self, name, kind, proceed):
        if self.fails:
            self.steps += 1
            if self.fails(self.steps):
                self.struck = self.struck or name
                raise kind(f"injected into {name}")
        return proceed()

    @contextlib.contextmanager
    def strikes(self, victim, first, lasts):
        self.steps, self.struck = 0, None
        self.fails = (lambda step: step >= first if lasts else step == first) if WORLD.rank == victim else None
        try:
            yield
        finally:
            self.fails = None

    def sweep(self, comm, prepare):
        """`prepare` gives a call and the check of its result. Returns the steps that were failed, and the errors."""
        struck, errors = set(), set()
        for victim, lasts in itertools.product([0, 1], [False, True]):
            for first in itertools.count(1):
                forget(comm)
                call, check = prepare()
                error = None
                with self.strikes(victim, first, lasts):
                    try:
                        call()
                    except mpicache.Error as raised:
                        error = repr(raised)
                outcomes, names = zip(*WORLD.allgather((error, self.struck)), strict=True)
                assert len(set(outcomes)) == 1, (victim, first, lasts, names, outcomes)
                if error:
                    assert "injected" in error and f"rank {victim}" in error, error
                    assert not getattr(places.gpu().device.stream, "pending", None)
                    errors.add(error)
                    call, check = prepare()
                    call()
                check()
                assert not any(pool["live_bytes"] for pool in forget(comm).values())
                if not names[victim]:
                    break
                struck.add(names[victim])
        return struck, errors


def forget(comm):
    """So that the next call has to do everything again. Returns the pools' figures."""
    internals.start_afresh(comm)
    comm.pools.empty()
    return comm.pools.stats()


@pytest.fixture
def trouble(monkeypatch):
    return Trouble(monkeypatch)


def of_case(comm, place, *arguments, form="blocking", **keywords):
    def prepare():
        case = Case(*arguments).prepare(comm, place)
        case.keywords.update(keywords)
        places.gpu().device.wait(None)

        def call():
            request = case.call(form)
            if form == "persistent":
                request.Start()
            try:
                request and request.Wait()
            finally:
                form == "persistent" and request.Free()
            if keywords:
                places.gpu().finish(keywords["stream"])

        return call, case.check

    return prepare


@pytest.mark.parametrize("method", ["Allreduce", "Alltoallv"])
def test_on_each_transport_the_call_takes_another_path(route, trouble, method):
    struck, errors = trouble.sweep(route.comm, of_case(route.comm, route.place, method, 5000))
    assert struck or route.place in (places.HOST, places.HOST_CACHE)
    # Only a kernel that is made in the middle of a call can leave no way out.
    assert all("injected into prepare" in error for error in errors)


@pytest.mark.parametrize("form", ["blocking", "nonblocking", "persistent"])
@pytest.mark.parametrize("count", [10, 5000])
def test_with_every_transport_allowed(make_comm, gpu, trouble, form, count):
    comm = make_comm(shared_threshold=4096, eager_limit=1024)
    struck, errors = trouble.sweep(comm, of_case(comm, gpu, "Allreduce", count, "f2", form=form))
    assert struck and all("injected into prepare" in error for error in errors)


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_on_a_stream(make_comm, gpu, trouble, kind):
    comm = make_comm(node_size=0, control_plane="mpi")
    prepare = of_case(comm, places.OfKind(gpu, kind), "Allreduce", 5000, stream=gpu.new_stream())

    def afresh():
        internals.forget_flag_pages(comm)
        return prepare()

    struck, errors = trouble.sweep(comm, afresh)
    assert {"register", "export", "open"} <= struck and not errors


@pytest.mark.one_node
@pytest.mark.parametrize("method", ["Allreduce_many", "Bcast_many"])
@pytest.mark.parametrize("transport", [None, "shared", "staged"])
def test_fused_calls(make_comm, gpu, trouble, method, transport):
    comm = make_comm(transport, segment_size=1 << 16)

    def prepare():
        arrays = [gpu.put(np.full((count, 2), WORLD.rank + 1, "f4")) for count in (3, 4000)]

        def check():
            for array in arrays:
                assert_array_equal(gpu.get(array), sum(range(WORLD.size + 1)) if "reduce" in method else 1)

        return lambda: getattr(comm, method)(arrays), check

    assert trouble.sweep(comm, prepare)[0]


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize(("method", "dtype"), [("Allreduce", "f4"), ("Reduce_scatter_block", "f2")])
def test_two_levels(make_comm, gpu, trouble, takes, method, dtype):
    comm = make_comm(node_size=2, eager_limit=0, twolevel_threshold=1024, gpu_combine_threshold=1024)
    prepare = of_case(comm, gpu, method, 3000, dtype)
    with takes("twolevel"):
        prepare()[0]()
    assert {"allocate", "open"} <= trouble.sweep(comm, prepare)[0]


@pytest.mark.skipif(places.REAL_GPU, reason="starting the real NCCL for each failure would take minutes")
def test_nccl(make_comm, lone_gpu, trouble, takes):
    comm = make_comm("nccl,staged", node_size=0, nccl_threshold=0)
    prepare = of_case(comm, lone_gpu, "Allreduce", 5000, "f2")
    with takes("nccl"):
        prepare()[0]()
    trouble.watch(internals.frontend(), "nccl")
    assert {"allocate", "nccl"} <= trouble.sweep(comm, prepare)[0]


def test_aware_needs_nothing_that_can_fail(aware_library, make_comm, gpu, trouble, takes):
    comm = make_comm("aware", node_size=1, eager_limit=0)
    with takes("aware"):
        assert trouble.sweep(comm, of_case(comm, gpu, "Bcast", 1 << 18)) == (set(), set())


def test_a_failed_copy_gives_all_ranks_the_same_error(route, trouble):
    for stream in {each.stream for each in trouble.devices}:
        trouble.watch(stream, "copy")
    _, errors = trouble.sweep(route.comm, of_case(route.comm, route.place, "Allreduce", 3000))
    assert all(error.startswith("CollectiveError") for error in errors)


class PoolExhausted(MemoryError):
    """As another library might name it."""


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("error", "seen_as"),
    [(PoolExhausted("full"), mpicache.OutOfMemoryError), (RuntimeError("no MemoryError"), mpicache.MismatchError)],
    ids=["memory", "other"],
)
def test_other_ranks_raise_by_the_type_of_an_error_and_not_by_its_words(make_comm, gpu, monkeypatch, error, seen_as):
    comm, array = make_comm(), gpu.put(np.ones(8192))
    irregular = MPI.DOUBLE.Create_indexed([1000, 3000, 96], [0, 2000, 8000]).Commit()
    if WORLD.rank == 1:
        internals.fail(monkeypatch, "make bounce buffers", error)
    with pytest.raises(type(error) if WORLD.rank == 1 else seen_as, match=str(error)):
        comm.Bcast([array, 1, irregular])
    irregular.Free()
