"""The libraries that are known to ask whether MPI takes GPU arrays, or to pass mpi4py by. docs/libraries.md has more."""

import sys
from dataclasses import dataclass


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


LIBRARIES = (
    Library("pylops-mpi", "pylops_mpi", "PYLOPS_MPI_CUDA_AWARE=1"),
    Library("FBPIC", "fbpic", "FBPIC_ENABLE_GPUDIRECT=1"),
    Library("Heat", "heat", "heat.core.communication.GPU_AWARE_MPI = True"),
    Library("mpi4jax", "mpi4jax", bypasses=True),
    Library("numba-mpi", "numba_mpi", bypasses=True),
)


def imported() -> list[Library]:
    """The known libraries that this process has imported."""
    return [library for library in LIBRARIES if library.module in sys.modules]
