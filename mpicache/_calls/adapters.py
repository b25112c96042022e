"""One adapter for each array library. To support another, add a class here and list it in `ADAPTERS`.

A library is looked for in `sys.modules`, never imported. `inspect` raises the type of exception that mpi4py would.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from .. import _device
from .._device import HOST, Device
from . import dlpack

# Plain tuples of what is quickest to read, because every call makes one for each array, and a fused call has hundreds.
Extent = tuple[int, int, Any, Device, int | None]
"""A contiguous array: address, length in bytes, type code, device, and the stream that it names (or None)."""
Sketch = tuple[int, tuple[int, ...], tuple[int, ...] | None, int, Any, Device]
"""A strided array: address, shape, strides (None for C order), their unit in bytes, type code, and device."""
Blank = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function that pickle can name, and its arguments."""

_MAX_TYPES = 1024
_HINTS = {
    tuple: ". Pass pairs of a name and an array as dict(pairs)",
    type(None): ". Leave out gradients that are None",
}
_WHOLE_TYPES = frozenset(map(np.dtype, "?bhilBHILefdFD"))
_flatten = MPI.buffer.frombuffer


class Wrapper:
    """An object of mpicache's own that stands for a view of the program's."""

    __slots__ = ()
    view: Any

    def inspect(self, writable: bool) -> Extent:
        raise NotImplementedError


class Adapter:
    """Reads arrays of one type. This base is for unknown libraries: it uses the array interface, buffer or DLPack."""

    module = name = ""
    """Where the library's array type is."""
    pickled_type: tuple[str, str] | None = None
    """The module and name of the type whose pickles need `reduce`."""

    def __init__(self, array_type: type) -> None:
        self._library: Any = sys.modules.get(self.module)
        self._is_subclass = array_type is not getattr(self._library, self.name, None)

    def inspect(self, array: Any, writable: bool) -> Extent:
        """Describe an array that must be contiguous."""
        if interface := getattr(array, "__cuda_array_interface__", None):
            if interface.get("mask") is not None:
                raise BufferError("cannot handle masked arrays")
            (address, readonly), itemsize = interface["data"], int(interface["typestr"][2:])
            nbytes = _checked_size(interface["shape"], interface.get("strides"), itemsize, readonly and writable)
            return address or 0, nbytes, _type_code(array, interface), _await_named(interface), interface.get("stream")
        try:
            view = memoryview(array)
        except (TypeError, BufferError):
            if not hasattr(array, "__dlpack__"):
                raise TypeError(f"message: expecting buffer or list/tuple, not {type(array).__name__}") from None
            return _extent_of(dlpack.read(array), writable)
        # The buffer protocol can carry a device pointer too, through MPI.buffer.fromaddress.
        if not view.contiguous:
            raise _not_contiguous(view.shape, view.strides)
        flat = _flatten(np.asarray(view).T if view.f_contiguous and not view.c_contiguous else array, not writable)
        return flat.address, flat.nbytes, view.format, _device.locate(flat.address), None

    def sketch(self, array: Any, writable: bool) -> Sketch:
        """Describe an array that may have any strides."""
        if interface := getattr(array, "__cuda_array_interface__", None):
            if interface.get("mask") is not None:
                raise TypeError("it has a mask")
            address, readonly = interface["data"]
            _check_writable(writable and readonly)
            shape, strides = tuple(interface["shape"]), tuple(interface.get("strides") or ()) or None
            return address or 0, shape, strides, 1, _type_code(array, interface), _await_named(interface)
        if hasattr(array, "__dlpack__"):
            return _sketch_of(dlpack.read(array), writable)
        raise TypeError(f"it is no array, but of type {type(array).__name__}{_HINTS.get(type(array), '')}")

    def on_device(self, array: Any) -> bool:
        """Whether the array is in a GPU's memory, or work on a GPU may be using it."""
        if interface := getattr(array, "__cuda_array_interface__", None):
            address, _ = interface["data"]
            if address and interface.get("stream"):
                return True
        elif hasattr(array, "__dlpack_device__"):
            address = 0 if dlpack.on_host(array) else dlpack.read(array).address
        else:
            address = array.address if isinstance(array, MPI.buffer) else 0
        return bool(address) and not _device.locate(address, pinned_too=bool(interface)).is_host

    def stream_of(self, array: Any) -> int | None:
        """The stream that `inspect` would name now, for an array with any strides. It waits as `inspect` does."""
        if interface := getattr(array, "__cuda_array_interface__", None):
            _await_named(interface)
            return interface.get("stream")  # type: ignore[no-any-return]
        self.sketch(array, False)
        return None

    def is_fixed(self, array: Any) -> bool:
        """Whether this object names the same bytes of one allocation, as the same type, for as long as it lives."""
        return False

    def wait_for_named_stream(self, array: Any) -> None:
        """Block for the work on the array that a wait for its device would miss."""
        if interface := getattr(array, "__cuda_array_interface__", None):
            _await_named(interface)

    def synchronize(self, array: Any) -> None:
        """Block for all work on the array's GPU, as an array does not record which stream fills it."""
        if interface := getattr(array, "__cuda_array_interface__", None):
            _await_named(interface).wait(None)

    def reduces(self, array: Any) -> bool:
        """Whether `reduce` is for this device array. The library pickles the others itself."""
        return True

    def reduce(self, array: Any) -> Any:
        """A `__reduce__` value that holds host data, and makes an array on the receiver's current GPU."""
        return array.__reduce__()

    def blank(self, array: Any) -> Blank | None:
        """How a receiver makes a device array like this one, in C order, for its values to be received into."""
        return None

    def reduce_to(self, array: Any, ticket: Any) -> Any:
        """As `reduce`, given a ticket that unpickles as the `blank` array with the values."""
        return ticket.__reduce__()


