"""The requests that users get. Their handles are real, so MPI.Request.Waitall and its kin take them."""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

from mpi4py import MPI

from .._calls.arrays import wait_for_named_stream
from .._control import abort
from .._control.monitor import Monitor
from .._diagnostics.counters import clocks
from .._diagnostics.flight_recorder import OUTCOME, Entry, note
from .._engine import completion, persistent
from .._engine.persistent import Restartable
from .._engine.tasks import Operation, Watched
from . import unattended
from .patches import amend

_startall, _free, _wait = MPI.Prequest.Startall, MPI.Request.Free, MPI.Request.Wait
_Collective = tuple[str, Monitor]
"""The name of one that the library runs by itself, which the journal sees only while it is waited for."""


class Request(MPI.Request):
    _operation: Operation | None = None
    _keep: object = None
    _collective: _Collective | None = None
    _is_finalizing = staticmethod(sys.is_finalizing)
    """A finalizer may run when this module's names are gone."""

    def Wait(self, status: MPI.Status | None = None) -> Literal[True]:
        if (collective := self._collective) is None or self._is_finalizing() or self.handle == _NULL:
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
        operation = self._pending()
        if operation is None:
            super().Wait(status)
            self._keep = None
            return True
        operation.wait()
        # Through MPI, an exception of ours would arrive as a mere error code.
        error, operation.error = operation.error, None
        # Freeing it saves the library's call back for the status. At shutdown Wait has to renew it first.
        _free(self) if status is None and not self._is_finalizing() else super().Wait(status)
        if error is not None:
            abort.note_raised(error)
            raise error
        return True

    def Test(self, status: MPI.Status | None = None) -> bool:
        operation = self._pending()
        if operation is None:
            if done := super().Test(status):
                self._keep = None
            return done
        if not operation.done:
            operation.poll()
        return operation.done and self.Wait(status)

    def Cancel(self) -> None:
        # Not through the library, which may hold its lock while its callback waits for the GIL.
        if operation := self._pending():
            operation.cancel()
            operation.poll()
        else:
            super().Cancel()

    def cancel(self) -> None:
        self.Cancel()

    def wait(self, status: MPI.Status | None = None) -> None:
        self.Wait(status)

    def test(self, status: MPI.Status | None = None) -> tuple[bool, None]:
        return self.Test(status), None

    def _pending(self) -> Operation | None:
        return self._operation if self.handle != _NULL else None


class Prequest(Request, MPI.Prequest):
    """Holds the handle of the run in progress. Between runs it is null, which MPI waits for as for an inactive one."""

    _source: Restartable | None = None
    _owners: Sequence[object] = ()

    def Start(self) -> None:
        if self._source is None or self.handle != _NULL:
            raise MPI.Exception(MPI.ERR_REQUEST)
        started = self._start_run(self._source)
        self._operation = started if isinstance(started, Operation) else None
        # The library's own request owns the counts of a v form.
        self._keep = request = started.request if isinstance(started, Operation) else started
        unattended.take_handle(self, request)

    def _start_run(self, source: Restartable) -> MPI.Request | Operation:
        for array in self._owners:
            wait_for_named_stream(array)
        return source.start(self._owners)

    def Free(self) -> None:
        if self._source is None:
            raise MPI.Exception(MPI.ERR_REQUEST)
        if self.handle != _NULL:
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
    _owners: object = None
    """Unlike `_keep`, they outlast a run."""


class _CollectivePrequest(Prequest):
    """A persistent collective that mpicache finishes. Unlike a Prequest it keeps one handle, so copies of it work."""

    _completion: completion.Completion

    @classmethod
    def make(cls) -> "_CollectivePrequest":
        _raise_failures_in_every_wait()
        made = completion.Completion()
        request = _by_handle[made.request.handle] = cls(made.request)
        request._completion = made
        return request

    def Start(self) -> None:
        if self._source is None or (self._operation and not self._operation.done):
            raise MPI.Exception(MPI.ERR_REQUEST)
        completion.failed.pop(self.handle, None)
        operation = self._start_run(self._source)
        assert isinstance(operation, Operation)
        self._operation = operation
        self._completion.follow(operation)

    def _wait(self, status: MPI.Status | None) -> Literal[True]:
        if self._operation:
            self._operation.wait()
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
        unattended.take_handle(self, MPI.REQUEST_NULL)
        self._operation = None
        super().Free()

    def __eq__(self, other: object) -> bool:
        return MPI.Request.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return MPI.Request.__ne__(self, other)


