"""mpi4py's simple buffer specs: an array, alone or with a count, a displacement and a datatype."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from .. import _device
from .._errors import UnsupportedError
from . import arrays, elements
from .buffer import Buffer, Part
from .elements import TypeInfo
from .strided.spec import Origin, Strided


def describe(spec: Any, writable: bool, blocks: int = 1) -> Buffer:
    """Describe a buffer spec. A count in it is that of each of the `blocks`."""
    if isinstance(spec, (list, tuple)):
        if type(spec) is Strided:
            return spec[0].buffer(writable, blocks)
        return _describe_parts(*split(spec), writable, blocks)
    if blocks != 1 and spec is not None:
        return _describe_parts(spec, None, None, None, writable, blocks)
    address, length, code, device, stream = arrays.inspect(spec, writable)
    element = elements.of_code(code)
    return Buffer(address, length // element.extent, length, element, device, stream)


def _describe_parts(array: Any, count: Any, displacement: Any, datatype: Any, writable: bool, blocks: int) -> Buffer:
    whole = whole_array(array, datatype, writable, infers=count is None)
    element = whole.element
    offset = 0 if displacement is None else _natural(displacement, "displacement") * element.extent
    if not 0 <= offset <= whole.span:
        raise ValueError(f"message: displacement {displacement} is out of bounds for {whole.span} bytes")
    if count is None:
        count, left = divmod(inferred_count(whole.span - offset, element), blocks or 1)
        if left:
            raise ValueError(f"message: cannot infer count, the buffer does not divide into {blocks} blocks")
    else:
        count = _natural(count, "count")
    check_bounds(array, whole, [Part(offset, count * blocks, element)])
    span = max(0, whole.span - offset)
    return Buffer(whole.address + offset, count, span, element, whole.device, whole.stream, blocks)


def whole_array(array: Any, datatype: Any, writable: bool, infers: bool = False) -> Buffer:
    """A buffer with an array's address, span and type, and no elements yet. With `infers` the spec has no count."""
    if infers and isinstance(datatype, MPI.Datatype) and not datatype:
        raise ValueError("message: cannot infer count, the datatype is null")
    if array is None or array is MPI.BOTTOM:
        return Buffer(0, 0, 0, elements.of_datatype(MPI.BYTE if array is None and datatype is None else datatype))
    address, length, code, device, stream = arrays.inspect(array, writable)
    element = elements.of_code(code) if datatype is None else elements.of_datatype(datatype)
    return Buffer(address, 0, length, element, device, stream)


def inferred_count(length: int, element: TypeInfo) -> int:
    if length and (element.extent <= 0 or length % element.extent):
        raise ValueError(f"message: cannot infer count, {length} bytes are not a multiple of {element.extent}")
    return length and length // element.extent


def check_bounds(array: Any, whole: Buffer, parts: Sequence[Part]) -> None:
    """Check that the parts are inside the array, and cut the span of `whole` to where the last one ends."""
    reaches = [(part, *_reach(part)) for part in parts if part.length]
    if array is MPI.BOTTOM and reaches and all(start > 0 for _, start, _ in reaches):
        # The datatypes hold absolute addresses.
        whole.device, *others = {_device.locate(at) for _, start, stop in reaches for at in (start, stop - 1)}
        if others:
            raise UnsupportedError("the addresses in a message at MPI.BOTTOM must all be on the host or on one GPU")
    else:
        for part, start, stop in reaches:
            if start < 0 or stop > whole.span or not whole.address:
                _check_outside(array, whole, part, start, stop)
    whole.span = max([stop for _, _, stop in reaches], default=0)


def _reach(part: Part) -> tuple[int, int]:
    """The offsets at which a part's bytes start and stop."""
    offset, count, element = part
    if element.predefined:
        return offset, offset + count * element.extent
    first, length = element.datatype.Get_true_extent()
    last = (count - 1) * element.extent
    return offset + first + min(0, last), offset + first + length + max(0, last)


def _check_outside(array: Any, whole: Buffer, part: Part, start: int, stop: int) -> None:
    """Raise for a part that lies outside its array, unless that is a raw pointer which allows it."""
    if array is None or (array is MPI.BOTTOM and part.element.predefined):
        raise ValueError(f"message: there is no buffer but count is {part.length}")
    if isinstance(array, Origin) and array.items.low <= start and stop <= array.items.high:
        return
    if type(array) is MPI.buffer and array.obj is None and _in_allocation(whole, start, stop):
        return
    # MPI.buffer.fromaddress(address, 0) is how programs pass a bare host pointer. And on the host a type with gaps
    # goes to the library as it is, and may point anywhere.
    bare = not whole.span and whole.address and type(array) is MPI.buffer
    if part.nbytes and not (whole.device.is_host and (bare or not part.element.plain)):
        what = f"{part.length} elements of {part.element.name}" + f", from byte {part.offset}," * bool(part.offset)
        hint = ". If the count is of bytes, name MPI.BYTE" * (part.offset + part.length == whole.span)
        raise ValueError(f"message: {what} do not fit the buffer's {whole.span} bytes{hint}")


