"""Bcast_sharded in two stages: the root to a leader of each group, and the leaders to their groups.

In each segment a leader gets a window on each member's packed shards, and scatters them. Replicated arrays have one
window, which every member gets. The root leads its own group, if it is in one, and needs no relay for that.
"""

from collections.abc import Callable
from typing import NamedTuple

from mpi4py import MPI

from ..._calls import elements, kinds
from ..._calls.buffer import Buffer, Part
from ..._calls.call import Call
from ..._calls.lists import Groups, ListCall
from ..._device import HOST, locate
from ..._memory import alignment
from ..._transports import scratch
from ..._transports.context import Context, SubEngine
from ..._transports.manifest import Item
from ..._transports.packed_list import Packed
from ..._transports.pipeline import Pipeline, Segment

# Each takes up to six of the library's context ids.
_MAX_LAYOUTS = 8


class Lane(NamedTuple):
    """Arrays that can share a relay, on their way to the groups of one size."""

    groups: Groups
    windows: int
    nbytes: int
    """For one member."""
    send: Packed | None
    recv: Packed | None


def lanes(context: Context, call: ListCall, items: list[Item]) -> list[Lane]:
    me, result = context.control.rank, []
    sorted_items: dict[object, list[Item]] = {}
    for item in items:
        sorted_items.setdefault((item.axis is None, item.places), []).append(item)
    for size in sorted({len(group) for group in call.groups or ()}):
        groups = tuple(group for group in call.groups or () if len(group) == size)
        for alike in sorted_items.values():
            windows = 1 if alike[0].axis is None else size
            send = recv = None
            if me == call.root:
                shards = [[item.whole.shard(item.axis, number, size) for item in alike] for number in range(windows)]
                send = Packed(context, call, shards)
            if any(me in group for group in groups):
                recv = Packed(context, call, [[item.targets[me].view for item in alike]])
            result.append(Lane(groups, windows, sum(item.whole.nbytes for item in alike) // windows, send, recv))
    return result


class Relays:
    """One communicator's sub-engines for Bcast_sharded, which are kept for each root and set of groups."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._engines: dict[object, tuple[SubEngine | None, SubEngine | None]] = {}

    def run(self, call: ListCall, lane: Lane, size: int, stage: Callable[[SubEngine | None, Call], None]) -> None:
        """Collective, also for the ranks that the lane passes by."""
        context, me, root = self._context, self._context.control.rank, call.root or 0
        group = next((group for group in lane.groups if me in group), ())
        leader = group.index(root) if root in group else 0
        leads = bool(group) and me == group[leader]
        relays = leads and me != root
        leaders, members = self._engines_for(root, lane.groups, group, relays)
        place = lane.recv.device if lane.recv else HOST
        cache = context.pools.of(place.staging if call.level else place.memory)
        byte = elements.of_datatype(MPI.BYTE)

        def forward(segment: Segment) -> None:
            width = segment.length(lane.nbytes)
            nbytes = width * lane.windows
            held: Buffer | None = lane.send and lane.send.window(segment.position, width)
            own = lane.recv and lane.recv.window(segment.position, width)
            if relays:
                # On one node a pinned relay is filled and emptied fastest as if it were on the GPU.
                held = Buffer(relay, nbytes, nbytes, byte, HOST if locate(relay, context.one_node).is_host else place)
            stage(leaders, Call(kinds.BCAST, None if relays else held, held if relays else None, None, 0))
            parts = [Part(member % lane.windows * width, width, byte) for member in range(len(group))]
            spread = held.in_parts(parts) if leads and held else None
            stage(members, Call(kinds.SCATTER, spread, own, None, leader, width * len(group)))

        with scratch.or_heap(context.control, cache, call.label, max(size, lane.windows), int(relays)) as (relay, size):
            step = alignment.round_down(size // lane.windows) or size // lane.windows
            Pipeline(context.control).run(lane.nbytes, step, [forward])

    def close(self) -> None:
        """Collective."""
        while self._engines:
            self._context.close(*self._engines.popitem()[1])

    def _engines_for(
        self, root: int, groups: Groups, group: tuple[int, ...], relays: bool
    ) -> tuple[SubEngine | None, SubEngine | None]:
        """Collective. The engines for the two stages, where this rank is part of them."""
        context, me = self._context, self._context.control.rank
        if (root, groups) not in self._engines:
            if len(self._engines) >= _MAX_LAYOUTS:
                self.close()
            sends = me == root and any(root not in each for each in groups)
            self._engines[root, groups] = (
                context.split(0 if sends or relays else None, int(relays), context),
                context.split(group[0] if group else None, group.index(me) if group else 0, context),
            )
        return self._engines[root, groups]
