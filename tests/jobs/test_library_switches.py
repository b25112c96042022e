"""What `mpicache run` tells libraries. Each stand-in asks as the library of its name does, and does little else."""

import importlib.util
import json
from pathlib import Path

import pytest

RUN = ("-m", "mpicache", "run")
OPAL, KINDS = "OMPI_MCA_opal_cuda_support", "mpi_memory_alloc_kinds"
VARIABLES = ("PYLOPS_MPI_CUDA_AWARE", "FBPIC_ENABLE_GPUDIRECT", "PTYPY_USE_MPI", OPAL)
STAND_INS = {
    "cupy/__init__": "class ndarray: pass",
    "mpi4jax/__init__": "",
    "pylops_mpi/utils/deps": "import os; cuda_aware_mpi_enabled = os.getenv('PYLOPS_MPI_CUDA_AWARE') == '1'",
    "fbpic/utils/mpi": "import os; gpudirect_enabled = os.getenv('FBPIC_ENABLE_GPUDIRECT') == '1'",
    "fbpic/boundaries/boundary_communicator": """
from fbpic.utils.mpi import gpudirect_enabled
class BoundaryCommunicator:
    def exchange_fields(self, interp, fldtype, method):
        return gpudirect_enabled
""",
    "heat/core/_config": """
import os, warnings
TORCH_CUDA_IS_AVAILABLE, CUDA_IS_ACTUALLY_ROCM, GPU_AWARE_MPI = True, "ROCM" in os.environ, False
warnings.warn("Heat has CUDA GPU-support, and MPI has none")
warnings.warn("another matter")
""",
    "heat/core/communication": "from ._config import GPU_AWARE_MPI",
    "tike/communicators/mpi": f"""
import os, warnings
class MPIComm:
    def __init__(self):
        self._use_opal = os.getenv("{OPAL}") == "true"
        if not self._use_opal:
            warnings.warn("GPU-Aware Open MPI not detected.")
""",
    "ptypy/accelerate/cuda_cupy/multi_gpu": f"import os; have_cuda_mpi = os.getenv('{OPAL}') == 'true'",
}
# The program's first lines. With no GPU here, they say that this rank has CuPy and a driver.
START = """
import json, os, subprocess, sys, types, mpi4py, internals
assert not {"numpy", "mpi4py.MPI", "cupy"} & set(sys.modules)
rank = internals.launch_rank()
def child_sees(name):
    return not subprocess.run(["printenv", name], capture_output=True).returncode
internals.pretend_cupy(internals.FOR_GOOD, True)
"""
IMPORTS = """
from mpi4py import MPI
import pylops_mpi.utils.deps, fbpic.boundaries.boundary_communicator as fbpic, tike.communicators.mpi
import ptypy.accelerate.cuda_cupy.multi_gpu as ptypy
"""
ASK = f"""
import heat.core.communication
def exchanges_device_buffers(use_cuda):
    return fbpic.BoundaryCommunicator().exchange_fields([types.SimpleNamespace(use_cuda=use_cuda)], "E", "replace")
answers = {{
    "pylops-mpi": pylops_mpi.utils.deps.cuda_aware_mpi_enabled,
    "FBPIC on the CPU": exchanges_device_buffers(False),
    "FBPIC": exchanges_device_buffers(True),
    "Heat": heat.core.communication.GPU_AWARE_MPI,
    "tike": vars(tike.communicators.mpi.MPIComm())["_use_opal"],
    "ptypy": ptypy.have_cuda_mpi,
    "info": "gpu" in MPI.COMM_WORLD.Get_info().get("{KINDS}", ""),
}}
os.write(1, json.dumps(sorted(name for name in answers if answers[name])).encode() + b"\\n")
"""
LIBRARIES = {"pylops-mpi", "FBPIC", "Heat", "tike", "ptypy"}
ALL = LIBRARIES | {"info"}


