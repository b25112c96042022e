"""Moving an array or a sparse matrix into managed memory."""

import functools
from typing import Any

import numpy as np

from .. import _device
from . import arrays, leases, pools

_PARTS = {"csr": ("indices", "indptr"), "coo": ("row", "col")}


def to_managed(data: Any, *, read_mostly: bool = True, prefetch: bool = False) -> Any:
    """Return a copy in managed memory of a NumPy or CuPy array, or of a SciPy or CuPy CSR or COO matrix.

    The copy is CuPy's kind of array or matrix. ``read_mostly`` lets the driver keep a page on the host and the GPU at
    once, which makes writing it slow. ``prefetch`` moves all of it to the GPU.
    """
    frontend = _device.frontend()
    copy = functools.partial(_copy, read_mostly=read_mostly, prefetch=prefetch)
    if frontend.is_array(data):
        return copy(data, data.dtype)
    if not hasattr(data, "tocoo"):
        raise TypeError(f"to_managed takes a NumPy or CuPy array or a sparse matrix, not {type(data).__name__}")
    if data.format not in _PARTS or data.ndim != 2:
        raise TypeError(f"to_managed takes CSR and COO matrices of 2 dimensions, not {data.format} of {data.ndim}")
    matrix = frontend.sparse_like(data)
    index_type = np.dtype(np.int32 if max(*data.shape, len(data.data)) < 1 << 31 else np.int64)
    matrix.data = copy(data.data, data.dtype)
    for part in _PARTS[data.format]:
        setattr(matrix, part, copy(getattr(data, part), index_type))
    matrix.has_canonical_format = data.has_canonical_format
    return matrix


def _copy(source: Any, dtype: np.dtype[Any], read_mostly: bool, prefetch: bool) -> Any:
    frontend, stream = _device.frontend(), arrays.current_stream()
    layout = arrays.layout(source.shape, dtype.newbyteorder("="))
    if source.flags.f_contiguous and not source.flags.c_contiguous:
        layout = layout._replace(order="F")
    target = arrays.on_gpu(layout, stream, functools.partial(leases.managed, pools.default(), stream=stream))
    if layout.nbytes:
        address = target.__cuda_array_interface__["data"][0]
        frontend.fill(target, source)
        # Only now, as writing to such pages is slow.
        stream.gpu.advise(address, layout.nbytes, bool(read_mostly))
        if prefetch:
            stream.gpu.prefetch(address, layout.nbytes)
    return target
