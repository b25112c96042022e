"""From the arguments of mpi4py's collectives to a Call. Parameters have mpi4py's names, as users pass keywords."""

import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from . import Buffer, describe, describe_v, describe_w, likely_size
from .blocks import integers
from .call import Call

_Describe = Callable[[Any, bool, int], Buffer]


def _allreduce(method: str, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> Call:
    """Scan and Exscan too."""
    call = Call(method, *_pair(comm, sendbuf, recvbuf), checked_op(op))
    if method == "Exscan" and comm.rank == 0:
        call.receives = 0
    return call


def _reduce(method: str, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, root: int = 0) -> Call:
    root, is_root, is_member = _role(comm, root)
    if is_root and is_member:
        return Call(method, *_pair(comm, sendbuf, recvbuf), checked_op(op), root)
    send = describe(sendbuf, False) if is_member else None
    return Call(method, send, describe(recvbuf, True) if is_root else None, checked_op(op), root)


def _bcast(method: str, comm: MPI.Comm, buf: Any, root: int = 0) -> Call:
    root, is_root, is_member = _role(comm, root)
    if is_root:
        return Call(method, describe(buf, False), None, None, root)
    return Call(method, None, describe(buf, True) if is_member else None, None, root)


def _gather(method: str, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, root: int = 0) -> Call:
    root, own, joined, nbytes = _rooted(method, comm, sendbuf, recvbuf, root, gathers=True)
    return Call(method, own, joined, None, root, nbytes)


def _scatter(method: str, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, root: int = 0) -> Call:
    root, own, joined, nbytes = _rooted(method, comm, recvbuf, sendbuf, root, gathers=False)
    call = Call(method, joined, own, None, root, nbytes)
    if own is joined:
        call.receives = 0
    return call


def _rooted(
    method: str, comm: MPI.Comm, own_spec: Any, joined_spec: Any, root: int, gathers: bool
) -> tuple[int, Buffer | None, Buffer | None, int]:
    """The root, this rank's own block, the root's buffer of all blocks, and the size of the call."""
    root, is_root, is_member = _role(comm, root)
    joined = _describer(method)(joined_spec, gathers, _peers(comm)) if is_root else None
    own = joined if is_root and is_member and _in_place(comm, own_spec) else None
    if is_member and own is None:
        own = describe(own_spec, not gathers)
    if own and own is not joined and not method.endswith("v"):
        return root, own, joined, own.nbytes * comm.size
    return root, own, joined, max(buffer.nbytes if buffer else 0 for buffer in (own, joined))


def _allgather(method: str, comm: MPI.Comm, sendbuf: Any, recvbuf: Any) -> Call:
    recv = _describer(method)(recvbuf, True, _peers(comm))
    send = recv if _in_place(comm, sendbuf) else describe(sendbuf, False)
    own_block = method == "Allgather" and send is not recv
    return Call(method, send, recv, nbytes=send.nbytes * comm.size if own_block else recv.nbytes)


def _alltoall(method: str, comm: MPI.Comm, sendbuf: Any, recvbuf: Any) -> Call:
    describe_blocks, peers = _describer(method), _peers(comm)
    recv = describe_blocks(recvbuf, True, peers)
    send = recv if _in_place(comm, sendbuf) else describe_blocks(sendbuf, False, peers)
    return Call(method, send, recv, nbytes=send.nbytes if method == "Alltoall" else max(send.nbytes, recv.nbytes))


def _neighbor(method: str, comm: MPI.Topocomm, sendbuf: Any, recvbuf: Any) -> Call:
    describe_blocks = _describer(method)
    sources, destinations = map(len, comm.inoutedges)
    send = describe(sendbuf, False) if "gather" in method else describe_blocks(sendbuf, False, destinations)
    return Call(method, send, describe_blocks(recvbuf, True, sources))


def _reduce_scatter_block(method: str, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> Call:
    if _in_place(comm, sendbuf):
        send = recv = describe(recvbuf, True, comm.size)
    else:
        recv, send = describe(recvbuf, True), describe(sendbuf, False, comm.size)
        _match_types(send, recv)
        _check_counts("send count", send.count, "receive count", recv.count)
    call = Call(method, send, recv, checked_op(op))
    call.receives = recv.count * recv.element.size
    return call


def _reduce_scatter(
    method: str, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: MPI.Op = MPI.SUM
) -> Call:
    recv = describe(recvbuf, True)
    send = recv if _in_place(comm, sendbuf) else describe(sendbuf, False)
    if recvcounts is None and send is not recv and not comm.is_inter:
        # As mpi4py does, in the nonblocking form too.
        MPI.Comm.Allgather(comm, np.array(recv.count, np.int64), recvcounts := np.empty(comm.size, np.int64))
    counts = integers(recvcounts, comm.size)
    if min(counts) < 0:
        raise MPI.Exception(MPI.ERR_COUNT)
    _match_types(send, recv)
    _check_counts("send count", send.count, "sum(counts)", sum(counts))
    if send is not recv:
        _check_counts("receive count", recv.count, f"counts[{comm.rank}]", counts[comm.rank])
    call = Call(method, send, recv, checked_op(op), counts=counts)
    call.receives = counts[comm.rank] * recv.element.size
    return call


_BUILDERS: dict[str, Callable[..., Call]] = {
    "Allreduce Scan Exscan": _allreduce,
    "Reduce": _reduce,
    "Bcast": _bcast,
    "Gather Gatherv": _gather,
    "Scatter Scatterv": _scatter,
    "Allgather Allgatherv": _allgather,
    "Alltoall Alltoallv Alltoallw": _alltoall,
    "Reduce_scatter_block": _reduce_scatter_block,
    "Reduce_scatter": _reduce_scatter,
    "Neighbor_allgather Neighbor_allgatherv Neighbor_alltoall Neighbor_alltoallv Neighbor_alltoallw": _neighbor,
}


def _for_method(build: Callable[..., Call], method: str) -> Callable[..., Call]:
    """A copy with that name, which Python gives in its TypeError for a wrong argument."""
    named = types.FunctionType(build.__code__, build.__globals__, method, build.__defaults__)
    named.__qualname__ = method
    return functools.partial(named, method)


BUILDERS = {method: _for_method(build, method) for methods, build in _BUILDERS.items() for method in methods.split()}
"""By the name of the blocking form. Each takes the communicator, then mpi4py's arguments."""


def likely_nbytes(method: str, size: int, arguments: Sequence[Any], keywords: dict[str, Any]) -> int:
    """What `Call.nbytes` is on the other ranks, for arguments that were refused here."""
    specs = [*arguments[: 1 if method == "Bcast" else 2], None, None]
    send, recv = keywords.get("sendbuf", keywords.get("buf", specs[0])), keywords.get("recvbuf", specs[1])
    match method:
        case "Gather" | "Allgather" | "Scatter":
            own, joined = (recv, send) if method == "Scatter" else (send, recv)
            guesses = [(nbytes := likely_size(own)) and nbytes * size, likely_size(joined, size)]
        case "Allgatherv":
            guesses = [likely_size(recv[:1] if isinstance(recv, list | tuple) else recv)]
        case _:
            blocks = size if method in ("Alltoall", "Reduce_scatter_block") else 1
            guesses = [likely_size(send, blocks), likely_size(recv, blocks)]
    # With no size at all, take the message to be small: waiting for ranks that never come would hide the error.
    return next((guess for guess in guesses if guess is not None), 1)


def _describer(method: str) -> _Describe:
    return describe_v if method.endswith("v") else describe_w if method.endswith("w") else describe


def _peers(comm: MPI.Comm) -> int:
    return MPI.Intercomm(comm).remote_size if comm.is_inter else comm.size


def _in_place(comm: MPI.Comm, spec: Any) -> bool:
    return (spec is MPI.IN_PLACE or spec is None) and not comm.is_inter


def _role(comm: MPI.Comm, root: int) -> tuple[int, bool, bool]:
    """The root, whether this rank is it, and whether this rank is in the group that the root deals with."""
    if comm.is_inter and root in (MPI.ROOT, MPI.PROC_NULL):
        return int(root), root == MPI.ROOT, False
    root = checked_root(root, _peers(comm))
    return root, not comm.is_inter and root == comm.rank, True


def checked_root(root: int, size: int) -> int:
    root = int(root) if isinstance(root, float) else operator.index(root)
    if not 0 <= root < size:
        raise MPI.Exception(MPI.ERR_ROOT)
    return root


def checked_op(op: object) -> MPI.Op:
    if not isinstance(op, MPI.Op):
        raise TypeError(f"op must be an MPI.Op such as MPI.SUM, not {type(op).__name__}")
    return op


def _match_types(send: Buffer, recv: Buffer) -> None:
    ours, theirs = send.element, recv.element
    if ours is not theirs and ours.datatype != theirs.datatype:
        if ours.dtype is None or ours.name != theirs.name:
            raise ValueError(f"mismatch in send and receive MPI datatypes: {ours.name} and {theirs.name}")
        # Such as long and long long, which mpi4py would refuse. Libraries saturate a sum of plain bytes.
        send.element = recv.element = ours if theirs.datatype == MPI.BYTE else theirs


def _check_counts(name: str, count: int, other_name: str, other: int) -> None:
    if count != other:
        raise ValueError(f"mismatch in {name} {count} and {other_name} {other}")


def _pair(comm: MPI.Comm, sendbuf: Any, recvbuf: Any) -> tuple[Buffer, Buffer]:
    recv = describe(recvbuf, True)
    if _in_place(comm, sendbuf):
        return recv, recv
    send = describe(sendbuf, False)
    _match_types(send, recv)
    _check_counts("send count", send.count, "receive count", recv.count)
    if send.address == recv.address and not comm.is_inter:
        return recv, recv
    if abs(send.address - recv.address) < recv.span and send.element.predefined:
        raise ValueError("the send and receive buffers overlap: pass separate ones, or MPI.IN_PLACE")
    return send, recv
