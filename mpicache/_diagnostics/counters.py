"""Counters of calls, fallbacks and refused allocations, for the whole process."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from .._core import native
from .._runtime.log import INFO, WARNING, launch_rank, log

NOT_ALLOWED = "no transport in coll_mpicache_transport can carry this call, so it is staged"
"""The reason of a fallback that the report knows. Statistics files store it, so its text must not change."""

# Reasons quote error messages, which can hold sizes and addresses, so their number needs a bound.
_MAX_REASONS = 256


class Tally:
    """The count, bytes and seconds of the calls of one method on one transport. The small-message paths add to the
    fields themselves, as a function call would slow them."""

    __slots__ = ("bytes", "count", "seconds")

    def __init__(self) -> None:
        self.count = 0
        self.bytes = 0
        self.seconds = 0.0


class Clocks:
    """Seconds in collectives, and the part of them in which this rank waited for its own kernels."""

    __slots__ = ("collectives", "own_kernels", "running")

    def __init__(self) -> None:
        self.running = False
        self.collectives = self.own_kernels = 0.0


clocks = Clocks()
_new_tally: Callable[[], Tally] = native.Tally if native else Tally
_tallies: dict[tuple[str, str], Tally] = {}
_fallbacks: Counter[tuple[str, str, str]] = Counter()
_pickling: dict[str, float] = {}
_refusals: dict[str, tuple[int, int, int]] = {}


def tally(method: str, transport: str) -> Tally:
    return _tallies.get((method, transport)) or _tallies.setdefault((method, transport), _new_tally())


def count_call(method: str, transport: str, nbytes: int) -> None:
    entry = _tallies.get((method, transport)) or tally(method, transport)
    entry.count += 1
    entry.bytes += nbytes


def count_fallback(method: str, transport: str, reason: str, trouble: bool) -> None:
    """Record that `transport` could not carry a call as it normally would, and log it the first time.

    `trouble` marks a failure, as opposed to a property of the call, and makes rank 0's line a warning.
    """
    key = (method, transport, reason)
    if key not in _fallbacks and len(_fallbacks) >= _MAX_REASONS:
        key = (method, transport, "other reasons")
    if key not in _fallbacks:
        level = WARNING if trouble and launch_rank() == 0 else INFO
        log(level, f"{method} falls back ({transport}): {reason}")
    _fallbacks[key] += 1


def add_pickling(method: str, seconds: float) -> None:
    _pickling[method] = _pickling.get(method, 0.0) + seconds


def note_refusal(pool: str, requested: int, live: int, limit: int) -> None:
    """Record that a pool's limit refused a block. Of each pool, only the refusal that needed most room is kept."""
    if requested + live > sum(_refusals.get(pool, ())[:2]):
        _refusals[pool] = requested, live, limit


def calls() -> dict[str, dict[str, dict[str, int]]]:
    """The count and bytes of the calls so far, by method and transport."""
    result: dict[str, dict[str, dict[str, int]]] = {}
    for (method, transport), entry in list(_tallies.items()):
        if entry.count:
            result.setdefault(method, {})[transport] = {"count": entry.count, "bytes": entry.bytes}
    return result


def seconds() -> dict[str, dict[str, float]]:
    """The time of the calls that were timed, by method and transport."""
    result: dict[str, dict[str, float]] = {}
    for (method, transport), entry in list(_tallies.items()):
        if entry.seconds:
            result.setdefault(method, {})[transport] = entry.seconds
    return result


def pickling_seconds() -> dict[str, float]:
    """By lowercase method, the estimated part of its time that went to pickling and copying, and not to waiting."""
    return dict(_pickling)


def fallbacks() -> list[dict[str, Any]]:
    return [
        {"method": method, "transport": transport, "reason": reason, "count": count}
        for (method, transport, reason), count in list(_fallbacks.items())
    ]


def refusals() -> list[dict[str, Any]]:
    return [
        {"pool": pool, "requested_bytes": requested, "live_bytes": live, "limit_bytes": limit}
        for pool, (requested, live, limit) in list(_refusals.items())
    ]
