"""What a report is made of, for the terminal and the page alike. Text is escaped only where it is shown."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..._diagnostics.wording import percent
from .advice import Change


class Share(NamedTuple):
    """A cell that the page also draws as a bar."""

    value: float

    def __str__(self) -> str:
        return percent(self.value)


Row = list[str | Share]


@dataclass
class Table:
    columns: list[str]
    """A name that starts with > is of figures, which align right."""
    rows: list[Row]
    """The most important first."""


@dataclass
class Steps:
    """A chart of bytes over seconds."""

    title: str
    lines: dict[str, list[tuple[float, int]]]
    end: float


@dataclass
class Bars:
    """A chart of seconds by rank."""

    seconds: dict[int, float]
    marked: list[int]


@dataclass
class Section:
    title: str
    text: str = ""
    table: Table | None = None
    changes: list[Change] = field(default_factory=list)
    charts: list[Steps | Bars] = field(default_factory=list)
    listings: dict[str, list[str]] = field(default_factory=dict)
    """Like the charts, only on the page."""


@dataclass
class Report:
    headline: str
    notes: list[str]
    sections: list[Section]
