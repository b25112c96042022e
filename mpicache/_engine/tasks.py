"""Work that ends after the call that started it has returned.

MPI.Request.Waitall and its kin call nothing of ours, so an operation is a generalized request, which a thread
completes. A caller that waits through our own Wait or Test does the work itself, and saves the handover.
"""

import contextlib
import os
import queue
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self

from mpi4py import MPI

from .._control import abort
from .._control.monitor import POLLS_BEFORE_YIELD
from .._device.base import Event
from .._device.cuda.driver import beside_captures
from .._runtime import threads
from .._runtime.shutdown import outlive_python
from . import grequests

# The polling thread sleeps for an eighth of the time since anything last happened, within these seconds.
_SHORTEST_NAP, _LONGEST_NAP = 1e-5, 2e-3
# mpi4py's generalized requests are faster than ours, but can deadlock if the library calls back under its lock.
_MAY_LOCK_IN_CALLBACKS = MPI.get_vendor()[0] != "Open MPI"


class Operation(ABC):
    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        """MPI reports it, unless a caller takes it first."""
        self.keep: object = None
        """Held until the work has ended."""
        self._suits_shutdown = ours = _MAY_LOCK_IN_CALLBACKS or sys.is_finalizing()
        self.request = (
            grequests.start(self._query, self.cancel) if ours else MPI.Grequest.Start(self._query, None, self.cancel)
        )
        """For completing it. Users get a copy of the handle."""
        self._status: MPI.Status | None = None
        self._followers: list[Callable[[Operation], None]] = []
        self._cancel_wanted = self.is_ignored = False

    @abstractmethod
    def poll(self) -> None:
        """Do what can be done without waiting."""

    @abstractmethod
    def wait(self) -> None:
        """Return when it is done."""

    def renew_for_shutdown(self) -> None:
        """Replace a `request` of mpi4py's, which fails once Python has begun to shut down."""
        if not self._suits_shutdown:
            self._suits_shutdown, self.request = True, grequests.start(self._query, self.cancel)
            if self.done:
                self.request.Complete()

    def cancel(self, completed: bool = False) -> None:
        """The library may call this with its own locks held, so the next poll acts on it."""
        self._cancel_wanted = True

    def ignore(self) -> None:
        """Nobody will ask how it ended."""
        self.is_ignored = True
        MPI.Request(self.request).Free()

    def _finish(self) -> None:
        self.keep = None
        # If the program has freed it, the library now makes the last callback, which fails at shutdown.
        try:
            self.request.Complete()
        except MPI.Exception:
            if not sys.is_finalizing():
                raise
        self.done = True
        if self._followers:
            self._tell_follower()

    def then(self, follower: Callable[["Operation"], None]) -> None:
        """Have it called once, when the work has ended, or now if it has."""
        self._followers.append(follower)
        if self.done:
            self._tell_follower()

    def _tell_follower(self) -> None:
        try:
            follower = self._followers.pop()
        except IndexError:
            return
        follower(self)

    def _query(self, status: MPI.Status) -> None:
        if (ours := self._status) is not None:
            status.Set_cancelled(ours.Is_cancelled())
            if not ours.Is_cancelled():
                status.source, status.tag = ours.source, ours.tag
                status.Set_elements(MPI.BYTE, max(0, ours.Get_elements(MPI.BYTE)))
        if self.error is not None and not self.is_ignored:
            abort.note_raised(self.error)
            raise self.error


CALLBACKS = (Operation._query.__code__, Operation.cancel.__code__, *grequests.CALLBACKS)
"""What the library calls."""


