"""A drop-in mpi4py communicator for GPU arrays, on any MPI build.

The public interface is the names in ``__all__``, and ``TimeoutError``, which there would hide the builtin. Importing
this package loads neither NumPy, MPI nor CUDA: MPI starts when ``comm``, ``wrap``, ``strided`` or ``select_device`` is
first asked for, and CUDA only for a GPU's sake.
"""

import importlib as _importlib
import typing as _typing

from ._diagnostics.flight_recorder import print_last_calls
from ._errors import (
    ClosedError,
    CollectiveError,
    Error,
    MismatchError,
    OutOfMemoryError,
    ParameterError,
    ReentryError,
    UnsupportedError,
)
from ._errors import TimeoutError as TimeoutError

if _typing.TYPE_CHECKING:
    from ._api import empty_cache, stats
    from ._memory.arrays import empty
    from ._memory.managed import to_managed
    from ._memory.scopes import cached, uncached
    from ._memory.workspace import workspace
    from ._mpi import comm, select_device, strided, wrap

__version__ = "0.1.0"
__all__ = [
    "ClosedError",
    "CollectiveError",
    "Error",
    "MismatchError",
    "OutOfMemoryError",
    "ParameterError",
    "ReentryError",
    "UnsupportedError",
    "cached",
    "comm",
    "empty",
    "empty_cache",
    "print_last_calls",
    "select_device",
    "stats",
    "strided",
    "to_managed",
    "uncached",
    "workspace",
    "wrap",
]
_HOMES = {
    "cached": "._memory.scopes",
    "comm": "._mpi",
    "empty": "._memory.arrays",
    "empty_cache": "._api",
    "select_device": "._mpi",
    "stats": "._api",
    "strided": "._mpi",
    "to_managed": "._memory.managed",
    "uncached": "._memory.scopes",
    "workspace": "._memory.workspace",
    "wrap": "._mpi",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] == "._mpi":
        # First by itself: under `mpicache run` this import goes on to import ours, which must not be half done.
        _importlib.import_module("mpi4py.MPI")
    value = globals()[name] = getattr(_importlib.import_module(_HOMES[name], __name__), name)
    _importlib.import_module("._memory.figures", __name__).record_at_exit()
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
