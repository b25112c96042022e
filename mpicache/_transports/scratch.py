"""Scratch for one call, in smaller segments when memory is short."""

import contextlib
from collections.abc import Iterator

from mpi4py import MPI

from .._calls.alignment import ALIGNMENT
from .._device.base import Stream
from .._diagnostics.counters import count_fallback
from .._errors import OutOfMemoryError, error_text
from .._memory.cache import BucketCache
from .context import Context

SMALLEST_SEGMENT = 64 << 10
"""Where a call needs more than four, they shrink until they take as much as four of these."""


def reserve(
    cache: BucketCache, segment: int, copies: int, roomy: int = 0, stream: Stream | None = None
) -> tuple[int, int, str | None]:
    """Allocate `copies` segments, halving them until they fit. A `roomy` block is better, if one comes easily.

    Returns the address, the segment size, and the reason if that is less than was asked. Raises what the
    last attempt raised.
    """
    if roomy > segment * copies and cache.keeps(roomy):
        with contextlib.suppress(MemoryError):
            return cache.allocate(roomy, insist=False), segment, None
    shortage = None
    while True:
        try:
            return cache.allocate(segment * copies, stream), segment, shortage
        except MemoryError as error:
            if segment <= max(ALIGNMENT, 4 * SMALLEST_SEGMENT // max(4, copies)):
                raise
            shortage = shortage or f"segments shrink because {error}"
            # Powers of two, so that messages of different sizes come to share a block.
            segment = 1 << (segment - 1).bit_length() - 1


@contextlib.contextmanager
def agreed(context: Context, cache: BucketCache, label: str, segment: int, copies: int) -> Iterator[tuple[int, int]]:
    """Collective. The address of `copies` segments, and the segment size that all ranks can manage."""
    block = heap = shortage = None
    address = 0
    if copies:
        try:
            block, segment, shortage = reserve(cache, segment, copies)
            address = block
        except Exception as error:
            shortage = f"ordinary host memory stands in after {error_text(error)}"
            segment = min(segment, SMALLEST_SEGMENT)
            with contextlib.suppress(MemoryError):
                heap = MPI.buffer.allocate(segment * copies)
                address = heap.address
    try:
        if shortage := context.team.agree(shortage):
            segment, rank = context.team.merge((segment if address or not copies else 0, context.team.rank), min)
            if not segment:
                raise OutOfMemoryError(f"rank {rank} has no host memory for scratch")
            count_fallback(label, "staged", shortage, trouble=True)
        yield address, segment
    finally:
        if block is not None:
            cache.free(block)
