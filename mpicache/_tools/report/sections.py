"""A job's figures, summed over its ranks and sorted into the sections of a report.

The terminal and the page show the same sections. Text is escaped only where it is shown.
"""

import dataclasses
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._diagnostics.wording import counted, duration, name_ranks, percent, size
from ..._memory.cache import OVERSIZE
from ..._params import PARAMETERS, Settings
from . import advice, charts
from .job import Job
from .load import Bucket, Rank
from .markup import Markup

_MOST_LINES = 4
_MOST_LISTINGS = 16


class Share(NamedTuple):
    """A table cell that is a percentage. The page also draws it as a bar."""

    value: float

    def __str__(self) -> str:
        return percent(self.value)


Row = list[str | Share]


@dataclass
class Section:
    """One titled part of a report. Its charts and listings show only on the page."""

    title: str
    text: str = ""
    columns: list[str] = field(default_factory=list)
    """The heads of its table. One that starts with > is of figures, which align right."""
    rows: list[Row] = field(default_factory=list)
    """The rows of its table, the most important first."""
    changes: list[advice.Change] = field(default_factory=list)
    charts: list[Markup] = field(default_factory=list)
    listings: dict[str, list[str]] = field(default_factory=dict)


class Report(NamedTuple):
    """All that is shown about one job."""

    headline: str
    notes: list[str]
    sections: list[Section]


def build(job: Job) -> Report:
    headline = counted(job.size, "rank")
    if hosts := {rank.host for rank in job.ranks if rank.host}:
        headline += f" on {counted(len(hosts), 'host')}, {duration(job.duration)}"
    parts = (_advice, _waiting, _calls, _memory, _buckets, _fallbacks, _last_calls, _parameters)
    return Report(headline, job.notes, [section for part in parts if (section := part(job))])


def _advice(job: Job) -> Section:
    changes = advice.changes(job)
    return Section(
        "What would help", "" if changes else "The figures call for no change of parameter.", changes=changes
    )


def _waiting(job: Job) -> Section:
    late, verdict = advice.late_ranks(job)
    waits = advice.waits(job)
    return Section("Waiting", verdict, charts=[charts.waiting_times(waits, set(late))] if len(waits) > 1 else [])


def _calls(job: Job) -> Section:
    counts, volumes, timed = (Counter[tuple[str, str]]() for _ in range(3))
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    for rank in job.ranks:
        for method, transports in rank.calls.items():
            for transport, calls in transports.items():
                key = method, transport
                counts[key] += calls.count
                volumes[key] += calls.bytes
                if time := rank.seconds.get(method, {}).get(transport):
                    seconds[key] += time
                    timed[key] += calls.count
    total = sum(seconds.values())
    rows: list[Row] = []
    for key in sorted(+counts, key=lambda key: (-seconds[key], -volumes[key], key)):
        time = seconds[key]
        times: Row = [duration(time / timed[key]), duration(time), Share(time / total)] if timed[key] else ["-"] * 3
        rows.append([*key, f"{counts[key]:,}", size(volumes[key] / counts[key]), *times])
    columns = ["method", "transport", ">calls", ">mean size", ">mean time", ">time", ">share"]
    return Section("Calls", "Summed over the ranks." if rows else "None.", columns, rows)


def _memory(job: Job) -> Section:
    rows: list[Row] = []
    histories = []
    users: dict[str, list[Rank]] = defaultdict(list)
    for rank in job.ranks:
        for name, pool in rank.pools.items():
            if pool.hits or pool.misses or pool.spills:
                users[name].append(rank)
    for name, ranks in sorted(users.items()):
        ranks.sort(key=lambda rank: -rank.pools[name].peak_bytes)
        pools = [rank.pools[name] for rank in ranks]
        hits, misses = sum(pool.hits for pool in pools), sum(pool.misses for pool in pools)
        losses = sum(pool.evictions for pool in pools), sum(pool.spills for pool in pools)
        peak = [size(pools[0].peak_bytes), str(ranks[0].rank)]
        rows.append([name, *peak, *_requests(hits, misses), *(f"{count:,}" for count in losses)])
        if drawn := [rank for rank in ranks if rank.history.get(name)]:
            histories.append(_history(job, name, drawn))
    columns = ["pool", ">highest peak", ">on rank", ">requests", ">hits", ">evictions", ">spills"]
    return Section("Memory", "Live and cached bytes together." if rows else "None.", columns, rows, charts=histories)


