"""The kinds of collective and of message, as tables, and the forms in which a program calls them."""

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Pattern(enum.Enum):
    """Who sends what to whom. Kinds that differ only in their counts share one."""

    ALLREDUCE = enum.auto()
    REDUCE = enum.auto()
    BCAST = enum.auto()
    SCAN = enum.auto()
    EXSCAN = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    ALLGATHER = enum.auto()
    ALLTOALL = enum.auto()
    REDUCE_SCATTER = enum.auto()


class Form(enum.IntEnum):
    """How a call is started, and when it returns."""

    BLOCKING = enum.auto()
    STREAM_ORDERED = enum.auto()
    NONBLOCKING = enum.auto()
    PERSISTENT = enum.auto()


BLOCKING, STREAM_ORDERED, NONBLOCKING, PERSISTENT = Form
REQUESTS = (NONBLOCKING, PERSISTENT)
"""The forms that return a request."""


def _label(name: str, form: Form) -> str:
    return f"I{name.lower()}" if form is NONBLOCKING else f"{name}_init" if form is PERSISTENT else name


@dataclass(frozen=True, eq=False)
class Kind:
    """A collective on buffers, whatever its form."""

    name: str
    """That of mpi4py's blocking method."""
    pattern: Pattern
    reduces: bool = False
    rooted: bool = False
    elementwise: bool = False
    """Each buffer is one block, of the same size on every rank."""
    counted: bool = False
    """Each block has a count of its own, as in the v forms."""
    typed: bool = False
    """Each block has a datatype of its own too, as in the w forms."""
    uneven: bool = False
    """No rank knows how much the others pass."""
    neighbors: bool = False
    """A rank deals only with its neighbors in the topology."""
    on_objects: bool = False
    """It has a lowercase method too."""

    @cached_property
    def planned(self) -> bool:
        """Whether the ranks of an intracommunicator choose a transport for it. If not, it is made of messages."""
        return not (self.typed or self.neighbors)

    def label(self, form: Form) -> str:
        """The name of mpi4py's method."""
        return _label(self.name, form)


KINDS = (
    ALLREDUCE := Kind("Allreduce", Pattern.ALLREDUCE, reduces=True, elementwise=True, on_objects=True),
    REDUCE := Kind("Reduce", Pattern.REDUCE, reduces=True, rooted=True, elementwise=True, on_objects=True),
    BCAST := Kind("Bcast", Pattern.BCAST, rooted=True, elementwise=True, on_objects=True),
    SCAN := Kind("Scan", Pattern.SCAN, reduces=True, elementwise=True, on_objects=True),
    EXSCAN := Kind("Exscan", Pattern.EXSCAN, reduces=True, elementwise=True, on_objects=True),
    GATHER := Kind("Gather", Pattern.GATHER, rooted=True, on_objects=True),
    GATHERV := Kind("Gatherv", Pattern.GATHER, rooted=True, counted=True, uneven=True),
    SCATTER := Kind("Scatter", Pattern.SCATTER, rooted=True, on_objects=True),
    SCATTERV := Kind("Scatterv", Pattern.SCATTER, rooted=True, counted=True, uneven=True),
    ALLGATHER := Kind("Allgather", Pattern.ALLGATHER, on_objects=True),
    ALLGATHERV := Kind("Allgatherv", Pattern.ALLGATHER, counted=True),
    ALLTOALL := Kind("Alltoall", Pattern.ALLTOALL, on_objects=True),
    ALLTOALLV := Kind("Alltoallv", Pattern.ALLTOALL, counted=True, uneven=True),
    ALLTOALLW := Kind("Alltoallw", Pattern.ALLTOALL, counted=True, typed=True),
    REDUCE_SCATTER_BLOCK := Kind("Reduce_scatter_block", Pattern.REDUCE_SCATTER, reduces=True),
    REDUCE_SCATTER := Kind("Reduce_scatter", Pattern.REDUCE_SCATTER, reduces=True, counted=True),
    NEIGHBOR_ALLGATHER := Kind("Neighbor_allgather", Pattern.ALLGATHER, neighbors=True, on_objects=True),
    Kind("Neighbor_allgatherv", Pattern.ALLGATHER, neighbors=True, counted=True),
    NEIGHBOR_ALLTOALL := Kind("Neighbor_alltoall", Pattern.ALLTOALL, neighbors=True, on_objects=True),
    Kind("Neighbor_alltoallv", Pattern.ALLTOALL, neighbors=True, counted=True),
    Kind("Neighbor_alltoallw", Pattern.ALLTOALL, neighbors=True, counted=True, typed=True),
)
V_FORMS = {kind.pattern: kind for kind in KINDS if kind.counted and kind.planned}


class Method:
    """A kind in one of its forms, such as Iallreduce."""

    __slots__ = ("form", "kind", "label")

    def __init__(self, kind: Kind, form: Form = BLOCKING) -> None:
        self.kind, self.form, self.label = kind, form, kind.label(form)


ON_STREAM = {kind: Method(kind, STREAM_ORDERED) for kind in KINDS}


class Message(NamedTuple):
    """A point-to-point method on buffers."""

    label: str
    form: Form = BLOCKING
    receives: bool = False
    is_copied: bool = False
    """The library copies the data to a buffer of its own, so it gains nothing from a device address."""

    @property
    def is_two_way(self) -> bool:
        return "sendrecv" in self.label.lower()


ONE_WAY = (
    *(
        Message(_label(name, form), form, is_copied=name == "Bsend")
        for name in ("Send", "Ssend", "Bsend", "Rsend")
        for form in (BLOCKING, *REQUESTS)
    ),
    *(Message(_label("Recv", form), form, receives=True) for form in REQUESTS),
)
"""The sends, and the receives that return a request."""
RECV, MRECV = Message("Recv", receives=True), Message("Mrecv", receives=True)
IMRECV = Message("Imrecv", NONBLOCKING, receives=True)
SENDRECV, SENDRECV_REPLACE = Message("Sendrecv"), Message("Sendrecv_replace", is_copied=True)
ISENDRECV, ISENDRECV_REPLACE = (
    Message("Isendrecv", NONBLOCKING),
    Message("Isendrecv_replace", NONBLOCKING, is_copied=True),
)
TWO_WAY = SENDRECV, SENDRECV_REPLACE, ISENDRECV, ISENDRECV_REPLACE
OBJECT_SENDS = ("send", "ssend", "bsend", "isend", "issend", "ibsend")
"""The lowercase methods that only send."""
