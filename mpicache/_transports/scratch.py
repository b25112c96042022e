"""Scratch for one call. When memory is short on any rank, all agree on smaller segments."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from mpi4py import MPI

from .._control.plane import ControlPlane
from .._device.base import Stream
from .._diagnostics.counters import count_fallback
from .._errors import OutOfMemoryError, error_text
from .._memory.alignment import ALIGNMENT
from .._memory.cache import BucketCache

SMALLEST_SEGMENT = 64 << 10
"""Where a call needs more than four, they shrink until they take as much as four of these."""


class Terms(NamedTuple):
    """What one rank, or all of them, can offer."""

    segment: int
    shortage: str | None = None
    """Why the segment is smaller than was asked."""
    problem: str | None = None
    """Why there is no scratch at all."""
    transient: bool = False
    """Peers must unmap it when the call ends, as a cache cannot keep the block or may need to free it."""

    def join(self, other: "Terms") -> "Terms":
        shortage, problem = self.shortage or other.shortage, self.problem or other.problem
        return Terms(min(self.segment, other.segment), shortage, problem, self.transient or other.transient)


class Scratch:
    """One rank's block of `copies` segments, which are halved until they fit. A failure is kept in `error`."""

    def __init__(
        self,
        control: ControlPlane,
        cache: BucketCache,
        segment: int,
        copies: int,
        roomy: int = 0,
        stream: Stream | None = None,
    ) -> None:
        """A `roomy` block is better, if one comes easily. With a `stream`, only that will use the block."""
        self._control, self._cache, self._copies = control, cache, copies
        self.block, self.segment = 0, segment
        self.shortage: str | None = None
        self.error: Exception | None = None
        try:
            if copies:
                self._allocate(roomy, stream)
        except Exception as error:
            self.error = error

    def terms(self, mapped: bool) -> Terms:
        """This rank's, for a block that peers will have `mapped` or not."""
        rank = f"rank {self._control.rank}: "
        if self.error:
            return Terms(0, problem=rank + error_text(self.error))
        kept = not (self.shortage or (self.block and not self._cache.keeps(self.segment * self._copies)))
        return Terms(self.segment, self.shortage and rank + self.shortage, None, mapped and not kept)

    def agree(self, mapped: bool = False) -> Terms:
        """Collective. The terms that all ranks can meet."""
        if self._control.any(bool(self.shortage or self.error or (mapped and self.terms(mapped).transient))):
            return self._control.allreduce(self.terms(mapped), Terms.join)
        return Terms(self.segment)

    def free(self, last_user: Stream | None = None) -> None:
        # In an aborted call a late rank may still write to the block.
        if self.block and not self._control.monitor.failure:
            self._cache.free(self.block, last_user)

    def _allocate(self, roomy: int, stream: Stream | None) -> None:
        if roomy > self.segment * self._copies and self._cache.keeps(roomy):
            with contextlib.suppress(MemoryError):
                self.block = self._cache.allocate(roomy, insist=False)
        while not self.block:
            try:
                self.block = self._cache.allocate(self.segment * self._copies, stream)
            except MemoryError as error:
                if self.segment <= max(ALIGNMENT, 4 * SMALLEST_SEGMENT // max(4, self._copies)):
                    raise
                self.shortage = self.shortage or f"segments shrink because {error}"
                # Powers of two, so that messages of different sizes come to share a block.
                self.segment = 1 << (self.segment - 1).bit_length() - 1


@contextlib.contextmanager
def or_heap(
    control: ControlPlane, cache: BucketCache, label: str, segment: int, copies: int
) -> Iterator[tuple[int, int]]:
    """Collective. The address and the segment size of scratch for which ordinary host memory may stand in."""
    scratch = Scratch(control, cache, segment, copies)
    heap = None
    if scratch.error:
        scratch.segment = min(segment, SMALLEST_SEGMENT)
        scratch.shortage = f"ordinary host memory stands in after {error_text(scratch.error)}"
        with contextlib.suppress(MemoryError):
            heap, scratch.error = MPI.buffer.allocate(scratch.segment * copies), None
    try:
        terms = scratch.agree()
        if terms.problem:
            raise OutOfMemoryError(f"there is no host memory for scratch on {terms.problem}")
        if terms.shortage:
            count_fallback(label, "staged", terms.shortage, trouble=True)
        yield scratch.block if heap is None else heap.address, terms.segment
    finally:
        scratch.free()
