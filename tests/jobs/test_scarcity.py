"""Jobs on a machine that is short of something, and jobs that lose a rank."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import places

SCRIPT = Path(__file__).with_name("scarcity.py")


def test_no_locked_memory_and_no_open_files(launch):
    scenarios = ["no_locked_memory", "no_open_files"]
    assert launch(SCRIPT, *scenarios, ranks=2).stdout.split() == scenarios


def test_a_dev_shm_of_64_mb(launch, monkeypatch):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    inside = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid()), "sh", "-c", mount, "sh"]
    if not shutil.which("unshare"):
        pytest.skip("unshare is missing")
    if (trial := subprocess.run([*inside, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"a mount namespace is not allowed: {trial.stderr.strip()}")
    for name in "OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM":
        monkeypatch.setenv(name, "1")
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    job = [*inside, mpiexec, "-n", 2, sys.executable, SCRIPT, "small_dev_shm"]
    assert launch("-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])", *job).stdout == "small_dev_shm\n"


@pytest.mark.skipif(
    not places.REAL_GPU or os.environ.get("MPICACHE_TEST_FULL_GPU") != "1",
    reason="fills a real GPU, so it must run alone: set MPICACHE_TEST_FULL_GPU=1",
)
def test_a_full_gpu(launch):
    output = launch(SCRIPT, "full_gpu", ranks=2).stdout
    print(output)
    assert output.endswith("full_gpu\n")


def is_running(pid):
    """A zombie holds nothing, and a container may have nobody to reap it."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def on_the_gpu():
    if not (places.REAL_GPU and shutil.which("nvidia-smi")):
        return []
    return subprocess.check_output(["nvidia-smi", "--query-compute-apps=pid", "--format=csv"], text=True).split()


@pytest.mark.parametrize("scenario", ["kill_the_owner_on_direct", "kill_the_executor_on_shared"])
def test_a_rank_that_is_killed_in_a_call_ends_the_job_and_leaves_nothing(launch, scenario):
    result = launch(SCRIPT, scenario, ranks=2, check=False)
    # Hydra gives the signal's number, or that of the one with which it ended the other rank.
    assert result.returncode in (128 + 9, 9, 15), result.stderr
    check_nothing_is_left(json.loads(result.stdout.splitlines()[0]))


REPLAYS = """
import json, os, sys, numpy as np, places
from mpi4py import MPI
from mpicache import comm
gpu, (victim, ending) = places.gpu(), sys.argv[1:]
array, stream = gpu.put(np.ones(1000)), gpu.new_stream()
gpu.device.wait(None)
replay = gpu.capture(stream, lambda: comm.Allreduce(MPI.IN_PLACE, array, stream=stream))
job = {"pids": comm.allgather(os.getpid()), "files": []}
comm.rank or print(json.dumps(job), flush=True)
replay()
gpu.finish(stream)
if comm.rank == int(victim):
    exec(ending)
elif "replay" in ending:
    comm.Barrier()
else:
    replay()
    gpu.finish(stream)
"""


@pytest.mark.parametrize(
    ("victim", "ending", "statuses"),
    [
        (0, "os.kill(os.getpid(), 9)", (128 + 9, 9, 15)),
        (1, "sys.exit(3)", (3,)),
        (0, "replay(); sys.exit(3)", (3,)),
        (1, "replay(); 1 / 0", (1,)),
    ],
)
def test_a_replay_that_waits_for_ever_ends_with_its_job(launch, victim, ending, statuses):
    """It is that of the rank which goes on, or with "replay" that of the rank which ends."""
    runner = ["mpi4py"] if "/" in ending else ["mpicache", "run"]
    result = launch("-m", *runner, "-c", REPLAYS, victim, ending, ranks=2, check=False)
    assert result.returncode in statuses, result.stderr
    check_nothing_is_left(json.loads(result.stdout.splitlines()[0]))


def check_nothing_is_left(job):
    def survivors():
        listed = on_the_gpu()
        return [pid for pid in job["pids"] if is_running(pid) or str(pid) in listed]

    # The launcher may return before the kernel and the driver have cleared up.
    deadline = time.monotonic() + 30
    while survivors() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not survivors()
    assert not [path for path in job["files"] if os.path.exists(path)]
