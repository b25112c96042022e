"""The twolevel transport: a collective inside each node, one between the nodes' leaders, and another inside each node.

Each stage is a call of a helper engine, which chooses its own transport.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from .._calls import Buffer, Part
from .._calls.call import ELEMENTWISE, Call
from .._control.plane import Attempt
from .._diagnostics.counters import count_call
from . import library, pack
from .context import Context, Unavailable
from .levels import MAX_LIVE, Levels

if TYPE_CHECKING:
    from .._engine.engine import Engine

METHODS = ("Allreduce", "Reduce", "Bcast", "Allgather", "Allgatherv", "Reduce_scatter", "Reduce_scatter_block")


def prepare(context: Context, levels: Levels | None, call: Call, on_host: bool) -> Callable[[Call], None]:
    """Collective. `on_host` says whether any rank's arrays are."""
    if levels is None:
        raise Unavailable(f"{MAX_LIVE} communicators had two levels already when this one was set up: free some")
    route = _Route(context, levels, call)
    # In these two the leader's own array can hold its node's share.
    if call.method in ("Allreduce", "Bcast") and not (call.bucket or library.widens(call.reduction)):
        return route.run
    needs = pack.Needs("twolevel", on_host=on_host, order=route.order, mapper=levels.node.context.links)
    return functools.partial(pack.run, context, needs, route.run)


class _Route:
    def __init__(self, context: Context, levels: Levels, call: Call) -> None:
        self._team, self._levels = context.team, levels
        self.order: list[int] | None = None
        if call.root is not None:
            self._root_is_here, self._root, self._root_node = levels.locate(call.root)
        elif call.method not in ELEMENTWISE:
            self.order, self._nodes, self._own_node = levels.arrangement()

    def run(self, call: Call) -> None:
        node, leaders = self._levels.node, self._levels.leaders
        within = functools.partial(self._stage, call, "within a node", node)
        between = functools.partial(self._stage, call, "between nodes", leaders)
        send, data, op, leads = call.send, call.first, call.op, leaders is not None
        alone = node.context.team.size == 1

        def spread(whole: Buffer, root: int = 0, here: bool = True) -> None:
            is_root = node.context.team.rank == root
            within(Call("Bcast", *_one_way(whole, is_root), None, root) if here and not alone else None)

        def combine(target: Buffer) -> None:
            within(None if alone and send is target else Call("Reduce", send, target if leads else None, op, 0))

        match call.method:
            case "Allreduce":
                combine(data)
                between(Call("Allreduce", data, data, op))
                spread(data)
            case "Reduce":
                combine(data)
                between(Call("Reduce", data, data if self._root_is_here else None, op, self._root_node))
                spread(data, here=self._root_is_here and self._root != 0)
            case "Bcast":
                spread(data, self._root, self._root_is_here)
                between(Call("Bcast", *_one_way(data, self._root_is_here), None, self._root_node))
                spread(data, here=not self._root_is_here)
            case "Allgatherv":
                parts = data.parts()
                own, shares = (
                    data.in_parts(parts[self._own_node]),
                    data.in_parts([_join(data, parts[each]) for each in self._nodes]),
                )
                within(None if alone else Call("Allgatherv", own, own))
                between(Call("Allgatherv", shares, shares))
                spread(_start_of(data, data.nbytes))
            case "Reduce_scatter":
                assert send and call.counts
                combine(send)
                counts, element = call.counts[self._own_node], send.element
                # The result has as much room as the whole, and the leader's own block comes first in its node's share.
                share = _start_of(data, sum(counts))
                totals = [sum(call.counts[each]) for each in self._nodes]
                between(Call("Reduce_scatter", send, share, op, counts=totals))
                starts = itertools.accumulate(counts, initial=0)
                blocks = share.in_parts([Part(at * element.size, n, element) for at, n in zip(starts, counts)])  # noqa: B905
                scatter = Call("Scatterv", blocks if leads else None, blocks if leads else data, None, 0)
                scatter.receives *= not leads
                within(None if alone else scatter)

    def _stage(self, whole: Call, where: str, engine: "Engine | None", call: Call | None) -> None:
        """Collective over all nodes, so that all hear of a failure in one."""
        with Attempt() as attempt:
            if engine and call:
                call.label = f"{whole.label} {where}"
                count_call(call.label, engine.carry(call), call.nbytes)
        self._team.confirm(attempt.error)


def _one_way(buffer: Buffer, sends: bool) -> tuple[Buffer | None, Buffer | None]:
    return (buffer, None) if sends else (None, buffer)


def _join(buffer: Buffer, parts: Sequence[Part]) -> Part:
    return Part(parts[0].offset, sum(part.length for part in parts), buffer.element)


def _start_of(buffer: Buffer, count: int) -> Buffer:
    """So many elements from its address on."""
    return Buffer(buffer.address, count, count * buffer.element.size, buffer.element, buffer.device)
