"""The benchmark's figures: their file format and their tables."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._errors import Error
from ..._params.kinds import show_size
from .methods import PATTERN_GROUPS

FORMAT = "mpicache-bench"
VERSION = 1

HEADER = (
    f"{'method':<20} {'mode':<4} {'size':>6} {'contender':<24} {'time':>11} {'algbw':>8} {'busbw':>8} {'wrong':>5}"
    f"  {'transport':<9} {'allocs':>6} {'scratch':>7}\n{'(us)':>69} {'(GB/s)':>8} {'(GB/s)':>8}"
)


class BenchError(Error):
    """The benchmark cannot do what was asked, or a call gave a wrong result."""


@dataclasses.dataclass(frozen=True)
class Row:
    """One contender's figures for one method, mode and size."""

    method: str
    mode: str
    bytes: int
    contender: str
    peer: bool
    """Whether the contender is another library, as opposed to mpicache, staging by hand or the floor."""
    time_us: float
    """The median over the calls of the slowest rank's time."""
    algbw: float
    busbw: float
    wrong: int | None = None
    """Wrong elements, over all timed calls and ranks."""
    calls: int = 0
    transport: str | None = None
    allocations: int | None = None
    """Cache misses during the timed calls, over all ranks."""
    scratch_bytes: int | None = None
    """What the fullest rank's cache holds after the calls, having been emptied before."""

    def __str__(self) -> str:
        wrong = "-" if self.wrong is None else self.wrong
        line = (
            f"{self.method:<20} {self.mode:<4} {show_size(self.bytes):>6} {self.contender:<24} "
            f"{self.time_us:11.2f} {self.algbw:8.2f} {self.busbw:8.2f} {wrong:>5}"
        )
        if self.transport is None or self.allocations is None:
            return f"{line}  {self.transport or ''}".rstrip()
        return f"{line}  {self.transport:<9} {self.allocations:>6} {show_size(self.scratch_bytes or 0):>7}"


@dataclasses.dataclass(frozen=True)
class Run:
    """The results of one job of the benchmark, with the machine that it ran on."""

    ranks: int
    memory: str
    machine: dict[str, Any]
    rows: list[Row]


def save(path: Path, runs: list[Run]) -> None:
    document = {"format": FORMAT, "version": VERSION, "runs": [dataclasses.asdict(run) for run in runs]}
    path.write_text(json.dumps(document, indent=1) + "\n")


def load(path: Path) -> list[Run]:
    try:
        document = json.loads(path.read_bytes())
        if (document["format"], document["version"]) != (FORMAT, VERSION):
            raise ValueError(f"it is {document['format']} version {document['version']}, not {FORMAT} {VERSION}")
        return [Run(**{**run, "rows": [Row(**row) for row in run["rows"]]}) for run in document["runs"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BenchError(f"cannot load {path} as benchmark results: {type(error).__name__}: {error}") from None


def groups(runs: list[Run]) -> dict[str, dict[str, dict[int, Row]]]:
    """Rows by title, contender and size. Where files overlap, the later one wins."""
    grouped: dict[str, dict[str, dict[int, Row]]] = {}
    for run in runs:
        for row in run.rows:
            memory = "host" if row.method in PATTERN_GROUPS["all_host"] else run.memory
            title = f"{row.method}, {run.ranks} rank{'s' * (run.ranks > 1)}, {memory}, {row.mode}"
            grouped.setdefault(title, {}).setdefault(row.contender, {})[row.bytes] = row
    return dict(sorted(grouped.items()))


def comparison(runs: list[Run]) -> Iterator[str]:
    """Markdown tables of times, and of mpicache against the fastest peer."""
    for title, contenders in groups(runs).items():
        sizes = sorted({size for rows in contenders.values() for size in rows})
        table = {name: {size: _time(row.time_us) for size, row in rows.items()} for name, rows in contenders.items()}
        for size, ours in contenders.get("mpicache", {}).items():
            peers = [rows[size].time_us for rows in contenders.values() if size in rows and rows[size].peer]
            if peers:
                table.setdefault("fastest peer / mpicache", {})[size] = f"{min(peers) / ours.time_us:.2f}"
        yield f"\n| {title} (us) | {' | '.join(map(show_size, sizes))} |"
        yield "| --- |" + " --: |" * len(sizes)
        for name, cells in table.items():
            yield f"| {name} | {' | '.join(cells.get(size, '') for size in sizes)} |"


def _time(microseconds: float) -> str:
    return f"{microseconds:,.0f}" if microseconds >= 10 else f"{microseconds:.2f}"
