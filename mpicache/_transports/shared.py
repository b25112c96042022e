"""The shared transport: a message passes, a segment at a time, through scratch that the executors map.

A rank's block has a slot for each step that the rank is part of, and a round moves one slot's worth of every
step. Each rank copies into and out of its own block only, and an executor works on its own arrays directly. So a
round takes two barriers, and copying one round out needs none before copying the next one in. The exchange
that settles the blocks serves as the first barrier, and one after the last copies tells all ranks of a failure.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

from .._calls import alignment, steps
from .._calls.call import Call
from .._control.plane import Attempt
from .._device import HOST
from .._device.base import ReduceCopy, Stream
from .._device.exports import IpcHandle
from .._diagnostics.counters import count_fallback
from .._errors import error_text
from . import scratch
from .context import Context, Unavailable
from .peer_info import PeerInfo, executors_of

_FINGERPRINT = struct.Struct("<QQh??")
_End = tuple[int, int, int, tuple[int, ...]]
"""This rank's end of a step: the step's length, the offset in the array, the slot, and the step's executors."""


class _Layout(NamedTuple):
    """What the ranks have settled about their blocks."""

    segment: int
    """The size of a slot."""
    blocks: dict[int, int]
    """On an executor, where each other rank's block is mapped."""
    transient: bool
    """The mappings must be closed when the call ends."""
    shortage: str | None
    problem: str | None


class _Loan(NamedTuple):
    """One rank's block, as the others hear of it."""

    segment: int
    ipc_handle: IpcHandle | None
    kept: bool
    shortage: str | None
    problem: str | None


def prepare(context: Context, call: Call, offers: list[PeerInfo]) -> Callable[[Call], None]:
    """Collective. The function that it returns raises Unavailable if there is no scratch at that time."""
    route = _Route(context, call, offers)
    with Attempt() as attempt:
        if route.executes:
            # Never run: it shows now, while there is a way out, whether the work can be done at all.
            route.work(call, dict.fromkeys(range(len(offers)), 0), 0, 0, route.segment)
    if problem := context.team.agree(attempt.problem):
        raise Unavailable(problem)
    return route.run


