"""Comparing what the communicator does not: PyTorch's own details of a call, and the blocks of an uneven collective.

MPI's v forms allow too much room, and may hang on too little.
"""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from .._control.consistency import digest
from .._errors import MismatchError


class Detail(NamedTuple):
    """Something that must be equal on all ranks, in words."""

    text: str

    def compare(self, comm: MPI.Intracomm) -> None:
        """Collective. Rank 0 takes its hash away as often as the others add theirs."""
        _compare(comm, self, digest(self.text.encode()) * (1 if comm.rank else 1 - comm.size))


class Blocks(NamedTuple):
    """How many elements of a type this rank sends to each rank, and expects from each."""

    dtype: Any
    sent: Sequence[int]
    received: Sequence[int]

    def compare(self, comm: MPI.Intracomm) -> None:
        """Collective. Each block's hash is added by its sender and subtracted by its receiver."""
        rank, code = comm.rank, zlib.crc32(str(self.dtype).encode())
        pairs = enumerate(zip(self.sent, self.received, strict=True))
        ours = sum(hash((rank, peer, sent, code)) - hash((peer, rank, room, code)) for peer, (sent, room) in pairs)
        _compare(comm, self, ours)


def _compare(comm: MPI.Intracomm, mine: Detail | Blocks, summand: int) -> None:
    """Collective. Raises MismatchError unless the summands cancel out."""
    comm.Allreduce(MPI.IN_PLACE, total := np.array([summand % (1 << 64)], np.uint64))
    if not total[0]:
        return
    everyone = comm.allgather(mine)
    if any(isinstance(each, Detail) for each in everyone):
        texts = (f"rank {rank}: {getattr(each, 'text', 'uneven sizes')}" for rank, each in enumerate(everyone))
        raise MismatchError(f"the ranks made different calls. {'; '.join(texts)}")
    for (source, sender), (target, receiver) in itertools.product(enumerate(everyone), repeat=2):
        if (sender.sent[target], sender.dtype) != (receiver.received[source], receiver.dtype):
            raise MismatchError(
                f"rank {source} sends {sender.sent[target]} elements of {sender.dtype} to rank {target}, "
                f"which expects {receiver.received[source]} of {receiver.dtype}"
            )
