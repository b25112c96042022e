"""A call in rounds, for a transport that cannot take its buffers as they are.

Each round's data is copied to scratch beside the arrays. There it is contiguous and exportable, its blocks are in any
order that the transport wants, and a half type can be float32.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mpi4py import MPI

from .._calls import Blocks, Buffer, Part, alignment, elements
from .._calls.call import ELEMENTWISE, Call, Range
from .._control.plan_cache import Links
from .._control.plane import Attempt
from .._diagnostics.counters import count_fallback
from .._errors import CollectiveError, error_text
from . import library, scratch
from .context import Context, Unavailable


class Needs(NamedTuple):
    """What the transport asks for."""

    transport: str
    widen: bool = True
    """Half types are combined more than once."""
    on_host: bool = False
    """Some rank's arrays are."""
    order: Sequence[int] | None = None
    """The ranks, as their blocks are to lie. The counts and parts of a round's call are in this order too."""
    mapper: Links | None = None
    """Those of the team whose ranks will map the scratch."""


def run(context: Context, needs: Needs, inner: Callable[[Call], None], call: Call) -> None:
    """Collective. For Allreduce, Reduce, Bcast, Allgather and Reduce_scatter, with their v forms.

    `inner` gets a call on scratch, in place but for Reduce_scatter.
    """
    team, device = context.team, call.device
    rounds = _Rounds(call, needs, team.rank, team.size)
    cache = context.pools.of(device.memory)
    budget = context.segment_size(needs.on_host, call.bucket)
    width = alignment.round_up(alignment.slot_size(rounds.longest, rounds.widths, budget))
    block, shortage, transient = 0, None, False
    try:
        block, width, shortage = scratch.reserve(cache, width, rounds.widths, call.bucket and budget, device.stream)
    except Exception as error:
        width, shortage = 0, error_text(error)
    try:
        # A block that peers have mapped cannot be freed, which a cache that is short of memory needs to do.
        transient = bool(team.agree("" if shortage or not cache.keeps(width * rounds.widths) else None))
        if transient and (shortage := team.agree(shortage)):
            if not (width := team.merge(width, min)):
                raise Unavailable(shortage)
            count_fallback(call.label, needs.transport, shortage, trouble=True)
        if transient and call.queued and needs.mapper:
            count_fallback(call.label, "stream", "the cache cannot keep the scratch that peers map", trouble=False)
        attempt = Attempt()
        for position in range(0, rounds.longest, width):
            part = rounds.call_at(block, position, width)
            with attempt:
                rounds.load(block, position, width)
            team.confirm(attempt.error)
            try:
                inner(part)
            except Unavailable as error:
                if position:
                    raise CollectiveError(f"{needs.transport} failed in the middle of the call: {error}") from None
                raise
            with attempt:
                rounds.store(block, position, width)
        team.confirm(attempt.error)
    finally:
        # In an abandoned call a late rank may still write to the block.
        if not team.monitor.failure:
            # Only now, as a call inside may have ended all loans. Host memory may be freed under a mapping.
            if mapper := needs.mapper:
                mapper.lend(cache, None if device.is_host else block or None)
                if transient:
                    mapper.reset() if mapper is context.links else mapper.give_back()
            if block:
                cache.free(block, device.stream)


class _Rounds:
    """The scratch has a region for the data, then one for the result of a Reduce_scatter, then one for half types on
    their way in and out. Positions and widths are in bytes of the user's arrays."""

    def __init__(self, call: Call, needs: Needs, rank: int, size: int) -> None:
        self._call, self._stream = call, call.device.stream
        self._half = call.first.element.dtype if needs.widen and library.widens(call.reduction) else None
        self._scale = 1 if self._half is None else 2
        wide = call.first.element if self._half is None else elements.of_datatype(MPI.FLOAT)
        self._element = elements.of_datatype(MPI.BYTE) if call.op is None else wide
        self._scatters = call.family == "Reduce_scatter"
        sends, recvs = call.ranges(rank)
        self._own, self._blocks = 0, [(0, call.nbytes)]
        if call.method not in ELEMENTWISE:
            order = needs.order or range(size)
            self._own, self._blocks = order.index(rank), [(sends if self._scatters else recvs)[each] for each in order]
        self._own_offset = sends[0][0] if sends else 0
        self.longest = max(nbytes for _, nbytes in self._blocks)
        self.widths = len(self._blocks) * (self._scale * (1 + self._scatters) + (self._half is not None))
        """The size of the scratch, in widths."""

    def call_at(self, block: int, position: int, width: int) -> Call:
        call, element = self._call, self._element
        counts = [length * self._scale // element.size for _, length in self._pieces(position, width)]
        whole = self._buffer(block, sum(counts))
        if self._scatters:
            result = self._buffer(self._results(block, width), counts[self._own])
            part = Call("Reduce_scatter", whole, result, call.op, counts=counts)
        elif call.family == "Allgather":
            starts = itertools.accumulate(counts, initial=0)
            blocks = Blocks(whole, [Part(start, count, element) for start, count in zip(starts, counts, strict=False)])
            part = Call("Allgatherv", blocks, blocks)
        else:
            part = Call(call.method, call.send and whole, call.recv and whole, call.op, call.root)
        part.label, part.queued = call.label, call.queued
        return part

    def load(self, block: int, position: int, width: int) -> None:
        send, pieces = self._call.send, self._pieces(position, width)
        total, raw = sum(length for _, length in pieces), self._raw(block, width)
        if self._call.family == "Allgather":
            raw += sum(length for _, length in pieces[: self._own])
            pieces = [(self._own_offset + position, pieces[self._own][1])]
        for start, offset, length in _joined(pieces) if send else ():
            assert send
            send.read(self._stream.copy, raw + start, offset, length)
        if self._half is not None:
            self._stream.convert(block, raw, total // 2, self._half, True)
        self._settle()

    def store(self, block: int, position: int, width: int) -> None:
        recv, pieces, source = self._call.recv, self._pieces(position, width), block
        if self._scatters:
            pieces, source = [(position, pieces[self._own][1])], self._results(block, width)
        if recv and (total := sum(length for _, length in pieces)):
            if self._half is not None:
                self._stream.convert(raw := self._raw(block, width), source, total // 2, self._half, False)
                source = raw
            for start, offset, length in _joined(pieces):
                recv.write(self._stream.copy, source + start, offset, length)
        self._settle()

    def _settle(self) -> None:
        if not self._call.queued:
            self._stream.synchronize()

    def _pieces(self, position: int, width: int) -> list[Range]:
        return [(offset + position, max(0, min(width, nbytes - position))) for offset, nbytes in self._blocks]

    def _results(self, block: int, width: int) -> int:
        return block + len(self._blocks) * self._scale * width

    def _raw(self, block: int, width: int) -> int:
        return block if self._half is None else block + (self.widths - len(self._blocks)) * width

    def _buffer(self, address: int, count: int) -> Buffer:
        return Buffer(address, count, count * self._element.size, self._element, self._call.device)


def _joined(pieces: list[Range]) -> list[list[int]]:
    """The offset when packed, the offset in the array and the length, with neighbours as one."""
    runs: list[list[int]] = []
    start = 0
    for offset, length in pieces:
        if runs and runs[-1][1] + runs[-1][2] == offset:
            runs[-1][2] += length
        elif length:
            runs.append([start, offset, length])
        start += length
    return runs
