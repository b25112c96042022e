"""Bcast_sharded in two stages: the root to a leader of each group, and the leaders to their groups.

In a round a leader gets a window on each member's packed shards, and scatters them. Replicated arrays have one window,
which every member gets. The root leads its own group, if it is in one, and needs no relay for that.
"""

from collections.abc import Callable
from typing import NamedTuple

from mpi4py import MPI

from .._calls import Buffer, Part, alignment, elements
from .._calls.call import Call
from .._calls.lists import Groups, Request
from .._device import HOST, locate
from .._transports import scratch
from .._transports.context import Context
from .._transports.manifest import Item
from .._transports.packing import Packed
from .engine import Engine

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


def lanes(context: Context, request: Request, items: list[Item]) -> list[Lane]:
    me, result = context.team.rank, []
    sorted_items: dict[object, list[Item]] = {}
    for item in items:
        sorted_items.setdefault((item.axis is None, item.places), []).append(item)
    for size in sorted({len(group) for group in request.groups or ()}):
        groups = tuple(group for group in request.groups or () if len(group) == size)
        for alike in sorted_items.values():
            windows = 1 if alike[0].axis is None else size
            send = recv = None
            if me == request.root:
                shards = [[item.whole.shard(item.axis, number, size) for item in alike] for number in range(windows)]
                send = Packed(context, request, shards)
            if any(me in group for group in groups):
                recv = Packed(context, request, [[item.targets[me].view for item in alike]])
            result.append(Lane(groups, windows, sum(item.whole.nbytes for item in alike) // windows, send, recv))
    return result


def run(engine: Engine, request: Request, lane: Lane, size: int, stage: Callable[[Engine | None, Call], None]) -> None:
    """Collective, also for the ranks that the lane passes by."""
    context, me, root = engine.context, engine.context.team.rank, request.root or 0
    group = next((group for group in lane.groups if me in group), ())
    leader = group.index(root) if root in group else 0
    leads = bool(group) and me == group[leader]
    relays = leads and me != root
    leaders, members = _helpers(engine, root, lane.groups, group, relays)
    place = lane.recv.device if lane.recv else HOST
    cache = context.pools.of(place.staging if request.level else place.memory)
    byte = elements.of_datatype(MPI.BYTE)

    with scratch.agreed(context, cache, request.label, max(size, lane.windows), int(relays)) as (relay, size):
        step = alignment.round_down(size // lane.windows) or size // lane.windows
        for start in range(0, lane.nbytes, step):
            width = min(step, lane.nbytes - start)
            nbytes = width * lane.windows
            held: Buffer | None = lane.send and lane.send.window(start, width)
            own = lane.recv and lane.recv.window(start, width)
            if relays:
                # On one node a pinned relay is filled and emptied fastest as if it were on the GPU.
                held = Buffer(relay, nbytes, nbytes, byte, HOST if locate(relay, context.one_node).is_host else place)
            stage(leaders, Call("Bcast", None, held, None, 0) if relays else Call("Bcast", held, None, None, 0))
            parts = [Part(member % lane.windows * width, width, byte) for member in range(len(group))]
            spread = held.in_parts(parts) if leads and held else None
            stage(members, Call("Scatter", spread, own, None, leader, width * len(group)))


def _helpers(
    engine: Engine, root: int, groups: Groups, group: tuple[int, ...], relays: bool
) -> tuple[Engine | None, ...]:
    """Collective. The engines for the two stages, where this rank is part of them."""
    context, known = engine.context, engine.helpers
    team = context.team
    if (root, groups) not in known:
        if len(known) >= _MAX_LAYOUTS:
            engine.close_helpers()
        sends = team.rank == root and any(root not in each for each in groups)
        known[root, groups] = (
            engine.split(0 if sends or relays else None, int(relays), context),
            engine.split(group[0], group.index(team.rank), context) if group else engine.split(None, 0, context),
        )
    return known[root, groups]
