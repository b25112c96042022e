"""Sorting strided arrays into small groups, so that only arrays of one group can share a byte.

Two arrays that share a byte also share its address modulo any number. Rows of a matrix lie apart as they are, columns
modulo the length of a row, and tiles by one and then the other. So a group is divided by whichever of those separates
it, and its parts in turn.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_FEW_PAIRS = 4
_COMMON_LAYOUTS = 3

_Axes = Sequence[tuple[int, int]]
_Span = tuple[int, int, int]
"""Start, end, and the array's position in its group."""


class Footprint(NamedTuple):
    """The bytes of an array, as runs."""

    name: str
    written: bool
    low: int
    run: int
    axes: _Axes
    """The positive stride and the length of each axis along which runs repeat, from the outside in."""


_Group = list[Footprint]


def footprint(name: str, written: bool, low: int, itemsize: int, axes: Iterable[tuple[int, int]]) -> Footprint:
    """The footprint of an array with this lowest address, and these lengths and strides."""
    run, outer = itemsize, []
    for stride, length in sorted((abs(stride), length) for length, stride in axes):
        if stride <= run:
            run += stride * (length - 1)
        else:
            outer.append((stride, length))
    return Footprint(name, written, low, run, outer[::-1])


def suspects(arrays: _Group) -> Iterator[tuple[str, str]]:
    """Pairs of names, the lower array first, that include every pair which shares a byte that one of them writes."""
    pending = [arrays]
    while pending:
        group = pending.pop()
        if _pairs(group) > _FEW_PAIRS and (parts := _divide(group)) is not None:
            pending += reversed(parts)
            continue
        group = sorted(group, key=lambda array: array.low)
        for at, array in enumerate(group):
            if array.written:
                yield from ((other.name, array.name) for other in group[:at])
                yield from ((array.name, other.name) for other in group[at + 1 :] if not other.written)


def _pairs(group: _Group) -> int:
    """How many pairs of the group have an array that is written."""
    written = sum(array.written for array in group)
    return written * (written - 1) // 2 + written * (len(group) - written)


def _divide(group: _Group) -> list[_Group] | None:
    """Parts that have fewer pairs to compare, if there are any. An array may be in several."""
    origin, pairs = min(array.low for array in group), _pairs(group)
    best, fewest = None, 0.9 * pairs
    for moduli in _moduli(group):
        spans = sorted(
            (*span, at)
            for at, array in enumerate(group)
            for span in _spans(array.low - origin, array.run, array.axes, moduli)
        )
        for cut in _at_gaps, _in_halves:
            parts = [[group[at] for at in part] for part in cut(spans)]
            if (left := sum(map(_pairs, parts))) < fewest:
                best, fewest = parts, left
            if fewest <= pairs / 4:
                return best
    return best


def _moduli(group: _Group) -> Iterator[tuple[int, ...]]:
    """Sequences of numbers by which to reduce the addresses, one after another."""
    yield ()
    layouts = Counter(tuple(stride for stride, _ in array.axes) for array in group if array.axes)
    if layouts:
        common = [layout[: end + 1] for layout, _ in layouts.most_common(_COMMON_LAYOUTS) for end in range(len(layout))]
        outermost = math.gcd(*(layout[0] for layout in layouts))
        every = math.gcd(*(stride for layout in layouts for stride in layout))
        yield from dict.fromkeys([*common, (outermost,), (every,)])


def _spans(low: int, run: int, axes: _Axes, moduli: Sequence[int]) -> list[tuple[int, int]]:
    """Ranges that hold the remainders of all of an array's addresses."""
    if not moduli:
        return [(low, low + _width(run, axes))]
    modulus = moduli[0]
    axes = [axis for axis in axes if axis[0] % modulus]
    low, width = low % modulus, _width(run, axes)
    if width > modulus:
        return [(0, moduli[-1])]
    lows = (low, low - modulus) if low + width > modulus else (low,)
    return [span for each in lows for span in _spans(each, run, axes, moduli[1:])]


def _width(run: int, axes: _Axes) -> int:
    return run + sum(stride * (length - 1) for stride, length in axes)


def _at_gaps(spans: list[_Span]) -> list[set[int]]:
    """Divide the arrays wherever their spans leave a gap."""
    parts: list[set[int]] = []
    reach = spans[0][0]
    for start, end, at in spans:
        if start >= reach:
            parts.append(set())
        parts[-1].add(at)
        reach = max(reach, end)
    return parts


def _in_halves(spans: list[_Span]) -> list[set[int]]:
    """Divide arrays whose spans leave no gap at the middle one. What crosses the middle is in both halves."""
    middle = spans[len(spans) // 2][0]
    return [{at for start, _, at in spans if start < middle}, {at for _, end, at in spans if end > middle}]
