"""A lock for state that finalizers change. An array can die at any moment, even while its thread holds the lock."""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from .._errors import ReentryError
from .._runtime.shutdown import Step, at_exit

_T = TypeVar("_T")
_generation = 0


class Guard:
    """A lock that a finalizer can use while its own thread holds it, by leaving its action to the holder."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._busy = False
        self._pending: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._generation = _generation

    def run(self, action: Callable[..., _T], *arguments: Any) -> _T:
        try:
            with self._lock:
                if self._busy:
                    raise ReentryError("a signal handler or a finalizer cannot use the cache that it has interrupted")
                try:
                    self._busy = True
                    return action(*arguments)
                finally:
                    self._busy = False
        finally:
            if self._pending:
                self._catch_up()

    def soon(self, action: Callable[..., object], *arguments: Any) -> None:
        """For a finalizer: run `action` now, or leave it to whoever holds the lock."""
        if self._generation == _generation:
            self._pending.append((action, arguments))
            self._catch_up()

    def run_or_leave(self, action: Callable[..., object], *arguments: Any) -> None:
        """`run`, or `soon` if the caller has interrupted this thread's own use of the lock."""
        try:
            self.run(action, *arguments)
        except ReentryError:
            self.soon(action, *arguments)

    def _catch_up(self) -> None:
        if not self._busy:
            self.run(self._drain)

    def _drain(self) -> None:
        while self._pending:
            action, arguments = self._pending.popleft()
            action(*arguments)


def _silence_finalizers() -> None:
    """Make every guard drop its finalizers: a forked child would free shared memory, and at exit CUDA may be gone."""
    global _generation
    _generation += 1


os.register_at_fork(after_in_child=_silence_finalizers)
at_exit(Step.MEMORY, _silence_finalizers)
