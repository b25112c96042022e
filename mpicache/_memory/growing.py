"""An arena that grows in place."""

import contextlib

from .._device import Device
from .._device.base import AddressRange
from .._diagnostics.counters import count_fallback
from .._errors import OutOfMemoryError, error_text
from .arena import Arena
from .ledger import Ledger

# A mapping goes back whole or not at all, so this is the most that one small array can keep.
_LONGEST_MAPPING = 32 << 20


class GrowingArena(Arena):
    """An arena whose chunks are mapped side by side into reserved addresses, so free ranges merge across them."""

    def __init__(self, ledger: Ledger, device: Device, stream: int) -> None:
        super().__init__(ledger, device, stream)
        self._range: AddressRange | None = None
        self._mappings: dict[int, int] = {}
        """Lengths by start. Entered before the driver is asked, so that a failure or a Ctrl-C leaves none behind."""

    def _grow(self, size: int) -> bool:
        try:
            reason = self._extend(size)
        except OutOfMemoryError:
            if self.ledger.could_fit(size) and self.evict():
                return False
            reason = "there is no room for whole pages"
        finally:
            self._tidy()
        if reason:
            super()._grow(size)
            count_fallback("workspace", "reserved addresses", f"{reason}, so the arena adds blocks", trouble=False)
        return True

    def _extend(self, size: int) -> str | None:
        """Map what the last free range lacks. Returns the reason if only a block will do."""
        try:
            space = self._range = self._range or self.ledger.memory.reserve()
        except (OSError, RuntimeError) as error:
            return f"none can be had ({error_text(error)})"
        end = max((start + length for start, length in self.chunks.items() if space.holds(start)), default=space.base)
        tail = end - self._free.starts.get(end, end) if end > space.base else 0
        lacking = max(1, size - tail)
        lacking += -lacking % space.page
        # Not even the last address: a block could lie right behind it.
        if not space.holds(end + lacking):
            return "they have run out"
        step = max(_LONGEST_MAPPING, space.page)
        chunks = {start: min(step, end + lacking - start) for start in range(end, end + lacking, step)}

        def map_all(_: int) -> int:
            self._unmap_unused(space)
            for start, length in chunks.items():
                self._mappings[start] = length
                space.map(start, length)
            return end

        self._free.boundaries.add(space.base)
        self.ledger.obtain(lacking, map_all, spare=self)
        for chunk in chunks.items():
            self._add_chunk(*chunk)
        return None

    def _is_idle(self, start: int, size: int) -> bool:
        return self._free.around(start, size) is not None

    def _release(self, start: int, size: int) -> None:
        if start in self._mappings:
            self._tidy()
        else:
            super()._release(start, size)

    def _tidy(self) -> None:
        """Unmap what is not a chunk, and give up the addresses if nothing is left."""
        if space := self._range:
            self._unmap_unused(space)
            if not self._mappings:
                self._range = None
                self._free.boundaries.discard(space.base)
                space.close()

    def _unmap_unused(self, space: AddressRange) -> None:
        for start in self._mappings.keys() - self.chunks.keys():
            # It may never have been mapped.
            with contextlib.suppress(RuntimeError):
                space.unmap(start, self._mappings[start])
            del self._mappings[start]
