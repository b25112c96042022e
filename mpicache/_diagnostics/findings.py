"""What a job's figures say about the program: the changes to it that would gain most.

The report passes the figures of all ranks, and the summary those of rank 0. A healthy job has no finding.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import staging
from .libraries import LIBRARIES, Library
from .methods import ON_BUFFERS, Family, family_of
from .wording import counted, duration, name_ranks, percent, size

Figures = Mapping[str, Any]
"""One rank's, with the keys of a statistics file. One that an older file lacks is None or empty."""

# These are for each rank, on average.
_SOME_BYTES = 1 << 20
_MANY_BYTES = 16 << 20
_MANY_MESSAGES = 1000
_LEAST_SECONDS = 0.1
_LEAST_RATE = 256 << 10  # Bytes a second. Copying less to the host costs next to nothing.

_NEXT_TO_NONE = 0.01
_LEAST_SHARE = 0.1
_LEAST_SHARE_STAGING = 0.02
_MOST_METHODS = 3


class Finding(NamedTuple):
    """What was found, and what to do about it. Each is one or more sentences."""

    fact: str
    remedy: str


def find(ranks: Sequence[Figures]) -> list[Finding]:
    """The findings, those with the largest likely gain first."""
    return [each for finder in (_host_arrays, _lowercase_calls, _staged_messages) if (each := finder(ranks))]


def is_of_message(method: str, transport: str) -> bool:
    """Whether a fallback is the reason why a message was staged."""
    return transport == "direct" and family_of(method) in (Family.MESSAGE, Family.LOWERCASE)


def device_messages(ranks: Sequence[Figures]) -> tuple[int, int, int]:
    """The number of calls that sent or received device arrays, how many of them were staged, and the bytes of those."""
    total = staged = nbytes = 0
    explained = {each["method"] for rank in ranks for each in rank["fallbacks"] if each["transport"] == "direct"}
    for method, transport, each, _ in _calls(ranks, Family.MESSAGE, Family.LOWERCASE):
        # A lowercase call pickles a small array by design.
        if transport != "native" and (family_of(method) is Family.MESSAGE or method in explained):
            total += each["count"]
            if transport == "staged":
                staged, nbytes = staged + each["count"], nbytes + each["bytes"]
    return total, staged, nbytes


def _calls(ranks: Sequence[Figures], *families: Family) -> Iterator[tuple[str, str, Any, float]]:
    """Each rank's methods of these families, on each transport, with their count and bytes, and their seconds."""
    for rank in ranks:
        for method, transports in rank["calls"].items():
            for transport, each in transports.items() if family_of(method) in families else ():
                yield method, transport, each, rank["seconds"].get(method, {}).get(transport, 0.0)


def _host_arrays(ranks: Sequence[Figures]) -> Finding | None:
    """The program worked on a GPU, and copied to the host by itself to communicate."""
    users = [rank for rank in ranks if rank["used_gpu"] and rank["traffic"] and rank["size"] != 1]
    if not users:
        return None
    device = sum(rank["traffic"]["device_bytes"] for rank in ranks if rank["traffic"])
    host, pickled = (sum(rank["traffic"][key] for rank in users) for key in ("host_bytes", "pickled_bytes"))
    names = {name for rank in users for name in rank["libraries"]}
    known = [each for each in LIBRARIES if each.name in names and (each.switch or each.bypasses)]
    least = sum(max(_MANY_BYTES if device else _SOME_BYTES, _LEAST_RATE * rank["duration"]) for rank in users)
    # A library that keeps its calls from mpicache leaves no bytes to count.
    if (device or not known) and host + pickled < max(least, device / _NEXT_TO_NONE):
        return None
    who = "The job" if len(users) == users[0]["size"] else name_ranks(rank["rank"] for rank in users).capitalize()
    passed = f"only {size(device)} of device arrays" if device else "no device array"
    ways = [f"{size(nbytes)} as {way}" for nbytes, way in ((host, "host arrays"), (pickled, "pickles")) if nbytes]
    fact = f"{who} used a GPU but passed {passed} to mpicache" + f", and {' and '.join(ways)}" * bool(ways) + "."
    general = (
        "If that data comes from the GPU, pass the device arrays themselves, with no copy to the host. "
        "If a library makes the calls, turn on its switch for CUDA-aware MPI, and start the program with mpicache run."
    )
    return Finding(fact, " ".join(map(_remedy_for, known)) or general)


