"""Pickles that are too long for the MPI library's counts. They travel in pieces, and the call carries only a header.

The receiver collects the pieces while it unpickles the header. So every way of receiving an object works unchanged.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from ..._runtime import world
from .. import engines

LIMIT = (1 << 31) - (1 << 24)
"""The longest pickle that mpi4py can send on an MPI 3 library, less a margin for the estimate."""
_PIECE = 1 << 30
_TAGS = 1024
_serials = itertools.count()


class Header(NamedTuple):
    """Where the pieces of a large pickle come from."""

    private: bool
    source: int
    tag: int
    nbytes: int

    def collect(self) -> Any:
        data = np.empty(self.nbytes, np.uint8)
        for piece in _pieces(data):
            _channel(self.private).Recv(piece, self.source, self.tag)
        return MPI.pickle.loads(data)


class LargePickle:
    """A stand-in that unpickles as the object. Every destination must do that once, or `collect` the header."""

    def __init__(self, data: bytes, ranks: Sequence[int]) -> None:
        self._data, self._ranks = data, ranks
        highest_tag: Any = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB)
        private = _private_world() is not None
        self.header = Header(private, MPI.COMM_WORLD.rank, highest_tag - next(_serials) % _TAGS, len(data))

    def post(self) -> list[MPI.Request]:
        channel, tag = _channel(self.header.private), self.header.tag
        return [channel.Isend(piece, rank, tag) for rank in self._ranks for piece in _pieces(self._data)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Header.collect, (self.header,)


def in_world(comm: MPI.Comm, ranks: Sequence[int]) -> list[int] | None:
    """The numbers in COMM_WORLD of some ranks that `comm` sends to. None if one is in another, or there is none."""
    if not world.exists():
        return None
    peers = MPI.Intercomm(comm).Get_remote_group() if comm.is_inter else comm.Get_group()
    job = MPI.COMM_WORLD.Get_group()
    found = peers.Translate_ranks([rank for rank in ranks if rank >= 0], job)
    peers.Free()
    job.Free()
    return None if MPI.UNDEFINED in found else found


def _private_world() -> MPI.Intracomm | None:
    """Until COMM_WORLD has been set up there is no communicator that the user's wildcards cannot reach."""
    engine = engines.find(MPI.COMM_WORLD)
    return engine.planner.context.control.comm if engine and engine.planner else None


def _channel(private: bool) -> MPI.Intracomm:
    return (_private_world() if private else None) or MPI.Intracomm(MPI.COMM_WORLD)


def _pieces(data: Any) -> Iterator[list[Any]]:
    whole = memoryview(data)
    return ([whole[start : start + _PIECE], MPI.BYTE] for start in range(0, len(whole), _PIECE))
