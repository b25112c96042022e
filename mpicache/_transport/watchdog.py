"""The thread that logs a collective which does not end, wherever it is stuck: in our waits, in MPI or on the GPU.

It reads the journal, so a call pays nothing more for it, and it uses MPI only once a call has lasted long.
"""

import contextlib
import functools
import sys
import threading
import time
from dataclasses import dataclass

from mpi4py import MPI

from .. import _journal, _params, _statistics, _world
from .._errors import ParameterError, describe
from .._log import INFO, WARNING, log
from . import roll, threads

_LOOKS_PER_GRACE = 3


@dataclass
class _Stall:
    entry: _journal.Entry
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
        _limit = _params.current().settings.warn_after if not _world.exists() or MPI.COMM_WORLD.size > 1 else None
    # A thread that is started in a finalizer at exit never runs, and Python 3.11 waits for it.
    if _limit and not sys.is_finalizing():
        threads.before_finalize(_stop)
        try:
            arguments = _limit, threads.possible()
            threading.Thread(target=_serve, args=arguments, name="mpicache watchdog", daemon=True).start()
        except RuntimeError as error:
            log(INFO, f"a call that is stuck inside the MPI library will not be logged: {describe(error)}")


def look_in(entry: _journal.Entry) -> None:
    """For the thread that waits in this call. It may use MPI at any thread level, and its entry may be an old one."""
    if not _lock.locked():
        _look([entry], may_use_mpi=True)


def _serve(limit: float, may_use_mpi: bool) -> None:
    while _limit:
        time.sleep(roll.grace(limit) / _LOOKS_PER_GRACE)
        if _stalls and threads.library_gpu:
            threads.library_gpu.adopt_thread()
        _look(list(_journal.ring.copy()), may_use_mpi)


def _stop() -> None:
    global _limit
    with _lock:
        _limit = None


def _look(entries: list[_journal.Entry], may_use_mpi: bool) -> None:
    with _lock:
        if not _limit:
            return
        now = time.monotonic()
        for entry in entries:
            if entry[_journal.OUTCOME] is None:
                _stalls.setdefault(id(entry), _Stall(entry, now))
        for key, stall in list(_stalls.items()):
            # The call may end, and its communicator be freed, at any moment.
            with contextlib.suppress(MPI.Exception):
                if stall.entry[_journal.OUTCOME] is None:
                    _attend(stall, now, _limit, may_use_mpi)
                elif _stalls.pop(key).listened and may_use_mpi:
                    stall.entry[2].rest()


def _attend(stall: _Stall, now: float, limit: float, may_use_mpi: bool) -> None:
    vigil, waited, grace = stall.entry[2], now - stall.since, roll.grace(limit)
    if may_use_mpi and waited >= limit / 10:
        stall.listened = True
        vigil.listen(stall.entry, waited, limit)
    if stall.logged or waited < limit:
        return
    if may_use_mpi and not stall.asked:
        vigil.ask()
        stall.asked = now
    elif now - stall.asked >= grace if may_use_mpi else waited >= limit + 2 * grace:
        stall.logged = True
        log(WARNING, f"{vigil.report(stall.entry, limit, may_use_mpi)}\n{_journal.listing()}")
        _statistics.save()
