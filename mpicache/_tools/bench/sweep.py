"""One run of the benchmark: every method, mode, size and contender."""

import argparse
import importlib
import itertools
import os
import platform
from typing import Any

from mpi4py import MPI

from ... import __version__
from ..._mpi import select_device
from .. import job, machine
from . import contenders, loops, objects
from .measure import Bench, Point, floor
from .methods import OBJECTS, PATTERN_GROUPS, STREAM_ORDERED
from .results import HEADER, BenchError, Run

_world = MPI.COMM_WORLD
_SIZES = [4 << shift for shift in range(10, 27, 2)]


def sweep(arguments: argparse.Namespace) -> Run | None:
    """Collective. Run the benchmark. Rank 0 gets the results, and the others None."""
    arguments.methods = arguments.methods or ([] if arguments.patterns else ["Allreduce"])
    no_gpu = "host memory was asked for" if arguments.memory == "host" else job.why_no_gpu()
    if no_gpu and arguments.memory == "device":
        raise BenchError(f"cannot measure device memory: {no_gpu}")
    if "Send" in arguments.methods and _world.size == 1:
        raise BenchError("Send needs at least 2 ranks")
    if no_gpu and STREAM_ORDERED in arguments.methods:
        raise BenchError(f"{STREAM_ORDERED} needs device memory: {no_gpu}")
    with job.ending_on_failure("--sizes", BenchError):
        run = _sweep(arguments, [] if no_gpu else machine.gpus()[0])
    return run if _world.rank == 0 else None


def _sweep(arguments: argparse.Namespace, gpus: list[str]) -> Run:
    facts: dict[str, Any] = {
        "mpicache": __version__,
        "python": platform.python_version(),
        "mpi": machine.mpi_library(),
        "cpu": f"{machine.cpu()}, {os.cpu_count()} cores",
    }
    xp = importlib.import_module("cupy" if gpus else "numpy")
    if gpus:
        facts["gpu"] = gpus[select_device() or 0]
        facts["gpus_in_use"] = len(set(_world.allgather((MPI.Get_processor_name(), xp.cuda.Device().pci_bus_id))))
    bench = Bench(xp, arguments.iterations, arguments.seconds)
    if "floor" in arguments.contenders and arguments.methods:
        rate = bench.copy_rate(1 << 30 if gpus else 1 << 27)
        facts["copy_rate_gb_per_s"] = round(rate / 1e9, 1)

    run = Run(_world.size, "device" if gpus else "host", facts, [])
    job.say(f"# {run.ranks} ranks, float32 in {run.memory} memory")
    for key, value in facts.items():
        job.say(f"# {key}: {value}")
    competing = []
    for name in arguments.contenders if arguments.methods else ():
        try:
            competing += [] if name == "floor" else [contenders.create(name, arguments.label, bool(gpus))]
        except contenders.CannotCompete as reason:
            job.say(f"# {name} is left out: {reason}")
    for contender in competing:
        if lacking := [method for method in arguments.methods if method in contender.lacks]:
            job.say(f"# {contender.name} is left out of {', '.join(lacking)}")
    if arguments.methods and not competing and "floor" not in arguments.contenders:
        raise BenchError("none of the contenders can run here")
    job.say(HEADER)

    modes = arguments.modes or (["idle", "busy"] if gpus else ["idle"])
    methods = [method for method in arguments.methods if method != OBJECTS]
    for point in itertools.starmap(Point, itertools.product(methods, modes, arguments.sizes or _SIZES)):
        for contender in (each for each in competing if point.method not in each.lacks):
            run.rows.append(bench.measure(contender, point))
            job.say(run.rows[-1])
        if "floor" in arguments.contenders:
            run.rows.append(floor(point, rate))
            job.say(run.rows[-1])
    for row in objects.measure(arguments.label, arguments.iterations) if OBJECTS in arguments.methods else ():
        run.rows.append(row)
        job.say(row)
    names = dict.fromkeys(name for each in arguments.patterns for name in PATTERN_GROUPS.get(each, [each]))
    options = arguments.sizes, modes, arguments.contenders, arguments.label, arguments.seconds, arguments.give_up, xp
    for row in loops.measure(list(names), *options) if names else ():
        run.rows.append(row)
        job.say(row)
    for contender in competing:
        contender.close()
    return run