def _history(job: Job, pool: str, ranks: list[Rank]) -> Markup:
    """The chart of a pool's bytes over time. `ranks` go from the highest peak to the lowest."""
    named = {f"rank {rank.rank}": rank for rank in ranks}
    if len(ranks) > _MOST_LINES:
        chosen = {"highest": ranks[0], "median": ranks[len(ranks) // 2], "lowest": ranks[-1]}
        named = {f"rank {rank.rank} ({word} peak)": rank for word, rank in chosen.items()}
    lines = {label: sorted(rank.history[pool], key=lambda point: point[0]) for label, rank in named.items()}
    return charts.held_bytes(pool, lines, max(job.duration, *(points[-1][0] for points in lines.values())))


def _buckets(job: Job) -> Section | None:
    groups: dict[tuple[str, str], list[Bucket]] = defaultdict(list)
    for rank in job.ranks:
        for pool, buckets in rank.buckets.items():
            for name, bucket in buckets.items():
                groups[pool, name].append(bucket)
    totals = {key: _total(group) for key, group in groups.items()}
    rows: list[Row] = []
    for (pool, name), each in sorted(totals.items(), key=lambda item: -item[1].misses * item[1].block_bytes):
        label = f"oversize, to {size(each.block_bytes)}" if name == OVERSIZE else size(each.block_bytes)
        waste = Share(advice.waste(name, each))
        rows.append([pool, label, *_requests(each.hits, each.misses), f"{each.misses:,}", f"{each.evictions:,}", waste])
    columns = ["pool", ">size class", ">requests", ">hits", ">misses", ">evictions", ">waste"]
    text = "Those that allocated most come first. Waste is the share of a block that was not asked for."
    return Section("Buckets", text, columns, rows) if rows else None


def _total(buckets: list[Bucket]) -> Bucket:
    sums = {each.name: sum(getattr(bucket, each.name) for bucket in buckets) for each in dataclasses.fields(Bucket)}
    return Bucket(**{**sums, "block_bytes": max(bucket.block_bytes for bucket in buckets)})


def _fallbacks(job: Job) -> Section:
    counts = Counter[tuple[str, str, str]]()
    ranks: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for rank in job.ranks:
        for each in rank.fallbacks:
            counts[key := (each.method, each.transport, each.reason)] += each.count
            ranks[key].append(rank.rank)
    rows: list[Row] = [[*key[:2], f"{count:,}", name_ranks(ranks[key]), key[2]] for key, count in counts.most_common()]
    return Section("Fallbacks", "" if rows else "None.", ["method", "transport", ">count", "where", "reason"], rows)


def _last_calls(job: Job) -> Section | None:
    """Each rank's last call. The ranks that differ come first: after a hang they are the ones to look at."""
    latest: dict[str, list[int]] = defaultdict(list)
    lists: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank in job.ranks:
        if rank.last_calls:
            latest[rank.last_calls[-1]].append(rank.rank)
            lists[tuple(rank.last_calls)].append(rank.rank)
    if not latest:
        return None
    rows: list[Row] = [[name_ranks(latest[call]), call] for call in sorted(latest, key=lambda call: len(latest[call]))]
    odd = sorted(lists, key=lambda calls: (len(latest[calls[-1]]), len(lists[calls])))[:_MOST_LISTINGS]
    listings = {f"Earlier calls of {name_ranks(lists[calls])}": list(calls) for calls in odd if len(calls) > 1}
    return Section("Last calls", "", ["where", "call"], rows, listings=listings)


def _parameters(job: Job) -> Section | None:
    rows: list[Row] = []
    for parameter in PARAMETERS:
        default = parameter.show(Settings())
        values: dict[str, list[int]] = defaultdict(list)
        for rank in job.ranks:
            values[rank.parameters.get(parameter.name, default)].append(rank.rank)
        rows += [[parameter.name, name_ranks(ranks), value] for value, ranks in values.items() if value != default]
    return Section("Parameters that were changed", "", ["name", "where", "value"], rows) if rows else None


def _requests(hits: int, misses: int) -> Row:
    return [f"{hits + misses:,}", Share(hits / (hits + misses or 1))]
