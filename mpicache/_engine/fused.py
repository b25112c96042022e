"""Calls on a whole list of arrays. What `direct` can reach stays where it is; the rest is packed into buckets."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mpi4py import MPI

from .._calls import alignment
from .._calls.call import Call
from .._calls.lists import Request
from .._control.plane import Attempt
from .._diagnostics.counters import count_call
from .._diagnostics.flight_recorder import OUTCOME
from .._transports import manifest, peer_info
from .._transports.direct import unpacked
from .._transports.packing import Packed
from . import relay
from .engine import Engine

# What a plan counts for among those that a communicator keeps.
_ARRAYS_PER_PLAN = 4
_HEAVIEST_PLAN = 256


class _Plan(NamedTuple):
    unpacked: unpacked.Route
    bucket: int
    lanes: list[Packed]
    """Each holds arrays that can share a bucket."""
    relay: int
    relays: list[relay.Lane]


def run(engine: Engine, label: str, read: Callable[..., Request], *arguments: Any, op: MPI.Op | None = None) -> None:
    """Collective. `read` is the function of request.py that checks this rank's arguments."""
    # A generator, or a mapping, may hold no reference to the arrays that it gives.
    keep: list[Any] = []
    try:
        request = read(engine.context, keep, *arguments)
        for device in request.devices.values():
            device.wait(None)
    except Exception as error:
        engine.refuse(label, error, later=False)
        raise
    engine.drain()
    with engine.monitor.during(label, f"{label} of {request.count} arrays") as entry:
        carried = _carry(engine, request, op)
        entry[OUTCOME] = ", ".join(carried)
    for transport, nbytes in carried.items():
        count_call(label, transport, nbytes)


def _carry(engine: Engine, request: Request, op: MPI.Op | None) -> dict[str, int]:
    """Returns the bytes on each transport."""
    links = engine.context.links
    carried: dict[str, int] = {}
    with links.mappings.lock:
        key, plan = links.look_up(peer_info.fingerprint_of(request.serial))
        if plan is None:
            plan = _plan(engine, request)
            links.remember(key, plan, min(_HEAVIEST_PLAN, 1 + request.count // _ARRAYS_PER_PLAN))
        for reason, trouble in plan.unpacked.fallbacks:
            engine.fall_back(request.label, "direct", reason, trouble)
        if plan.unpacked.run:
            plan.unpacked.run()
            carried["direct"] = plan.unpacked.nbytes
        engine.tidy()

    def stage(part: Engine | None, call: Call) -> None:
        """Collective. The ranks that have a `part` run the call on it, and all hear of a failure."""
        with Attempt() as attempt:
            if part:
                call.label, call.bucket = request.label, plan.bucket
                transport = part.carry(call)
                carried[transport] = carried.get(transport, 0) + call.nbytes
        engine.context.team.confirm(attempt.error)

    for packed in plan.lanes:
        if op is not None:
            stage(engine, Call("Allreduce", packed, packed, op))
        elif request.sends:
            stage(engine, Call("Bcast", packed, None, None, request.root))
        else:
            stage(engine, Call("Bcast", None, packed, None, request.root))
    for lane in plan.relays:
        relay.run(engine, request, lane, plan.relay, stage)
    return carried


def _plan(engine: Engine, request: Request) -> _Plan:
    """Collective."""
    context = engine.context
    manifests = manifest.gather(context, request)
    items = manifest.items(request, manifests)
    route, left = unpacked.prepare(context, request, items)
    # Packed in this order, no array is less aligned in its bucket than its size allows.
    left.sort(key=lambda item: -math.gcd(16, item.whole.nbytes))
    bucket = min(each.bucket for each in manifests.values())
    # A short list needs no whole segment. At level 1 a smaller block would be one more for the cache to keep.
    if not request.level:
        total = sum(item.whole.nbytes for item in left)
        bucket = min(bucket, alignment.round_up(max(total, 4 * context.settings.host_segment_size)))
    if request.groups is not None:
        # At level 0 the relay is on the device too, so the calls that fill and empty it get the other half.
        half = alignment.round_up(bucket // 2)
        relays = relay.lanes(context, request, left)
        longest = max((alignment.round_up(lane.nbytes) * lane.windows for lane in relays), default=0)
        return _Plan(route, bucket if request.level else half, [], min(half, longest), relays)

    lanes: dict[object, list[manifest.Item]] = {}
    for item in left:
        lanes.setdefault((request.op and item.whole.type, item.places), []).append(item)
    me = context.team.rank
    views = [[(item.targets.get(me) or item.sources[me]).view for item in lane] for lane in lanes.values()]
    return _Plan(route, bucket, [Packed(context, request, [each]) for each in views], 0, [])