def _remedy_for(library: Library) -> str:
    if library.bypasses:
        return f"{library.name} calls MPI from C, where mpicache can neither see nor speed up its calls."
    cause = f"{library.name} copies its arrays to the host unless its switch is on ({library.switch})."
    if library.asks_in is None:
        return f"{cause} Set that, and start the program with mpicache run."
    return f"{cause} Start the program with mpicache run, which sets it unless you have turned it off."


def _lowercase_calls(ranks: Sequence[Figures]) -> Finding | None:
    """Pickling took a good part of the run."""
    costs = {method: sum(rank["pickling_seconds"].get(method, 0.0) for rank in ranks) for method in ON_BUFFERS}
    count = nbytes = 0
    spent = 0.0
    for _, _, each, seconds in _calls(ranks, Family.LOWERCASE):
        count, nbytes, spent = count + each["count"], nbytes + each["bytes"], spent + seconds
    cost, run = sum(costs.values()), sum(rank["duration"] for rank in ranks)
    if not run or cost < max(_LEAST_SECONDS * len(ranks), _LEAST_SHARE * run):
        return None
    worst = sorted(costs, key=lambda method: -costs[method])[:_MOST_METHODS]
    pairs = [
        f"{ON_BUFFERS[method]} for {method}" for method in worst if costs[method] >= _LEAST_SHARE * costs[worst[0]]
    ]
    data = f", with {size(nbytes)}," if nbytes else ""
    return Finding(
        f"{counted(count, 'lowercase call')}{data} took {percent(min(1.0, spent / run))} of the run"
        f" ({duration(spent / len(ranks))}{' a rank' * (len(ranks) > 1)}). They pickle and copy what they send.",
        f"Send the data as arrays, into arrays that the receivers have made: use {', '.join(pairs)}.",
    )


def _staged_messages(ranks: Sequence[Figures]) -> Finding | None:
    """Many device messages went through the host, for a reason that the user can remove."""
    reasons = Counter[str]()
    for rank in ranks:
        for each in rank["fallbacks"]:
            if is_of_message(each["method"], each["transport"]):
                reasons[each["reason"]] += each["count"]
    total, staged, nbytes = device_messages(ranks)
    # Each staged send gives its receiver this reason too.
    of_senders = reasons.total() - reasons[staging.SENT_BY_MPI]
    reasons[staging.SENT_BY_MPI] -= of_senders
    curable = Counter({reason: count for reason, count in (+reasons).items() if reason in staging.REMEDIES})
    if not (curable and staged):
        return None
    share = curable.total() / (+reasons).total()
    is_much = share * nbytes >= _MANY_BYTES * len(ranks) or share * staged >= _MANY_MESSAGES * len(ranks)
    if not is_much or share * staged < _LEAST_SHARE * total:
        return None
    times = [time for _, way, _, time in _calls(ranks, Family.MESSAGE, Family.LOWERCASE) if way == "staged"]
    # An older file has no time for requests.
    if all(times) and sum(times) < _LEAST_SHARE_STAGING * sum(rank["duration"] for rank in ranks):
        return None
    ((reason, _),) = curable.most_common(1)
    return Finding(
        f"{staged:,} of {total:,} sends and receives of device arrays, with {size(nbytes)}, were staged through the "
        f"host. Many were because {reason}.",
        staging.REMEDIES[reason],
    )
