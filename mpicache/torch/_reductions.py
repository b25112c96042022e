"""PyTorch's reductions in terms of MPI's."""

from typing import Any

import torch
from mpi4py import MPI
from torch.distributed import ReduceOp

from ._buffers import Buffers, Tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COMPLEX = (torch.complex64, torch.complex128)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_AVG, _PREMUL_SUM = int(ReduceOp.AVG), int(ReduceOp.PREMUL_SUM)
_TABLE = (
    (ReduceOp.SUM, MPI.SUM, _FLOATS + _COMPLEX + _INTEGERS, MPI.LOR),
    (ReduceOp.PRODUCT, MPI.PROD, _FLOATS + _COMPLEX + _INTEGERS, MPI.LAND),
    (ReduceOp.MIN, MPI.MIN, _FLOATS + _INTEGERS, MPI.LAND),
    (ReduceOp.MAX, MPI.MAX, _FLOATS + _INTEGERS, MPI.LOR),
    (ReduceOp.BAND, MPI.BAND, _INTEGERS, MPI.LAND),
    (ReduceOp.BOR, MPI.BOR, _INTEGERS, MPI.LOR),
    (ReduceOp.BXOR, MPI.BXOR, _INTEGERS, MPI.LXOR),
)
PLAIN_OPS = {
    (int(theirs), dtype): on_bool if dtype is torch.bool else ours
    for theirs, ours, dtypes, on_bool in _TABLE
    for dtype in (*dtypes, torch.bool)
}
"""By a ReduceOp's number and a type, the op that is all there is to the reduction."""
_SCALED_TYPES = {_AVG: _FLOATS + _COMPLEX + _INTEGERS, _PREMUL_SUM: _FLOATS + _COMPLEX}


def prepare(buffers: Buffers, op: Any, size: int, send: Tensor, recv: Tensor | None) -> tuple[Tensor, MPI.Op]:
    """The operand and the op of MPI for a reduction over `size` ranks. Any scaling of `recv` becomes a step."""
    number = int(op.op)
    if plain := PLAIN_OPS.get((number, send.dtype)):
        return send, plain
    if send.dtype not in _SCALED_TYPES.get(number, ()):
        raise TypeError(f"ReduceOp.{op.op.name} does not apply to {send.dtype}")
    buffers.details.append(f"ReduceOp.{op.op.name}")
    if number == _PREMUL_SUM:
        # PyTorch 2.11 shows the factor only to pickle.
        factor = op.__getstate__()[1]
        factor = buffers.source(factor.to(send.device)).reshape(()) if isinstance(factor, torch.Tensor) else factor
        return torch.mul(send, factor, out=torch.empty_like(send)), MPI.SUM
    if send.dtype is torch.float16:
        # The sum could overflow where the mean does not.
        return send / size, MPI.SUM
    if recv is not None:
        buffers.steps.append(lambda: recv.div_(size, rounding_mode="trunc" if recv.dtype in _INTEGERS else None))
    return send, MPI.SUM
