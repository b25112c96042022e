"""Timing the reads and writes of files, and counting the blocking ones of host arrays by what they move."""

import functools
import inspect
import sys
import time
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from ..._runtime.patching import patch
from ..screened.files import METHODS
from .tallies import share, tallies_of


def install() -> None:
    for method in METHODS:
        patch(MPI.File, functools.partial(_timed, method.label), method.name)


def _timed(label: str, inner: Callable[..., Any]) -> Callable[..., Any]:
    tallies, parameters, is_finalizing = tallies_of(label), [*inspect.signature(inner).parameters], sys.is_finalizing

    @functools.wraps(inner)
    def method(*arguments: Any, **keywords: Any) -> Any:
        if is_finalizing() or len(arguments) > len(parameters):
            return inner(*arguments, **keywords)
        status = None
        if parameters[-1] == "status":
            status = arguments[-1] if len(arguments) == len(parameters) else keywords.get("status")
            if status is None:
                arguments, status = arguments[: len(parameters) - 1], MPI.Status()
                keywords["status"] = status
        before, nbytes, start = tallies.counts(), tallies.native.bytes, time.perf_counter()
        result = inner(*arguments, **keywords)
        share(time.perf_counter() - start, taken := tallies.risen(before))
        if status is not None and taken == [tallies.native]:
            tallies.native.bytes = nbytes + max(0, status.Get_elements(MPI.BYTE))
        return result

    return method
