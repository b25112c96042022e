"""The kinds of value that a parameter can have: how each is read and written."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

TRANSPORTS = ("native", "staged", "shared", "direct", "twolevel", "nccl", "aware")
"""The registry of transports: each name is a module of `_transports`."""
SOURCE_GROUPS = ("default", "file", "enviro")

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(?:i?b|i)?|b|bytes?)?", re.ASCII)
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_DURATION = re.compile(rf"(\d+\.?\d*|\.\d+)\s*(?:({'|'.join(_SECONDS)})s?)?", re.ASCII)
_HEX = re.compile(r"0x[0-9a-f]+")
_TRUE = ("1", "true", "t", "yes", "y", "on", "enabled")
_FALSE = ("0", "false", "f", "no", "n", "off", "disabled")
_LARGEST = 1 << 62


@dataclass(frozen=True)
class Kind:
    """A type of value. `parse` reads what `show` writes, and its ValueError is explained by `noun` and `advice`."""

    noun: str
    advice: str
    parse: Callable[[str], Any]
    show: Callable[[Any], str] = str


def _whole(text: str) -> int:
    text = text.lower()
    if _HEX.fullmatch(text):
        return int(text, 16)
    if not (text.isascii() and text.isdecimal()):
        raise ValueError(text)
    return int(text)


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.lower())
    if not match:
        return _whole(text)
    number, unit = match.groups()
    # Without a unit, 1.5 is a slip and 4.096 may be a European 4096.
    if "." in number and not unit:
        raise ValueError(text)
    return int(Fraction(number) * _UNITS[unit or ""])


def show_size(size: int) -> str:
    for unit, scale in reversed(_UNITS.items()):
        if size and size % scale == 0:
            return f"{size // scale}{unit.upper()}"
    return "0"


def _duration(text: str) -> float:
    match = _DURATION.fullmatch(text.lower())
    milliseconds = round(Fraction(match[1]) * round(1000 * _SECONDS[match[2] or "s"])) if match else 0
    if not 0 < milliseconds <= 1 << 40:
        raise ValueError(text)
    return milliseconds / 1000


def _show_duration(seconds: float) -> str:
    return f"{seconds:.3f}".rstrip("0").removesuffix(".")


def _within(parse: Callable[[str], int], low: int, high: int) -> Callable[[str], int]:
    def checked(text: str) -> int:
        value = parse(text)
        if not low <= value <= high:
            raise ValueError(text)
        return value

    return checked


def size(least: int = 0) -> Kind:
    noun = f"a size of at least {show_size(least)}" if least else "a size"
    advice = "Write a number with an optional K, M or G, such as 512M."
    return Kind(noun, advice, _within(parse_size, least, _LARGEST), show_size)


def whole(low: int, high: int = _LARGEST) -> Kind:
    span = f"from {low} to {high}" if high < _LARGEST else f"of {low} or more"
    return Kind("a whole number in range", f"Write a whole number {span}.", _within(_whole, low, high))


def optional(kind: Kind, word: str, *synonyms: str) -> Kind:
    """A kind that takes the values of `kind`, and a word that stands for None."""
    return Kind(
        kind.noun,
        f"{kind.advice} Or write {word}.",
        lambda text: None if text.lower() in (word, *synonyms) else kind.parse(text),
        lambda value: word if value is None else kind.show(value),
    )


def one_of(*words: str) -> Kind:
    return Kind("a known choice", f"Write one of {', '.join(words)}.", lambda text: words[words.index(text.lower())])


def _items(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def _subset(text: str, known: tuple[str, ...]) -> tuple[str, ...]:
    names = _items(text.lower())
    if not names or not set(names) <= {*known, "all"}:
        raise ValueError(text)
    return tuple(name for name in known if name in names or "all" in names)


def _boolean(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError(text)
    return text.lower() in _TRUE


def _transports(text: str) -> tuple[str, ...]:
    if not text.startswith("^"):
        return _subset(text, TRANSPORTS)
    excluded = _subset(text[1:], TRANSPORTS)
    if excluded == TRANSPORTS:
        raise ValueError(text)
    return tuple(name for name in TRANSPORTS if name not in excluded)


def _source_groups(text: str) -> tuple[str, ...]:
    if text.lower() in (*_FALSE, "none"):
        return ()
    return SOURCE_GROUPS if text.lower() in _TRUE else _subset(text, SOURCE_GROUPS)


def _listed(noun: str, advice: str, parse: Callable[[str], tuple[str, ...]], known: tuple[str, ...]) -> Kind:
    def show(names: tuple[str, ...]) -> str:
        return "all" if names == known else ",".join(names) or "none"

    return Kind(noun, advice, parse, show)


def _show_boolean(value: bool) -> str:
    return str(value).lower()


BOOLEAN = Kind("true or false", "Write true, false, on, off, yes, no, 1 or 0.", _boolean, _show_boolean)
DURATION = Kind(
    "a time of at least 1 ms", "Write seconds, or a number with ms, s, min or h.", _duration, _show_duration
)
TEXT = Kind("text", "", str)
PATHS = Kind("a list of files", "Write paths with commas between them.", _items, ",".join)
TRANSPORT_LIST = _listed(
    "a list of transports",
    f"Write all, or some of {', '.join(TRANSPORTS)} with commas; one ^ in front excludes them instead.",
    _transports,
    TRANSPORTS,
)
SOURCE_LIST = _listed(
    "a list of sources",
    f"Write none, all, or some of {', '.join(SOURCE_GROUPS)} with commas.",
    _source_groups,
    SOURCE_GROUPS,
)
