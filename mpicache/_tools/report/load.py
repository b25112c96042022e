"""One statistics file, checked, as a `Rank`."""

import dataclasses
import json
import re
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._diagnostics.statistics import FORMAT, VERSION
from ..._diagnostics.wording import printable
from ..._errors import Error
from ..._params import text

MAX_MIB = 16
_LARGEST = 1 << 80
_ONLY_IN_A_RANKS_FILE = ("rank", "size", "started", "duration", "finished")
_LIMIT_IN_A_REASON = re.compile(
    r"cannot allocate (\d{1,19}) bytes: allocator_devicebucket_limit is (\d{1,19}) and (\d{1,19}) are in use", re.ASCII
)


class ReportError(Error):
    """A statistics file cannot be read, or the page cannot be written."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


@dataclass
class Pool:
    """The counters of one pool of memory."""

    hits: int
    misses: int
    evictions: int
    peak_bytes: int
    spills: int = 0


@dataclass
class Bucket:
    """The counters of one size class of a pool."""

    hits: int
    misses: int
    evictions: int
    overflows: int
    requested_bytes: int
    block_bytes: int
    peak_blocks: int


@dataclass
class Calls:
    """The calls of one method on one transport."""

    count: int
    bytes: int


@dataclass
class Fallback:
    """One reason why a method left a transport, and how often it did."""

    method: str
    transport: str
    reason: str
    count: int


@dataclass
class Refusal:
    """A block that allocator_devicebucket_limit refused. It names its pool, or if migrated, the method that asked."""

    requested_bytes: int
    live_bytes: int
    limit_bytes: int
    pool: str = ""
    method: str = ""


@dataclass
class Traffic:
    """The bytes that a rank communicated, by where they were."""

    device_bytes: int
    host_bytes: int
    pickled_bytes: int


@dataclass
class Rank:
    """One rank's statistics. The annotations are the file's schema, in which a field with a default is optional."""

    pools: dict[str, Pool]
    calls: dict[str, dict[str, Calls]]
    fallbacks: list[Fallback]
    refusals: list[Refusal] = field(default_factory=list)
    buckets: dict[str, dict[str, Bucket]] = field(default_factory=dict)
    history: dict[str, list[tuple[float, int]]] = field(default_factory=dict)
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)
    waited_seconds: float | None = None
    pickling_seconds: dict[str, float] = field(default_factory=dict)
    last_calls: list[str] = field(default_factory=list)
    traffic: Traffic | None = None
    used_gpu: bool | None = None
    libraries: list[str] = field(default_factory=list)
    format: str = ""
    rank: int = 0
    size: int | None = None
    job: str = ""
    host: str = ""
    started: float = 0.0
    duration: float = 0.0
    finished: bool = True
    parameters: dict[str, str] = field(default_factory=dict)


def load(path: Path) -> Rank:
    try:
        content = text.read(path, MAX_MIB)
        if text.UNDECODED in content:
            raise json.JSONDecodeError("the text is not UTF-8", content, content.index(text.UNDECODED))
        return _rank(json.loads(content, parse_int=_integer))
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise ReportError(f"{path}, line {error.lineno}, column {error.colno}: not JSON: {cause}") from None
    except RecursionError:
        raise ReportError(f"cannot read {path}: it is nested too deeply") from None
    except text.Unreadable as cause:
        raise ReportError(f"cannot read {path}: {cause}") from None


def _integer(digits: str) -> float:
    """A JSON integer, as a float if it is huge: int() raises at thousands of digits, and cannot say where."""
    return int(digits) if len(digits) < 40 else float(digits)


def _rank(document: object) -> Rank:
    keys = _lowered(document) if isinstance(document, dict) else {}
    if "version" not in keys or str(keys.get("format", FORMAT)).lower() != FORMAT:
        raise text.Unreadable("it is neither a file from mpicache_stats_dir nor what mpicache.stats() returns")
    if (version := _checked(keys["version"], int, "version")) != VERSION:
        raise text.Unreadable(f"it is of version {version}, and this mpicache reads version {VERSION}")
    for name in _ONLY_IN_A_RANKS_FILE if "format" in keys else ():
        if name not in keys:
            raise text.Unreadable(f"{name} is missing")
    rank: Rank = _checked(keys, Rank, "")
    if rank.size is not None and rank.rank >= rank.size:
        raise text.Unreadable(f"rank {rank.rank} is not in a job of size {rank.size}")
    if "refusals" not in keys:
        rank.refusals = _migrate_refusals(rank.fallbacks)
    return rank


def _migrate_refusals(fallbacks: list[Fallback]) -> list[Refusal]:
    """The refusals in a file of mpicache 0.1.0, which has their figures only in the reasons of its fallbacks."""
    refusals = []
    for fallback in fallbacks:
        if match := _LIMIT_IN_A_REASON.search(fallback.reason):
            requested, limit, live = map(int, match.groups())
            refusals.append(Refusal(requested, live, limit, method=fallback.method))
    return refusals


def _lowered(record: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in record.items()}


def _checked(value: Any, kind: Any, where: str) -> Any:
    """`value` as an instance of the annotation `kind`."""
    if kind is int or kind is float:
        # NaN fails the comparison.
        if type(value) in (int, float) and 0 <= value < _LARGEST and kind(value) == value:
            return kind(value)
        raise _wrong(value, where, f"a {'whole ' * (kind is int)}number from 0 to 2^80")
    if kind is str or kind is bool:
        if type(value) is kind:
            return value
        raise _wrong(value, where, "text" if kind is str else "true or false")
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _checked(value, parts[0], where)
    if origin is tuple:
        if not isinstance(value, list) or len(value) != len(parts):
            raise _wrong(value, where, f"a list of {len(parts)}")
        return tuple(_checked(item, part, where) for item, part in zip(value, parts, strict=True))
    if origin is list:
        if not isinstance(value, list):
            raise _wrong(value, where, "a list")
        return [_checked(item, parts[0], f"{where}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        raise _wrong(value, where, "an object")
    if origin is dict:
        return {key: _checked(item, parts[1], f"{where}.{key[:40]}") for key, item in value.items()}
    return _record(_lowered(value), kind, f"{where}." if where else "")


def _record(keys: dict[str, Any], kind: Any, prefix: str) -> Any:
    """An instance of the dataclass `kind`. Unknown keys are ignored, as a later release may add some."""
    values = {}
    for each in dataclasses.fields(kind):
        if each.name in keys:
            values[each.name] = _checked(keys[each.name], each.type, prefix + each.name)
        elif each.default is each.default_factory is dataclasses.MISSING:
            raise text.Unreadable(f"{prefix}{each.name} is missing")
    return kind(**values)


def _wrong(value: object, where: str, wanted: str) -> text.Unreadable:
    shown = "an object" if isinstance(value, dict) else "a list" if isinstance(value, list) else json.dumps(value)[:40]
    return text.Unreadable(f"{where} is {shown}, and should be {wanted}")
