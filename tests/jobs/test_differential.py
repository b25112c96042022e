"""Generated programs behave on mpicache as on plain mpi4py. A failure prints the command that replays it."""

import pytest

from differential import __main__ as command
from differential import compare, generator
from differential.program import Program, Step


@pytest.mark.parametrize(
    ("seed", "ranks", "memory"),
    [(1, 2, "host,mixed"), (4, 2, "host,gpu"), pytest.param(3, 3, "gpu,mixed", marks=pytest.mark.slow)],
)
def test_programs_agree(seed, ranks, memory):
    assert command.main([str(seed), f"--ranks={ranks}", f"--memory={memory}"]) == 0


@pytest.mark.parametrize(
    ("seed", "ranks", "own_gpu"),
    [
        (11, 2, "false"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(12, 3, "false"), (13, 3, "true")]),
    ],
)
def test_programs_thick_with_messages_agree(seed, ranks, own_gpu):
    """On one node and with its shared memory, where messages can go from device to device."""
    settings = [f"--set=coll_mpicache_{each}" for each in ("node_size=0", "control_plane=auto", f"own_gpu={own_gpu}")]
    options = f"{seed} --ranks={ranks} --memory=gpu,mixed --traffic=20 --length=60 --off=signals"
    assert command.main([*options.split(), *settings]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seeds", "ranks", "settings"),
    [
        ("21-22", 2, []),
        ("14-15", 3, []),
        ("16", 4, []),
        ("42", 2, []),
        ("17", 2, ["own_gpu=true", "node_size=0"]),
        ("18", 3, ["own_gpu=true", "node_size=1"]),
        ("19", 3, ["own_gpu=false", "node_size=2"]),
        ("20", 4, ["own_gpu=true", "node_size=2"]),
    ],
)
def test_more_programs_agree(seeds, ranks, settings):
    assert command.main([seeds, f"--ranks={ranks}", *(f"--set=coll_mpicache_{each}" for each in settings)]) == 0


def test_a_seed_gives_one_program():
    assert str(generator.generate(1)) == str(generator.generate(1)) != str(generator.generate(2))


def failure_of(source, **options):
    """Rank 1 runs the source, in which `plain` says on what."""
    steps = [Step("main", {1: f"plain = type(world) is MPI.Intracomm\n{source}"})]
    (failure,) = compare.check(Program(0, 2, {}, steps), ["host"], **options)
    return failure


def test_one_wrong_element_is_noticed():
    failure = failure_of("x = array(1, 1000, 'f4'); x[500] += plain; see(x)")
    assert (failure.memory, failure.summary) == ("host", "rank 1 differs in step 0")


def test_a_hang_is_noticed():
    failure = failure_of("plain or world.recv()", limit=3)
    assert (failure.memory, failure.summary) == ("host", "it hung in step 0")
    assert 'File "<step 0>", line 2' in failure.details


def test_a_failure_of_the_plain_run_is_no_agreement():
    assert failure_of("1 / 0").memory == "plain"
