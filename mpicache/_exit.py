"""The end of the process: the program's exit handlers, then ours, then Python shuts down, then MPI is finalized."""

import atexit
import ctypes
import os
from collections.abc import Callable

_actions: list[Callable[[], None]] = []


def after_exit_handlers(action: Callable[[], None]) -> None:
    """As atexit.register, but after the program's handlers, whenever those were registered: they may still use us."""
    _actions.append(action)


def outlive_python(owner: object) -> None:
    """Never free `owner`. The library may use the buffers of a pending request until it is finalized."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


class _Last:
    def __del__(self) -> None:
        while _actions:
            _actions.pop()()


# atexit drops its handlers' arguments when it has called them all, and before other threads are stopped.
atexit.register(id, _Last())
os.register_at_fork(after_in_child=_actions.clear)
