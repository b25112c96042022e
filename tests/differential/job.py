"""Runs a program as an MPI job, and stops it if it hangs."""

import ast
import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
_START_LIMIT = 60  # Seconds for the launcher and the imports, on top of the limit for a step.


class Result(NamedTuple):
    seen: list[dict[int, list[str]]]
    """For each rank, what it recorded in each step that it finished."""
    errors: dict[int, str]
    """The tracebacks of the ranks that raised outside `refused`."""
    stacks: list[str]
    hung: bool
    status: int
    output: str


@functools.cache
def library():
    """The MPI library's name and version."""
    script = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.get_vendor())"
    return ast.literal_eval(subprocess.check_output([sys.executable, "-c", script], text=True, timeout=_START_LIMIT))


def run(program, memory, tree=ROOT, limit=20):
    """`tree` holds the mpicache and the tests/places.py to use. The job has hung if no step ends in `limit` seconds."""
    tree = Path(tree).resolve()
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    environ = {
        **os.environ,
        **{f"MPICACHE_MCA_{name}": value for name, value in program.parameters.items()},
        # Ranks outnumber cores, where Open MPI would bind them and spin.
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tree), str(tree / "tests"), os.environ.get("PYTHONPATH")])),
    }
    if not program.single_copy:
        environ |= {"OMPI_MCA_smsc": "^cma,knem,xpmem", "OMPI_MCA_btl_vader_single_copy_mechanism": "none"}
    with tempfile.TemporaryDirectory(prefix="differential-") as name:
        folder = Path(name)
        (folder / "steps.json").write_text(json.dumps(program.steps))
        script = Path(__file__).with_name("rank.py")
        command = [mpiexec, "-n", str(program.ranks), sys.executable, script, folder, memory]
        logs = [folder / f"{rank}.log" for rank in range(program.ranks)]
        with (folder / "output").open("w") as output:
            job = subprocess.Popen(
                command, cwd=folder, env=environ, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            hung = not _ends(job, logs, limit)
            if hung:
                _signal_ranks(logs, signal.SIGUSR2)
                time.sleep(0.5)
        finally:
            _stop(job, logs)
        entries = [_entries(log) for log in logs]
        for product in {each[0]["product"] for each in entries if each} - {None}:
            if Path(product).resolve().parents[1] != tree:
                raise RuntimeError(f"the job imported {product}, which is not the mpicache in {tree}")
        return Result(
            [{entry["step"]: entry["seen"] for entry in each if "seen" in entry} for each in entries],
            {rank: each[-1]["error"] for rank, each in enumerate(entries) if each and "error" in each[-1]},
            [_text(log.with_suffix(".stacks")) for log in logs],
            hung,
            job.returncode,
            _text(folder / "output"),
        )


def _text(path):
    return path.read_text(errors="replace").replace("\0", "") if path.exists() else ""


def _entries(log):
    """A rank that was killed may have left half a line."""
    return [json.loads(line) for line in _text(log).split("\n")[:-1]]


def _ends(job, logs, limit):
    written, deadline = 0, time.monotonic() + _START_LIMIT + limit
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(0.2)
            return True
        sizes = [log.stat().st_size if log.exists() else 0 for log in logs]
        if all(sizes) and sum(sizes) > written:
            written, deadline = sum(sizes), time.monotonic() + limit
    return False


def _signal_ranks(logs, number):
    for entries in filter(None, map(_entries, logs)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(entries[0]["pid"], number)


def _stop(job, logs):
    if job.poll() is not None:
        return
    # Killing the launcher alone could leave ranks spinning.
    _signal_ranks(logs, signal.SIGKILL)
    job.terminate()
    try:
        job.wait(5)
    except subprocess.TimeoutExpired:
        job.kill()
        job.wait()
