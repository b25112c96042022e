"""The file that the tuner writes."""

import datetime
import os
import textwrap
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ... import __version__
from ..._errors import Error
from ..._params import files
from ..._params.registry import BY_KEY, Parameter
from ..._params.text import Unreadable, read, write_atomically

_SEAL = "\n# mpicache tune replaces this file only while it has this checksum: "


class TuneError(Error):
    """The tuner has nothing to measure, got a wrong result, or cannot write its file."""


class Line(NamedTuple):
    """One tuned parameter in the file: its value, its value before, and the measurements behind it."""

    parameter: Parameter
    value: str
    before: str
    evidence: Sequence[str]


def problem_with(path: Path) -> str | None:
    """Why the file cannot be written, or None. An earlier tuning may be replaced, but nothing that a user wrote."""
    try:
        target = path.resolve()
        if (target.exists() and not target.is_file()) or not os.access(target.parent, os.W_OK):
            return f"cannot write {path}: it must be a file in a writable folder"
        if "," in str(target):
            return f"cannot write {target}: mpicache_param_files takes no path with a comma"
        if target.exists():
            old = read(target, files.MAX_MIB)
            if old and old != _sealed(old.rpartition(_SEAL)[0]):
                return f"{path} exists, and is not as mpicache tune wrote it: give another --output"
    except (OSError, RuntimeError, Unreadable) as error:
        return f"cannot write {path}: {error}"
    return None


def _sealed(content: str) -> str:
    return f"{content}{_SEAL}{zlib.crc32(content.encode()):08x}\n"


def text(layout: str, lines: Sequence[Line]) -> str:
    parts = [
        f"# Written by mpicache tune {__version__} on {datetime.date.today()}. Name it in mpicache_param_files.",
        "# The figures are message sizes, each with its time in microseconds.",
        f"{files.VERSION_NAME} = {files.VERSION}",
        f'{BY_KEY["tuned_for"].name} = "{layout}"',
    ]
    for line in lines:
        comments = [*textwrap.wrap(f"{line.parameter.help} Before tuning: {line.before}.", 110), *line.evidence]
        parts += ["", *(f"# {comment}" for comment in comments), f"{line.parameter.name} = {line.value}"]
    return _sealed("\n".join(parts) + "\n")


def write(path: Path, content: str) -> str | None:
    """Write the file whole or not at all. Returns the problem, if there is one."""
    if problem := problem_with(path):
        return f"{problem}. It would have held:\n{content}"
    try:
        write_atomically(path.resolve(), content)
    except OSError as error:
        return f"cannot write {path}: {error.strerror}. It would have held:\n{content}"
    return None
