"""The MPI library's own collectives, on host memory."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from .._accelerator.host import view
from .._accelerator.reduction import OPS, Reduction
from .._buffers import Buffer, elements
from .call import Call
from .ordered import Ordered
from .snapshot import Snapshot

MAX_BYTES = (1 << 31) - 1
"""MPI 3 counts in 32 bits."""

PLAIN_TYPES = frozenset(np.dtype(code) for code in "?bhilqBHILQfdFD")
"""Types that every library has."""

UNSAFE_IN_PLACE = ("Ialltoallv", "Ialltoallw", "Alltoallv_init", "Alltoallw_init")
"""Open MPI delivers wrong data if some blocks are empty. So every rank gives the library a copy to send."""


def _trusted(reduction: Reduction) -> bool:
    """Whether every MPI library gets this right.

    Open MPI's vector code saturates sums of 8 and 16-bit integers. MAX and MIN keep or drop a NaN depending on
    the order of the operands, so ranks end with different answers, and some releases compare unsigned
    integers as signed.
    """
    kind, itemsize = reduction.dtype.kind, reduction.dtype.itemsize
    if reduction.op in ("MAX", "MIN"):
        return kind == "i"
    return not (reduction.op == "SUM" and itemsize <= 2)


def widens(reduction: Reduction | None) -> bool:
    """Whether the library must be given float32. Where it has float16 at all, it rounds after every addition."""
    return reduction is not None and reduction.accumulator is not reduction.dtype


@functools.cache
def _numpy_op(name: str) -> MPI.Op:
    """NumPy's arithmetic inside the library's algorithm."""
    ufunc = OPS[name][0]

    def apply(left: Any, right: Any, datatype: MPI.Datatype) -> None:
        dtype = elements.of_datatype(datatype).dtype
        result = np.frombuffer(right, dtype)
        ufunc(np.frombuffer(left, dtype), result, out=result)

    # The order of operands decides between 0.0 and -0.0, so it must be the same for every rank.
    return MPI.Op.Create(apply, commute=name == "SUM")


@functools.cache
def _op_for(reduction: Reduction) -> MPI.Op:
    reduction = Reduction(reduction.op, reduction.accumulator)
    op: MPI.Op = getattr(MPI, reduction.op) if _trusted(reduction) else _numpy_op(reduction.op)
    return op


@functools.cache
def plain_ops() -> dict[int, dict[np.dtype[Any], MPI.Op]]:
    """By the `id` of a predefined op and the array's type, the op with which the library can take the array."""
    return {
        id(getattr(MPI, op)): {dtype: _op_for(Reduction(op, dtype)) for dtype in PLAIN_TYPES if dtype.kind in kinds}
        for op, (_, kinds) in OPS.items()
    }


@functools.cache
def method(name: str) -> Callable[..., Any]:
    """mpi4py's own method, unbound, so that a wrapped communicator does not re-enter its override."""
    found: Callable[..., Any] = getattr(MPI.Topocomm, name)
    return found


def nonblocking_name(blocking: str) -> str:
    return f"I{blocking.lower()}"


def persistent_name(blocking: str) -> str:
    return f"{blocking}_init"


class Invocation:
    """A call as the library gets it, on host buffers that are, or stand for, its own."""

    __slots__ = ("_call", "_snapshot", "arguments", "copies", "method")

    def __init__(self, call: Call, send: Buffer | None, recv: Buffer | None) -> None:
        self._call = call
        self.copies = None
        self.method = call.method
        in_place, reduction = send is recv is not None, call.reduction
        # With an op of ours, Open MPI's Reduce_scatter in place would work in the rest of the buffer.
        if reduction and (widens(reduction) or (in_place and "scatter" in call.method and not _trusted(reduction))):
            outgoing = _Copy(send, reduction) if send else None
            incoming = outgoing if in_place else _Copy(recv, reduction) if recv else None
            self.copies = outgoing, incoming
            send, recv = (side.buffer if side else None for side in self.copies)
        self._snapshot = None
        if in_place and call.label in UNSAFE_IN_PLACE and send:
            self._snapshot = Snapshot(send)
            send, in_place = self._snapshot.buffer, False
        arguments: list[Any] = [send and send.spec(), recv and recv.spec()]
        if call.method == "Bcast":
            arguments = [arguments[0] or arguments[1]]
        elif in_place:
            arguments[call.method.startswith("Scatter")] = MPI.IN_PLACE
        if call.counts is not None:
            arguments.append(call.counts)
        if call.op is not None:
            arguments.append(call.op if reduction is None else _op_for(reduction))
        if call.root is not None:
            arguments.append(call.root)
        self.arguments = arguments

    @property
    def has_an_end(self) -> bool:
        return self.copies is not None or self._snapshot is not None

    def before(self) -> None:
        if self.copies and (outgoing := self.copies[0]):
            outgoing.values[:] = outgoing.original
        if self._snapshot:
            self._snapshot.take()

    def after(self) -> None:
        if self.copies and (incoming := self.copies[1]):
            count = self._call.receives // incoming.original.itemsize
            with np.errstate(all="ignore"):
                incoming.original[:count] = incoming.values[:count]


class _Copy:
    """Room for a buffer's values in the type in which they are combined."""

    def __init__(self, buffer: Buffer, reduction: Reduction) -> None:
        dtype = reduction.dtype
        self.original = view(buffer.address, buffer.nbytes, dtype) if buffer.nbytes else np.empty(0, dtype)
        self.values = np.empty(len(self.original), reduction.accumulator)
        element = elements.of_datatype(MPI.FLOAT) if widens(reduction) else buffer.element
        self.buffer = Buffer(self.values.ctypes.data, buffer.count, self.values.nbytes, element, blocks=buffer.blocks)


def invocation(
    comm: MPI.Comm, call: Call, send: Buffer | None, recv: Buffer | None, reproducible: bool
) -> Invocation | Ordered:
    return Ordered(comm, call, send, recv) if reproducible and call.order_matters else Invocation(call, send, recv)


def run(comm: MPI.Comm, what: Invocation | Ordered) -> None:
    what.before()
    method(what.method)(comm, *what.arguments)
    what.after()


def run_native(comm: MPI.Comm, call: Call) -> None:
    """The whole call, on the user's own buffers."""
    run(comm, Invocation(call, call.send, call.recv))
