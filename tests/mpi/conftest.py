"""These tests run on every rank: mpiexec -n N python -m pytest --with-mpi tests/mpi"""

import contextlib
import dataclasses
import functools
import os
import sys
import time
from pathlib import Path

import pytest
from mpi4py import MPI

import cases
import fake_nccl
import internals
import places

WORLD = MPI.COMM_WORLD
NODE_SIZE = internals.parameter("node_size")
SEVERAL_NODES = 0 < NODE_SIZE < WORLD.size
SMALL_THRESHOLDS = {"eager_limit": 2048, "twolevel_threshold": 4096, "gpu_combine_threshold": 4096}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent and not item.get_closest_marker("mpi"):
            item.add_marker(pytest.mark.mpi)
        if SEVERAL_NODES and item.get_closest_marker("one_node"):
            item.add_marker(pytest.mark.skip(reason="about what happens inside one node"))


def pytest_runtest_logreport(report):
    """A rank that has failed is out of step, and would leave the others waiting."""
    if report.failed and WORLD.size > 1:
        print(
            f"\nrank {WORLD.rank} failed {report.nodeid}\n{report.longreprtext}",
            file=sys.__stderr__,
            flush=True,
        )
        time.sleep(0.5)
        WORLD.Abort(1)


@pytest.fixture(autouse=True)
def _with_a_gpu(gpu):
    """The default eager limit depends on whether there is one when a communicator is set up."""


@pytest.fixture
def make_comm(request):
    """Communicators with parameters and a cache of their own. None may leave a block in use, or behind.

    Where the job declares several nodes and the test does not say otherwise, so do they. Small messages then
    take the ways that large ones would, and a forced transport serves inside each node.
    """
    made = []

    def make(transport=None, **changes):
        if "node_size" in changes:
            request.node.knows_its_nodes = True
        elif SEVERAL_NODES:
            changes = {"node_size": NODE_SIZE, **SMALL_THRESHOLDS, **changes}
            transport = f"{transport},twolevel" if transport in ("direct", "shared") else transport
        if transport:
            changes["transport"] = tuple(transport.split(","))
        comm = internals.set_up(WORLD.Dup(), **changes)
        comm.pools = internals.cache_of(comm)
        made.append(comm)
        return comm

    yield make
    for comm in made:
        if comm:
            comm.Free()
        assert not _left_in(comm.pools)


@pytest.fixture
def staging(monkeypatch):
    """The cache of files, windows and packing, in which nothing may be left. Files take pieces of 4 KiB."""
    yield (pools := internals.set_up_files(monkeypatch, file_buffer_size=4096))
    assert not _left_in(pools)


def _left_in(pools):
    """The bytes that emptying does not free. The thread that ends a message lets go of its block a moment later."""
    deadline = time.monotonic() + 10
    while True:
        pools.empty()
        left = sum(pool["live_bytes"] + pool["cached_bytes"] for pool in pools.stats().values())
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(1e-3)


@pytest.fixture
def planned_comm(make_comm):
    """As make_comm, with ranks that agree by messages, so that every call above the eager limit takes a plan."""
    return functools.partial(make_comm, control_plane="mpi")


@pytest.fixture(params=[True, False], ids=["channel", "no channel"])
def direct_messages(request):
    """For make_comm. Python stages the messages that no channel takes, as on a communicator that is not set up."""
    return request.param


@pytest.fixture
def launching_comm(make_comm, planned_comm):
    """For a test that watches `Device.prepare`. Only the fake GPU's driver passes the compiled launches on to that."""
    return planned_comm if places.REAL_GPU else make_comm


@dataclasses.dataclass
class Route:
    comm: MPI.Intracomm
    place: object
    transport: str


# Over several nodes, direct and shared serve only inside a node. There the last of each line stands for the rest.
ROUTES = [
    ["host-native"],
    ["host-staged", "mixed-staged"],
    ["gpu-staged"],
    ["cache-direct", "host-shared", "gpu-shared", "mixed-shared"],
    [*([] if places.REAL_GPU else ["gpus-shared", "gpus-direct"]), "gpu-direct"],
]


@pytest.fixture(params=[name for alike in ROUTES for name in (alike[-1:] if SEVERAL_NODES else alike)])
def route(request, make_comm):
    """Each transport, forced, in each layout that it serves. Segments are short, so that there are several."""
    layout, transport = request.param.split("-")
    place = {
        "host": lambda: places.HOST,
        "cache": lambda: places.HOST_CACHE,
        "gpu": places.gpu,
        "mixed": lambda: places.gpu() if WORLD.rank % 2 else places.HOST,
        # Two ranks share a GPU, and the others have one each.
        "gpus": lambda: places.gpu(0 if WORLD.rank in (1, 2) else 1),
    }[layout]()
    return Route(make_comm(transport, segment_size=8192, eager_limit=1024), place, transport)


