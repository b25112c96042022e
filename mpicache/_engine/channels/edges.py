"""Whom a rank deals with in the collectives that are made of messages."""

from collections.abc import Sequence
from typing import cast

from mpi4py import MPI

from ..._calls.buffer import Part
from ..._calls.call import Call
from ..._calls.kinds import Pattern

Edges = Sequence[tuple[int, int]]
"""The blocks of a buffer with the rank at the other end of each, in the order in which they are posted."""


def everyone(rank: int, size: int) -> tuple[Edges, Edges]:
    """The sources and the destinations of an Alltoallw. Each rank starts with itself, to spread the load."""
    sources, destinations = ([(rank + way * step) % size for step in range(size)] for way in (-1, 1))
    return tuple(zip(sources, sources, strict=True)), tuple(zip(destinations, destinations, strict=True))


def neighbors(comm: MPI.Comm) -> tuple[Edges, Edges]:
    """The sources and the destinations of a neighbour collective."""
    sources, destinations = (list(enumerate(ranks)) for ranks in cast(MPI.Topocomm, comm).inoutedges)
    # Both neighbours along an axis may be one rank, and what it sends down belongs in the block from above.
    if comm.topology == MPI.CART:
        sources = [sources[block ^ 1] for block in range(len(sources))]
    return tuple(sources), tuple(destinations)


def parts_along(call: Call, parts: Sequence[Part], edges: Edges, sends: bool) -> list[tuple[int, Part]]:
    """The messages that one buffer of a call amounts to, each with the rank at its other end."""
    same_to_all = sends and call.kind.pattern is Pattern.ALLGATHER
    pairs = ((peer, parts[0 if same_to_all else block]) for block, peer in edges if peer != MPI.PROC_NULL)
    return [(peer, part) for peer, part in pairs if call.kind.neighbors or part.nbytes]
