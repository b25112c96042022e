"""Arrays with any strides, as the fused calls take them."""

import contextlib
import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _device
from .._device import HOST, Device
from .._device.host import strided
from . import dlpack, overlap
from .arrays import home_of, interface_code, is_instance, packed, settled_home, torch_codes

Sketch = tuple[int, tuple[int, ...], tuple[int, ...] | None, int, Any, Device]
"""Address, shape, strides (None for C order), their unit in bytes, type code, and where it lives. A plain tuple of
what is quickest to read: a call makes one for each of hundreds of arrays, and mostly has seen them before."""

_OVERLAP_EFFORT = 100_000
_HINTS = {
    tuple: ". Pass pairs of a name and an array as dict(pairs)",
    type(None): ". Leave out gradients that are None",
}


class View(NamedTuple):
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
        """Equal for the same array. Not by its place: a slice of Numba's mapped array counts as on the host."""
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

    def extent(self) -> tuple[int, int]:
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
        return self._replace(address=address, shape=shape, strides=_plain(shape, self.strides))

    def _axes(self) -> list[tuple[int, int]]:
        return [(length, stride) for length, stride in zip(self.shape, self.strides, strict=True) if length > 1]


def c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def _plain(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(stride * (length > 1) for length, stride in zip(shape, strides, strict=True))


def sketch(array: Any, writable: bool) -> Sketch:
    if type(array) is getattr(sys.modules.get("cupy"), "ndarray", None):
        data = array.data
        return data.ptr, array.shape, array.strides, 1, array.dtype, _device.gpu(data.device_id)
    if is_instance(array, "torch", "Tensor"):
        return _of_tensor(array)
    if is_instance(array, "jax", "Array"):
        return _of_dlpack(dlpack.read(array.block_until_ready(), stream=None)._replace(readonly=True), writable)
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject or np.ma.isMaskedArray(array):
            raise TypeError("it holds Python objects or has a mask")
        _check_writable(writable and not array.flags.writeable)
        return array.__array_interface__["data"][0], array.shape, array.strides, 1, array.dtype, home_of(array)
    if interface := getattr(array, "__cuda_array_interface__", None):
        if interface.get("mask") is not None:
            raise TypeError("it has a mask")
        address, readonly = interface["data"]
        _check_writable(writable and readonly)
        code = interface_code(array, interface)
        strides = tuple(interface.get("strides") or ()) or None
        return (
            address or 0,
            tuple(interface["shape"]),
            strides,
            1,
            code,
            settled_home(address or 0, interface.get("stream"), pinned_too=True),
        )
    if hasattr(array, "__dlpack__"):
        return _of_dlpack(dlpack.read(array), writable)
    raise TypeError(f"it is no array, but of type {type(array).__name__}{_HINTS.get(type(array), '')}")


def _of_tensor(tensor: Any) -> Sketch:
    ordinal = tensor.get_device()
    readable = (tensor.is_cuda or tensor.is_cpu) and tensor.layout is sys.modules["torch"].strided
    if not readable or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        raise TypeError("it is sparse, quantized, a conjugated or negated view, or on neither a CPU nor a CUDA device")
    place = HOST if ordinal < 0 else _device.gpu(ordinal)
    address, itemsize = tensor.data_ptr(), tensor.itemsize
    # A view of storage that has been resized to nothing, as FSDP's are, has only its offset.
    address *= address != tensor.storage_offset() * itemsize
    return address, tensor.shape, tensor.stride(), itemsize, tensor.dtype, place


def _of_dlpack(view: dlpack.View, writable: bool) -> Sketch:
    _check_writable(writable and view.readonly)
    code = f"V{view.itemsize}" if view.code == "V" else view.code
    return (
        view.address,
        tuple(view.shape),
        tuple(view.strides or ()) or None,
        1,
        code,
        settled_home(view.address, None, pinned_too=False),
    )


def _check_writable(forbidden: bool) -> None:
    if forbidden:
        raise BufferError("it is read-only, so it cannot be a destination")


def view_of(sketch: Sketch) -> View:
    address, shape, strides, unit, code, device = sketch
    name, itemsize = _type_of(code)
    strides = c_strides(shape, itemsize) if strides is None else tuple(stride * unit for stride in strides)
    view = View(address, tuple(shape), _plain(shape, strides), itemsize, name, device.uuid)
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
    return next((pair for pair in overlap.suspects(footprints) if _overlap(views[pair[0]], views[pair[1]])), None)


def _overlap(*views: View) -> bool:
    # NumPy only does arithmetic on the addresses.
    first, second = (strided(view.address, view.shape, view.strides, np.dtype(f"V{view.itemsize}")) for view in views)
    with contextlib.suppress(np.exceptions.TooHardError):
        return bool(np.shares_memory(first, second, _OVERLAP_EFFORT))  # type: ignore[arg-type]
    return True
