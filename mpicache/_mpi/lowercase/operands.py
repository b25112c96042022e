"""Lowercase reductions in which some operands are headers, whose data travels beside the call.

mpi4py then only builds the tree of operations. The ranks that get a result collect the operands and apply the op.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

from mpi4py import MPI

from ..finalizers import names_are_gone
from . import counting, parcels

_Op = Callable[[Any, Any], Any]


class Undone(NamedTuple):
    """A header, or two operands of which one at least is undone."""

    operands: tuple[Any, ...]


def _apply(op: _Op, left: Any, right: Any) -> Any:
    return Undone((left, right)) if type(left) is Undone or type(right) is Undone else op(left, right)


def guarded(op: _Op) -> _Op:
    # A bound method is made and called faster than a partial.
    return MethodType(_apply, op)


GUARDED_SUM = guarded(MPI.SUM)


def finish(comm: MPI.Comm, is_allreduce: bool, result: Any, op: _Op, sends: list[MPI.Request]) -> Any:
    # Every rank of an allreduce finds it undone. Only one collects the operands.
    relayed = is_allreduce and not comm.is_inter
    if not (relayed and comm.rank):
        result = _evaluate(result, op)
    MPI.Request.Waitall(sends)
    if not relayed:
        return result
    with counting.relaying():
        return comm.bcast(result)


def _evaluate(operand: Any, op: _Op) -> Any:
    if type(operand) is not Undone:
        return operand
    first, *second = operand.operands
    return op(_evaluate(first, op), _evaluate(second[0], op)) if second else first.collect()


def meeting_ours(native: Callable[..., Any]) -> Callable[..., Any]:
    """mpi4py's reduction, on a plain communicator whose other ranks may have wrapped it."""
    is_allreduce, is_gone = native.__name__ == "allreduce", names_are_gone

    @functools.wraps(native)
    def reduce(self: MPI.Comm, sendobj: Any, op: Any = MPI.SUM, *root: int, **keywords: int) -> Any:
        if is_gone() or not parcels.are_possible():
            return native(self, sendobj, op, *root, **keywords)
        result = native(self, sendobj, guarded(op), *root, **keywords)
        return finish(self, is_allreduce, result, op, []) if type(result) is Undone else result

    return reduce
