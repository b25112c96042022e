"""The bytes that a pool has held over time, in a bounded number of points."""

import itertools
import operator
import time

Point = tuple[float, int]
"""Seconds since `START`, and the bytes held from then on."""

START = time.monotonic()
MAX_POINTS = 300
# Each keeps three points, so thinning leaves room for many more before it is needed again.
_SPANS = 64
_HELD = operator.itemgetter(1)


def now() -> float:
    return round(time.monotonic() - START, 6)


class History:
    """The bytes that one pool has held over time."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        """Only appended to or replaced, so it can be copied without a lock."""

    def record(self, held: int) -> None:
        if len(self.points) >= MAX_POINTS:
            self.points = _thin(self.points)
        self.points.append((now(), held))


def together(histories: list[History]) -> list[Point]:
    """The sum of the histories."""
    changes = [(when, which, held) for which, each in enumerate(histories) for when, held in each.points.copy()]
    levels, points = [0] * len(histories), []
    for when, which, held in sorted(changes, key=operator.itemgetter(0)):
        levels[which] = held
        points.append((when, sum(levels)))
    return _thin(points) if len(points) > MAX_POINTS else points


def _thin(points: list[Point]) -> list[Point]:
    """Keep the first point, and the lowest, highest and last of each of some equal spans of time."""
    first = points[0][0]
    width = (points[-1][0] - first) / _SPANS or 1.0
    kept = {0}
    for _, group in itertools.groupby(range(len(points)), lambda index: (points[index][0] - first) // width):
        span = [(index, points[index][1]) for index in group]
        kept.update(index for index, _ in (min(span, key=_HELD), max(span, key=_HELD), span[-1]))
    return [points[index] for index in sorted(kept)]
