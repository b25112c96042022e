"""Where an array's bytes are. Arrays that mpi4py refuses raise the same type of exception here.

An array library is looked for in `sys.modules`, never imported.
"""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from .. import _device
from .._device import HOST, Device
from . import dlpack

Extent = tuple[int, int, Any, Device, int | None]
"""Address, length in bytes, type code, where it lives, and the stream that it names (None if it names none).
A plain tuple, because every call makes one per array."""

_HOST_TYPES = frozenset({np.ndarray, bytes, bytearray, int, type(None), type(MPI.IN_PLACE), MPI.Op, MPI.Status})
_flatten = MPI.buffer.frombuffer


def inspect(array: Any, writable: bool) -> Extent:
    if isinstance(array, np.ndarray):
        # A subclass may have its own T and view.
        home, array = (HOST, array) if type(array) is np.ndarray else (home_of(array), np.asarray(array))
        ordered = array.T if array.ndim > 1 and array.flags.fnc else array
        # NumPy offers no buffer for the types of other packages, such as bfloat16.
        flat = _flatten(ordered.view(f"V{array.itemsize}") if array.dtype.isbuiltin == 2 else ordered, not writable)
        return flat.address, flat.nbytes, array.dtype, home, None
    cupy = sys.modules.get("cupy")
    if cupy is not None and type(array) is cupy.ndarray:
        flags, data = array.flags, array.data
        if not (flags.c_contiguous or flags.f_contiguous):
            raise BufferError(f"the array is not contiguous (shape {array.shape}, strides {array.strides})")
        ordinal = data.device_id
        stream = cupy.cuda.get_current_stream(ordinal).ptr
        return data.ptr, array.nbytes, array.dtype, _device.gpu(ordinal), stream
    if is_instance(array, "torch", "Tensor"):
        return _from_torch(array, writable)
    if is_instance(array, "jax", "Array"):
        if writable:
            raise BufferError(
                "a JAX array cannot be written, so it cannot be a destination. "
                "Receive into a CuPy or NumPy array, and pass that to jax.dlpack.from_dlpack or jax.numpy.asarray."
            )
        # JAX may not even have queued the work that fills it. And it takes DLPack's -1 for a stream's handle.
        return _from_dlpack(dlpack.read(array.block_until_ready(), stream=None), writable)
    if interface := getattr(array, "__cuda_array_interface__", None):
        return _from_interface(array, interface, writable)
    try:
        view = memoryview(array)
    except (TypeError, BufferError):
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f"message: expecting buffer or list/tuple, not {type(array).__name__}") from None
        return _from_dlpack(dlpack.read(array), writable)
    # The buffer protocol can carry a device pointer too, through MPI.buffer.fromaddress.
    flat = _flatten(np.asarray(view).T if view.f_contiguous and not view.c_contiguous else array, not writable)
    return flat.address, flat.nbytes, view.format, _device.locate(flat.address), None


def home_of(array: np.ndarray) -> Device:
    """Numba's mapped and managed arrays are NumPy arrays that kernels work on."""
    if hasattr(array, "__cuda_array_interface__") and _device.gpus_possible():
        return _device.locate(array.__array_interface__["data"][0], pinned_too=True)
    return HOST


def array_of(spec: Any) -> Any:
    """The array that a buffer spec of any form names. Anything else is returned as it is."""
    return spec[0] if isinstance(spec, (list, tuple)) and spec else spec


def on_device(spec: Any) -> bool:
    """Whether a buffer spec, of any form, points into a GPU's memory."""
    array = array_of(spec)
    if type(array) in _HOST_TYPES:
        return False
    if is_instance(array, "cupy", "ndarray"):
        return True
    if isinstance(array, np.ndarray):
        return not home_of(array).is_host
    if array is MPI.BOTTOM and array is not spec:
        datatypes = spec[-1] if isinstance(spec[-1], (list, tuple)) else spec[-1:]
        ends = [end for each in datatypes if isinstance(each, MPI.Datatype) for end in (each.true_lb, each.true_ub - 1)]
        return any(end > 0 and not _device.locate(end).is_host for end in ends)
    if is_instance(array, "torch", "Tensor"):
        return bool(array.is_cuda)
    if is_instance(array, "jax", "Array"):
        return any(device.platform != "cpu" for device in array.devices())
    if interface := getattr(array, "__cuda_array_interface__", None):
        address, _ = interface["data"]
        # Wherever its memory is, work on a GPU may be using it.
        if address and interface.get("stream"):
            return True
    elif hasattr(array, "__dlpack_device__"):
        address = 0 if dlpack.on_host(array) else dlpack.read(array).address
    else:
        address = array.address if isinstance(array, MPI.buffer) else 0
    return bool(address) and not _device.locate(address, pinned_too=bool(interface)).is_host


