"""One pool's limit and figures, shared by its buckets and its arenas."""

import functools
from collections.abc import Callable
from typing import Protocol

from .._device.base import Memory
from .._diagnostics.counters import note_refusal
from .._errors import OutOfMemoryError
from .._runtime.log import DEBUG, log
from .guard import Guard
from .history import History


class Holder(Protocol):
    """A bucket cache or an arena, as the ledger of its pool sees it."""

    def settle(self) -> None:
        """Bring the ledger's count of live bytes up to date."""

    def evict(self) -> bool:
        """Give some idle memory back to the driver. False if there was none."""


class Ledger:
    """The account of one pool's memory, which enforces its limit. It and its holders run under `guard`."""

    def __init__(self, memory: Memory, limit: int | None) -> None:
        self.memory = memory
        self.guard = Guard()
        self.holders: list[Holder] = []
        self.history = History()
        self.live = self.total = self.hits = self.evictions = 0
        self._limit = limit
        self._peak = self._misses = self._spills = 0

    def settle(self) -> None:
        for holder in self.holders:
            holder.settle()

    def idle(self) -> int:
        self.settle()
        return self.total - self.live

    def could_fit(self, size: int) -> bool:
        """Whether the limit would allow `size` more bytes, with all idle memory gone."""
        return self._limit is None or self.live + size <= self._limit

    def obtain(
        self, size: int, allocate: Callable[[int], int], spare: Holder | None = None, insist: bool = True
    ) -> int:
        """Get `size` bytes from the driver. With `insist`, make room with the idle memory of any holder but `spare`."""
        self.settle()
        holders = [holder for holder in self.holders if insist and holder is not spare]
        _evict(holders, self.memory.crowded)
        if (limit := self._limit) is not None:
            if self.could_fit(size):
                _evict(holders, lambda: self.total + size > limit)
            if self.total + size > limit:
                reason = f"allocator_devicebucket_limit is {limit} and {self.live} are in use"
                if self.could_fit(size):
                    reason += f", and {self.total - self.live} share a block with a live array or are mapped by a peer"
                elif insist:
                    note_refusal(self.memory.pool, size, self.live, limit)
                raise self._no_memory(size, reason)
        address = self._ask_driver(size, allocate, holders) if insist else allocate(size)
        self._misses += 1
        self.total += size
        self._peak = max(self._peak, self.total)
        self.history.record(self.total)
        log(DEBUG, f"pool {self.memory.pool} allocated {size} bytes")
        return address

    def give_back(self, size: int) -> None:
        """Count bytes that return to the driver."""
        self.total -= size
        self.history.record(self.total)

    def count_spill(self) -> int:
        self._spills += 1
        return self._spills

    def empty(self) -> None:
        _evict(list(self.holders))

    def stats(self) -> dict[str, int]:
        """The pool's counters. Reading them needs no guard."""
        return {
            "hits": self.hits,
            "misses": self._misses,
            "evictions": self.evictions,
            "spills": self._spills,
            "live_bytes": self.live,
            "cached_bytes": self.total - self.live,
            "peak_bytes": self._peak,
        }

    def _ask_driver(self, size: int, allocate: Callable[[int], int], holders: list[Holder]) -> int:
        for relieve in (functools.partial(_evict, holders), self.memory.reclaim):
            try:
                return allocate(size)
            except MemoryError:
                relieve()
        try:
            return allocate(size)
        except MemoryError as error:
            raise self._no_memory(size, f"{error}, even after freeing idle blocks") from None

    def _no_memory(self, size: int, reason: str) -> OutOfMemoryError:
        return OutOfMemoryError(f"pool {self.memory.pool} cannot allocate {size} bytes: {reason}")


def _evict(holders: list[Holder], needed: Callable[[], bool] = lambda: True) -> None:
    for holder in holders:
        while needed() and holder.evict():
            pass
