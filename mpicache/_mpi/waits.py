"""What mpi4py's tests and waits do for our requests, whose own methods they never call.

They finish a task that no thread can: at exit, inside MPI_Finalize, or if the process may start none. They raise the
error of a persistent collective. And the waits on a list keep a collective in the flight recorder.
"""

import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from mpi4py import MPI

from .._control import abort
from .._core import native as core
from .._diagnostics.counters import clocks
from .._diagnostics.flight_recorder import OUTCOME, note
from .._engine import completion
from .._engine.channels.transfers import Followed
from .._engine.polling import PolledTask, poller
from .._engine.progress import QueuedTask
from .._engine.slots import PersistentRun
from .._runtime import threads
from .finalizers import names_are_gone
from .requests import NULL, OURS, take_handle

_Function = Callable[..., Any]
_WAITS: dict[str, tuple[str, Callable[[Any], tuple[bool, Any]]]] = {
    "Wait": ("Test", lambda done: (done, True)),
    "Waitall": ("Testall", lambda done: (done, True)),
    "Waitany": ("Testany", lambda result: (result[1], result[0])),
    "Waitsome": ("Testsome", lambda indices: (indices != [], indices)),
    "wait": ("test", lambda result: result),
    "waitall": ("testall", lambda result: result),
    "waitany": ("testany", lambda result: (result[1], (result[0], result[2]))),
    "waitsome": ("testsome", lambda result: (result[0] != [], result)),
}
"""Each with its test, and what makes of that one's result whether the wait is over and what it returns."""
_FOR_ALL = ("Waitall", "waitall")
_Op, _Exchange = (core.Op, core.Exchange) if core else (None, None)
_WAITED_FOR_HERE = (PolledTask, PersistentRun, Followed, _Op, _Exchange)
_advance_rings: Callable[[], bool] = core.advance_all if core else bool

ON_ONE = ("Wait", "wait", "Test", "test", "Get_status", "get_status", "Cancel", "cancel")
ON_LISTS = tuple(
    verb + which
    for verb in ("Wait", "wait", "Test", "test", "Get_status_", "get_status_")
    for which in ("all", "any", "some")
)
_NATIVE: dict[str, _Function] = {name: getattr(MPI.Request, name) for name in (*ON_ONE, *ON_LISTS)}

for_every_request: list[bool] = []
"""Not empty once a plain copy of a request may need any of this too."""
without_threads: list[bool] = []
"""Not empty once a task may have no thread."""


def _wait_in_turn(tasks: list[Any]) -> None:
    for task in tasks:
        task.wait()


_wait_for_all: Callable[[list[Any]], None] = core.wait_for_all if core else _wait_in_turn


def on_one(native: _Function) -> _Function:
    name, is_gone, polls, failed = native.__name__, names_are_gone, without_threads, completion.failed

    @functools.wraps(native)
    def method(self: MPI.Request, *arguments: Any, **keywords: Any) -> Any:
        if polls and not is_gone():
            return _attend(name, [self], (self, *arguments), keywords)
        result = native(self, *arguments, **keywords)
        if failed and not is_gone():
            _raise_failure([self])
        return result

    return method


def on_list(native: _Function) -> Any:
    # A finalizer may run when this module's names are gone.
    name, waits, always, is_gone = native.__name__, native.__name__ in _WAITS, for_every_request, names_are_gone
    has_none_of_ours, is_finalizing, rings = OURS.isdisjoint, sys.is_finalizing, threads.rings

    @functools.wraps(native)
    def method(cls: type, requests: Sequence[Any], *arguments: Any, **keywords: Any) -> Any:
        # An iterator, which mpi4py refuses, would be used up by looking.
        if not (always or waits or rings) or (is_finalizing() and is_gone()) or not hasattr(requests, "__len__"):
            return native(requests, *arguments, **keywords)
        if (waits or rings) and not (is_finalizing() or has_none_of_ours(map(type, requests))):
            return (_wait_recorded if waits else _attend)(name, requests, (requests, *arguments), keywords)
        return (
            _attend(name, requests, (requests, *arguments), keywords)
            if always
            else native(requests, *arguments, **keywords)
        )

    compiled = core and core.shortcut("on_list", core.Shortcut(name, native, method))
    return classmethod(functools.wraps(native)(compiled) if compiled else method)


def _wait_recorded(name: str, requests: Sequence[Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The library does the waiting, so the record cannot tell which of the requests holds it up."""
    pending = [request for request in requests if type(request) in OURS and request.handle != NULL]
    labels = {each._collective[1]: each._collective[0] for each in reversed(pending) if each._collective}
    entries = [[f"{name} with {label}", None, monitor, None] for monitor, label in labels.items()]
    for entry in entries:
        note(entry)
    has_collective = bool(entries) or any(type(request._task) in (_Op, PersistentRun) for request in pending)
    begun, before = clocks.running and has_collective and time.perf_counter(), clocks.collectives
    try:
        # The polling thread would take longer to notice than a small call takes.
        if name in _FOR_ALL:
            _wait_for_all([request._task for request in pending if type(request._task) in _WAITED_FOR_HERE])
        if for_every_request or (name not in _FOR_ALL and threads.rings):
            return _attend(name, requests, arguments, keywords)
        return _NATIVE[name](*arguments, **keywords)
    finally:
        for entry in entries:
            entry[OUTCOME] = "done"
        if begun:
            # A large collective in the list has added its own time.
            clocks.collectives = max(clocks.collectives, before + time.perf_counter() - begun)


def _attend(name: str, given: Sequence[Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call mpi4py's function, and meanwhile do the work of the threads that are missing."""
    for request in given if without_threads else ():
        if (task := getattr(request, "_task", None)) and request.handle != NULL:
            if sys.is_finalizing() and type(task) not in (_Op, _Exchange) and not task.is_ignored:
                task.renew_for_shutdown()
                take_handle(request, task.request)
            if type(task) is QueuedTask:
                task.run_if_unattended()
    for request in given if threads.rings else ():
        if type(task := getattr(request, "_task", None)) is _Exchange and task:
            task.hurry()
    done = False
    while not done and _advance_rings() | poller.poll_if_unattended() and name in _WAITS:
        test, outcome = _WAITS[name]
        done, result = outcome(_NATIVE[test](*arguments, **keywords))
        os.sched_yield()
    if not done:
        result = _NATIVE[name](*arguments, **keywords)
    if completion.failed:
        _raise_failure(given)
    return result


def _raise_failure(given: Sequence[Any]) -> None:
    for request in given:
        if error := completion.failed.pop(request.handle, None):
            _NATIVE["Wait"](request)
            abort.note_raised(error)
            raise MPI.Exception(MPI.ERR_OTHER) from error
