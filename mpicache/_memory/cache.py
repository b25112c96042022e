"""A bucket cache for one kind of memory.

Everything known about a block is in an index keyed by its address, never in the block, which the host may
be unable to touch.

The stream contract: `free(address, stream)` says that work already queued on `stream` may still use the
block. `allocate(nbytes, stream)` may hand it straight back for the same stream. For any other stream, for
the host (no stream), and before it goes back to the driver, the cache first waits for that work.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from .._device.base import Memory
from .._errors import InvalidFreeError, ReentryError
from .._params import Settings
from .ledger import Ledger

OVERSIZE = "oversize"
_FIGURES = ("hits", "misses", "evictions", "overflows", "requested_bytes", "block_bytes", "peak_blocks")
_may_wait = contextvars.ContextVar("may_wait", default=True)


@contextlib.contextmanager
def without_waits() -> Iterator[None]:
    """A context in which this thread leaves alone the idle blocks that work may still be using, and evicts none."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


class LastUse(Protocol):
    """What the cache needs of an event: a way to wait for the work that last used a block."""

    def synchronize(self) -> None: ...


class CacheStream(Protocol):
    """What the cache needs of a stream. Equal ones are the same stream."""

    def record(self) -> LastUse: ...


@dataclass(slots=True)
class _Bucket:
    """The idle blocks and the figures of one size class, or of all requests that are too large for any."""

    idle: dict[int, "_Block"] = field(default_factory=dict)
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    overflows: int = 0
    requested_bytes: int = 0
    block_bytes: int = 0
    blocks: int = 0
    peak_blocks: int = 0

    def stats(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in _FIGURES}


@dataclass(slots=True)
class _Block:
    """One allocation from the driver, and the work that may still be using it."""

    address: int
    size: int
    bucket: _Bucket
    live: bool = True
    stream: CacheStream | None = None
    last_use: LastUse | None = None
    holds: int = 0

    def wait(self) -> None:
        if self.last_use is not None:
            self.last_use.synchronize()
            self.stream = self.last_use = None


class BucketCache:
    """A thread-safe cache of freed blocks, by size class.

    A block is live, idle (in a bucket), or condemned (evicted, but still held).
    """

    def __init__(self, memory: Memory, settings: Settings) -> None:
        self.memory = memory
        self.ledger = Ledger(memory, settings.limit)
        self.ledger.holders.append(self)
        self.size_class = functools.lru_cache(1024)(self._size_class)
        self._settings = settings
        self._largest_kept = min(settings.max_cache_size, settings.max_idle_size)
        self._run = self.ledger.guard.run
        self._index: dict[int, _Block] = {}
        # In the order of freeing, as each bucket is, so the least recently used block comes first.
        self._idle: dict[int, _Block] = {}
        self._buckets: dict[int, _Bucket] = {}
        self._oversize = _Bucket()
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

    def allocate(self, nbytes: int, stream: CacheStream | None = None, insist: bool = True) -> int:
        """Return a block's address. Without `insist`, nothing is evicted to make room."""
        if nbytes <= 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        block = self._run(self._take, nbytes, stream, insist)
        if block.stream != stream:
            block.wait()
        return block.address

    def free(self, address: int, stream: CacheStream | None = None) -> None:
        self._run(self._free, address, stream)

    def drop(self, address: int, stream: CacheStream | None) -> None:
        """Free a block from a finalizer, which may have interrupted the cache."""
        self.ledger.guard.soon(self._free, address, stream)

    def free_or_drop(self, address: int) -> None:
        """Free a block, from a caller that may or may not be a finalizer."""
        self.ledger.guard.run_or_leave(self._free, address, None)

    def hold(self, address: int) -> None:
        """Keep a live block from going back to the driver, because another process is mapping it."""
        self._run(self._add_holds, address, 1)

    def release(self, address: int) -> None:
        """Undo one `hold`."""
        self._run(self._add_holds, address, -1)

    def condemnations(self) -> int:
        """A count that rises whenever a hold is all that keeps a block. Holders watch it."""
        return self._condemnations

    def empty(self) -> None:
        """Give the pool's idle memory back to the driver, that of its arenas too."""
        self._run(self.ledger.empty)

    def stats(self) -> dict[str, int]:
        with contextlib.suppress(ReentryError):
            self._run(self.ledger.settle)
        return self.ledger.stats()

    def buckets(self) -> dict[str, dict[str, int]]:
        """The figures of each size class that has been used. Needs no guard."""
        named = [*sorted(self._buckets.copy().items()), (OVERSIZE, self._oversize)]
        return {str(name): bucket.stats() for name, bucket in named if bucket.misses}

    def settle(self) -> None:
        """Nothing to do: a bucket cache counts its frees at once."""

    def evict(self) -> bool:
        """Under the guard, give back the least recently used idle block. False if there is none."""
        if not self._idle:
            return False
        block = next(iter(self._idle.values()))
        self._unlist(block)
        self.ledger.evictions += 1
        block.bucket.evictions += 1
        self._discard(block)
        return True

    def _take(self, nbytes: int, stream: CacheStream | None, insist: bool) -> _Block:
        size = self.size_class(nbytes)
        bucket = self._buckets.get(size) or self._new_bucket(size)
        if bucket.idle and (_may_wait.get() or any(each.stream is None for each in bucket.idle.values())):
            # The newest block that needs no wait, or else the one whose last use is oldest.
            for block in reversed(bucket.idle.values()):
                if block.stream is None or block.stream == stream:
                    break
            self._unlist(block)
            block.live = True
            self.ledger.hits += 1
            bucket.hits += 1
        else:
            address = self.ledger.obtain(size, self.memory.allocate, insist=insist and _may_wait.get())
            block = self._index[address] = _Block(address, size, bucket)
            bucket.misses += 1
            bucket.blocks += 1
            bucket.peak_blocks = max(bucket.peak_blocks, bucket.blocks)
            bucket.block_bytes = max(bucket.block_bytes, size)
        self.ledger.live += size
        bucket.requested_bytes += nbytes
        return block

    def _new_bucket(self, size: int) -> _Bucket:
        return self._oversize if size > self._settings.max_cache_size else self._buckets.setdefault(size, _Bucket())

    def _free(self, address: int, stream: CacheStream | None) -> None:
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
            block.bucket.overflows += block.size > self._largest_kept
            self._discard(block)
            return
        self._idle[address] = block.bucket.idle[address] = block
        self._idle_bytes += block.size
        while self._idle_bytes > settings.max_idle_size and _may_wait.get():
            next(iter(self._idle.values())).bucket.overflows += 1
            self.evict()

    def _add_holds(self, address: int, count: int) -> None:
        block = self._index[address]
        block.holds += count
        if not (block.holds or block.live or address in self._idle):
            self._discard(block)

    def _unlist(self, block: _Block) -> None:
        del self._idle[block.address], block.bucket.idle[block.address]
        self._idle_bytes -= block.size

    def _discard(self, block: _Block) -> None:
        if block.holds:
            self._condemnations += 1
            return
        block.wait()
        del self._index[block.address]
        block.bucket.blocks -= 1
        self.ledger.give_back(block.size)
        self.memory.free(block.address)