class _Route:
    def __init__(self, context: Context, call: Call, offers: list[PeerInfo]) -> None:
        self.team, self.links = context.team, context.links
        self.steps = steps.of(call, offers)
        self.on_gpus = all(offer.gpu for offer in offers)
        if self.on_gpus:
            self.device, self.executors = call.device, executors_of(offers)
            self.sharers = steps.executors_for(call, offers, self.steps)
            """For each step, the executors that work on it."""
        else:
            self.device, self.executors = HOST, [rank for rank, offer in enumerate(offers) if offer.on_host]
            self.sharers = [tuple(self.executors)] * len(self.steps)
        self.executes = self.team.rank in self.executors and bool(self.steps)
        # Where steps overwrite each other's sources, all of a round is read before any of it is written.
        self.uses_own_arrays = not (steps.tangled(call, offers) or call.bucket)

        counts = [0] * len(offers)
        self.slots: list[dict[int, int]] = []
        """For each step, the number of its slot on each of its ranks."""
        for step in self.steps:
            self.slots.append({rank: counts[rank] for rank, _ in step.sources + step.targets})
            for rank in self.slots[-1]:
                counts[rank] += 1
        alone = self.uses_own_arrays and self.executors == [self.team.rank]
        self.own_slots = 0 if alone else counts[self.team.rank]
        self.longest = max((step.nbytes for step in self.steps), default=0)
        segment = context.segment_size(not self.on_gpus, call.bucket)
        self.segment = alignment.slot_size(self.longest, max(1, *counts), segment)
        self.roomy = segment if call.bucket else 0
        """Fused calls take a block of one size where they can, so that the cache comes to keep only one."""
        self.sends, self.recvs = (
            [
                (step.nbytes, offset, slots[rank], sharers)
                for step, slots, sharers in zip(self.steps, self.slots, self.sharers, strict=True)
                for rank, offset in getattr(step, side)
                if rank == self.team.rank
            ]
            for side in ("sources", "targets")
        )
        self._splits: dict[object, tuple[int, int, list[tuple[int, int]]]] = {}
        self.cache = context.pools.of(self.device.memory)

    def run(self, call: Call) -> None:
        block, identity, segment, shortage, problem = 0, 0, self.segment, None, None
        if self.own_slots:
            try:
                block, segment, shortage = scratch.reserve(self.cache, segment, self.own_slots, self.roomy)
                identity = self.device.identify(block)
                self._copy_in(call, block, 0, segment)
            except Exception as error:
                segment, problem = 0, error_text(error)
        # Until the call is known to have ended well, copies may still be queued on the block.
        last_user: Stream | None = call.device.stream
        try:
            fingerprint = _FINGERPRINT.pack(identity, segment, self.device.ordinal, bool(shortage), self.executes)
            key, layout = self.links.look_up(fingerprint)
            if layout is None:
                layout = self._lay_out(block, segment, shortage, problem)
                self.links.remember(key, layout)
            if layout.problem is None:
                if layout.shortage:
                    count_fallback(call.label, "shared", layout.shortage, trouble=True)
                self._move(call, block, layout)
            if layout.transient:
                self.links.reset()
            last_user = None
        finally:
            # In an abandoned call a late executor may still write to the block.
            if block and not self.team.monitor.failure:
                self.cache.free(block, last_user)
        if layout.problem is not None:
            raise Unavailable(layout.problem)

    def _lay_out(self, block: int, segment: int, shortage: str | None, problem: str | None) -> _Layout:
        """Collective: settle on a segment size, and map the blocks."""
        ipc_handle = None
        try:
            ipc_handle = self.links.ipc_handle(self.device, block) if block else None
        except Exception as error:
            problem = error_text(error)
        kept = not block or self.cache.keeps(segment * self.own_slots)
        loans = list(self.links.introduce(_Loan(segment, ipc_handle, kept, shortage, problem)).values())
        if problem := _first([loan.problem for loan in loans]):
            return _Layout(0, {}, False, None, problem)

        # Host memory may be freed under a peer's mapping.
        if self.on_gpus:
            self.links.lend(self.cache, block or None)
        blocks = {}
        try:
            for rank, loan in enumerate(loans):
                if self.executes and rank != self.team.rank and loan.ipc_handle:
                    blocks[rank] = self.links.mappings.address(self.device, rank, loan.ipc_handle, loan.ipc_handle.size)
        except Exception as error:
            problem = error_text(error)
        shortage = _first([loan.shortage for loan in loans])
        # A block that peers have mapped cannot be freed, which a cache that is short of memory needs to do.
        transient = bool(shortage) or not all(loan.kept for loan in loans)
        return _Layout(min(loan.segment for loan in loans), blocks, transient, shortage, self.team.agree(problem))

    def _move(self, call: Call, block: int, layout: _Layout) -> None:
        team, stream, segment = self.team, call.device.stream, layout.segment
        attempt = Attempt()
        for position in range(0, self.longest, segment):
            # The first round is in already, unless a shortage has changed its length.
            if position or layout.shortage:
                with attempt:
                    self._copy_in(call, block, position, segment)
                team.confirm(attempt.error)
            with attempt:
                if self.executes:
                    self.work(call, layout.blocks, block, position, segment)()
                    stream.synchronize()
            team.confirm(attempt.error)
            with attempt:
                for offset, slot, nbytes in self._copies(self.recvs, position, segment):
                    call.first.write(stream.copy, block + slot, offset, nbytes)
        with attempt:
            stream.synchronize()
        team.confirm(attempt.error)

    def _copy_in(self, call: Call, block: int, position: int, segment: int) -> None:
        stream, send = call.device.stream, call.send or call.first
        for offset, slot, nbytes in self._copies(self.sends, position, segment):
            send.read(stream.copy, block + slot, offset, nbytes)
        # Also for a rank that only receives: its last round must be out before executors write the next.
        stream.synchronize()

    def _copies(self, ends: list[_End], position: int, segment: int) -> list[tuple[int, int, int]]:
        """What passes through the block in one round: offsets into the array and the block, and lengths."""
        return [
            (offset + position + start, slot * segment + start, length)
            for nbytes, offset, slot, sharers in ends
            if position < nbytes
            for start, length in self._split(min(segment, nbytes - position), sharers)[2]
        ]

    def _split(self, length: int, sharers: tuple[int, ...]) -> tuple[int, int, list[tuple[int, int]]]:
        """Where this rank's share of a slot starts and stops, and the offset and length of the parts to copy."""
        if (length, sharers) not in self._splits:
            start, stop = steps.share_of(length, sharers, self.team.rank)
            parts = [(0, start), (stop, length - stop)] if self.uses_own_arrays else [(0, length)]
            self._splits[length, sharers] = start, stop, [part for part in parts if part[1]]
        return self._splits[length, sharers]

    def work(self, call: Call, blocks: dict[int, int], block: int, position: int, segment: int) -> Callable[[], None]:
        """This executor's share of the round that begins at `position` in every step."""
        me = self.team.rank
        own = me if self.uses_own_arrays else None
        blocks = {**blocks, me: block}
        send, recv = (call.send or call.first).address + position, call.first.address + position
        works = []
        for (nbytes, sources, targets), slots, sharers in zip(self.steps, self.slots, self.sharers, strict=True):
            start, stop, _ = self._split(max(0, min(segment, nbytes - position)), sharers)
            if start < stop:
                sources_at, targets_at = (
                    [start + (array + at if rank == own else blocks[rank] + slots[rank] * segment) for rank, at in ends]
                    for array, ends in ((send, sources), (recv, targets))
                )
                works.append(ReduceCopy(sources_at, targets_at, stop - start))
        return self.device.prepare(works, call.reduction)


def _first(texts: list[str | None]) -> str | None:
    return next((f"rank {rank}: {text}" for rank, text in enumerate(texts) if text), None)
