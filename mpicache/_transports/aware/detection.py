"""Asking the running MPI library whether it can take device memory."""

import ctypes
import functools
import os
from pathlib import Path

from mpi4py import MPI

from ... import _device
from ..._device.cuda import driver

_MPICH_CUDA = 0  # MPIX_GPU_SUPPORT_CUDA


class _Component(ctypes.Structure):
    """How Open MPI's mca_base_component_t starts."""

    _fields_ = (
        ("version", ctypes.c_int * 3),
        ("project", ctypes.c_char * 16),
        ("project_version", ctypes.c_int * 3),
        ("framework", ctypes.c_char * 32),
        ("framework_version", ctypes.c_int * 3),
        ("name", ctypes.c_char * 64),
    )


@functools.cache
def unsupported() -> str | None:
    """Why the running library cannot take device memory. One that cannot say counts as unable: a trial may crash."""
    if not reports_support():
        return "the MPI library reports no CUDA support"
    layer = open_mpi_layer()
    # Open MPI answers for its own code, whatever the library under it can do.
    if layer == "ucx":
        # UCX tries a peer's handle first, and goes another way if it will not open.
        return None if _ucx_has_cuda() else "the MPI library's UCX has no CUDA transport"
    if layer not in (None, "ob1"):
        return f"Open MPI's pml {layer} is not known to take device memory"
    # The others abort when a peer's handle will not open.
    switch, turned_off = _ipc_switch(layer)
    if turned_off or not _some_gpus_are_hidden():
        return None
    remedy = "let every rank see all of its machine's GPUs" + (f", or set {switch}" if switch else "")
    return f"the MPI library maps peers' memory, but their GPUs may be hidden: {remedy}"


def reports_support() -> bool:
    """Whether the running library says that it has CUDA support, whatever may speak against using it."""
    return _reports_support(ctypes.CDLL(MPI.__file__))


def _some_gpus_are_hidden() -> bool:
    """True under Slurm's --gpus-per-task, for one. A message has no exchange in which to ask what the peer uses."""
    # Slurm's count serves where a container hides the driver's list.
    allotted = os.environ.get("SLURM_GPUS_ON_NODE", "")
    present = max(len(driver.listed_models()), int(allotted) if allotted.isdecimal() else 0)
    return present > 1 and _device.has_gpu() and _device.frontend().count() < present


def _ipc_switch(layer: str | None) -> tuple[str | None, bool]:
    """The setting that keeps this library from mapping peers' device memory, if one is known, and whether it is set."""
    if layer == "ob1":
        name, value = "OMPI_MCA_btl_smcuda_use_cuda_ipc", "0"
        # The parameter can also come from a file, so the library knows better than the environment.
        if (in_force := _open_mpi_integer(name.removeprefix("OMPI_MCA_"))) is not None:
            return f"{name}={value}", not in_force
    elif _is_cray():
        name, value = "MPICH_GPU_IPC_ENABLED", "0"
    elif MPI.get_vendor()[0] == "MPICH":
        # MPIR_CVAR_CH4_IPC_GPU_P2P_THRESHOLD would not do: a buffer that is sent again is mapped whatever its size.
        name, value = "MPIR_CVAR_NOLOCAL", "1"
    else:
        return None, False
    return f"{name}={value}", os.environ.get(name) == value


def _open_mpi_integer(name: str) -> int | None:
    """The value of an MCA parameter of type int. None if no component that is in use has it."""
    symbols, index, value = ctypes.CDLL(MPI.__file__), ctypes.c_int(), ctypes.POINTER(ctypes.c_int)()
    find, read = (getattr(symbols, f"mca_base_var_{verb}", None) for verb in ("find_by_name", "get_value"))
    if not (find and read) or find(name.encode(), ctypes.byref(index)) or read(index, ctypes.byref(value), None, None):
        return None
    return int(value[0])


def _is_cray() -> bool:
    return "CRAY" in MPI.Get_library_version().upper()


@functools.cache
def open_mpi_layer() -> str | None:
    """The name of the pml that Open MPI has chosen. None for another library."""
    if MPI.get_vendor()[0] != "Open MPI":
        return None
    try:
        component = _Component.in_dll(ctypes.CDLL(MPI.__file__), "mca_pml_base_selected_component")
    except ValueError:
        return "unknown"
    return component.name.decode(errors="replace") if component.framework == b"pml" else "unknown"


def _reports_support(symbols: ctypes.CDLL) -> bool:
    if _is_cray():
        return os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1" and _loaded("libmpi_gtl_cuda")
    if query := getattr(symbols, "MPIX_GPU_query_support", None):
        answer = ctypes.c_int()
        return not query(_MPICH_CUDA, ctypes.byref(answer)) and answer.value == 1
    query = getattr(symbols, "MPIX_Query_cuda_support", None)
    if query is None or query() != 1:
        return False
    # Before 5.0 Open MPI says how it was built, even where this parameter has turned the support off.
    if MPI.get_vendor()[0] == "Open MPI" and MPI.get_vendor()[1] < (5,):
        return hasattr(symbols, "opal_cuda_support") and ctypes.c_bool.in_dll(symbols, "opal_cuda_support").value
    return True


def _ucx_has_cuda() -> bool:
    chosen = os.environ.get("UCX_TLS", "all")
    names = set(chosen.removeprefix("^").split(","))
    allowed = not names & {"cuda", "cuda_copy"} if chosen.startswith("^") else names & {"all", "cuda", "cuda_copy"}
    return bool(allowed) and _loaded("libuct_cuda")


def _loaded(name: str) -> bool:
    return name in Path("/proc/self/maps").read_text(errors="replace")
