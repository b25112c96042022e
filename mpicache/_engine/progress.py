"""The queue in which a communicator's nonblocking collectives run as blocking ones.

A task arms the timer of a progress thread. A `wait` that comes sooner disarms it, and does the work itself.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable

from .._device.cuda.driver import beside_captures
from .._runtime import threads
from .task import Task


class QueuedTask(Task):
    """A function that blocks, run in its turn. Its closure owns the buffers."""

    def __init__(self, queue: "ProgressQueue", work: Callable[[], None]) -> None:
        super().__init__()
        self._queue = queue
        self._work: Callable[[], None] | None = work
        # As an event, at a tenth of the cost.
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def test(self) -> bool:
        """Only the thread can do anything, so give it the core."""
        self.run_if_unattended()
        os.sched_yield()
        return self.done

    def run_if_unattended(self) -> None:
        """Run a task whose thread was recalled. That waits for the other ranks."""
        if not (self._queue.has_thread or self.done):
            self._queue.run_through(self)

    def wait(self) -> None:
        self._queue.run_through(self)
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


class ProgressQueue:
    """One communicator's nonblocking collectives, which run one at a time in the order of the calls."""

    def __init__(self) -> None:
        self.pending: deque[QueuedTask] = deque()
        self._turn = threading.Lock()
        self._lock = threading.Lock()
        self.has_thread = False

    def add(self, work: Callable[[], None]) -> QueuedTask | None:
        """Queue `work`. Returns None, with nothing queued, if there is no thread for it."""
        with self._lock:
            if not (self.has_thread or threads.spawn(self._serve)):
                return None
            self.has_thread = True
            task = QueuedTask(self, work)
            self.pending.append(task)
        return task

    def add_or_run(self, work: Callable[[], None]) -> QueuedTask:
        """As `add`, but with no thread it is run now, which waits for the other ranks."""
        if (task := self.add(work)) is None:
            self.drain()
            (task := QueuedTask(self, work)).run()
        return task

    def drain(self) -> None:
        if self.pending:
            with contextlib.suppress(IndexError):
                self.pending[-1].wait()

    def run_through(self, last: QueuedTask) -> None:
        """Run the tasks up to `last`, unless another thread is at it. Waiting for the turn could hang: that thread goes
        on to later tasks, which other ranks may start only after hearing from this one."""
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
