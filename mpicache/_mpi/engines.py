"""Finding the engine of a communicator.

It lives in an MPI attribute, so every wrapper finds the same one, and MPI tells us if C code frees the communicator.
"""

import functools
import threading
from collections.abc import Callable

from mpi4py import MPI

from .._engine.engine import Engine
from .._runtime import world
from .finalizers import names_are_gone

_PREDEFINED = (MPI.COMM_WORLD.handle, MPI.COMM_SELF.handle)
_of_predefined: dict[int, Engine] = {}
"""They go only in MPI_Finalize, when no call of ours is safe or needed, so they have no attribute."""
_keyval: int | None = None
_lock = threading.Lock()


def find(comm: MPI.Comm) -> Engine | None:
    if (handle := comm.handle) in _PREDEFINED:
        return _of_predefined.get(handle)
    engine = None if _keyval is None else comm.Get_attr(_keyval)
    return engine if isinstance(engine, Engine) else None


def engine_of(comm: MPI.Comm) -> Engine:
    """A communicator gets one at its first collective of any kind. That is not collective, as set-up is."""
    global _keyval
    with _lock:
        if engine := find(comm):
            return engine
        world.keep_library_open()
        engine = Engine(comm)
        if comm.handle in _PREDEFINED:
            _of_predefined[comm.handle] = engine
        else:
            if _keyval is None:
                _keyval = MPI.Comm.Create_keyval(delete_fn=_deleted)
            comm.Set_attr(_keyval, engine)
    return engine


def _deleted(comm: MPI.Comm, keyval: int, engine: Engine) -> None:
    if not MPI.Is_finalized():
        engine.close()


def setting_up(native: Callable[[MPI.Comm], None]) -> Callable[[MPI.Comm], None]:
    """A Barrier that sets its communicator up, if nonblocking calls have had to do without."""
    is_gone = names_are_gone

    @functools.wraps(native)
    def barrier(self: MPI.Comm) -> None:
        if not is_gone() and (engine := find(self)) and engine.early_calls:
            engine.set_up("Barrier")
        native(self)

    return barrier


def closing_first(native: Callable[[MPI.Comm], None]) -> Callable[[MPI.Comm], None]:
    """A Free that closes the engine and deletes its attribute first."""
    is_gone = names_are_gone

    @functools.wraps(native)
    def free(self: MPI.Comm) -> None:
        if not is_gone() and _keyval is not None and self and self.handle not in _PREDEFINED and (engine := find(self)):
            engine.close()
            self.Delete_attr(_keyval)
        native(self)

    return free
