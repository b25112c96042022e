"""The way in: from the arguments of a collective, in any form, to a call that its engine runs."""

import copy
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .._calls.arguments import BUILDERS, likely_nbytes
from .._calls.arrays import on_device
from .._calls.call import Call, op_name
from .._calls.kinds import BLOCKING, NONBLOCKING, PERSISTENT, REDUCE_SCATTER, REQUESTS, STREAM_ORDERED, Method
from .._calls.lists import Arguments, ListCall
from .._calls.on_stream import OnStream, not_captured
from .._control import consistency
from .._diagnostics.counters import count_fallback
from .._errors import MismatchError, UnsupportedError
from .._runtime import threads
from .._transports import library
from . import call_cache, persistent, producers, streams, temporaries
from .engine import Engine

_LONGEST_WITHOUT_SET_UP = 512 << 10  # Staging a few such calls takes about as long as set-up.
_PUT_OFF = "the communicator is one of many, so its set-up waits for more calls, a larger one or mpicache.wrap(comm)"


def enter(engine: Engine, method: Method, arguments: tuple[Any, ...], keywords: dict[str, Any], extra: Any) -> Any:
    """Make a call, and return what stands behind its request, if it has one.

    `extra` is a stream-ordered call's stream, a nonblocking one's arrays, or a persistent one's info.
    If this rank's arguments are refused, the other ranks hear of it wherever they will be listening.
    """
    key, form = call_cache.key_of(engine.serial, method, arguments, keywords), method.form
    call: Call | None = call_cache.find(key)
    if call is not None and form is BLOCKING and not keywords:
        return engine.run(call, arguments)
    kind = method.kind
    if engine.planner is None and engine.is_intra and form is not NONBLOCKING:
        if call := _without_set_up(engine, method, arguments, keywords):
            return engine.run(call, (*arguments, *keywords.values()), ())
        engine.set_up(method.label)
    try:
        on = _stream(method, extra, arguments, keywords) if form is STREAM_ORDERED else None
        if call is None:
            call = _describe(engine, method, arguments, keywords)
            if engine.planner and call_cache.may_repeat(call, engine.local.settings.sync_device):
                call_cache.remember(key, call, (*arguments, *keywords.values()))
    except Exception as error:
        _announce(engine, method, arguments, keywords, error)
        raise
    if form is BLOCKING:
        return engine.run(call, (*arguments, *keywords.values()) if keywords else arguments)
    if on:
        return streams.run(engine, call, (*arguments, *keywords.values()), on)
    if form is NONBLOCKING:
        return engine.submit(call, extra)
    is_agreed = (engine.planner and kind.planned) or engine.starts_in_channel(kind)
    if is_agreed and (problem := engine.first_error(method.label, None)):
        raise MismatchError(f"{method.label} was refused on {problem}")
    return persistent.create(engine, call, extra)


def enter_list(
    engine: Engine,
    label: str,
    read: Callable[..., Arguments],
    arguments: tuple[Any, ...],
    level: Any,
    op: MPI.Op | None,
    stream: Any,
) -> None:
    """Make a fused call, such as Allreduce_many. `read` is the reader of its arguments, in _calls/lists.py."""
    settings = engine.set_up(label).context.settings
    # A generator, or a mapping, may hold no reference to the arrays that it gives.
    keep: list[Any] = []
    try:
        on = None if stream is None else streams.of(label, stream)
        key = engine.serial, read(engine.comm, keep, *arguments, settings.memory_level if level is None else level)
        known: ListCall | None = call_cache.find(key)
        if known is None or not known.is_current():
            known = ListCall(key[1], keep)
            call_cache.remember(key, known, listed_arrays=known.count)
    except Exception as error:
        engine.refuse(label, error, later=False)
        raise
    call = copy.copy(known)
    call.op = op
    if on:
        streams.run(engine, call, keep, on)
    else:
        engine.drain()
        engine.run(call, keep)


def _without_set_up(
    engine: Engine, method: Method, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Call | None:
    """The call, if all ranks leave it to the MPI library. If not, the communicator may have been set up."""
    # Describing a Reduce_scatter can be collective, and the vote has to come first.
    is_simple = method.form is BLOCKING and method.kind.planned and method.kind is not REDUCE_SCATTER
    if not (is_simple and engine.may_put_off_set_up()):
        return None
    try:
        call = _describe(engine, method, arguments, keywords)
        signature = consistency.signature_of(call, engine.comm.rank, engine.comm.size)
        producers.wait(call, None, engine.local.settings.sync_device, engine.monitor)
    except Exception:
        # It is raised again after set-up, where the others can hear of it.
        return None
    if call.nbytes > _LONGEST_WITHOUT_SET_UP or not engine.put_off_set_up(method.label, signature):
        return None
    count_fallback(method.label, "direct", _PUT_OFF, trouble=False)
    return call


def _stream(method: Method, stream: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> OnStream:
    on = streams.of(method.label, stream)
    if on.graph and (why := temporaries.why_copied((*arguments, *keywords.values()))):
        raise not_captured(method.label, f"a strided view has to be copied, as {why}")
    return on


def _describe(engine: Engine, method: Method, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
    kind, form, label = method.kind, method.form, method.label
    if form in REQUESTS and not threads.possible():
        if any(map(on_device, (*arguments, *keywords.values()))):
            raise UnsupportedError(threads.why_not(f"{label} on a device array"))
        if kind.reduces and engine.local.settings.reproducible:
            raise UnsupportedError(threads.why_not(f"with coll_mpicache_reproducible, {label}"))
    call = BUILDERS[kind](engine.comm, *arguments, **keywords).named(label, form)
    if call.op is not None and call.reduction is None:
        if form in REQUESTS:
            library.check_op(call)
        if engine.local.settings.reproducible:
            what = f"{op_name(call.op)} on {call.first.element.name}"
            count_fallback(label, "reproducible", f"the MPI library chooses the order of {what}", trouble=True)
    return call


def _announce(
    engine: Engine, method: Method, arguments: tuple[Any, ...], keywords: dict[str, Any], error: Exception
) -> None:
    """Take this rank's part in the exchange, if any, with which the others start a call that it has refused."""
    planner, form = engine.planner, method.form
    if planner and form is STREAM_ORDERED and not method.kind.planned:
        streams.refuse_messages(engine, method.label, error)
    is_agreed = method.kind.planned or (form is PERSISTENT and engine.starts_in_channel(method.kind))
    if planner is None or not is_agreed or (form is NONBLOCKING and not planner.context.threads):
        return
    if form in (BLOCKING, NONBLOCKING):
        exchanges = planner.exchanges(method.kind, likely_nbytes(method.kind, engine.comm.size, arguments, keywords))
        if exchanges or (form is NONBLOCKING and engine.checks):
            engine.refuse(method.label, error, later=form is NONBLOCKING)
    elif form is STREAM_ORDERED:
        engine.refuse(method.label, error, later=False)
    else:
        engine.first_error(method.label, error)
