"""These tests start whole jobs, as a user does. Run them with plain pytest, not under mpiexec."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def launch(tmp_path):
    """Run Python with these arguments: alone, or on a number of ranks, or on one rank per dict of parameters."""

    def run(*arguments, ranks=0, check=True, path=ROOT, **parameters):
        python = [sys.executable, *map(str, arguments)]
        mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        if isinstance(ranks, list):
            parts = [["-n", "1", "env", *(f"MPICACHE_MCA_{k}={v}" for k, v in each.items()), *python] for each in ranks]
            command = [mpiexec, *[word for part in parts for word in (":", *part)][1:]]
        else:
            command = [mpiexec, "-n", str(ranks), *python] if ranks else python
        inherited = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", str(ROOT))]
        environ = {
            **os.environ,
            **{f"MPICACHE_MCA_{name}": str(value) for name, value in parameters.items()},
            # Jobs run side by side, and Open MPI would bind them all to the same cores, and spin there.
            "OMPI_MCA_mpi_yield_when_idle": "1",
            "OMPI_MCA_hwloc_base_binding_policy": "none",
            "PRTE_MCA_hwloc_default_binding_policy": "none",
            "PYTHONPATH": os.pathsep.join([str(path), str(ROOT / "tests"), *inherited]),
        }
        result = subprocess.run(
            ["timeout", os.environ.get("LIMIT", "120"), *command],
            cwd=tmp_path,
            env=environ,
            capture_output=True,
            text=True,
        )
        assert result.returncode != 124, f"it hung\n{result.stdout}\n{result.stderr}"
        assert not check or result.returncode == 0, result.stderr
        return result

    return run
