"""Work that ends after the call that started it has returned.

MPI.Request.Waitall and its kin call nothing of ours, so a task is a generalized request, which a thread
completes. A caller that waits through our own Wait or Test does the work itself, and saves the handover.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable

from mpi4py import MPI

from .._control import abort
from . import grequests

# mpi4py's generalized requests are faster than ours, but can deadlock if the library calls back under its lock.
_MAY_LOCK_IN_CALLBACKS = MPI.get_vendor()[0] != "Open MPI"


class Task(ABC):
    """The work behind one request. It owns the buffers until that has ended."""

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        """MPI reports it, unless a caller takes it first."""
        self._suits_shutdown = ours = _MAY_LOCK_IN_CALLBACKS or sys.is_finalizing()
        self.request = (
            grequests.start(self._query, self.cancel) if ours else MPI.Grequest.Start(self._query, None, self.cancel)
        )
        """For completing it. Users get a copy of the handle."""
        self._status: MPI.Status | None = None
        self._followers: list[Callable[[Task], None]] = []
        self._cancel_wanted = self.is_ignored = False

    @abstractmethod
    def test(self) -> bool:
        """Do what can be done without waiting, and return whether it is done."""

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
        """Ask for cancellation. The library may call this with its own locks held, so the next `test` acts on it."""
        self._cancel_wanted = True

    def ignore(self) -> None:
        """Nobody will ask how it ended."""
        self.is_ignored = True
        MPI.Request(self.request).Free()

    def _finish(self) -> None:
        # If the program has freed it, the library now makes the last callback, which fails at shutdown.
        try:
            self.request.Complete()
        except MPI.Exception:
            if not sys.is_finalizing():
                raise
        self.done = True
        if self._followers:
            self._tell_follower()

    def then(self, follower: Callable[["Task"], None]) -> None:
        """Have `follower` called once, when the work has ended, or now if it has."""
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


CALLBACKS = (Task._query.__code__, Task.cancel.__code__, *grequests.CALLBACKS)
"""What the library calls."""
