"""A packed copy of a host buffer, for the library to send while it receives into the original."""

import numpy as np

from ..._calls import Buffer, Part, elements
from ..._device.host import view
from ..._runtime import world

_BYTE = np.dtype(np.uint8)


class Snapshot:
    """A copy of just what the datatypes select, which may lie below the buffer's address or in several allocations."""

    def __init__(self, original: Buffer) -> None:
        self._room = np.empty(original.nbytes, _BYTE)
        self.buffer = original.packed_at(self._room.ctypes.data)
        self._copies = [
            (self._source(original.address, part), self._room[packed.offset : packed.offset + packed.nbytes])
            for part, packed in zip(original.parts(), self.buffer.parts(), strict=True)
            if part.nbytes
        ]

    def take(self) -> None:
        for source, target in self._copies:
            if isinstance(source, elements.TypeInfo):
                source.datatype.Pack(self._room[:1], target, 0, world.comm_self())
            else:
                target[:] = source

    def _source(self, address: int, part: Part) -> "np.ndarray | elements.TypeInfo":
        if part.element.plain:
            return view(address + part.offset, part.nbytes, _BYTE)
        # Pack counts elements by their extent, and takes no null address. So a part is one, a byte long, at the room.
        moved = part.element.datatype.Create_hindexed([part.length], [address + part.offset - self.buffer.address])
        try:
            return elements.owning(moved.Create_resized(0, 1).Commit())
        finally:
            moved.Free()
