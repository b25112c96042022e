"""The wrapped communicators: real subclasses of mpi4py's, which stay wrapped when others are made from them."""

import copyreg
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar, cast

from mpi4py import MPI

from .._control import consistency, idups
from .._engine.engine import Engine
from . import requests
from .collectives import Collectives, add_collectives
from .lowercase import objects
from .many import Many
from .point_to_point import PointToPoint

_C = TypeVar("_C", bound=MPI.Comm | MPI.File | MPI.Win)

# A communicator that only ever gets nonblocking calls has no later chance to be set up. But set-up takes several
# times as long as making one, and one of the library's limited context ids, so only the first few get it at birth.
_CHILDREN_SET_UP_AT_BIRTH = 8
# Later ones are mostly made in a loop, for a call or two. Those calls are over sooner than set-up would be.
_CALLS_WITHOUT_SET_UP = 3


class Comm(Collectives, PointToPoint, objects.Objects):
    """The methods that all kinds of wrapped communicator have."""

    if not TYPE_CHECKING:
        # That of MPI.Cartcomm and the like, which would be inherited, refuses a class whose first base is another.
        __new__ = MPI.Comm.__new__

    def free(self) -> None:
        """Free the communicator, unless it is null or predefined."""
        # mpi4py spares its own objects for the predefined ones, but would clear a copy's handle.
        if self != MPI.COMM_WORLD and self != MPI.COMM_SELF:
            super().free()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # Pickle looks a reducer up by the exact class, and a program knows only mpi4py's.
        theirs = next((theirs for theirs, ours in WRAPPERS.items() if ours is type(self)), type(self))
        reduce: Any = copyreg.dispatch_table.get(theirs)
        return reduce(self) if reduce else self.__reduce__()

    def __reduce__(self) -> str | tuple[Any, ...]:
        for name in PREDEFINED:
            if self == PREDEFINED[name]:
                return predefined, (name,)
        return super().__reduce__()


class Intracomm(Comm, Many, MPI.Intracomm):
    """An mpi4py communicator whose methods take device arrays."""

    scan, exscan = objects.scan, objects.exscan


class Intercomm(Comm, MPI.Intercomm):
    """An intercommunicator whose methods take device arrays. The MPI library gets every call whole."""


class Topocomm(Intracomm, MPI.Topocomm):
    """A wrapped communicator that has the neighborhood collectives."""

    neighbor_allgather, neighbor_alltoall = objects.neighbor_allgather, objects.neighbor_alltoall


class Cartcomm(Topocomm, MPI.Cartcomm):
    """A wrapped communicator with a Cartesian topology."""


class Graphcomm(Topocomm, MPI.Graphcomm):
    """A wrapped communicator with a graph topology."""


class Distgraphcomm(Topocomm, MPI.Distgraphcomm):
    """A wrapped communicator with a distributed graph topology."""


PREDEFINED = {"COMM_WORLD": Intracomm(MPI.COMM_WORLD), "COMM_SELF": Intracomm(MPI.COMM_SELF)}

# The most derived of mpi4py's classes come first.
WRAPPERS: dict[type, type[Comm]] = {
    MPI.Cartcomm: Cartcomm,
    MPI.Graphcomm: Graphcomm,
    MPI.Distgraphcomm: Distgraphcomm,
    MPI.Topocomm: Topocomm,
    MPI.Intracomm: Intracomm,
    MPI.Intercomm: Intercomm,
}


def predefined(name: str) -> Intracomm:
    return PREDEFINED[name]


def wrapper(comm: MPI.Comm) -> Comm:
    if isinstance(comm, Comm):
        return comm
    for theirs, ours in WRAPPERS.items():
        if isinstance(comm, theirs):
            return ours(comm)
    return Intercomm(comm) if comm and comm.is_inter else Intracomm(comm)


def wrap(comm: _C) -> _C:
    """Return a communicator for the same ranks and context as `comm` that takes device arrays.

    Collective over `comm`. The two share one MPI handle: free one of them, not both.
    A file or a window is returned as it is, since all of them take device arrays once this function is imported.
    """
    if isinstance(comm, MPI.File | MPI.Win):
        return comm
    if not isinstance(comm, MPI.Comm):
        raise TypeError(f"wrap takes an mpi4py communicator, file or window, not {type(comm).__name__}")
    wrapped = wrapper(comm)
    if wrapped and isinstance(wrapped, Intracomm):
        wrapped._open_engine().set_up("wrap")
    return cast(_C, wrapped)


def _staying_wrapped(method: Callable[..., MPI.Comm], all_take_part: bool) -> Callable[..., Comm]:
    @functools.wraps(method)
    def derive(self: Comm, *arguments: Any, **keywords: Any) -> Comm:
        if all_take_part:
            idups.finish(self, self._engine.monitor, method.__name__)
        with self._recorded(method.__name__):
            child = wrapper(method(self, *arguments, **keywords))
        if isinstance(self, Intracomm):
            _set_up_in_time(self._open_engine(), child, method.__name__, all_take_part)
        return child

    return derive


def _set_up_in_time(parent: Engine, child: Comm, label: str, all_take_part: bool) -> None:
    """Set up a new communicator and the one that it was made from, unless they look short-lived."""
    if all_take_part:
        parent.children += 1
        if not (parent.may_put_off_set_up() and parent.put_off_set_up(label, consistency.signature(label))):
            parent.set_up(label)
    if parent.children > _CHILDREN_SET_UP_AT_BIRTH or (all_take_part and parent.planner is None):
        child._spare_calls = _CALLS_WITHOUT_SET_UP
    elif child and all_take_part:
        child._engine.set_up(label)


def noting_idup(method: Callable[..., tuple[MPI.Comm, MPI.Request]]) -> Callable[..., tuple[MPI.Comm, MPI.Request]]:
    """An Idup that notes its request. It keeps the class by itself."""
    is_finalizing = sys.is_finalizing

    @functools.wraps(method)
    def idup(self: MPI.Comm, *arguments: Any, **keywords: Any) -> tuple[MPI.Comm, MPI.Request]:
        child, request = method(self, *arguments, **keywords)
        # A finalizer may run when this module's names are gone.
        if is_finalizing():
            return child, request
        if isinstance(self, Comm):
            request = requests.started(request, None, (method.__name__, self._engine.monitor))
        idups.note(request, self)
        return child, request

    return idup


add_collectives(Intracomm, MPI.Intracomm)
add_collectives(Topocomm, MPI.Topocomm)

CONSTRUCTORS: list[str] = []
"""Those that all ranks of an intracommunicator call."""

# Spawn, Accept and Connect are left alone, as the other side may not be ours.
for _ours, _all_take_part, _names in (
    (Comm, True, "Dup Dup_with_info Clone Split Split_type Create"),
    (Intracomm, True, "Create_cart Create_graph Create_dist_graph Create_dist_graph_adjacent"),
    (Cartcomm, True, "Sub"),
    (Comm, False, "Shrink"),
    (Intracomm, False, "Create_group Create_intercomm"),
    (Intercomm, False, "Merge"),
):
    for _name in _names.split():
        setattr(_ours, _name, _staying_wrapped(getattr(_ours, _name), _all_take_part))
        CONSTRUCTORS += [_name] * _all_take_part
