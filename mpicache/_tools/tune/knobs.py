"""What can be tuned, and how a value follows from times. Nothing here measures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..._params import Settings

NEVER = 1 << 40
"""A threshold that no message reaches."""
_WORTHWHILE = 1.1  # A smaller gain may be noise.
_M = 1 << 20


class Layout(NamedTuple):
    """The facts about a job that decide which parameters are worth tuning."""

    one_node: bool
    two_levels: bool
    gpus: bool
    gpus_apart: bool
    aware: bool


class Knob(NamedTuple):
    """A parameter to tune, and the call that measures it."""

    key: str
    """The name of its field in Settings."""
    method: str
    memories: tuple[str, ...]
    held: Mapping[str, Any]
    """The settings to hold while measuring, under which the call depends on the parameter."""
    candidates: Sequence[Any] = ()
    """The values to try. A threshold has none."""


def knobs(layout: Layout, settings: Settings) -> Iterator[Knob]:
    """The knobs that matter on this layout. Each is measured with the values found for the earlier ones."""
    allowed, device, host = settings.transport, ("device",), ("host",)
    staged, planned = {"transport": ("staged",), "eager_limit": 0}, {"eager_limit": 0}
    if layout.gpus:
        between = {**planned, "transport": ("twolevel",)} if layout.two_levels else staged
        combined = {**between, "gpu_combine_threshold": 0}
        yield Knob(
            "gpu_combine_segment_size", "Allreduce", device, combined, [2 * _M, 4 * _M, 8 * _M, 16 * _M, 32 * _M]
        )
        yield Knob("gpu_combine_threshold", "Allreduce", device, between)
    segments = [_M // 2, _M, 2 * _M, 4 * _M, 8 * _M]
    if layout.one_node:
        yield Knob("host_segment_size", "Allreduce", host, {"host_shared_threshold": 0}, segments)
        yield Knob("host_shared_threshold", "Allreduce", host, {})
    elif layout.gpus:
        yield Knob("host_segment_size", "Bcast", device, staged, segments)
    if not layout.gpus:
        return
    if layout.one_node:
        yield Knob("segment_size", "Allreduce", device, {"transport": ("shared",)}, [32 * _M, 64 * _M, 256 * _M])
        yield Knob("shared_threshold", "Allreduce", device, {**planned, "transport": ("staged", "shared")})
    if layout.two_levels:
        yield Knob("twolevel_threshold", "Allreduce", device, {**planned, "nccl_threshold": NEVER})
    if layout.gpus_apart and "nccl" in allowed:
        yield Knob("nccl_threshold", "Allreduce", device, planned)
    if layout.aware and "aware" in allowed:
        # The pairs of Send would be inside the nodes.
        method = "Send" if layout.one_node else "Bcast"
        yield Knob("aware_threshold", method, device, {**planned, "nccl_threshold": NEVER})
    if layout.one_node and "direct" in allowed and len(allowed) > 1:
        yield Knob("transport", "Allreduce", device, {}, [allowed, tuple(name for name in allowed if name != "direct")])
    yield Knob("eager_limit", "Allreduce", (*device, *host), {})


def best(costs: Mapping[Any, float], current: Any) -> Any:
    """The value with the least cost, unless the current one is nearly as good."""
    winner = min(costs, key=costs.__getitem__)
    return winner if costs[winner] * _WORTHWHILE < costs[current] else current


def threshold(below: Mapping[int, float], above: Mapping[int, float], current: int) -> int:
    """The best threshold, given the times by size of the way taken below it and of the way taken above it."""

    ratios = {size: above[size] / below[size] for size in below}

    def cost(cut: int) -> float:
        # Over many sizes, noise would add up to a gain.
        return math.prod(each for size, each in ratios.items() if size >= cut and max(each, 1 / each) > _WORTHWHILE)

    cuts = sorted({current, *below, NEVER}, key=lambda cut: abs(cut.bit_length() - current.bit_length()))
    return int(best({cut: cost(cut) for cut in cuts}, current))
