"""Reductions that MPI libraries get wrong, turned into ones that they get right.

Open MPI's vector code saturates sums of 8 and 16-bit integers. MAX and MIN keep or drop a NaN depending on the order of
the operands, so ranks end with different answers, and some releases compare unsigned integers as signed. Where a
library has float16 at all, it rounds after every addition.

An op of our own would be Python code inside the library, where an exception aborts the job and the wait for the
interpreter's lock can deadlock. So the values are encoded before the call and decoded after it.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._device.reduction import Reduction, kind_of

_Array = NDArray[Any]

ALWAYS_UP_TO = 32 << 10
"""For more bytes than this it pays to ask the ranks first whether any has values that need it."""


class Encoding:
    """Values converted to a wider type and back. The library applies the same op to the `carrier` type."""

    def __init__(self, carrier: np.dtype[Any]) -> None:
        self.carrier = carrier

    def encode(self, values: _Array, carried: _Array) -> None:
        carried[...] = values

    def decode(self, carried: _Array, values: _Array) -> None:
        """It may overwrite `carried`."""
        values[...] = carried

    def is_needed(self, values: _Array, ranks: int) -> bool:
        """Whether the library could go wrong with one rank's values. It is not asked of a half type."""
        limits = np.iinfo(values.dtype)
        return bool(int(values.max()) * ranks > limits.max or int(values.min()) * ranks < limits.min)


class _Rounded(Encoding):
    """Half types as float32. Their sums may overflow when they are rounded back."""

    @np.errstate(all="ignore")
    def decode(self, carried: _Array, values: _Array) -> None:
        values[...] = carried


class _Signed(Encoding):
    """Unsigned integers as signed ones in the same order."""

    def __init__(self, itemsize: int) -> None:
        super().__init__(np.dtype(f"i{itemsize}"))
        self._top_bit = np.array(np.iinfo(self.carrier).min, self.carrier)

    def encode(self, values: _Array, carried: _Array) -> None:
        np.bitwise_xor(values.view(self.carrier), self._top_bit, carried)

    def decode(self, carried: _Array, values: _Array) -> None:
        np.bitwise_xor(carried, self._top_bit, values.view(self.carrier))

    def is_needed(self, values: _Array, ranks: int) -> bool:
        return bool(values.view(self.carrier).min() < 0)


class _Ordinal(Encoding):
    """Floats as signed integers in the same order, with every NaN at the end that wins.

    Inverting the magnitude of the negative ones orders them, and leaves NaNs at both ends. An offset that wraps around
    then moves one lot to the other end.
    """

    def __init__(self, dtype: np.dtype[Any], op: str) -> None:
        super().__init__(carrier := np.dtype(f"i{dtype.itemsize}"))
        largest = np.iinfo(carrier).max
        nans = largest - int(np.array(np.inf, dtype).view(carrier))
        self._constants = 8 * dtype.itemsize - 1, largest, nans if op == "MIN" else -nans
        self._sign_shift, self._magnitude, self._offset = (np.array(each, carrier) for each in self._constants)

    def encode(self, values: _Array, carried: _Array) -> None:
        if carried.size == 1:
            # The usual case, for which Python's integers take a fifth of the time.
            (shift, largest, offset), bits = self._constants, values.view(self.carrier).item()
            carried.fill(_wrapped((bits ^ (bits >> shift & largest)) + offset, largest))
        else:
            self._invert_negatives(values.view(self.carrier), carried)
            np.add(carried, self._offset, carried)

    def decode(self, carried: _Array, values: _Array) -> None:
        if carried.size == 1:
            shift, largest, offset = self._constants
            bits = _wrapped(carried.item() - offset, largest)
            values.view(self.carrier).fill(bits ^ (bits >> shift & largest))
        else:
            self._invert_negatives(np.subtract(carried, self._offset, carried), values.view(self.carrier))

    def is_needed(self, values: _Array, ranks: int) -> bool:
        """For a NaN, and for -0.0, which the order of the operands would set against 0.0."""
        return bool(np.isnan(values.max()) or values.view(self.carrier).min() < -self._constants[1])

    def _invert_negatives(self, source: _Array, target: _Array) -> None:
        np.right_shift(source, self._sign_shift, target)
        np.bitwise_and(target, self._magnitude, target)
        np.bitwise_xor(target, source, target)


def _wrapped(number: int, largest: int) -> int:
    """As a signed integer type would hold it."""
    return (number & largest) - (number & largest + 1)


def has_no_carrier(reduction: Reduction | None) -> bool:
    """True for MAX and MIN of long double, which no integer type can hold."""
    return reduction is not None and reduction.op in ("MAX", "MIN") and reduction.dtype.itemsize > 8


@functools.cache
def of(reduction: Reduction) -> Encoding | None:
    """The encoding for a reduction. None if the library takes the values as they are."""
    dtype, kind = reduction.dtype, kind_of(reduction.dtype)
    if reduction.op in ("MAX", "MIN"):
        if kind == "i" or has_no_carrier(reduction):
            return None
        return _Signed(dtype.itemsize) if kind == "u" else _Ordinal(dtype, reduction.op)
    if reduction.accumulator is not dtype:
        return _Rounded(reduction.accumulator)
    return Encoding(np.dtype(np.int32)) if reduction.op == "SUM" and dtype.itemsize <= 2 else None
