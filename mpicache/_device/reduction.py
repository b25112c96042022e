"""The arithmetic that every back end can do."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

# The NumPy function that defines each op, and the dtype kinds that MPI allows it on.
OPS: dict[str, tuple[np.ufunc, str]] = {
    "SUM": (np.add, "iufc"),
    "PROD": (np.multiply, "iufc"),
    "MAX": (np.maximum, "iuf"),
    "MIN": (np.minimum, "iuf"),
    "LAND": (np.logical_and, "iub"),
    "LOR": (np.logical_or, "iub"),
    "LXOR": (np.logical_xor, "iub"),
    "BAND": (np.bitwise_and, "iu"),
    "BOR": (np.bitwise_or, "iu"),
    "BXOR": (np.bitwise_xor, "iu"),
}


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's kind of a type, but "f" for bfloat16, which NumPy takes for "V"."""
    return "f" if dtype.name == "bfloat16" else dtype.kind


@dataclass(frozen=True)
class Reduction:
    """An op on a type, by NumPy's rules: integers wrap, and MAX and MIN keep NaN."""

    op: str
    dtype: np.dtype[Any]

    @cached_property
    def ufunc(self) -> np.ufunc:
        return OPS[self.op][0]

    @cached_property
    def accumulator(self) -> np.dtype[Any]:
        """The type of partial results. Half types are combined in float32 and rounded once."""
        return np.dtype(np.float32) if self.dtype.itemsize == 2 and kind_of(self.dtype) == "f" else self.dtype
