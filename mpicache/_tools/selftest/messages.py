"""The messages that a check sends round a ring of ranks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from ..._diagnostics import wording
from ..._mpi import strided
from .arrays import UNWRITTEN, Pattern, Put, compare
from .collectives import LARGE, MEDIUM, SMALL


class Ring(NamedTuple):
    """Every rank sends to the next."""

    nbytes: int
    blocking: bool = False
    is_strided: bool = False

    def __str__(self) -> str:
        methods = "Sendrecv" if self.blocking else "Isend and Irecv"
        return f"{'strided ' * self.is_strided}{methods} of {wording.size(self.nbytes)}"

    def run(self, comm: Any, plain: MPI.Intracomm, put: Put, pattern: Pattern) -> None:
        """Collective. Raises a Fault if what this rank has received is wrong."""
        count, left, right = self.nbytes // 4, (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        # The two ends have different strides, and the items between and after the received ones must stay.
        sent, received = (slice(1, None, 2), slice(2, None, 3)) if self.is_strided else (slice(count), slice(count))
        given = 2 * count if self.is_strided else count
        image = np.full(3 * count if self.is_strided else count + 4, UNWRITTEN, pattern.dtype)
        source, target = put(pattern.of(comm.rank, given)), put(image)
        send, recv = source[sent], target[received]
        if self.is_strided:
            send, recv = strided(send), strided(recv)
        # A send whose receive is late would be staged.
        if self.blocking:
            plain.Barrier()
            comm.Sendrecv(send, right, recvbuf=recv, source=left)
        else:
            receiving = comm.Irecv(recv, left)
            plain.Barrier()
            sending = comm.Isend(send, right)
            receiving.Wait()
            # So would a small one that is waited for while its receiver has no core.
            plain.Barrier()
            sending.Wait()
        image[received] = pattern.of(left, given)[sent]
        compare(target, image)


def rings(strided_too: bool) -> Iterator[Ring]:
    for is_strided in (False, True)[: 1 + strided_too]:
        yield from (Ring(nbytes, is_strided=is_strided) for nbytes in (SMALL, MEDIUM, LARGE))
        yield Ring(LARGE, blocking=True, is_strided=is_strided)
