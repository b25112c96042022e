"""The numbers by which a record in shared memory names a call's kind, op and type."""

from typing import Any

import numpy as np
from mpi4py import MPI

from .._device.reduction import OPS
from . import elements
from .elements import TypeInfo
from .kinds import KINDS

# Both as in _core/reduce.h, which has no arithmetic for the last few. 0 stands for none.
TYPES = (
    "a type of the MPI library's",
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float128", "complex256"),
)
OP_NAMES = ("", *OPS, "MAXLOC", "MINLOC", "REPLACE", "NO_OP", "a user-defined op")
LAST_REDUCED_TYPE = TYPES.index("complex128")
LIST = len(KINDS)
"""The kind of a fused call."""

OWN_OPS = {getattr(MPI, name).handle: OP_NAMES.index(name) for name in OPS}
"""By the handle."""
_TYPE_CODES = {name: code for code, name in enumerate(TYPES)}


def of_type(name: str | None) -> int:
    return _TYPE_CODES.get(name or "", 0)


def of_element(code: Any) -> tuple[int, int, int, int] | None:
    """A predefined type's size, its number in a reduction and in a copy, and a bit for each op that we can apply.

    `code` is a datatype, or an array's type code. None for a type that is derived or has gaps.
    """
    info: TypeInfo = elements.of_datatype(code)
    if not (info.predefined and info.plain and info.size):
        return None
    return _numbers(info.size, info.name, [OWN_OPS[handle] for handle in info.reductions])


def of_dtype(dtype: np.dtype[Any]) -> tuple[int, int, int, int]:
    """As `of_element`, for one of NumPy's own types. MPI need not have started."""
    ops = [OP_NAMES.index(name) for name, (_, kinds) in OPS.items() if dtype.kind in kinds]
    return _numbers(dtype.itemsize, dtype.name, ops)


def _numbers(size: int, name: str, ops: list[int]) -> tuple[int, int, int, int]:
    number = of_type(name)
    bits = sum(1 << op for op in ops) if 0 < number <= LAST_REDUCED_TYPE else 0
    # Bytes may stand for any other type.
    return size, number, 0 if name in ("int8", "uint8") else number, bits
