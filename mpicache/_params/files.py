"""Parameter files: ``name = value`` lines, as people type them and editors save them."""

import re
from collections.abc import Iterator
from pathlib import Path

from .._errors import ParameterError
from . import text

VERSION_NAME, VERSION = "mpicache_file_version", 1
"""The setting that gives a file's version, and the version that is read. A file without it is of version 1."""

MAX_MIB = 1
_MAX_LINE = 8192
_FLAG = re.compile(r"(?:^|\s)--?g?mca\s+")
_SETTING = re.compile(r"(?:(?:export|-x)\s+)?(?:MPICACHE_MCA_|OMPI_MCA_)?([\w-]+)\s*=(.*)", re.IGNORECASE)
_NEXT_VARIABLE = re.compile(r"(?<!\s)(?<!^export)(?<!^-x)\s+(?:-x\s+)?(?=(?:MPICACHE|OMPI)_MCA_\w+=)", re.IGNORECASE)
_QUOTED = re.compile(r"""(?:"(.*?)"|'(.*?)'|[\u201c\u201e](.*?)[\u201c\u201d]|\u2018(.*?)\u2019)\s*(?:#.*)?""")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_QUOTES_OR_COMMENT = re.compile(r"""("[^"]*"|'[^']*'|[\u201c\u201d\u2019])(?:#.*)?|\s#.*""")


def clean(value: str) -> str:
    """A value without the space, quotes and comment around it. Web pages give no-break spaces."""
    value = value.replace("\xa0", " ")
    quoted = _QUOTED.fullmatch(value.strip())
    return (quoted[quoted.lastindex or 0] if quoted else _COMMENT.sub("", value)).strip()


def read(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield the name, value and place of each setting in the file."""
    for line, place in _lines(path):
        if setting := _SETTING.fullmatch(line):
            if setting[1].lower() != VERSION_NAME:
                yield setting[1], setting[2], place
            elif (version := clean(setting[2])) != str(VERSION):
                raise ParameterError(
                    f"{place}: the file is of version {version[:20]!r}, and this mpicache reads version {VERSION}. "
                    "Upgrade mpicache, or run mpicache tune again."
                )
            continue
        before, *flags = _FLAG.split(_COMMENT.sub("", line))
        pairs = [flag.split(None, 1) for flag in flags]
        if before or any(len(pair) != 2 for pair in pairs):
            raise ParameterError(f"{place}: cannot read {line[:80]!r}. Write name = value, or --mca name value.")
        for name, value in pairs:
            yield clean(name), value, place


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is neither blank nor a comment, with its place. One that sets several variables is split."""
    try:
        lines = text.read(path, MAX_MIB).split("\n")
    except text.Unreadable as cause:
        raise ParameterError(f"cannot read {path}, named by mpicache_param_files: {cause}") from None
    for number, raw in enumerate(lines, start=1):
        line = raw.strip().lstrip("\ufeff").lstrip()
        if not line or line.startswith("#"):
            continue
        place = f"{path}, line {number}"
        if len(line) > _MAX_LINE:
            raise ParameterError(f"{place}: the line is too long, at over {_MAX_LINE} characters.")
        # A comment in some legacy encoding does no harm.
        if text.UNDECODED in _COMMENT.sub("", line):
            raise ParameterError(f"{place}: cannot decode {line[:80]!r}. Save the file as UTF-8.")
        variables = _NEXT_VARIABLE.split(_QUOTES_OR_COMMENT.sub(r"\1", line)) if _SETTING.match(line) else []
        for each in variables if len(variables) > 1 else [line]:
            yield each.strip(), place
