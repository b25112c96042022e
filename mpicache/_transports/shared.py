"""The shared transport: a message passes, a segment at a time, through scratch that the executors map.

A rank's block has a slot for each step that the rank is part of, and a segment is one slot's worth of every step. Each
rank copies into and out of its own block only, and an executor works on its own arrays directly. So a segment takes
two barriers, and copying one out needs none before copying the next one in. The exchange that settles the blocks
serves as the first barrier, and one after the last copies tells all ranks of a failure.
"""

import functools
import struct
from collections.abc import Callable

from .._calls import steps
from .._calls.call import Call
from .._calls.peers import Peers
from .._control.plan_cache import Subject
from .._control.plane import Attempt
from .._device import HOST
from .._device.base import ReduceCopy, Stream
from .._diagnostics.counters import count_fallback
from .._memory import alignment
from . import exchange, pack, peer_access
from .base import Run, Transport, Unavailable
from .context import Context
from .direct import kernels
from .pipeline import Pipeline, Segment
from .scratch import Scratch, Terms

_FINGERPRINT = struct.Struct("<QQh??")
_LAYOUT = Subject.SCRATCH_LAYOUT
_End = tuple[int, int, int, tuple[int, ...]]
"""This rank's end of a step: the step's length, the offset in the array, the slot, and the step's executors."""


class Shared(Transport):
    """Collectives on one node through mapped scratch, for arrays that cannot be mapped themselves."""

    keeps_rank_order = takes_packed_lists = True

    def unsupported(self, call: Call, peers: Peers) -> str | None:
        return peer_access.several_nodes(self.context) or super().unsupported(call, peers) or peer_access.absent(peers)

    def queues(self, call: Call, peers: Peers) -> bool:
        return call.kind.pattern in pack.PATTERNS

    def prepare(self, call: Call, peers: Peers) -> Run:
        context = self.context
        peer_access.require_for(context, call, peers)
        if call.stream_ordered:
            needs = pack.Needs("shared", widen=False, mapper=context.plans)
            return functools.partial(pack.run, context, needs, self._direct_on_scratch)
        slots = _Slots(context, call, peers)
        with Attempt() as attempt:
            if slots.executes:
                # Never run: it shows now, while there is a way out, whether the work can be done at all.
                slots.work(call, dict.fromkeys(range(len(peers)), 0), Segment(0, 0, slots.width))
        if problem := context.control.first_error(attempt.error):
            raise Unavailable(problem)
        return slots.run

    def _direct_on_scratch(self, call: Call) -> None:
        """Run one segment of a stream-ordered call."""
        context = self.context

        def prepare() -> Run:
            peers = exchange.gather_peers(context, call, True, {})
            if reason := next((peer.not_exported for peer in peers if peer.not_exported), None):
                raise Unavailable(reason)
            return kernels.on_streams(context, call, peers)

        context.plans.get(exchange.fingerprint(Subject.CALL_ON_SCRATCH, call, context.control.rank), prepare)(call)


TRANSPORT = Shared


