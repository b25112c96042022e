"""The duplicate communicator that mpi4py makes for the first lowercase reduction on a communicator.

It waits for the other ranks there while it holds the interpreter's lock, which a thread of ours may need before they
can come. So while one is at work we make the same MPI calls without the lock, and leave the result where mpi4py keeps
it. A rank that leaves it to mpi4py sees no difference.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .._stats import count_fallback
from .._transport import threads
from .amend import amend

_Handle = ctypes.c_uint32 if MPI._sizeof(MPI.Comm) == 4 else ctypes.c_size_t
_KEYVAL_DISTANCE = 2048  # Libraries number their keys in sequence.
_malloc = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("malloc", ctypes.CDLL(None)))
_dup, _merge, _create = MPI.Comm.Dup, MPI.Intercomm.Merge, MPI.Comm.Create
_lock = threading.Lock()
_keyvals: dict[int, int | None] = {}

REDUCTIONS = {name: getattr(MPI.Intracomm, name) for name in ("reduce", "allreduce", "scan", "exscan")}
"""mpi4py's own."""


class _Commctx(ctypes.Structure):
    """mpi4py's PyMPI_Commctx, which it frees with the communicator."""

    _fields_ = (("dupcomm", _Handle), ("localcomm", _Handle), ("tag", ctypes.c_int), ("low_group", ctypes.c_int))


def prepare(comm: MPI.Comm) -> None:
    """Collective, with the other ranks' reduction."""
    if not comm or (keyval := _keyval()) is None or comm.Get_attr(keyval) is not None:
        return
    context = _Commctx(_dup(MPI.Comm(comm)).handle, MPI.COMM_NULL.handle, 0, -1)
    if comm.is_inter:
        inter, group = MPI.Intercomm(comm), comm.Get_group()
        merged = _merge(inter, inter.size > inter.remote_size)
        context.low_group = (
            merged.rank < inter.size if inter.size == inter.remote_size else inter.size < inter.remote_size
        )
        context.localcomm = _create(merged, group).handle
        group.Free()
        merged.Free()
    ctypes.memmove(address := _malloc(ctypes.sizeof(context)), ctypes.byref(context), ctypes.sizeof(context))
    comm.Set_attr(keyval, address)


def _keyval() -> int | None:
    """mpi4py does not tell its key, and takes a new one inside MPI_Finalize. So it is read off a trial communicator."""
    with _lock:
        if (trial := _trial()) is None:
            return None
        duplicate, tag = MPI._commctx_intra(trial)
        if duplicate.handle not in _keyvals:
            _keyvals[duplicate.handle] = _find_keyval(trial, duplicate, tag + 1)
        return _keyvals[duplicate.handle]


@functools.cache
def _trial() -> MPI.Intracomm | None:
    """None if reductions make no duplicate, as without mpi4py.rc.fast_reduce."""
    trial = MPI.Intracomm(MPI.Intracomm(MPI.COMM_SELF).Split())
    trial.Set_errhandler(MPI.ERRORS_RETURN)
    REDUCTIONS["allreduce"](trial, 0)
    _, earlier_uses = MPI._commctx_intra(trial)
    return trial if earlier_uses else None


def _find_keyval(trial: MPI.Comm, duplicate: MPI.Comm, tag: int) -> int | None:
    expected = bytes(_Commctx(duplicate.handle, MPI.COMM_NULL.handle, tag, -1))
    MPI.Comm.Free_keyval(near := MPI.Comm.Create_keyval())
    for distance in range(1, _KEYVAL_DISTANCE):
        for keyval in near - distance, near + distance:
            # Predefined attributes, which need not be addresses, are on both.
            address = _attribute(trial, keyval)
            if address and not _attribute(duplicate, keyval) and ctypes.string_at(address, len(expected)) == expected:
                return keyval
    count_fallback("allreduce", "request", "this mpi4py's first lowercase reduction holds requests up", trouble=True)
    return None


def _attribute(comm: MPI.Comm, keyval: int) -> Any:
    try:
        return comm.Get_attr(keyval)
    except MPI.Exception:
        return None


def _preparing(native: Callable[..., Any], has_root: bool) -> Callable[..., Any]:
    # A finalizer may run when this module's names are gone.
    pool = threads

    def rooted(self: MPI.Comm, sendobj: Any, op: Any = MPI.SUM, root: int = 0) -> Any:
        if pool.busy:
            prepare(self)
        return native(self, sendobj, op, root)

    def rootless(self: MPI.Comm, sendobj: Any, op: Any = MPI.SUM) -> Any:
        if pool.busy:
            prepare(self)
        return native(self, sendobj, op)

    return functools.wraps(native)(rooted if has_root else rootless)


# A plain communicator's reduction holds our threads up just the same.
for _name, _native in REDUCTIONS.items():
    amend(MPI.Comm if hasattr(MPI.Comm, _name) else MPI.Intracomm, _name, _preparing(_native, _name == "reduce"))
