"""A rank's statistics at exit: its file and its summary. Nothing here is collective, or starts MPI or CUDA."""

import functools
import os

from .. import _params
from .._runtime.shutdown import Step, at_exit
from .recorder import Recorder

__all__ = ["record_at_exit", "save"]

_recorder: Recorder | None = None


def record_at_exit() -> None:
    """Arrange for what the parameters ask. Call it again once MPI has started, which knows the rank best."""
    _params.when_read(_start)
    if _recorder:
        _recorder.ask_mpi()


def save() -> None:
    """Write this rank's file now, if it has one. Any thread may, as it waits for no lock of the cache."""
    if _recorder:
        _recorder.write(finished=False)


@functools.cache
def _start(settings: _params.Settings) -> None:
    global _recorder
    if settings.stats_dir is not None or settings.stats_summary:
        _recorder = Recorder(settings)
        at_exit(Step.STATISTICS, _recorder.finish)


def _forget() -> None:
    """A forked child would write over its parent's file."""
    global _recorder
    _recorder = None


os.register_at_fork(after_in_child=_forget)
