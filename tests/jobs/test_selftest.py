"""mpicache selftest, on sound machines and on faulty ones."""

import re
import shlex

import pytest

import internals
import places

SCRIPT = """
import ctypes, os, runpy, signal, sys, internals
RANK, PATCH = internals.launch_rank(), internals.FOR_GOOD

def gpus(ranks_on_each=1):
    global device
    import fake_cupy, places
    device = places.gpu().device
    device.uuid = b"GPU %d" % (RANK // ranks_on_each)
    fake_cupy.Frontend.count = lambda self: 1

def hang(*_):
    "In C, with the GIL, and through any signal."
    while True:
        ctypes.PyDLL(None).sleep(1000)

exec(sys.argv.pop(1))
runpy.run_module("mpicache", run_name="__main__")
"""
NO_GPU = "internals.pretend_no_gpu(PATCH)"
# The host's kernels serve shared and direct, where the ranks agree by messages.
ON_THE_HOST = f"{NO_GPU}; host = internals.host_device()\nif RANK == 1: host.prepare = lambda *_: {{}}"
TRANSPORT = "coll_mpicache_transport"

on_the_fake = pytest.mark.skipif(places.REAL_GPU, reason="needs simulated GPUs")
with_slots = pytest.mark.skipif(not internals.agrees_through_slots(), reason="needs the compiled module")


@pytest.fixture
def selftest(launch):
    """Returns what the selftest prints on a machine that some code makes. It must have one verdict, as its status."""

    def run(machine, *options, passes=True, before="", **keywords):
        result = launch("-c", before + SCRIPT, machine, "selftest", *options, check=False, **keywords)
        verdicts = re.findall(r"^(PASSED|FAILED)\b", result.stdout, re.MULTILINE)
        assert verdicts == ["PASSED" if passes else "FAILED"], result.stdout + result.stderr
        assert (result.returncode == 0) == passes
        return result.stdout

    return run


def row(printed, transport):
    """Its cells, with the reason in place of each n/a."""
    reasons = dict(re.findall(r"^\((\d+)\) (.*)", printed, re.MULTILINE))
    cells = re.split(r"  +", re.search(rf"^{transport}  +(.*)", printed, re.MULTILINE)[1])
    return [reasons[cell[5:-1]] if cell.startswith("n/a") else cell for cell in cells]


def links(printed):
    found = re.findall(r"^ranks (\d+) and (\d+) +(\S.*?) +[\d.,]+ \w+/s, in messages of", printed, re.MULTILINE)
    return {(int(one), int(other)): kind for one, other, kind in found}


def advised(printed):
    """The parameters of the last line."""
    export, *words = shlex.split(printed.splitlines()[-1])
    assert export == "export"
    return dict(word.removeprefix("MPICACHE_MCA_").split("=") for word in words)


@with_slots
def test_a_machine_with_no_gpu(selftest):
    printed = selftest(NO_GPU, ranks=2, coll_mpicache_shared_threshold="2M")
    assert all(row(printed, name)[:2] == ["ok", "ok"] for name in ("native", "staged", "shared"))
    assert row(printed, "direct")[0] == "ok"
    assert "it needs several nodes" in row(printed, "twolevel")[0]
    assert re.search(r"^\[ 1/\d+, +\d+ s\] staged: host collectives, by MPI +ok$", printed, re.MULTILINE)
    assert re.search(r"paste.*\nmpicache +0\.(.|\n)*\nMPI .*mpi4py(.|\n)*coll_mpicache_shared_threshold=2M", printed)
    assert printed.endswith("on 1 node of 2 ranks with no GPU. No GPU was used.\n")


def test_alone_and_without_the_compiled_module(selftest):
    printed = selftest(NO_GPU, before=internals.without_the_compiled_module(), coll_mpicache_control_plane="auto")
    on_mpi, in_slots, *_ = row(printed, "shared")
    assert on_mpi == "ok" and "the compiled module is missing" in in_slots


def test_ranks_that_disagree_on_a_parameter_get_its_error(launch):
    ranks = [{"coll_mpicache_control_plane": "auto"}, {"coll_mpicache_control_plane": "mpi"}]
    result = launch("-m", "mpicache", "selftest", ranks=ranks, check=False)
    assert (bool(result.returncode), result.stdout) == (True, "")
    assert "ParameterError: ranks disagree on coll_mpicache_control_plane" in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(not places.REAL_GPU, reason="needs a GPU")
