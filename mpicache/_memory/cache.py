"""A bucket cache for one kind of memory.

Everything known about a block is in an index keyed by its address, never in the block, which the host may
be unable to touch.

The stream contract: `free(address, stream)` says that work already queued on `stream` may still use the
block. `allocate(nbytes, stream)` may hand it straight back for the same stream. For any other stream, for
the host (no stream), and before it goes back to the driver, the cache first waits for that work.
"""

import contextlib
import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

from .._accelerator.base import Memory
from .._errors import InvalidFreeError, ReentryError
from .._params import Settings
from .ledger import Ledger


class Pending(Protocol):
    def synchronize(self) -> None: ...


class User(Protocol):
    """What the cache needs of a stream. Equal ones are the same stream."""

    def record(self) -> Pending: ...


@dataclass(slots=True)
class _Block:
    address: int
    size: int
    live: bool = True
    stream: User | None = None
    last_use: Pending | None = None
    holds: int = 0

    def wait(self) -> None:
        if self.last_use is not None:
            self.last_use.synchronize()
            self.stream = self.last_use = None


class BucketCache:
    """Thread-safe. A block is live, idle (in a bucket), or condemned (evicted, but still held)."""

    def __init__(self, memory: Memory, settings: Settings) -> None:
        self.memory = memory
        self.ledger = Ledger(memory, settings.limit)
        self.ledger.holders.append(self)
        self.size_class = functools.lru_cache(1024)(self._size_class)
        self._settings = settings
        self._largest_kept = min(settings.max_cache_size, settings.max_idle_size)
        self._run = self.ledger.guard.run
        self._index: dict[int, _Block] = {}
        # Both in the order of freeing, so the least recently used block comes first.
        self._idle: dict[int, _Block] = {}
        self._buckets: defaultdict[int, dict[int, _Block]] = defaultdict(dict)
        self._idle_bytes = self._condemnations = 0

    def _size_class(self, nbytes: int) -> int:
        """The size of the block that a request gets."""
        settings = self._settings
        if nbytes > settings.max_cache_size:
            return nbytes
        size = settings.min_cache_size
        if nbytes > size:
            power = 1 << (nbytes - 1).bit_length() - 1
            steps = -((power - nbytes) * settings.divisions // power)
            size = power + steps * power // settings.divisions
        if settings.limit is not None and nbytes <= settings.limit < size:
            size = settings.limit
        return min(size, settings.max_cache_size)

    def keeps(self, nbytes: int) -> bool:
        """Whether a block for this request stays in the cache when it is freed."""
        return self.size_class(nbytes) <= self._largest_kept

    def allocate(self, nbytes: int, stream: User | None = None, insist: bool = True) -> int:
        """Without `insist`, nothing is evicted to make room."""
        if nbytes <= 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        block = self._run(self._take, self.size_class(nbytes), stream, insist)
        if block.stream != stream:
            block.wait()
        return block.address

    def free(self, address: int, stream: User | None = None) -> None:
        self._run(self._free, address, stream)

    def drop(self, address: int, stream: User | None) -> None:
        """`free`, for a finalizer."""
        self.ledger.guard.soon(self._free, address, stream)

    def hold(self, address: int) -> None:
        """Keep a live block from going back to the driver, because another process is mapping it."""
        self._run(self._add_holds, address, 1)

    def release(self, address: int) -> None:
        """Undo one `hold`."""
        self._run(self._add_holds, address, -1)

    def condemnations(self) -> int:
        """Rises whenever a hold is all that keeps a block. Holders watch it."""
        return self._condemnations

    def empty(self) -> None:
        """The pool's arenas too."""
        self._run(self.ledger.empty)

    def stats(self) -> dict[str, int]:
        with contextlib.suppress(ReentryError):
            self._run(self.ledger.settle)
        return self.ledger.stats()

    def settle(self) -> None:
        """Its frees are counted at once."""

    def evict(self) -> bool:
        """Under the guard. The least recently used block goes."""
        if not self._idle:
            return False
        block = next(iter(self._idle.values()))
        self._unlist(block)
        self.ledger.evictions += 1
        self._discard(block)
        return True

    def _take(self, size: int, stream: User | None, insist: bool) -> _Block:
        bucket = self._buckets.get(size)
        if bucket:
            # The newest block that needs no wait, or else the one whose last use is oldest.
            for block in reversed(bucket.values()):
                if block.stream is None or block.stream == stream:
                    break
            self._unlist(block)
            block.live = True
            self.ledger.hits += 1
        else:
            address = self.ledger.obtain(size, self.memory.allocate, insist=insist)
            block = self._index[address] = _Block(address, size)
        self.ledger.live += size
        return block

    def _free(self, address: int, stream: User | None) -> None:
        settings = self._settings
        block = self._index.get(address)
        if block is None or not block.live:
            cause = "is not a block of this pool" if block is None else "was already freed"
            raise InvalidFreeError(f"cannot free {address:#x} to pool {self.memory.pool}: it {cause}")
        if stream is not None:
            if block.stream != stream:
                block.wait()
            block.stream, block.last_use = stream, stream.record()
        block.live = False
        self.ledger.live -= block.size
        if block.size > self._largest_kept or not self.memory.worth_keeping(address):
            self._discard(block)
            return
        self._idle[address] = self._buckets[block.size][address] = block
        self._idle_bytes += block.size
        while self._idle_bytes > settings.max_idle_size:
            self.evict()

    def _add_holds(self, address: int, count: int) -> None:
        block = self._index[address]
        block.holds += count
        if not (block.holds or block.live or address in self._idle):
            self._discard(block)

    def _unlist(self, block: _Block) -> None:
        del self._idle[block.address], self._buckets[block.size][block.address]
        self._idle_bytes -= block.size

    def _discard(self, block: _Block) -> None:
        if block.holds:
            self._condemnations += 1
            return
        block.wait()
        del self._index[block.address]
        self.ledger.total -= block.size
        self.memory.free(block.address)
