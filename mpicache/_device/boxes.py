"""Strided copies, called boxes, and the table from which a kernel makes them. Everything is counted in bytes."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .host import strided

_TILE = 8192  # Words for one block of the kernel.
_HEAD = 5  # A row of the table starts with target, source, first, count and word.


class Axis(NamedTuple):
    """One axis of a box: its length, and its stride in the target and in the source."""

    length: int
    target: int
    source: int


class Box(NamedTuple):
    """A copy between two strided arrays of one shape."""

    target: int
    source: int
    axes: Sequence[Axis]
    """From the inside out. The first is a run of bytes on both sides."""

    @property
    def run_count(self) -> int:
        return math.prod(axis.length for axis in self.axes[1:])

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """The target, source and length of each contiguous run."""
        run, *outer = self.axes
        for indices in itertools.product(*(range(axis.length) for axis in outer)):
            steps = list(zip(indices, outer, strict=True))
            target = self.target + sum(index * axis.target for index, axis in steps)
            yield target, self.source + sum(index * axis.source for index, axis in steps), run.length

    def in_words(self, widest: int) -> tuple[int, list[Axis]]:
        """The widest word that the box's alignment allows, and its axes counted in such words."""
        run, *outer = self.axes
        word = math.gcd(widest, self.target, self.source, run.length, *(step for axis in outer for step in axis[1:]))
        return word, outer if outer and run.length == word else [Axis(run.length // word, word, word), *outer]

    def on_host(self) -> Callable[[], object]:
        """Return a function that makes the copy on the host."""
        if len(self.axes) == 1:
            return functools.partial(ctypes.memmove, self.target, self.source, self.axes[0].length)
        word, axes = self.in_words(8)
        shape, target, source = zip(*axes[::-1], strict=True)
        dtype = np.dtype(f"u{word}")
        ends = strided(self.target, shape, target, dtype), strided(self.source, shape, source, dtype)
        return functools.partial(np.copyto, *ends)


def between(target: int, source: int, shape: Sequence[int], to: Sequence[int], from_: Sequence[int]) -> Box:
    """The box for an array of bytes with these strides. Its axes are merged, and ordered for writing."""
    axes = [Axis(1, 1, 1)]
    for axis in sorted(map(Axis, shape, to, from_), key=lambda axis: abs(axis.target)):
        inner = axes[-1]
        if (axis.target, axis.source) == (inner.length * inner.target, inner.length * inner.source):
            axes[-1] = inner._replace(length=inner.length * axis.length)
        elif axis.length > 1:
            axes.append(axis)
    return Box(target, source, axes)


def positions(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """range(count) for each count, end to end."""
    ends = np.cumsum(counts)
    return np.arange(counts.sum()) - np.repeat(ends - counts, counts)


def table(boxes: Sequence[Box]) -> NDArray[np.int64]:
    """The rows that boxes.cu reads. They have room for a number of axes that is a power of two."""
    worded = [box.in_words(16) for box in boxes]
    room = 1 << (max(len(axes) for _, axes in worded) - 1).bit_length()
    rows = np.ones((len(boxes), _HEAD + 3 * room), np.int64)
    for row, box, (word, axes) in zip(rows, boxes, worded, strict=True):
        count = math.prod(axis.length for axis in axes)
        row[: _HEAD + 3 * len(axes)] = (box.target, box.source, 0, count, word, *itertools.chain(*axes))
    tiles = -(-rows[:, 3] // _TILE)
    rows = np.repeat(rows, tiles, axis=0)
    rows[:, 2] = positions(tiles) * _TILE
    rows[:, 3] = np.minimum(rows[:, 3] - rows[:, 2], _TILE)
    return rows


def axes_in(rows: NDArray[np.int64]) -> int:
    """How many axes a `table` has room for."""
    return (int(rows.shape[1]) - _HEAD) // 3
