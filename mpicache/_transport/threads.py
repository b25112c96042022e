"""The threads that move requests on while the user's thread does something else, or spins inside MPI."""

import atexit
import contextlib
import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .._accelerator import Accelerator

_NAME = "mpicache"
_EXIT_PATIENCE = 2.0  # Seconds. Only a collective that some rank never started takes longer.

_tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
_changed = threading.Condition()
_threads = _busy = 0
_yielded_before = False
stopping = False
"""MPI is about to be finalized: a task that could go on for ever must return."""


def possible() -> bool:
    return _thread_level() == MPI.THREAD_MULTIPLE


def why_not(name: str) -> str:
    level = {MPI.THREAD_SINGLE: "SINGLE", MPI.THREAD_FUNNELED: "FUNNELED"}.get(_thread_level(), "SERIALIZED")
    return (
        f"{name} on a device array needs a thread to finish it, and MPI runs at THREAD_{level}. "
        "Leave mpi4py.rc.threads and mpi4py.rc.thread_level at their defaults, or start MPI with "
        "MPI.Init_thread(MPI.THREAD_MULTIPLE), or use the blocking form."
    )


def spawn(task: Callable[[], None]) -> None:
    """Run `task` in a thread that has nothing else to do: tasks wait for other ranks, so none may queue."""
    global _threads, _busy, _yielded_before
    with _changed:
        if _busy == _threads:
            _stop_at_finalize()
            threading.Thread(target=_serve, name=_NAME, daemon=True).start()
            _threads += 1
        if not _busy:
            _yielded_before = _yield_when_idle()(True)
        _busy += 1
    _tasks.put(task)


def adopt(device: Accelerator) -> None:
    """In a thread of ours, make `device` the current one."""
    if threading.current_thread().name == _NAME:
        device.adopt_thread()


def _serve() -> None:
    global _busy
    # The launcher binds a rank to one core, on which the user's thread may be spinning.
    with contextlib.suppress(OSError, AttributeError):
        os.sched_setaffinity(0, os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))
    while True:
        _tasks.get()()
        with _changed:
            _busy -= 1
            if not _busy:
                _yield_when_idle()(_yielded_before)
                _changed.notify_all()


@functools.cache
def _thread_level() -> int:
    return MPI.Query_thread()


@functools.cache
def _yield_when_idle() -> Callable[[bool], bool]:
    """Open MPI's switch for mpi_yield_when_idle, which returns the old value. Without it, a thread that shares its
    core with one that waits inside the library runs only when the scheduler's time slice ends."""
    try:
        switch = ctypes.PyDLL(MPI.__file__).opal_progress_set_yield_when_idle
    except (OSError, AttributeError):
        return bool
    switch.argtypes, switch.restype = [ctypes.c_bool], ctypes.c_bool
    return switch


@functools.cache
def _stop_at_finalize() -> None:
    # MPI_Finalize deletes the attributes of COMM_SELF first. At exit mpi4py calls it when Python has gone.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_stop), None)
    atexit.register(_stop)


def _stop(*unused: Any) -> None:
    global stopping
    stopping = True
    with _changed:
        _changed.wait_for(lambda: not _busy, _EXIT_PATIENCE)
