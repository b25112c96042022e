"""Regular layouts of bytes, and copies between two of them whose shapes may differ."""

import math
from typing import NamedTuple

MAX_AXES = 5
"""The most that the kernel takes, besides the run."""


class Layout(NamedTuple):
    """Runs of bytes, in the order in which they are sent. Its size does not depend on how many there are."""

    address: int
    """Of the first run. In a datatype's layout it is an offset."""
    run: int
    axes: tuple[tuple[int, int], ...] = ()
    """The length and the stride of each, from the inside out. A stride is in bytes, and may be negative."""

    @property
    def nbytes(self) -> int:
        return self.run * math.prod(length for length, _ in self.axes)

    def moved(self, distance: int) -> "Layout":
        return Layout(self.address + distance, self.run, self.axes)

    def repeated(self, count: int, stride: int) -> "Layout":
        """`count` copies, `stride` bytes apart. They continue the outermost axis where they can."""
        address, run, axes = self
        if count == 1:
            return self
        if not (count and run):
            return Layout(address, 0)
        if not axes and stride == run:
            return Layout(address, count * run)
        if axes and stride == axes[-1][0] * axes[-1][1]:
            return Layout(address, run, (*axes[:-1], (axes[-1][0] * count, axes[-1][1])))
        return Layout(address, run, (*axes, (count, stride)))

    def extent(self) -> tuple[int, int]:
        """The lowest address, and the one behind the highest."""
        spans = [stride * (length - 1) for length, stride in self.axes]
        low = self.address + sum(span for span in spans if span < 0)
        return low, low + sum(map(abs, spans)) + self.run


class StridedCopy(NamedTuple):
    """A copy of the first `nbytes` of one layout to the first `nbytes` of another."""

    target: Layout
    source: Layout
    nbytes: int
