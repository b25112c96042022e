"""The layout of a regular datatype, found from the arguments that built it, and arithmetic on layouts."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..._device.host import strided
from ..._device.strides import MAX_AXES, Layout

_Integers = NDArray[np.int64]
_BYTE = np.dtype(np.uint8)
_OVERLAP_EFFORT = 100_000


def of_datatype(datatype: MPI.Datatype) -> Layout | None:
    """That of one element. None if the type is irregular, or has more axes than the kernel takes."""
    if not datatype.size:
        return Layout(0, 0)
    if datatype.is_predefined:
        return Layout(0, datatype.size) if datatype.size == datatype.true_extent else None
    base, combiner, details = datatype.decode()
    try:
        return if_few_axes(_of_struct(details) if combiner == "STRUCT" else _decoded(base, combiner, details))
    finally:
        for inner in details.get("datatypes", [base]):
            inner.free()


def if_few_axes(layout: Layout | None) -> Layout | None:
    return layout if layout and len(layout.axes) <= MAX_AXES else None


def starts(layout: Layout) -> Iterator[int]:
    """The address of each run, in order."""
    if not layout.axes:
        yield layout.address
        return
    length, stride = layout.axes[0]
    for start in starts(layout._replace(axes=layout.axes[1:])):
        yield from itertools.islice(itertools.count(start, stride), length)


def tail(layout: Layout, start: int) -> list[Layout]:
    """Its bytes from number `start` on, in at most one layout more than it has axes."""
    address, run, axes = layout
    if not axes:
        return [Layout(address + start, run - start)]
    inner, (length, stride) = Layout(address, run, axes[:-1]), axes[-1]
    whole, rest = divmod(start, inner.nbytes)
    pieces = tail(inner.moved(whole * stride), rest) if rest else []
    whole += bool(rest)
    return [*pieces, inner.moved(whole * stride).repeated(length - whole, stride)] if whole < length else pieces


def may_overlap(first: Layout, second: Layout) -> bool:
    """Whether two layouts share a byte. Also True where that is too hard to find out."""
    (low, high), (other_low, other_high) = first.extent(), second.extent()
    if not (first.run and second.run and low < other_high and other_low < high):
        return False
    # NumPy only does arithmetic on the addresses.
    ours, theirs = (
        strided(address, [run, *(n for n, _ in axes)], [1, *(stride for _, stride in axes)], _BYTE)
        for address, run, axes in (first, second)
    )
    with contextlib.suppress(np.exceptions.TooHardError):
        return bool(np.shares_memory(ours, theirs, _OVERLAP_EFFORT))  # type: ignore[arg-type]
    return True


def merged(layouts: Sequence[Layout]) -> list[Layout]:
    """The same bytes, with each lone run joined to the one before if they touch."""
    result: list[Layout] = []
    for layout in layouts:
        if result and not (layout.axes or (last := result[-1]).axes) and last.address + last.run == layout.address:
            result[-1] = Layout(last.address, last.run + layout.run)
        else:
            result.append(layout)
    return result


def _decoded(base: MPI.Datatype, combiner: str, details: dict[str, Any]) -> Layout | None:
    layout, extent = of_datatype(base), base.extent
    if layout is None:
        return None
    unit = 1 if combiner.startswith("H") else extent
    match combiner:
        case "DUP" | "RESIZED":
            return layout
        case "CONTIGUOUS":
            return layout.repeated(details["count"], extent)
        case "VECTOR" | "HVECTOR":
            return layout.repeated(details["blocklength"], extent).repeated(details["count"], details["stride"] * unit)
        case "INDEXED_BLOCK" | "HINDEXED_BLOCK" | "INDEXED" | "HINDEXED":
            offsets = np.array(details["displacements"], np.int64) * unit
            counts = np.broadcast_to(details.get("blocklengths", details.get("blocklength", 0)), offsets.shape)
            return _of_blocks(layout, extent, offsets[counts > 0], counts[counts > 0])
        case "SUBARRAY":
            axes = list(zip(details["sizes"], details["subsizes"], details["starts"], strict=True))
            for size, count, start in axes[::-1] if details["order"] == MPI.ORDER_C else axes:
                layout = layout.repeated(count, extent).moved(start * extent)
                extent *= size
            return layout
    return None


def _of_blocks(element: Layout, extent: int, offsets: _Integers, counts: _Integers) -> Layout | None:
    if (counts != counts[0]).any():
        firsts = np.flatnonzero(np.concatenate([[True], offsets[1:] != offsets[:-1] + counts[:-1] * extent]))
        offsets, counts = offsets[firsts], np.add.reduceat(counts, firsts)
    return None if (counts != counts[0]).any() else _at(element.repeated(int(counts[0]), extent), offsets)


def _of_struct(details: dict[str, Any]) -> Layout | None:
    fields = []
    for datatype, count, offset in zip(
        details["datatypes"], details["blocklengths"], details["displacements"], strict=True
    ):
        if count and datatype.size:
            if (layout := of_datatype(datatype)) is None:
                return None
            fields.append(layout.repeated(count, datatype.extent).moved(offset))
    for pieces in fields, merged(fields):
        if len({(run, axes) for _, run, axes in pieces}) == 1:
            return _at(pieces[0]._replace(address=0), np.array([piece.address for piece in pieces], np.int64))
    return None


def _at(layout: Layout, offsets: _Integers) -> Layout | None:
    """A copy of the layout at each offset, if the offsets form a grid."""
    while len(offsets) > 1:
        strides = np.diff(offsets)
        length = int(np.argmax(strides != strides[0])) + 1 if (strides != strides[0]).any() else len(offsets)
        if len(offsets) % length or (np.diff(offsets.reshape(-1, length)) != strides[0]).any():
            return None
        layout, offsets = layout.repeated(length, int(strides[0])), offsets[::length]
    return layout.moved(int(offsets[0]))
