"""The way and the rate of messages between each pair of GPUs, as the user's parameters send them."""

import functools
import itertools
import time
from typing import Any

import numpy as np
from mpi4py import MPI

from . import arrays
from .results import Link
from .steps import Counted, Fault, Severity, Steps
from .survey import Member

Pair = tuple[int, int]

_MOST_GPUS_IN_ALL_PAIRS = 16
_MOST_PAIRS_IN_TURN = 36
_SIZES = (1 << 20, 8 << 20, 64 << 20)
_QUICK = 5e-4  # Seconds. In a message that takes less, latency hides the rate, so the next size is tried.
_TRIPS = 3


def measure(steps: Steps, comm: Any, members: list[Member], pairs: list[Pair]) -> tuple[list[Link], Fault | None]:
    """Collective. Rank 0 gets the links that could be measured, and all ranks the first fault."""
    mine: list[Link] = []
    first = None

    def take_part(round_: list[Pair]) -> None:
        for pair in round_:
            if comm.rank in pair:
                link = _measure(comm, steps.world, pair, members)
                mine.extend([link] * (comm.rank == pair[0]))

    for round_ in _rounds(pairs):
        others = f", and {len(round_) - 1} more pairs" * (len(round_) > 1)
        name = f"messages between ranks {round_[0][0]} and {round_[0][1]}{others}"
        try:
            steps.run(name, functools.partial(take_part, round_))
        except Fault as fault:
            if fault.severity is Severity.RAISED:
                raise
            first = first or fault
    return sorted(itertools.chain.from_iterable(steps.world.gather(mine) or ())), first


def pairs(members: list[Member], own_gpu: bool, all_links: bool) -> list[Pair]:
    """Each GPU's first rank stands for it, and is also paired with its second.

    Among many GPUs, one is paired with those of its node, and with the one in its place on the next node.
    """
    sharing: dict[tuple[int, object], list[int]] = {}
    for rank, member in enumerate(members):
        sharing.setdefault((member.node, rank if own_gpu else member.gpu), []).append(rank)
    found = {(ranks[0], ranks[1]) for ranks in sharing.values() if len(ranks) > 1}
    firsts = [ranks[0] for ranks in sharing.values()]
    if all_links or len(firsts) <= _MOST_GPUS_IN_ALL_PAIRS:
        return sorted({*found, *itertools.combinations(firsts, 2)})
    by_node: dict[int, list[int]] = {}
    for rank in firsts:
        by_node.setdefault(members[rank].node, []).append(rank)
    nodes = list(by_node.values())
    for node, following in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
        found.update(itertools.combinations(node, 2))
        found.update((min(each), max(each)) for each in zip(node, following, strict=False) if each[0] != each[1])
    return sorted(found)


def _rounds(pairs: list[Pair]) -> list[list[Pair]]:
    """A few pairs take turns, so that none slows another. Of many, those that have no rank in common run at once."""
    if len(pairs) <= _MOST_PAIRS_IN_TURN:
        return [[pair] for pair in pairs]
    rounds: dict[int, list[Pair]] = {}
    busy: dict[int, set[int]] = {rank: set() for pair in pairs for rank in pair}
    for one, other in pairs:
        number = next(each for each in itertools.count() if each not in busy[one] and each not in busy[other])
        rounds.setdefault(number, []).append((one, other))
        busy[one].add(number)
        busy[other].add(number)
    return list(rounds.values())


def _measure(comm: Any, plain: MPI.Intracomm, pair: Pair, members: list[Member]) -> Link:
    """Both ranks of the pair call this. The first one's times count."""
    leads = comm.rank == pair[0]
    peer, wrong = pair[leads], None
    for seed, nbytes in enumerate(_SIZES):
        pattern, count = arrays.Pattern(seed, "int32"), nbytes // 4
        source = arrays.on_gpu(pattern.of(comm.rank, count))
        target = arrays.on_gpu(np.full(count, arrays.UNWRITTEN, "int32"))
        trips = []
        for _ in range(_TRIPS):
            plain.sendrecv(None, peer, source=peer)
            counted, start = Counted(), time.perf_counter()
            for method, array in [(comm.Send, source), (comm.Recv, target)][:: 1 if leads else -1]:
                method(array, peer)
            seconds, taken = (time.perf_counter() - start) / 2, counted.transports()
            # A message is staged if its receiver is held up, so a trip that was not says more of the link.
            trips.append(("staged" in taken, seconds, taken))
        _, seconds, taken = min(trips, key=lambda trip: trip[:2])
        try:
            arrays.compare(target, pattern.of(peer, count), f"the message from rank {peer} to {comm.rank}")
        except Fault as fault:
            wrong = str(fault)
        verdicts = [(wrong, leads and seconds > _QUICK)]
        verdicts.append(plain.sendrecv(verdicts[0], peer, source=peer))
        # The rank whose own message was right raises too, so that no rate is shown.
        if wrong := next(filter(None, (text for text, _ in verdicts)), None):
            raise Fault(Severity.WRONG, wrong)
        if any(is_enough for _, is_enough in verdicts):
            break
    return Link(pair, _kind(members[pair[0]], members[pair[1]], taken), nbytes / seconds, nbytes)


def _kind(one: Member, other: Member, taken: set[str]) -> str:
    way = "through the host" if "staged" in taken else "by CUDA-aware MPI" if "aware" in taken else None
    if one.node != other.node:
        return f"other node, {way}"
    if one.gpu == other.gpu:
        return f"same GPU, {way}" if way else "same GPU"
    return way or "peer access"
