"""Calls on a whole list of arrays. What `direct` can reach stays where it is; the rest is packed into buckets."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mpi4py import MPI

from ..._stats import count_call
from .. import offer, steps
from ..call import Call
from ..engine import Engine
from . import manifest, relay, unpacked
from .packing import Packed
from .request import Request

# What a plan counts for among those that a communicator keeps.
_ARRAYS_PER_PLAN = 4
_HEAVIEST_PLAN = 256


class _Plan(NamedTuple):
    unpacked: unpacked.Route
    bucket: int
    lanes: list[Packed]
    """Each holds arrays that can share a bucket."""
    relays: list[relay.Lane]


def run(engine: Engine, read: Callable[..., Request], *arguments: Any, op: MPI.Op | None = None) -> None:
    """Collective. `read` is the function of request.py that checks this rank's arguments."""
    # A generator, or a mapping, may hold no reference to the arrays that it gives.
    keep: list[Any] = []
    try:
        request = read(engine.context, keep, *arguments)
        for accelerator in request.accelerators.values():
            accelerator.wait(None)
    except Exception as error:
        engine.refuse(error, later=False)
        raise
    engine.drain()
    links = engine.context.links
    with links.mappings.lock:
        key, plan = links.look_up(offer.fingerprint_of(request.serial))
        if plan is None:
            plan = _plan(engine, request)
            links.remember(key, plan, min(_HEAVIEST_PLAN, 1 + request.count // _ARRAYS_PER_PLAN))
        for reason, trouble in plan.unpacked.fallbacks:
            engine.fall_back(request.label, "direct", reason, trouble)
        carried = {"direct": plan.unpacked.nbytes} if plan.unpacked.run() else {}
        engine.tidy()

    def carry(engine: Engine, call: Call) -> None:
        call.label, call.bucket = request.label, plan.bucket
        transport = engine.carry(call)
        carried[transport] = carried.get(transport, 0) + call.nbytes

    for packed in plan.lanes:
        if op is not None:
            carry(engine, Call("Allreduce", packed, packed, op))
        elif request.sends:
            carry(engine, Call("Bcast", packed, None, None, request.root))
        else:
            carry(engine, Call("Bcast", None, packed, None, request.root))
    for lane in plan.relays:
        relay.run(engine, request, lane, plan.bucket, carry)
    for transport, nbytes in carried.items():
        count_call(request.label, transport, nbytes)


def _plan(engine: Engine, request: Request) -> _Plan:
    """Collective."""
    context = engine.context
    manifests = offer.same_call(context.links.introduce(manifest.make(context, request)))
    items = manifest.items(request, manifests)
    route, left = unpacked.prepare(context, request, items)
    # Packed in this order, no array is less aligned in its bucket than its size allows.
    left.sort(key=lambda item: -math.gcd(16, item.whole.nbytes))
    bucket = min(each.bucket for each in manifests)
    # All lanes take a block of one size, so the cache keeps one. But a short list needs no whole bucket.
    total = sum(item.whole.nbytes for item in left)
    bucket = min(bucket, steps.round_up(max(total, 4 * context.settings.host_segment_size)))
    if request.groups is not None:
        # Half for the relay, and half for the calls that fill and empty it.
        return _Plan(route, steps.round_up(bucket // 2), [], relay.lanes(context, request, left))

    lanes: dict[object, list[manifest.Item]] = {}
    for item in left:
        lanes.setdefault((request.op and item.whole.type, item.places), []).append(item)
    me = context.team.rank
    views = [[(item.targets.get(me) or item.sources[me]).view for item in lane] for lane in lanes.values()]
    return _Plan(route, bucket, [Packed(context, request, [each]) for each in views], [])