@pytest.fixture(autouse=True)
def _no_earlier_fallbacks():
    """A process keeps only so many reasons apart, and all the tests together give more."""
    internals.forget_fallbacks()


def _check_across_nodes(seen, transport, fallback, node_fallback):
    """What is left of an expectation for one node, where the job has declared several."""
    whole, fallbacks = seen.transports, seen.fallbacks
    within = {taken for method, taken in seen.calls if method.endswith(" within a node")}
    # A rank that is alone in its node has no stage there, and hears of no fallback in another's.
    alone = WORLD.rank // NODE_SIZE * NODE_SIZE + 1 == WORLD.size
    allowed = {transport} | ({"twolevel"} if NODE_SIZE > 1 and transport != "native" else set())
    if transport in ("direct", "shared"):
        allowed = allowed - {transport} | {"staged", "native"}
        if "twolevel" in whole and not alone:
            assert transport in within if fallback or node_fallback else within == {transport}
    assert whole and whole <= allowed

    if fallback:
        assert any(fallback in reason for _, _, reason in fallbacks) or ("twolevel" in whole and alone), fallbacks
    elif not node_fallback:
        unexplained = [key for key in fallbacks if key[1] != "twolevel" and "on several nodes" not in key[2]]
        # A forced transport that cannot span the nodes leaves the call to staged, which says so too.
        assert all("can carry" in reason for _, _, reason in unexplained), fallbacks
        assert not unexplained or len(unexplained) < len(fallbacks), fallbacks


@pytest.fixture
def takes(request):
    """`with takes(transport):` checks in stats() that the calls inside took it, and had no fallback. With the words of
    a `fallback`, one must have had such a reason.

    Where the job, and not the test, has spread the ranks over nodes, twolevel may carry a call, and direct and shared
    serve only its stages. A `node_fallback` is one from those two, so there it need not happen.
    """

    @contextlib.contextmanager
    def check(transport, fallback=None, node_fallback=None):
        with cases.counted() as seen:
            yield
        if SEVERAL_NODES and not hasattr(request.node, "knows_its_nodes"):
            _check_across_nodes(seen, transport, fallback, node_fallback)
            return
        assert seen.transports == {transport}
        if words := fallback or node_fallback:
            assert any(words in reason for _, _, reason in seen.fallbacks), seen.fallbacks
        else:
            assert not seen.fallbacks

    return check


@pytest.fixture
def place_ranks(monkeypatch):
    """Put the job's ranks on the machines that the letters name, in turn, for communicators that are made later."""

    def place(letters):
        machine = ord(letters[WORLD.rank % len(letters)])
        internals.split_machines(monkeypatch, lambda comm: MPI.Intracomm(comm).Split(machine, comm.rank))

    return place


@pytest.fixture
def lone_gpu(gpu, monkeypatch):
    """Every rank's GPU 0 is another GPU, as under a scheduler. The real NCCL takes each rank for a host."""
    monkeypatch.setattr(gpu.device, "uuid", b"GPU of rank %d" % WORLD.rank)
    for name, value in {"HOSTID": f"rank-{WORLD.rank}", "SOCKET_IFNAME": "lo", "IB_DISABLE": "1"}.items():
        monkeypatch.setenv(f"NCCL_{name}", value)
    return gpu


@pytest.fixture
def nccl_library(gpu):
    """NCCL or its fake. Ask for it before make_comm: it checks that those communicators leave nothing of NCCL's."""
    try:
        internals.frontend().nccl()
    except ImportError:
        pytest.skip("needs NCCL")
    yield
    assert not internals.live_nccl_communicators()
    assert not fake_nccl.live
    assert not fake_nccl.broken_rules


@pytest.fixture
def aware_library(monkeypatch):
    """A CUDA-aware MPI library. The fake GPU makes any library one."""
    internals.forget_library_gpu(monkeypatch)
    internals.set_aware_threshold(monkeypatch, 1 << 20)
    if not places.REAL_GPU:
        internals.pretend_aware(monkeypatch)
    elif reason := internals.why_not_aware():
        pytest.skip(reason)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jnp():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return pytest.importorskip("jax.numpy")


@pytest.fixture(params=[4, 300])
def n(request):
    """The side of a square array: a small message and a large one."""
    return request.param
