"""The command line, the example and the built package."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import places
from mpicache._params import PARAMETERS

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/train_digits.py"


def test_info_shows_every_parameter_and_why_something_is_missing(launch):
    script = "import sys; sys.modules['cupy'] = None; from mpicache._tools.cli import main; sys.exit(main(['info']))"
    text = launch("-c", script, coll_mpicache_transport="^shared").stdout
    assert all(f"\n{parameter.name} = " in text for parameter in PARAMETERS)
    assert (
        "coll_mpicache_transport = native,staged,direct,twolevel,nccl,aware (from MPICACHE_MCA_coll_mpicache_transport)"
        in text
    )
    assert re.search(r"^mpi +(Open MPI|MPICH)", text, re.MULTILINE)
    assert "transport shared   unavailable: left out of coll_mpicache_transport" in text
    assert re.search("transport direct +available only for host arrays.*: .*(driver|CuPy)", text)


def test_info_parsable(launch):
    lines = launch("-m", "mpicache", "info", "--parsable", allocator_devicebucket_limit="1.5G").stdout.splitlines()
    assert "mca:allocator:devicebucket:param:allocator_devicebucket_limit:value:1610612736" in lines
    assert "mca:coll:mpicache:param:coll_mpicache_transport:value:all" in lines


def test_a_bad_parameter_is_one_line_and_no_traceback(launch):
    result = launch("-m", "mpicache", "info", check=False, mpicache_verbose="loud")
    assert result.returncode == 1
    assert re.fullmatch(r"ParameterError: mpicache_verbose = 'loud' .*\n", result.stderr)


BENCH = ("-m", "mpicache", "bench", "--sizes", "32,2M", "--iterations", "3")


def test_bench_measures_checks_saves_and_plots(launch, tmp_path):
    methods = ("--methods", "Allreduce,Reduce,Bcast", "--modes", "idle,busy", "--memory", "host")
    text = launch(
        *BENCH,
        *methods,
        "--contenders",
        "mpicache,mpicache:shared,mpicache:shared:nocache,mpi,floor",
        "--json",
        "a.json",
        ranks=2,
    )
    assert re.search("time +algbw +busbw +wrong", text.stdout)
    (run,) = json.loads((tmp_path / "a.json").read_text())["runs"]
    rows = {(row["method"], row["mode"], row["bytes"], row["contender"]): row for row in run["rows"]}
    assert len(rows) == 3 * 2 * 2 * 5
    assert all(row["wrong"] == 0 for row in rows.values() if row["contender"] != "floor")
    cached, uncached = (
        rows["Allreduce", "idle", 2 << 20, name] for name in ("mpicache:shared", "mpicache:shared:nocache")
    )
    assert (cached["transport"], cached["allocations"], cached["scratch_bytes"]) == ("shared", 0, 2 << 20)
    assert uncached["allocations"] > 0

    joined = launch("-m", "mpicache", "bench", "--load", "a.json", "--plot", "a.png")
    assert "fastest peer / mpicache" in joined.stdout
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_bench_knows_the_other_calls(launch, tmp_path):
    methods = "Allgather,Alltoall,Reduce_scatter_block,Iallreduce,Iallreduce+Waitall,Send"
    contenders = ("--contenders", "mpicache,mpi,floor", "--json", "a.json")
    launch(*BENCH, "--methods", f"{methods},objects", "--memory", "host", *contenders, ranks=2)
    (run,) = json.loads((tmp_path / "a.json").read_text())["runs"]
    checked = {row["method"] for row in run["rows"] if row["wrong"] == 0 and row["transport"]}
    assert checked == set(methods.split(","))
    assert {row["contender"] for row in run["rows"] if row["method"] == "bcast"} == {"mpicache", "mpi"}


def test_bench_times_patterns_beside_the_library_and_says_what_it_leaves_out(launch, tmp_path):
    options = "--patterns", "all", "--memory", "host", "--sizes", "64,100K", "--seconds", 0.001, "--json", "a.json"
    assert "# torch is left out: it needs device memory" in launch("-m", "mpicache", "bench", *options, ranks=2).stdout
    (run,) = json.loads((tmp_path / "a.json").read_text())["runs"]
    assert {(row["contender"], row["wrong"]) for row in run["rows"]} == {("mpicache", 0), ("mpi", 0)}
    assert len(run["rows"]) == 15 * 2 * 2


@pytest.mark.skipif(not places.REAL_GPU, reason="needs CuPy and a GPU")
def test_bench_times_every_pattern_on_a_gpu(launch, tmp_path):
    launch(
        "-m",
        "mpicache",
        "bench",
        "--patterns",
        "all_device",
        "--sizes",
        "16K",
        "--seconds",
        0.001,
        "--json",
        "a.json",
        ranks=2,
    )
    (run,) = json.loads((tmp_path / "a.json").read_text())["runs"]
    assert {"launch", "same", "halo6", "alltoallw"} <= {row["method"] for row in run["rows"]}
    by_hand = {row["method"] for row in run["rows"] if row["contender"] == "by-hand"}
    assert by_hand == {"same", "sendrecv", "pingpong", "halo6", "halo6_sends_first", "halo6_persistent"}


def test_the_message_patterns_are_right_only_once_they_have_run(launch):
    """On NumPy arrays, and on 3 ranks, so that one has no partner."""
    script = """
