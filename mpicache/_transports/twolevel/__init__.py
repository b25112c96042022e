"""The twolevel transport: a collective inside each node, one between the nodes' leaders, and another inside each node.

Each stage is a call of a sub-engine, which chooses its own transport.
"""

import functools
import itertools
import operator
from collections.abc import Sequence

from ... import _device
from ..._calls import kinds
from ..._calls.buffer import Buffer, Part
from ..._calls.call import Call
from ..._calls.peers import Peers
from ..._control.plane import Attempt
from ..._diagnostics.counters import count_call
from .. import library, pack
from ..base import SPLIT_BUFFERS, Run, Transport, Unavailable
from ..context import Context, SubEngine
from . import levels
from .levels import Levels

KINDS: tuple[kinds.Kind, ...] = (kinds.ALLREDUCE, kinds.REDUCE, kinds.BCAST, kinds.ALLGATHER, kinds.ALLGATHERV)
KINDS += (kinds.REDUCE_SCATTER, kinds.REDUCE_SCATTER_BLOCK)


class TwoLevel(Transport):
    """Hierarchical collectives, in which only one rank of each node uses the network."""

    takes_packed_lists = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._levels = None
        if context.topology.has_two_levels:
            # Host arrays take two levels only where they may not be staged.
            wanted = (
                context.control.allreduce(_device.gpus_possible(), operator.or_)
                or "staged" not in context.settings.transport
            )
            if wanted and not context.control.any(not levels.has_room()):
                self._levels = Levels(context)

    def unsupported(self, call: Call, peers: Peers) -> str | None:
        if reason := super().unsupported(call, peers) or (SPLIT_BUFFERS if peers.any_split else None):
            return reason
        if not self.context.topology.has_two_levels:
            return f"the ranks are on {self.context.topology}"
        return None if call.kind in KINDS else f"it does not carry {call.kind.name}"

    def prepare(self, call: Call, peers: Peers) -> Run:
        if self._levels is None:
            raise Unavailable(
                f"{levels.MAX_LIVE} communicators had two levels already when this one was set up: free some"
            )
        stages = _Stages(self.context, self._levels, call)
        # In these two the leader's own array can hold its node's share.
        if call.kind in (kinds.ALLREDUCE, kinds.BCAST) and not (call.bucket or library.widens(call.reduction)):
            return stages.run
        needs = pack.Needs("twolevel", True, peers.any_on_host, stages.order, self._levels.node.context.plans)
        return functools.partial(pack.run, self.context, needs, stages.run)

    def close(self) -> None:
        if self._levels:
            self._levels.close()


TRANSPORT = TwoLevel


class _Stages:
    """The calls of the sub-engines that make up one collective."""

    def __init__(self, context: Context, levels: Levels, call: Call) -> None:
        self._control, self._levels = context.control, levels
        self.order: list[int] | None = None
        if call.root is not None:
            self._root_is_here, self._root, self._root_node = levels.locate(call.root)
        elif not call.kind.elementwise:
            self.order, self._nodes, self._own_node = levels.arrangement()

    def run(self, call: Call) -> None:
        node, leaders = self._levels.node, self._levels.leaders
        within = functools.partial(self._stage, call, "within a node", node)
        between = functools.partial(self._stage, call, "between nodes", leaders)
        send, data, op, leads = call.send, call.first, call.op, leaders is not None
        alone = node.context.control.size == 1

        def spread(whole: Buffer, root: int = 0, here: bool = True) -> None:
            is_root = node.context.control.rank == root
            within(Call(kinds.BCAST, *_one_way(whole, is_root), None, root) if here and not alone else None)

        def combine(target: Buffer) -> None:
            within(None if alone and send is target else Call(kinds.REDUCE, send, target if leads else None, op, 0))

        match call.kind:
            case kinds.ALLREDUCE:
                combine(data)
                between(Call(kinds.ALLREDUCE, data, data, op))
                spread(data)
            case kinds.REDUCE:
                combine(data)
                between(Call(kinds.REDUCE, data, data if self._root_is_here else None, op, self._root_node))
                spread(data, here=self._root_is_here and self._root != 0)
            case kinds.BCAST:
                spread(data, self._root, self._root_is_here)
                between(Call(kinds.BCAST, *_one_way(data, self._root_is_here), None, self._root_node))
                spread(data, here=not self._root_is_here)
            case kinds.ALLGATHERV:
                parts = data.parts()
                own, shares = (
                    data.in_parts(parts[self._own_node]),
                    data.in_parts([_join(data, parts[each]) for each in self._nodes]),
                )
                within(None if alone else Call(kinds.ALLGATHERV, own, own))
                between(Call(kinds.ALLGATHERV, shares, shares))
                spread(_start_of(data, data.nbytes))
            case kinds.REDUCE_SCATTER:
                assert send and call.counts
                combine(send)
                counts, element = call.counts[self._own_node], send.element
                # The result has as much room as the whole, and the leader's own block comes first in its node's share.
                share = _start_of(data, sum(counts))
                totals = [sum(call.counts[each]) for each in self._nodes]
                between(Call(kinds.REDUCE_SCATTER, send, share, op, counts=totals))
                starts = itertools.accumulate(counts, initial=0)
                blocks = share.in_parts([Part(at * element.size, n, element) for at, n in zip(starts, counts)])  # noqa: B905
                scatter = (
                    Call(kinds.SCATTERV, blocks, blocks, None, 0, receives=0)
                    if leads
                    else Call(kinds.SCATTERV, None, data, None, 0)
                )
                within(None if alone else scatter)

    def _stage(self, whole: Call, where: str, engine: SubEngine | None, call: Call | None) -> None:
        """Run one stage. It is collective over all nodes, so that all hear of a failure in one."""
        with Attempt() as attempt:
            if engine and call:
                transport = engine.carry(call.named(f"{whole.label} {where}"))
                count_call(call.label, transport, call.nbytes)
        self._control.barrier(attempt.error)


def _one_way(buffer: Buffer, sends: bool) -> tuple[Buffer | None, Buffer | None]:
    return (buffer, None) if sends else (None, buffer)


def _join(buffer: Buffer, parts: Sequence[Part]) -> Part:
    return Part(parts[0].offset, sum(part.length for part in parts), buffer.element)


def _start_of(buffer: Buffer, count: int) -> Buffer:
    """The first `count` elements of a buffer."""
    return Buffer(buffer.address, count, count * buffer.element.size, buffer.element, buffer.device)
