"""Where messages are cut."""

ALIGNMENT = 256  # Cuts fall on multiples of this, which suits every element size and keeps vectors aligned.


def round_up(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def round_down(nbytes: int) -> int:
    return nbytes - nbytes % ALIGNMENT


def slot_size(longest: int, slots: int, segment: int) -> int:
    """How much of each block is handled at a time, when a rank's scratch is one segment cut into `slots`."""
    width = max(ALIGNMENT, round_down(segment // slots))
    return min(width, longest if slots == 1 else round_up(longest)) or 1
