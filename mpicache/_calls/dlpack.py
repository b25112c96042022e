"""Reading a DLPack capsule. mpi4py can too, but it does not tell the type."""

import ctypes
from typing import Any, NamedTuple

from .. import _device

_CPU, _CUDA = 1, 2
_READ_ONLY = 1
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_FLOAT, _BFLOAT = 2, 4


class _DLTensor(ctypes.Structure):
    """DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensor(ctypes.Structure):
    """DLPack's DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(NamedTuple):
    """What a DLPack capsule says of its array."""

    address: int
    shape: list[int]
    strides: list[int] | None
    """In bytes. None means C order."""
    itemsize: int
    code: str
    readonly: bool


def on_host(array: Any) -> bool:
    return bool(array.__dlpack_device__()[0] == _CPU)


def _export(array: Any, ordering: dict[str, int | None]) -> object:
    try:
        return array.__dlpack__(max_version=(1, 0), copy=False, **ordering)
    except TypeError:
        return array.__dlpack__(**ordering)


def read(array: Any, stream: int | None = -1) -> Tensor:
    """Describe an array by its capsule. With a `stream` of -1 the caller must wait for the whole device."""
    kind, ordinal = array.__dlpack_device__()
    ordering = {} if kind == _CPU else {"stream": stream}
    # PyTorch exports only from the current GPU.
    device = _device.gpu(ordinal) if kind == _CUDA else _device.HOST
    capsule = device.within(_export, array, ordering)
    name = _name_of(capsule)
    if name == b"dltensor_versioned":
        managed = _DLManagedTensor.from_address(_pointer_in(capsule, name))
        tensor, readonly = managed.tensor, bool(managed.flags & _READ_ONLY)
    elif name == b"dltensor":
        tensor, readonly = _DLTensor.from_address(_pointer_in(capsule, name)), False
    else:
        raise BufferError("dlpack: invalid capsule object")

    itemsize = (tensor.bits * tensor.lanes + 7) // 8
    if tensor.lanes == 1 and tensor.code in _KINDS:
        code = f"{_KINDS[tensor.code]}{itemsize}"
    elif (tensor.code, tensor.lanes) == (_FLOAT, 2):
        code = f"c{itemsize}"
    elif (tensor.code, tensor.bits, tensor.lanes) == (_BFLOAT, 16, 1):
        code = "bfloat16"
    else:
        code = "V"
    strides = [stride * itemsize for stride in tensor.strides[: tensor.ndim]] if tensor.strides else None
    return Tensor(tensor.data + tensor.byte_offset, tensor.shape[: tensor.ndim], strides, itemsize, code, readonly)
