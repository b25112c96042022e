"""Unmodified programs under `mpicache run`, and the examples of the whole communicator."""

import ast
import importlib.util
import py_compile
import re
import zipapp
from pathlib import Path

import pytest

import places

ROOT = Path(__file__).parents[2]
RUN = ("-m", "mpicache", "run")
SCRIPT = """
import atexit, pickle, sys, mpi4py
assert "numpy" not in sys.modules, "too late for the program to set its threads"
mpi4py.rc(initialize=False, threads=False)
from mpi4py import MPI
import numpy as np, places
MPI.Init()
class Own: pass
atexit.register(pickle.dumps, Own())
gpu = places.gpu()
for comm in MPI.COMM_WORLD, MPI.COMM_SELF, MPI.Comm.f2py(MPI.COMM_WORLD.py2f()):
    array = gpu.put(np.ones(4))
    comm.Iallreduce(MPI.IN_PLACE, array).Wait()
    assert gpu.get(array)[0] == comm.size
if comm.rank == 0:
    print(__name__, sys.argv[1:])
MPI.Finalize()
"""


WAYS = {
    "script": ["folder/__main__.py"],
    "folder": ["folder"],
    "archive": ["folder.pyz"],
    "compiled": ["compiled.pyc"],
    "module": ["-mfolder"],
    "command": ["-c", SCRIPT],
}


@pytest.mark.parametrize("way", WAYS)
def test_a_program_gets_wrapped_communicators_and_its_own_arguments(launch, tmp_path, way):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/__main__.py").write_text(SCRIPT)
    zipapp.create_archive(tmp_path / "folder")
    py_compile.compile(tmp_path / "folder/__main__.py", tmp_path / "compiled.pyc")
    result = launch(*RUN, *WAYS[way], "-m", "--help", "--", "x", ranks=2)
    assert (result.stdout, result.stderr) == ("__main__ ['-m', '--help', '--', 'x']\n", "")


@pytest.mark.parametrize(
    ("failure", "words"),
    [("1 / 0", 'File "<string>", line 7'), ("sys.exit(3)", ""), ("sys.exit('no input')", "no input")],
)
def test_one_rank_that_fails_ends_the_job(launch, failure, words):
    script = f"""
from mpicache import comm
import sys, numpy as np, places, mpi4py.MPI as MPI
gpu = places.gpu(); assert comm is MPI.COMM_WORLD
if comm.rank:
    pending = comm.Irecv(gpu.put(np.ones(4)))
    {failure}
comm.Allreduce(MPI.IN_PLACE, np.ones(1 << 20))
"""
    result = launch(*RUN, "-c", script, ranks=2, check=False)
    assert result.returncode == (3 if "3" in failure else 1)
    assert words in result.stderr and "runpy" not in result.stderr


@pytest.mark.parametrize("arguments", [[], ["-m"], ["--fast", "a.py"], ["missing.py"]])
def test_nothing_to_run_is_one_line(launch, arguments):
    result = launch(*RUN, *arguments, check=False)
    assert result.returncode == 1
    assert re.fullmatch("Error: (there is nothing to run|cannot run (missing.py|--fast)).*\n", result.stderr)


@pytest.mark.parametrize(("word", "fix"), [("-n", "the launcher comes first"), ("python3", "leave it out")])
def test_a_launch_line_in_the_wrong_order_gets_its_fix(launch, word, fix):
    assert f"cannot run {word}: {fix}" in launch(*RUN, word, "a.py", check=False).stderr


def test_a_file_compiled_by_another_python_is_named(launch, tmp_path):
    (tmp_path / "old.pyc").write_bytes(bytes(32))
    assert "old.pyc: it was not compiled by" in launch(*RUN, "old.pyc", check=False).stderr


def test_a_rank_that_fails_before_it_imports_mpi_ends_the_job(launch):
    script = "from internals import launch_rank; 1 / launch_rank(); from mpi4py import MPI"
    assert "ZeroDivisionError" in launch(*RUN, "-c", script, ranks=2, check=False).stderr


def test_the_import_that_starts_mpi_sets_the_world_up(launch):
    script = "from mpi4py import MPI; import internals; print(internals.is_set_up(MPI.COMM_WORLD))"
    assert launch(*RUN, "-c", script, ranks=1).stdout == "True\n"


@pytest.mark.parametrize("module", ["mpi4py.util.pkl5", "mpi4py.util.dtlib", "mpi4py.util.sync", "mpi4py.futures"])
def test_any_module_of_mpi4py_may_be_the_one_that_starts_mpi(launch, module):
    script = f"import {module}; from mpi4py import MPI; from mpi4py.util import pkl5"
    script += "; print(pkl5.Intracomm(MPI.COMM_WORLD).bcast(7), type(MPI.COMM_WORLD).__module__.partition('.')[0])"
    assert launch(*RUN, "-c", script, ranks=1).stdout == "7 mpicache\n"


def test_one_rank_alone_may_import_mpi_if_a_c_library_has_started_it(launch):
    script = """
import ctypes, importlib.util
from internals import launch_rank
library = ctypes.CDLL(importlib.util.find_spec("mpi4py.MPI").origin, ctypes.RTLD_GLOBAL)
library.MPI_Init(None, None)
if launch_rank():
    from mpi4py import MPI
    print(type(MPI.COMM_WORLD).__module__)
library.MPI_Finalize()
"""
    assert launch(*RUN, "-c", script, ranks=2).stdout.startswith("mpicache")


