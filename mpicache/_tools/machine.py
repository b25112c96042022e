"""What this machine has. Nothing here starts MPI or creates a CUDA context."""

import importlib
import re
from pathlib import Path

from .._device.cuda import driver


def mpi_library() -> str:
    """The names and versions of MPI and mpi4py. Raises ImportError or RuntimeError where mpi4py finds no library."""
    from mpi4py import MPI, __version__

    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}, mpi4py {__version__}"


def gpus() -> tuple[list[str], str | None]:
    """A line about each GPU, and why mpicache cannot use them, if it cannot."""
    try:
        cuda, found = driver.survey()
    except OSError as error:
        return [], str(error)
    lines = [f"{gpu}, driver for CUDA {cuda}" for gpu in found]
    for module, name in (("cupy", "CuPy"), ("cuda.bindings.driver", "cuda-bindings")):
        try:
            importlib.import_module(module)
        except ImportError:
            return lines, f"{name} cannot be imported: install the cuda{cuda.split('.')[0]} extra"
    return lines, None if lines else "the driver sees no GPU"


def cpu() -> str:
    try:
        match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    except OSError:
        match = None
    return match[1] if match else "unknown"
