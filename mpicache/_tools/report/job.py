"""The files of one job, out of all that were named."""

import dataclasses
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..._diagnostics.findings import Figures
from ..._diagnostics.statistics import FILE_PREFIX
from ..._diagnostics.wording import counted, name_ranks, name_spans
from .load import Rank, ReportError, load

_CLOCK_ERROR = 5.0
_MOST_NAMES = 3


@dataclass
class Job:
    """The statistics of the ranks of one job, with notes on the files that are missing or left out."""

    ranks: list[Rank]
    """The ranks that have a file, in order. There is at least one."""
    size: int
    notes: list[str]

    @property
    def is_whole(self) -> bool:
        return len(self.ranks) == self.size and all(rank.finished for rank in self.ranks)

    @property
    def duration(self) -> float:
        return max(rank.duration for rank in self.ranks)

    @functools.cached_property
    def figures(self) -> list[Figures]:
        """The ranks as their files have them, less what is long and says nothing about calls."""
        short = (dataclasses.replace(rank, buckets={}, history={}, parameters={}) for rank in self.ranks)
        return [*map(dataclasses.asdict, short)]


def find(paths: list[Path]) -> Job:
    """The job in these files and folders. Of several, it is the one that started last."""
    unique = {os.path.realpath(file): file for path in paths for file in _files(path)}
    files = {file: load(file) for file in unique.values()}
    newest = max(files.values(), key=lambda rank: (bool(rank.format), rank.started))
    if not newest.format:
        return _from_plain_stats(files)
    ranks: dict[int, Rank] = {}
    others = []
    for file, rank in sorted(files.items(), key=lambda item: (-item[1].started, -item[1].duration)):
        if _same_job(rank, newest) and rank.rank not in ranks:
            ranks[rank.rank] = rank
        else:
            others.append(file)
    numbers = sorted(ranks)
    size = newest.size or numbers[-1] + 1
    notes = []
    if gaps := [
        (low + 1, high - 1) for low, high in zip([-1, *numbers], [*numbers, size], strict=True) if high > low + 1
    ]:
        notes.append(f"No file for {name_spans(gaps)} of {size:,}. A rank that is killed writes none.")
    if stuck := [number for number in numbers if not ranks[number].finished]:
        notes.append(f"Saved during a stuck collective, and not again at exit: {name_ranks(stuck)}.")
    if others:
        notes.append(f"Left out, as copies or from an earlier job: {_name_files(sorted(others))}.")
    return Job([ranks[number] for number in numbers], size, notes)


def _name_files(files: list[Path]) -> str:
    more = len(files[_MOST_NAMES:])
    return ", ".join(map(str, files[:_MOST_NAMES])) + f" and {counted(more, 'more file')}" * bool(more)


def _files(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    try:
        names = [name for name in os.listdir(path) if name.lower().endswith(".json") and not name.startswith(".")]
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from None
    if not names:
        raise ReportError(f"{path} has no .json files. Ranks write them at exit if mpicache_stats_dir is set")
    ours = [name for name in names if name.lower().startswith(FILE_PREFIX)]
    return [path / name for name in ours or names]


def _same_job(rank: Rank, newest: Rank) -> bool:
    """Whether two files are of one job. Not every launcher names it, but its ranks are all alive at some moment."""
    alive = rank.started + rank.duration + _CLOCK_ERROR >= newest.started
    return bool(rank.format) and alive and (rank.job, rank.size) == (newest.job, newest.size)


def _from_plain_stats(files: dict[Path, Rank]) -> Job:
    order = sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
    for number, file in enumerate(order):
        files[file].rank = number
    note = "Plain stats() does not name its rank, so the files are numbered in the order of their names."
    return Job([files[file] for file in order], len(order), [note] * (len(order) > 1))
