"""Staged reductions in which the MPI library only moves bytes.

A segment is cut into a piece for each rank. Each rank is sent its piece by all the others, and combines them in rank
order: on its GPU, straight from pinned memory, if its arrays are there. Then the results are gathered. While the
library moves one segment, the stream downloads the next, and combines or uploads an earlier one.
"""

import itertools
from typing import Any

from mpi4py import MPI

from ..._calls.call import Call
from ..._calls.kinds import Pattern
from ..._calls.peers import Peers
from ..._device import HOST
from ..._device.base import ReduceCopy
from ..._diagnostics.counters import count_fallback
from ..._errors import error_text
from ..._memory import alignment
from .. import scratch
from ..context import Context
from ..pipeline import Pipeline, Segment

MAX_RANKS = 64
"""With more, the pieces are so small that the library's own algorithms are better."""

_PATTERNS = (Pattern.ALLREDUCE, Pattern.REDUCE, Pattern.REDUCE_SCATTER)
# A slot holds a segment from its download to its upload. An inbox holds the pieces from the others.
_SLOTS, _INBOXES = 3, 2
_LONGEST_SEGMENT = 1 << 30  # MPI 3 counts in 32 bits.
_at = MPI.buffer.fromaddress


def suits(context: Context, call: Call, peers: Peers) -> bool:
    """Whether a staged call that can be cut goes this way."""
    if call.reduction is None or call.kind.pattern not in _PATTERNS:
        return False
    if context.settings.reproducible and call.order_matters:
        return True
    # It takes no account of nodes, as the library may, and each rank sends to every other.
    flat = 1 < context.control.size <= MAX_RANKS and not context.topology.has_two_levels
    return flat and call.nbytes >= context.settings.gpu_combine_threshold and peers.on_gpus


def run(context: Context, call: Call) -> None:
    settings, control, size = context.settings, context.control, context.control.size
    segment = min(settings.segment_size, settings.gpu_combine_segment_size, call.bucket // 8 or _LONGEST_SEGMENT)
    # As much memory as the four segments of any other staged call. In a fused call that is half a bucket, as the cache
    # may keep the other half from a copy.
    segment = min(segment, _LONGEST_SEGMENT) * 4 // (_SLOTS + _INBOXES)
    longest = max(nbytes for _, nbytes in call.ranges(control.rank)[0])
    whole = call.kind.elementwise
    width = alignment.round_up(
        alignment.slot_size(call.bucket or (-(-longest // size) if whole else longest), size, segment)
    )
    pipeline, cache = Pipeline(control, call.device.stream), context.pools.of(call.device.staging)
    with scratch.or_heap(control, cache, call.label, width, (_SLOTS + _INBOXES) * size) as (block, width):
        steps, local = _Steps(context, call, block, width), pipeline.local
        stages = [local(steps.download)], [steps.scatter, local(steps.combine)], [steps.gather, local(steps.upload)]
        pipeline.run(longest, size * width if whole else width, *stages)


class _Steps:
    """What a rank does with each segment. `width` is the room for one rank's piece."""

    def __init__(self, context: Context, call: Call, block: int, width: int) -> None:
        self._comm, self._rank, self._size = context.control.comm, context.control.rank, context.control.size
        self._call, self._block, self._width = call, block, width
        self._stream, self._combiner = call.device.stream, call.device
        self._blocks = call.ranges(self._rank)[0]
        self._inbox_offsets = [rank * width for rank in range(self._size)]

    def download(self, segment: Segment) -> None:
        """It follows the last upload from its slot, on the same stream."""
        send = self._call.send or self._call.first
        for offset, packed, nbytes in segment.pieces(self._blocks):
            if nbytes:
                send.read(self._stream.copy, self._slot(segment) + packed, offset, nbytes)

    def scatter(self, segment: Segment) -> None:
        outgoing, starts = self._shares(segment)
        incoming = [outgoing[self._rank]] * self._size
        outgoing[self._rank] = incoming[self._rank] = 0
        inbox = _spec(self._inbox(segment), incoming, self._inbox_offsets)
        self._comm.Alltoallv(_spec(self._slot(segment), outgoing, starts), inbox)

    def combine(self, segment: Segment) -> None:
        """Where a rank combines is its own affair: the bits are the same."""
        call, (own, length) = self._call, self._own(segment)
        if not length:
            return
        sources = [self._inbox(segment) + offset for offset in self._inbox_offsets]
        sources[self._rank] = own
        work = [ReduceCopy(sources, [own], length)]
        try:
            if not (self._combiner.is_host or self._combiner.reaches(self._block)):
                raise RuntimeError("a kernel cannot reach ordinary host memory")
            launch = self._combiner.prepare(work, call.reduction)
        except Exception as error:
            # A kernel has no long double and a bound on its buffers, which are no failures.
            trouble = not isinstance(error, ValueError)
            count_fallback(call.label, "staged", f"the host combines after {error_text(error)}", trouble)
            self._combiner, launch = HOST, HOST.prepare(work, call.reduction)
        launch()

    def gather(self, segment: Segment) -> None:
        root, pieces = self._call.root, _spec(self._slot(segment), *self._shares(segment))
        if self._call.kind.pattern is Pattern.ALLREDUCE:
            self._comm.Allgatherv(MPI.IN_PLACE, pieces)
        elif root == self._rank:
            self._comm.Gatherv(MPI.IN_PLACE, pieces, root)
        elif root is not None:
            self._comm.Gatherv([_at(*self._own(segment)), MPI.BYTE], None, root)

    def upload(self, segment: Segment) -> None:
        call = self._call
        source, length = (
            (self._slot(segment), segment.length(call.nbytes)) if call.kind.elementwise else self._own(segment)
        )
        if call.recv and length:
            call.recv.write(self._stream.upload, source, segment.position, length)

    def _shares(self, segment: Segment) -> tuple[list[int], list[int]]:
        """The length of each rank's piece, and its offset in the slot."""
        lengths = [segment.length(nbytes) for _, nbytes in self._blocks]
        if self._call.kind.elementwise:
            share = min(self._width, alignment.round_up(-(-lengths[0] // self._size)))
            lengths = [max(0, min(share, lengths[0] - rank * share)) for rank in range(self._size)]
        return lengths, list(itertools.accumulate(lengths[:-1], initial=0))

    def _own(self, segment: Segment) -> tuple[int, int]:
        """The address and length of the piece that this rank combines."""
        lengths, starts = self._shares(segment)
        return self._slot(segment) + starts[self._rank], lengths[self._rank]

    def _slot(self, segment: Segment) -> int:
        return self._block + segment.number % _SLOTS * self._size * self._width

    def _inbox(self, segment: Segment) -> int:
        return self._block + (_SLOTS + segment.number % _INBOXES) * self._size * self._width


def _spec(address: int, counts: list[int], offsets: list[int]) -> list[Any]:
    return [_at(address, 0), counts, offsets, MPI.BYTE]
