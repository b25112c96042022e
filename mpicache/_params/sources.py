"""Where values come from, and which source wins."""

import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import ParameterError
from . import files
from .registry import BY_NAME, PARAMETERS, Parameter, Settings

_OUR_PREFIX = "MPICACHE_MCA_"
_OPEN_MPI_PREFIX = "OMPI_MCA_"
# Finding the nearest name takes a millisecond, and a wrong file can have thousands of lines.
_MAX_WARNINGS = 20
_FILES = BY_NAME["mpicache_param_files"]
_OUR_GROUPS = tuple({parameter.name.removesuffix(parameter.key) for parameter in PARAMETERS})


@dataclass(frozen=True)
class Source:
    """Where a parameter's value came from."""

    group: str
    """``default``, ``file`` or ``enviro``."""
    place: str
    """The variable, or the file and line."""

    def __str__(self) -> str:
        return self.place if self.group == "default" else f"from {self.place}"


@dataclass(frozen=True)
class Resolved:
    """The values of all parameters, the source of each by its name, and the warnings from reading them."""

    settings: Settings
    sources: Mapping[str, Source]
    warnings: tuple[str, ...] = ()

    def describe(self, parameter: Parameter) -> str:
        return f"{parameter.name} = {parameter.show(self.settings)} ({self.sources[parameter.name]})"


def resolve(environ: Mapping[str, str]) -> Resolved:
    """Read every source. Highest first: MPICACHE_MCA_, OMPI_MCA_, the files from left to right, the default."""
    values: dict[str, Any] = {}
    sources = {parameter.name: Source("default", "default") for parameter in PARAMETERS}
    warnings: dict[str, str] = {}

    def offer(name: str, text: str, source: Source) -> None:
        parameter = BY_NAME.get(name.lower())
        if parameter is None:
            if len(warnings) >= _MAX_WARNINGS:
                warnings[""] = "more unknown parameters are ignored."
            elif name not in warnings:
                warnings[name] = _unknown(name, source)
        elif parameter is _FILES and source.group == "file":
            warnings[name] = f"{name} ({source}) is ignored: set it in the environment."
        elif parameter.key not in values:
            values[parameter.key] = _parse(parameter, text, source)
            sources[parameter.name] = source

    for name, variable in _variables(environ):
        offer(name, environ[variable], Source("enviro", variable))
    for path in _paths(values.get(_FILES.key)):
        # Within one file the last line wins, as in Open MPI.
        for name, text, place in reversed(list(files.read(path))):
            offer(name, text, Source("file", place))
    return Resolved(Settings(**values), sources, tuple(warnings.values()))


def _unknown(name: str, source: Source) -> str:
    name = name[:80]
    nearest = difflib.get_close_matches(name.lower(), BY_NAME, n=1, cutoff=0)[0]
    shown = name if name.isprintable() else repr(name)
    return f"unknown parameter {shown} ({source}) is ignored. Did you mean {nearest}?"


def _variables(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for prefix in (_OUR_PREFIX, _OPEN_MPI_PREFIX):
        for variable in sorted(environ):
            name = variable.removeprefix(prefix)
            if name != variable and (prefix == _OUR_PREFIX or name.lower().startswith(_OUR_GROUPS)):
                yield name, variable


def _paths(named: tuple[str, ...] | None) -> list[Path]:
    """The parameter files to read. One that the user named must exist, and the default one need not."""
    paths = [Path(os.path.expanduser(name)) for name in (Settings().param_files if named is None else named)]
    return [path for path in paths if named is not None or os.path.exists(path)]


def _parse(parameter: Parameter, text: str, source: Source) -> Any:
    text = files.clean(text)
    try:
        return parameter.kind.parse(text)
    except ValueError:
        kind = parameter.kind
        raise ParameterError(f"{parameter.name} = {text!r} ({source}) is not {kind.noun}. {kind.advice}") from None
