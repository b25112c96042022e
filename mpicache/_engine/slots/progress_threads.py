"""The two threads that move the requests of the rings and the channels on while no rank of this process waits for them.

One never takes the GIL: it moves host data, notices that kernels have finished, and completes requests. The other does
what needs Python for it.
"""

import sys
import threading
import time

from ..._core import native
from ..._device.cuda.driver import beside_captures
from ..._diagnostics.counters import count_fallback
from ..._runtime import threads
from ..._runtime.shutdown import Step

_NO_THREAD = "this rank has no thread for them, as it can start none, so they move on only while a rank waits"
_running: list[threading.Thread] = []
_lock = threading.Lock()


def start() -> None:
    """Start them, or else have the program's waits do their work."""
    if threads.abandoned or sys.is_finalizing():
        threads.go_without()
        return
    with _lock:
        if _running:
            return
        threads.before_finalize(Step.RINGS, _stop)
        native.stop_threads(False)
        try:
            for name, function in ("mpicache rings", _serve), ("mpicache errands", _run_errands):
                _running.append(threads.start(name, function))
        except RuntimeError:
            _join()
            count_fallback("requests", "request", _NO_THREAD, trouble=True)
            threads.go_without()
        native.set_threads_run(bool(_running))


def _serve() -> None:
    threads.leave_bound_core()
    native.serve()


def _run_errands() -> None:
    threads.leave_bound_core()
    while native.next_errand():
        with beside_captures():
            native.advance_all(in_background=True)


def _stop() -> None:
    # A request that the program never waits for can still serve the others.
    deadline = time.monotonic() + threads.EXIT_PATIENCE
    while native.advance_all(channels_too=False) and time.monotonic() < deadline:
        time.sleep(1e-3)
    with _lock:
        _join()


def _join() -> None:
    native.set_threads_run(False)
    native.stop_threads(True)
    while _running:
        _running.pop().join(threads.EXIT_PATIENCE)
