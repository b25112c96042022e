"""A call through scratch, for a transport that cannot take its buffers as they are.

Each segment is copied to scratch beside the arrays. There it is contiguous and exportable, its blocks are in any
order that the transport wants, and a half type can be float32.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mpi4py import MPI

from .._calls import elements, kinds
from .._calls.buffer import Blocks, Buffer, Part
from .._calls.call import Call
from .._calls.kinds import Pattern
from .._calls.on_stream import OnStream
from .._control.plan_cache import PlanCache
from .._control.plane import Attempt
from .._diagnostics.counters import count_fallback
from .._errors import CollectiveError
from .._memory import alignment
from . import library
from .base import Run, Unavailable
from .context import Context
from .pipeline import Piece, Pipeline, Segment
from .scratch import Scratch

PATTERNS = (Pattern.ALLREDUCE, Pattern.REDUCE, Pattern.BCAST, Pattern.ALLGATHER, Pattern.REDUCE_SCATTER)


class Needs(NamedTuple):
    """How a transport wants a call packed."""

    transport: str
    widen: bool = True
    """Half types are combined more than once."""
    on_host: bool = False
    """Some rank's arrays are."""
    order: Sequence[int] | None = None
    """The ranks, as their blocks are to lie. The counts and parts of a segment's call are in this order too."""
    mapper: PlanCache | None = None
    """The plan cache of the ranks that will map the scratch, if any will."""


def run(context: Context, needs: Needs, inner: Run, call: Call) -> None:
    """Collective. For the PATTERNS. `inner` gets a call on scratch, in place but for Reduce_scatter."""
    control, on = context.control, call.on_stream
    # One stream has all the cache's scratch, so that no call has to block for a block that another stream still uses.
    ours = on if on and on.graph else OnStream(call.device, call.device.stream)
    packer = _Packer(call, needs, ours, control.rank, control.size)
    budget = context.segment_size(needs.on_host, call.bucket)
    width = alignment.round_up(alignment.slot_size(packer.longest, packer.widths, budget))

    def carry(segment: Segment) -> None:
        try:
            inner(packer.call_for(segment))
        except Unavailable as error:
            if segment.number:
                raise CollectiveError(f"{needs.transport} failed in the middle of the call: {error}") from None
            raise

    def move(block: int, width: int) -> None:
        packer.block, pipeline = block, Pipeline(control)
        steps = [pipeline.local(packer.load), pipeline.barrier, carry, pipeline.local(packer.store)]
        pipeline.run(packer.longest, width, steps)

    cache = context.pools.of(call.device.memory)
    if ours.graph:
        with Attempt() as attempt:
            block = ours.graph.scratch(cache, width * packer.widths)
        if problem := control.first_error(attempt.error):
            raise Unavailable(problem)
        move(block, width)
        return
    if on:
        ours.stream.follow(on.stream.handle)
    try:
        scratch = Scratch(control, cache, width, packer.widths, call.bucket and budget, ours.stream)
        _with_scratch(context, needs, call, scratch, move)
    finally:
        if on:
            ours.stream.precede(on.stream.handle)


def _with_scratch(
    context: Context, needs: Needs, call: Call, scratch: Scratch, move: Callable[[int, int], None]
) -> None:
    """Collective. Call `move` with the block and the width of a segment on which the ranks agree, and free it."""
    device, mapper, transient = call.device, needs.mapper, False
    try:
        width, shortage, problem, transient = scratch.agree(mapped=mapper is not None)
        if problem:
            transient = True
            raise Unavailable(problem)
        if shortage:
            count_fallback(call.label, needs.transport, shortage, trouble=True)
        if transient and call.stream_ordered:
            count_fallback(call.label, "stream", "the cache cannot keep the scratch that peers map", trouble=False)
        move(scratch.block, width)
    finally:
        # Only now, as a call inside may have ended all loans. Host memory may be freed under a mapping.
        if mapper and not context.control.monitor.failure:
            mapper.lend(context.pools.of(device.memory), None if device.is_host else scratch.block or None)
            if transient:
                mapper.reset() if mapper is context.plans else mapper.take_back_loans()
        scratch.free(device.stream)


