"""Spin checks every interleaving of a model of the slot protocol: tests/model/slots.pml."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

MODEL = Path(__file__).parents[1] / "model/slots.pml"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("spin"), reason="needs the Spin model checker")]


def check(folder, *macros):
    """The number of errors. Where ranks are stopped, only the assertions count: a stopped rank never ends."""
    subprocess.run(["spin", *(f"-D{macro}" for macro in macros), "-a", MODEL], cwd=folder, check=True)
    subprocess.run(["cc", "-O1", "-w", "-DSAFETY", "-DNOREDUCE", "pan.c", "-o", "pan"], cwd=folder, check=True)
    command = ["./pan", "-m100000", *["-E"] * ("STOPS" in macros)]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    assert "too small" not in report and "out of memory" not in report, report
    return int(re.search(r"errors: (\d+)", report).group(1))


@pytest.mark.parametrize(
    "variant",
    [["CALLS=5"], ["ONE_WAY", "CALLS=5"], ["STOPS"], ["STOPS", "ONE_WAY"], ["ONE_STARTS_ONLY", "CALLS=2"]],
    ids=" ".join,
)
def test_no_record_is_misread_each_share_runs_once_and_no_rank_is_stuck(tmp_path, variant):
    assert check(tmp_path, *variant) == 0


@pytest.mark.parametrize("fault", ["NUMBER_FIRST", "NO_FLOW_CONTROL", "NO_COMPARE"])
def test_a_broken_rule_is_noticed(tmp_path, fault):
    assert check(tmp_path, fault) > 0
