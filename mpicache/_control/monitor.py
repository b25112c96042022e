"""Waiting for the other ranks of one communicator, and what follows if a rank stops waiting."""

import contextlib
import itertools
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from mpi4py import MPI

from .. import _errors
from .._diagnostics import flight_recorder, statistics
from .._diagnostics.wording import name_ranks
from .._runtime import threads
from .._runtime.shutdown import outlive_python
from . import abort, missing_ranks, watchdog

POLLS_BEFORE_YIELD = 16
_GLANCE = 0.02  # Seconds between looks at the clock's limits and at the roll.
_numbers = itertools.count(1)


class Monitor:
    """A communicator's helpers share its monitor, and so its ranks' numbers and its fate."""

    def __init__(self, comm: MPI.Comm) -> None:
        self._comm, self._rank, self._size = MPI.Comm(comm), comm.rank, comm.size
        self.name = comm.name.removeprefix("MPI_") or f"communicator {next(_numbers)} (size {comm.size})"
        self.timeout: float | None = None
        self.entry: flight_recorder.Entry = ["a call", None, self, ""]
        """The call that is using `wait`."""
        self.on_gpu = False
        """A call is waiting for this rank's own kernels."""
        self.may_be_recalled = False
        """A request is in its first exchange, before which it has done nothing that could not be done again."""
        self.failure: _errors.Error | None = None
        """Set once a rank has left a call half way. The ranks are out of step for good."""
        self._by_name = missing_ranks.Roll() if comm.is_inter else missing_ranks.ByName(self._comm)
        self._by_message: missing_ranks.ByMessage | None = None
        self._lock = threading.RLock()
        watchdog.start()
        abort.watch()

    @property
    def _roll(self) -> missing_ranks.Roll:
        return self._by_message or self._by_name

    def connect(self, private: MPI.Intracomm) -> None:
        with self._lock:
            self._by_name.rest()
            self._by_message = missing_ranks.ByMessage(private)

    def disconnect(self) -> bool:
        """Whether the private communicator may be freed."""
        with self._lock:
            last, self._by_message = self._by_message, None
            return not self.failure and (last is None or last.is_silent())

    def close(self) -> None:
        """The user's communicator is about to be freed, which the watchdog's thread may not have seen."""
        with self._lock:
            self._by_name.rest()
            self._by_name, self._comm = missing_ranks.Roll(), MPI.COMM_NULL

    @contextlib.contextmanager
    def during(self, label: str, arguments: object = None, *origin: str) -> Iterator[flight_recorder.Entry]:
        """`begin` and `fail`, for a call that has a microsecond to spare."""
        entry = self.begin(label, arguments, *origin)
        try:
            yield entry
        except BaseException as error:
            self.fail(entry, error)
            raise
        entry[flight_recorder.OUTCOME] = entry[flight_recorder.OUTCOME] or "done"

    def begin(self, label: str, arguments: object = None, *origin: str) -> flight_recorder.Entry:
        """For a call that will `wait`. The caller sets the outcome."""
        flight_recorder.note(entry := [label, arguments, self, None, *origin])
        self.entry = entry
        return entry

    def fail(self, entry: flight_recorder.Entry, error: BaseException) -> None:
        """The call has raised. An interrupt can come at any point, while other errors keep the ranks in step."""
        entry[flight_recorder.OUTCOME] = type(error).__name__
        if not isinstance(error, Exception):
            self._abandon(error)

    def refusal(self) -> _errors.Error:
        """What every call raises once there is a `failure`."""
        assert self.failure
        abort.note_raised(self.failure)
        return type(self.failure)(f"{self.name} cannot be used any more. Earlier, {self.failure}")

    def wait(self, test: Callable[[], bool]) -> None:
        """Polling keeps the user's own requests moving; yielding lets ranks outnumber cores."""
        polls = 0
        try:
            while not test():
                polls += 1
                if polls > POLLS_BEFORE_YIELD:
                    self._wait_long(test)
                    return
        except threads.Recalled:
            raise
        except BaseException as error:
            self._abandon(error)
            raise

    def listen(self, entry: flight_recorder.Entry, waited: float, limit: float) -> None:
        with self._lock:
            if self._roll.listens_at_once or waited >= limit / 10:
                self._roll.listen(self._doing(entry))

    def ask(self) -> None:
        with self._lock:
            self._roll.ask()

    def rest(self) -> None:
        with self._lock:
            self._roll.rest()

    def report(self, entry: flight_recorder.Entry, waited: float, asked: bool = True) -> str:
        """Some time after `ask`."""
        with self._lock:
            answers = self._roll.answers() if asked else "MPI's thread level is too low to ask who is missing."
            found = answers if isinstance(answers, str) else self._attendance(answers, self._doing(entry))
        what = " for this rank's own kernels" * self.on_gpu
        return f"{flight_recorder.text_of(entry)} on {self.name} has waited {waited:g} s{what}. {found}"

    def _wait_long(self, test: Callable[[], bool]) -> None:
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
            watchdog.look_in(self.entry)
            self.listen(self.entry, waited, self.timeout or float("inf"))
            if notice := self._roll.notice:
                raise notice
            if self.timeout and waited >= self.timeout:
                if not asked:
                    self.ask()
                    asked = now
                # Ranks that do not ask give the others time to tell them.
                patience = missing_ranks.grace(self.timeout) * (1 if self._roll.asks else 2)
                if now - asked >= patience:
                    raise _errors.TimeoutError(self.report(self.entry, self.timeout))

    def _abandon(self, error: BaseException) -> None:
        if self.failure:
            return
        # Requests are still pending, and a late rank may still write to this one's arrays.
        frames = (*traceback.walk_tb(error.__traceback__), *traceback.walk_stack(None))
        outlive_python([dict(frame.f_locals) for frame, _ in frames if abort.is_ours(frame)])
        if isinstance(error, _errors.TimeoutError | _errors.CollectiveError):
            self.failure = type(error)(*error.args)
        else:
            left = f"left {flight_recorder.text_of(self.entry)} on {self.name} with {type(error).__name__}"
            self.failure = _errors.CollectiveError(f"rank {self._rank} {left}")
        abort.abandoned.append(self.failure)
        with self._lock, contextlib.suppress(MPI.Exception):
            self._roll.tell(self.failure)
        self.entry[flight_recorder.OUTCOME] = self.entry[flight_recorder.OUTCOME] or type(error).__name__
        error.add_note(flight_recorder.listing())
        statistics.save()
        abort.note_raised(error)
        if isinstance(error, _errors.TimeoutError) and threads.in_ours():
            abort.after_a_request_timed_out(error, self.timeout or 0)

    def _doing(self, entry: flight_recorder.Entry) -> str:
        return flight_recorder.text_of(entry) + ", waiting for its own kernels" * self.on_gpu

    def _attendance(self, answers: dict[int, str], mine: str) -> str:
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
