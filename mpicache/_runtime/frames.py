"""Telling the frames of a communication call from the program's."""

import sys
from types import FrameType

_ROOT = __name__.partition(".")[0]
_PACKAGES = ("_mpi", "_engine", "_transports", "_control", "_core", "_runtime.threads")
# This module is among them because a second signal can come while `is_ours` is at work on the first.
_IN_A_CALL = (__name__, *(f"{_ROOT}.{name}" for name in _PACKAGES))


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_IN_A_CALL)


def is_in_package(frame: FrameType) -> bool:
    """Whether a frame runs any of mpicache's code. Outside a call, that does not make it `is_ours`."""
    return str(frame.f_globals.get("__name__")).startswith(f"{_ROOT}.")


def caller() -> str:
    """The file and line of the program that is calling."""
    frame = sys._getframe(1)
    while frame.f_back and is_ours(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