def test_a_spawned_program_needs_no_mpicache(launch, tmp_path):
    (tmp_path / "both.py").write_text("""
import sys, numpy as np
from mpi4py import MPI
link = MPI.Comm.Get_parent() or MPI.COMM_WORLD.Spawn(sys.executable, [__file__], 1)
merged, array = link.Merge(), np.ones(3)
merged.Allreduce(MPI.IN_PLACE, array)
print(array)
merged.Free()
link.Disconnect()
""")
    assert "[2. 2. 2.]" in launch(*RUN, tmp_path / "both.py", ranks=1).stdout


def test_host_half_types_are_replaced_by_the_library_with_no_thread(launch):
    script = """
import mpi4py
mpi4py.rc.thread_level = "funneled"
import ml_dtypes, numpy as np, mpicache
comm = mpicache.comm
other = 1 - comm.rank
for method in "Sendrecv_replace", "Isendrecv_replace":
    for dtype in "bfloat16", "float16":
        array = np.full(1 << 20, comm.rank, dtype)
        try:
            request = getattr(comm, method)(array, other, source=other)
        except NotImplementedError:
            assert method == "Isendrecv_replace"
            continue
        assert request is None or request.Wait()
        assert (array == other).all() and list(mpicache.stats()["calls"][method]) == ["native"]
        print(method)
"""
    assert launch("-c", script, ranks=2).stdout.count("Sendrecv_replace") == 4


def test_a_jax_array_on_several_cpu_devices_can_be_sent(launch):
    pytest.importorskip("jax")
    script = """
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
from mpicache import comm
for axes in ["x"], []:
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec(*axes))
    request = comm.Isend(jax.device_put(np.arange(4, dtype="f4"), sharding), 0)
    comm.Recv(received := np.zeros(4, "f4"))
    request.Wait()
    print(received)
"""
    assert launch("-c", script, ranks=1).stdout.count("[0. 1. 2. 3.]") == 2


def test_a_low_thread_level_is_named_with_its_fix(launch):
    script = """
import mpi4py
mpi4py.rc.thread_level = "funneled"
import numpy as np, places, mpicache
from mpi4py import MPI
comm, gpu, host = mpicache.comm, places.gpu(), np.ones(1 << 19)
array = gpu.put(np.ones(4))
comm.Allreduce(MPI.IN_PLACE, array)
comm.Iallreduce(MPI.IN_PLACE, host).Wait()
assert host[0] == gpu.get(array)[0] == 2
for call in lambda: comm.Iallreduce(MPI.IN_PLACE, array), lambda: comm.Irecv(array), lambda: comm.Bcast_init(array):
    try:
        call()
    except mpicache.Error as error:
        print(error)
try:
    comm.Bcast_init(array if comm.rank else host[:4])
except mpicache.Error as error:
    print(error)
"""
    assert len(re.findall("THREAD_FUNNELED. Leave mpi4py.rc", launch("-c", script, ranks=2).stdout)) == 8


@pytest.mark.parametrize(
    ("example", "ranks", "words"),
    [
        ("halo_stencil.py --tile 10 --steps 7", 4, "20 x 20 x 10 .* over 7 steps"),
        ("halo_stencil.py --size 12 --pack --seconds 1e-9", 3, "12 x 12 x 12 .* over 1 steps"),
        ("fft_alltoall.py --size 21 --steps 3", 4, r"21\^3 .* over 3 steps"),
        ("fft_alltoall.py --thickness 4 --seconds 1e-9", 2, r"8\^3 .* over 1 steps"),
    ],
)
def test_the_plain_examples_check_their_own_results(launch, example, ranks, words):
    name, *arguments = example.split()
    text = launch(*RUN, ROOT / "examples" / name, *arguments, ranks=ranks).stdout
    assert re.search(rf"{words}, .*error \d", text)
    assert ("on cupy" if places.REAL_GPU else "on numpy") in text


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.slow
def test_the_torch_example_checks_its_own_results(launch):
    text = launch(ROOT / "examples/torch_overlap.py", "--steps", 9, ranks=2).stdout
    assert re.search(r"(error|one process:) \d", text)
    assert not places.REAL_GPU or "on cuda" in text


@pytest.mark.skipif(not importlib.util.find_spec("pylops_mpi"), reason="needs pylops-mpi")
@pytest.mark.slow
def test_pylops_mpi_solves_an_inverse_problem(launch, monkeypatch):
    monkeypatch.setenv("PYLOPS_MPI_CUDA_AWARE", "1")
    monkeypatch.setenv("NCCL_PYLOPS_MPI", "0")
    script = Path(__file__).with_name("pylops_solve.py")
    output = launch(*RUN, script, "cupy" if places.REAL_GPU else "numpy", ranks=3).stdout
    found = {line.split()[0]: line.split(maxsplit=1)[1] for line in output.splitlines() if " " in line}
    assert float(found["misfit"]) < 0.05
    assert float(found["difference"]) < 1e-9
    calls = ast.literal_eval(found["calls"])
    assert not places.REAL_GPU or ("staged" in calls["Allreduce"] and "direct" in calls["Allgather"])
