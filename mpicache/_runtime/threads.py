"""Starting our threads, and the progress threads, which move requests on while the program does something else."""

import contextlib
import ctypes
import functools
import os
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from mpi4py import MPI

from . import world
from .shutdown import Schedule, Step, at_exit


class _Gpu(Protocol):
    """A device that a thread can make its current one."""

    is_host: bool

    def adopt_thread(self) -> None: ...


_NAME = "mpicache"
EXIT_PATIENCE = 2.0  # Seconds, in which a request that the program never waits for can still serve the others.

# A thread is woken by a timer, which `withdraw` can still stop. Woken at once, it would trade the interpreter's
# lock with a caller that has come straight back to wait, at tens of microseconds a time.
_DELAY_NS, _POLLING_DELAY_NS = 30_000, 200_000
_libc = ctypes.PyDLL(None)

_tasks: deque[Callable[[], None]] = deque()
_lock = threading.Lock()
_idle = threading.Condition(_lock)
_bell = threading.Semaphore(0)  # Stands in for the timer in a process that had no file descriptor left for it.
_threads = 0
busy = 0
"""How many tasks have not ended."""
rings: set[Any] = set()
"""The rings in shared memory that have requests pending."""
_yielded_before = False
library_gpu: _Gpu | None = None
"""One whose memory the MPI library has been given. It may work on that inside any call, so our threads adopt it."""
stopping = False
"""MPI is about to be finalized: a task that could go on for ever must return."""
recalling = False
"""The exit has waited long enough: a task that can be taken up again later must raise Recalled."""
abandoned = False
"""MPI_Finalize has waited long enough: a task that still polls must `park`, and no other starts."""
when_missing: list[Callable[[], None]] = []
"""Called when work may come to be left without a thread."""
_in_finalize = Schedule()


class Recalled(Exception):
    """A thread of ours leaves a call for which other ranks have not come. Whoever waits for it goes on from there."""


def possible() -> bool:
    return _thread_level() == MPI.THREAD_MULTIPLE


def why_not(name: str) -> str:
    level = {MPI.THREAD_SINGLE: "SINGLE", MPI.THREAD_FUNNELED: "FUNNELED"}.get(_thread_level(), "SERIALIZED")
    return (
        f"{name} needs a thread to finish it, and MPI runs at THREAD_{level}. "
        "Leave mpi4py.rc.threads and mpi4py.rc.thread_level at their defaults, or start MPI with "
        "MPI.Init_thread(MPI.THREAD_MULTIPLE), or use the blocking form."
    )


def start(name: str, function: Callable[..., None], *arguments: Any) -> threading.Thread:
    """Start a thread that does not hold up the exit. Raises RuntimeError if the process may start none."""
    (thread := threading.Thread(target=function, args=arguments, name=name, daemon=True)).start()
    return thread


def spawn(task: Callable[[], None], polls: bool = False) -> bool:
    """Run `task` in a thread that has nothing else to do: tasks wait for other ranks, so none may queue.

    False if there is none to be had. A task that only `polls` can start later.
    """
    global busy, _yielded_before
    # Once Python is shutting down, any other thread ends as soon as it wakes.
    if abandoned or sys.is_finalizing() or not possible():
        return go_without()
    with _lock:
        if busy == _threads and not _add_thread():
            return go_without()
        if not busy:
            _yielded_before = _yield_when_idle()(True)
        busy += 1
        _tasks.append(task)
        if len(_tasks) == 1 or not polls:
            _set_timer(_POLLING_DELAY_NS if polls else _DELAY_NS)
    return True


def _add_thread() -> bool:
    global _threads
    before_finalize(Step.PROGRESS, _stop, _stop_for_good)
    try:
        start(_NAME, _serve, _timer())
    except RuntimeError:
        return False
    _threads += 1
    return True


def go_without() -> bool:
    """Have the program's waits do the work of a thread that is missing. Returns False."""
    for action in when_missing:
        action()
    return False


def withdraw(task: Callable[[], None]) -> bool:
    """Undo `spawn`, unless a thread has taken the task."""
    with _lock:
        if task not in _tasks:
            return False
        _tasks.remove(task)
        if not _tasks:
            _set_timer(0)
        _one_less()
        return True


def in_ours() -> bool:
    return threading.current_thread().name == _NAME


def adopt(device: _Gpu | None = None) -> None:
    """In a progress thread, make `device` the current GPU, or else the library's."""
    if in_ours() and (gpu := device if device and not device.is_host else library_gpu):
        gpu.adopt_thread()


def park() -> None:
    """In a thread of ours, never return. That keeps the buffers of its pending requests alive."""
    if in_ours():
        with _lock:
            _one_less()
        threading.Event().wait()


def leave_bound_core() -> None:
    """In a thread of ours. The launcher binds a rank to one core, on which the user's thread may be spinning."""
    with contextlib.suppress(OSError, AttributeError):
        os.sched_setaffinity(0, os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))


def _serve(timer: int) -> None:
    leave_bound_core()
    while True:
        _bell.acquire() if timer < 0 else os.read(timer, 8)
        with _lock:
            if not _tasks:
                continue
            task = _tasks.popleft()
            if _tasks:
                _set_timer(1)
        task()
        del task
        with _lock:
            _one_less()


def _one_less() -> None:
    global busy
    busy -= 1
    if not busy:
        _yield_when_idle()(_yielded_before)
        if stopping:
            _idle.notify_all()


@functools.cache
def _timer() -> int:
    """The descriptor of the timer that wakes a thread. Negative if there is none."""
    return int(_libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC))


def _set_timer(nanoseconds: int) -> None:
    """Wake a thread after this time. 0 stops the timer."""
    if (timer := _timer()) >= 0:
        _libc.timerfd_settime(timer, 0, struct.pack("4l", 0, 0, 0, nanoseconds), None)
    elif nanoseconds:
        _bell.release()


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
def before_finalize(step: Step, action: Callable[[], None], in_finalize: Callable[[], None] | None = None) -> None:
    """Run `action` at exit, and it or `in_finalize` also if the program calls MPI_Finalize itself."""
    _in_finalize.add(step, in_finalize or action)
    at_exit(step, action)
    if world.exists():
        _watch_finalize()


def stopping_first(native: Callable[[], None]) -> Callable[[], None]:
    """mpi4py's Finalize, with `finalize` before it."""
    is_finalizing = sys.is_finalizing

    @functools.wraps(native)
    def stop_and_finalize() -> None:
        if not is_finalizing():
            finalize()
        native()

    return stop_and_finalize


def finalize() -> None:
    """Run the steps that must precede MPI_Finalize. No thread of ours may call MPI from then on, not even while the
    program's callbacks run inside it."""
    global abandoned
    _in_finalize.run()
    abandoned = True
    go_without()


@functools.cache
def _watch_finalize() -> None:
    # For a call from C, which deletes the attributes of COMM_SELF first. At exit mpi4py calls it when Python has gone.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: finalize()), None)


def _stop() -> None:
    global stopping, recalling
    stopping = True
    with _idle:
        recalling = not _idle.wait_for(lambda: not busy, EXIT_PATIENCE)
        _idle.wait_for(lambda: not busy, EXIT_PATIENCE)
    # A program can run its exit handlers early, and go on.
    stopping = recalling = False


def _stop_for_good() -> None:
    """Stop the threads before MPI_Finalize, after which one that polled MPI would abort the job."""
    global abandoned
    _stop()
    abandoned = True
    _stop()
