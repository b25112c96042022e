"""The libraries that are known to ask whether MPI takes GPU arrays, or to pass mpi4py by. See docs/libraries.md."""

import sys
from dataclasses import dataclass

OPEN_MPI_SWITCH = "OMPI_MCA_opal_cuda_support"


@dataclass(frozen=True)
class Library:
    """A library that uses MPI, and how it learns that MPI takes GPU arrays."""

    name: str
    module: str
    """The name under which it is imported."""
    switch: str | None = None
    """What a user sets by hand to have it pass GPU arrays. None if it needs nothing, or must not be told."""
    bypasses: bool = False
    """Whether it calls MPI from C, where mpicache sees nothing."""
    asks_in: str | None = None
    """The module that asks, if `mpicache run` puts the answer there."""
    flag: str = ""
    """The attribute of that module that holds the answer."""
    variables: tuple[str, ...] = ()
    """Those of the environment by which a user gives the answer."""
    complaint: str | None = None
    """The start of the warning that the module gives as it loads, if it hears no."""
    steers: bool = False
    """Whether ranks that have different answers make different calls."""


LIBRARIES = (
    Library(
        "pylops-mpi",
        "pylops_mpi",
        "PYLOPS_MPI_CUDA_AWARE=1",
        asks_in="pylops_mpi.utils.deps",
        flag="cuda_aware_mpi_enabled",
        variables=("PYLOPS_MPI_CUDA_AWARE",),
        steers=True,
    ),
    Library(
        "FBPIC",
        "fbpic",
        "FBPIC_ENABLE_GPUDIRECT=1",
        asks_in="fbpic.boundaries.boundary_communicator",
        flag="gpudirect_enabled",
        variables=("FBPIC_ENABLE_GPUDIRECT",),
    ),
    Library(
        "Heat",
        "heat",
        "heat.core.communication.GPU_AWARE_MPI = True",
        asks_in="heat.core._config",
        flag="GPU_AWARE_MPI",
        complaint="Heat has CUDA GPU-support",
    ),
    Library(
        "tike",
        "tike",
        f"{OPEN_MPI_SWITCH}=true",
        asks_in="tike.communicators.mpi",
        flag="MPIComm._use_opal",
        variables=(OPEN_MPI_SWITCH,),
    ),
    Library(
        "ptypy",
        "ptypy",
        f"{OPEN_MPI_SWITCH}=true",
        asks_in="ptypy.accelerate.cuda_cupy.multi_gpu",
        flag="have_cuda_mpi",
        variables=(OPEN_MPI_SWITCH, "PTYPY_USE_MPI"),
    ),
    # It asks a communicator for mpi_memory_alloc_kinds. A yes only permits this backend.
    Library("quatrex", "quatrex", '"device_mpi" as the backends in its comm configuration'),
    # With mpi-type = cuda-aware it passes device memory as NumPy arrays, which mpicache takes for host memory.
    Library("PyFR", "pyfr"),
    Library("mpi4jax", "mpi4jax", bypasses=True),
    Library("numba-mpi", "numba_mpi", bypasses=True),
    Library("petsc4py", "petsc4py", bypasses=True),
    Library("Devito", "devito", bypasses=True),
    Library("GPAW", "gpaw", bypasses=True),
)

may_be_told: set[str] = set()
"""The names of the libraries for which this rank agrees to a yes. `mpicache run` fills it, and set-up compares it."""


def imported() -> list[Library]:
    """The known libraries that this process has imported."""
    return [library for library in LIBRARIES if library.module in sys.modules]
