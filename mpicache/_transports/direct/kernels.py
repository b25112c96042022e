"""An executor's share of a direct call, as kernel launches on mapped addresses."""

import functools

from ..._calls import steps
from ..._calls.call import Call
from ..._calls.peers import Peers
from ..._control.plane import Attempt
from ..._device.base import Launch, ReduceCopy
from ..._device.strides import Layout, StridedCopy
from ..base import Run, Unavailable
from ..context import Context
from . import stream_ordered


def prepare(context: Context, call: Call, peers: Peers) -> list[Launch]:
    """Collective. The functions that queue this rank's share of the call."""
    launches: list[Launch] = []
    with Attempt() as attempt:
        if peers.divisible:
            works = _share(context, call, peers)
            batches = [[work] for work in works] if steps.depend_on_order(call, peers) else [works]
            launches = [call.device.prepare(batch, call.reduction) for batch in batches if batch]
        elif copies := _strided_share(context, call, peers):
            launches = [call.device.stream.prepare_strided(copies)]
    # No executor may write until all are able to: a call in place could not be started again.
    if problem := context.control.first_error(attempt.error):
        raise Unavailable(problem)
    return launches


def on_streams(context: Context, call: Call, peers: Peers) -> Run:
    """Collective. The function that queues a stream-ordered call."""
    device = call.device if peers[context.control.rank].longest else None
    if device and not context.settings.own_gpu:
        device.is_shared |= sum(peer.gpu == device.uuid and peer.longest > 0 for peer in peers) > 1
    queue = stream_ordered.prepare(context, device, prepare(context, call, peers))

    def run(call: Call) -> None:
        assert call.on_stream
        queue(call.on_stream)

    return run


def address(context: Context, call: Call, peers: Peers, rank: int, side: str, nbytes: int) -> int:
    """Where this rank reaches a rank's "send" or "recv" buffer, of which it will use `nbytes`."""
    if rank == context.control.rank:
        return int(getattr(call, side).address)
    return context.plans.registrations.map(call.device, rank, getattr(peers[rank], side), nbytes)


def block(context: Context, call: Call, peers: Peers, rank: int, side: str, number: int) -> Layout:
    """Where this rank reaches one block of such a buffer."""
    layout = peers[rank].layout(side, number)
    return layout.moved(address(context, call, peers, rank, side, layout.nbytes))


def _share(context: Context, call: Call, peers: Peers) -> list[ReduceCopy]:
    base, works = functools.partial(address, context, call, peers), []
    for step, executors in zip(peers.steps, steps.executors_for(call, peers), strict=True):
        start, stop = steps.share_of(step.nbytes, executors, context.control.rank)
        if nbytes := stop - start:
            sources = [base(rank, "send", nbytes) + offset + start for rank, offset in step.sources]
            targets = [base(rank, "recv", nbytes) + offset + start for rank, offset in step.targets]
            works.append(ReduceCopy(sources, targets, nbytes))
    return works


def _strided_share(context: Context, call: Call, peers: Peers) -> list[StridedCopy]:
    """Two layouts of different shapes cannot be cut at the same byte, so each copy runs whole, at one of its ends."""
    locate, copies = functools.partial(block, context, call, peers), []
    for step, executors in zip(peers.steps, steps.executors_for(call, peers), strict=True):
        sender = step.sources[0][0]
        for receiver, _ in step.targets:
            # Several executors share a Bcast.
            if context.control.rank == (executors[0] if len(executors) == 1 else peers.executor_of(receiver)):
                target, source = locate(receiver, "recv", step.target_block), locate(sender, "send", step.source_block)
                if target != source:
                    copies.append(StridedCopy(target, source, step.nbytes))
    return copies