class NumPy(Adapter):
    """NumPy's arrays and their subclasses, among which are Numba's mapped and managed arrays."""

    module, name = "numpy", "ndarray"

    def inspect(self, array: Any, writable: bool) -> Extent:
        device: Device = HOST
        if self._is_subclass:
            # A subclass may have its own T and view.
            device, array = self._device_of(array), np.asarray(array)
        dtype = array.dtype
        if array.ndim > 1 and array.flags.fnc:
            array = array.T
        try:
            # NumPy offers no buffer for the types of other packages, such as bfloat16.
            flat = _flatten(array.view(f"V{array.itemsize}") if dtype.isbuiltin == 2 else array, not writable)
        except (BufferError, ValueError):
            if array.flags.forc:
                raise
            raise _not_contiguous(array.shape, array.strides) from None
        return flat.address, flat.nbytes, dtype, device, None

    def sketch(self, array: Any, writable: bool) -> Sketch:
        if array.dtype.hasobject or np.ma.isMaskedArray(array):
            raise TypeError("it holds Python objects or has a mask")
        _check_writable(writable and not array.flags.writeable)
        return array.__array_interface__["data"][0], array.shape, array.strides, 1, array.dtype, self._device_of(array)

    def on_device(self, array: Any) -> bool:
        return not self._device_of(array).is_host

    def stream_of(self, array: Any) -> None:
        return None

    def _device_of(self, array: Any) -> Device:
        if hasattr(array, "__cuda_array_interface__") and _device.gpus_possible():
            return _device.locate(array.__array_interface__["data"][0], pinned_too=True)
        return HOST


