"""From the arguments of mpi4py's collectives to a Call. Parameters have mpi4py's names, as users pass keywords."""

import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from . import kinds
from .blocks import describe_v, describe_w, integers
from .buffer import Buffer
from .call import Call
from .kinds import Kind, Pattern
from .specs import describe, likely_size

_Describe = Callable[[Any, bool, int], Buffer]


def _allreduce(kind: Kind, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> Call:
    receives = 0 if kind is kinds.EXSCAN and comm.rank == 0 else None
    send, recv = _pair(comm, sendbuf, recvbuf)
    return Call(kind, send, recv, checked_op(op), None, None, None, receives)


def _reduce(kind: Kind, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, root: int = 0) -> Call:
    root, is_root, is_member = _role(comm, root)
    if is_root and is_member:
        return Call(kind, *_pair(comm, sendbuf, recvbuf), checked_op(op), root)
    send = describe(sendbuf, False) if is_member else None
    return Call(kind, send, describe(recvbuf, True) if is_root else None, checked_op(op), root)


def _bcast(kind: Kind, comm: MPI.Comm, buf: Any, root: int = 0) -> Call:
    root, is_root, is_member = _role(comm, root)
    if is_root:
        return Call(kind, describe(buf, False), None, None, root)
    return Call(kind, None, describe(buf, True) if is_member else None, None, root)


def _gather(kind: Kind, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, root: int = 0) -> Call:
    root, own, joined, nbytes = _rooted(kind, comm, sendbuf, recvbuf, root, gathers=True)
    return Call(kind, own, joined, None, root, nbytes)


def _scatter(kind: Kind, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, root: int = 0) -> Call:
    root, own, joined, nbytes = _rooted(kind, comm, recvbuf, sendbuf, root, gathers=False)
    return Call(kind, joined, own, None, root, nbytes, receives=0 if own is joined else None)


def _rooted(
    kind: Kind, comm: MPI.Comm, own_spec: Any, joined_spec: Any, root: int, gathers: bool
) -> tuple[int, Buffer | None, Buffer | None, int]:
    """The root, this rank's own block, the root's buffer of all blocks, and the size of the call."""
    root, is_root, is_member = _role(comm, root)
    joined = _describer(kind)(joined_spec, gathers, peer_count(comm)) if is_root else None
    own = joined if is_root and is_member and _in_place(comm, own_spec) else None
    if is_member and own is None:
        own = describe(own_spec, not gathers)
    if own and own is not joined and not kind.counted:
        return root, own, joined, own.nbytes * comm.size
    return root, own, joined, max(buffer.nbytes if buffer else 0 for buffer in (own, joined))


def _allgather(kind: Kind, comm: MPI.Comm, sendbuf: Any, recvbuf: Any) -> Call:
    recv = _describer(kind)(recvbuf, True, peer_count(comm))
    send = recv if _in_place(comm, sendbuf) else describe(sendbuf, False)
    own_block = not kind.counted and send is not recv
    return Call(kind, send, recv, nbytes=send.nbytes * comm.size if own_block else recv.nbytes)


def _alltoall(kind: Kind, comm: MPI.Comm, sendbuf: Any, recvbuf: Any) -> Call:
    describe_blocks, peers = _describer(kind), peer_count(comm)
    recv = describe_blocks(recvbuf, True, peers)
    send = recv if _in_place(comm, sendbuf) else describe_blocks(sendbuf, False, peers)
    return Call(kind, send, recv, nbytes=max(send.nbytes, recv.nbytes) if kind.counted else send.nbytes)


def _neighbor(kind: Kind, comm: MPI.Topocomm, sendbuf: Any, recvbuf: Any) -> Call:
    describe_blocks = _describer(kind)
    sources, destinations = map(len, comm.inoutedges)
    gathers = kind.pattern is Pattern.ALLGATHER
    send = describe(sendbuf, False) if gathers else describe_blocks(sendbuf, False, destinations)
    return Call(kind, send, describe_blocks(recvbuf, True, sources))


def _reduce_scatter_block(kind: Kind, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> Call:
    if _in_place(comm, sendbuf):
        send = recv = describe(recvbuf, True, comm.size)
    else:
        recv, send = describe(recvbuf, True), describe(sendbuf, False, comm.size)
        _match_types(send, recv)
        _check_counts("send count", send.count, "receive count", recv.count)
    return Call(kind, send, recv, checked_op(op), receives=recv.count * recv.element.size)


def _reduce_scatter(
    kind: Kind, comm: MPI.Comm, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: MPI.Op = MPI.SUM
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
    return Call(kind, send, recv, checked_op(op), counts=counts, receives=counts[comm.rank] * recv.element.size)


_BY_PATTERN: dict[Pattern, Callable[..., Call]] = {
    **dict.fromkeys((Pattern.ALLREDUCE, Pattern.SCAN, Pattern.EXSCAN), _allreduce),
    Pattern.REDUCE: _reduce,
    Pattern.BCAST: _bcast,
    Pattern.GATHER: _gather,
    Pattern.SCATTER: _scatter,
    Pattern.ALLGATHER: _allgather,
    Pattern.ALLTOALL: _alltoall,
    Pattern.REDUCE_SCATTER: _reduce_scatter_block,
}


def _builder(kind: Kind) -> Callable[..., Call]:
    build = (
        _neighbor if kind.neighbors else _reduce_scatter if kind is kinds.REDUCE_SCATTER else _BY_PATTERN[kind.pattern]
    )
    # A copy with the method's name, which Python gives in its TypeError for a wrong argument.
    named = types.FunctionType(build.__code__, build.__globals__, kind.name, build.__defaults__)
    named.__qualname__ = kind.name
    return functools.partial(named, kind)


BUILDERS = {kind: _builder(kind) for kind in kinds.KINDS}
"""Each takes the communicator, then mpi4py's arguments."""


def likely_nbytes(kind: Kind, size: int, arguments: Sequence[Any], keywords: dict[str, Any]) -> int:
    """What `Call.nbytes` is on the other ranks, for arguments that were refused here."""
    specs = [*arguments[: 1 if kind is kinds.BCAST else 2], None, None]
    send, recv = keywords.get("sendbuf", keywords.get("buf", specs[0])), keywords.get("recvbuf", specs[1])
    match kind:
        case kinds.GATHER | kinds.ALLGATHER | kinds.SCATTER:
            own, joined = (recv, send) if kind is kinds.SCATTER else (send, recv)
            guesses = [(nbytes := likely_size(own)) and nbytes * size, likely_size(joined, size)]
        case kinds.ALLGATHERV:
            guesses = [likely_size(recv[:1] if isinstance(recv, list | tuple) else recv)]
        case _:
            blocks = size if kind in (kinds.ALLTOALL, kinds.REDUCE_SCATTER_BLOCK) else 1
            guesses = [likely_size(send, blocks), likely_size(recv, blocks)]
    # With no size at all, take the message to be small: waiting for ranks that never come would hide the error.
    return next((guess for guess in guesses if guess is not None), 1)


def _describer(kind: Kind) -> _Describe:
    return describe_w if kind.typed else describe_v if kind.counted else describe


def peer_count(comm: MPI.Comm) -> int:
    """The size of the group that this rank sends to."""
    return MPI.Intercomm(comm).remote_size if comm.is_inter else comm.size


def _in_place(comm: MPI.Comm, spec: Any) -> bool:
    return (spec is MPI.IN_PLACE or spec is None) and not comm.is_inter


def _role(comm: MPI.Comm, root: int) -> tuple[int, bool, bool]:
    """The root, whether this rank is it, and whether this rank is in the group that the root deals with."""
    if comm.is_inter and root in (MPI.ROOT, MPI.PROC_NULL):
        return int(root), root == MPI.ROOT, False
    root = checked_root(root, peer_count(comm))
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
