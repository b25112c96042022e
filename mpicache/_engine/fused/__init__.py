"""The plan of a fused call. What `direct` can reach stays where it is; the rest is packed into buckets."""

import functools
import math
from collections.abc import Callable

from ..._calls import kinds
from ..._calls.call import Call
from ..._calls.lists import ListCall
from ..._calls.on_stream import OnStream, not_captured
from ..._control.plane import Attempt
from ..._diagnostics.counters import count_call, count_fallback
from ..._memory import alignment
from ..._transports import manifest
from ..._transports.base import Unavailable
from ..._transports.context import Context, SubEngine
from ..._transports.direct import lists, stream_ordered
from ..._transports.packed_list import Packed
from ..._transports.pipeline import perform
from . import relay

# What a plan counts for among those that a communicator keeps.
_ARRAYS_PER_PLAN = 4
_HEAVIEST_PLAN = 256


class ListPlan:
    """How the arrays of a list are divided between `direct` and calls on packed buckets."""

    def __init__(self, context: Context, call: ListCall, mapper: Context) -> None:
        """Collective. `mapper` has the registration cache for `direct`."""
        self._context, self.weight = context, min(_HEAVIEST_PLAN, 1 + call.count // _ARRAYS_PER_PLAN)
        manifests = manifest.gather(context, call)
        self._reached, left = lists.prepare(mapper, call, manifest.items(call, manifests))
        self._queue: Callable[[OnStream], None] | None = None
        self._why_blocks = call.on_stream and self._prepare_queue(call, call.on_stream, bool(left))
        # Packed in this order, no array is less aligned in its bucket than its size allows.
        left.sort(key=lambda item: -math.gcd(16, item.whole.nbytes))
        self._bucket = min(each.bucket for each in manifests.values())
        # A short list needs no whole segment. At level 1 a smaller block would be one more for the cache to keep.
        if not call.level:
            total = sum(item.whole.nbytes for item in left)
            self._bucket = min(self._bucket, alignment.round_up(max(total, 4 * context.settings.host_segment_size)))
        self._packed: list[Packed] = []
        """Each holds arrays that can share a bucket."""
        self._relayed = relay.lanes(context, call, left)
        if call.groups is not None:
            # At level 0 the relay is on the device too, so the calls that fill and empty it get the other half.
            half = alignment.round_up(self._bucket // 2)
            longest = max((alignment.round_up(lane.nbytes) * lane.windows for lane in self._relayed), default=0)
            self._bucket, self._relay_size = self._bucket if call.level else half, min(half, longest)
            return
        alike: dict[object, list[manifest.Item]] = {}
        for item in left:
            alike.setdefault((call.op_name and item.whole.type, item.places), []).append(item)
        me = context.control.rank
        for items in alike.values():
            self._packed.append(
                Packed(context, call, [[(item.targets.get(me) or item.sources[me]).view for item in items]])
            )

    def run(self, call: ListCall) -> str:
        """Collective. Run the part that `direct` carries."""
        for reason, trouble in self._reached.fallbacks:
            self._context.plans.count_fallback(call.label, "direct", reason, trouble)
        if call.on_stream and self._queue:
            self._queue(call.on_stream)
            return "direct"
        if call.on_stream:
            count_fallback(call.label, "stream", str(self._why_blocks), trouble=False)
            waits = [functools.partial(device.wait, None) for device in call.devices.values()]
            perform(self._context.control, [call.on_stream.stream.synchronize, *waits])
        if self._reached.run:
            self._reached.run()
        return "direct"

    def _prepare_queue(self, call: ListCall, on: OnStream, has_buckets: bool) -> str | None:
        """Collective. Make the function that queues a stream-ordered call, or else return why it has to block."""
        launches, obstacle = self._reached.launches, None
        if any(device is not on.device for device in call.devices.values()):
            obstacle = "an array is not on the stream's GPU"
        elif has_buckets:
            obstacle = ": ".join(["direct cannot carry all the arrays", *(why for why, _ in self._reached.fallbacks)])
        elif launches is None:
            obstacle = "an array has gaps, or its strides differ between ranks"
        try:
            if problem := self._context.control.first_error(obstacle):
                raise Unavailable(problem)
            self._queue = stream_ordered.prepare(self._context, on.device if call.devices else None, launches or ())
        except Unavailable as error:
            if on.graph:
                raise not_captured(call.label, error) from None
            return str(error)
        return None

    def run_buckets(self, engine: SubEngine, relays: relay.Relays, call: ListCall) -> str:
        """Collective. Run the rest, and count the whole call. Returns the transports that it took."""
        carried = {"direct": self._reached.nbytes} if self._reached.run else {}

        def stage(runner: SubEngine | None, part: Call) -> None:
            """Collective. The ranks that have a `runner` make the call on it, and all hear of a failure."""
            with Attempt() as attempt:
                if runner:
                    transport = runner.carry(part.named(call.label, bucket=self._bucket))
                    carried[transport] = carried.get(transport, 0) + part.nbytes
            self._context.control.barrier(attempt.error)

        for packed in self._packed:
            if call.op is not None:
                stage(engine, Call(kinds.ALLREDUCE, packed, packed, call.op))
            else:
                stage(engine, Call(kinds.BCAST, call.sends and packed, call.recvs and packed, None, call.root))
        for lane in self._relayed:
            relays.run(call, lane, self._relay_size, stage)
        for transport, nbytes in carried.items():
            count_call(call.label, transport, nbytes)
        return ", ".join(carried)