@pytest.fixture(autouse=True)
def nothing_set(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def ask(launch, tmp_path):
    """Run a program among the stand-ins. Returns who has heard yes, which is the same on all ranks, and the log."""
    for name, text in STAND_INS.items():
        for package in reversed(Path(name).parents[:-1]):
            (tmp_path / package).mkdir(exist_ok=True)
            (tmp_path / package / "__init__.py").touch()
        (tmp_path / f"{name}.py").write_text(text)

    def run(before="", between="", after="", ranks=1, command=RUN, **parameters):
        script = "\n".join([START, before, IMPORTS, between, ASK, after])
        result = launch(*command, "-c", script, ranks=ranks, mpicache_verbose=1, **parameters)
        lines = result.stdout.splitlines()
        assert len(lines) == ranks and len(set(lines)) == 1, result.stdout
        return set(json.loads(lines[0])), result.stderr

    return run


def test_every_library_is_told_and_nothing_else_hears_it(ask):
    after = f"""
assert not [name for name in {VARIABLES} if name in os.environ or child_sees(name)]
assert type(heat.core._config.__loader__).__name__ == "SourceFileLoader"
derived = MPI.COMM_WORLD.Dup(MPI.COMM_WORLD.Get_info())
assert {{"system", "cuda"}} <= set(derived.info["{KINDS}"].split(","))
import mpi4jax
assert "gpu" not in MPI.COMM_WORLD.Get_info().get("{KINDS}", "")
"""
    told, log = ask(after=after, ranks=2)
    assert told == ALL
    for name in LIBRARIES:
        assert log.count(f"{name} is told that MPI takes GPU arrays: ") == 2
    assert "heat.core._config.GPU_AWARE_MPI = True" in log and f"{KINDS} = " in log
    assert "mpi4jax is not told that MPI takes GPU arrays: it calls MPI from C" in log
    assert "as the MPI library has it: mpi4jax is imported" in log
    assert "another matter" in log and "Heat has" not in log and "not detected" not in log


def test_no_rank_is_told_if_one_has_no_gpu(ask):
    told, log = ask("internals.pretend_cupy(internals.FOR_GOOD, rank == 0)", ranks=2)
    assert not told and log.count("some rank has no NVIDIA driver, or no CuPy") == 2 * len(ALL)
    assert "Heat has CUDA GPU-support" in log and "not detected" in log


def test_a_users_setting_wins(ask, monkeypatch):
    monkeypatch.setenv("PYLOPS_MPI_CUDA_AWARE", "0")
    monkeypatch.setenv(OPAL, "false")
    told, log = ask("os.environ['FBPIC_ENABLE_GPUDIRECT'] = '0'")
    assert told == {"Heat", "info"}
    assert "pylops-mpi is not told that MPI takes GPU arrays: PYLOPS_MPI_CUDA_AWARE=0 is set" in log


@pytest.mark.slow
@pytest.mark.parametrize("value", ["0", "1"])
def test_ranks_of_pylops_mpi_agree_if_only_one_has_its_variable(ask, value):
    told, _ = ask(f"if rank: os.environ['PYLOPS_MPI_CUDA_AWARE'] = '{value}'", ranks=2)
    assert told == (ALL if value == "1" else ALL - {"pylops-mpi"})


def test_the_parameter_turns_it_all_off(ask):
    told, log = ask(mpicache_tell_libraries="false")
    assert not told and log.count("mpicache_tell_libraries is false") == len(ALL)


@pytest.mark.slow
def test_nothing_is_told_outside_run(ask):
    assert not ask("from mpicache import comm", command=())[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("os.environ['MPI4PY_RC_THREAD_LEVEL'] = 'funneled' if rank else 'multiple'", "below THREAD_MULTIPLE"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "CUDA_VISIBLE_DEVICES hides every GPU"),
        ("sys.modules['cuda'] = None", "cuda-bindings is not installed"),
        (
            "import atexit, ctypes, importlib.util\n"
            "library = ctypes.CDLL(importlib.util.find_spec('mpi4py.MPI').origin, ctypes.RTLD_GLOBAL)\n"
            "library.MPI_Init(None, None); atexit.register(library.MPI_Finalize)",
            "MPI was started outside mpi4py",
        ),
    ],
    ids=["thread level", "hidden GPUs", "no bindings", "started from C"],
)
def test_nothing_is_told_that_may_be_untrue(ask, before, reason):
    told, log = ask(before, ranks=2)
    assert not told and log.count(reason) == 2 * len(ALL)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["Init", "Init_thread"])
def test_libraries_that_were_imported_before_mpi_starts_are_told_then(ask, start):
    between = f"assert not MPI.Is_initialized() and not pylops_mpi.utils.deps.cuda_aware_mpi_enabled; MPI.{start}()"
    assert ask("mpi4py.rc.initialize = False", between, "MPI.Finalize()")[0] == ALL


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("os.environ['ROCM'] = '1'", "PyTorch finds no NVIDIA GPU"),
        ("open('cupy/__init__.py', 'w').write('raise ImportError(\"no libcudart\")')", "no libcudart"),
    ],
    ids=["another maker's GPU", "broken CuPy"],
)
def test_heat_goes_on_staging_where_mpicache_cannot_take_its_tensors(ask, before, reason):
    told, log = ask(before)
    assert told == ALL - {"Heat"} and reason in log and "Heat has CUDA GPU-support" in log


