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


class _Piece(weakref.ref[object]):
    """A piece of an arena that is in use, as a weak reference to its lease's token."""

    __slots__ = ("address", "size")
    address: int
    size: int


class Arena:
    """An allocator for one stream, whose chunks are ordinary blocks that peers can map.

    It takes the idle chunks of its `siblings` before it asks the driver for new ones.
    """

    def __init__(self, ledger: Ledger, device: Device, stream: int) -> None:
        self.ledger = ledger
        self.siblings: list[Arena] = []
        self.recent: list[object] = []
        """The latest pieces, which the compiled allocator keeps alive to use them again, until this is cleared."""
        self._device = device
        self._stream = stream
        self.chunks: dict[int, int] = {}
        self._pieces: dict[int, _Piece] = {}
        # These follow from the chunks and pieces. After a Ctrl-C in the middle of a change they are rebuilt.
        self._free, self._live, self._changing = FreeList(), 0, False
        self._dead: list[_Piece] = []
        # No Python code: that would be slow, and would swallow a Ctrl-C.
        self._on_death: Callable[[_Piece], None] = self._dead.append
        self._idle_limit: int | None = None

    def allocate(self, nbytes: int) -> Lease:
        return self.ledger.guard.run(self._take, nbytes + -nbytes % _ALIGNMENT)

    def has_piece(self, address: int) -> bool:
        return address in self._pieces and self._idle_limit is None

    # The rest runs under the ledger's guard.

    def limit_idle(self, idle_bytes: int | None) -> None:
        """Give chunks back, as soon as they are idle, while the pool has more idle bytes than this. None: never."""
        self._idle_limit = idle_bytes
        self.recent.clear()
        self._on_death = self._dead.append if idle_bytes is None else self._trim_after
        for piece in list(self._pieces.values()) if idle_bytes is not None else ():
            if (token := piece()) is not None and piece.__callback__ != self._on_death:
                self._lease(piece.address, piece.size, token)
        self._trim()

    def settle(self) -> None:
        """Put the pieces that have died on the free list."""
        self.recent.clear()
        self._bury()

    def _bury(self) -> None:
        if self._changing:
            self._rebuild()
        self._changing = True
        while self._dead:
            try:
                piece = self._dead.pop()
            except IndexError:
                break
            # One that `limit_idle` has replaced may have lived to see the death too.
            if self._pieces.get(piece.address) is piece:
                del self._pieces[piece.address]
                self._free.add(piece.address, piece.size)
                self._live -= piece.size
                self.ledger.live -= piece.size
        self._changing = False

    def evict(self, enough: int | None = None) -> bool:
        """Give back the chunks that have no piece in use, until that is `enough` bytes."""
        self.settle()
        idle = [(start, size) for start, size in self.chunks.items() if self._is_idle(start, size)]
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

    def _trim_after(self, piece: _Piece) -> None:
        self._dead.append(piece)
        self.ledger.guard.soon(self._trim)

    def _trim(self) -> None:
        if self._idle_limit is not None and (excess := self.ledger.idle() - self._idle_limit) > 0:
            self.evict(excess)

    def _lease(self, address: int, size: int, token: object = None) -> Lease:
        token = new_token() if token is None else token
        piece = _Piece(token, self._on_death)
        piece.address, piece.size = address, size
        self._pieces[address] = piece
        return address, token

    def _take(self, size: int) -> Lease:
        if self._dead or self._changing:
            self._bury()
        grew = False
        self._changing = True
        while not (address := self._free.take(size)):
            self._changing = False
            had_recent = bool(self.recent)
            self.ledger.settle()
            grew = not (had_recent or self._borrow(size)) and self._grow(size)
            self._changing = True
        lease = self._lease(address, size)
        self._live += size
        self.ledger.live += size
        self.ledger.hits += not grew
        self._changing = False
        return lease

    def _rebuild(self) -> None:
        free, pieces = FreeList(), list(self._pieces.values())
        free.boundaries = self._free.boundaries
        for chunk in self.chunks.items():
            free.add(*chunk)
        for piece in pieces:
            free.cut(piece.address, piece.size)
        live = sum(piece.size for piece in pieces)
        self.ledger.live += live - self._live
        self._free, self._live = free, live

    def _borrow(self, size: int) -> bool:
        """Take over an idle chunk of at least this size from a sibling. Returns whether there was one to take."""
        idle = [
            (length, start, sibling)
            for sibling in self.siblings
            for start, length in sibling.chunks.items()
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
        """Make progress towards a free range of this size. Returns whether that took memory from the driver."""
        ledger, roomy = self.ledger, size + -size % DRIVER_PAGE
        if roomy > size:
            with contextlib.suppress(OutOfMemoryError):
                self._add_block(ledger.obtain(roomy, ledger.memory.allocate), roomy)
                return True
        self._add_block(ledger.obtain(size, ledger.memory.allocate), size)
        return True

    def _is_idle(self, start: int, size: int) -> bool:
        return self._free.lengths.get(start) == size

    def _release(self, start: int, size: int) -> None:
        self.ledger.memory.free(start)

    def _add_block(self, start: int, size: int) -> None:
        self._free.boundaries.add(start)
        self._add_chunk(start, size)

    def _add_chunk(self, start: int, size: int) -> None:
        if self not in self.ledger.holders:
            self.ledger.holders.append(self)
        self._changing = True
        self.chunks[start] = size
        self._free.add(start, size)
        self._changing = False

    def _remove_chunk(self, start: int, size: int) -> None:
        self._changing = True
        self._free.cut(start, size)
        del self.chunks[start]
        self._free.boundaries.discard(start)
        self._changing = False
        if not self.chunks:
            self.ledger.holders.remove(self)
