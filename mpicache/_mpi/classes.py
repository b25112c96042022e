"""The wrapped communicators: real subclasses of mpi4py's, which stay wrapped when others are made from them."""

import copyreg
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar, cast

from mpi4py import MPI

from .._control import idups
from . import objects, requests
from .base import PLANNED
from .collectives import Collectives, add_collectives
from .many import Many
from .patches import amend
from .point_to_point import PointToPoint

_C = TypeVar("_C", bound=MPI.Comm)

# A communicator that only ever gets nonblocking calls has no later chance to be set up. But set-up takes several
# times as long as making one, and one of the library's limited context ids, so only the first few get it at birth.
_CHILDREN_SET_UP_AT_BIRTH = 8


class Comm(Collectives, PointToPoint, objects.Objects):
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

    _planned = PLANNED
    scan, exscan = objects.scan, objects.exscan


class Intercomm(Comm, MPI.Intercomm):
    pass


class Topocomm(Intracomm, MPI.Topocomm):
    neighbor_allgather, neighbor_alltoall = objects.neighbor_allgather, objects.neighbor_alltoall


class Cartcomm(Topocomm, MPI.Cartcomm):
    pass


class Graphcomm(Topocomm, MPI.Graphcomm):
    pass


class Distgraphcomm(Topocomm, MPI.Distgraphcomm):
    pass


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
    """
    if not isinstance(comm, MPI.Comm):
        raise TypeError(f"wrap takes an mpi4py communicator, not {type(comm).__name__}")
    wrapped = wrapper(comm)
    if wrapped and isinstance(wrapped, Intracomm):
        wrapped._attach()
    return cast(_C, wrapped)


def _staying_wrapped(method: Callable[..., MPI.Comm], all_take_part: bool) -> Callable[..., Comm]:
    @functools.wraps(method)
    def derive(self: Comm, *arguments: Any, **keywords: Any) -> Comm:
        if all_take_part:
            idups.finish(self, self._monitor, method.__name__)
        with self._noted(method.__name__):
            child = wrapper(method(self, *arguments, **keywords))
        if all_take_part and isinstance(self, Intracomm):
            engine = self._set_up(method.__name__)
            engine.children += 1
            if child and engine.children <= _CHILDREN_SET_UP_AT_BIRTH:
                child._attach(method.__name__)
        return child

    return derive


def _noting(method: Callable[..., tuple[MPI.Comm, MPI.Request]]) -> Callable[..., tuple[MPI.Comm, MPI.Request]]:
    is_finalizing = sys.is_finalizing

    @functools.wraps(method)
    def idup(self: MPI.Comm, *arguments: Any, **keywords: Any) -> tuple[MPI.Comm, MPI.Request]:
        child, request = method(self, *arguments, **keywords)
        # A finalizer may run when this module's names are gone.
        if is_finalizing():
            return child, request
        if isinstance(self, Comm):
            request = requests.started(request, None, (method.__name__, self._monitor))
        idups.note(request, self)
        return child, request

    return idup


add_collectives(Intracomm, MPI.Intracomm)
add_collectives(Topocomm, MPI.Topocomm)

CONSTRUCTORS: list[str] = []
"""Those that all ranks of an intracommunicator call."""

for _name in "Idup", "Idup_with_info":
    # These keep the class by themselves. Those of plain communicators are noted too, as they may be wrapped later.
    amend(MPI.Comm, _name, _noting(getattr(MPI.Comm, _name)))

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
