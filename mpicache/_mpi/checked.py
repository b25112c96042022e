"""Putting the gate before every collective of an intracommunicator."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from mpi4py import MPI
from numpy import may_share_memory, ndarray

from .._calls.arguments import BUILDERS
from .._calls.arrays import is_fixed
from .._calls.call import op_name
from .._control import consistency
from .._errors import MismatchError
from .._transports import library
from . import objects, requests
from .base import PLANNED, Base
from .classes import CONSTRUCTORS, Cartcomm, Intracomm, Topocomm
from .many import FUSED

_MAX_CLAIMS = 1024
_SAME_CALL = {"barrier": "Barrier", "Clone": "Dup", "Dup_with_info": "Dup"}
_SCALARS = {
    **dict.fromkeys(("bcast", "gather", "scatter"), ("root",)),
    **dict.fromkeys(("allreduce", "scan", "exscan"), ("op",)),
    "reduce": ("op", "root"),
}
_WITHOUT_BUFFERS = ("Barrier", "barrier", "Barrier_init", *objects.COLLECTIVES, *FUSED, *CONSTRUCTORS)

_Method = Callable[..., Any]
_Claimer = Callable[[Base, tuple[Any, ...], dict[str, Any]], consistency.Claim]
_claims: dict[object, consistency.Claim] = {}


def install() -> None:
    for cls, name, method in overrides():
        setattr(cls, name, method)


def overrides() -> list[tuple[type, str, _Method]]:
    return [
        (cls, name, functools.wraps(getattr(cls, name))(make(getattr(cls, name))))
        for name, make in _makers()
        for cls in [next(each for each in (Intracomm, Topocomm, Cartcomm) if hasattr(each, name))]
    ]


def _makers() -> Iterator[tuple[str, Callable[[_Method], _Method]]]:
    for name in _WITHOUT_BUFFERS:
        yield name, functools.partial(_blocking, name, _of_scalars(name))
    for method in BUILDERS:
        for name in (method, library.persistent_name(method)):
            claimer = _of_scalars(name) if method.startswith("Neighbor") else _of_buffers(method, name)
            yield name, functools.partial(_blocking, name, claimer)
        if method in PLANNED:
            yield library.nonblocking_name(method), functools.partial(_nonblocking, method)
    yield "Ibarrier", _ibarrier


def _blocking(label: str, claimer: _Claimer, inner: _Method) -> _Method:
    def checked(self: Base, *arguments: Any, **keywords: Any) -> Any:
        engine = self._set_up(label)
        if engine.checks:
            try:
                claim = claimer(self, arguments, keywords)
            except Exception as error:
                with contextlib.suppress(MismatchError):
                    engine.admit(consistency.refusal(label, error), consistency.origin())
                raise
            engine.admit(claim, consistency.origin())
        return inner(self, *arguments, **keywords)

    return checked


def _nonblocking(method: str, inner: _Method) -> _Method:
    """The engine has the gate in its queue, so no call may go straight to the library."""
    label = library.nonblocking_name(method)

    def checked(self: Base, *arguments: Any, **keywords: Any) -> Any:
        if (engine := self._find_engine()) and engine.checks:
            return self._start(method, label, arguments, keywords)
        return inner(self, *arguments, **keywords)

    return checked


def _ibarrier(inner: _Method) -> _Method:
    def checked(self: Base) -> Any:
        if (engine := self._find_engine()) and engine.checks and engine.context.threads:
            return requests.started(engine.admit_later(consistency.claim("Ibarrier")), None)
        return inner(self)

    return checked


def _of_scalars(name: str) -> _Claimer:
    """The name, and the root and op of a lowercase call. The fused calls compare the rest by themselves."""
    label = _SAME_CALL.get(name, name)
    plain = consistency.claim(label)
    if name not in _SCALARS:
        return lambda *_: plain
    parameters = ("obj", *_SCALARS[name])

    @functools.lru_cache(_MAX_CLAIMS)
    def of(root: int, op: str) -> consistency.Claim:
        return consistency.claim(label + f", {op}" * ("op" in parameters) + f", root {root}" * ("root" in parameters))

    def claimer(comm: Base, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> consistency.Claim:
        given = dict(zip(parameters, arguments, strict=False), **keywords)
        op = given.get("op", MPI.SUM)
        return of(int(given.get("root", 0)), op_name(op) if isinstance(op, MPI.Op) else "a function")

    return claimer


def _of_buffers(method: str, label: str) -> _Claimer:
    def claimer(comm: Base, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> consistency.Claim:
        queued = keywords.get("stream") is not None
        keywords = {name: value for name, value in keywords.items() if name not in ("stream", "info")}
        arguments = tuple(each for each in arguments if not isinstance(each, MPI.Info))
        if method == "Reduce_scatter" and keywords.get("recvcounts", (*arguments, None, None, None)[2]) is None:
            # Describing it would be collective.
            return consistency.claim(f"{label} without counts")
        given = (*arguments, *keywords.values())
        likenesses = [_likeness(each) for each in given]
        on_host = [each for each in given if type(each) is ndarray]
        unknown = None in likenesses or (len(on_host) == 2 and may_share_memory(on_host[0], on_host[1]))
        key = None if unknown else (label, queued, comm.rank, comm.size, *keywords, *likenesses)
        if key and (claim := _claims.get(key)):
            return claim
        call = BUILDERS[method](comm, *arguments, **keywords)
        call.label, call.queued = label, queued
        claim = consistency.claim_of(call, comm.rank, comm.size)
        if key:
            if len(_claims) >= _MAX_CLAIMS:
                _claims.clear()
            _claims[key] = claim
        return claim

    return claimer


def _likeness(argument: Any) -> object:
    """Equal for arguments that make the same claim, as describing them takes ten times as long. None if unknown."""
    if type(argument) is ndarray:
        return argument.dtype, argument.shape, argument.flags.num
    if argument is None or argument is MPI.IN_PLACE or type(argument) is int:
        return repr(argument)
    if type(argument) is MPI.Op:
        return op_name(argument)
    # The address tells whether two overlap.
    return (argument.dtype, argument.shape, argument.strides, argument.data.ptr) if is_fixed(argument) else None
