"""Scratch for one call, in smaller segments when memory is short."""

from .._memory.cache import BucketCache

SMALLEST_SEGMENT = 64 << 10


def reserve(cache: BucketCache, segment: int, copies: int) -> tuple[int, int, str | None]:
    """Allocate `copies` segments, halving them until they fit.

    Returns the address, the segment size, and the reason if that is less than was asked. Raises what the
    last attempt raised.
    """
    shortage = None
    while True:
        try:
            return cache.allocate(segment * copies), segment, shortage
        except MemoryError as error:
            if segment <= SMALLEST_SEGMENT:
                raise
            shortage = shortage or f"segments shrink because {error}"
            # Powers of two, so that messages of different sizes come to share a block.
            segment = 1 << (segment - 1).bit_length() - 1
