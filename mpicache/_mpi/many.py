"""The collectives that mpi4py lacks: each takes a whole list or dict of arrays."""

from collections.abc import Iterable
from typing import Any

from mpi4py import MPI

from .._calls import lists
from .._engine.entry import enter_list
from .base import Base

FUSED = ("Bcast_many", "Allreduce_many", "Bcast_sharded")


class Many(Base):
    """The fused collectives of an intracommunicator. `stream` is as in Allreduce."""

    def Bcast_many(self, arrays: Any, root: int = 0, *, memory_level: int | None = None, stream: Any = None) -> None:
        """Copy each of the root's `arrays`, a list or a dict, to the same entry on every other rank."""
        enter_list(self._open_engine(), "Bcast_many", lists.bcast, (arrays, root), memory_level, None, stream)

    def Allreduce_many(
        self, arrays: Any, op: MPI.Op = MPI.SUM, *, memory_level: int | None = None, stream: Any = None
    ) -> None:
        """Combine each of the `arrays`, a list or a dict, over all ranks with `op`, in place."""
        enter_list(self._open_engine(), "Allreduce_many", lists.allreduce, (arrays, op), memory_level, op, stream)

    def Bcast_sharded(
        self,
        sendbufs: Any,
        recvbufs: Any,
        groups: Iterable[Iterable[int]],
        axes: Any = None,
        root: int = 0,
        *,
        memory_level: int | None = None,
        stream: Any = None,
    ) -> None:
        """Give each group of ranks one copy of the root's `sendbufs`, split among its members' `recvbufs`.

        Member i of a group of n gets slice i of n along an array's entry in `axes`, or all of it where that is None.
        Only the root's `sendbufs` and `axes` count. A rank that is in no group passes None for `recvbufs`.
        """
        enter_list(
            self._open_engine(),
            "Bcast_sharded",
            lists.sharded,
            (sendbufs, recvbufs, groups, axes, root),
            memory_level,
            None,
            stream,
        )
