"""An arena: pieces of any size for one stream, cut from chunks that count against a pool's limit.

A piece that is freed is reused at once, as its stream keeps the uses in order. A chunk goes to another stream, or back
to the driver, only behind all the work that has been queued on the device.
"""

import contextlib
import weakref
from collections.abc import Callable

from .._device import Device
from .._device.base import DRIVER_PAGE
from .._errors import OutOfMemoryError
from .free_list import FreeList
from .leases import Lease, new_token
from .ledger import Ledger

_ALIGNMENT = 256


class _Claim(weakref.ref[object]):
    """On a piece, for as long as its token lives."""

    __slots__ = ("address", "size")
    address: int
    size: int


class Arena:
    """Its chunks are ordinary blocks, which peers can map. It takes the idle ones of its `siblings` before new ones."""

    def __init__(self, ledger: Ledger, device: Device, stream: int) -> None:
        self.ledger = ledger
        self.siblings: list[Arena] = []
        self._device = device
        self._stream = stream
        self._chunks: dict[int, int] = {}
        self._claims: dict[int, _Claim] = {}
        # These follow from the chunks and claims. After a Ctrl-C in the middle of a change they are rebuilt.
        self._gaps, self._live, self._changing = FreeList(), 0, False
        self._dead: list[_Claim] = []
        # No Python code: that would be slow, and would swallow a Ctrl-C.
        self._on_death: Callable[[_Claim], None] = self._dead.append
        self._tolerance: int | None = None

    def allocate(self, nbytes: int) -> Lease:
        return self.ledger.guard.run(self._take, nbytes + -nbytes % _ALIGNMENT)

    def recycle(self, nbytes: int) -> Lease:
        """`allocate`, but with no lock for most temporaries, which have the size of the last one to die."""
        size = nbytes + -nbytes % _ALIGNMENT
        if self._dead:
            try:
                last = self._dead.pop()
            except IndexError:
                return self.allocate(nbytes)
            if last.size == size and self._claims.get(last.address) is last:
                self.ledger.hits += 1
                return self._lease(last.address, size)
            self._dead.append(last)
        return self.ledger.guard.run(self._take, size)

    # The rest runs under the ledger's guard.

    def tolerate(self, idle_bytes: int | None) -> None:
        """From now on give chunks back, as soon as they are idle, while the pool has more than this. None is never."""
        self._tolerance = idle_bytes
        self._on_death = self._dead.append if idle_bytes is None else self._trim_after
        for claim in list(self._claims.values()) if idle_bytes is not None else ():
            if (token := claim()) is not None and claim.__callback__ != self._on_death:
                self._lease(claim.address, claim.size, token)
        self._trim()

    def settle(self) -> None:
        if self._changing:
            self._rebuild()
        self._changing = True
        while self._dead:
            try:
                claim = self._dead.pop()
            except IndexError:
                break
            # One that `tolerate` has replaced may have lived to see the death too.
            if self._claims.get(claim.address) is claim:
                del self._claims[claim.address]
                self._gaps.add(claim.address, claim.size)
                self._live -= claim.size
                self.ledger.live -= claim.size
        self._changing = False

    def evict(self, enough: int | None = None) -> bool:
        """Give back the chunks that have no piece in use, until that is `enough` bytes."""
        self.settle()
        idle = [(start, size) for start, size in self._chunks.items() if self._is_idle(start, size)]
        if idle:
            self._device.wait(None)
        freed = 0
        for start, size in idle:
            self._remove_chunk(start, size)
            self.ledger.give_back(size)
            self.ledger.evictions += 1
            self._release(start, size)
            freed += size
            if enough is not None and freed >= enough:
                break
        return bool(idle)

    def _trim_after(self, claim: _Claim) -> None:
        self._dead.append(claim)
        self.ledger.guard.soon(self._trim)

    def _trim(self) -> None:
        if self._tolerance is not None and (excess := self.ledger.idle() - self._tolerance) > 0:
            self.evict(excess)

    def _lease(self, address: int, size: int, token: object = None) -> Lease:
        token = new_token() if token is None else token
        claim = _Claim(token, self._on_death)
        claim.address, claim.size = address, size
        self._claims[address] = claim
        return address, token

    def _take(self, size: int) -> Lease:
        if self._dead or self._changing:
            self.settle()
        grew = False
        self._changing = True
        while not (address := self._gaps.take(size)):
            self._changing = False
            self.ledger.settle()
            grew = not self._borrow(size) and self._grow(size)
            self._changing = True
        lease = self._lease(address, size)
        self._live += size
        self.ledger.live += size
        self.ledger.hits += not grew
        self._changing = False
        return lease

    def _rebuild(self) -> None:
        gaps, claims = FreeList(), list(self._claims.values())
        gaps.walls = self._gaps.walls
        for chunk in self._chunks.items():
            gaps.add(*chunk)
        for claim in claims:
            gaps.cut(claim.address, claim.size)
        live = sum(claim.size for claim in claims)
        self.ledger.live += live - self._live
        self._gaps, self._live = gaps, live

    def _borrow(self, size: int) -> bool:
        idle = [
            (length, start, sibling)
            for sibling in self.siblings
            for start, length in sibling._chunks.items()
            if length >= size and sibling._is_idle(start, length)
        ]
        if not idle:
            return False
        length, start, sibling = min(idle)
        if sibling is not self:
            if not self._device.follow_all(self._stream):
                return False
            sibling._remove_chunk(start, length)
            self._add_block(start, length)
        return True

    def _grow(self, size: int) -> bool:
        """Make progress towards a gap of this size. Returns whether that took memory from the driver."""
        ledger, roomy = self.ledger, size + -size % DRIVER_PAGE
        if roomy > size:
            with contextlib.suppress(OutOfMemoryError):
                self._add_block(ledger.obtain(roomy, ledger.memory.allocate), roomy)
                return True
        self._add_block(ledger.obtain(size, ledger.memory.allocate), size)
        return True

    def _is_idle(self, start: int, size: int) -> bool:
        return self._gaps.lengths.get(start) == size

    def _release(self, start: int, size: int) -> None:
        self.ledger.memory.free(start)

    def _add_block(self, start: int, size: int) -> None:
        self._gaps.walls.add(start)
        self._add_chunk(start, size)

    def _add_chunk(self, start: int, size: int) -> None:
        if self not in self.ledger.holders:
            self.ledger.holders.append(self)
        self._changing = True
        self._chunks[start] = size
        self._gaps.add(start, size)
        self._changing = False

    def _remove_chunk(self, start: int, size: int) -> None:
        self._changing = True
        self._gaps.cut(start, size)
        del self._chunks[start]
        self._gaps.walls.discard(start)
        self._changing = False
        if not self._chunks:
            self.ledger.holders.remove(self)
