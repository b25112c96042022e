"""Persistent collectives. Ranks may start theirs in different orders, so each needs a matching of its own."""

import dataclasses
from typing import Protocol

from mpi4py import MPI

from .._stats import count_call, count_fallback
from . import idups, library, setup, whole
from .call import Call
from .context import Local
from .engine import Engine
from .operations import Operation, Watched
from .vigil import Vigil

_MAX_PLANNED = 256  # Each takes two context ids or four, of which MPICH has 2,048.
_planned: set[Engine] = set()


class Restartable(Protocol):
    def start(self) -> MPI.Request | Operation: ...

    def free(self) -> None:
        """Waits for no other rank."""


def create(
    local: Local, comm: MPI.Comm, vigil: Vigil, engine: Engine | None, call: Call, info: MPI.Info, keep: object
) -> MPI.Prequest | Restartable:
    """Collective. `engine` is the communicator's, if it could take the call."""
    # The stream that is current now says nothing about a later start, and may not exist then. The default one does.
    # And NCCL's communicators are too large to have one for each request.
    transport = tuple(name for name in local.settings.transport if name != "nccl") or ("staged",)
    local = Local(dataclasses.replace(local.settings, sync_device=True, transport=transport), local.pools)
    for buffer in filter(None, (call.send, call.recv)):
        buffer.stream = 0
    planned = engine is not None and engine.defers(call) and _room_for_another(engine, call)
    if not planned:
        staged = whole.Whole(local, comm, call)
        try:
            request: MPI.Prequest = staged.post(library.persistent_name, info)
        except NotImplementedError:
            staged.close()
        except BaseException:
            staged.close()
            raise
        else:
            return _Native(staged, request, call, keep) if staged.has_an_end else request
    return _Replayed(local, idups.dup(comm, vigil, call.label), planned, call, keep)


def has_engine(source: object) -> bool:
    """If so, its runs are watched there."""
    return isinstance(source, _Replayed) and source._engine is not None


def _room_for_another(engine: Engine, call: Call) -> bool:
    """Collective."""
    crowded = f"{_MAX_PLANNED} persistent collectives have communicators of their own already: free some"
    if reason := engine.agree(call.label, crowded if len(_planned) >= _MAX_PLANNED else None):
        count_fallback(call.label, "direct", reason, trouble=not call.device.is_host)
    return not reason


class _Native:
    """The library's persistent request, on mirrors."""

    def __init__(self, staged: whole.Whole, request: MPI.Prequest, call: Call, keep: object) -> None:
        self._staged, self._request, self._call, self._keep = staged, request, call, keep

    def start(self) -> Operation:
        self._staged.wait_for_producers()
        self._staged.begin()
        self._request.Start()
        count_call(self._call.label, "staged", self._call.nbytes)
        return Watched([self._request], self._staged.end).watch(self._keep)

    def free(self) -> None:
        self._request.Free()
        self._staged.close()


class _Replayed:
    """The nonblocking form, on a communicator of its own."""

    def __init__(self, local: Local, comm: MPI.Comm, planned: bool, call: Call, keep: object) -> None:
        self._local, self._comm, self._call, self._keep = local, comm, call, keep
        self._engine = setup.start(MPI.Intracomm(comm), Vigil(comm), call.label, local) if planned else None
        if self._engine:
            _planned.add(self._engine)

    def start(self) -> MPI.Request | Operation:
        if self._engine:
            return self._engine.start(self._call, self._keep, self._engine.return_scratch)
        return whole.start(self._local, self._comm, self._call, self._keep)

    def free(self) -> None:
        if self._engine:
            _planned.remove(self._engine)
            self._engine.close()
        MPI.Comm.Free(self._comm)


class ReplayedBarrier:
    def __init__(self, comm: MPI.Comm, vigil: Vigil) -> None:
        self._comm = idups.dup(MPI.Comm(comm), vigil, "Barrier_init")
        self.start, self.free = self._comm.Ibarrier, self._comm.Free
