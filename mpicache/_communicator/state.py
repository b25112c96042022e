"""A communicator's engine lives in an MPI attribute: every wrapper of it finds the same one, and MPI says
when it is freed."""

import threading

from mpi4py import MPI

from .._memory.pools import Pools
from .._params import Settings
from .._transport import setup
from .._transport.context import Local
from .._transport.engine import Engine
from .._transport.vigil import Vigil

_keyvals: list[int] = []
"""For the engine, and for the vigil, which a communicator has from its first collective of any kind."""
_lock = threading.Lock()


def existing_engine(comm: MPI.Comm) -> Engine | None:
    engine = comm.Get_attr(_keyvals[0]) if _keyvals else None
    return engine if isinstance(engine, Engine) else None


def vigil_of(comm: MPI.Comm) -> Vigil:
    with _lock:
        if not _keyvals:
            _keyvals.extend([MPI.Comm.Create_keyval(delete_fn=_freed) for _ in range(2)])
        vigil = comm.Get_attr(_keyvals[1])
        if not isinstance(vigil, Vigil):
            comm.Set_attr(_keyvals[1], vigil := Vigil(comm))
    return vigil


def engine_of(comm: MPI.Comm, settings: Settings | None = None, label: str = "wrap") -> Engine:
    """Collective the first time, which is also the only time that `settings` count. They get caches of their own."""
    engine = existing_engine(comm)
    if engine is None:
        local = Local(settings, Pools(settings)) if settings else None
        engine = setup.start(MPI.Intracomm(comm), vigil_of(comm), label, local)
        comm.Set_attr(_keyvals[0], engine)
    return engine


def _freed(comm: MPI.Comm, keyval: int, value: Engine | Vigil) -> None:
    # The predefined communicators go only in MPI_Finalize, when no call of ours is safe or needed.
    if comm == MPI.COMM_WORLD or comm == MPI.COMM_SELF or MPI.Is_finalized():
        return
    if isinstance(value, Vigil):
        value.close()
        return
    value.drain()
    with value.vigil.during("Free"):
        value.close()
