"""The end of the process: the program's exit handlers, then our steps, then Python shuts down, then MPI."""

import atexit
import ctypes
import enum
import os
from collections.abc import Callable


class Step(enum.IntEnum):
    """What mpicache does at the end, in this order. Within a step, the action that was added last runs first."""

    FAREWELL = enum.auto()
    """PyTorch's process groups tell the other ranks that this one makes no more calls."""
    RINGS = enum.auto()
    """Requests in shared memory get a moment to finish or to be handed to a progress thread. Their threads stop."""
    PROGRESS = enum.auto()
    """Pending requests get a moment to finish, and the progress threads stop."""
    ABORT = enum.auto()
    """The job is aborted if MPI_Finalize would wait for ever."""
    WATCHDOG = enum.auto()
    SESSION = enum.auto()
    """Our own MPI session ends, if the program has no COMM_WORLD. No thread of ours calls MPI any more."""
    STATISTICS = enum.auto()
    STREAMS = enum.auto()
    """Stream-ordered calls finish, as peers' kernels may still use this process's memory."""
    FINALIZERS = enum.auto()
    """mpi4py's surface is made safe for the calls of finalizers."""
    MEMORY = enum.auto()
    """Mappings close while CUDA is still there. Nothing is freed from then on."""
    LOG = enum.auto()


class Schedule:
    """Actions that run once, in the order of their steps. One may be added while they run."""

    def __init__(self) -> None:
        self.actions: list[tuple[Step, Callable[[], object]]] = []

    def add(self, step: Step, action: Callable[[], object]) -> None:
        self.actions.insert(0, (step, action))

    def run(self) -> None:
        while self.actions:
            self.actions.remove(first := min(self.actions, key=lambda each: each[0]))
            first[1]()


def outlive_python(owner: object) -> None:
    """Never free `owner`. The library may use the buffers of a pending request until it is finalized."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


class _Trigger:
    """Runs our steps when it is dropped, as the argument of an exit handler.

    atexit drops its handlers' arguments when it has called them all, and before other threads are stopped.
    """

    def __del__(self) -> None:
        _at_exit.run()


_at_exit = Schedule()
at_exit = _at_exit.add
"""As atexit.register, but after the program's handlers, whenever those were registered: they may still use us."""

atexit.register(id, _Trigger())
os.register_at_fork(after_in_child=_at_exit.actions.clear)