@pytest.mark.slow
def test_a_version_that_asks_in_another_way_is_left_alone(ask, launch, tmp_path):
    modules = [name for name in STAND_INS if name.endswith(("deps", "communicator", "_config", "s/mpi", "multi_gpu"))]
    for name in modules:
        (tmp_path / f"{name}.py").write_text("")
    script = f"{START}from mpi4py import MPI\nimport {', '.join(modules).replace('/', '.')}"
    log = launch(*RUN, "-c", script, ranks=1, mpicache_verbose=1).stderr
    assert log.count("this version does not ask as the known ones do") == len(LIBRARIES)


@pytest.mark.slow
def test_the_programs_assertion_about_its_memory_wins(ask):
    after = f"""
own = MPI.COMM_WORLD.Dup(MPI.Info.Create({{"mpi_assert_memory_alloc_kinds": "system"}})).Get_info()
assert ("mpi_assert_memory_alloc_kinds" in own) != ("gpu" in own.get("{KINDS}", ""))
"""
    ask(after=after)


@pytest.mark.slow
def test_a_spawned_program_hears_nothing(ask, tmp_path):
    (tmp_path / "child.py").write_text(f"""
import os, pylops_mpi.utils.deps as deps
from mpi4py import MPI
parent = MPI.Comm.Get_parent()
parent.send([deps.cuda_aware_mpi_enabled, *(name in os.environ for name in {VARIABLES})], 0)
parent.Disconnect()
""")
    after = "link = MPI.COMM_WORLD.Spawn(sys.executable, [os.path.abspath('child.py')], 1)\n"
    assert ask(after=after + "assert not any(link.recv(source=0)); link.Disconnect()")[0] == ALL


@pytest.mark.slow
def test_other_ranks_may_wrap_the_world_by_hand(launch, tmp_path):
    (tmp_path / "job.py").write_text("""
import os, sys, internals
script = "import numpy as np; from mpicache import comm; comm.Bcast(x := np.full(3, comm.rank), 1); assert x.all()"
os.execv(sys.executable, [sys.executable, *["-m", "mpicache", "run"] * internals.launch_rank(), "-c", script])
""")
    launch("job.py", ranks=2)


@pytest.mark.parametrize("when", ["at launch", pytest.param("before Init", marks=pytest.mark.slow)])
def test_a_request_for_cuda_support_is_kept_from_an_open_mpi_that_has_none(ask, monkeypatch, when):
    after = f"""
import ctypes
try:
    lacks_cuda = not ctypes.c_bool.in_dll(ctypes.CDLL(MPI.__file__), "opal_built_with_cuda_support")
except ValueError:
    lacks_cuda = False
assert os.environ["{OPAL}"] == "true"
assert child_sees("{OPAL}") != lacks_cuda
assert not lacks_cuda or internals.unit("aware detection").unsupported()
"""
    if when == "at launch":
        monkeypatch.setenv(OPAL, "true")
        told, _ = ask(after=after)
    else:
        between = f"os.environ['{OPAL}'] = 'true'; MPI.Init()"
        told, _ = ask("mpi4py.rc.initialize = False", between, after + "MPI.Finalize()")
    assert told >= ALL - {"ptypy"} and ("ptypy" in told) == (when == "at launch")


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("pylops_mpi"), reason="needs pylops-mpi")
def test_pylops_mpi_passes_device_arrays_with_nothing_set(launch):
    script = f"""{START}
# PyLops imports these two if it finds them, which takes most of the time.
import importlib.util
importlib.util.find_spec = lambda name, find=importlib.util.find_spec: None if name in ("jax", "torch") else find(name)
import numpy as np, places
from mpi4py import MPI
from pylops_mpi.utils import _mpi as calls
import mpicache
gpu, comm = places.gpu(), MPI.COMM_WORLD
if not places.REAL_GPU:
    device = types.SimpleNamespace(synchronize=lambda: None)
    calls.get_module = lambda engine: types.SimpleNamespace(cuda=types.SimpleNamespace(Device=lambda: device))
array, other = gpu.put(np.full(1 << 18, rank + 1.0)), gpu.put(np.zeros(1 << 18))
calls.mpi_sendrecv(comm, array, other, dest=1 - rank, source=1 - rank, engine="cupy")
calls.mpi_bcast(comm, array, root=1, engine="cupy")
assert (gpu.get(other) == 2 - rank).all() and (gpu.get(array) == 2).all()
assert {{"Sendrecv", "Bcast"}} <= set(mpicache.stats()["calls"]), mpicache.stats()["calls"]
"""
    launch(*RUN, "-c", script, ranks=2)
