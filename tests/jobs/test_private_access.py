"""Tests reach mpicache's private state only through tests/internals.py."""

import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
# These test or implement private units.
EXEMPT = re.compile(
    r"internals\.py|fake_\w+\.py|unit/.*|jobs/test_(private_access|reporting|tools|tune|manual)\.py",
)
# It reads the text, so that it also sees the scripts that tests hold in strings, and paths given to monkeypatch.
PRIVATE = re.compile(
    r"""
    \bmpicache\._[a-z]
    | from\ mpicache\ import\ (\w+,\ )*_[a-z]
    | (comm|COMM_WORLD|WORLD|request|\))\._[a-z]
    | \._(engine|state|monitor)\b
    | setattr\((type\()?(\w*comm|inter|request)\)?,\ "_[a-z]
    """,
    re.VERBOSE,
)


def test_no_other_file_names_a_private_part():
    files = [path for path in TESTS.rglob("*.py") if not EXEMPT.fullmatch(path.relative_to(TESTS).as_posix())]
    found = [
        f"{path.relative_to(TESTS)}:{number}: {line.strip()}"
        for path in files
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if PRIVATE.search(line)
    ]
    assert files and not found, "add a function to tests/internals.py instead:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "line",
    [
        "from mpicache._params import Settings",
        "from mpicache import comm, _device",
        'monkeypatch.setattr("mpicache._engine.plan.Plan", None)',
        "make_comm()._local()",
        "derived._engine.closed",
        'monkeypatch.setattr(type(comm), "_build", None)',
    ],
)
def test_each_way_in_is_noticed(line):
    assert PRIVATE.search(line)


def test_the_helper_starts_no_mpi_and_its_tables_are_up_to_date(launch):
    script = """
import sys, internals
assert not {"numpy", "mpi4py.MPI"} & set(sys.modules)
print(internals.stale_names())
"""
    assert launch("-c", script).stdout == "[]\n"
