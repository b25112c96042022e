"""The page's charts, as inline SVG."""

import math
from collections.abc import Callable

from ..._diagnostics.wording import duration, name_ranks, size
from .markup import Markup, tag

_WIDTH, _HEIGHT = 900, 150
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 872, 10, 126
_MOST_BARS = 128
_MOST_LABELS = 16


def held_bytes(pool: str, lines: dict[str, list[tuple[float, int]]], end: float) -> Markup:
    """A step chart of the bytes that a pool held until `end`. Each named line is of pairs of seconds and bytes."""
    peak = max(held for points in lines.values() for _, held in points)
    step = 1 << (max(1, -(-peak // 4)) - 1).bit_length()
    grid, y = _grid(step, peak, size)
    end = max(end, 1e-6)
    tick = _round_step(end / 8, hours=end > 4 * 3600)

    def x(seconds: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * seconds / end, 1)

    ticks = [_label(x(index * tick), duration(index * tick)) for index in range(int(end / tick) + 1)]
    paths, legend = [], []
    for index, (name, points) in enumerate(lines.items()):
        route = "".join(f"H{x(seconds)}V{y(held)}" for seconds, held in points)
        paths.append(tag("path", d=f"M{_LEFT} {_BOTTOM}{route}H{_RIGHT}", class_=f"line series{index}"))
        legend.append(tag("span", name, class_=f"key series{index}"))
    return _figure(f"Pool {pool} over time", legend, *grid, *ticks, *reversed(paths))


def waiting_times(seconds: dict[int, float], late: set[int]) -> Markup:
    """A bar chart of seconds by rank. With many ranks a bar stands for several, and shows the one that waited least."""
    ranks = sorted(seconds)
    each = math.ceil(len(ranks) / _MOST_BARS)
    groups = [ranks[start : start + each] for start in range(0, len(ranks), each)]
    highest = max(*seconds.values(), 1e-6)
    grid, y = _grid(_round_step(highest / 4, hours=highest > 4 * 3600), highest, duration)
    pitch = (_RIGHT - _LEFT) / len(groups)
    width = round(min(pitch * 0.8, 72), 1)
    shapes = []
    for index, group in enumerate(groups):
        rank = min(group, key=seconds.__getitem__)
        middle, top = round(_LEFT + pitch * (index + 0.5), 1), min(y(seconds[rank]), _BOTTOM - 2)
        tip = tag("title", f"{name_ranks([rank])}: {duration(seconds[rank])}")
        box = {"x": round(middle - width / 2, 1), "y": top, "width": width, "height": round(_BOTTOM - top, 1)}
        shapes.append(tag("rect", tip, **box, class_="series1" if rank in late else "series0"))
        if index % math.ceil(len(groups) / _MOST_LABELS) == 0:
            shapes.append(_label(middle, str(group[0])))
    title = "Time in collectives, by rank" + f" (the least of each {each})" * (each > 1)
    return _figure(title, [tag("span", "waited for", class_="key series1")] * bool(late), *grid, *shapes)


def _round_step(least: float, hours: bool) -> float:
    unit = 3600 if hours else 1
    power = unit * 10.0 ** math.floor(math.log10(least / unit))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)


def _grid(step: float, highest: float, show: Callable[[float], str]) -> tuple[list[Markup], Callable[[float], float]]:
    """The lines and labels of the vertical axis, and its scale."""
    count = max(1, math.ceil(highest / step))

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / (count * step), 1)

    shapes = []
    for value in (index * step for index in range(count + 1)):
        shapes.append(tag("path", d=f"M{_LEFT} {y(value)}H{_RIGHT}", class_="grid"))
        shapes.append(tag("text", show(value), x=_LEFT - 8, y=y(value) + 4, class_="end"))
    return shapes, y


def _label(x: float, text: str) -> Markup:
    return tag("text", text, x=x, y=_BOTTOM + 18)


def _figure(title: str, legend: list[Markup], *shapes: Markup) -> Markup:
    picture = tag("svg", *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", **{"aria-label": title})
    return tag("figure", tag("figcaption", tag("b", title), *legend), picture)