_by_handle: dict[int, _CollectivePrequest] = {}


@functools.cache
def _raise_failures_in_every_wait() -> None:
    failed = completion.failed

    def raising(native: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(native)
        def wait(*arguments: Any, **keywords: Any) -> Any:
            result = native(*arguments, **keywords)
            for request in unattended.requests_in(*arguments, *keywords.values()) if failed else ():
                if error := failed.pop(request.handle, None):
                    _wait(request)
                    abort.note_raised(error)
                    raise MPI.Exception(MPI.ERR_OTHER) from error
            return result

        return wait

    unattended.replace({name: raising(native) for name, native in unattended.natives.items()})


_NULL = MPI.REQUEST_NULL.handle
_STARTED_BY_US = frozenset({Prequest, _CollectivePrequest})
OURS = _STARTED_BY_US | {Request, _NativePrequest}


def started(work: MPI.Request | Operation, keep: object, collective: _Collective | None = None) -> MPI.Request:
    """`keep` owns the buffers: mpi4py itself does not hold on to those of a collective."""
    if isinstance(work, Operation):
        request = Request(work.request)
        request._operation = work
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
    request = _CollectivePrequest.make() if persistent.runs_operations(source) else Prequest()
    request._source, request._owners, request._collective = source, keep, collective
    return request


def Startall(cls: Any, requests: list[MPI.Prequest]) -> None:
    """Start a collection of persistent requests."""
    # An iterator, which mpi4py refuses, would be used up by looking.
    if not len(requests) or (not _by_handle and _STARTED_BY_US.isdisjoint(map(type, requests))):
        _startall(requests)
        return
    if not all(isinstance(request, MPI.Prequest) for request in requests):
        raise TypeError("Startall takes persistent requests")
    for request in requests:
        request.Start()


def _watched(name: str) -> Any:
    """The library does the waiting, so the journal cannot tell which of the requests holds it up."""
    natives, is_finalizing, needs_all = unattended.natives, Request._is_finalizing, name.endswith("all")

    @functools.wraps(natives[name])
    def wait(cls: Any, requests: Sequence[Any], *arguments: Any, **keywords: Any) -> Any:
        if is_finalizing():
            return natives[name](requests, *arguments, **keywords)
        entries: dict[Monitor, Entry] = {}
        polled = []
        # An iterator, which mpi4py refuses, would be used up by looking.
        for request in requests if hasattr(requests, "__len__") else ():
            if type(request) in OURS and request.handle != _NULL:
                if needs_all and type(request._operation) is Watched:
                    polled.append(request._operation)
                if request._collective and (monitor := request._collective[1]) not in entries:
                    note(entries.setdefault(monitor, [f"{name} with {request._collective[0]}", None, monitor, None]))
        begun, before = clocks.running and bool(entries) and time.perf_counter(), clocks.collectives
        try:
            # The polling thread would take longer to notice than a small call takes.
            for operation in polled:
                operation.wait()
            return natives[name](requests, *arguments, **keywords)
        finally:
            for entry in entries.values():
                entry[OUTCOME] = "done"
            if begun:
                # A large collective in the list has added its own time.
                clocks.collectives = max(clocks.collectives, before + time.perf_counter() - begun)

    return classmethod(wait)


def _through_the_class(native: Callable[[Any], None], name: str) -> Callable[[Any], None]:
    """As in MPI.Prequest.Start(request), which would pass an override by, and for copies."""
    kinds, originals, kind = _STARTED_BY_US, _by_handle, type

    @functools.wraps(native)
    def method(self: Any) -> None:
        ours = self if kind(self) in kinds else originals.get(self.handle) if originals else None
        if ours is None:
            native(self)
        else:
            getattr(ours, name)()
            unattended.take_handle(self, ours)

    return method


for _cls, _name in (MPI.Prequest, "Start"), (MPI.Request, "Free"), (MPI.Request, "free"):
    amend(_cls, _name, _through_the_class(getattr(_cls, _name), _name))

for _name in ("Waitall", "Waitany", "Waitsome", "waitall", "waitany", "waitsome"):
    amend(MPI.Request, _name, _watched(_name))

# mpi4py's hands the handles straight to the library, and no request can tell that it was started.
amend(MPI.Prequest, "Startall", classmethod(Startall))
