"""Pickles that are too long for the MPI library's counts. They travel in pieces beside the call, which carries a claim.

The receiver collects the pieces while it unpickles the claim. So every way of receiving an object works unchanged.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from .._buffers import pickling
from .state import existing_engine

LIMIT = (1 << 31) - (1 << 24)
"""The longest pickle that mpi4py can send on an MPI 3 library, less a margin for the estimate."""
_PIECE = 1 << 30
_TAGS = 1024
_serials = itertools.count()


class Claim(NamedTuple):
    private: bool
    source: int
    tag: int
    nbytes: int


class Parcel(NamedTuple):
    """Unpickles as the object that was posted."""

    claim: Claim

    def __reduce__(self) -> tuple[Any, ...]:
        return collect, (self.claim,)


def post(comm: MPI.Comm, obj: Any, destinations: Sequence[int]) -> tuple[Claim, list[MPI.Request]] | None:
    """Start sending to ranks of `comm`, each of which must collect it. None if one is in another COMM_WORLD."""
    peers, world = (
        MPI.Intercomm(comm).Get_remote_group() if comm.is_inter else comm.Get_group(),
        MPI.COMM_WORLD.Get_group(),
    )
    ranks = peers.Translate_ranks(destinations, world)
    peers.Free()
    world.Free()
    if MPI.UNDEFINED in ranks:
        return None
    data = pickling.dumps(obj)
    private = existing_engine(MPI.COMM_WORLD) is not None
    highest_tag: Any = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB)
    claim = Claim(private, MPI.COMM_WORLD.rank, highest_tag - next(_serials) % _TAGS, len(data))
    channel = _channel(private)
    return claim, [channel.Isend(piece, rank, claim.tag) for rank in ranks for piece in _pieces(data)]


def collect(claim: Claim) -> Any:
    data = np.empty(claim.nbytes, np.uint8)
    for piece in _pieces(data):
        _channel(claim.private).Recv(piece, claim.source, claim.tag)
    return MPI.pickle.loads(data)


def _channel(private: bool) -> MPI.Intracomm:
    """Until COMM_WORLD has been set up there is no communicator that the user's wildcards cannot reach."""
    engine = existing_engine(MPI.COMM_WORLD) if private else None
    return engine.context.team.private if engine else MPI.Intracomm(MPI.COMM_WORLD)


def _pieces(data: Any) -> Iterator[list[Any]]:
    whole = memoryview(data)
    return ([whole[start : start + _PIECE], MPI.BYTE] for start in range(0, len(whole), _PIECE))
