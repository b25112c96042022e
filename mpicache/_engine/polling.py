"""Requests of the MPI library's that have copies to follow, and the thread that polls them."""

import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from mpi4py import MPI

from .._calls.call import Call
from .._calls.kinds import NONBLOCKING
from .._control.monitor import POLLS_BEFORE_YIELD
from .._device.base import Event
from .._device.cuda.driver import beside_captures
from .._diagnostics.counters import count_call
from .._runtime import threads
from .._runtime.shutdown import outlive_python
from .._transports.context import Local
from .._transports.staged import single_shot
from . import producers
from .task import Task

# The polling thread sleeps for an eighth of the time since anything last happened, within these seconds.
_SHORTEST_NAP, _LONGEST_NAP = 1e-5, 2e-3
# mpi4py's own. Where threads are missing the patched ones test every other task, each of which would do the same.
_test, _cancel = MPI.Request.Test, MPI.Request.Cancel


class PolledTask(Task):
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
        self._keep: object = None
        self._end, self._close, self._ready, self._cancellable = end, close, ready, cancellable
        self._status = MPI.Status()
        self._lock = threading.Lock()

    def watch(self, keep: object) -> Self:
        """Have the polling thread see it through. `keep` owns its buffers."""
        self._keep = keep
        if not self.test():
            poller.add(self)
        return self

    def test(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return self.done
        try:
            if not self.done and self._arrived():
                with beside_captures():
                    if self._may_end():
                        self._conclude()
        finally:
            self._lock.release()
        return self.done

    def wait(self) -> None:
        polls = 0
        while not self.done:
            if self._lock.locked():
                # Sleep, and leave the core to the thread that is at it.
                with self._lock:
                    pass
            self.test()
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
                    _cancel(request)
        while requests:
            try:
                if not _test(requests[-1], self._status):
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
        self._end, self._close, self._ready, self._keep = None, None, (), None
        self._finish()


class _Poller:
    """The thread that tests every PolledTask. It sleeps in between, or it would take the GIL at every turn."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = False
        self._watched: dict[PolledTask, None] = {}
        self._arrivals: queue.SimpleQueue[None] = queue.SimpleQueue()

    def add(self, task: PolledTask) -> None:
        with self._lock:
            self._watched[task] = None
            if running := self._running or threads.spawn(self._run, polls=True):
                self._running = True
                self._arrivals.put(None)
        if not running:
            self._poll()

    def forget(self, task: PolledTask) -> None:
        """Drop a task that has ended. If it was the only one, the thread need not wake."""
        # At shutdown a thread may have ended with the lock.
        if self._running and not sys.is_finalizing():
            with self._lock:
                self._watched.pop(task, None)
                if not self._watched and threads.withdraw(self._run):
                    self._running = False
                    self._arrivals = queue.SimpleQueue()

    def poll_if_unattended(self) -> bool:
        """Test the tasks if no thread of ours does. Returns whether such tasks remain."""
        if self._running or not self._watched:
            return False
        self._poll()
        return bool(self._watched)

    def _poll(self) -> bool:
        """Test every task, and return whether any has ended."""
        before = self._watched.copy()
        for task in before:
            if task.test():
                self._watched.pop(task, None)
        return any(task.done for task in before)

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


def post(
    local: Local, comm: MPI.Comm, call: Call, keep: object, announce: Callable[[], MPI.Request] | None = None
) -> MPI.Request | PolledTask:
    """Start the library's nonblocking collective. `announce` posts another just before it.

    It is posted at once, as the order of posting is what matches collectives. So it waits for this rank's kernels.
    """
    shot = single_shot.SingleShot(local, comm, call)
    try:
        producers.wait_for(call.send, call.recv, local.settings.sync_device)
        shot.begin()
        earlier = [announce()] if announce else []
        request: MPI.Request = shot.post(NONBLOCKING)
    except BaseException:
        shot.close()
        raise
    count_call(call.label, single_shot.transport(call), call.nbytes)
    return PolledTask([request, *earlier], shot.end, shot.close).watch(keep) if shot.has_an_end or earlier else request
