"""Following the requests of messages through mpi4py's starts, tests and waits, which alone know how they ended.

The time of such a call is divided equally among the requests in it that are followed.
"""

import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mpi4py import MPI

from ..._diagnostics.counters import Tally
from ..._runtime.patching import patch
from .. import requests as ours
from ..lowercase import counting
from .tallies import Tallies, share

_Function = Callable[..., Any]
_Ended = Iterable[tuple[int, Any]]
"""The positions of the requests that a call has completed, each with the object that it received, or None."""


class Followed:
    """What is counted for a request. A subclass adds to the counts when the request starts or ends."""

    needs_status = False

    def __init__(self, tallies: Tallies, taken: list[Tally] | None, is_persistent: bool = False) -> None:
        """`taken` are the counters that get its time, or None if only its end shows which."""
        self.tallies, self.taken, self.is_persistent = tallies, taken, is_persistent
        self.is_active = not is_persistent
        self.seconds = 0.0
        """The time that no counter has got yet."""

    def start(self) -> None:
        """A persistent request has been started."""

    def end(self, status: MPI.Status, received: Any, before: list[int]) -> list[Tally]:
        """Returns the counters that get its time. `before` are its method's counts before the call that ended it."""
        return self.tallies.of_device_message(before) if self.taken is None else self.taken

    def spend(self, seconds: float, taken: list[Tally] | None = None) -> None:
        self.seconds += seconds
        if taken := taken or self.taken:
            seconds, self.seconds = self.seconds, 0.0
            share(seconds, taken)


class _Thread(threading.local):
    is_inside = False
    """Our requests' methods call mpi4py's, and Startall calls Start."""


_thread = _Thread()
_followed: dict[int, tuple[Followed, object]] = {}
"""By the `id` of the request, as handles are shared and used again. Each has a weak reference that removes it."""
NO_STATUS = MPI.Status()


def follow(request: MPI.Request, followed: Followed) -> None:
    _followed[id(request)] = followed, weakref.ref(request, functools.partial(_followed.pop, id(request)))


def _all(objects: Sequence[Any]) -> _Ended:
    return enumerate(objects)


def _one(index: int, received: Any = None) -> _Ended:
    return [(index, received)] if index >= 0 else []


def _some(indices: Sequence[int] | None, objects: Sequence[Any] | None = None) -> _Ended:
    return zip(indices or (), objects or [None] * len(indices or ()), strict=True)


_ENDED: dict[str, Callable[[Any, int], _Ended]] = {
    "Wait": lambda result, size: _one(0),
    "Test": lambda result, size: _one(0) if result else (),
    "wait": lambda result, size: _one(0, result),
    "test": lambda result, size: _one(0, result[1]) if result[0] else (),
    "Waitall": lambda result, size: _all([None] * size),
    "Testall": lambda result, size: _all([None] * size) if result else (),
    "waitall": lambda result, size: _all(result),
    "testall": lambda result, size: _all(result[1]) if result[0] else (),
    "Waitany": lambda result, size: _one(result),
    "Testany": lambda result, size: _one(result[0]),
    "waitany": lambda result, size: _one(*result),
    "testany": lambda result, size: _one(result[0], result[2]),
    "Waitsome": lambda result, size: _some(result),
    "Testsome": lambda result, size: _some(result),
    "waitsome": lambda result, size: _some(*result),
    "testsome": lambda result, size: _some(*result),
}
"""For each test and wait, how to read its result, given the number of requests."""


def install() -> None:
    for name in _ENDED:
        hook = _on_list if name.endswith(("all", "any", "some")) else _on_one
        patch(MPI.Request, functools.partial(hook, functools.partial(_complete, name)), name)
    patch(MPI.Prequest, functools.partial(_on_one, _start), "Start")
    patch(MPI.Prequest, functools.partial(_on_list, _start), "Startall")
    for name in "Wait", "Test":
        setattr(ours.Request, name, _on_one(functools.partial(_complete, name), getattr(ours.Request, name)))
    ours.Prequest.Start = _on_one(_start, ours.Prequest.Start)  # type: ignore[method-assign]


# These keep what they need in their closures, as a finalizer may run when this module's names are gone.
def _on_one(run: _Function, inner: _Function) -> Any:
    followed, thread, is_finalizing = _followed, _thread, sys.is_finalizing

    @functools.wraps(inner)
    def method(self: MPI.Request, *arguments: Any, **keywords: Any) -> Any:
        if is_finalizing() or id(self) not in followed or thread.is_inside:
            return inner(self, *arguments, **keywords)
        return run([self], functools.partial(inner, self), arguments, keywords)

    return method


def _on_list(run: _Function, inner: _Function) -> Any:
    followed, thread, is_finalizing = _followed, _thread, sys.is_finalizing

    @functools.wraps(inner)
    def method(cls: type, requests: Any, *arguments: Any, **keywords: Any) -> Any:
        # An iterator, which mpi4py refuses, would be used up by looking.
        is_list = not is_finalizing() and hasattr(requests, "__len__")
        if not is_list or thread.is_inside or followed.keys().isdisjoint(map(id, requests)):
            return inner(requests, *arguments, **keywords)
        return run([*requests], functools.partial(inner, requests), arguments, keywords)

    return classmethod(method)


def _timed(call: _Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, float]:
    _thread.is_inside, start = True, time.perf_counter()
    try:
        return call(*arguments, **keywords), time.perf_counter() - start
    finally:
        _thread.is_inside = False


def _among(requests: list[Any]) -> dict[int, Followed]:
    return {index: entry[0] for index, request in enumerate(requests) if (entry := _followed.get(id(request)))}


def _start(requests: list[Any], call: _Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    _, seconds = _timed(call, arguments, keywords)
    for each in _among(requests).values():
        each.is_active = True
        each.start()
        each.spend(seconds / len(requests))


def _complete(
    name: str, requests: list[Any], call: _Function, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    active = {index: each for index, each in _among(requests).items() if each.is_active}
    key = "statuses" if name.endswith(("all", "some")) else "status"
    statuses: Any = arguments[0] if arguments else keywords.get(key)
    if statuses is None and any(each.needs_status for each in active.values()):
        statuses = [] if key == "statuses" else MPI.Status()
        arguments = (statuses, *arguments[1:])
        keywords.pop(key, None)
    before = {tallies: tallies.counts() for tallies in {each.tallies for each in active.values()}}
    counting.begin()
    result, seconds = _timed(call, arguments, keywords)
    for followed in active.values():
        followed.spend(seconds / len(active))
    for position, (index, received) in enumerate(_ENDED[name](result, len(requests))):
        if each := active.get(index):
            given = () if statuses is None else [statuses] if key == "status" else statuses[position : position + 1]
            status = given[0] if given else NO_STATUS
            each.is_active = False
            each.spend(0.0, each.end(status, received, before[each.tallies]))
            if not each.is_persistent:
                _followed.pop(id(requests[index]), None)
    return result
