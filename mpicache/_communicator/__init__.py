"""mpi4py's surface. Importing this starts MPI, but makes no collective call."""

import contextlib

from .. import _params, _statistics
from .._errors import ParameterError
from . import checked, observed
from .classes import PREDEFINED, wrap
from .devices import select_device

__all__ = ["comm", "select_device", "wrap"]

comm = PREDEFINED["COMM_WORLD"]
"""COMM_WORLD, wrapped."""

# A rank that raised here would leave the others waiting. The first collective raises on all of them.
with contextlib.suppress(ParameterError):
    _settings = _params.current().settings
    _statistics.at_exit()
    # Only the programs that ask for these pay for them.
    if _settings.checks:
        checked.install()
    observed.install(_settings)