@pytest.mark.parametrize("parameters", [{}, {"coll_mpicache_own_gpu": 1}, {"coll_mpicache_node_size": 2}], ids=str)
def test_a_real_gpu(selftest, parameters):
    printed = selftest("", ranks=3, **parameters)
    assert row(printed, "staged")[2] == "ok" and links(printed)


@pytest.mark.slow
@on_the_fake
@with_slots
def test_a_gpu_for_each_rank(selftest):
    printed = selftest("gpus(); internals.pretend_aware(PATCH)", ranks=2)
    assert row(printed, "staged") == ["ok"] * 6
    assert row(printed, "direct")[2:] == ["ok", "ok", "-", "ok"]
    assert row(printed, "nccl")[2:4] + row(printed, "shared")[2:4] + row(printed, "aware")[2:] == ["ok"] * 8
    assert links(printed) == {(0, 1): "peer access"}


@pytest.mark.slow
@on_the_fake
@with_slots
def test_declared_nodes(selftest):
    printed = selftest("gpus(2)", ranks=3, coll_mpicache_node_size=2, coll_mpicache_transport="direct,twolevel,nccl")
    assert row(printed, "twolevel")[:4] == ["ok"] * 4
    assert row(printed, "direct")[2:] == ["ok", "ok", "-", "ok"]
    assert "a GPU each" in row(printed, "nccl")[2]
    assert row(printed, "shared")[0] == f"{TRANSPORT} leaves it out"
    assert links(printed) == {(0, 1): "same GPU", (0, 2): "other node, through the host"}


@pytest.mark.slow
@on_the_fake
@with_slots
def test_declared_gpus_on_one_card(selftest):
    printed = selftest("gpus(2)", ranks=2, coll_mpicache_own_gpu=1, coll_mpicache_transport="staged,direct,nccl")
    assert row(printed, "direct")[2:] == ["ok", "ok", "-", "ok"]
    assert "a GPU each" in row(printed, "nccl")[2]
    assert links(printed) == {(0, 1): "same GPU"}


@pytest.mark.slow
@on_the_fake
@with_slots
def test_a_link_that_corrupts_data(selftest):
    machine = "gpus(); device.loses = ('reads',) * RANK"
    printed = selftest(machine, ranks=2, passes=False, coll_mpicache_transport="^native")
    assert row(printed, "direct")[2:] == ["FAILED", "FAILED", "-", "FAILED"]
    assert re.search(r"staged ran in place of direct \(.*corrupts data", printed)
    assert advised(printed) == {TRANSPORT: "^native,shared,direct,nccl"}
    assert links(selftest(machine, ranks=2, **advised(printed))) == {(0, 1): "through the host"}


@pytest.mark.slow
def test_wrong_results_on_one_rank(selftest):
    machine = ON_THE_HOST.format("lambda: None")
    printed = selftest(machine, ranks=2, passes=False, coll_mpicache_transport="^direct")
    assert re.search(r"shared: host collectives, by MPI: Allreduce .* wrong values .* where NumPy has", printed)
    assert advised(printed) == {TRANSPORT: "^shared,direct"}
    selftest(machine, ranks=2, **advised(printed))


@pytest.mark.slow
def test_a_stuck_rank_and_the_checks_that_could_not_follow(selftest):
    machine = ON_THE_HOST.format("hang")
    printed = selftest(machine, "--timeout", "3", ranks=2, passes=False)
    assert "shared: host collectives, by MPI: stuck for 3 s in Allreduce" in printed
    assert row(printed, "direct")[0] == "not run"
    # direct has the same fault.
    assert advised(printed) == {TRANSPORT: "^shared,direct"}
    selftest(machine, ranks=2, **advised(printed))


@pytest.mark.slow
@on_the_fake
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("hang if RANK == 0 else lambda go: go()", r"in hang\n(.|\n)*stuck for 3 s in Allreduce"),
        ("lambda go: os.kill(os.getpid(), signal.SIGKILL) if RANK else go()", "a rank crashed or was killed, in Allr"),
    ],
    ids=["rank 0 keeps the GIL", "rank 1 dies"],
)
def test_a_job_that_gets_no_further_than_nccl(selftest, fault, words):
    machine = f"gpus(); internals.hook(PATCH, 'launch on NCCL', {fault})"
    parameters = {TRANSPORT: "staged,nccl", "coll_mpicache_control_plane": "mpi"}
    printed = selftest(machine, "--timeout", "3", ranks=2, passes=False, **parameters)
    assert re.search(words, printed)
    assert advised(printed) == {TRANSPORT: "^native,shared,direct,twolevel,nccl,aware"}
