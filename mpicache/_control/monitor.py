"""Waiting for the other ranks of one communicator, and what follows if a rank stops waiting."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from mpi4py import MPI

from .. import _errors
from .._calls.arrays import array_of
from .._diagnostics import flight_recorder, statistics
from .._diagnostics.wording import name_ranks
from .._runtime import threads
from .._runtime.shutdown import outlive_python
from . import abort, missing_ranks, watchdog

_T = TypeVar("_T")
POLLS_BEFORE_YIELD = 16
_GLANCE = 0.02  # Seconds between looks at the clock's limits and at the other ranks' questions.
_numbers = itertools.count(1)


class Monitor:
    """Timeout and abort state of one communicator. Sub-communicators share it, so one abort fails them all.

    It owns the buffers of the call in progress. If that is aborted, requests are still pending and a late rank may
    still write to this one's arrays, so those buffers are never freed.
    """

    def __init__(self, comm: MPI.Comm) -> None:
        self._comm, self._rank, self._size = MPI.Comm(comm), comm.rank, comm.size
        self.name = comm.name.removeprefix("MPI_") or f"communicator {next(_numbers)} (size {comm.size})"
        self.timeout: float | None = None
        self.entry: flight_recorder.Entry = ["a call", None, self, ""]
        """The call that is using `wait`."""
        self.arguments: Sequence[object] = ()
        """The program's arrays or buffer specs in the call in progress."""
        self.owned: list[object] = []
        """The buffers of the MPI requests that the call in progress has posted."""
        self.last_exchange: object = None
        """The buffers of the latest exchange or barrier. Those are too frequent to pay for `own`."""
        self.on_gpu = False
        """A call is waiting for this rank's own kernels."""
        self.may_be_recalled = False
        """A request is in its first exchange, before which it has done nothing that could not be done again."""
        self.failure: _errors.Error | None = None
        """Set once a rank has left a call half way. The ranks are out of step for good."""
        self._by_name = missing_ranks.RollCall() if comm.is_inter else missing_ranks.ByName(self._comm)
        self._by_message: missing_ranks.ByMessage | None = None
        self._lock = threading.RLock()
        watchdog.start()
        abort.watch()

    @property
    def _roll_call(self) -> missing_ranks.RollCall:
        return self._by_message or self._by_name

    def connect(self, private: MPI.Intracomm) -> None:
        with self._lock:
            self._by_name.rest()
            self._by_message = missing_ranks.ByMessage(private)

    def disconnect(self) -> bool:
        """Stop using the private communicator. Returns whether it may be freed."""
        with self._lock:
            last, self._by_message = self._by_message, None
            return not self.failure and (last is None or last.is_silent())

    def close(self) -> None:
        """The user's communicator is about to be freed, which the watchdog's thread may not have seen."""
        with self._lock:
            self._by_name.rest()
            self._by_name, self._comm = missing_ranks.RollCall(), MPI.COMM_NULL

    @contextlib.contextmanager
    def during(self, label: str, *origin: str) -> Iterator[flight_recorder.Entry]:
        """Record a step that will `wait`, but moves none of the program's data."""
        flight_recorder.note(entry := [label, None, self, None, *origin])
        self.entry = entry
        try:
            yield entry
        except BaseException as error:
            entry[flight_recorder.OUTCOME] = type(error).__name__
            if not isinstance(error, Exception):
                self.abort(error)
            raise
        entry[flight_recorder.OUTCOME] = entry[flight_recorder.OUTCOME] or "done"
        # A progress thread may be in a call meanwhile.
        if not self.arguments:
            self.owned.clear()

    def own(self, buffers: _T) -> _T:
        """Keep the buffers of a request until the call ends. Call it before posting: it also does a `check`."""
        self.check()
        self.owned.append(buffers)
        return buffers

    def check(self) -> None:
        """Raise if the communicator has been aborted."""
        if self.failure:
            abort.note_raised(self.failure)
            raise type(self.failure)(f"{self.name} cannot be used any more. Earlier, {self.failure}")

    def wait(
        self, test: Callable[[], bool], entry: flight_recorder.Entry | None = None, is_request: bool = False
    ) -> None:
        """Poll until `test` is true. That keeps the program's requests moving. Yielding lets ranks share cores.

        `entry` is for a call that may wait while a progress thread is in another. An interrupt aborts the communicator,
        unless the call `is_request` that goes on by itself.
        """
        polls = 0
        try:
            while not test():
                polls += 1
                if polls > POLLS_BEFORE_YIELD:
                    self._wait_long(test, entry or self.entry)
                    return
        except threads.Recalled:
            raise
        except BaseException as error:
            if not is_request or isinstance(error, _errors.Error):
                self.abort(error, entry)
            raise

    def listen(self, entry: flight_recorder.Entry, waited: float, limit: float) -> None:
        with self._lock:
            if self._roll_call.listens_at_once or waited >= limit / 10:
                self._roll_call.listen(self._doing(entry))

    def ask(self) -> None:
        with self._lock:
            self._roll_call.ask()

    def rest(self) -> None:
        with self._lock:
            self._roll_call.rest()

    def report(self, entry: flight_recorder.Entry, waited: float, asked: bool = True) -> str:
        """The text that says who is missing from a call, some time after `ask`."""
        with self._lock:
            answers = self._roll_call.answers() if asked else "MPI's thread level is too low to ask who is missing."
            found = answers if isinstance(answers, str) else self._who_is_where(answers, self._doing(entry))
        what = " for this rank's own kernels" * self.on_gpu
        return f"{flight_recorder.text_of(entry)} on {self.name} has waited {waited:g} s{what}. {found}"

    def _wait_long(self, test: Callable[[], bool], entry: flight_recorder.Entry) -> None:
        start = time.monotonic()
        glance, asked = start + _GLANCE, 0.0
        while not test():
            if threads.recalling and self.may_be_recalled and threads.in_ours():
                raise threads.Recalled
            if threads.abandoned:
                threads.park()
            os.sched_yield()
            if (now := time.monotonic()) < glance:
                continue
            glance, waited = now + _GLANCE, now - start
            watchdog.look_in(entry)
            self.listen(entry, waited, self.timeout or float("inf"))
            if notice := self._roll_call.notice:
                raise notice
            if self.timeout and waited >= self.timeout:
                if not asked:
                    self.ask()
                    asked = now
                # Ranks that do not ask give the others time to tell them.
                patience = missing_ranks.grace(self.timeout) * (1 if self._roll_call.asks else 2)
                if now - asked >= patience:
                    raise _errors.TimeoutError(self.report(entry, self.timeout))

    def abort(self, error: BaseException, entry: flight_recorder.Entry | None = None) -> None:
        """Leave the call in progress half way, and tell the other ranks. The communicator cannot be used again."""
        if self.failure:
            return
        entry = entry or self.entry
        # The program may reuse a spec's list.
        outlive_python((self.last_exchange, self.owned.copy(), [*map(array_of, self.arguments)]))
        if isinstance(error, _errors.TimeoutError | _errors.CollectiveError):
            self.failure = type(error)(*error.args)
        else:
            left = f"left {flight_recorder.text_of(entry)} on {self.name} with {type(error).__name__}"
            self.failure = _errors.CollectiveError(f"rank {self._rank} {left}")
        abort.failures.append(self.failure)
        with self._lock, contextlib.suppress(MPI.Exception):
            self._roll_call.tell(self.failure)
        entry[flight_recorder.OUTCOME] = entry[flight_recorder.OUTCOME] or type(error).__name__
        error.add_note(flight_recorder.listing())
        statistics.save()
        abort.note_raised(error)
        if isinstance(error, _errors.TimeoutError) and threads.in_ours():
            abort.after_a_request_timed_out(error, self.timeout or 0)

    def _doing(self, entry: flight_recorder.Entry) -> str:
        return flight_recorder.text_of(entry) + ", waiting for its own kernels" * self.on_gpu

    def _who_is_where(self, answers: dict[int, str], mine: str) -> str:
        groups: dict[str, list[int]] = {}
        for rank, text in sorted({**answers, self._rank: mine}.items()):
            groups.setdefault(text, []).append(rank)
        present = "; ".join(f"{name_ranks(ranks)} in {text}" for text, ranks in list(groups.items())[:8])
        absent = [rank for rank in range(self._size) if rank not in answers and rank != self._rank]
        if not absent and self._by_message:
            return f"All ranks wait: {present}."
        if not absent:
            # A rank that has timed out leaves its name published, as others may still be looking.
            gone = " or have timed out" if self.timeout else ""
            return f"All ranks wait{gone}, here or on another communicator: {present}."
        in_world = missing_ranks.world_ranks(self._comm, absent)
        alias = "" if in_world == absent or MPI.UNDEFINED in in_world else f" ({name_ranks(in_world)} of the job)"
        return f"Not arrived: {name_ranks(absent)}{alias}. Waiting: {present}."
