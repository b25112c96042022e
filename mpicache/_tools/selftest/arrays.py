"""Test data, putting it on the host or a GPU, and comparing what comes back."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import _device
from ..._memory.arrays import empty
from .steps import Fault, Severity

Values = NDArray[Any]
Put = Callable[[Values], Any]
UNWRITTEN = -1

# A prime, so that data which is off by some segments or blocks differs. Sums over 16,000 ranks are exact in float32.
_PERIOD = 1021


@functools.lru_cache(maxsize=8)
def _tape(dtype: str, length: int) -> Values:
    # The powers of 10 are all the numbers from 1 to 1020, in no regular order.
    period = [pow(10, exponent, _PERIOD) for exponent in range(_PERIOD - 1)]
    return np.resize(np.array([*period, _PERIOD], dtype), length)


class Pattern:
    """Every rank's data for one call, which any rank can work out. It is positive, and differs with the seed."""

    def __init__(self, seed: int, dtype: str) -> None:
        self._seed, self.dtype = seed, dtype

    def of(self, rank: int, count: int, start: int = 0) -> Values:
        first = (self._seed * 101 + rank * 37 + start) % _PERIOD
        return _tape(self.dtype, max(1 << 18, 1 << (count - 1).bit_length()) + _PERIOD)[first : first + count]

    def combined(self, op: np.ufunc, ranks: Iterable[int], count: int, start: int = 0) -> Values:
        """NumPy's reduction. One period is enough, which keeps it quick on many ranks."""
        return np.resize(functools.reduce(op, (self.of(rank, _PERIOD, start) for rank in ranks)), count)


def on_host(values: Values) -> Any:
    return values.copy()


def in_host_cache(values: Values) -> Any:
    """An array that other ranks can map."""
    array = empty(values.shape, values.dtype, "host")
    array[...] = values
    return array


def on_gpu(values: Values) -> Any:
    """An array from CuPy's own allocator, as a program's are. One from the cache might spill to managed memory."""
    frontend = _device.frontend()
    array = frontend.array(values.shape, values.dtype, None, "C")
    frontend.fill(array, values)
    return array


def fetch(array: Any) -> Values:
    """A contiguous array's values. This waits for no earlier work, as a call's result is complete when it ends."""
    if isinstance(array, np.ndarray):
        return array
    values, device = np.empty(array.shape, array.dtype), _device.frontend().current()[0]
    device.stream.copy(values.ctypes.data, array.data.ptr, values.nbytes)
    device.stream.synchronize()
    return values


def compare(array: Any, expected: Values, what: str = "the result") -> None:
    """Raises a Fault unless the array has these values."""
    got, expected = fetch(array).ravel(), expected.ravel()
    if (wrong := np.flatnonzero(got != expected)).size:
        first = wrong[0]
        raise Fault(
            Severity.WRONG,
            f"wrong values in {what}: {wrong.size:,} of {got.size:,}, and at index {first} {got[first]} "
            f"where NumPy has {expected[first]}",
        )


def try_gpu() -> None:
    """Raises unless values can go to the GPU and back."""
    values = Pattern(0, "float32").of(0, _PERIOD)
    compare(on_gpu(values), values, "a copy to the GPU and back")
