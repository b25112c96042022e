"""An executor's share of a direct call, as kernel launches on mapped addresses."""

from collections.abc import Callable

from ..._calls import steps
from ..._calls.call import Call
from ..._calls.peers import Peers
from ..._control.plane import Attempt
from ..._device.base import ReduceCopy
from ..base import Unavailable
from ..context import Context


def prepare(context: Context, call: Call, peers: Peers) -> list[Callable[[], None]]:
    """Collective. The functions that queue this rank's share of the call."""
    launches: list[Callable[[], None]] = []
    with Attempt() as attempt:
        works = _share(context, call, peers)
        batches = [[work] for work in works] if steps.depend_on_order(call, peers) else [works]
        launches = [call.device.prepare(batch, call.reduction) for batch in batches if batch]
    # No executor may write until all are able to: a call in place could not be started again.
    if problem := context.control.first_error(attempt.error):
        raise Unavailable(problem)
    return launches


def _share(context: Context, call: Call, peers: Peers) -> list[ReduceCopy]:
    me = context.control.rank

    def address(rank: int, side: str, nbytes: int) -> int:
        if rank == me:
            return int(getattr(call, side).address)
        return context.plans.registrations.map(call.device, rank, getattr(peers[rank], side), nbytes)

    works = []
    for step, executors in zip(peers.steps, steps.executors_for(call, peers), strict=True):
        start, stop = steps.share_of(step.nbytes, executors, me)
        if nbytes := stop - start:
            sources = [address(rank, "send", nbytes) + offset + start for rank, offset in step.sources]
            targets = [address(rank, "recv", nbytes) + offset + start for rank, offset in step.targets]
            works.append(ReduceCopy(sources, targets, nbytes))
    return works
