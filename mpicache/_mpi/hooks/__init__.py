"""What a parameter can put around the methods of a communicator: the consistency check, timing and NVTX ranges.

A hook costs as much as a small call, so only the programs that ask for one get it. The other modules here are
the hooks for timing. They also replace the methods of mpi4py's requests, matched messages and files.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ... import _device
from ..._calls.kinds import KINDS, NONBLOCKING, PERSISTENT, Method
from ..._control import consistency
from ..._diagnostics.counters import clocks
from ..._errors import MismatchError, UnsupportedError
from ..._params import Settings
from ..._runtime.log import INFO, WARNING, launch_rank, log
from .. import signatures
from ..base import Base
from ..classes import CONSTRUCTORS, Cartcomm, Intercomm, Intracomm, Topocomm
from ..many import FUSED
from . import collectives, files, messages, objects, requests

_Method = Callable[..., Any]
_Hook = Callable[[str, _Method], _Method]

_COLLECTIVES = (*collectives.BLOCKING, *objects.COLLECTIVES)
_MESSAGES = ("Send", "Ssend", "Bsend", "Rsend", "Recv", "Sendrecv", "Sendrecv_replace", "send", "recv", "sendrecv")
_STARTS = (*(kind.label(NONBLOCKING) for kind in KINDS), "Isend", "Issend", "Irecv", "Isendrecv", "isend", "irecv")
_SAME_CALL = {"barrier": "Barrier", "Clone": "Dup", "Dup_with_info": "Dup"}
_SIGNERS = {
    **{
        name: signatures.of_name(_SAME_CALL.get(name, name))
        for name in ("Barrier", "barrier", "Barrier_init", *FUSED, *CONSTRUCTORS)
    },
    **{name: signatures.of_objects(kind) for name, kind in objects.COLLECTIVES.items()},
    **{each.label: signatures.of_buffers(each) for kind in KINDS for each in (Method(kind), Method(kind, PERSISTENT))},
}
"""The methods that are checked before they run. The engine's queue checks the nonblocking ones."""


def install(settings: Settings) -> None:
    clocks.running = settings.is_timed
    for cls, name, method in overrides(settings):
        setattr(cls, name, method)
    if clocks.running:
        _device.note_mpi_started()
        files.install()
        messages.install()
        objects.install()
        requests.install()


def overrides(settings: Settings) -> Iterator[tuple[type, str, _Method]]:
    """The hooked methods. Each is made from what its class has at that moment, the innermost hook first."""
    is_timed = settings.is_timed
    hooks: list[tuple[bool, _Hook, Iterable[str]]] = [
        (settings.checks, _checked, _SIGNERS),
        (is_timed, collectives.timed, collectives.BLOCKING),
        (is_timed, collectives.located, collectives.PLANNED),
        (is_timed, collectives.located_in_lists, FUSED),
        (is_timed, collectives.counted_at_starts, collectives.INITS),
        (is_timed, collectives.timed_in_waits, collectives.OF_MESSAGES),
        (is_timed, messages.timed, messages.ON_COMM),
        (is_timed, objects.timed, (*objects.COLLECTIVES, *objects.MESSAGES)),
        (settings.nvtx, _ranged, (*_COLLECTIVES, *_MESSAGES, *_STARTS)),
    ]
    for wanted, hook, names in hooks:
        for name in names if wanted else ():
            intra = next(cls for cls in (Intracomm, Topocomm, Cartcomm) if hasattr(cls, name))
            for cls in [intra, *[Intercomm] * (hook is not _checked and hasattr(Intercomm, name))]:
                yield cls, name, functools.wraps(getattr(cls, name))(hook(name, getattr(cls, name)))


def _checked(name: str, inner: _Method) -> _Method:
    sign = _SIGNERS[name]

    def checked(self: Base, *arguments: Any, **keywords: Any) -> Any:
        (engine := self._open_engine()).set_up(name)
        if engine.checks:
            try:
                signature = sign(engine, arguments, keywords)
            except Exception as error:
                with contextlib.suppress(MismatchError):
                    engine.verify(consistency.refusal(name, error))
                raise
            engine.verify(signature)
        return inner(self, *arguments, **keywords)

    return checked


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
