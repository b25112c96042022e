"""mpi4py's surface. Importing this starts MPI, but makes no collective call."""

import functools

from .. import _params
from .._diagnostics import statistics
from .._errors import ParameterError
from .._runtime import threads
from .._runtime.log import WARNING, log
from .._runtime.shutdown import Step, at_exit
from . import checked, classes, finalizers, observed, requests, signals, unattended
from .classes import PREDEFINED, wrap
from .devices import select_device

__all__ = ["comm", "select_device", "wrap"]

comm = PREDEFINED["COMM_WORLD"]
"""COMM_WORLD, wrapped."""

threads.when_missing.append(unattended.install)
unattended.stop_threads_before_finalize()
at_exit(Step.FINALIZERS, functools.partial(finalizers.prepare, *classes.WRAPPERS.values(), *requests.OURS))
at_exit(Step.FINALIZERS, unattended.install)
signals.install()

try:
    _settings = _params.current().settings
except ParameterError as _error:
    # A rank that raised here would leave the others waiting. Set-up raises on all, but not every program gets there.
    log(WARNING, f"no parameter takes effect, and collectives on buffers will fail, because {_error}")
else:
    statistics.record_at_exit()
    # Only the programs that ask for these pay for them.
    if _settings.checks:
        checked.install()
    observed.install(_settings)
