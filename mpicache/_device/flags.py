"""Flags: words in shared host memory, by which the streams of different processes follow each other.

A stream writes a flag, or waits for one, with a stream memory operation, so no kernel spins. Each process has one page
of flags. Its streams set them, and the other processes of the node map the page to wait for them.
"""

import collections
import itertools
import threading
import time
from collections.abc import Iterable

import numpy as np

from .base import WAIT, WRITE, Device, MemoryOp
from .host import shared_memory, view

_COUNTERS, _WORDS, _WORD = 1 << 12, 1 << 16, 4
_MASK = (1 << 32) - 1
_NAP = 1e-4


class Flags:
    """This process's page.

    Its first words are counters. A **ticket** names one of those, in its high half, and the value that it will reach. A
    graph makes the same writes in every replay, so it borrows words of the rest, which its waiter sets back to 0.
    """

    def __init__(self) -> None:
        self._segment = shared_memory.Segment(_WORDS * _WORD)
        self.handle = self._segment.handle
        self._array = view(shared_memory.map_segment(self.handle), _WORDS * _WORD, np.dtype(np.uint32))
        self._words = self._array.data
        self._promised = [0] * _COUNTERS
        self._cursor = itertools.cycle(range(_COUNTERS))
        self._spare = collections.deque(range(_COUNTERS, _WORDS))
        self._pages: dict[tuple[Device, bytes], int] = {}

    def page_on(self, device: Device, handle: bytes) -> int:
        """Where a GPU reaches the page of a process, which may be this one. It stays mapped."""
        if (device, handle) not in self._pages:
            mapped = shared_memory.map_segment(handle)
            try:
                self._pages[device, handle] = device.register(mapped, _WORDS * _WORD)
            except Exception:
                shared_memory.unmap_segment(mapped, _WORDS * _WORD)
                raise
        return self._pages[device, handle]

    def take(self) -> int:
        """A ticket, which a stream must then be made to set, or else be given to `cancel`.

        A counter that some stream has yet to set is passed over, as another stream could overtake that one.
        """
        words, promised = self._words, self._promised
        while words[index := next(self._cursor)] != promised[index]:
            if not index:
                time.sleep(_NAP)
        promised[index] = value = promised[index] + 1 & _MASK
        return index << 32 | value

    def cancel(self, ticket: int) -> None:
        self._words[ticket >> 32] = ticket & _MASK

    def borrow(self, count: int) -> list[int]:
        """Words for a graph. One that is still set belongs to a replay that another process has yet to finish."""
        found: list[int] = []
        for _ in range(len(self._spare)):
            if len(found) == count:
                break
            index = self._spare.popleft()
            (self._spare if self._words[index] else found).append(index)
        if len(found) < count:
            self.give_back(found)
            raise MemoryError("the graphs of this process have used up its flags: destroy some")
        return found

    def give_back(self, words: Iterable[int]) -> None:
        self._spare.extend(words)

    def wait(self, device: Device) -> None:
        """Block until the tickets that have been taken so far are set."""
        promised = np.array(self._promised, np.uint32)
        while ((self._array[:_COUNTERS] - promised).view(np.int32) < 0).any():
            # It raises if the GPU has failed, and will set no more.
            device.stream.synchronize()
            time.sleep(_NAP)


def set_ticket(page: int, ticket: int) -> MemoryOp:
    return MemoryOp(WRITE, page + (ticket >> 32) * _WORD, ticket & _MASK)


def await_ticket(page: int, ticket: int) -> MemoryOp:
    return MemoryOp(WAIT, page + (ticket >> 32) * _WORD, ticket & _MASK)


def set_word(page: int, index: int) -> MemoryOp:
    return MemoryOp(WRITE, page + index * _WORD, 1)


def consume_word(page: int, index: int) -> tuple[MemoryOp, MemoryOp]:
    return MemoryOp(WAIT, page + index * _WORD, 1), MemoryOp(WRITE, page + index * _WORD, 0)


_made: list[Flags] = []
_lock = threading.Lock()


def own() -> Flags:
    """This process's flags."""
    with _lock:
        if not _made:
            _made.append(Flags())
    return _made[0]


def wait_for_calls(device: Device) -> None:
    """Block until the kernels that stream-ordered calls have queued so far have run. Those of graphs do not count."""
    for flags in _made:
        flags.wait(device)