class CuPy(Adapter):
    """CuPy's arrays. Their attributes are quicker to read than the array interface, which is left to subclasses."""

    module, name = pickled_type = "cupy", "ndarray"

    def inspect(self, array: Any, writable: bool) -> Extent:
        if self._is_subclass:
            return super().inspect(array, writable)
        flags, data = array.flags, array.data
        if not (flags.c_contiguous or flags.f_contiguous):
            raise _not_contiguous(array.shape, array.strides)
        ordinal = data.device_id
        stream = self._library.cuda.get_current_stream(ordinal).ptr
        return data.ptr, array.nbytes, array.dtype, _device.gpu(ordinal), stream

    def sketch(self, array: Any, writable: bool) -> Sketch:
        if self._is_subclass:
            return super().sketch(array, writable)
        data = array.data
        return data.ptr, array.shape, array.strides, 1, array.dtype, _device.gpu(data.device_id)

    def on_device(self, array: Any) -> bool:
        return True

    def stream_of(self, array: Any) -> int | None:
        if self._is_subclass:
            return super().stream_of(array)
        return self._library.cuda.get_current_stream(array.data.device_id).ptr  # type: ignore[no-any-return]

    def is_fixed(self, array: Any) -> bool:
        if self._is_subclass:
            return False
        # Memory that CuPy does not own can be freed under the array.
        memory, cuda = array.data.mem, self._library.cuda
        return isinstance(memory, (cuda.memory.PooledMemory, cuda.Memory)) or hasattr(memory, "leased")

    def wait_for_named_stream(self, array: Any) -> None:
        """A wait for the device covers all of CuPy's streams."""

    def synchronize(self, array: Any) -> None:
        array.device.synchronize()

    def reduce(self, array: Any) -> Any:
        with array.device:
            return array.__reduce__()

    def blank(self, array: Any) -> Blank | None:
        return None if self._is_subclass else (_blank_array, (array.shape, array.dtype))


def _blank_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    return _device.frontend().array(shape, dtype, None, "C")


class Torch(Adapter):
    """PyTorch's tensors. Their DLPack takes as long as a whole small call, and their interface names no stream."""

    module, name = pickled_type = "torch", "Tensor"

    def inspect(self, tensor: Any, writable: bool) -> Extent:
        torch, code = self._library, torch_codes().get(tensor.dtype)
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise BufferError("the tensor is sparse or nested: pass a dense one, or use the lowercase method")
        ordinary = not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
        if code and ordinary and (tensor.is_cuda or tensor.is_cpu) and tensor.is_contiguous():
            address, nbytes = tensor.data_ptr(), tensor.nbytes
        elif tensor.is_neg():
            raise BufferError("the tensor is a negated view: pass tensor.resolve_neg()")
        else:
            address, nbytes, code, _, _ = _extent_of(dlpack.read(tensor), writable)
        if not tensor.is_cuda:
            return address, nbytes, code, HOST, None
        ordinal = tensor.get_device()
        # The public function makes a Stream object, which takes as long as all the rest.
        return address, nbytes, code, _device.gpu(ordinal), torch._C._cuda_getCurrentRawStream(ordinal)

    def sketch(self, tensor: Any, writable: bool) -> Sketch:
        ordinal = tensor.get_device()
        readable = (tensor.is_cuda or tensor.is_cpu) and tensor.layout is self._library.strided
        if not readable or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
            raise TypeError(
                "it is sparse, quantized, a conjugated or negated view, or on neither a CPU nor a CUDA device"
            )
        device = HOST if ordinal < 0 else _device.gpu(ordinal)
        address, itemsize = tensor.data_ptr(), tensor.itemsize
        # A view of storage that has been resized to nothing, as FSDP's are, has only its offset.
        address *= address != tensor.storage_offset() * itemsize
        return address, tensor.shape, tensor.stride(), itemsize, tensor.dtype, device

    def on_device(self, tensor: Any) -> bool:
        return bool(tensor.is_cuda)

    def stream_of(self, tensor: Any) -> int | None:
        return self._library._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else None

    def wait_for_named_stream(self, tensor: Any) -> None:
        """A wait for the device covers all of PyTorch's streams."""

    def synchronize(self, tensor: Any) -> None:
        if tensor.is_cuda:
            self._library.cuda.synchronize(tensor.device)

    def reduces(self, tensor: Any) -> bool:
        """A sparse tensor is pickled as dense ones."""
        return not self._is_subclass and tensor.layout is self._library.strided and not tensor.is_nested

    def reduce(self, tensor: Any) -> Any:
        """PyTorch's own pickle names the sender's GPU."""
        return self.reduce_to(tensor, tensor.detach().cpu())

    def blank(self, tensor: Any) -> Blank | None:
        # A tensor keeps the order of its axes in a pickle.
        is_plain = tensor.dtype in torch_codes() and not (tensor.is_conj() or tensor.is_neg())
        return (_blank_tensor, (tensor.shape, tensor.dtype)) if is_plain and tensor.is_contiguous() else None

    def reduce_to(self, tensor: Any, values: Any) -> Any:
        return _tensor_on_own_gpu, (values, tensor.requires_grad), vars(tensor) or None, None, None, _set_attributes