def _in_allocation(whole: Buffer, start: int, stop: int) -> bool:
    """Whether a range is in a raw device pointer's allocation. Its stated length may be 0, or leave out gaps."""
    device, ends = whole.device, (whole.address + start, whole.address + stop - 1)
    if device.is_host or min(ends) < 0:
        return False
    if device.exportable(whole.address):
        return all(device.identify(end) == device.identify(whole.address) for end in ends)
    # An array in a pool that grows, as PyTorch's expandable segments do, can lie in several allocations.
    return all(map(device.identify, ends))


def for_mpi4py(spec: Any, writable: bool, blocks: int = 1) -> Any:
    """A host buffer's spec in a form that mpi4py reads rightly, which is mostly `spec` itself."""
    if type(spec) is Strided:
        if blocks > 1 and not spec.origin.items.is_contiguous:
            # Open MPI finds a partition by the size of its datatype, and not by the extent.
            raise UnsupportedError("a view with gaps cannot have several partitions: use a message for each")
        buffer = describe(spec, writable, blocks)
        return spec[0], buffer.count, buffer.element.datatype
    if not is_misread(spec, blocks):
        if _has_gaps(array := arrays.array_of(spec)):
            # It raises the error that mpi4py would, with the remedy.
            arrays.inspect(array, writable)
        return spec
    view = arrays.without_host_jax(spec)
    # DLPack knows more of JAX's types than NumPy does, but takes no array that is spread over several CPU devices.
    by_view = view is not spec and not writable and (_names_type(spec) or len(arrays.array_of(spec).devices()) > 1)
    datatype = describe(view if by_view else spec, writable, blocks).element.datatype
    return [*split(view)[:3], datatype] if isinstance(view, (list, tuple)) else [view, datatype]


def is_misread(spec: Any, blocks: int = 1) -> bool:
    """Whether mpi4py would read this host buffer's spec wrongly, or refuse it.

    It takes the memory of a negated tensor for its value, and a count of PyTorch's bfloat16 for one of bytes.
    It infers no type for JAX's arrays, NumPy's bfloat16, or float16 where the library has none, as in Open MPI 4.1.
    """
    array = arrays.array_of(spec)
    is_tensor = arrays.is_instance(array, "torch", "Tensor")
    if arrays.is_instance(array, "jax", "Array") or (is_tensor and array.is_neg()):
        return True
    if _names_type(spec):
        return False
    if isinstance(array, np.ndarray):
        name = array.dtype.name if array.itemsize == 2 else ""
    else:
        name = str(array.dtype) if is_tensor else ""
    if name == "torch.bfloat16":
        return array is not spec and any(item is not None for item in spec[1:]) and not _is_all_bytes(spec, blocks)
    if name in ("float16", "torch.float16"):
        return not elements.of_code("e").datatype.is_predefined
    return name == "bfloat16"


def _has_gaps(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return not array.flags.forc
    if arrays.is_instance(array, "torch", "Tensor"):
        return str(array.layout) == "torch.strided" and not array.is_contiguous()
    return type(array) is Strided


def _names_type(spec: Any) -> bool:
    return arrays.array_of(spec) is not spec and isinstance(spec[-1], (MPI.Datatype, str))


def _is_all_bytes(spec: Any, blocks: int) -> bool:
    """Whether the count is the array's size in bytes, with which programs for mpi4py mean the whole array."""
    array, count, displacement, _ = split(spec)
    return count is not None and not displacement and operator.index(count) * blocks == array.nbytes


def likely_size(spec: Any, blocks: int = 1) -> int | None:
    """The size of the message that a spec was meant to give, for one that `describe` may refuse or never see."""
    parts = spec if isinstance(spec, (list, tuple)) and spec else (spec,)
    array = parts[0]
    if array is None or array is MPI.IN_PLACE:
        return None
    try:
        length = array.nbytes if hasattr(array, "nbytes") else _size_without_nbytes(array)
        count = parts[1] if len(parts) > 1 else None
        count = count[0] if isinstance(count, (list, tuple)) and len(parts) < 4 and len(count) == 2 else count
        if not isinstance(count, (int, np.integer)):
            return int(length)
        size = elements.of_datatype(parts[-1]).size if len(parts) > 2 and parts[-1] else array.dtype.itemsize
        return int(min(length, count * size * blocks))
    except Exception:
        return None


def _size_without_nbytes(array: Any) -> int:
    if interface := getattr(array, "__cuda_array_interface__", None):
        return int(math.prod(interface["shape"])) * int(interface["typestr"][2:])
    return memoryview(array).nbytes


def split(spec: Sequence[Any], pair: Any = (list, tuple)) -> tuple[Any, Any, Any, Any]:
    """A spec's array, count, displacement and datatype. An item of the type `pair` holds the middle two."""
    if not 2 <= len(spec) <= 4:
        raise ValueError("message: expecting 2 to 4 items")
    if len(spec) == 4:
        return spec[0], spec[1], spec[2], spec[3]
    if len(spec) == 2 and isinstance(spec[1], (MPI.Datatype, str)):
        return spec[0], None, None, spec[1]
    count, displacement = spec[1] if isinstance(spec[1], pair) else (spec[1], None)
    return spec[0], count, displacement, spec[2] if len(spec) == 3 else None


def _natural(value: Any, what: str) -> int:
    number = operator.index(value)
    if number < 0:
        raise ValueError(f"message: negative {what} {number}")
    return number
