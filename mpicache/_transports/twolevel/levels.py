"""The sub-engines of two-level collectives. A node's leader is its first rank.

They are made at set-up, since a first call may run in a thread of ours, and Open MPI holds a new communicator back
there while the user's thread is making another.
"""

import dataclasses
import itertools

from ..context import Context, Local, SubEngine

MAX_LIVE = 128  # Each takes two context ids, of which MPICH has 2,048.
_WITHIN_A_NODE = ("native", "staged", "shared", "direct")
_BETWEEN_NODES = ("native", "nccl", "aware")
_live: set["Levels"] = set()


def has_room() -> bool:
    return len(_live) < MAX_LIVE


class Levels:
    """A sub-engine for this rank's node, and one for the nodes' leaders."""

    def __init__(self, context: Context) -> None:
        """Collective."""
        self._context, allowed = context, context.settings.transport
        self._control, self._leader = context.control, context.topology.leader

        def split(color: int | None, transports: tuple[str, ...]) -> SubEngine | None:
            local = Local(dataclasses.replace(context.settings, transport=transports), context.pools)
            return context.split(color, self._control.rank, local)

        node = split(self._leader, tuple(name for name in _WITHIN_A_NODE if name in allowed) or _WITHIN_A_NODE)
        assert node
        self.node = node
        between = ("staged", *(name for name in _BETWEEN_NODES if name in allowed))
        self.leaders = split(0 if self._control.rank == self._leader else None, between)
        """None on any other rank."""
        self._arrangement: tuple[list[int], list[slice], slice] | None = None
        _live.add(self)

    def locate(self, rank: int) -> tuple[bool, int, int]:
        """Collective. Whether a rank is on this node, its number in its node, and that node's among the nodes."""
        control = self._control
        leader, number = control.allreduce(
            (self._leader, self.node.context.control.rank) if control.rank == rank else (-1, 0), max
        )
        node = control.allreduce(
            self.leaders.context.control.rank if self.leaders and control.rank == leader else -1, max
        )
        return leader == self._leader, number, node

    def arrangement(self) -> tuple[list[int], list[slice], slice]:
        """Collective. The ranks node by node, where each node is among them, and where this one is.

        It has a word for every rank, so it is only for calls that have a block for every rank.
        """
        # Not a cached_property: in Python 3.11 all instances share its lock, and this waits for other ranks.
        if self._arrangement is None:
            leader_of = self._control.allreduce([self._leader], list.__add__).__getitem__
            order = sorted(range(self._control.size), key=leader_of)
            sizes = (len(list(ranks)) for _, ranks in itertools.groupby(order, leader_of))
            nodes = list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
            self._arrangement = order, nodes, next(each for each in nodes if order[each.start] == self._leader)
        return self._arrangement

    def close(self) -> None:
        """Collective."""
        _live.remove(self)
        self._context.close(self.node, self.leaders)
