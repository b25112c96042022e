"""The places in which mpi4py waits for other ranks while it holds the interpreter's lock.

They are the duplicate communicator that it makes for a first lowercase reduction or for pkl5, and the counts of a
Reduce_scatter that gives none. A thread of ours may need the lock before those ranks can come. So while one is at work
we make the same MPI calls without it, and hand mpi4py the result. A rank that leaves them to mpi4py sees no difference.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from ..._calls import describe
from ..._diagnostics.counters import count_fallback
from ..._runtime import threads, world

_Handle = ctypes.c_uint32 if MPI._sizeof(MPI.Comm) == 4 else ctypes.c_size_t
_KEYVAL_DISTANCE = 2048  # Libraries number their keys in sequence.
_malloc = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("malloc", ctypes.CDLL(None)))
_dup, _merge, _create = MPI.Comm.Dup, MPI.Intercomm.Merge, MPI.Comm.Create
_commctx_intra = MPI._commctx_intra
_lock = threading.Lock()
_keyvals: dict[int, int | None] = {}

REDUCTIONS = {name: getattr(MPI.Intracomm, name) for name in ("reduce", "allreduce", "scan", "exscan")}
"""mpi4py's own."""


class _Commctx(ctypes.Structure):
    """mpi4py's PyMPI_Commctx, which it frees with the communicator."""

    _fields_ = (("dupcomm", _Handle), ("localcomm", _Handle), ("tag", ctypes.c_int), ("low_group", ctypes.c_int))


def prepare(comm: MPI.Comm, for_reduction: bool = True) -> None:
    """Make mpi4py's duplicate without the GIL, unless it has one. It is collective with the other ranks' call."""
    if not comm or (for_reduction and not _trial()[1]):
        return
    if (keyval := _keyval()) is None or comm.Get_attr(keyval) is not None:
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
    """mpi4py's key, read off a trial communicator: it does not tell it, and takes a new one inside MPI_Finalize."""
    with _lock:
        duplicate, tag = _commctx_intra(trial := _trial()[0])
        if duplicate.handle not in _keyvals:
            _keyvals[duplicate.handle] = _find_keyval(trial, duplicate, tag + 1)
        return _keyvals[duplicate.handle]


@functools.cache
def _trial() -> tuple[MPI.Intracomm, bool]:
    """A communicator to try on, and whether reductions make a duplicate: without mpi4py.rc.fast_reduce they do not."""
    trial = world.private_self()
    REDUCTIONS["allreduce"](trial, 0)
    _, earlier_uses = _commctx_intra(trial)
    return trial, bool(earlier_uses)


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


# These keep `threads` in their closures, as a finalizer may run when this module's names are gone.
def preparing_rooted(native: Callable[..., Any], pool: Any = threads) -> Callable[..., Any]:
    @functools.wraps(native)
    def reduce(self: MPI.Comm, sendobj: Any, op: Any = MPI.SUM, root: int = 0) -> Any:
        if pool.busy or pool.rings:
            prepare(self)
        return native(self, sendobj, op, root)

    return reduce


def preparing(native: Callable[..., Any], pool: Any = threads) -> Callable[..., Any]:
    @functools.wraps(native)
    def reduce(self: MPI.Comm, sendobj: Any, op: Any = MPI.SUM) -> Any:
        if pool.busy or pool.rings:
            prepare(self)
        return native(self, sendobj, op)

    return reduce


def preparing_for_pkl5(native: Callable[[Any], Any], pool: Any = threads) -> Callable[[Any], Any]:
    @functools.wraps(native)
    def commctx(comm: MPI.Comm) -> Any:
        if pool.busy or pool.rings:
            prepare(comm, for_reduction=False)
        return native(comm)

    return commctx


def counting(native: Callable[..., Any], pool: Any = threads) -> Callable[..., Any]:
    @functools.wraps(native)
    def scatter(self: MPI.Comm, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, *rest: Any, **keywords: Any) -> Any:
        busy = pool.busy or pool.rings
        if recvcounts is None and busy and not (sendbuf is None or sendbuf is MPI.IN_PLACE or self.is_inter):
            recvcounts = np.empty(self.size, np.int64)
            MPI.Comm.Allgather(self, np.array(describe(recvbuf, True).count, np.int64), recvcounts)
        return native(self, sendbuf, recvbuf, recvcounts, *rest, **keywords)

    return scatter
