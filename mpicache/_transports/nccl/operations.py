"""A call in terms of NCCL's operations."""

from typing import Any

import numpy as np

from ..._calls import kinds
from ..._calls.call import Call
from ..._device.cuda import libnccl
from ..._device.reduction import Reduction


def lacks(reduction: Reduction) -> str | None:
    """Why NCCL cannot do a reduction, or would not give NumPy's result."""
    dtype = _type_for(reduction)
    if reduction.op in ("MAX", "MIN") and dtype.kind == "f":
        return f"NCCL's {reduction.op} drops a NaN"
    known = reduction.op in libnccl.OPS and dtype in libnccl.TYPES
    return None if known else f"NCCL has no {reduction.op} of {reduction.dtype}"


def _type_for(reduction: Reduction) -> np.dtype[Any]:
    dtype = reduction.accumulator
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" and reduction.op == "SUM" else dtype


def add(comm: libnccl.Communicator, call: Call, rank: int, stream: int) -> None:
    """Add a call to the open group."""
    if call.reduction:
        _add_reduction(comm, call, call.reduction, rank, stream)
    else:
        _add_copies(comm, call, rank, stream)


def _add_reduction(comm: libnccl.Communicator, call: Call, reduction: Reduction, rank: int, stream: int) -> None:
    dtype = _type_for(reduction)
    kind, size, op = libnccl.TYPES[dtype], dtype.itemsize, libnccl.OPS[reduction.op]
    send, recv = (call.send or call.first).address, call.first.address
    if call.kind is kinds.ALLREDUCE:
        comm.all_reduce(send, recv, call.nbytes // size, kind, op, stream)
        return
    if call.kind is kinds.REDUCE:
        assert call.root is not None
        comm.reduce(send, recv, call.nbytes // size, kind, op, call.root, stream)
        return
    sends, _ = call.ranges(rank)
    if len({nbytes for _, nbytes in sends}) == 1:
        comm.reduce_scatter(send, recv, sends[0][1] // size, kind, op, stream)
        return
    for peer, (offset, nbytes) in enumerate(sends):
        if nbytes:
            comm.reduce(send + offset, recv if peer == rank else 0, nbytes // size, kind, op, peer, stream)


def _add_copies(comm: libnccl.Communicator, call: Call, rank: int, stream: int) -> None:
    send, recv = (call.send or call.first).address, call.first.address
    if call.kind is kinds.BCAST:
        assert call.root is not None
        comm.broadcast(send, recv, call.nbytes, call.root, stream)
        return
    sends, recvs = call.ranges(rank)
    if call.kind is kinds.ALLGATHER:
        comm.all_gather(send + sends[0][0], recv, sends[0][1], stream)
        return
    for peer, (offset, nbytes) in enumerate(recvs):
        if call.kind is kinds.ALLTOALL:
            comm.send(send + sends[peer][0], sends[peer][1], peer, stream)
            comm.recv(recv + offset, nbytes, peer, stream)
        elif nbytes:
            comm.broadcast(send + sends[0][0] if peer == rank else recv + offset, recv + offset, nbytes, peer, stream)
