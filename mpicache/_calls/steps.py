"""The steps that a collective amounts to. `direct` and `shared` see nothing else of it."""

from collections.abc import Iterator, Sequence

from .._errors import MismatchError
from .._memory.alignment import round_up
from .call import Call, misfit
from .kinds import ALLTOALL, Pattern
from .peers import Peers, Step

_Ends = list[tuple[int, int]]
_READ_WHAT_OTHERS_WRITE = (Pattern.SCAN, Pattern.EXSCAN, Pattern.ALLTOALL, Pattern.REDUCE_SCATTER)


def of(call: Call, peers: Peers) -> list[Step]:
    """The steps of a call on one node. Raises MismatchError, on all ranks alike, if a block does not fit its place."""
    steps = []
    for senders, receivers in _ends(call.kind.pattern, len(peers), call.root or 0):
        sends = [(rank, *peers[rank].sends[block]) for rank, block in senders]
        recvs = [(rank, *peers[rank].recvs[block]) for rank, block in receivers]
        sender, _, nbytes = sends[0]
        for rank, _, length in sends + recvs:
            if length != nbytes and (problem := misfit(call.kind, sender, nbytes, rank, length)):
                raise MismatchError(problem)
        sources = [(rank, offset) for rank, offset, _ in sends]
        targets = [(rank, at) for rank, at, _ in recvs if not (peers[rank].in_place and sources == [(rank, at)])]
        if nbytes and targets:
            steps.append(Step(nbytes, sources, targets, senders[0][1], receivers[0][1]))
    return steps


def _ends(pattern: Pattern, size: int, root: int) -> Iterator[tuple[_Ends, _Ends]]:
    """Each step's sources and targets, as ranks with the number of a block."""
    ranks = range(size)

    def block(number: int, holders: Sequence[int] = ranks) -> _Ends:
        return [(rank, number) for rank in holders]

    match pattern:
        case Pattern.ALLREDUCE:
            yield block(0), block(0)
        case Pattern.REDUCE:
            yield block(0), block(0, [root])
        case Pattern.BCAST:
            yield block(0, [root]), block(0, [rank for rank in ranks if rank != root])
        case Pattern.SCAN:
            yield from ((block(0, ranks[: rank + 1]), block(0, [rank])) for rank in reversed(ranks))
        case Pattern.EXSCAN:
            yield from ((block(0, ranks[:rank]), block(0, [rank])) for rank in reversed(ranks[1:]))
        case Pattern.GATHER:
            yield from ((block(0, [rank]), block(rank, [root])) for rank in ranks)
        case Pattern.SCATTER:
            yield from ((block(rank, [root]), block(0, [rank])) for rank in ranks)
        case Pattern.ALLGATHER:
            yield from ((block(0, [rank]), block(rank)) for rank in ranks)
        case Pattern.ALLTOALL:
            yield from ((block(to, [rank]), block(rank, [to])) for rank in ranks for to in ranks)
        case Pattern.REDUCE_SCATTER:
            yield from ((block(rank), block(0, [rank])) for rank in ranks)


def depend_on_order(call: Call, peers: Peers) -> bool:
    """True if an in-place step overwrites what another step reads."""
    return call.kind.pattern in _READ_WHAT_OTHERS_WRITE and peers.any_in_place


def need_scratch(call: Call, peers: Peers) -> bool:
    """True if an in-place step overwrites a later step's input, so that running them in order does not help."""
    return (call.kind is ALLTOALL or call.kind.counted) and depend_on_order(call, peers)


def executors_for(call: Call, peers: Peers) -> list[tuple[int, ...]]:
    """On GPUs, the ranks that share the bytes of each step.

    Any GPU but the step's own would make its data cross twice. And where a call has a step for each rank, the step runs
    at the one source or target that the others share, so that each byte crosses once and all GPUs have work.
    """
    everyone, pattern, steps = tuple(peers.executors), call.kind.pattern, peers.steps
    # Steps that depend on order need each byte to have one executor in all of them. Scratch removes that need.
    in_order = depend_on_order(call, peers) and not need_scratch(call, peers)
    if len(everyone) <= 1 or not peers[everyone[0]].gpu or in_order:
        return [everyone] * len(steps)

    def at(ends: _Ends) -> tuple[int, ...]:
        return tuple(sorted({peers.executor_of(rank) for rank, _ in ends}))

    if pattern in (Pattern.GATHER, Pattern.ALLGATHER, Pattern.ALLTOALL):
        return [at(step.sources) for step in steps]
    if pattern in (Pattern.SCATTER, Pattern.REDUCE_SCATTER):
        return [at(step.targets) for step in steps]
    return [at(step.sources + step.targets) for step in steps]


def share_of(nbytes: int, executors: Sequence[int], rank: int) -> tuple[int, int]:
    """The range of a step's bytes that `rank` works on. It is empty for a rank that is no executor."""
    if rank not in executors:
        return 0, 0
    width = round_up(-(-nbytes // len(executors)))
    start = executors.index(rank) * width
    return min(start, nbytes), min(start + width, nbytes)
