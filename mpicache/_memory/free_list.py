"""The free ranges of an arena."""

from bisect import bisect_left, insort


class FreeList:
    """Free address ranges, handed out by best fit and merged with their neighbours."""

    def __init__(self) -> None:
        self.boundaries: set[int] = set()
        """Addresses that no range is merged across."""
        self.lengths: dict[int, int] = {}
        """Each range's length, by its start."""
        self.starts: dict[int, int] = {}
        """Each range's start, by its end."""
        self._sorted: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        """Cut `size` bytes from the shortest range that has them, and return their address. 0 if none has."""
        index = bisect_left(self._sorted, (size,))
        if index == len(self._sorted):
            return 0
        length, start = self._sorted.pop(index)
        del self.lengths[start], self.starts[start + length]
        if length > size:
            self._insert(start + size, length - size)
        return start

    def add(self, start: int, size: int) -> None:
        end = start + size
        if end in self.lengths and end not in self.boundaries:
            size += self._remove(end)
        if start in self.starts and start not in self.boundaries:
            start = self.starts[start]
            size += self._remove(start)
        self._insert(start, size)

    def around(self, start: int, size: int) -> int | None:
        """The start of the range that holds these bytes, if one does."""
        for length, first in self._sorted[bisect_left(self._sorted, (size,)) :]:
            if first <= start and start + size <= first + length:
                return first
        return None

    def cut(self, start: int, size: int) -> None:
        """Take exactly these bytes, which must be free."""
        first = start if start in self.lengths else self.around(start, size)
        assert first is not None
        end = first + self._remove(first)
        if first < start:
            self._insert(first, start - first)
        if start + size < end:
            self._insert(start + size, end - start - size)

    def _insert(self, start: int, length: int) -> None:
        self.lengths[start], self.starts[start + length] = length, start
        insort(self._sorted, (length, start))

    def _remove(self, start: int) -> int:
        length = self.lengths.pop(start)
        del self.starts[start + length], self._sorted[bisect_left(self._sorted, (length, start))]
        return length
