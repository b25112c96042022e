"""The routes that a call tries, in order. All ranks make the same plan, from the offers."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from .._calls import steps
from .._calls.call import ELEMENTWISE, Call
from .._control import topology
from .._transports import aware, direct, library, peer_access, peer_info, shared, staged, twolevel
from .._transports.context import Context, Unavailable
from .._transports.direct import stream_ordered
from .._transports.peer_info import PeerInfo
from .._transports.staged import gpu_reduce, single_shot
from . import choice

if TYPE_CHECKING:
    from .engine import Engine

NOT_ALLOWED = "no transport in coll_mpicache_transport can carry this call, so it is staged"


class Route(NamedTuple):
    transport: str
    run: Callable[[Call], None]
    fallbacks: tuple[tuple[str, str, bool], ...]
    """What was passed over to get here: the transport, the reason, and whether that is a failure."""
    queues: bool
    """It can return before the GPU has finished."""


class Plan:
    """A route is prepared when it is first needed, which is collective. The last cannot be unavailable."""

    def __init__(self, engine: "Engine", call: Call) -> None:
        context = engine.context
        offers = peer_info.gather(context, call, export="direct" in context.settings.transport)
        apart = _gpus_apart(context, call, offers)
        order, place = choice.preference(context, call, offers, apart)
        self._unprepared = _routes(engine, call, offers, order, apart)
        self.first = next(self._unprepared)
        self._prepared = [self.first]
        self.summary = offers[0].summary
        self.why = f"the fastest that is allowed and able for this size {place}"

    def route(self, number: int) -> Route:
        if number == len(self._prepared):
            self._prepared.append(next(self._unprepared))
        return self._prepared[number]


def _gpus_apart(context: Context, call: Call, offers: list[PeerInfo]) -> bool:
    """Collective. Whether each of several ranks really has a GPU of its own."""
    if "nccl" not in context.settings.transport or not all(each.gpu and each.longest for each in offers):
        return False
    if context.one_node:
        return len({each.gpu for each in offers}) == len(offers) > 1
    return topology.gpus_apart(context.team, context.topology, call.device.uuid)


def _routes(engine: "Engine", call: Call, offers: list[PeerInfo], order: list[str], apart: bool) -> Iterator[Route]:
    context, allowed = engine.context, engine.context.settings.transport
    queues = call.queued and all(each.gpu for each in offers)
    passed: list[tuple[str, str, bool]] = []
    for transport in [*(name for name in order if name in allowed), None]:
        if transport is None:
            transport = "staged"
            passed.append((",".join(allowed), NOT_ALLOWED, True))
        if reason := choice.obstacle(transport, context, call, offers, apart):
            passed.append((transport, reason, False))
            continue
        try:
            run = _prepare(transport, engine, call, offers, queues)
        except Unavailable as failure:
            passed.append((transport, str(failure), failure.trouble))
            continue
        yield Route(transport, run, tuple(passed), queues and transport in ("direct", "shared", "nccl"))
        passed = []


def _require_peer_access(context: Context, call: Call, offers: list[PeerInfo], maps: bool) -> None:
    """Collective. On several nodes the offers do not name the GPUs, and NCCL keeps to those of its first call."""
    if not context.one_node:
        peer_access.require(context, None if call.device.is_host else call.device, None, maps)
    elif len(peer_info.executors_of(offers)) > 1:
        layout = tuple(each.longest and each.gpu for each in offers)
        peer_access.require(context, call.device if layout[context.team.rank] else None, layout, maps)


def _prepare(
    transport: str, engine: "Engine", call: Call, offers: list[PeerInfo], queues: bool
) -> Callable[[Call], None]:
    context = engine.context
    if transport in ("direct", "shared", "nccl") and all(each.gpu for each in offers):
        _require_peer_access(context, call, offers, maps=transport != "nccl")
    if transport == "direct":
        return (stream_ordered.prepare_direct if queues else direct.prepare)(context, call, offers)
    if transport == "shared" and not queues:
        return shared.prepare(context, call, offers)
    # This also checks that the blocks fit.
    leaves_room = steps.leaves_room(call, offers)
    if transport == "native":
        return functools.partial(library.run_native, context.team.private)
    if leaves_room or not all(each.divisible for each in offers):
        return functools.partial(single_shot.run, context, context.team.private, team=context.team)
    if transport == "shared":
        return stream_ordered.prepare_shared(context)
    if transport == "twolevel":
        return twolevel.prepare(context, engine.levels, call, any(each.on_host for each in offers))
    if transport == "nccl":
        return engine.nccl.prepare(context, call, any(each.in_place for each in offers))
    if transport == "aware":
        return functools.partial(aware.run, context.team.private)
    if choice.combines_by_itself(context, call, offers):
        return functools.partial(gpu_reduce.run, context)
    if call.method in ELEMENTWISE:
        return functools.partial(staged.run_elementwise, context)
    return functools.partial(staged.run_blocks, context, max(each.longest for each in offers))
