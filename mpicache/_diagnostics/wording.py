"""Figures and other people's text, as a reader should see them."""

from collections.abc import Iterable

_MOST_SPANS = 12


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if nbytes < 1024 or unit == "PiB":
            break
        nbytes /= 1024
    return f"{_short(nbytes)} {unit}"


def duration(seconds: float) -> str:
    for unit, scale in (("h", 3600), ("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{_short(seconds / scale)} {unit}"
    return f"{_short(seconds * 1e6)} us" if seconds else "0 s"


def percent(share: float) -> str:
    """A share as a percentage, never rounded to 0% or 100%."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def name_ranks(numbers: Iterable[int], more: int = 0) -> str:
    """Ranks in words, such as "ranks 0, 2, 4-9". `more` counts those that are not given."""
    spans: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        first = spans.pop()[0] if spans and spans[-1][1] == number - 1 else number
        spans.append((first, number))
    return name_spans(spans, more)


def name_spans(spans: list[tuple[int, int]], more: int = 0) -> str:
    sizes = [last - first + 1 for first, last in spans]
    shown = ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in spans[:_MOST_SPANS])
    more += sum(sizes[_MOST_SPANS:])
    return f"rank{'s' * (sum(sizes) + more > 1)} {shown}" + f" and {more:,} more" * bool(more)


def printable(text: str) -> str:
    """The text with escapes in place of control characters, which could steer a terminal."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def _short(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
