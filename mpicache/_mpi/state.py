"""What all the Python objects for one communicator share.

It lives in an MPI attribute, so every wrapper finds the same state, and MPI tells us if C code frees the communicator.
"""

import functools
import threading
from collections.abc import Callable

from mpi4py import MPI

from .._control.monitor import Monitor
from .._engine import setup
from .._engine.engine import Engine
from .._memory.pools import Pools
from .._params import Settings
from .._runtime import world
from .._transports.context import Local
from .finalizers import names_are_gone
from .patches import amend


class State:
    """A communicator has one from its first collective of any kind."""

    def __init__(self, comm: MPI.Comm) -> None:
        self.monitor = Monitor(comm)
        self.engine: Engine | None = None
        self.early_calls = 0
        """Nonblocking collectives that have had to do without set-up. The next Barrier then makes it."""

    def close(self) -> None:
        engine, self.engine = self.engine, None
        if engine:
            engine.drain()
            with self.monitor.during("Free"):
                engine.close()
        self.monitor.close()


_PREDEFINED = (MPI.COMM_WORLD.handle, MPI.COMM_SELF.handle)
_of_predefined: dict[int, State] = {}
"""They go only in MPI_Finalize, when no call of ours is safe or needed, so they have no attribute."""
_keyval: int | None = None
_lock = threading.Lock()


def _find(comm: MPI.Comm) -> State | None:
    if (handle := comm.handle) in _PREDEFINED:
        return _of_predefined.get(handle)
    state = None if _keyval is None else comm.Get_attr(_keyval)
    return state if isinstance(state, State) else None


def state_of(comm: MPI.Comm) -> State:
    global _keyval
    with _lock:
        if state := _find(comm):
            return state
        world.keep_library_open()
        state = State(comm)
        if comm.handle in _PREDEFINED:
            _of_predefined[comm.handle] = state
        else:
            if _keyval is None:
                _keyval = MPI.Comm.Create_keyval(delete_fn=_deleted)
            comm.Set_attr(_keyval, state)
    return state


def existing_engine(comm: MPI.Comm) -> Engine | None:
    state = _find(comm)
    return state.engine if state else None


def engine_of(comm: MPI.Comm, settings: Settings | None = None, label: str = "wrap") -> Engine:
    """Collective the first time, which is also the only time that `settings` count. They get caches of their own."""
    state = state_of(comm)
    if state.engine is None:
        local = Local(settings, Pools(settings)) if settings else None
        state.engine = setup.start(MPI.Intracomm(comm), state.monitor, label, local)
        state.early_calls = 0
    return state.engine


@functools.cache
def set_up_in_plain_barriers() -> None:
    """Once a Barrier is to set a communicator up, it must do so on all ranks, whichever object each one calls."""
    for name in "Barrier", "barrier":
        amend(MPI.Comm, name, _setting_up(getattr(MPI.Comm, name)))


def _setting_up(native: Callable[[MPI.Comm], None]) -> Callable[[MPI.Comm], None]:
    is_gone = names_are_gone

    @functools.wraps(native)
    def barrier(self: MPI.Comm) -> None:
        if not is_gone() and (state := _find(self)) and state.early_calls:
            engine_of(self, label="Barrier")
        native(self)

    return barrier


def _deleted(comm: MPI.Comm, keyval: int, state: State) -> None:
    if not MPI.Is_finalized():
        state.close()


def _closing_first(native: Callable[[MPI.Comm], None]) -> Callable[[MPI.Comm], None]:
    """While MPICH deletes a communicator's attributes, its list of them still has the deleted ones. mpi4py reads that
    list before each delete callback, and can crash in any but the first. So ours is gone by then."""
    is_gone = names_are_gone

    @functools.wraps(native)
    def free(self: MPI.Comm) -> None:
        if not is_gone() and _keyval is not None and self and self.handle not in _PREDEFINED and (state := _find(self)):
            state.close()
            self.Delete_attr(_keyval)
        native(self)

    return free


for _name in "Free", "Disconnect":
    amend(MPI.Comm, _name, _closing_first(getattr(MPI.Comm, _name)))
