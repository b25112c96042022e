"""A list of arrays as one buffer, which exists only a bucket at a time."""

import bisect
import copy
import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from mpi4py import MPI

from .._calls import Buffer, Part, elements
from .._calls.lists import ListCall
from .._calls.views import View, c_strides
from .._device import Device, boxes, locate
from .._diagnostics.counters import count_fallback
from .._errors import error_text
from .context import Local
from .selections import FEW_COPIES

_MAX_COPIERS = 4096

_Slab = tuple[int, tuple[int, ...], tuple[int, ...]]
"""The address, shape and strides of an array of bytes."""


class Copier:
    """Boxes that can be queued any number of times: on a GPU, as one launch."""

    def __init__(
        self, local: Local, label: str, device: Device, copies: list[boxes.Box], bucket: int | None = None
    ) -> None:
        """One end of every copy is in the `bucket` at this address, if there is one."""
        self._label, self._device, self._boxes = label, device, copies
        self._cache = local.pools.of(device.staging)
        self._bucket = bucket
        self._few = sum(box.run_count for box in copies) <= FEW_COPIES
        self._table = functools.cache(lambda: boxes.table(copies))
        self._on_host = [box.on_host() for box in copies if device.is_host]

    def queue(self) -> None:
        device, bucket = self._device, self._bucket
        if device.is_host:
            for copy_box in self._on_host:
                copy_box()
        elif self._few and bucket and locate(bucket).is_host:
            self._queue_runs()
        elif bucket and not device.reaches(bucket):
            self._queue_runs("a kernel cannot reach ordinary host memory")
        else:
            try:
                self._launch()
            except Exception as error:
                # There may be no room for the table or the kernel, and other ranks are in the middle of the call.
                self._queue_runs(error_text(error))

    def _launch(self) -> None:
        stream, table = self._device.stream, self._table()
        block = self._cache.allocate(table.nbytes)
        try:
            ctypes.memmove(block, table.ctypes.data, table.nbytes)
            stream.copy_boxes(block, len(table), boxes.axes_in(table))
        finally:
            self._cache.free(block, stream)

    def _queue_runs(self, reason: str | None = None) -> None:
        if reason:
            count_fallback(self._label, "packing", f"every run of bytes is a copy of its own: {reason}", trouble=True)
        for box in self._boxes:
            for run in box.runs():
                self._device.stream.copy(*run)


class Packed(Buffer):
    """Lists of arrays, all as long in bytes, one after another. Each array is in C order."""

    __slots__ = ("_call", "_copiers", "_lists", "_local", "_parts", "_start", "_starts", "_windows")

    def __init__(self, local: Local, call: ListCall, lists: list[list[View]], start: int = 0, width: int = 0) -> None:
        self._local, self._call, self._lists, self._start = local, call, lists, start
        self._starts = list(itertools.accumulate((view.nbytes for view in lists[0]), initial=0))
        self._copiers: dict[tuple[int, int, int, bool], Copier] = {}
        self._windows: dict[tuple[int, int], Packed] = {}
        self._parts: Sequence[Part] = ()
        first, nbytes = lists[0][0], (width or self._starts[-1]) * len(lists)
        element = elements.of_name(first.type) if call.op_name else elements.of_datatype(MPI.BYTE)
        super().__init__(0, nbytes // element.size, nbytes, element, call.devices[first.place])

    @property
    def in_reach(self) -> bool:
        return False

    def parts(self) -> Sequence[Part]:
        return self._parts or super().parts()

    def in_parts(self, parts: Sequence[Part]) -> Buffer:
        divided = copy.copy(self)
        divided._parts = parts
        return divided

    def window(self, start: int, width: int) -> "Packed":
        """The same range of bytes from each list."""
        if (start, width) not in self._windows:
            self._windows[start, width] = Packed(self._local, self._call, self._lists, start, width)
        return self._windows[start, width]

    def read(self, _: Callable[[int, int, int], None], target: int, offset: int, nbytes: int) -> None:
        self._copier(target, offset, nbytes, True).queue()

    def write(self, _: Callable[[int, int, int], None], source: int, offset: int, nbytes: int) -> None:
        self._copier(source, offset, nbytes, False).queue()

    def _copier(self, bucket: int, offset: int, nbytes: int, packs: bool) -> Copier:
        key = (bucket, offset, nbytes, packs)
        if key not in self._copiers:
            if len(self._copiers) >= _MAX_COPIERS:
                self._copiers.clear()
            copies, at = [], bucket
            for address, shape, strides in self._slabs(offset, offset + nbytes):
                if packs:
                    copies.append(boxes.between(at, address, shape, c_strides(shape, 1), strides))
                else:
                    copies.append(boxes.between(address, at, shape, strides, c_strides(shape, 1)))
                at += math.prod(shape)
            self._copiers[key] = Copier(self._local, self._call.label, self.device, copies, bucket)
        return self._copiers[key]

    def _slabs(self, start: int, stop: int) -> Iterator[_Slab]:
        width, starts = self.nbytes // len(self._lists), self._starts
        for block in range(start // width, -(-stop // width)):
            low, high = (self._start + min(max(end - block * width, 0), width) for end in (start, stop))
            for index in range(bisect.bisect(starts, low) - 1, bisect.bisect_left(starts, high)):
                view, first = self._lists[block][index], starts[index]
                yield from _cut(_bytes_of(view), max(low - first, 0), min(high - first, view.nbytes))


def _bytes_of(view: View) -> _Slab:
    if view.in_c_order:
        return view.address, (view.nbytes,), (1,)
    return view.address, (*view.shape, view.itemsize), (*view.strides, 1)


def _cut(slab: _Slab, start: int, stop: int) -> Iterator[_Slab]:
    """A range of its bytes in C order: part of a row, some whole rows, and part of another."""
    address, shape, strides = slab
    row = math.prod(shape[1:])
    first, last = -(-start // row), stop // row

    def within(index: int) -> Iterator[_Slab]:
        inner = (address + index * strides[0], shape[1:], strides[1:])
        return _cut(inner, max(start - index * row, 0), min(stop - index * row, row))

    if start < first * row:
        yield from within(first - 1)
    if first < last:
        yield address + first * strides[0], (last - first, *shape[1:]), strides
    if first <= last and last * row < stop:
        yield from within(last)