class _Slots:
    """Where the steps of a blocking call lie in the ranks' scratch, and this rank's copies and work on them."""

    def __init__(self, context: Context, call: Call, peers: Peers) -> None:
        self._control, self._plans, self._steps, me = context.control, context.plans, peers.steps, context.control.rank
        if peers.on_gpus:
            self._device, executors = call.device, peers.executors
            self._sharers = steps.executors_for(call, peers)
            """For each step, the executors that work on it."""
        else:
            self._device, executors = HOST, [rank for rank, peer in enumerate(peers) if peer.on_host]
            self._sharers = [tuple(executors)] * len(self._steps)
        self._lends, self.executes = peers.on_gpus, me in executors and bool(self._steps)
        # Where steps overwrite each other's sources, all of a segment is read before any of it is written.
        self._uses_own_arrays = not (steps.depend_on_order(call, peers) or call.bucket)

        counts = [0] * len(peers)
        self._slots: list[dict[int, int]] = []
        """For each step, the number of its slot on each of its ranks."""
        for step in self._steps:
            self._slots.append({rank: counts[rank] for rank, _ in step.sources + step.targets})
            for rank in self._slots[-1]:
                counts[rank] += 1
        self._own_slots = 0 if self._uses_own_arrays and executors == [me] else counts[me]
        self._longest = max((step.nbytes for step in self._steps), default=0)
        room = context.segment_size(not peers.on_gpus, call.bucket)
        self.width = alignment.slot_size(self._longest, max(1, *counts), room)
        self._roomy = room if call.bucket else 0
        """Fused calls take a block of one size where they can, so that the cache comes to keep only one."""
        self._sends, self._recvs = (
            [
                (step.nbytes, offset, slots[rank], sharers)
                for step, slots, sharers in zip(self._steps, self._slots, self._sharers, strict=True)
                for rank, offset in getattr(step, side)
                if rank == me
            ]
            for side in ("sources", "targets")
        )
        self._first = Segment(0, 0, self.width)
        self._splits: dict[object, tuple[int, int, list[tuple[int, int]]]] = {}
        self._cache = context.pools.of(self._device.memory)

    def run(self, call: Call) -> None:
        """Raises Unavailable if there is no scratch at this time."""
        scratch, identity = Scratch(self._control, self._cache, self.width, self._own_slots, self._roomy), 0
        try:
            if scratch.block:
                identity = self._device.identify(scratch.block)
                first = Segment(0, 0, scratch.segment) if scratch.shortage else self._first
                self._copy_in(call, scratch.block, first)
        except Exception as error:
            scratch.error = error
        # Until the call is known to have ended well, copies may still be queued on the block.
        last_user: Stream | None = call.device.stream
        try:
            mine = (
                identity,
                0 if scratch.error else scratch.segment,
                self._device.ordinal,
                bool(scratch.shortage),
                self.executes,
            )
            fingerprint = _LAYOUT.fingerprint(_FINGERPRINT.pack(*mine))
            terms, blocks = self._plans.get(fingerprint, functools.partial(self._map_blocks, scratch))
            if not terms.problem:
                if terms.shortage:
                    count_fallback(call.label, "shared", terms.shortage, trouble=True)
                self._move(call, scratch.block, blocks, terms)
            if terms.transient:
                self._plans.reset()
            last_user = None
        finally:
            scratch.free(last_user)
        if terms.problem:
            raise Unavailable(terms.problem)

    def work(self, call: Call, blocks: dict[int, int], segment: Segment) -> Callable[[], None]:
        """This executor's share of a segment. `blocks` has the address of each rank's."""
        own = self._control.rank if self._uses_own_arrays else None
        send, recv = (call.send or call.first).address + segment.position, call.first.address + segment.position
        works, width = [], segment.width
        for (nbytes, sources, targets, *_), slots, sharers in zip(self._steps, self._slots, self._sharers, strict=True):
            start, stop, _ = self._split(segment.length(nbytes), sharers)
            if start < stop:
                sources_at, targets_at = (
                    [start + (array + at if rank == own else blocks[rank] + slots[rank] * width) for rank, at in ends]
                    for array, ends in ((send, sources), (recv, targets))
                )
                works.append(ReduceCopy(sources_at, targets_at, stop - start))
        return self._device.prepare(works, call.reduction)

    def _map_blocks(self, scratch: Scratch) -> tuple[Terms, dict[int, int]]:
        """Collective. The terms of all ranks, and on an executor where each other rank's block is mapped."""
        registrations, handle = self._plans.registrations, None
        try:
            handle = registrations.export(self._device, scratch.block) if scratch.block else None
        except Exception as error:
            scratch.error = error
        all_terms, handles = zip(*self._plans.exchange((scratch.terms(mapped=True), handle)).values(), strict=True)
        terms = functools.reduce(Terms.join, all_terms)
        blocks: dict[int, int] = {}
        if terms.problem:
            return Terms(0, problem=terms.problem), blocks
        # Host memory may be freed under a peer's mapping.
        if self._lends:
            self._plans.lend(self._cache, scratch.block or None)
        with Attempt() as attempt:
            for rank, theirs in enumerate(handles):
                if self.executes and rank != self._control.rank and theirs:
                    blocks[rank] = registrations.map(self._device, rank, theirs, theirs.size)
        problem = self._control.first_error(attempt.error)
        return terms._replace(problem=problem and str(problem)), blocks

    def _move(self, call: Call, block: int, mapped: dict[int, int], terms: Terms) -> None:
        stream, blocks = call.device.stream, {**mapped, self._control.rank: block}
        pipeline = Pipeline(self._control, stream)

        def copy_in(segment: Segment) -> None:
            # The first segment is in already, unless a shortage has changed its length.
            if segment.position or terms.shortage:
                pipeline.local(functools.partial(self._copy_in, call, block))(segment)
                pipeline.barrier()

        def execute(segment: Segment) -> None:
            if self.executes:
                self.work(call, blocks, segment)()
                stream.synchronize()

        def copy_out(segment: Segment) -> None:
            for offset, slot, nbytes in self._copies(self._recvs, segment):
                call.first.write(stream.copy, block + slot, offset, nbytes)

        pipeline.run(
            self._longest, terms.segment, [copy_in, pipeline.local(execute), pipeline.barrier, pipeline.local(copy_out)]
        )

    def _copy_in(self, call: Call, block: int, segment: Segment) -> None:
        stream, send = call.device.stream, call.send or call.first
        for offset, slot, nbytes in self._copies(self._sends, segment):
            send.read(stream.copy, block + slot, offset, nbytes)
        # Also for a rank that only receives: its last segment must be out before executors write the next.
        stream.synchronize()

    def _copies(self, ends: list[_End], segment: Segment) -> list[tuple[int, int, int]]:
        """What passes through the block for one segment: offsets into the array and the block, and lengths."""
        _, position, width = segment
        return [
            (offset + position + start, slot * width + start, length)
            for nbytes, offset, slot, sharers in ends
            if position < nbytes
            for start, length in self._split(min(width, nbytes - position), sharers)[2]
        ]

    def _split(self, length: int, sharers: tuple[int, ...]) -> tuple[int, int, list[tuple[int, int]]]:
        """Where this rank's share of a slot starts and stops, and the offset and length of the parts to copy."""
        if (length, sharers) not in self._splits:
            start, stop = steps.share_of(length, sharers, self._control.rank)
            parts = [(0, start), (stop, length - stop)] if self._uses_own_arrays else [(0, length)]
            self._splits[length, sharers] = start, stop, [part for part in parts if part[1]]
        return self._splits[length, sharers]
