"""Threads, forks, and things that end while others still need them. One job runs several scenarios, to save time."""

from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("lifetimes.py")


@pytest.mark.slow
def test_threads_many_communicators_dropped_arrays_forks_and_exit_with_collectives_pending(launch):
    scenarios = ["threads", "communicators", "dropped_arrays", "forks", "leave_pending"]
    result = launch(SCRIPT, *scenarios, ranks=2)
    assert result.stdout.split() == scenarios
    assert "Traceback" not in result.stderr


def test_finalize_with_collectives_pending(launch):
    result = launch(SCRIPT, "finalize_with_pending", ranks=2)
    assert result.stdout == "finalize_with_pending\n"
    assert "Traceback" not in result.stderr
