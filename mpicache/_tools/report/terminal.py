"""A report as lines of text."""

import textwrap
from collections.abc import Iterator
from typing import Any

from ..._diagnostics.wording import counted, printable
from .sections import Report, Section

_MOST_ROWS = 12
# A longer cell pushes its own row out of line, and not all the others.
_WIDEST = 48
_WIDTH = 118
_WHOLE: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}


def lines(report: Report) -> Iterator[str]:
    yield f"mpicache report: {report.headline}"
    yield from report.notes
    for section in report.sections:
        yield ""
        yield section.title
        if section.text:
            yield f"  {section.text}"
        for finding in section.findings:
            yield from textwrap.wrap(finding.fact, _WIDTH, initial_indent="  * ", subsequent_indent="    ", **_WHOLE)
            yield from textwrap.wrap(finding.remedy, _WIDTH, initial_indent="    ", subsequent_indent="    ", **_WHOLE)
        for change in section.changes:
            yield f"  # {change.why}"
            yield f"  {change.command}"
        if section.rows:
            yield from _table(section)
        for remark in section.remarks:
            yield f"  {remark}"


def _table(section: Section) -> Iterator[str]:
    rows = [[name.lstrip(">") for name in section.columns]]
    rows += [[printable(str(cell)) for cell in row] for row in section.rows[:_MOST_ROWS]]
    widths = [min(_WIDEST, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(section.columns, row, widths, strict=True)
        yield "".join(f"  {cell:{'>' if name[0] == '>' else '<'}{width}}" for name, cell, width in cells).rstrip()
    if more := len(section.rows[_MOST_ROWS:]):
        yield f"  and {counted(more, 'more row')}, which --html shows"
