"""The steps that a collective amounts to. `direct` and `shared` see nothing else of it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._errors import MismatchError
from .._transports.peer_info import PeerInfo, executors_of
from .alignment import round_up
from .call import UNEVEN, Call, misfit

_Ends = list[tuple[int, int]]


class Step(NamedTuple):
    """Combine the sources' bytes in rank order (copy them, if there is one source) and give them to the targets."""

    nbytes: int
    sources: _Ends
    """Ranks, each with an offset into its send buffer."""
    targets: _Ends
    """Ranks, each with an offset into its receive buffer."""


def of(call: Call, offers: list[PeerInfo]) -> list[Step]:
    """Raises MismatchError, on all ranks alike, if a block does not fit where it goes."""
    steps = []
    for senders, receivers in _pattern(call.family, len(offers), call.root or 0):
        sends = [(rank, *offers[rank].sends[block]) for rank, block in senders]
        recvs = [(rank, *offers[rank].recvs[block]) for rank, block in receivers]
        sender, _, nbytes = sends[0]
        for rank, _, length in sends + recvs:
            if length != nbytes and (problem := misfit(call.method, sender, nbytes, rank, length)):
                raise MismatchError(problem)
        sources = [(rank, offset) for rank, offset, _ in sends]
        targets = [(rank, at) for rank, at, _ in recvs if not (offers[rank].in_place and sources == [(rank, at)])]
        if nbytes and targets:
            steps.append(Step(nbytes, sources, targets))
    return steps


def leaves_room(call: Call, offers: list[PeerInfo]) -> bool:
    """Whether some block may be shorter than the place for it. Raises as `of` does, where the blocks are known."""
    if not any(offer.sends for offer in offers):
        return call.method in UNEVEN
    of(call, offers)
    sent, received = (
        sum(nbytes for offer in offers for _, nbytes in getattr(offer, side)) for side in ("sends", "recvs")
    )
    return call.method in UNEVEN and received > sent


def _pattern(family: str, size: int, root: int) -> Iterator[tuple[_Ends, _Ends]]:
    """Each step's sources and targets, as ranks with the number of a block."""
    ranks = range(size)

    def block(number: int, holders: Sequence[int] = ranks) -> _Ends:
        return [(rank, number) for rank in holders]

    match family:
        case "Allreduce":
            yield block(0), block(0)
        case "Reduce":
            yield block(0), block(0, [root])
        case "Bcast":
            yield block(0, [root]), block(0, [rank for rank in ranks if rank != root])
        case "Scan":
            yield from ((block(0, ranks[: rank + 1]), block(0, [rank])) for rank in reversed(ranks))
        case "Exscan":
            yield from ((block(0, ranks[:rank]), block(0, [rank])) for rank in reversed(ranks[1:]))
        case "Gather":
            yield from ((block(0, [rank]), block(rank, [root])) for rank in ranks)
        case "Scatter":
            yield from ((block(rank, [root]), block(0, [rank])) for rank in ranks)
        case "Allgather":
            yield from ((block(0, [rank]), block(rank)) for rank in ranks)
        case "Alltoall":
            yield from ((block(to, [rank]), block(rank, [to])) for rank in ranks for to in ranks)
        case "Reduce_scatter":
            yield from ((block(rank), block(0, [rank])) for rank in ranks)


def tangled(call: Call, offers: list[PeerInfo]) -> bool:
    """Whether one step overwrites what another reads."""
    return call.family in ("Scan", "Exscan", "Alltoall", "Reduce_scatter") and any(offer.in_place for offer in offers)


def knotted(call: Call, offers: list[PeerInfo]) -> bool:
    """Whether it does so even if the steps run one after another, in the order given."""
    return call.method in ("Alltoall", "Alltoallv", "Reduce_scatter") and tangled(call, offers)


def executors_for(call: Call, offers: list[PeerInfo], steps: list[Step]) -> list[tuple[int, ...]]:
    """On GPUs, the ranks that share the bytes of each step.

    Any GPU but the step's own would make its data cross twice. And where a call has a step for each rank, the step runs
    at the one source or target that the others share, so that each byte crosses once and all GPUs have work.
    """
    everyone = tuple(executors_of(offers))
    # Tangled steps are safe only if each byte has the same executor in all of them. But an Alltoall's are never direct.
    if len(everyone) <= 1 or not offers[everyone[0]].gpu or (tangled(call, offers) and call.family != "Alltoall"):
        return [everyone] * len(steps)
    first = {offers[rank].gpu: rank for rank in everyone}

    def at(ends: _Ends) -> tuple[int, ...]:
        return tuple(sorted({rank if offers[rank].own_gpu else first[offers[rank].gpu] for rank, _ in ends}))

    if call.family in ("Gather", "Allgather", "Alltoall"):
        return [at(step.sources) for step in steps]
    if call.family in ("Scatter", "Reduce_scatter"):
        return [at(step.targets) for step in steps]
    return [at(step.sources + step.targets) for step in steps]


def share_of(nbytes: int, executors: Sequence[int], rank: int) -> tuple[int, int]:
    """The range of a step's bytes that `rank` works on. It is empty for a rank that is no executor."""
    if rank not in executors:
        return 0, 0
    width = round_up(-(-nbytes // len(executors)))
    start = executors.index(rank) * width
    return min(start, nbytes), min(start + width, nbytes)
