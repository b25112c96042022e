"""What a blocking call's arguments say about it, for the consistency check."""

import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI
from numpy import may_share_memory, ndarray

from .._calls import kinds
from .._calls.arguments import BUILDERS
from .._calls.arrays import is_fixed
from .._calls.call import op_name
from .._calls.kinds import STREAM_ORDERED, Kind, Method
from .._control import consistency
from .._control.consistency import Signature
from .._engine import call_cache, temporaries
from .._engine.engine import Engine

Signer = Callable[[Engine, tuple[Any, ...], dict[str, Any]], Signature]


def of_name(label: str) -> Signer:
    """For a call whose arguments are not compared, or that compares them by itself."""
    signature = consistency.signature(label)
    return lambda *_: signature


def of_objects(kind: Kind) -> Signer:
    """For a lowercase call: its name, root and op."""
    parameters = ("obj", *["op"] * kind.reduces, *["root"] * kind.rooted)

    @functools.lru_cache(1024)
    def of(root: int, op: str) -> Signature:
        return consistency.signature(kind.name.lower() + f", {op}" * kind.reduces + f", root {root}" * kind.rooted)

    def sign(engine: Engine, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Signature:
        given = dict(zip(parameters, arguments, strict=False), **keywords)
        op = given.get("op", MPI.SUM)
        return of(int(given.get("root", 0)), op_name(op) if isinstance(op, MPI.Op) else "a function")

    return sign


def of_buffers(method: Method) -> Signer:
    def sign(engine: Engine, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Signature:
        form = method.form if keywords.get("stream") is None else STREAM_ORDERED
        keywords = {name: value for name, value in keywords.items() if name not in ("stream", "info")}
        arguments = tuple(each for each in arguments if not isinstance(each, MPI.Info))
        if (
            method.kind is kinds.REDUCE_SCATTER
            and keywords.get("recvcounts", (*arguments, None, None, None)[2]) is None
        ):
            # Describing it would be collective.
            return consistency.signature(f"{method.label} without counts")
        given = (*arguments, *keywords.values())
        likenesses = [_likeness(each) for each in given]
        on_host = [each for each in given if type(each) is ndarray]
        unknown = None in likenesses or (len(on_host) == 2 and may_share_memory(on_host[0], on_host[1]))
        key = engine.serial, sign, form is STREAM_ORDERED, *keywords, *likenesses
        signature: Signature | None = None if unknown else call_cache.find(key)
        if signature is None:
            arguments, keywords, _ = temporaries.substitute(engine, method, arguments, keywords, fills=False)
            call = BUILDERS[method.kind](engine.comm, *arguments, **keywords).named(method.label, form)
            signature = consistency.signature_of(call, engine.comm.rank, engine.comm.size)
            if not unknown:
                call_cache.remember(key, signature)
        return signature

    return of_name(method.label) if method.kind.neighbors else sign


def _likeness(argument: Any) -> object:
    """Equal for arguments that give one signature, as describing them takes ten times as long. None if unknown."""
    if type(argument) is ndarray:
        return argument.dtype, argument.shape, argument.flags.num
    if argument is None or argument is MPI.IN_PLACE or type(argument) is int:
        return repr(argument)
    if type(argument) is MPI.Op:
        return op_name(argument)
    # The address tells whether two overlap.
    return (argument.dtype, argument.shape, argument.strides, argument.data.ptr) if is_fixed(argument) else None
