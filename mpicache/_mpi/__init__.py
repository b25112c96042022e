"""mpi4py's surface. Importing this starts MPI, but makes no collective call."""

import functools

from .. import _params
from .._calls.strided.spec import strided
from .._errors import ParameterError
from .._memory import figures
from .._runtime.log import WARNING, log
from .._runtime.shutdown import Step, at_exit
from . import classes, compiled, finalizers, hooks, patches, requests, signals
from .classes import PREDEFINED, wrap
from .devices import select_device

__all__ = ["comm", "select_device", "strided", "wrap"]

comm = PREDEFINED["COMM_WORLD"]
"""COMM_WORLD, wrapped."""

at_exit(
    Step.FINALIZERS, functools.partial(finalizers.prepare, compiled.methods, *classes.WRAPPERS.values(), *requests.OURS)
)
compiled.install()
patches.install()
signals.install()

try:
    _settings = _params.current().settings
except ParameterError as _error:
    # A rank that raised here would leave the others waiting. Set-up raises on all, but not every program gets there.
    log(WARNING, f"no parameter takes effect, and collectives on buffers will fail, because {_error}")
else:
    figures.record_at_exit()
    hooks.install(_settings)
