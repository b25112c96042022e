"""The helper engines of two-level collectives. A node's leader is its first rank.

They are made at set-up, since a first call may run in a thread of ours, and Open MPI holds a new communicator back
there while the user's thread is making another.
"""

import dataclasses
import itertools
from typing import TYPE_CHECKING

from .context import Local

if TYPE_CHECKING:
    from .._engine.engine import Engine

MAX_LIVE = 128  # Each takes two context ids, of which MPICH has 2,048.
_WITHIN_A_NODE = ("native", "staged", "shared", "direct")
_BETWEEN_NODES = ("native", "nccl", "aware")
_live: set["Levels"] = set()


def has_room() -> bool:
    return len(_live) < MAX_LIVE


class Levels:
    def __init__(self, engine: "Engine") -> None:
        """Collective."""
        context, allowed = engine.context, engine.context.settings.transport
        self._team, self._leader = context.team, context.topology.leader

        def split(colour: int | None, transports: tuple[str, ...]) -> "Engine | None":
            local = Local(dataclasses.replace(context.settings, transport=transports), context.pools)
            return engine.split(colour, self._team.rank, local)

        node = split(self._leader, tuple(name for name in _WITHIN_A_NODE if name in allowed) or _WITHIN_A_NODE)
        assert node
        self.node = node
        between = ("staged", *(name for name in _BETWEEN_NODES if name in allowed))
        self.leaders = split(0 if self._team.rank == self._leader else None, between)
        """None on any other rank."""
        self._arrangement: tuple[list[int], list[slice], slice] | None = None
        _live.add(self)

    def locate(self, rank: int) -> tuple[bool, int, int]:
        """Collective. Whether a rank is on this node, its number in its node, and that node's among the nodes."""
        team = self._team
        leader, number = team.merge((self._leader, self.node.context.team.rank) if team.rank == rank else (-1, 0), max)
        node = team.merge(self.leaders.context.team.rank if self.leaders and team.rank == leader else -1, max)
        return leader == self._leader, number, node

    def arrangement(self) -> tuple[list[int], list[slice], slice]:
        """Collective. The ranks node by node, where each node is among them, and where this one is.

        It has a word for every rank, so it is only for calls that have a block for every rank.
        """
        # Not a cached_property: in Python 3.11 all instances share its lock, and this waits for other ranks.
        if self._arrangement is None:
            leader_of = self._team.merge([self._leader], list.__add__).__getitem__
            order = sorted(range(self._team.size), key=leader_of)
            sizes = (len(list(ranks)) for _, ranks in itertools.groupby(order, leader_of))
            nodes = list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
            self._arrangement = order, nodes, next(each for each in nodes if order[each.start] == self._leader)
        return self._arrangement

    def close(self) -> None:
        """Collective."""
        _live.remove(self)
        for helper in filter(None, (self.node, self.leaders)):
            helper.close()
