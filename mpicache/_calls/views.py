"""Arrays with any strides, as the fused calls take them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._device.strides import Layout
from . import overlap
from .adapters import Sketch as Sketch
from .adapters import adapter_of, by_type, is_instance, packed, torch_codes
from .strided.layouts import may_overlap


class View(NamedTuple):
    """A strided array, described in the same way whichever library it is from."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, and 0 where an axis has one item."""
    itemsize: int
    type: str
    place: bytes
    """The UUID of its device."""

    @property
    def items(self) -> tuple[Any, ...]:
        """A key that is equal for the same array. It omits `place`: a slice of Numba's mapped array is the host's."""
        return self[:-1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def dense(self) -> bool:
        """Whether it is the `nbytes` from its address on, in whatever order."""
        return packed(sorted(self._axes(), key=lambda axis: axis[1]), self.itemsize)

    @property
    def in_c_order(self) -> bool:
        return packed(self._axes()[::-1], self.itemsize)

    @property
    def repeats_itself(self) -> bool:
        """Whether two items may share memory."""
        reach = self.itemsize
        for stride, length in sorted((abs(stride), length) for length, stride in self._axes()):
            if stride < reach:
                return True
            reach += stride * (length - 1)
        return False

    @property
    def layout(self) -> Layout:
        """Its items in C order. It may have more axes than the kernel takes."""
        layout = Layout(self.address, self.itemsize)
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            layout = layout.repeated(length, stride)
        return layout

    def extent(self) -> tuple[int, int]:
        """The lowest address, and the one behind the highest."""
        spans = [stride * (length - 1) for length, stride in self._axes()]
        low = self.address + sum(span for span in spans if span < 0)
        return low, low + sum(map(abs, spans)) + self.itemsize

    def shard(self, axis: int | None, number: int, count: int) -> "View":
        """One of `count` equal slices, or all of it if there is no axis."""
        if axis is None:
            return self
        length = self.shape[axis] // count
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        address = self.address + number * length * self.strides[axis]
        return self._replace(address=address, shape=shape, strides=_canonical(shape, self.strides))

    def _axes(self) -> list[tuple[int, int]]:
        return [(length, stride) for length, stride in zip(self.shape, self.strides, strict=True) if length > 1]


def c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def _canonical(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(stride * (length > 1) for length, stride in zip(shape, strides, strict=True))


def sketch(array: Any, writable: bool) -> Sketch:
    """The quick description of an array, by which a fused call recognizes one that it has seen."""
    try:
        adapter = by_type[type(array)]
    except KeyError:
        adapter = adapter_of(array)
    return adapter.sketch(array, writable)


def view_of(sketch: Sketch) -> View:
    address, shape, strides, unit, code, device = sketch
    name, itemsize = _type_of(code)
    strides = c_strides(shape, itemsize) if strides is None else tuple(stride * unit for stride in strides)
    view = View(address, tuple(shape), _canonical(shape, strides), itemsize, name, device.uuid)
    if view.nbytes and not address:
        raise TypeError("it has no memory of its own")
    return view


@functools.lru_cache(256)
def _type_of(code: Any) -> tuple[str, int]:
    """A name that is the same whichever library the array is from, and the size of an item."""
    if is_instance(code, "torch", "dtype"):
        return str(torch_codes().get(code, code)).removeprefix("torch."), code.itemsize
    if str(code) == "bfloat16":
        return "bfloat16", 2
    return str(np.dtype(code)), np.dtype(code).itemsize


def first_overlap(targets: dict[str, View], sources: dict[str, View]) -> tuple[str, str] | None:
    """The names of two views that may share a byte, of which at least one is a target."""
    views = {**sources, **targets}
    footprints = [
        overlap.footprint(name, name in targets, view.extent()[0], view.itemsize, view._axes())
        for name, view in views.items()
        if view.nbytes
    ]
    pairs = overlap.suspects(footprints)
    return next((pair for pair in pairs if may_overlap(views[pair[0]].layout, views[pair[1]].layout)), None)
