"""The requests that users get. Their handles are real, so MPI.Request.Waitall and its kin take them."""

import ctypes
import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

from mpi4py import MPI

from .._calls.arrays import wait_for_named_stream
from .._control import abort
from .._control.monitor import Monitor
from .._core import native as core
from .._diagnostics.counters import clocks
from .._diagnostics.flight_recorder import OUTCOME, note
from .._engine import completion
from .._engine.channels import messages as in_channel
from .._engine.persistent import Restartable
from .._engine.task import Task
from .._runtime import threads

_free, _wait = MPI.Request.Free, MPI.Request.Wait
_Collective = tuple[str, Monitor]
"""The name and monitor of one that the library runs by itself. It is recorded only while it is waited for."""


class Request(MPI.Request):
    """A request that owns its buffers, and whose own Wait and Test do the work of its task, if it has one."""

    _task: Task | None = None
    _keep: object = None
    _collective: _Collective | None = None
    _is_finalizing = staticmethod(sys.is_finalizing)
    """A finalizer may run when this module's names are gone."""

    def Wait(self, status: MPI.Status | None = None) -> Literal[True]:
        if (collective := self._collective) is None or self._is_finalizing() or self.handle == NULL:
            return self._wait(status)
        note(entry := [f"Wait for {collective[0]}", None, collective[1], None])
        begun = clocks.running and time.perf_counter()
        try:
            return self._wait(status)
        finally:
            entry[OUTCOME] = "done"
            if begun:
                clocks.collectives += time.perf_counter() - begun

    def _wait(self, status: MPI.Status | None) -> Literal[True]:
        task = self._pending()
        if task is None:
            super().Wait(status)
            self._keep = None
            return True
        task.wait()
        # Through MPI, an exception of ours would arrive as a mere error code.
        error, task.error = task.error, None
        # Freeing it saves the library's call back for the status. At shutdown Wait has to renew it first.
        _free(self) if status is None and not self._is_finalizing() else super().Wait(status)
        if error is not None:
            abort.note_raised(error)
            raise error
        return True

    def Test(self, status: MPI.Status | None = None) -> bool:
        task = self._pending()
        if task is None:
            if done := super().Test(status):
                self._keep = None
            return done
        return (task.done or task.test()) and self.Wait(status)

    def Cancel(self) -> None:
        # Not through the library, which may hold its lock while its callback waits for the GIL.
        if task := self._pending():
            task.cancel()
            task.test()
        else:
            super().Cancel()

    def cancel(self) -> None:
        self.Cancel()

    def wait(self, status: MPI.Status | None = None) -> None:
        self.Wait(status)

    def test(self, status: MPI.Status | None = None) -> tuple[bool, None]:
        return self.Test(status), None

    def _pending(self) -> Task | None:
        return self._task if self.handle != NULL else None


class Prequest(Request, MPI.Prequest):
    """A persistent request with the handle of the run in progress. Between runs it is null, as if inactive."""

    _source: Restartable | None = None
    _owners: Sequence[object] = ()

    def Start(self) -> None:
        self._start(False)

    def _start(self, is_idle: bool) -> None:
        if (source := self._source) is None or self.handle != NULL:
            raise MPI.Exception(MPI.ERR_REQUEST)
        if type(source) is in_channel.Persistent and source.is_in_channel:
            wait_for_named_stream(self._owners[0])
            self._task = source.start_as(self, is_idle)
            return
        started = self._start_run(source)
        self._task = started if isinstance(started, Task) else None
        # The library's own request owns the counts of a v form.
        self._keep = request = started.request if isinstance(started, Task) else started
        take_handle(self, request)

    def _start_run(self, source: Restartable) -> MPI.Request | Task:
        for array in self._owners:
            wait_for_named_stream(array)
        return source.start(self._owners)

    def Free(self) -> None:
        if self._source is None:
            raise MPI.Exception(MPI.ERR_REQUEST)
        if self.handle != NULL:
            _free(self)
        source, self._source, self._owners = self._source, None, ()
        source.free()

    def free(self) -> None:
        if self._source is not None and not MPI.Is_finalized():
            self.Free()

    def __bool__(self) -> bool:
        return self._source is not None

    def __eq__(self, other: object) -> bool:
        return self is other if self._source is not None else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return self is not other if self._source is not None else super().__ne__(other)


