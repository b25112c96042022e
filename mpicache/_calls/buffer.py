"""The description of a buffer. The caller keeps the array alive."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from .._device import HOST, Device
from .._device.strides import Layout
from .elements import TypeInfo
from .strided.layouts import if_few_axes

_at = MPI.buffer.fromaddress


class ForLibrary(list[Any]):
    """A buffer spec that is meant for the MPI library as it is, even if it names device memory."""

    __slots__ = ()


class Part(NamedTuple):
    """One block of a buffer: `length` elements, `offset` bytes into it."""

    offset: int
    length: int
    element: TypeInfo

    @property
    def nbytes(self) -> int:
        return self.length * self.element.size

    @property
    def layout(self) -> Layout | None:
        """Its bytes, from the start of the buffer. None if it has some, and they are irregular."""
        offset, length, element = self
        if element.plain or not length:
            return Layout(offset, length * element.size)
        return element.layout and if_few_axes(element.layout.repeated(length, element.extent).moved(offset))


class Buffer:
    """A message's memory: `blocks` times `count` elements at `address`, which reach `span` bytes from it."""

    __slots__ = ("address", "blocks", "count", "device", "element", "nbytes", "span", "stream")

    def __init__(
        self,
        address: int,
        count: int,
        span: int,
        element: TypeInfo,
        device: Device = HOST,
        stream: int | None = None,
        blocks: int = 1,
    ) -> None:
        self.address = address
        self.count = count
        self.span = span
        self.element = element
        self.device = device
        self.stream = stream
        """The handle of the stream that the array names, if it names one."""
        self.blocks = blocks
        self.nbytes = blocks * count * element.size
        """The size of the data alone, without gaps."""

    @property
    def plain(self) -> bool:
        """Whether each part is one run of bytes."""
        return self.element.plain

    def parts(self) -> Sequence[Part]:
        """One part for each block."""
        step = self.count * self.element.extent
        return [Part(block * step, self.count, self.element) for block in range(self.blocks)]

    @property
    def in_reach(self) -> bool:
        """Whether the MPI library can work on it where it is."""
        return self.device.is_host

    def in_parts(self, parts: Sequence[Part]) -> "Buffer":
        """The same memory, divided into these parts."""
        return Blocks(self, parts)

    def read(self, copy: Callable[[int, int, int], None], target: int, offset: int, nbytes: int, /) -> None:
        """Queue a copy of some of its bytes to `target`. `copy` is a method of its device's stream."""
        copy(target, self.address + offset, nbytes)

    def write(self, copy: Callable[[int, int, int], None], source: int, offset: int, nbytes: int, /) -> None:
        copy(self.address + offset, source, nbytes)

    def spec(self) -> list[Any]:
        """A buffer spec for mpi4py, which can take it only if the buffer is on the host."""
        # Open MPI's Reduce_init refuses two buffers at one address, even empty ones.
        return ForLibrary((_at(self.address or (0 if self.nbytes else id(self)), 0), self.count, self.element.datatype))

    def packed_at(self, address: int) -> "Buffer":
        """A host buffer that holds the same data with no gaps."""
        if item := self.element.item:
            # Some libraries need all ranks of a collective to have the same count, and the others may pass arrays.
            count = self.count * self.element.size // item.size
            return Buffer(address, count, self.nbytes, item, HOST, None, self.blocks)
        return Buffer(address, self.count, self.nbytes, self.element.packed, HOST, None, self.blocks)

    def retain(self) -> None:
        """Stop depending on the user's datatypes, which may be freed while a request is pending."""
        self.element = self.element.retained


class Blocks(Buffer):
    """A buffer of a v form, or of a w form, whose parts have types of their own."""

    __slots__ = ("_parts", "_typed")

    def __init__(self, whole: Buffer, parts: Sequence[Part], typed: bool = False) -> None:
        super().__init__(whole.address, 0, whole.span, whole.element, whole.device, whole.stream, len(parts))
        self.nbytes = sum(part.nbytes for part in parts)
        self._parts = parts
        self._typed = typed

    @property
    def plain(self) -> bool:
        return all(part.element.plain for part in self._parts)

    def parts(self) -> Sequence[Part]:
        return self._parts

    def spec(self) -> list[Any]:
        base, counts = _at(self.address, 0), [part.length for part in self._parts]
        if self._typed:
            offsets, datatypes = [part.offset for part in self._parts], [part.element.datatype for part in self._parts]
            return ForLibrary((base, counts, offsets, datatypes))
        extent = self.element.extent or 1
        return ForLibrary((base, counts, [part.offset // extent for part in self._parts], self.element.datatype))

    def packed_at(self, address: int) -> Buffer:
        offsets = itertools.accumulate((part.nbytes for part in self._parts), initial=0)
        parts = [Part(at, part.length, part.element.packed) for at, part in zip(offsets, self._parts, strict=False)]
        return Blocks(Buffer(address, 0, self.nbytes, self.element.packed), parts, self._typed)

    def retain(self) -> None:
        super().retain()
        self._parts = [part._replace(element=part.element.retained) for part in self._parts]