def _blank_tensor(shape: Sequence[int], dtype: Any) -> Any:
    return sys.modules["torch"].empty(shape, dtype=dtype, device="cuda")


def _tensor_on_own_gpu(tensor: Any, requires_grad: bool) -> Any:
    return tensor.cuda().requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


@functools.cache
def torch_codes() -> dict[Any, Any]:
    """The type code for each of PyTorch's types that has one."""
    names = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
    torch = sys.modules["torch"]
    return {torch.bfloat16: "bfloat16", **{getattr(torch, name): np.dtype(name) for name in names}}


class Jax(Adapter):
    """JAX's arrays, which are read-only and are read through DLPack."""

    module, name = "jax", "Array"
    pickled_type = "jax._src.array", "ArrayImpl"

    def inspect(self, array: Any, writable: bool) -> Extent:
        if writable:
            raise BufferError(
                "a JAX array cannot be written, so it cannot be a destination. "
                "Receive into a CuPy or NumPy array, and pass that to jax.dlpack.from_dlpack or jax.numpy.asarray."
            )
        # DLPack takes longer than a whole call. Up to two axes, any layout of whole numbers is contiguous.
        dtype, shape = array.dtype, array.shape
        is_whole = dtype in _WHOLE_TYPES or dtype.type.__name__ == "bfloat16"
        if len(shape) <= 2 and is_whole and (gpu := _one_gpu_of(array.sharding)):
            address = array.block_until_ready().unsafe_buffer_pointer()
            return address, math.prod(shape) * dtype.itemsize, dtype, gpu, None
        return _extent_of(self._read(array), writable)

    def sketch(self, array: Any, writable: bool) -> Sketch:
        return _sketch_of(self._read(array)._replace(readonly=True), writable)

    def on_device(self, array: Any) -> bool:
        return any(device.platform != "cpu" for device in array.devices())

    def synchronize(self, array: Any) -> None:
        """A JAX array knows the work that fills it, and waits for that when it is read."""

    wait_for_named_stream = stream_of = synchronize

    def _read(self, array: Any) -> dlpack.Tensor:
        # JAX may not even have queued the work that fills it. And it takes DLPack's -1 for a stream's handle.
        return dlpack.read(array.block_until_ready(), stream=None)


@functools.lru_cache(64)
def _one_gpu_of(sharding: Any) -> Device | None:
    """The GPU in whose own memory JAX's arrays with this sharding are, if it is a single one."""
    device, *others = sharding.device_set
    on_gpu = device.platform == "gpu" and sharding.memory_kind == "device"
    return _device.gpu(device.local_hardware_id) if on_gpu and not others else None


class Numba(Adapter):
    """Numba's device arrays, which need only their own way to be pickled."""

    module, name = pickled_type = "numba.cuda.cudadrv.devicearray", "DeviceNDArray"

    def reduce(self, array: Any) -> Any:
        return _numba_array, (array.copy_to_host(),)

    def blank(self, array: Any) -> Blank | None:
        return (
            (_blank_numba_array, (array.shape, array.dtype))
            if array.is_c_contiguous() and array.dtype in _WHOLE_TYPES
            else None
        )


def _blank_numba_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    from numba import cuda

    return cuda.device_array(shape, dtype)


def _numba_array(values: Any) -> Any:
    from numba import cuda

    return cuda.to_device(values)


