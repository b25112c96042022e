"""The thread that logs a collective which does not end, wherever it is stuck: in our waits, in MPI or on the GPU.

It reads the flight recorder, so a call pays nothing more for it, and it uses MPI only once a call has lasted long.
"""

import contextlib
import functools
import sys
import threading
import time
from dataclasses import dataclass

from mpi4py import MPI

from .. import _params
from .._diagnostics import flight_recorder, statistics
from .._errors import ParameterError, error_text
from .._runtime import threads, world
from .._runtime.log import INFO, WARNING, log
from .._runtime.shutdown import Step
from . import missing_ranks

_LOOKS_PER_GRACE = 3


@dataclass
class _Stall:
    """A call that had not ended when the watchdog looked, and how far its report has got."""

    entry: flight_recorder.Entry
    since: float
    listened: bool = False
    asked: float = 0.0
    logged: bool = False


_stalls: dict[int, _Stall] = {}
_lock = threading.Lock()
_limit: float | None = None
"""None while nothing is watched."""


@functools.cache
def start() -> None:
    global _limit
    with contextlib.suppress(ParameterError):
        _limit = _params.current().settings.warn_after if not world.exists() or MPI.COMM_WORLD.size > 1 else None
    # A thread that is started in a finalizer at exit never runs, and Python 3.11 waits for it.
    if _limit and not sys.is_finalizing():
        threads.before_finalize(Step.WATCHDOG, _stop)
        try:
            threads.start("mpicache watchdog", _serve, _limit, threads.possible())
        except RuntimeError as error:
            log(INFO, f"a call that is stuck inside the MPI library will not be logged: {error_text(error)}")


def look_in(entry: flight_recorder.Entry) -> None:
    """Do the watchdog's job in the thread that waits: it may use MPI at any level, and its entry may be an old one."""
    if not _lock.locked():
        _look([entry], may_use_mpi=True)


def _serve(limit: float, may_use_mpi: bool) -> None:
    while _limit:
        time.sleep(missing_ranks.grace(limit) / _LOOKS_PER_GRACE)
        if _stalls and threads.library_gpu:
            threads.library_gpu.adopt_thread()
        _look(list(flight_recorder.ring.copy()), may_use_mpi)


def _stop() -> None:
    global _limit
    with _lock:
        _limit = None


def _look(entries: list[flight_recorder.Entry], may_use_mpi: bool) -> None:
    with _lock:
        if not _limit:
            return
        now = time.monotonic()
        for entry in entries:
            if entry[flight_recorder.OUTCOME] is None:
                _stalls.setdefault(id(entry), _Stall(entry, now))
        for key, stall in list(_stalls.items()):
            # The call may end, and its communicator be freed, at any moment.
            with contextlib.suppress(MPI.Exception):
                if stall.entry[flight_recorder.OUTCOME] is None:
                    _attend(stall, now, _limit, may_use_mpi)
                elif _stalls.pop(key).listened and may_use_mpi:
                    stall.entry[2].rest()


def _attend(stall: _Stall, now: float, limit: float, may_use_mpi: bool) -> None:
    monitor, waited, grace = stall.entry[2], now - stall.since, missing_ranks.grace(limit)
    if may_use_mpi and waited >= limit / 10:
        stall.listened = True
        monitor.listen(stall.entry, waited, limit)
    if stall.logged or waited < limit:
        return
    if may_use_mpi and not stall.asked:
        monitor.ask()
        stall.asked = now
    elif now - stall.asked >= grace if may_use_mpi else waited >= limit + 2 * grace:
        stall.logged = True
        log(WARNING, f"{monitor.report(stall.entry, limit, may_use_mpi)}\n{flight_recorder.listing()}")
        statistics.save()
