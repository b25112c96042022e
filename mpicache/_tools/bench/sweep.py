"""One run of the benchmark: every method, mode, size and contender."""

import argparse
import importlib
import itertools
import os
import platform
import sys
import traceback
from typing import Any

from mpi4py import MPI

from ... import __version__
from ..._errors import ParameterError
from .. import machine
from . import contenders, objects
from .measure import Bench, Point, floor
from .methods import OBJECTS
from .results import HEADER, BenchError, Run

_world = MPI.COMM_WORLD


def sweep(arguments: argparse.Namespace) -> Run | None:
    """Returns the results on rank 0."""
    gpus, no_gpu = machine.gpus() if arguments.memory != "host" else ([], "host memory was asked for")
    no_gpu = next(filter(None, _world.allgather(no_gpu)), None)
    if no_gpu and arguments.memory == "device":
        raise BenchError(f"cannot measure device memory: {no_gpu}")
    if "Send" in arguments.methods and _world.size == 1:
        raise BenchError("Send needs at least 2 ranks")
    try:
        run = _sweep(arguments, [] if no_gpu else gpus)
    except (ParameterError, BenchError):
        raise
    except MemoryError as error:
        print(f"The arrays for these --sizes do not fit: {error}", file=sys.stderr, flush=True)
        _world.Abort(1)
    except Exception:
        # The other ranks are in a collective that this one will never join.
        traceback.print_exc()
        _world.Abort(1)
    return run if _world.rank == 0 else None


def _say(line: object) -> None:
    if _world.rank == 0:
        print(line, flush=True)


def _sweep(arguments: argparse.Namespace, gpus: list[str]) -> Run:
    facts: dict[str, Any] = {
        "mpicache": __version__,
        "python": platform.python_version(),
        "mpi": machine.mpi_library(),
        "cpu": f"{machine.cpu()}, {os.cpu_count()} cores",
    }
    xp = importlib.import_module("cupy" if gpus else "numpy")
    if gpus:
        node = _world.Split_type(MPI.COMM_TYPE_SHARED)
        ordinal = node.rank % len(gpus)
        node.Free()
        xp.cuda.Device(ordinal).use()
        facts["gpu"] = gpus[ordinal]
        facts["gpus_in_use"] = len(set(_world.allgather((MPI.Get_processor_name(), xp.cuda.Device().pci_bus_id))))
    bench = Bench(xp, arguments.iterations, arguments.seconds)
    if "floor" in arguments.contenders:
        rate = bench.copy_rate(1 << 30 if gpus else 1 << 27)
        facts["copy_rate_gb_per_s"] = round(rate / 1e9, 1)

    run = Run(_world.size, "device" if gpus else "host", facts, [])
    _say(f"# {run.ranks} ranks, float32 in {run.memory} memory")
    for key, value in facts.items():
        _say(f"# {key}: {value}")
    field = []
    for name in arguments.contenders:
        try:
            field += [] if name == "floor" else [contenders.create(name, arguments.label, bool(gpus))]
        except contenders.CannotCompete as reason:
            _say(f"# {name} is left out: {reason}")
    for contender in field:
        if lacking := [method for method in arguments.methods if method in contender.lacks]:
            _say(f"# {contender.name} is left out of {', '.join(lacking)}")
    if not field and "floor" not in arguments.contenders:
        raise BenchError("none of the contenders can run here")
    _say(HEADER)

    modes = arguments.modes or (["idle", "busy"] if gpus else ["idle"])
    methods = [method for method in arguments.methods if method != OBJECTS]
    for point in itertools.starmap(Point, itertools.product(methods, modes, arguments.sizes)):
        for contender in (each for each in field if point.method not in each.lacks):
            run.rows.append(bench.measure(contender, point))
            _say(run.rows[-1])
        if "floor" in arguments.contenders:
            run.rows.append(floor(point, rate))
            _say(run.rows[-1])
    for row in objects.measure(arguments.label, arguments.iterations) if OBJECTS in arguments.methods else ():
        run.rows.append(row)
        _say(row)
    for contender in field:
        contender.close()
    return run
