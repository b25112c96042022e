"""A communicator's engine lives in an MPI attribute: every wrapper of it finds the same one, and MPI says
when it is freed."""

import threading

from mpi4py import MPI

from .._memory.pools import Pools
from .._params import Settings
from .._transport import setup
from .._transport.context import Local
from .._transport.engine import Engine

_keyval: int | None = None
_lock = threading.Lock()


def existing_engine(comm: MPI.Comm) -> Engine | None:
    engine = None if _keyval is None else comm.Get_attr(_keyval)
    return engine if isinstance(engine, Engine) else None


def engine_of(comm: MPI.Comm, settings: Settings | None = None) -> Engine:
    """Collective the first time, which is also the only time that `settings` count. They get caches of their own."""
    global _keyval
    with _lock:
        if _keyval is None:
            _keyval = MPI.Comm.Create_keyval(delete_fn=_freed)
    engine = existing_engine(comm)
    if engine is None:
        engine = setup.start(MPI.Intracomm(comm), Local(settings, Pools(settings)) if settings else None)
        comm.Set_attr(_keyval, engine)
    return engine


def _freed(comm: MPI.Comm, keyval: int, engine: Engine) -> None:
    # The predefined communicators go only in MPI_Finalize, when no call of ours is safe or needed.
    if comm != MPI.COMM_WORLD and comm != MPI.COMM_SELF and not MPI.Is_finalized():
        engine.close()
