"""Stream-ordered calls that the compiled module has not taken: their streams, their graphs and their fallbacks."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from .. import _device
from .._calls.call import Call
from .._calls.lists import ListCall
from .._calls.on_stream import OnStream, not_captured
from .._control import consistency
from .._device.cuda.driver import beside_captures
from .._diagnostics import staging
from .._diagnostics.counters import count_call, count_fallback
from .._diagnostics.flight_recorder import OUTCOME
from .._errors import MismatchError, UnsupportedError
from .._memory import cache, graphs
from .._transports.direct.stream_messages import Outcome, Side
from .channels import edges
from .channels.messages import End
from .engine import Engine

_ON_ANOTHER_GPU = "the stream is on another GPU than the arrays"


def of(label: str, stream: Any) -> OnStream:
    """Read the argument `stream`."""
    if not _device.has_gpu():
        raise UnsupportedError(f"{label} was given a stream, but this rank has no GPU: pass stream=None")
    device, handle = _device.frontend().queue_of(stream)
    with beside_captures(), cache.without_waits():
        return OnStream(device, device.stream_at(handle), graphs.capturing(device, handle))


def run(engine: Engine, call: Call | ListCall, arguments: Sequence[object], on: OnStream) -> None:
    """Collective. Queue a call on the program's stream, or else wait for that and say why."""
    with _in_graph(on):
        if isinstance(call, ListCall):
            engine.drain()
            engine.run(call.on(on), arguments, ())
        elif engine.planner is None:
            _block(call.label, on, "an intercommunicator's calls wait for the GPU")
            engine.run(call.blocking(), arguments)
        elif not call.kind.planned:
            _run_as_messages(engine, call, arguments, on)
        elif call.device is on.device:
            engine.drain_requests()
            engine.run(call.on(on), arguments, ())
        else:
            _run_elsewhere(engine, call, arguments, on)


def sendrecv(engine: Engine, send: End | None, recv: End | None, on: OnStream) -> Outcome | None:
    """Make a Sendrecv. None if it is left to the caller, as an ordinary one, and the stream has been waited for."""
    with _in_graph(on):
        if engine.planner is None:
            _block("Sendrecv", on, staging.NOT_SET_UP if engine.is_intra else staging.INTERCOMMUNICATOR)
            return None
        sides = (
            Side(end.buffer, [(end.peer, end.buffer.parts()[0])], end.tag) if end else Side() for end in (send, recv)
        )
        with engine.monitor.during("Sendrecv, on a stream"):
            outcome = engine.planner.stream_messages.sendrecv(on, *sides)
        if outcome.obstacle:
            _block("Sendrecv", on, outcome.obstacle)
    nbytes = (send.buffer.nbytes if send else 0) + outcome.nbytes
    count_call("Sendrecv", "staged" if outcome.obstacle else "direct", nbytes)
    return outcome


def refuse_messages(engine: Engine, label: str, error: Exception) -> None:
    """Collective. Tell the others that this rank cannot make a collective that is made of messages."""
    assert engine.planner
    engine.drain_requests()
    with engine.monitor.during(label), contextlib.suppress(MismatchError):
        engine.planner.stream_messages.agree(consistency.refusal(label, error).text)


@contextlib.contextmanager
def _in_graph(on: OnStream) -> Iterator[None]:
    """A captured call may allocate, compile and map, which the default mode of capture forbids.

    No mode allows a wait for the whole GPU, which is how the cache waits for a block of the program's.
    """
    if on.graph is None:
        graphs.sweep()
        yield
        return
    with beside_captures(), cache.without_waits():
        on.graph.begin_call(on.stream)
        try:
            yield
        finally:
            on.graph.end_call(on.stream)


def _block(label: str, on: OnStream, reason: str) -> None:
    if on.graph:
        raise not_captured(label, reason)
    count_fallback(label, "stream", reason, trouble=False)
    on.stream.synchronize()


def _run_as_messages(engine: Engine, call: Call, arguments: Sequence[object], on: OnStream) -> None:
    assert engine.planner and call.send and call.recv
    comm = engine.comm
    sources, destinations = edges.neighbors(comm) if call.kind.neighbors else edges.everyone(comm.rank, comm.size)
    send = Side(call.send, edges.parts_along(call, call.send.parts(), destinations, sends=True))
    recv = Side(call.recv, edges.parts_along(call, call.recv.parts(), sources, sends=False))
    engine.drain_requests()
    with engine.monitor.during(f"{call.label}, on a stream") as entry:
        obstacle = engine.planner.stream_messages.collective(call.label, on, send, recv)
        entry[OUTCOME] = None if obstacle else "direct"
    if obstacle:
        _block(call.label, on, obstacle)
        engine.run(call.blocking(), arguments)
    else:
        count_call(call.label, "direct", call.nbytes)


def _run_elsewhere(engine: Engine, call: Call, arguments: Sequence[object], on: OnStream) -> None:
    """This rank's arrays are empty, on the host or on another GPU. The other ranks' may still be on their streams."""
    device, has_data = call.device, any(buffer.nbytes for buffer in call.buffers)
    engine.drain_requests()
    try:
        if on.graph and has_data:
            raise not_captured(call.label, "an array is on the host" if device.is_host else _ON_ANOTHER_GPU)
        if has_data:
            on.stream.synchronize()
            for buffer in call.buffers:
                buffer.device.wait(None)
    except Exception as error:
        engine.refuse(call.label, error, later=False)
        raise
    if not device.is_host:
        count_fallback(call.label, "stream", _ON_ANOTHER_GPU, trouble=True)
    try:
        engine.run(call.on(OnStream(device, device.stream, on.graph)), arguments, ())
    finally:
        device.stream.synchronize()