class Watched(Operation):
    """The library's own requests, then `end` with the status of the first, then `close` come what may."""

    def __init__(
        self,
        requests: Sequence[MPI.Request],
        end: Callable[[MPI.Status], None] | None = None,
        close: Callable[[], None] | None = None,
        ready: Sequence[Event] = (),
        cancellable: bool = False,
    ) -> None:
        """`end` also waits for the events in `ready`."""
        super().__init__()
        self._requests = list(requests)
        self._end, self._close, self._ready, self._cancellable = end, close, ready, cancellable
        self._status = MPI.Status()
        self._lock = threading.Lock()

    def watch(self, keep: object) -> Self:
        """Have the thread see it through."""
        self.keep = keep
        self.poll()
        if not self.done:
            poller.add(self)
        return self

    def poll(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            if not self.done and self._arrived():
                with beside_captures():
                    if self._may_end():
                        self._conclude()
        finally:
            self._lock.release()

    def wait(self) -> None:
        polls = 0
        while not self.done:
            if self._lock.locked():
                # Sleep, and leave the core to the thread that is at it.
                with self._lock:
                    pass
            self.poll()
            polls += 1
            if polls > POLLS_BEFORE_YIELD:
                os.sched_yield()
        poller.forget(self)

    def _arrived(self) -> bool:
        requests = self._requests
        if self._cancel_wanted and self._cancellable:
            self._cancellable = False
            for request in requests:
                # A cancellation is allowed to fail.
                with contextlib.suppress(MPI.Exception):
                    request.Cancel()
        while requests:
            try:
                if not requests[-1].Test(self._status):
                    return False
            except MPI.Exception as error:
                self.error = error
            requests.pop()
        return True

    def _may_end(self) -> bool:
        try:
            return all(event.done for event in self._ready)
        except Exception as error:
            self.error = error
            return True

    def _conclude(self) -> None:
        assert self._status is not None
        try:
            try:
                if self._end and self.error is None and not (self._cancel_wanted and self._status.Is_cancelled()):
                    self._end(self._status)
            finally:
                if self._close:
                    self._close()
        except BaseException as error:
            self.error = error
        self._end, self._close, self._ready = None, None, ()
        self._finish()


class _Poller:
    """Sleeps between polls: a thread that spun would take the interpreter's lock from the user's at every turn."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = False
        self._watched: dict[Watched, None] = {}
        self._arrivals: queue.SimpleQueue[None] = queue.SimpleQueue()

    def add(self, operation: Watched) -> None:
        with self._lock:
            self._watched[operation] = None
            if running := self._running or threads.spawn(self._run, polls=True):
                self._running = True
                self._arrivals.put(None)
        if not running:
            self._poll()

    def forget(self, operation: Watched) -> None:
        """It has ended. If it was the only one, the thread need not wake."""
        # At shutdown a thread may have ended with the lock.
        if self._running and not sys.is_finalizing():
            with self._lock:
                self._watched.pop(operation, None)
                if not self._watched and threads.withdraw(self._run):
                    self._running = False
                    self._arrivals = queue.SimpleQueue()

    def poll_if_unattended(self) -> bool:
        """Whether operations remain that no thread of ours is polling."""
        if self._running or not self._watched:
            return False
        self._poll()
        return bool(self._watched)

    def _poll(self) -> bool:
        """Whether any has ended."""
        before = self._watched.copy()
        for operation in before:
            operation.poll()
            if operation.done:
                self._watched.pop(operation, None)
        return any(operation.done for operation in before)

    def _run(self) -> None:
        last_change = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                self._arrivals.get(timeout=min(_LONGEST_NAP, max(_SHORTEST_NAP, (time.monotonic() - last_change) / 8)))
                last_change = time.monotonic()
                while True:
                    self._arrivals.get_nowait()
            if threads.library_gpu:
                threads.adopt()
            # A CUDA-aware library calls CUDA while it is polled.
            with beside_captures():
                if self._poll():
                    last_change = time.monotonic()
            with self._lock:
                if threads.stopping or not self._watched:
                    self._running = False
                    return


poller = _Poller()
outlive_python(poller)


class Queued(Operation):
    """A function that blocks, run in its turn."""

    def __init__(self, backlog: "Backlog", work: Callable[[], None]) -> None:
        super().__init__()
        self._backlog = backlog
        self._work: Callable[[], None] | None = work
        # As an event, at a tenth of the cost.
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def poll(self) -> None:
        """Only the thread can do anything, so give it the core."""
        self.run_if_unattended()
        os.sched_yield()

    def run_if_unattended(self) -> None:
        """For one whose thread was recalled. That waits for the other ranks."""
        if not (self._backlog.has_thread or self.done):
            self._backlog.run_through(self)

    def wait(self) -> None:
        self._backlog.run_through(self)
        with self._unfinished:
            pass

    def run(self) -> None:
        work, self._work = self._work, None
        try:
            assert work is not None
            with beside_captures():
                work()
        except threads.Recalled:
            self._work = work
            raise
        except BaseException as error:
            self.error = error
        self._finish()
        self._unfinished.release()


class Backlog:
    """One communicator's nonblocking collectives, which run one at a time in the order of the calls."""

    def __init__(self) -> None:
        self.pending: deque[Queued] = deque()
        self._turn = threading.Lock()
        self._lock = threading.Lock()
        self.has_thread = False

    def add(self, work: Callable[[], None], keep: object) -> Queued | None:
        """None, with nothing queued, if there is no thread for it."""
        with self._lock:
            if not (self.has_thread or threads.spawn(self._serve)):
                return None
            self.has_thread = True
            operation = Queued(self, work)
            operation.keep = keep
            self.pending.append(operation)
        return operation

    def add_or_run(self, work: Callable[[], None], keep: object) -> Queued:
        """With no thread it is run now, which waits for the other ranks."""
        if (operation := self.add(work, keep)) is None:
            self.drain()
            (operation := Queued(self, work)).run()
        return operation

    def drain(self) -> None:
        with contextlib.suppress(IndexError):
            self.pending[-1].wait()

    def run_through(self, last: Queued) -> None:
        """Unless another thread is at it. Waiting for the turn could hang: that thread goes on to later operations,
        which other ranks may start only after hearing from this one."""
        if self._turn.acquire(blocking=False):
            try:
                with self._lock:
                    if self.pending and self.pending[-1] is last and threads.withdraw(self._serve):
                        self.has_thread = False
                while not last.done:
                    self._run_first()
            finally:
                self._turn.release()

    def _run_first(self) -> None:
        self.pending[0].run()
        self.pending.popleft()

    def _serve(self) -> None:
        while True:
            recalled = True
            with self._turn, contextlib.suppress(threads.Recalled):
                if self.pending:
                    self._run_first()
                recalled = False
            with self._lock:
                if recalled or not self.pending:
                    self.has_thread = False
                    return
