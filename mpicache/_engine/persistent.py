"""Persistent collectives. Ranks may start theirs in different orders, so each needs a matching of its own."""

import contextlib
import dataclasses
from typing import Protocol

from mpi4py import MPI

from .._calls.call import Call
from .._control import idups
from .._control.monitor import Monitor
from .._diagnostics.counters import count_call, count_fallback
from .._transports import library
from .._transports.context import Local
from .._transports.staged import single_shot
from . import setup
from .engine import Engine
from .tasks import Operation, Watched

_MAX_PLANNED = 256  # Each takes two context ids or four, of which MPICH has 2,048.
_planned: set[Engine] = set()


class Restartable(Protocol):
    def start(self, keep: object, /) -> MPI.Request | Operation:
        """`keep` owns the buffers."""

    def free(self) -> None:
        """Waits for no other rank."""


def create(
    local: Local, comm: MPI.Comm, monitor: Monitor, engine: Engine | None, call: Call, info: MPI.Info
) -> MPI.Prequest | Restartable:
    """Collective. `engine` is the communicator's, if it could take the call."""
    # The stream that is current now says nothing about a later start, and may not exist then. The default one does.
    # And NCCL's communicators are too large to have one for each request.
    transport = tuple(name for name in local.settings.transport if name != "nccl") or ("staged",)
    local = Local(dataclasses.replace(local.settings, sync_device=True, transport=transport), local.pools)
    buffers = list(filter(None, (call.send, call.recv)))
    names_stream = any(buffer.stream for buffer in buffers)
    for buffer in buffers:
        buffer.stream = 0
    planned = engine is not None and engine.defers(call) and _room_for_another(engine, call)
    if not planned and library.has_persistent_collectives():
        staged = single_shot.Whole(local, comm, call)
        try:
            request: MPI.Prequest = staged.post(library.persistent_name, info)
        except NotImplementedError:
            staged.close()
        except BaseException:
            staged.close()
            raise
        else:
            return _Native(staged, request, call) if staged.has_an_end or names_stream else request
    return _Replayed(local, _duplicate(comm, monitor, call.label), planned, call)


def barrier(comm: MPI.Comm, monitor: Monitor, info: MPI.Info) -> MPI.Prequest | Restartable:
    """Collective."""
    if library.has_persistent_collectives():
        with contextlib.suppress(NotImplementedError):
            request: MPI.Prequest = library.method("Barrier_init")(comm, info)
            return request
    return _ReplayedBarrier(_duplicate(comm, monitor, "Barrier_init"))


def _duplicate(comm: MPI.Comm, monitor: Monitor, label: str) -> MPI.Comm:
    """Collective. As Dup, but without running the copy callbacks of the user's attributes."""
    idups.finish(comm, monitor, label)
    if comm.is_inter:
        return MPI.Intercomm(comm).Split(0, comm.rank)
    # Open MPI runs them for a new topology too, so that is made from the plain one.
    plain = MPI.Intracomm(MPI.Intracomm(comm).Split(0, comm.rank))
    shaped: MPI.Comm
    if comm.topology == MPI.CART:
        shaped = plain.Create_cart(*MPI.Cartcomm(comm).Get_topo()[:2])  # type: ignore[arg-type]
    elif comm.topology == MPI.GRAPH:
        shaped = plain.Create_graph(*MPI.Graphcomm(comm).Get_topo())
    elif comm.topology == MPI.DIST_GRAPH:
        shaped = plain.Create_dist_graph_adjacent(*MPI.Distgraphcomm(comm).inoutedges)
    else:
        return plain
    plain.Free()
    return shaped


def has_engine(source: object) -> bool:
    """If so, its runs are watched there."""
    return isinstance(source, _Replayed) and source._engine is not None


def runs_operations(source: object) -> bool:
    """Whether it is a collective that work of ours has to finish."""
    return isinstance(source, _Native) or has_engine(source)


def _room_for_another(engine: Engine, call: Call) -> bool:
    """Collective."""
    crowded = f"{_MAX_PLANNED} persistent collectives have communicators of their own already: free some"
    if reason := engine.agree(call.label, crowded if len(_planned) >= _MAX_PLANNED else None):
        count_fallback(call.label, "direct", reason, trouble=not call.device.is_host)
    return not reason


class _Native:
    """The library's persistent request, on mirrors."""

    def __init__(self, staged: single_shot.Whole, request: MPI.Prequest, call: Call) -> None:
        self._staged, self._request, self._call = staged, request, call

    def start(self, keep: object) -> Operation:
        self._staged.wait_for_producers()
        self._staged.begin()
        self._request.Start()
        count_call(self._call.label, single_shot.transport(self._call), self._call.nbytes)
        return Watched([self._request], self._staged.end).watch(keep)

    def free(self) -> None:
        self._request.Free()
        self._staged.close()


class _Replayed:
    """The nonblocking form, on a communicator of its own."""

    def __init__(self, local: Local, comm: MPI.Comm, planned: bool, call: Call) -> None:
        self._local, self._comm, self._call = local, comm, call
        self._engine = setup.start(MPI.Intracomm(comm), Monitor(comm), call.label, local) if planned else None
        if self._engine:
            _planned.add(self._engine)

    def start(self, keep: object) -> MPI.Request | Operation:
        if self._engine:
            return self._engine.start(self._call, keep, self._engine.return_scratch)
        return single_shot.start(self._local, self._comm, self._call, keep)

    def free(self) -> None:
        if self._engine:
            _planned.remove(self._engine)
            self._engine.close()
        MPI.Comm.Free(self._comm)


class _ReplayedBarrier:
    def __init__(self, comm: MPI.Comm) -> None:
        self._comm, self.free = comm, comm.Free

    def start(self, keep: object) -> MPI.Request:
        return self._comm.Ibarrier()
