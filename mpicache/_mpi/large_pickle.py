"""Pickles that are too long for the MPI library's counts. They travel in pieces beside the call, which carries a claim.

The receiver collects the pieces while it unpickles the claim. So every way of receiving an object works unchanged.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from .._calls import pickling
from .._runtime import world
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


class Parcel:
    """Unpickles as the object that it holds. Every destination must do that once, or `collect` the claim."""

    def __init__(self, data: bytes, ranks: Sequence[int]) -> None:
        self._data, self._ranks = data, ranks
        highest_tag: Any = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB)
        private = existing_engine(MPI.COMM_WORLD) is not None
        self.claim = Claim(private, MPI.COMM_WORLD.rank, highest_tag - next(_serials) % _TAGS, len(data))

    def post(self) -> list[MPI.Request]:
        channel, tag = _channel(self.claim.private), self.claim.tag
        return [channel.Isend(piece, rank, tag) for rank in self._ranks for piece in _pieces(self._data)]

    def __reduce__(self) -> tuple[Any, ...]:
        return collect, (self.claim,)


def pack(comm: MPI.Comm, obj: Any, destinations: Sequence[int]) -> Parcel | None:
    """None if one of these ranks of `comm` is in another COMM_WORLD, or there is none."""
    if not world.exists():
        return None
    peers = MPI.Intercomm(comm).Get_remote_group() if comm.is_inter else comm.Get_group()
    job = MPI.COMM_WORLD.Get_group()
    ranks = peers.Translate_ranks([rank for rank in destinations if rank >= 0], job)
    peers.Free()
    job.Free()
    return None if MPI.UNDEFINED in ranks else Parcel(pickling.dumps(obj), ranks)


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
