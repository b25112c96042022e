"""Alltoall(v) and Reduce_scatter in place on GPUs, whose steps overwrite each other's sources.

For each segment, executors run their steps into scratch of their own, and once all have, copy that to the targets. A
segment overwrites only bytes that it or an earlier one has read. So it takes one barrier, and none on a single GPU.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ..._calls import steps
from ..._calls.call import Call
from ..._calls.peers import Peers
from ..._calls.strided import layouts
from ..._control.plane import Attempt
from ..._device.base import ReduceCopy
from ..._device.strides import Layout, StridedCopy
from ..._diagnostics.counters import count_fallback
from ..._memory import alignment
from ..base import Run, Unavailable
from ..context import Context
from ..pipeline import Pipeline, Segment
from ..scratch import Scratch
from . import kernels

_KEPT_SEGMENTS = 8
_Launches = tuple[Callable[[], None], Callable[[], None]]
"""They queue a segment's way into the scratch, and out of it."""


class _Move(NamedTuple):
    """One step, at the addresses where its executor reaches the blocks."""

    nbytes: int
    sources: list[Layout]
    target: Layout


def prepare(context: Context, call: Call, peers: Peers) -> Run:
    """Collective."""
    with Attempt() as attempt:
        share = _Share(context, call, peers)
    if problem := context.control.first_error(attempt.error):
        raise Unavailable(problem)
    return share.run


class _Share:
    """This rank's steps. Each has a slot in its scratch."""

    def __init__(self, context: Context, call: Call, peers: Peers) -> None:
        self._control, self._device, self._reduction = context.control, call.device, call.reduction
        self._plain, self._has_barriers = peers.divisible, len(peers.executors) > 1
        executors = [each[0] for each in steps.executors_for(call, peers)]
        locate = functools.partial(kernels.block, context, call, peers)
        self._moves = [
            _Move(
                step.nbytes,
                [locate(rank, "send", step.source_block) for rank, _ in step.sources],
                locate(step.targets[0][0], "recv", step.target_block),
            )
            for step, executor in zip(peers.steps, executors, strict=True)
            if executor == self._control.rank
        ]
        self._longest = max((step.nbytes for step in peers.steps), default=0)
        most_slots = max(Counter(executors).values(), default=1)
        self._width = alignment.slot_size(self._longest, most_slots, context.segment_size(on_host=False))
        self._cache = context.pools.of(self._device.memory)
        self._kept: dict[tuple[int, Segment], _Launches] = {}
        if self._moves:
            # Never run: it shows now, while there is a way out, whether the work can be done at all.
            self._launches(0, Segment(0, 0, self._width))

    def run(self, call: Call) -> None:
        """Raises Unavailable if there is no scratch at this time."""
        scratch = Scratch(self._control, self._cache, self._width, len(self._moves))
        try:
            terms = scratch.agree()
            if terms.problem:
                raise Unavailable(terms.problem)
            if terms.shortage:
                count_fallback(call.label, "direct", terms.shortage, trouble=True)
            self._move(scratch.block, terms.segment)
        finally:
            scratch.free()

    def _move(self, block: int, width: int) -> None:
        stream = self._device.stream
        pipeline = Pipeline(self._control, stream)

        def collect(segment: Segment) -> None:
            if self._moves:
                self._prepared(block, segment)[0]()
                if self._has_barriers:
                    stream.synchronize()

        def deliver(segment: Segment) -> None:
            if self._moves:
                self._prepared(block, segment)[1]()

        barriers = [pipeline.barrier] * self._has_barriers
        pipeline.run(self._longest, width, [pipeline.local(collect), *barriers, pipeline.local(deliver)])

    def _prepared(self, block: int, segment: Segment) -> _Launches:
        """The cache mostly gives a repeated call the same block, and packing the launches takes longer than they do."""
        if (block, segment) not in self._kept:
            if len(self._kept) >= _KEPT_SEGMENTS:
                self._kept.clear()
            self._kept[block, segment] = self._launches(block, segment)
        return self._kept[block, segment]

    def _launches(self, block: int, segment: Segment) -> _Launches:
        device, position = self._device, segment.position
        slots = [
            (move, block + number * segment.width, length)
            for number, move in enumerate(self._moves)
            if (length := segment.length(move.nbytes))
        ]
        if self._plain:
            into = [ReduceCopy([each.address + position for each in move.sources], [at], n) for move, at, n in slots]
            out = [ReduceCopy([at], [move.target.address + position], n) for move, at, n in slots]
            return device.prepare(into, self._reduction), device.prepare(out, None)
        packs = [copy for move, at, n in slots for copy in _packing(move.sources[0], position, at, n)]
        unpacks = [
            StridedCopy(copy.source, copy.target, copy.nbytes)
            for move, at, n in slots
            for copy in _packing(move.target, position, at, n)
        ]
        return device.stream.prepare_strided(packs), device.stream.prepare_strided(unpacks)


def _packing(layout: Layout, start: int, address: int, nbytes: int) -> list[StridedCopy]:
    """The copies that bring `nbytes` of a layout, from number `start` on, to one run at `address`."""
    copies = []
    for piece in layouts.tail(layout, start):
        if length := min(nbytes, piece.nbytes):
            copies.append(StridedCopy(Layout(address, length), piece, length))
            address, nbytes = address + length, nbytes - length
    return copies
