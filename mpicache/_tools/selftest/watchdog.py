"""Ending a job that is stuck, wherever it is. That needs neither MPI nor the GIL, which the stuck call may hold."""

import atexit
import contextlib
import faulthandler
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from typing import Self

from ..._errors import Error
from . import sentinel

_START_UP = 60.0  # Seconds. Many ranks that load MPI and CUDA from one file system are slow, and not stuck.
_LONGEST = 1e6  # Seconds that every timer here can hold.


class Watchdog:
    """One rank's deadline. The rank that reports has a sentinel, and exits with status 1 once that has printed.

    A launcher then ends the other ranks. As not all do, those exit by themselves a little later.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = min(seconds, _LONGEST)
        self._resources = contextlib.ExitStack()
        self._sentinel: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._nowhere = self._resources.enter_context(open(os.devnull, "w"))
        self._resources.callback(faulthandler.cancel_dump_traceback_later)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Any other error is a crash, which the sentinel reports when this process has gone.
        if error is None or isinstance(error, Error | KeyboardInterrupt):
            self.set_reporting(False)
        self._resources.close()
        # After a failure, MPI or CUDA may never finish shutting down.
        atexit.register(signal.alarm, math.ceil(max(self._seconds, _START_UP)))

    def set_reporting(self, reports: bool) -> None:
        if not reports:
            self.finish("")
        elif not self._sentinel:
            stack = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            faulthandler.register(sentinel.STACK_SIGNAL, stack, all_threads=False)
            self._resources.callback(faulthandler.unregister, sentinel.STACK_SIGNAL)
            self._sentinel = subprocess.Popen(
                [sys.executable, "-I", "-S", sentinel.__file__, str(os.getpid()), str(stack.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[stack.fileno()],
                start_new_session=True,
            )

    def expect(self, text: str) -> None:
        """Set what is printed if the job is cut short."""
        self._tell("expect", text)

    def step(self, name: str, is_start_up: bool = False) -> None:
        """Start the clock again."""
        seconds = max(self._seconds, _START_UP) if is_start_up else self._seconds
        self._tell("step", name, seconds)
        patience = seconds + sentinel.GRACE if self._sentinel else 2 * seconds + 4 * sentinel.GRACE
        faulthandler.dump_traceback_later(patience, file=self._nowhere, exit=True)

    def finish(self, text: str) -> None:
        """On the rank that reports, print the verdict, unless the sentinel has given its own."""
        self._tell("finish", text)
        if process := self._sentinel:
            self._sentinel = None
            process.communicate()
            if process.returncode:
                os._exit(1)

    def _tell(self, *words: object) -> None:
        if self._sentinel and self._sentinel.stdin:
            try:
                self._sentinel.stdin.write(json.dumps(words).encode() + b"\n")
                self._sentinel.stdin.flush()
            except BrokenPipeError:
                # It has found this rank stuck, and ends it when it has said so. Or it has died.
                self._sentinel.wait()
                os._exit(1)
