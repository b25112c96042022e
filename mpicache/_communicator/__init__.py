"""mpi4py's surface. Importing this starts MPI, but makes no collective call."""

import functools

from .. import _params, _statistics
from .._errors import ParameterError
from .._exit import after_exit_handlers
from .._log import WARNING, log
from .._transport import threads
from . import checked, classes, finalizers, observed, requests, signals, unattended
from .classes import PREDEFINED, wrap
from .devices import select_device

__all__ = ["comm", "select_device", "wrap"]

comm = PREDEFINED["COMM_WORLD"]
"""COMM_WORLD, wrapped."""

threads.when_missing.append(unattended.install)
unattended.stop_threads_before_finalize()
after_exit_handlers(functools.partial(finalizers.prepare, *classes.WRAPPERS.values(), *requests.OURS))
after_exit_handlers(unattended.install)
signals.install()

try:
    _settings = _params.current().settings
except ParameterError as _error:
    # A rank that raised here would leave the others waiting. Set-up raises on all, but not every program gets there.
    log(WARNING, f"no parameter takes effect, and collectives on buffers will fail, because {_error}")
else:
    _statistics.at_exit()
    # Only the programs that ask for these pay for them.
    if _settings.checks:
        checked.install()
    observed.install(_settings)
