"""The transports that a call tries, in order. All ranks make the same plan, from the same descriptions."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .._calls.call import Call
from .._calls.on_stream import not_captured
from .._calls.peers import Peers
from .._control.plane import Attempt
from .._diagnostics.counters import NOT_ALLOWED, count_fallback
from .._errors import CollectiveError
from .._transports import exchange
from .._transports.base import Run, Transport, Unavailable
from .._transports.context import Context
from .._transports.pipeline import perform
from . import choice

_BLOCKS = (
    "only direct, shared and nccl, with every rank's arrays on a GPU, can return before the GPU has finished, "
    "and not in every call that needs scratch"
)


class _Route(NamedTuple):
    """A transport that has been prepared for a call."""

    transport: str
    run: Run
    fallbacks: tuple[tuple[str, str, bool], ...]
    """What was passed over to get here: the transport, the reason, and whether that is a failure."""
    blocks: bool
    """It runs a stream-ordered call as a blocking one."""


class Plan:
    """The routes of one call. Each is prepared when it is first needed, and the last cannot be unavailable.

    A captured call has none that blocks, so it raises when they run out.
    """

    weight = 1

    def __init__(self, context: Context, transports: Mapping[str, Transport], call: Call) -> None:
        """Collective."""
        self._context = context
        objections = {name: reason for name, each in transports.items() if (reason := each.objection(call))}
        peers = exchange.gather_peers(context, call, any(each.maps_arrays for each in transports.values()), objections)
        self._failures: dict[str, str] = {}
        self._unprepared = _routes(context, transports, call, peers, self._failures)
        self._routes = [next(self._unprepared)]
        self.first_run = self._routes[0].run
        self._peers, self.summary, self.transport = peers, peers[0].summary, self._routes[0].transport

    @property
    def why(self) -> str:
        place = (
            "on GPUs" if self._peers.on_gpus else "on the host" if self._peers.on_host else "on both the host and GPUs"
        )
        return f"the fastest that is allowed and able for this size {place}, on {self._context.topology}"

    def run(self, call: Call) -> str:
        """Collective. Returns the transport that it took."""
        context = self._context
        for name, run, fallbacks, blocks in self._routes:
            for fallback in fallbacks:
                context.plans.count_fallback(call.label, *fallback)
            try:
                if blocks and call.on_stream and self._peers.longest:
                    count_fallback(call.label, "stream", _BLOCKS, trouble=False)
                    perform(context.control, [call.on_stream.stream.synchronize])
                run(call.blocking() if blocks else call)
                break
            except Unavailable as failure:
                context.plans.count_fallback(call.label, name, str(failure), failure.trouble)
                self._failures[name] = str(failure)
                # The loop goes on with the route that this adds.
                if name == self._routes[-1].transport:
                    self._routes.append(next(self._unprepared))
            except CollectiveError:
                # Copies that were queued before the failure must not outlive the caller's arrays.
                with Attempt():
                    if not (call.stream_ordered or context.control.monitor.failure):
                        call.device.stream.synchronize()
                raise
        return name


def _routes(
    context: Context, transports: Mapping[str, Transport], call: Call, peers: Peers, failures: dict[str, str]
) -> Iterator[_Route]:
    """`failures` gains the reason of each transport that does not carry the call."""
    passed: list[tuple[str, str, bool]] = []
    is_captured = call.on_stream and call.on_stream.graph and peers.longest
    for name in itertools.chain(choice.preference(context, call, peers), [""]):
        if not name:
            name = "staged"
            passed.append((",".join(context.settings.transport), NOT_ALLOWED, True))
        transport = transports[name]
        if reason := transport.unsupported(call, peers):
            passed.append((name, reason, False))
            continue
        blocks = call.stream_ordered and not (peers.on_gpus and transport.queues(call, peers))
        if blocks and is_captured:
            continue
        try:
            run = transport.prepare(call.blocking() if blocks else call, peers)
        except Unavailable as failure:
            passed.append((name, str(failure), failure.trouble))
            continue
        failures.update({each: why for each, why, _ in passed})
        yield _Route(name, run, tuple(passed), blocks)
        passed = []
    failures.update({each: why for each, why, _ in passed if why is not NOT_ALLOWED})
    reasons = "".join(f". For {each}, {why}" for each, why in failures.items())
    raise not_captured(call.label, _BLOCKS + reasons)
