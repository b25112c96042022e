"""Parameters in the style of Open MPI's MCA: one registry, read once per process."""

import functools
import os
import sys
from collections.abc import Callable

from .._runtime.log import WARNING, launch_rank, log, set_verbosity
from .registry import PARAMETERS, Settings
from .sources import Resolved, resolve

__all__ = ["PARAMETERS", "Resolved", "Settings", "current", "when_read"]

_listeners: list[Callable[[Settings], None]] = []


@functools.cache
def current() -> Resolved:
    """This process's parameters. Raises ParameterError while one is bad."""
    resolved = resolve(os.environ)
    set_verbosity(resolved.settings.verbose)
    # The other ranks repeat a warning only if rank 0 lacks it, which they learn at communicator set-up.
    if launch_rank() == 0:
        for warning in resolved.warnings:
            log(WARNING, warning)
        for parameter in PARAMETERS:
            if resolved.sources[parameter.name].group in resolved.settings.show_mca_params:
                print(f"mpicache: {resolved.describe(parameter)}", file=sys.stderr)
    while _listeners:
        _listeners.pop()(resolved.settings)
    return resolved


def when_read(listener: Callable[[Settings], None]) -> None:
    """Call `listener` once the parameters have been read. This does not read them: the program may still set one."""
    if current.cache_info().currsize:
        listener(current().settings)
    else:
        _listeners.append(listener)
