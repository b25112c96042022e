"""What all views with one shape, strides and type have in common: their layout, and the datatypes that describe it."""

import functools
from typing import Any

from mpi4py import MPI

from ..._device import HOST
from ..._device.strides import Layout
from .. import elements, views
from ..elements import TypeInfo

_MAX_SHAPES = 1024


class Shape:
    """The items of a view, in C order, as offsets from the first."""

    def __init__(self, view: views.View) -> None:
        self.item = _item(view.type, view.itemsize)
        self.nbytes = view.nbytes
        self.layout = view.layout.moved(-view.address) if view.nbytes else Layout(0, 0)
        self.low, self.high = self.layout.extent()
        self.is_contiguous = not self.layout.axes
        self.repeats_itself = bool(view.nbytes) and view.repeats_itself
        self.element = self._element(self.layout)
        """A datatype for all of the items."""
        self._blocks: dict[int, TypeInfo | None] = {0: self.element, 1: self.element}

    def block(self, blocks: int) -> TypeInfo | None:
        """A datatype for one of so many equal blocks, if they lie at one positive stride. The view has gaps."""
        if blocks not in self._blocks:
            _, run, (*inner, (length, stride)) = self.layout
            each, left = divmod(length, blocks)
            layout = Layout(0, run, tuple(inner)).repeated(each, stride)
            self._blocks[blocks] = None if left or stride <= 0 else self._element(layout, each * stride)
        return self._blocks[blocks]

    def _element(self, layout: Layout, extent: int = 0) -> TypeInfo:
        made = [self.item.datatype.Create_contiguous(layout.run // self.item.size)]
        try:
            for length, stride in layout.axes:
                if stride == -1:
                    # Open MPI takes this stride to mean the type's own extent.
                    made.append(made[-1].Create_resized(0, stride))
                made.append(made[-1].Create_hvector(length, 1, stride))
            if extent:
                made.append(made[-1].Create_resized(0, extent))
            element = elements.owning(made.pop().Commit())
        finally:
            for datatype in made:
                datatype.Free()
        element.item = self.item
        return element


@functools.lru_cache(_MAX_SHAPES)
def of(shape: tuple[int, ...], strides: tuple[int, ...] | None, unit: int, code: Any) -> Shape:
    """The arguments are those of a sketch. A shape that leaves the cache lasts as long as its specs."""
    return Shape(views.view_of((1, shape, strides, unit, code, HOST)))


def _item(name: str, itemsize: int) -> TypeInfo:
    try:
        return elements.of_name(name)
    except (TypeError, KeyError):
        # A record, or a type that only its own library knows. It can be moved, but not combined.
        return elements.owning(MPI.BYTE.Create_contiguous(itemsize).Commit())
