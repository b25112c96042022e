"""The direct transport: executors map the ranks' own arrays and run one kernel. Nothing is copied."""

from collections.abc import Callable

from ..._calls import steps
from ..._calls.call import Call
from ..._control.plane import Attempt
from ..._device.base import ReduceCopy
from ..context import Context, Unavailable
from ..peer_info import PeerInfo


def kernels_for(context: Context, call: Call, offers: list[PeerInfo]) -> list[Callable[[], None]]:
    """Collective. The functions that queue this rank's share of the call."""
    plan = steps.of(call, offers)
    kernels: list[Callable[[], None]] = []
    with Attempt() as attempt:
        works = _works(context, call, offers, plan)
        batches = [[work] for work in works] if steps.tangled(call, offers) else [works]
        kernels = [call.device.prepare(batch, call.reduction) for batch in batches if batch]
    # No executor may write until all are able to: a call in place could not be started again.
    if problem := context.team.agree(attempt.problem):
        raise Unavailable(problem)
    return kernels


def prepare(context: Context, call: Call, offers: list[PeerInfo]) -> Callable[[Call], None]:
    """Collective. Returns the function that runs this call, and any later one with the same fingerprints."""
    kernels, perform = kernels_for(context, call, offers), context.team.perform
    work = [*kernels, call.device.stream.synchronize] if kernels else []
    return lambda _: perform(work)


def _works(context: Context, call: Call, offers: list[PeerInfo], plan: list[steps.Step]) -> list[ReduceCopy]:
    """This rank's share of each step."""
    me = context.team.rank

    def address(rank: int, side: str, nbytes: int) -> int:
        if rank == me:
            return int(getattr(call, side).address)
        return context.links.mappings.address(call.device, rank, getattr(offers[rank], side), nbytes)

    works = []
    for step, executors in zip(plan, steps.executors_for(call, offers, plan), strict=True):
        start, stop = steps.share_of(step.nbytes, executors, me)
        if nbytes := stop - start:
            sources = [address(rank, "send", nbytes) + offset + start for rank, offset in step.sources]
            targets = [address(rank, "recv", nbytes) + offset + start for rank, offset in step.targets]
            works.append(ReduceCopy(sources, targets, nbytes))
    return works
