"""Ending the job where MPI_Finalize would wait for ranks that are waiting for this one."""

import contextlib
import functools
import sys
import threading
import time
import traceback
from collections.abc import Callable

from mpi4py import MPI, run

from .. import _errors
from .._runtime import threads, world
from .._runtime.log import ERROR, log
from .._runtime.shutdown import Step, at_exit

_LAST_WORDS = 0.3  # Seconds, in which ranks that got the same error print it.

failures: list[_errors.Error] = []
"""Why each communicator that cannot be used any more came to that."""
strict = False
"""A timeout ends the job even if the program has caught it."""
_status = 0
_program_knows = threading.Event()


@functools.cache
def watch() -> None:
    if world.exists() and MPI.COMM_WORLD.size > 1:
        threads.before_finalize(Step.ABORT, _after_a_timeout)
        at_exit(Step.ABORT, _after_an_uncaught_error)


def note_raised(error: BaseException) -> None:
    """Note that an error is being raised. Outside our threads it reaches the program, which may then take its time."""
    if isinstance(error, _errors.TimeoutError) and not threads.in_ours():
        _program_knows.set()


def after_a_request_timed_out(error: BaseException, patience: float) -> None:
    """Log the error, for which the program may never ask: it may wait for a message from the missing rank."""

    def end_unless_known() -> None:
        if not _program_knows.wait(patience):
            _after_a_timeout()

    log(ERROR, f"a request has failed: {error}")
    if strict:
        # At exit no thread can be started, and the job is about to be ended anyway.
        with contextlib.suppress(RuntimeError):
            threads.start("mpicache abort", end_unless_known)


def noting_status(native: Callable[[int], None]) -> Callable[[int], None]:
    """For mpi4py's function that has the job aborted in place of MPI_Finalize. Nothing else tells that status."""

    def set_abort_status(status: int) -> None:
        global _status
        native(_status := status)

    return set_abort_status


def now_if_failing() -> None:
    """At exit, end the job at once if it is to be aborted when Python has shut down."""
    if _status and world.exists() and not MPI.Is_finalized():
        for stream in sys.stdout, sys.stderr:
            # The program may have closed or removed it.
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        MPI.COMM_WORLD.Abort(_status)


def _after_a_timeout() -> None:
    timeouts = [failure for failure in failures if isinstance(failure, _errors.TimeoutError)]
    if strict and timeouts and not MPI.Is_finalized():
        # The program may have closed or removed the streams.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            print(f"mpicache: ending the job, because {timeouts[0]}", file=sys.stderr, flush=True)
            sys.stdout.flush()
        time.sleep(_LAST_WORDS)
        MPI.COMM_WORLD.Abort(1)


def _after_an_uncaught_error() -> None:
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    # pytest leaves errors there that it has caught. Their tracebacks do not start at the outermost frame.
    if error is None or not error.__traceback__ or error.__traceback__.tb_frame.f_back or MPI.Is_finalized():
        return
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    # The frames of compiled code have no caller either.
    if modules[0].startswith("mpicache._core"):
        return
    if failures or any(name.startswith("mpicache.") for name in modules) or isinstance(error, KeyboardInterrupt):
        time.sleep(_LAST_WORDS)
        run.set_abort_status(error)
