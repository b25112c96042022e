"""Timing the calls, and showing them as NVTX ranges."""

import functools
import time
from collections.abc import Callable
from typing import Any

from .. import _device
from .._calls.arguments import BUILDERS
from .._diagnostics.counters import clocks, tally
from .._errors import UnsupportedError
from .._params import Settings
from .._params.kinds import TRANSPORTS
from .._runtime.log import INFO, WARNING, launch_rank, log
from .._transports import library
from . import objects
from .classes import Intercomm, Intracomm, Topocomm
from .many import FUSED

_Method = Callable[..., Any]
_COLLECTIVES = (*BUILDERS, *objects.COLLECTIVES, *FUSED, "Barrier", "barrier")
_MESSAGES = ("Send", "Ssend", "Bsend", "Rsend", "Recv", "Sendrecv", "Sendrecv_replace", "send", "recv", "sendrecv")
_STARTS = (*map(library.nonblocking_name, BUILDERS), "Isend", "Issend", "Irecv", "Isendrecv", "isend", "irecv")


def install(settings: Settings) -> None:
    if settings.stats_dir or settings.stats_summary:
        clocks.running = True
        _wrap((*_COLLECTIVES, *_MESSAGES), _timed)
    if settings.nvtx:
        _wrap((*_COLLECTIVES, *_MESSAGES, *_STARTS), _ranged)


def _wrap(names: tuple[str, ...], wrapper: Callable[[str, _Method], _Method]) -> None:
    for name in names:
        for cls in (Intracomm, Intercomm) if hasattr(Intracomm, name) else (Topocomm,):
            if inner := getattr(cls, name, None):
                setattr(cls, name, functools.wraps(inner)(wrapper(name, inner)))


def _timed(name: str, inner: _Method) -> _Method:
    """The time goes to the transports whose counts rise. Where none does, the library had the call."""
    tallies, native, collective = (
        [tally(name, each) for each in TRANSPORTS],
        tally(name, "native"),
        name in _COLLECTIVES,
    )

    def timed(*arguments: Any, **keywords: Any) -> Any:
        before, start = [each.count for each in tallies], time.perf_counter()
        result = inner(*arguments, **keywords)
        seconds = time.perf_counter() - start
        taken = [each for each, count in zip(tallies, before, strict=True) if each.count != count]
        native.count += not taken
        for each in taken or [native]:
            each.seconds += seconds / (len(taken) or 1)
        clocks.collectives += seconds * collective
        return result

    return timed


def _ranged(name: str, inner: _Method) -> _Method:
    label = f"mpicache.{name}"

    def ranged(*arguments: Any, **keywords: Any) -> Any:
        if (nvtx := _nvtx()) is None:
            return inner(*arguments, **keywords)
        nvtx.RangePush(label)
        try:
            return inner(*arguments, **keywords)
        finally:
            nvtx.RangePop()

    return ranged


@functools.cache
def _nvtx() -> Any:
    try:
        return _device.frontend().nvtx()
    except (UnsupportedError, ImportError) as error:
        reason = "it needs CuPy and a GPU" if isinstance(error, UnsupportedError) else error
        log(INFO if launch_rank() else WARNING, f"mpicache_nvtx has no effect: {reason}")
        return None
