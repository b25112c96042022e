"""Time calls over a sweep of sizes, beside other ways to do them. Run it under mpirun."""

import argparse
import importlib.util
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ..._params import kinds
from .. import options
from . import results
from .methods import METHODS, OBJECTS, PATTERN_GROUPS, PATTERN_NAMES
from .results import BenchError

_T = TypeVar("_T")
_METHODS = (*METHODS, OBJECTS)
_CONTENDERS = "mpicache,mpicache:shared,mpicache:shared:nocache,by-hand,mpi,gloo,floor"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    default = " (default: %(default)s)"
    add(
        "--methods",
        type=_list(_one_of(_METHODS)),
        help=f"{', '.join(METHODS)}, or {OBJECTS}: lowercase calls on small host objects "
        "(default: Allreduce, unless there are patterns)",
    )
    add(
        "--patterns",
        type=_list(_one_of((*PATTERN_NAMES, *PATTERN_GROUPS))),
        default=[],
        help=f"what programs do, in free-running loops: {', '.join(PATTERN_NAMES)}; or all, all_device or all_host",
    )
    add("--sizes", type=_list(options.size), help="bytes (default: 4K to 256M in steps of 4, or each pattern's own)")
    add(
        "--modes",
        type=_list(_one_of(("idle", "busy"))),
        help="idle, or busy: each rank has just launched a kernel (default: both on a GPU, else idle)",
    )
    add(
        "--memory",
        choices=("device", "host"),
        help="where the arrays are (default: device if there is a GPU)",
    )
    add(
        "--contenders",
        type=_list(_contender),
        default=_CONTENDERS,
        help="mpicache takes :TRANSPORT to force one, :nocache to turn caching off, and :reproducible; by-hand copies "
        "to the host and back around the MPI library, for Send through pinned memory; floor is the time that the "
        "memory traffic alone takes, and for patterns that of an empty kernel" + default,
    )
    add("--label", default="mpi", help="the name of the MPI library in the results" + default)
    add("--iterations", type=options.positive(int), default=50, help="timed calls per figure, at most" + default)
    add("--seconds", type=options.positive(float), default=0.25, help="time per figure, past 3 calls" + default)
    add(
        "--give-up",
        type=options.positive(float),
        default=math.inf,
        metavar="SECONDS",
        help="leave the MPI library out of a pattern's further sizes once a pass takes it this long (default: never)",
    )
    add("--json", type=Path, metavar="FILE", help="write the results")
    add("--plot", type=Path, metavar="FILE", help="draw them, as PNG, SVG or PDF; needs matplotlib")
    add("--load", type=Path, nargs="+", metavar="FILE", help="measure nothing: join these --json files")


def run(arguments: argparse.Namespace) -> int:
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BenchError(f"--plot {arguments.plot} must end in .png, .svg or .pdf")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        raise BenchError("--plot needs matplotlib: install mpicache's plot extra")
    for path in filter(None, (arguments.json, arguments.plot)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise BenchError(f"cannot write {path}: it must be a file in a writable folder")

    if arguments.load:
        runs = [run for path in arguments.load for run in results.load(path)]
    else:
        from .sweep import sweep

        measured = sweep(arguments)
        if measured is None:
            return 0
        runs = [measured]
    if arguments.json:
        results.save(arguments.json, runs)
    print(*results.comparison(runs), sep="\n")
    if arguments.plot:
        from .plot import draw

        draw(arguments.plot, runs)
    if wrong := sorted({row.contender for run in runs for row in run.rows if row.wrong}):
        raise BenchError(f"wrong results from {', '.join(wrong)}")
    return 0


def _list(parse: Callable[[str], _T]) -> Callable[[str], list[_T]]:
    return lambda text: list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))


def _one_of(names: tuple[str, ...]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for name in names:
            if name.lower() == text.lower():
                return name
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")

    return parse


def _contender(text: str) -> str:
    name, *extras = text.split(":")
    name = _one_of(("mpicache", "by-hand", "mpi", "gloo", "floor"))(name)
    if extras and name != "mpicache":
        raise argparse.ArgumentTypeError(f"{name} takes no options")
    return ":".join([name, *map(_one_of((*kinds.TRANSPORTS, "nocache", "reproducible")), extras)])