def without_host_jax(spec: Any) -> Any:
    """The spec with NumPy's view in place of a host JAX array. While that lives, JAX cannot reuse the memory."""
    array = array_of(spec)
    if not is_instance(array, "jax", "Array") or on_device(array):
        return spec
    return np.asarray(array) if array is spec else [np.asarray(array), *spec[1:]]


def is_fixed(array: Any) -> bool:
    """Whether this object names the same bytes of one allocation, as the same type, for as long as it lives."""
    cupy = sys.modules.get("cupy")
    if cupy is None or type(array) is not cupy.ndarray:
        return False
    # Memory that CuPy does not own can be freed under the array.
    memory = array.data.mem
    return isinstance(memory, (cupy.cuda.memory.PooledMemory, cupy.cuda.Memory)) or hasattr(memory, "leased")


def interface_size(interface: dict[str, Any]) -> tuple[int, int]:
    """The bytes in all of a CUDA array interface's items, and in one."""
    itemsize = int(interface["typestr"][2:])
    return math.prod(interface["shape"]) * itemsize, itemsize


def interface_code(array: Any, interface: dict[str, Any]) -> Any:
    """The interface has no name for bfloat16."""
    return getattr(array, "dtype", "<V2") if interface["typestr"] == "<V2" else interface["typestr"]


def is_instance(array: Any, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(array, kind)


def _from_torch(tensor: Any, writable: bool) -> Extent:
    """PyTorch's DLPack takes as long as a whole small call, and its array interface names no stream."""
    torch, code = sys.modules["torch"], torch_codes().get(tensor.dtype)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise BufferError("the tensor is sparse or nested: pass a dense one, or use the lowercase method")
    ordinary = not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
    if code and ordinary and (tensor.is_cuda or tensor.is_cpu) and tensor.is_contiguous():
        address, nbytes = tensor.data_ptr(), tensor.nbytes
    elif tensor.is_neg():
        raise BufferError("the tensor is a negated view: pass tensor.resolve_neg()")
    else:
        address, nbytes, code, _, _ = _from_dlpack(dlpack.read(tensor), writable)
    if not tensor.is_cuda:
        return address, nbytes, code, HOST, None
    ordinal = tensor.get_device()
    stream = torch.cuda.current_stream(ordinal).cuda_stream
    return address, nbytes, code, _device.gpu(ordinal), stream


@functools.cache
def torch_codes() -> dict[Any, Any]:
    names = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
    torch = sys.modules["torch"]
    return {torch.bfloat16: "bfloat16", **{getattr(torch, name): np.dtype(name) for name in names}}


def _from_interface(array: Any, interface: dict[str, Any], writable: bool) -> Extent:
    if interface.get("mask") is not None:
        raise BufferError("cannot handle masked arrays")
    (address, readonly), itemsize = interface["data"], interface_size(interface)[1]
    address = address or 0
    nbytes = _checked_size(interface["shape"], interface.get("strides"), itemsize, readonly and writable)
    code = interface_code(array, interface)
    return address, nbytes, code, settled_home(address, interface.get("stream"), True), interface.get("stream")


def settled_home(address: int, stream: int | None, pinned_too: bool) -> Device:
    """Where an array of an unknown library is. First it waits for any work that a wait for that place would miss."""
    home = _device.locate(address, pinned_too)
    if address:
        home.wait_for_outsiders(address, stream)
    return home


def wait_for_named_stream(array: Any) -> None:
    """The same for a persistent request's array, which is described only once."""
    known = type(array) in _HOST_TYPES or is_instance(array, "cupy", "ndarray") or is_instance(array, "torch", "Tensor")
    if not (known or is_instance(array, "jax", "Array")) and (
        interface := getattr(array, "__cuda_array_interface__", None)
    ):
        settled_home(interface["data"][0] or 0, interface.get("stream"), True)


def _from_dlpack(view: dlpack.View, writable: bool) -> Extent:
    nbytes = _checked_size(view.shape, view.strides, view.itemsize, view.readonly and writable)
    return view.address, nbytes, view.code, settled_home(view.address, None, False), None


def _checked_size(shape: Sequence[int], strides: Sequence[int] | None, itemsize: int, forbidden: bool) -> int:
    if forbidden:
        raise BufferError("the destination array is read-only")
    nbytes = math.prod(shape) * itemsize
    if strides is not None and nbytes:
        axes = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length != 1]
        if not (packed(axes, itemsize) or packed(axes[::-1], itemsize)):
            raise BufferError(f"the array is not contiguous (shape {shape}, strides {strides})")
    return nbytes


def packed(axes: list[tuple[int, int]], step: int) -> bool:
    """Whether these lengths and strides, from the inside out, leave no gap between items of `step` bytes."""
    for length, stride in axes:
        if stride != step:
            return False
        step *= length
    return True
