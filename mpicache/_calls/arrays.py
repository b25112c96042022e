"""Questions about any array or buffer spec. The adapter of the array's library answers them."""

from typing import Any

import numpy as np
from mpi4py import MPI

from .. import _device
from .adapters import Extent, adapter_of, by_type
from .adapters import is_instance as is_instance

_HOST_TYPES = frozenset({np.ndarray, bytes, bytearray, int, type(None), type(MPI.IN_PLACE), MPI.Op, MPI.Status})


def inspect(array: Any, writable: bool) -> Extent:
    """Describe an array that must be contiguous."""
    try:
        adapter = by_type[type(array)]
    except KeyError:
        adapter = adapter_of(array)
    return adapter.inspect(array, writable)


def array_of(spec: Any) -> Any:
    """The array that a buffer spec of any form names. Anything else is returned as it is."""
    return spec[0] if isinstance(spec, (list, tuple)) and spec else spec


def on_device(spec: Any) -> bool:
    """Whether a buffer spec, of any form, points into a GPU's memory."""
    array = array_of(spec)
    if type(array) in _HOST_TYPES:
        return False
    if array is MPI.BOTTOM and array is not spec:
        datatypes = spec[-1] if isinstance(spec[-1], (list, tuple)) else spec[-1:]
        ends = [end for each in datatypes if isinstance(each, MPI.Datatype) for end in (each.true_lb, each.true_ub - 1)]
        return any(end > 0 and not _device.locate(end).is_host for end in ends)
    try:
        adapter = by_type[type(array)]
    except KeyError:
        adapter = adapter_of(array)
    return adapter.on_device(array)


def without_host_jax(spec: Any) -> Any:
    """The spec with NumPy's view in place of a host JAX array. While that lives, JAX cannot reuse the memory."""
    array = array_of(spec)
    if not is_instance(array, "jax", "Array") or on_device(array):
        return spec
    return np.asarray(array) if array is spec else [np.asarray(array), *spec[1:]]


def is_fixed(array: Any) -> bool:
    """Whether this object names the same bytes of one allocation, as the same type, for as long as it lives."""
    return (by_type.get(type(array)) or adapter_of(array)).is_fixed(array)


def wait_for_named_stream(array: Any) -> None:
    """Wait for an array's producer as `inspect` does. A persistent request's array is inspected only once."""
    if type(array) not in _HOST_TYPES:
        adapter_of(array).wait_for_named_stream(array)
