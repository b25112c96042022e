"""Finishing requests when no thread of ours can: at exit, inside MPI_Finalize, or if the process may start none.

mpi4py's functions that test or wait then poll our operations first. They do so only once that is needed.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from mpi4py import MPI

from .._engine import tasks
from .._runtime import threads
from .finalizers import names_are_gone
from .patches import amend

_Outcome = Callable[[Any], tuple[bool, Any]]

_NULL = MPI.REQUEST_NULL.handle
_OF_LISTS = ("all", "any", "some")
_TESTS = (
    *("Cancel", "cancel"),
    *("Test", "Testall", "Testany", "Testsome", "Get_status", "Get_status_all", "Get_status_any", "Get_status_some"),
    *("test", "testall", "testany", "testsome", "get_status", "get_status_all", "get_status_any", "get_status_some"),
)
_WAITS: dict[str, tuple[str, _Outcome]] = {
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

natives: dict[str, Callable[..., Any]] = {name: getattr(MPI.Request, name) for name in (*_WAITS, *_TESTS)}
"""What the wrappers of the class methods call. Those are there from the start, as a program may bind them to names."""


def stop_threads_before_finalize() -> None:
    native, is_finalizing = MPI.Finalize, sys.is_finalizing

    @functools.wraps(native)
    def finalize() -> None:
        if not is_finalizing():
            threads.finalize()
        native()

    MPI.Finalize = finalize


@functools.cache
def install() -> None:
    waits = {name: _waiting(natives[name], natives[test], outcome) for name, (test, outcome) in _WAITS.items()}
    replace(waits | {name: _polling(natives[name]) for name in _TESTS})


def replace(functions: dict[str, Callable[..., Any]]) -> None:
    """Some of `natives`, for every request from now on."""
    natives.update(functions)
    for name, function in functions.items():
        if not name.endswith(_OF_LISTS):
            amend(MPI.Request, name, function)


def _forwarding(name: str) -> Any:
    functions = natives

    @functools.wraps(functions[name])
    def test(cls: type, *arguments: Any, **keywords: Any) -> Any:
        return functions[name](*arguments, **keywords)

    return classmethod(test)


def take_handle(request: MPI.Request, source: MPI.Request) -> None:
    ctypes.memmove(MPI._addressof(request), MPI._addressof(source), MPI._sizeof(source))


def requests_in(*arguments: Any) -> list[MPI.Request]:
    """Among the arguments of a test or a wait."""
    items = (item for each in arguments for item in (each if isinstance(each, Sequence) else [each]))
    return [item for item in items if isinstance(item, MPI.Request)]


def _attend(*arguments: Any) -> None:
    for request in requests_in(*arguments):
        if (operation := getattr(request, "_operation", None)) and request.handle != _NULL:
            if sys.is_finalizing() and not operation.is_ignored:
                operation.renew_for_shutdown()
                take_handle(request, operation.request)
            if type(operation) is tasks.Queued:
                operation.run_if_unattended()


def _polling(native: Callable[..., Any]) -> Callable[..., Any]:
    poll, is_gone = tasks.poller.poll_if_unattended, names_are_gone

    @functools.wraps(native)
    def test(*arguments: Any, **keywords: Any) -> Any:
        if not is_gone():
            _attend(*arguments, *keywords.values())
            poll()
        return native(*arguments, **keywords)

    return test


def _waiting(native: Callable[..., Any], test: Callable[..., Any], outcome: _Outcome) -> Callable[..., Any]:
    poll, is_gone = tasks.poller.poll_if_unattended, names_are_gone

    @functools.wraps(native)
    def wait(*arguments: Any, **keywords: Any) -> Any:
        if not is_gone():
            _attend(*arguments, *keywords.values())
        while not is_gone() and poll():
            done, result = outcome(test(*arguments, **keywords))
            if done:
                return result
        return native(*arguments, **keywords)

    return wait


for _name in _TESTS:
    if _name.endswith(_OF_LISTS):
        amend(MPI.Request, _name, _forwarding(_name))
