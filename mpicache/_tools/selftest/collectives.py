"""The collectives that a check makes, and NumPy's answer to each."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from ..._diagnostics import wording
from .arrays import UNWRITTEN, Pattern, Put, Values, compare

SEGMENT = 256 << 10
"""The longest segment in a check that forces a transport."""
SMALL, MEDIUM, LARGE = 200, 24_004, 900_004
"""Bytes: below any default eager limit, above that of a node with GPUs, and several segments."""

_METHODS = (
    *("Allreduce", "Bcast", "Reduce", "Allgather", "Alltoall"),
    *("Reduce_scatter_block", "Allgatherv", "Gather", "Scatter", "Scan"),
)
_IN_EVERY_FORM = ("Allreduce", "Bcast")
_MARGIN = 4  # Items after the result, which must stay as they are.


class Collective(NamedTuple):
    """One call. `nbytes` is about the size of its largest buffer, whatever the number of ranks.

    Reductions add, but the one in place takes the maximum.
    """

    method: str
    nbytes: int
    blocking: bool = True
    in_place: bool = False

    def __str__(self) -> str:
        return f"{self._label}{' in place' * self.in_place} of {wording.size(self.nbytes)}"

    @property
    def _label(self) -> str:
        return self.method if self.blocking else f"I{self.method.lower()}"

    def run(self, comm: Any, plain: MPI.Intracomm, put: Put, pattern: Pattern) -> None:
        """Collective. Raises a Fault if this rank's result is wrong."""
        given, expected, keywords = self._plan(comm.rank, comm.size, pattern)
        image = np.full(expected.size + _MARGIN, UNWRITTEN, pattern.dtype)
        has_one_buffer = self.in_place or self.method == "Bcast"
        if has_one_buffer:
            image[: given.size] = given
        whole, send = put(image), put(given) if given.size and not has_one_buffer else None
        recv = whole[: expected.size] if expected.size else None
        if self.method == "Allgatherv":
            recv = [recv, keywords.pop("counts")]
        buffers = [recv] if self.method == "Bcast" else [MPI.IN_PLACE if self.in_place else send, recv]
        request = getattr(comm, self._label)(*buffers, **keywords)
        if not self.blocking:
            request.Wait()
        image[: expected.size] = expected
        compare(whole, image)
        if send is not None:
            compare(send, given, "the send buffer")

    def _plan(self, rank: int, size: int, pattern: Pattern) -> tuple[Values, Values, dict[str, Any]]:
        """What this rank gives, what it must get, and the call's other arguments."""
        count, ranks, root = self.nbytes // 4, range(size), size - 1
        block, nothing, is_root = max(1, count // size), pattern.of(rank, 0), rank == root

        def joined(counts: list[int], start: int = 0) -> Values:
            return np.concatenate([pattern.of(each, counts[each], start) for each in ranks])

        match self.method:
            case "Allreduce" if self.in_place:
                return pattern.of(rank, count), pattern.combined(np.maximum, ranks, count), {"op": MPI.MAX}
            case "Allreduce":
                return pattern.of(rank, count), pattern.combined(np.add, ranks, count), {}
            case "Reduce":
                total = pattern.combined(np.add, ranks, count) if is_root else nothing
                return pattern.of(rank, count), total, {"root": root}
            case "Scan":
                return pattern.of(rank, count), pattern.combined(np.add, range(rank + 1), count), {}
            case "Reduce_scatter_block":
                return pattern.of(rank, block * size), pattern.combined(np.add, ranks, block, rank * block), {}
            case "Bcast":
                return pattern.of(root, count) if is_root else nothing, pattern.of(root, count), {"root": root}
            case "Allgather":
                return pattern.of(rank, block), joined([block] * size), {}
            case "Allgatherv":
                counts = [block + each % 3 for each in ranks]
                return pattern.of(rank, counts[rank]), joined(counts), {"counts": counts}
            case "Alltoall":
                return pattern.of(rank, block * size), joined([block] * size, rank * block), {}
            case "Gather":
                return pattern.of(rank, block), joined([block] * size) if is_root else nothing, {"root": root}
            case "Scatter":
                whole = pattern.of(root, block * size) if is_root else nothing
                return whole, pattern.of(root, block, rank * block), {"root": root}
        raise ValueError(self.method)


def at_sizes(*sizes: int) -> Iterator[Collective]:
    """Every method at every size. Most take turns at being blocking, so that each is seen in both forms."""
    for column, nbytes in enumerate(sizes):
        for row, method in enumerate(_METHODS):
            forms = (True, False) if method in _IN_EVERY_FORM else ((row + column) % 2 == 0,)
            yield from (Collective(method, nbytes, blocking) for blocking in forms)
        yield Collective("Allreduce", nbytes, in_place=True)