class Wrapped(Adapter):
    """A Wrapper describes itself. Other questions are about its view."""

    module, name = __name__, "Wrapper"

    def inspect(self, array: Any, writable: bool) -> Extent:
        return array.inspect(writable)  # type: ignore[no-any-return]

    def sketch(self, array: Any, writable: bool) -> Sketch:
        return adapter_of(array.view).sketch(array.view, writable)

    def on_device(self, array: Any) -> bool:
        return adapter_of(array.view).on_device(array.view)

    def wait_for_named_stream(self, array: Any) -> None:
        adapter_of(array.view).wait_for_named_stream(array.view)

    def synchronize(self, array: Any) -> None:
        adapter_of(array.view).synchronize(array.view)


ADAPTERS = [Wrapped, NumPy, CuPy, Torch, Jax, Numba]
by_type: dict[type, Adapter] = {}
"""The adapters of the types met so far. Hot paths look here themselves, to save the call of `adapter_of`."""


def adapter_of(array: Any) -> Adapter:
    """The adapter for an object of any type."""
    if adapter := by_type.get(type(array)):
        return adapter
    library = next((each for each in ADAPTERS if is_instance(array, each.module, each.name)), Adapter)
    adapter = library(type(array))
    # One type of proxy can stand for the arrays of any library.
    if array.__class__ is type(array):
        # A program can make types without end, as ctypes does for each length of array.
        if len(by_type) >= _MAX_TYPES:
            by_type.clear()
        by_type[type(array)] = adapter
    return adapter


def is_instance(array: Any, module: str, name: str) -> bool:
    """`isinstance` for a type of a library that may not have been imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(array, kind)


def _type_code(array: Any, interface: dict[str, Any]) -> Any:
    """The type of an array with a CUDA array interface, which has no name for bfloat16."""
    return getattr(array, "dtype", "<V2") if interface["typestr"] == "<V2" else interface["typestr"]


def _await_named(interface: dict[str, Any]) -> Device:
    return _await_producer(interface["data"][0] or 0, interface.get("stream"), pinned_too=True)


def _await_producer(address: int, stream: int | None, pinned_too: bool) -> Device:
    """Return the device of an unknown library's array, after any work that a wait for that device would miss."""
    device = _device.locate(address, pinned_too)
    if address:
        device.wait_for_outsiders(address, stream)
    return device


def _extent_of(tensor: dlpack.Tensor, writable: bool) -> Extent:
    nbytes = _checked_size(tensor.shape, tensor.strides, tensor.itemsize, tensor.readonly and writable)
    return tensor.address, nbytes, tensor.code, _await_producer(tensor.address, None, pinned_too=False), None


def _sketch_of(tensor: dlpack.Tensor, writable: bool) -> Sketch:
    address, shape, strides, itemsize, code, readonly = tensor
    _check_writable(writable and readonly)
    code = f"V{itemsize}" if code == "V" else code
    return address, tuple(shape), tuple(strides or ()) or None, 1, code, _await_producer(address, None, False)


def _check_writable(forbidden: bool) -> None:
    if forbidden:
        raise BufferError("it is read-only, so it cannot be a destination")


def _not_contiguous(shape: object, strides: object) -> BufferError:
    return BufferError(f"the array is not contiguous (shape {shape}, strides {strides}): pass mpicache.strided(array)")


def _checked_size(shape: Sequence[int], strides: Sequence[int] | None, itemsize: int, forbidden: bool) -> int:
    if forbidden:
        raise BufferError("the destination array is read-only")
    nbytes = math.prod(shape) * itemsize
    if strides is not None and nbytes:
        axes = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length != 1]
        if not (packed(axes, itemsize) or packed(axes[::-1], itemsize)):
            raise _not_contiguous(shape, strides)
    return nbytes


def packed(axes: list[tuple[int, int]], step: int) -> bool:
    """Whether these lengths and strides, from the inside out, leave no gap between items of `step` bytes."""
    for length, stride in axes:
        if stride != step:
            return False
        step *= length
    return True