import numpy as np
from mpicache import comm
from mpicache._tools.bench import methods, patterns
assert list(patterns.PATTERNS) == methods.PATTERN_NAMES
for name in methods.PATTERN_GROUPS["all_device"]:
    if name.startswith(("lower", "sendrecv", "pingpong", "halo", "neighbour", "alltoall")):
        loop = patterns.PATTERNS[name].make(patterns.Scene(comm, np, 1000))
        assert not comm.allreduce(bool(loop.is_right()), min), name
        loop.run()
        loop.run()
        assert loop.is_right(), name
        print(end="." * (comm.rank == 0))
"""
    assert launch("-c", script, ranks=3).stdout == "." * 13


def test_bench_gives_up_on_a_slow_library(launch, tmp_path):
    options = "--patterns", "host_halo6", "--sizes", "64,1K", "--seconds", 0.001, "--give-up", 1e-9, "--json", "a.json"
    text = launch("-m", "mpicache", "bench", "--memory", "host", *options, ranks=2).stdout
    assert "# mpi is left out of any further sizes of host_halo6" in text
    (run,) = json.loads((tmp_path / "a.json").read_text())["runs"]
    assert {(row["contender"], row["bytes"]) for row in run["rows"]} == {
        ("mpicache", 64),
        ("mpi", 64),
        ("mpicache", 1024),
    }


def test_bench_notices_a_wrong_result(launch):
    script = (
        "import sys, mpicache._tools.cli as cli, mpicache._device.host as host\n"
        "host._combine = lambda *arguments: None\n"
        "sys.exit(cli.main(sys.argv[1:]))"
    )
    result = launch(
        "-c", script, *BENCH[2:], "--memory", "host", "--contenders", "mpicache:shared", ranks=2, check=False
    )
    assert result.returncode
    assert "wrong results from mpicache" in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "--methods Send",
        "--sizes 3",
        "--sizes big",
        "--contenders mpicache:fast",
        "--json no/a.json",
        "--load none.json",
    ],
)
def test_bench_refuses_bad_arguments(launch, arguments):
    result = launch("-m", "mpicache", "bench", *arguments.split(), check=False)
    assert result.returncode
    assert arguments.split()[1].removeprefix("mpicache:") in result.stderr
    assert "Traceback" not in result.stderr


def test_version_1_of_the_bench_format_loads(launch):
    result = launch("-m", "mpicache", "bench", "--load", Path(__file__).with_name("bench-v1.json"))
    assert "| Allreduce, 2 ranks, host, idle (us) | 1M |" in result.stdout


@pytest.mark.slow
def test_the_example_reaches_the_same_accuracy_on_1_2_and_4_ranks(launch):
    outputs = [launch(EXAMPLE, ranks=ranks).stdout for ranks in (1, 2, 4)]
    (accuracy,) = {re.findall(r"test accuracy (\S+)", output)[-1] for output in outputs}
    assert float(accuracy) > 0.97
    # On the host the 20 sums of the loss fit the slots.
    assert f"Allreduce by direct: {240 if places.REAL_GPU else 220} calls" in outputs[2]
    assert outputs[2].splitlines()[-1] == "cache: no scratch was needed"


@pytest.mark.parametrize(
    ("command", "ranks", "line"),
    [
        ("mapped_arrays.py --mib 4", 2, r"mpicache.empty .* by direct"),
        ("workspace_pipeline.py --samples 1000000 --passes 2", 0, "held after empty_cache: 0 bytes"),
        (f"managed_als.py --sweeps 2 --users {20_000 if places.REAL_GPU else 1000}", 2, r"NumPy +loss"),
        ("parameter_sync.py --width 8 --calls 1", 2, "Bcast_sharded, level 1 .* direct"),
        pytest.param(
            "cached_training.py --width 256 --batch 2048 --epochs 2",
            0,
            r"mpicache.cached\(\) .* \d+, 0\n",
            marks=pytest.mark.skipif(not places.REAL_GPU, reason="needs a GPU"),
        ),
    ],
)
def test_the_memory_examples_check_their_results(launch, command, ranks, line):
    script, *arguments = command.split()
    assert re.search(line, launch(ROOT / "examples" / script, *arguments, ranks=ranks).stdout)


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
@pytest.mark.parametrize("form", [pytest.param("wheel", marks=pytest.mark.slow), "git"])
def test_the_installed_package_runs_the_example(launch, tmp_path, form):
    """The one from git has no compiler."""

    def run(*command):
        environ = os.environ | ({} if form == "wheel" else {"CC": "/no/compiler"})
        subprocess.run(command, cwd=source, env=environ, check=True, capture_output=True)

    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "mpicache", source / "mpicache", ignore=shutil.ignore_patterns("__pycache__", "*.so", "*.c"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    if form == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, ".")
        (what,) = tmp_path.glob("mpicache-*.whl")
    else:
        run("git", "init")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "--no-gpg-sign", "-mtest")
        what = f"git+file://{source}"
    run(*pip, "install", *offline, "--target", site, what)

    assert all((site / name).exists() for name in ("mpicache/py.typed", "mpicache/_device/cuda/combine.cu"))
    assert launch("-c", "import mpicache; print(mpicache.__file__)", path=site).stdout.startswith(str(site))
    assert launch(site / "bin/mpicache", "--version", path=site).stdout.startswith("mpicache ")
    assert ("compiled module    available" in launch("-m", "mpicache", "info", path=site).stdout) == (form == "wheel")
    assert "test accuracy 0.9" in launch(EXAMPLE, "--epochs", "3", ranks=2, path=site).stdout
