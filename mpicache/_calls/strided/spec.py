"""`mpicache.strided`: a buffer spec for a view with any strides."""

from typing import Any, NoReturn, SupportsIndex

import numpy as np
from mpi4py import MPI

from ..._device import Device, host
from .. import views
from ..adapters import Extent, Wrapper, adapter_of, by_type
from ..buffer import Buffer
from . import shapes
from .shapes import Shape

_BYTE = np.dtype(np.uint8)
_NOTHING = np.zeros(1, _BYTE)


class Origin(Wrapper):
    """The first item of a view, from which its datatype counts. It keeps the view and the datatype alive."""

    address: int
    items: Shape
    place: Device
    objection: str | None
    """Why the view cannot be a destination."""

    @property
    def nbytes(self) -> int:
        return self.items.nbytes

    def inspect(self, writable: bool) -> Extent:
        if writable and self.objection:
            raise BufferError(f"the view cannot be a destination: {self.objection}")
        view, items, device = self.view, self.items, self.place
        stream = (by_type.get(type(view)) or adapter_of(view)).stream_of(view)
        return self.address, items.high, items.item, device, stream

    def buffer(self, writable: bool, blocks: int = 1) -> Buffer:
        """The view's items, as so many equal blocks."""
        address, span, _, device, stream = self.inspect(writable)
        items = self.items
        if items.is_contiguous:
            count, left = divmod(span // items.item.size, blocks or 1)
            if not left:
                return Buffer(address, count, span, items.item, device, stream, blocks)
        elif element := items.element if blocks == 1 else items.block(blocks):
            return Buffer(address, 1, span, element, device, stream, blocks)
        raise ValueError(f"message: cannot infer count, the view does not divide into {blocks} blocks at one stride")

    def __repr__(self) -> str:
        return f"<the origin of a view of {self.nbytes} bytes at {self.address:#x}>"

    __str__ = __repr__

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise TypeError(
            "mpicache.strided(view) is for the methods whose names start with a capital. "
            "A lowercase method takes the view itself."
        )


class _HostOrigin(Origin, np.ndarray[Any, Any]):
    """An origin with the buffer protocol, which mpi4py itself can take."""


class Strided(Wrapper, tuple[Origin, int, MPI.Datatype]):
    """The buffer spec `(origin, 1, datatype)`, whose one element is all the items of a view, in C order."""

    __slots__ = ()

    @property
    def origin(self) -> Origin:
        return self[0]

    @property
    def view(self) -> Any:
        return self[0].view

    def inspect(self, writable: bool) -> NoReturn:
        raise TypeError("mpicache.strided(view) is a whole buffer spec here: it takes no count or datatype")


def strided(view: Any) -> Strided:
    """Return a buffer spec for an array with any strides, such as ``u[:, 1]`` or ``u[::-1]``, from any library.

    It stands for the view's items in C order, as ``view.ravel()`` has them, and is read and written in place. A v form
    takes it as ``[strided(view), counts]``. It keeps the view alive, and may be used any number of times.
    """
    if type(view) is Strided:
        return view
    objection = None
    try:
        try:
            address, shape, strides, unit, code, device = views.sketch(view, True)
        except BufferError:
            address, shape, strides, unit, code, device = views.sketch(view, False)
            objection = "it is read-only"
    except TypeError as error:
        raise TypeError(f"mpicache.strided cannot take this view: {error}") from None
    items = shapes.of(shape, strides, unit, code)
    if items.repeats_itself:
        objection = "some of its items share memory"
    if items.nbytes and not address:
        raise TypeError("mpicache.strided cannot take this view: it has no memory of its own")
    origin: Origin
    if device.is_host:
        origin = (host.view(address, 1, _BYTE) if address else _NOTHING).view(_HostOrigin)
        if objection:
            origin.flags.writeable = False
    else:
        origin = Origin()
    origin.view, origin.address, origin.items, origin.place, origin.objection = view, address, items, device, objection
    return Strided((origin, 1, items.element.datatype))