class _NativePrequest(Request, MPI.Prequest):
    """The library's own persistent collective."""

    _owners: object = None
    """Unlike `_keep`, they outlast a run."""


class _CollectivePrequest(Prequest):
    """A persistent collective that mpicache finishes. Unlike a Prequest it keeps one handle, so copies of it work."""

    _completion: completion.Completion

    @classmethod
    def make(cls) -> "_CollectivePrequest":
        made = completion.Completion()
        request = _by_handle[made.request.handle] = cls(made.request)
        request._completion = made
        return request

    def Start(self) -> None:
        if self._source is None or (self._task and not self._task.done):
            raise MPI.Exception(MPI.ERR_REQUEST)
        completion.failed.pop(self.handle, None)
        task = self._start_run(self._source)
        assert isinstance(task, Task)
        self._task = task
        self._completion.follow(task)

    def _wait(self, status: MPI.Status | None) -> Literal[True]:
        if self._task:
            self._task.wait()
        _wait(self, status)
        if error := completion.failed.pop(self.handle, None):
            abort.note_raised(error)
            raise error
        return True

    def Free(self) -> None:
        if self._source is None:
            raise MPI.Exception(MPI.ERR_REQUEST)
        del _by_handle[self.handle]
        self._completion.free()
        take_handle(self, MPI.REQUEST_NULL)
        self._task = None
        super().Free()

    def __eq__(self, other: object) -> bool:
        return MPI.Request.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return MPI.Request.__ne__(self, other)


_by_handle: dict[int, _CollectivePrequest] = {}
NULL = MPI.REQUEST_NULL.handle
_STARTED_BY_US = frozenset({Prequest, _CollectivePrequest})
OURS = _STARTED_BY_US | {Request, _NativePrequest}


def started(work: MPI.Request | Task, keep: object, collective: _Collective | None = None) -> MPI.Request:
    """The request for a nonblocking call. `keep` owns the buffers: mpi4py does not hold on to a collective's."""
    if isinstance(work, Task):
        request = Request(work.request)
        request._task = work
    else:
        request = Request(work)
        request._keep = keep
    request._collective = collective
    return request


def restartable(
    source: MPI.Prequest | Restartable, keep: Sequence[object], collective: _Collective | None = None
) -> MPI.Prequest:
    if isinstance(source, MPI.Prequest):
        native = _NativePrequest(source)
        native._owners, native._collective = keep, collective
        return native
    request = _CollectivePrequest.make() if source.runs_tasks else Prequest()
    request._source, request._owners, request._collective = source, keep, None if source.is_recorded else collective
    return request


def take_handle(request: MPI.Request, source: MPI.Request) -> None:
    ctypes.memmove(MPI._addressof(request), MPI._addressof(source), MPI._sizeof(source))


def starting_all(native: Callable[[Any], None]) -> Any:
    """A Startall that calls each request's Start, if one is ours."""

    @functools.wraps(native)
    def start_all(cls: type, requests: list[MPI.Prequest]) -> None:
        # An iterator, which mpi4py refuses, would be used up by looking.
        if not len(requests) or (not _by_handle and _STARTED_BY_US.isdisjoint(map(type, requests))):
            for request in requests if core and threads.rings else ():
                core.before_start(request)
            native(requests)
            return
        if not all(isinstance(request, MPI.Prequest) for request in requests):
            raise TypeError("Startall takes persistent requests")
        idle = None
        for request in requests:
            # One wait for the GPU serves all the messages.
            if type(request) is Prequest and type(source := request._source) is in_channel.Persistent:
                request._start(source.device is idle)
                idle = source.device
            else:
                request.Start()

    return classmethod(start_all)


def through_the_class(native: Callable[[Any], None]) -> Callable[[Any], None]:
    """A method that finds our override for a copy, and for a call such as MPI.Prequest.Start(request)."""
    name, kinds, originals, kind = native.__name__, _STARTED_BY_US, _by_handle, type
    before = core and (core.before_start if name == "Start" else core.before_free)

    @functools.wraps(native)
    def method(self: Any) -> None:
        ours = self if kind(self) in kinds else originals.get(self.handle) if originals else None
        if ours is None:
            if before:
                before(self)
            native(self)
        else:
            getattr(ours, name)()
            take_handle(self, ours)

    return method
