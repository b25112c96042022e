"""A report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterator
from importlib import resources

from ..._diagnostics.wording import counted
from .markup import Markup, tag
from .sections import Report, Row, Section, Share

_OPEN_ROWS = 16
_META = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def render(report: Report) -> str:
    style = Markup(resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    head = tag("head", _META, tag("title", f"mpicache report: {report.headline}"), tag("style", style))
    body = tag(
        "body",
        tag("h1", "mpicache report ", tag("small", report.headline)),
        *(tag("p", note, class_="note") for note in report.notes),
        *(tag("section", *_section(section)) for section in report.sections),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _section(section: Section) -> Iterator[Markup]:
    yield tag("h2", section.title)
    if section.text:
        yield tag("p", section.text)
    for finding in section.findings:
        yield tag("p", tag("strong", finding.fact), " ", finding.remedy, class_="note")
    for change in section.changes:
        yield tag("p", change.why)
        yield tag("pre", change.command, class_="command")
    if section.rows:
        yield _table(section.columns, section.rows[:_OPEN_ROWS])
    if more := section.rows[_OPEN_ROWS:]:
        yield tag("details", tag("summary", counted(len(more), "more row")), _table(section.columns, more))
    for remark in section.remarks:
        yield tag("p", remark)
    yield from section.charts
    for title, lines in section.listings.items():
        yield tag("details", tag("summary", title), tag("pre", *(tag("div", line) for line in lines)))


def _table(columns: list[str], rows: list[Row]) -> Markup:
    kinds = ["figure" if name[0] == ">" else "text" for name in columns]
    header = (tag("th", name.lstrip(">"), class_=kind) for name, kind in zip(columns, kinds, strict=True))
    body = (tag("tr", *map(_cell, row, kinds)) for row in rows)
    return tag("div", tag("table", tag("tr", *header), *body), class_="table")


def _cell(cell: str | Share, kind: str) -> Markup:
    bar = [tag("span", tag("span", style=f"width:{cell.value:.0%}"), class_="bar")] if isinstance(cell, Share) else []
    return tag("td", str(cell), *bar, class_=kind)
