"""Arenas: pieces of any size for one stream, cut from chunks that count against a pool's limit.

A piece that is freed is reused at once, as its stream keeps the uses in order. A chunk goes to another stream, or back
to the driver, only behind all the work that has been queued on the device.
"""

from .._accelerator import Accelerator
from .._accelerator.base import AddressRange
from .._errors import OutOfMemoryError, describe
from .._stats import count_fallback
from .gaps import Gaps
from .ledger import Ledger

ALIGNMENT = 256
# The driver's own page. A smaller block would hold as much.
_PAGE = 2 << 20
# A mapping goes back whole or not at all, so this is the most that one small array can keep.
_LONGEST_MAPPING = 32 << 20


class Piece:
    """Goes back to its arena when it dies."""

    __slots__ = ("_arena", "_place", "address")

    def __init__(self, arena: "Arena", place: tuple[int, int]) -> None:
        self._arena, self._place, self.address = arena, place, place[0]

    def __del__(self) -> None:
        arena = self._arena
        arena.freed.append(self._place)
        if arena.tolerance is not None:
            arena.ledger.guard.soon(arena.trim)


class Arena:
    """Its chunks are ordinary blocks, which peers can map. It takes the idle ones of its `siblings` before new ones."""

    def __init__(self, ledger: Ledger, accelerator: Accelerator, stream: int) -> None:
        self.ledger = ledger
        self.siblings: list[Arena] = []
        self.freed: list[tuple[int, int]] = []
        """The address and size of pieces that `settle` has yet to merge. It needs no lock."""
        self.tolerance: int | None = None
        """The idle bytes in the pool above which chunks go back as soon as they can."""
        self._accelerator = accelerator
        self._stream = stream
        self._gaps = Gaps()
        self._chunks: dict[int, int] = {}

    def allocate(self, nbytes: int) -> Piece:
        return Piece(self, self.ledger.guard.run(self._take, nbytes + -nbytes % ALIGNMENT))

    def recycle(self, nbytes: int) -> Piece:
        """`allocate`, but quicker for most of an expression's temporaries: they have the size of the last to die."""
        size, freed = nbytes + -nbytes % ALIGNMENT, self.freed
        if freed:
            try:
                place = freed.pop()
            except IndexError:
                return self.allocate(nbytes)
            if place[1] == size:
                self.ledger.hits += 1
                return Piece(self, place)
            freed.append(place)
        return Piece(self, self.ledger.guard.run(self._take, size))

    def settle(self) -> None:
        """Under the guard."""
        while self.freed:
            try:
                address, size = self.freed.pop()
            except IndexError:
                return
            self._gaps.add(address, size)
            self.ledger.live -= size

    def trim(self) -> None:
        """Under the guard."""
        if self.tolerance is not None and self.ledger.idle() > self.tolerance:
            self.evict()

    def evict(self) -> bool:
        """Under the guard. Every chunk that has no piece in use goes."""
        self.settle()
        idle = [start for start, size in self._chunks.items() if self._gaps.cut(start, size)]
        if idle:
            self._accelerator.wait(None)
        for start in idle:
            size = self._forget(start)
            self.ledger.total -= size
            self.ledger.evictions += 1
            self._release(start, size)
        return bool(idle)

    def _take(self, size: int) -> tuple[int, int]:
        if self.freed:
            self.settle()
        grew = False
        while not (address := self._gaps.take(size)):
            self.ledger.settle()
            grew = not self._borrow(size) and self._grow(size)
        self.ledger.hits += not grew
        self.ledger.live += size
        return address, size

    def _borrow(self, size: int) -> bool:
        idle = [
            (length, start, sibling)
            for sibling in self.siblings
            for start, length in sibling._chunks.items()
            if length >= size and sibling._gaps.lengths.get(start) == length
        ]
        if not idle:
            return False
        length, start, sibling = min(idle)
        self._accelerator.follow_all(self._stream)
        sibling._gaps.cut(start, length)
        self._add_block(start, sibling._forget(start))
        return True

    def _grow(self, size: int) -> bool:
        """Make progress towards a gap of this size. Returns whether that took memory from the driver."""
        roomy = size + -size % _PAGE
        size = roomy if self.ledger.could_fit(roomy) else size
        self._add_block(self.ledger.obtain(size, self.ledger.memory.allocate), size)
        return True

    def _release(self, start: int, size: int) -> None:
        self.ledger.memory.free(start)

    def _add_block(self, start: int, size: int) -> None:
        self._gaps.walls.add(start)
        self._add_chunk(start, size)

    def _add_chunk(self, start: int, size: int) -> None:
        if not self._chunks:
            self.ledger.holders.append(self)
        self._chunks[start] = size
        self._gaps.add(start, size)

    def _forget(self, start: int) -> int:
        self._gaps.walls.discard(start)
        size = self._chunks.pop(start)
        if not self._chunks:
            self.ledger.holders.remove(self)
        return size


class GrowingArena(Arena):
    """Its chunks are mapped side by side into reserved addresses, so free ranges merge across them."""

    _range: AddressRange | None = None

    def _grow(self, size: int) -> bool:
        try:
            reason = self._extend(size)
        except OutOfMemoryError:
            if self.ledger.could_fit(size) and self.evict():
                return False
            reason = "there is no room for whole pages"
        finally:
            self._close_if_unused()
        if reason:
            super()._grow(size)
            count_fallback("workspace", "reserved addresses", f"{reason}, so the arena adds blocks", trouble=False)
        return True

    def _extend(self, size: int) -> str | None:
        """Map what the last free range lacks. Returns the reason if only a block will do."""
        try:
            space = self._range = self._range or self.ledger.memory.reserve()
        except (OSError, RuntimeError) as error:
            return f"none can be had ({describe(error)})"
        end = max((start + length for start, length in self._chunks.items() if space.holds(start)), default=space.base)
        lacking = max(1, size - (end - self._gaps.starts.get(end, end)))
        lacking += -lacking % space.page
        # Not even the last address: a block could lie right behind it.
        if not space.holds(end + lacking):
            return "they have run out"
        step = max(_LONGEST_MAPPING, space.page)
        chunks = {start: min(step, end + lacking - start) for start in range(end, end + lacking, step)}
        self.ledger.obtain(lacking, lambda _: _map_all(space, chunks), spare=self)
        self._gaps.walls.add(space.base)
        for chunk in chunks.items():
            self._add_chunk(*chunk)
        return None

    def _release(self, start: int, size: int) -> None:
        if self._range and self._range.holds(start):
            self._range.unmap(start, size)
            self._close_if_unused()
        else:
            super()._release(start, size)

    def _close_if_unused(self) -> None:
        if self._range and not any(map(self._range.holds, self._chunks)):
            self._gaps.walls.discard(self._range.base)
            self._range.close()
            self._range = None


def _map_all(space: AddressRange, chunks: dict[int, int]) -> int:
    mapped = []
    try:
        for chunk in chunks.items():
            space.map(*chunk)
            mapped.append(chunk)
    except BaseException:
        for chunk in mapped:
            space.unmap(*chunk)
        raise
    return mapped[0][0]
