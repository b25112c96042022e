"""A drop-in mpi4py communicator for GPU arrays, on any MPI build.

The names in ``__all__`` are the whole public interface. Importing this package loads neither NumPy, MPI nor
CUDA: MPI starts when ``comm`` or ``wrap`` is first asked for, CUDA is used only where an array is on a GPU.
"""

import importlib as _importlib
import typing as _typing

from ._errors import Error, MismatchError, OutOfMemoryError, ParameterError

if _typing.TYPE_CHECKING:
    from ._api import empty_cache, stats
    from ._communicator import comm, wrap

__version__ = "0.1.0"
__all__ = [
    "Error",
    "MismatchError",
    "OutOfMemoryError",
    "ParameterError",
    "comm",
    "empty_cache",
    "stats",
    "wrap",
]


def __getattr__(name: str) -> object:
    if name in ("comm", "wrap"):
        # First by itself: under `mpicache run` this import goes on to import ours, which must not be half done.
        _importlib.import_module("mpi4py.MPI")
        home = "._communicator"
    elif name in ("empty_cache", "stats"):
        home = "._api"
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(home, __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
