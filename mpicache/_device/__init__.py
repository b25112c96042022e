"""Allocate, copy, combine, order, and share with another process: on a GPU or on the host."""

import functools
import importlib.util
import sys
import threading
from typing import TYPE_CHECKING

from .._diagnostics import array_libraries
from .._errors import UnsupportedError
from .base import Device
from .cuda import driver
from .host import HOST

if TYPE_CHECKING:
    from .cuda.frontend import Frontend

__all__ = [
    "HOST",
    "Device",
    "frontend",
    "gpu",
    "gpus_possible",
    "has_gpu",
    "locate",
    "note_mpi_started",
    "program_used_gpu",
]

_gpus: dict[int, Device] = {}
_lock = threading.Lock()
_context_is_proof = True
"""Whether a CUDA context can only be the program's, and neither ours nor the MPI library's."""


@functools.cache
def gpu(ordinal: int) -> Device:
    """The back end for one GPU. CuPy is imported when the first is asked for."""
    # Two threads can miss the cache at once, and must get one object.
    if ordinal not in _gpus:
        _note_own_use()
        try:
            from .cuda.device import Cuda
        except ImportError as error:
            raise UnsupportedError(
                f"this array is on a GPU, which needs CuPy and cuda-bindings ({error}). "
                "Install mpicache with its cuda12 or cuda13 extra."
            ) from error
        with _lock:
            if ordinal not in _gpus:
                _gpus[ordinal] = Cuda(ordinal)
    return _gpus[ordinal]


def gpus_possible() -> bool:
    """Whether this process could come to hold device arrays. Starts neither CuPy nor CUDA."""
    # find_spec raises for a stand-in that a program has put in sys.modules.
    return bool(sys.modules.get("cupy") or importlib.util.find_spec("cupy")) and driver.installed()


@functools.cache
def _why_no_gpu() -> str | None:
    try:
        if not driver.survey()[1]:
            return "the NVIDIA driver sees no GPU"
    except OSError as error:
        return str(error)
    return None if gpus_possible() else "CuPy is not installed (see mpicache's cuda12 and cuda13 extras)"


def has_gpu() -> bool:
    """Whether CuPy could make an array here. Starts CUDA."""
    return _why_no_gpu() is None


@functools.cache
def frontend() -> "Frontend":
    """The process's CuPy front end. Raises UnsupportedError if there is no GPU."""
    if reason := _why_no_gpu():
        raise UnsupportedError(f'this memory needs a GPU: {reason}. Only memory="host" works without one.')
    _note_own_use()
    from .cuda.frontend import Frontend

    return Frontend(gpu)


def _note_own_use() -> None:
    global _context_is_proof
    _context_is_proof = _context_is_proof and driver.has_context()


def note_mpi_started() -> None:
    """A CUDA-aware library may have made a context, whatever the program does."""
    global _context_is_proof
    _context_is_proof = _context_is_proof and not driver.has_context()


def program_used_gpu() -> bool:
    """Whether the program has worked on a GPU. Starts neither CUDA nor an array library."""
    return driver.has_context() and (_context_is_proof or array_libraries.any_used_gpu())


def locate(address: int, pinned_too: bool = False) -> Device:
    """The back end whose memory holds `address`.

    With `pinned_too` pinned memory counts as a GPU's. That is for arrays that kernels work on, such as spilled ones.
    """
    ordinal = driver.ordinal_of(address, pinned_too)
    return HOST if ordinal is None else gpu(ordinal)