class _Packer:
    """The copies of a call into and out of scratch.

    The scratch has a region for the data, then one for the result of a Reduce_scatter, then one for half types on their
    way in and out. Positions and widths are in bytes of the program's arrays.
    """

    def __init__(self, call: Call, needs: Needs, on: OnStream, rank: int, size: int) -> None:
        self._call, self._on, self._stream, self.block = call, on, on.stream, 0
        self._half = call.first.element.dtype if needs.widen and library.widens(call.reduction) else None
        self._scale = 1 if self._half is None else 2
        wide = call.first.element if self._half is None else elements.of_datatype(MPI.FLOAT)
        self._element = elements.of_datatype(MPI.BYTE) if call.op is None else wide
        self._scatters, self._gathers = (
            call.kind.pattern is each for each in (Pattern.REDUCE_SCATTER, Pattern.ALLGATHER)
        )
        sends, recvs = call.ranges(rank)
        self._own, self._blocks = 0, [(0, call.nbytes)]
        if not call.kind.elementwise:
            order = needs.order or range(size)
            self._own, self._blocks = order.index(rank), [(sends if self._scatters else recvs)[each] for each in order]
        self._own_offset = sends[0][0] if sends else 0
        self.longest = max(nbytes for _, nbytes in self._blocks)
        self.widths = len(self._blocks) * (self._scale * (1 + self._scatters) + (self._half is not None))
        """The size of the scratch, in widths."""

    def call_for(self, segment: Segment) -> Call:
        call, element = self._call, self._element
        counts = [segment.length(nbytes) * self._scale // element.size for _, nbytes in self._blocks]
        whole = self._buffer(self.block, sum(counts))
        if self._scatters:
            result = self._buffer(self._results(segment), counts[self._own])
            part = Call(kinds.REDUCE_SCATTER, whole, result, call.op, counts=counts)
        elif self._gathers:
            starts = itertools.accumulate(counts, initial=0)
            blocks = Blocks(whole, list(map(Part, starts, counts, itertools.repeat(element))))
            part = Call(kinds.ALLGATHERV, blocks, blocks)
        else:
            part = Call(call.kind, call.send and whole, call.recv and whole, call.op, call.root)
        return part.named(call.label, call.form).on(call.on_stream and self._on)

    def load(self, segment: Segment) -> None:
        send, pieces, raw = self._call.send, segment.pieces(self._blocks), self._raw(segment)
        total = sum(piece.nbytes for piece in pieces)
        if self._gathers:
            pieces = [pieces[self._own]._replace(offset=self._own_offset + segment.position)]
        if send:
            for offset, packed, nbytes in _joined(pieces):
                send.read(self._stream.copy, raw + packed, offset, nbytes)
        if self._half is not None:
            self._stream.convert(self.block, raw, total // 2, self._half, True)
        self._settle()

    def store(self, segment: Segment) -> None:
        recv, pieces, source = self._call.recv, segment.pieces(self._blocks), self.block
        if self._scatters:
            pieces, source = [Piece(segment.position, 0, pieces[self._own].nbytes)], self._results(segment)
        if recv and (total := sum(piece.nbytes for piece in pieces)):
            if self._half is not None:
                self._stream.convert(raw := self._raw(segment), source, total // 2, self._half, False)
                source = raw
            for offset, packed, nbytes in _joined(pieces):
                recv.write(self._stream.copy, source + packed, offset, nbytes)
        self._settle()

    def _settle(self) -> None:
        if not self._call.stream_ordered:
            self._stream.synchronize()

    def _results(self, segment: Segment) -> int:
        return self.block + len(self._blocks) * self._scale * segment.width

    def _raw(self, segment: Segment) -> int:
        return self.block if self._half is None else self.block + (self.widths - len(self._blocks)) * segment.width

    def _buffer(self, address: int, count: int) -> Buffer:
        return Buffer(address, count, count * self._element.size, self._element, self._call.device)


def _joined(pieces: list[Piece]) -> list[Piece]:
    """The pieces that are not empty, with neighbors in the array as one."""
    runs: list[Piece] = []
    for piece in pieces:
        if runs and runs[-1].offset + runs[-1].nbytes == piece.offset:
            runs[-1] = runs[-1]._replace(nbytes=runs[-1].nbytes + piece.nbytes)
        elif piece.nbytes:
            runs.append(piece)
    return runs
