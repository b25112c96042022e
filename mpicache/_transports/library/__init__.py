"""The MPI library's own collectives, on host memory."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from ..._calls import elements, kinds
from ..._calls.buffer import Buffer
from ..._calls.call import Call
from ..._calls.kinds import REQUESTS, Form, Kind, Pattern
from ..._calls.peers import Peers
from ..._device.host import view
from ..._device.reduction import Reduction
from ..._errors import UnsupportedError
from . import encodings
from .ordered import Ordered
from .snapshot import Snapshot

MAX_BYTES = (1 << 31) - 1
"""MPI 3 counts in 32 bits."""

PLAIN_TYPES = frozenset(np.dtype(code) for code in "?bhilqBHILQfdFD")
"""Types that every library has."""


def is_unsafe_in_place(kind: Kind, form: Form) -> bool:
    """Whether every rank must give the library a copy to send: Open MPI delivers wrong data if blocks are empty."""
    return form in REQUESTS and kind in (kinds.ALLTOALLV, kinds.ALLTOALLW)


def too_long(peers: Peers) -> str | None:
    """The reason against giving the library a call in one piece, where it could be cut."""
    return "the message is 2 GiB or more" if peers.divisible and peers.size > MAX_BYTES else None


def widens(reduction: Reduction | None) -> bool:
    """Whether the library must be given float32. Where it has float16 at all, it rounds after every addition."""
    return reduction is not None and reduction.accumulator is not reduction.dtype


def check_op(call: Call) -> None:
    """Raise now if the library would refuse the op, for a call that it gets only later."""
    if call.op is not None and call.op.is_predefined and (call.send or call.recv):
        call.op.Reduce_local(*([bytearray(1), 0, call.first.element.datatype] for _ in range(2)))


def check_own_arithmetic(label: str, buffer: Buffer, op: MPI.Op) -> None:
    """Raise if the library is to combine a half type that it lacks. It may take the stand-in's bytes for numbers."""
    element = buffer.element.item or buffer.element
    computes = op.is_predefined and op not in (MPI.REPLACE, MPI.NO_OP)
    if computes and element.dtype is not None and not element.datatype.is_predefined:
        raise UnsupportedError(f"{label} is left to the MPI library, which has no {element.name}: convert to float32")


def gathers(call: Call, reproducible: bool) -> bool:
    """Whether the library only brings the ranks' values together, and each rank combines them."""
    return (reproducible and call.order_matters) or encodings.has_no_carrier(call.reduction)


@functools.cache
def method(name: str) -> Callable[..., Any]:
    """mpi4py's own method, unbound, so that a wrapped communicator does not re-enter its override."""
    found: Callable[..., Any] = getattr(MPI.Topocomm, name)
    return found


@functools.cache
def method_for(kind: Kind, form: Form) -> Callable[..., Any]:
    return method(kind.label(form))


@functools.cache
def has_persistent_collectives() -> bool:
    """Whether the library's persistent collectives can be relied on.

    Intel MPI matches its own by the order in which they are started, though MPI leaves that order to each rank.
    Where a library lacks them altogether, mpi4py raises NotImplementedError.
    """
    return MPI.get_vendor()[0] != "Intel MPI"


class Invocation:
    """A call as the library gets it, on host buffers that are, or stand for, its own."""

    __slots__ = ("_call", "_snapshot", "arguments", "copies", "kind")

    def __init__(self, call: Call, send: Buffer | None, recv: Buffer | None, encodes: bool = True) -> None:
        self._call = call
        self.copies = None
        self.kind = call.kind
        in_place, reduction = send is recv is not None, call.reduction
        if encodes and reduction and (encoding := encodings.of(reduction)):
            outgoing = _Encoded(send, reduction, encoding) if send else None
            incoming = outgoing if in_place else _Encoded(recv, reduction, encoding) if recv else None
            self.copies = outgoing, incoming
            send, recv = (side.buffer if side else None for side in self.copies)
        self._snapshot = None
        if in_place and is_unsafe_in_place(call.kind, call.form) and send:
            self._snapshot = Snapshot(send)
            send, in_place = self._snapshot.buffer, False
        arguments: list[Any] = [send and send.spec(), recv and recv.spec()]
        if call.kind is kinds.BCAST:
            arguments = [arguments[0] or arguments[1]]
        elif in_place:
            arguments[call.kind.pattern is Pattern.SCATTER] = MPI.IN_PLACE
        if call.counts is not None:
            arguments.append(call.counts)
        if call.op is not None:
            arguments.append(call.op)
        if call.root is not None:
            arguments.append(call.root)
        self.arguments = arguments

    @property
    def has_an_end(self) -> bool:
        return self.copies is not None or self._snapshot is not None

    def before(self) -> None:
        if self.copies and (outgoing := self.copies[0]):
            outgoing.encoding.encode(outgoing.original, outgoing.values)
        if self._snapshot:
            self._snapshot.take()

    def after(self) -> None:
        if self.copies and (incoming := self.copies[1]):
            count = self._call.receives // incoming.original.itemsize
            incoming.encoding.decode(incoming.values[:count], incoming.original[:count])


class _Encoded:
    """Room for a buffer's values in the form in which the library combines them."""

    def __init__(self, buffer: Buffer, reduction: Reduction, encoding: encodings.Encoding) -> None:
        dtype, self.encoding = reduction.dtype, encoding
        self.original = view(buffer.address, buffer.nbytes, dtype) if buffer.nbytes else np.empty(0, dtype)
        self.values = np.empty(len(self.original), encoding.carrier)
        element = elements.of_code(encoding.carrier)
        self.buffer = Buffer(self.values.ctypes.data, buffer.count, self.values.nbytes, element, blocks=buffer.blocks)


def invocation(
    comm: MPI.Comm, call: Call, send: Buffer | None, recv: Buffer | None, reproducible: bool
) -> Invocation | Ordered:
    return Ordered(comm, call, send, recv) if gathers(call, reproducible) else Invocation(call, send, recv)


def may_skip_encoding(comm: MPI.Comm, call: Call) -> bool:
    """Whether a blocking call first asks if any rank's values need their encoding."""
    if call.nbytes <= encodings.ALWAYS_UP_TO or call.reduction is None:
        return False
    return bool(encodings.of(call.reduction)) and not (widens(call.reduction) or comm.is_inter)


def blocking_invocation(
    comm: MPI.Comm, call: Call, send: Buffer | None, recv: Buffer | None, reproducible: bool
) -> Invocation | Ordered:
    """Collective. `send` must hold its values."""
    if gathers(call, reproducible):
        return Ordered(comm, call, send, recv)
    if call.nbytes <= encodings.ALWAYS_UP_TO or not may_skip_encoding(comm, call):
        return Invocation(call, send, recv)
    encoding = call.reduction and encodings.of(call.reduction)
    assert send and call.reduction and encoding
    needed = np.array(encoding.is_needed(view(send.address, send.nbytes, call.reduction.dtype), comm.size), np.int32)
    MPI.Comm.Allreduce(comm, MPI.IN_PLACE, needed, MPI.MAX)
    return Invocation(call, send, recv, encodes=bool(needed))


def run(comm: MPI.Comm, what: Invocation | Ordered) -> None:
    what.before()
    method(what.kind.name)(comm, *what.arguments)
    what.after()


def run_native(comm: MPI.Comm, call: Call) -> None:
    """The whole call, on the user's own buffers."""
    run(comm, blocking_invocation(comm, call, call.send, call.recv, reproducible=False))
