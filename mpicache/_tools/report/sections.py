"""A job's figures, summed over its ranks and sorted into the sections of a report.

The terminal and the page show the same sections. Text is escaped only where it is shown.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._diagnostics import findings, staging
from ..._diagnostics.findings import Finding
from ..._diagnostics.methods import Family, family_of
from ..._diagnostics.wording import counted, duration, name_ranks, percent, size
from ..._memory.cache import OVERSIZE
from ..._params import PARAMETERS, Settings
from . import advice, charts
from .job import Job
from .load import Bucket, Rank
from .markup import Markup

_MOST_LINES = 4
_MOST_LISTINGS = 16
_APART = (Family.FILE, Family.WINDOW, Family.LOCAL)
_SHORTEST = 1e-9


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
    remarks: list[str] = field(default_factory=list)
    """Lines below its table."""
    findings: list[Finding] = field(default_factory=list)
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
    calls = (_advice, _waiting, _calls, _staged_messages, _other_calls)
    parts = (*calls, _memory, _buckets, _fallbacks, _last_calls, _parameters)
    return Report(headline, job.notes, [section for part in parts if (section := part(job))])


def _advice(job: Job) -> Section:
    found, changes = findings.find(job.figures), advice.changes(job)
    text = "" if found or changes else "The figures call for no change."
    return Section("What would help", text, findings=found, changes=changes)


def _waiting(job: Job) -> Section:
    late, verdict = advice.late_ranks(job)
    waits = advice.waits(job)
    return Section("Waiting", verdict, charts=[charts.waiting_times(waits, set(late))] if len(waits) > 1 else [])


@dataclass
class _Sum:
    """The calls of one method on one transport, on all ranks."""

    count: int = 0
    bytes: int = 0
    seconds: float = 0.0
    timed_count: int = 0
    timed_bytes: int = 0


def _sums(job: Job, wanted: Callable[[Family], bool]) -> dict[tuple[str, str], _Sum]:
    """By method and transport, those that took longest first."""
    sums: dict[tuple[str, str], _Sum] = defaultdict(_Sum)
    for rank in job.ranks:
        for method, transports in rank.calls.items():
            for transport, calls in transports.items():
                if calls.count and wanted(family_of(method)):
                    each = sums[method, transport]
                    each.count += calls.count
                    each.bytes += calls.bytes
                    if time := rank.seconds.get(method, {}).get(transport):
                        each.seconds += time
                        each.timed_count += calls.count
                        each.timed_bytes += calls.bytes
    return dict(sorted(sums.items(), key=lambda item: (-item[1].seconds, -item[1].bytes, item[0])))


def _calls(job: Job) -> Section:
    sums = _sums(job, lambda family: family not in _APART)
    total = sum(each.seconds for each in sums.values())
    rows: list[Row] = []
    for key, each in sums.items():
        time = each.seconds
        times: Row = [duration(time / each.timed_count), duration(time), Share(time / total)] if time else ["-"] * 3
        rows.append([*key, f"{each.count:,}", size(each.bytes / each.count), *times])
    columns = ["method", "transport", ">calls", ">mean size", ">mean time", ">time", ">share"]
    return Section("Calls", "Summed over the ranks." if rows else "None.", columns, rows)


def _other_calls(job: Job) -> Section | None:
    rows: list[Row] = []
    for (method, transport), each in _sums(job, lambda family: family in _APART).items():
        # A file may hold a time that is too short to divide by.
        rate = f"{size(each.timed_bytes / each.seconds)}/s" if each.seconds >= _SHORTEST else "-"
        figures = [f"{each.count:,}", size(each.bytes), duration(each.seconds) if each.seconds else "-", rate]
        rows.append([method, "host" if transport == "native" else "device", transport, *figures])
    columns = ["method", "arrays", "transport", ">calls", ">total size", ">time", ">rate of a rank"]
    text = "Summed over the ranks. Staging is the normal path for device arrays here."
    return Section("Files, windows and local calls", text, columns, rows) if rows else None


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


def _staged_messages(job: Job) -> Section | None:
    if not (rows := _reasons(job, of_messages=True)):
        return None
    total, staged, nbytes = findings.device_messages(job.figures)
    text = f"{staged:,} of {total:,} sends and receives of device arrays, with {size(nbytes)}, went through the host."
    known = [staging.REMEDIES[reason] for row in rows if (reason := str(row[-1])) in staging.REMEDIES]
    remedies = {remedy: number for number, remedy in enumerate(dict.fromkeys(known), 1)}
    marks = {reason: f"({remedies[remedy]})" for reason, remedy in staging.REMEDIES.items() if remedy in remedies}
    return Section(
        "Staged messages",
        text,
        ["method", ">count", "remedy", "where", "reason"],
        [[method, count, marks.get(str(reason), "-"), where, reason] for method, _, count, where, reason in rows],
        remarks=[f"({number}) {remedy}" for remedy, number in remedies.items()],
    )


def _fallbacks(job: Job) -> Section:
    rows = _reasons(job, of_messages=False)
    none = "No others." if any(rank.fallbacks for rank in job.ranks) else "None."
    return Section("Fallbacks", "" if rows else none, ["method", "transport", ">count", "where", "reason"], rows)


def _reasons(job: Job, of_messages: bool) -> list[Row]:
    """The method, transport, count, ranks and reason of the staged messages, or of all other fallbacks."""
    counts = Counter[tuple[str, str, str]]()
    ranks: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for rank in job.ranks:
        for each in rank.fallbacks:
            if findings.is_of_message(each.method, each.transport) == of_messages:
                counts[key := (each.method, each.transport, each.reason)] += each.count
                ranks[key].append(rank.rank)
    return [[*key[:2], f"{count:,}", name_ranks(ranks[key]), key[2]] for key, count in counts.most_common()]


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
