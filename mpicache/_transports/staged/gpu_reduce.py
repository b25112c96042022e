"""Staged reductions in which the MPI library only moves bytes.

A segment is cut into a piece for each rank. Each rank is sent its piece by all the others, and combines them in rank
order: on its GPU, straight from pinned memory, if its arrays are there. Then the results are gathered. While the
library moves one segment, the stream downloads the next, and combines or uploads an earlier one.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from mpi4py import MPI

from ..._calls import alignment
from ..._calls.call import Call
from ..._control.plane import Attempt
from ..._device import HOST
from ..._device.base import Event, ReduceCopy
from ..._diagnostics.counters import count_fallback
from ..._errors import error_text
from .. import scratch
from ..context import Context

METHODS = ("Allreduce", "Reduce", "Reduce_scatter", "Reduce_scatter_block")
MAX_RANKS = 64
"""With more, the pieces are so small that the library's own algorithms are better."""

# A slot holds a segment from its download to its upload. An inbox holds the pieces from the others.
_SLOTS, _INBOXES = 3, 2
_LONGEST_SEGMENT = 1 << 30  # MPI 3 counts in 32 bits.
_at = MPI.buffer.fromaddress


class _Round(NamedTuple):
    slot: int
    inbox: int
    position: int
    lengths: list[int]
    """Of each rank's piece. They lie one after another in the slot."""
    starts: list[int]


def run(context: Context, call: Call) -> None:
    settings, size = context.settings, context.team.size
    segment = min(settings.segment_size, settings.gpu_combine_segment_size, call.bucket // 8 or _LONGEST_SEGMENT)
    # As much memory as the four segments of any other staged call. In a fused call that is half a bucket, as the cache
    # may keep the other half from a copy.
    segment = min(segment, _LONGEST_SEGMENT) * 4 // (_SLOTS + _INBOXES)
    sends = call.ranges(context.team.rank)[0]
    longest = max(nbytes for _, nbytes in sends) if len(sends) > 1 else -(-call.nbytes // size)
    width = alignment.round_up(alignment.slot_size(call.bucket or longest, size, segment))
    cache = context.pools.of(call.device.staging)
    with scratch.agreed(context, cache, call.label, width, (_SLOTS + _INBOXES) * size) as (block, width):
        pipeline = _Pipeline(context, call, block, width)
        try:
            pipeline.run()
        finally:
            with pipeline.attempt:
                call.device.stream.synchronize()
    context.team.confirm(pipeline.attempt.error)


class _Pipeline:
    def __init__(self, context: Context, call: Call, block: int, width: int) -> None:
        self._comm, self._rank, self._size = context.team.private, context.team.rank, context.team.size
        self._call, self._block, self._width = call, block, width
        self._stream, self._combiner = call.device.stream, call.device
        self._blocks = call.ranges(self._rank)[0] if call.family == "Reduce_scatter" else None
        self.attempt = Attempt()

    def run(self) -> None:
        rounds = self._rounds()
        current, combined = self._download(next(rounds, None)), None
        while current:
            following = self._download(next(rounds, None))
            earlier, combined = combined, self._combine(*current)
            if earlier:
                self._deliver(*earlier)
            current = following
        if combined:
            self._deliver(*combined)

    def _rounds(self) -> Iterator[_Round]:
        size, width, total = self._size, self._width, self._call.nbytes
        segment = size * width
        end, step = (max(n for _, n in self._blocks), width) if self._blocks else (total, segment)
        for number, position in enumerate(range(0, end, step)):
            if self._blocks:
                lengths = [max(0, min(width, nbytes - position)) for _, nbytes in self._blocks]
            else:
                left = total - position
                share = min(width, alignment.round_up(-(-left // size)))
                lengths = [max(0, min(share, left - rank * share)) for rank in range(size)]
            slot, inbox = (self._block + at * segment for at in (number % _SLOTS, _SLOTS + number % _INBOXES))
            yield _Round(slot, inbox, position, lengths, list(itertools.accumulate(lengths[:-1], initial=0)))

    def _download(self, round: _Round | None) -> tuple[_Round, Event] | None:
        """It follows the last upload from its slot, on the same stream."""
        if round is None:
            return None
        send, copy = self._call.send or self._call.first, self._stream.copy
        with self.attempt:
            if self._blocks:
                for (offset, _), start, length in zip(self._blocks, round.starts, round.lengths, strict=True):
                    if length:
                        send.read(copy, round.slot + start, offset + round.position, length)
            else:
                send.read(copy, round.slot, round.position, sum(round.lengths))
            return round, self._stream.record()
        return round, HOST.stream.record()

    def _combine(self, round: _Round, downloaded: Event) -> tuple[_Round, Event]:
        rank, length = self._rank, round.lengths[self._rank]
        outgoing, incoming = list(round.lengths), [length] * self._size
        outgoing[rank] = incoming[rank] = 0
        offsets = [other * self._width for other in range(self._size)]
        with self.attempt:
            downloaded.synchronize()
        self._comm.Alltoallv(_spec(round.slot, outgoing, round.starts), _spec(round.inbox, incoming, offsets))
        sources = [round.inbox + offset for offset in offsets]
        sources[rank] = own = round.slot + round.starts[rank]
        with self.attempt:
            if length:
                self._queue(ReduceCopy(sources, [own], length))
            return round, self._stream.record()
        return round, HOST.stream.record()

    def _queue(self, work: ReduceCopy) -> None:
        """Where a rank combines is its own affair: the bits are the same."""
        call = self._call
        if not self._combiner.is_host:
            try:
                if not self._combiner.reaches(self._block):
                    raise RuntimeError("a kernel cannot reach ordinary host memory")
                kernel = self._combiner.prepare([work], call.reduction)
            except Exception as error:
                # A kernel has no long double and a bound on its buffers, which are no failures.
                trouble = not isinstance(error, ValueError)
                count_fallback(call.label, "staged", f"the host combines after {error_text(error)}", trouble)
                self._combiner = HOST
            else:
                kernel()
                return
        HOST.prepare([work], call.reduction)()

    def _deliver(self, round: _Round, combined: Event) -> None:
        call, pieces = self._call, _spec(round.slot, round.lengths, round.starts)
        own, length = round.slot + round.starts[self._rank], round.lengths[self._rank]
        with self.attempt:
            combined.synchronize()
        if call.method == "Allreduce":
            self._comm.Allgatherv(MPI.IN_PLACE, pieces)
        elif call.root == self._rank:
            self._comm.Gatherv(MPI.IN_PLACE, pieces, call.root)
        elif call.root is not None:
            self._comm.Gatherv([_at(own, length), MPI.BYTE], None, call.root)
        source, length = (own, length) if self._blocks else (round.slot, sum(round.lengths))
        if call.recv and length:
            with self.attempt:
                call.recv.write(self._stream.upload, source, round.position, length)


def _spec(address: int, counts: list[int], offsets: list[int]) -> list[Any]:
    return [_at(address, 0), counts, offsets, MPI.BYTE]
