"""Persistent collectives. Ranks may start theirs in different orders, so each needs a matching of its own."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

from mpi4py import MPI

from .._calls.call import Call
from .._calls.kinds import PERSISTENT
from .._control import idups
from .._diagnostics.counters import count_call, count_fallback
from .._transports import library
from .._transports.context import Local
from .._transports.staged import single_shot
from . import polling, producers
from .engine import Engine
from .polling import PolledTask
from .task import Task

_MAX_PLANNED = 256  # Each takes two context ids or four, of which MPICH has 2,048.
_planned: set[Engine] = set()


class Restartable(Protocol):
    """What a persistent request of ours starts again and again."""

    runs_tasks: bool
    """It is a collective that a thread of ours may have to finish."""
    is_recorded: bool
    """Its runs enter the flight recorder by themselves."""

    def start(self, keep: Sequence[object], /) -> MPI.Request | Task:
        """`keep` owns the buffers."""

    def free(self) -> None:
        """Waits for no other rank."""


def create(engine: Engine, call: Call, info: MPI.Info) -> MPI.Prequest | Restartable:
    """Collective. What stands behind the request of a call such as Allreduce_init."""
    call.retain()
    # The stream that is current now says nothing about a later start, and may not exist then. The default one does.
    # And NCCL's communicators are too large to have one for each request.
    transport = tuple(name for name in engine.local.settings.transport if name != "nccl") or ("staged",)
    local = Local(dataclasses.replace(engine.local.settings, sync_device=True, transport=transport), engine.local.pools)
    names_stream = any(buffer.stream for buffer in call.buffers)
    for buffer in call.buffers:
        buffer.stream = 0
    in_channel = engine.starts_in_channel(call.kind) and engine.first_error(call.label, _why_not_native(engine, call))
    planned = (in_channel or engine.defers(call)) and _room_for_another(engine, call)
    if not planned and library.has_persistent_collectives():
        shot = single_shot.SingleShot(local, engine.comm, call)
        try:
            request: MPI.Prequest = shot.post(PERSISTENT, info)
        except NotImplementedError:
            shot.close()
        except BaseException:
            shot.close()
            raise
        else:
            return InLibrary(shot, request, call) if shot.has_an_end or names_stream else request
    comm = _duplicate(engine, call.label)
    return (
        _Planned(local, comm, call) if planned else _Replayed(comm, lambda keep: polling.post(local, comm, call, keep))
    )


def barrier(engine: Engine, info: MPI.Info) -> MPI.Prequest | Restartable:
    """Collective. What stands behind the request of Barrier_init."""
    if library.has_persistent_collectives():
        with contextlib.suppress(NotImplementedError):
            return engine.comm.Barrier_init(info)
    comm = _duplicate(engine, "Barrier_init")
    return _Replayed(comm, lambda _: comm.Ibarrier())


def _why_not_native(engine: Engine, call: Call) -> str | None:
    """Why this rank needs messages of ours for a call. On the host the library's own request is quicker."""
    if not call.device.is_host:
        return "its arrays are on a GPU"
    # Open MPI swaps their blocks.
    sources = (
        [rank for _, rank in engine.channels.neighbors[0] if rank >= 0]
        if engine.channels and call.kind.neighbors
        else []
    )
    return "two of its neighbours are one rank" if len(set(sources)) < len(sources) else None


def _duplicate(engine: Engine, label: str) -> MPI.Comm:
    """Collective. As Dup, but without running the copy callbacks of the user's attributes."""
    idups.finish(comm := engine.comm, engine.monitor, label)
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


def _room_for_another(engine: Engine, call: Call) -> bool:
    """Collective. Whether every rank can give one more persistent collective an engine of its own."""
    crowded = f"{_MAX_PLANNED} persistent collectives have communicators of their own already: free some"
    if reason := engine.first_error(call.label, crowded if len(_planned) >= _MAX_PLANNED else None):
        count_fallback(call.label, "direct", reason, trouble=not call.device.is_host)
    return not reason


class InLibrary:
    """The library's persistent request, on bounce buffers."""

    runs_tasks, is_recorded = True, False

    def __init__(self, shot: single_shot.SingleShot, request: MPI.Prequest, call: Call) -> None:
        self._shot, self._request, self._call = shot, request, call

    def start(self, keep: Sequence[object]) -> Task:
        call = self._call
        producers.wait_for(call.send, call.recv, whole_device=True)
        self._shot.begin()
        self._request.Start()
        count_call(call.label, single_shot.transport(call), call.nbytes)
        return PolledTask([self._request], self._shot.end).watch(keep)

    def free(self) -> None:
        self._request.Free()
        self._shot.close()


class _Replayed:
    """The library's nonblocking form, on a communicator of its own."""

    runs_tasks = is_recorded = False

    def __init__(self, comm: MPI.Comm, post: Callable[[Sequence[object]], MPI.Request | Task]) -> None:
        self.start, self.free = post, comm.Free


class _Planned:
    """A nonblocking call of an engine, on a communicator of its own."""

    runs_tasks = is_recorded = True

    def __init__(self, local: Local, comm: MPI.Comm, call: Call) -> None:
        self._engine, self._call = Engine(comm), call
        self._plans = self._engine.set_up(call.label, local).context.plans
        _planned.add(self._engine)

    def start(self, keep: Sequence[object]) -> MPI.Request | Task:
        # With no scratch lent, `free` waits for nobody.
        return self._engine.submit(self._call, keep, self._plans.take_back_loans)

    def free(self) -> None:
        _planned.remove(self._engine)
        self._engine.close()
        self._engine.comm.Free()
