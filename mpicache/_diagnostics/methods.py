"""The family of each method that stats() counts. Files store only the names, so this needs no MPI."""

import enum


class Family(enum.Enum):
    COLLECTIVE = enum.auto()
    MESSAGE = enum.auto()
    """A message on buffers, or a collective that is made of such messages."""
    LOWERCASE = enum.auto()
    STAGE = enum.auto()
    """A part of a call on `twolevel`, which is also counted whole."""
    FILE = enum.auto()
    WINDOW = enum.auto()
    LOCAL = enum.auto()


_MODES = ("Send", "Ssend", "Bsend", "Rsend", "Recv")
_OF_MESSAGES = ("Alltoallw", *(f"Neighbor_all{end}" for end in ("gather", "gatherv", "toall", "toallv", "toallw")))
_MESSAGES = {
    *(form for name in (*_MODES, *_OF_MESSAGES) for form in (name, f"I{name.lower()}", f"{name}_init")),
    *("Sendrecv", "Isendrecv", "Sendrecv_replace", "Isendrecv_replace", "Mrecv", "Imrecv", "Psend_init", "Precv_init"),
    "messages",
}
ON_BUFFERS = {
    **{name: name.capitalize() for name in ("send", "ssend", "bsend", "isend", "issend", "ibsend", "recv", "irecv")},
    **{name: name.capitalize() for name in ("sendrecv", "bcast", "reduce", "allreduce", "scan", "exscan")},
    **{
        name: f"{name.capitalize()}v"
        for name in ("gather", "scatter", "allgather", "alltoall", "neighbor_allgather", "neighbor_alltoall")
    },
    "mrecv": "Message.Recv",
    "imrecv": "Message.Irecv",
}
"""Each lowercase method, with the method that does the same for arrays."""
_CLASSES = {"File": Family.FILE, "Win": Family.WINDOW, **dict.fromkeys(("Datatype", "Op", "buffer"), Family.LOCAL)}
_STAGES = (" within a node", " between nodes")


def family_of(method: str) -> Family:
    if method in _MESSAGES:
        return Family.MESSAGE
    if method in ON_BUFFERS:
        return Family.LOWERCASE
    return Family.STAGE if method.endswith(_STAGES) else _CLASSES.get(method.partition(".")[0], Family.COLLECTIVE)
