"""Measures the small costs in docs/benchmarks.md. ci/bench runs it: mpiexec -n 2 python ci/overhead.py

Separate jobs differ by more than these costs. So one job loads the package once for each row, and they take turns.
"""

import importlib.util
import os
import sys
import time
from functools import partial
from unittest import mock

import cupy
import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
SIZES = {"4K": 4 << 10, "1M": 1 << 20, "16M": 16 << 20}
PARAMETERS = ("mpicache_stats_summary", "mpicache_nvtx", "coll_mpicache_check")
TURNS, CALLS, WARM_UP = 30, 40, 3


def communicator(name, parameter=None):
    home = importlib.util.find_spec("mpicache").origin
    spec = importlib.util.spec_from_file_location(name, home)
    package = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    with mock.patch.dict(os.environ, {f"MPICACHE_MCA_{parameter}": "1"} if parameter else {}):
        return package.wrap(WORLD.Dup())


def medians(functions):
    times = np.empty((TURNS, len(functions), CALLS))
    for turn, row, call in np.ndindex(times.shape):
        function = functions[row]
        WORLD.Barrier()
        start = time.perf_counter()
        function()
        times[turn, row, call] = time.perf_counter() - start
    WORLD.Allreduce(MPI.IN_PLACE, times, MPI.MAX)
    return 1e6 * np.median(times[:, :, WARM_UP:], axis=(0, 2))


def allreduces(comms, nbytes):
    send, recv = cupy.ones(nbytes // 4, "f4"), cupy.empty(nbytes // 4, "f4")
    times = medians([partial(comm.Allreduce, send, recv) for comm in comms])
    assert (recv == WORLD.size).all()
    return times


def other_costs(comm):
    send, recv, counts = cupy.ones(256, "f4"), cupy.empty(256, "f4"), [1] * WORLD.size

    def short_life():
        child = comm.Dup()
        child.Allreduce(send, recv)
        child.Free()

    rows = {
        "an Allreduce of 1K, which is under the eager limit and staged": partial(comm.Allreduce, send, recv),
        "a small Alltoallv of NumPy arrays, which on a node with GPUs starts with an exchange": partial(
            comm.Alltoallv, [np.ones(WORLD.size), counts], [np.empty(WORLD.size), counts]
        ),
        "`Dup` and `Free` of a plain communicator": lambda: WORLD.Dup().Free(),
        "the same of a wrapped one": lambda: comm.Dup().Free(),
        "the same around that Allreduce, which sets it up": short_life,
    }
    return zip(rows, medians(list(rows.values())), strict=True)


def main():
    rows = {"no flight recorder and no counters": communicator("bare"), "the defaults": communicator("defaults")}
    sys.modules["bare._engine.engine"].Engine.run = lambda engine, call, _: engine.planner.carry(call, None)
    for name, parameter in zip(("timed", "ranged", "checked"), PARAMETERS, strict=True):
        rows[f"`{parameter}`"] = communicator(name, parameter)
    columns = [allreduces(rows.values(), nbytes) for nbytes in SIZES.values()]
    others = other_costs(rows["the defaults"])
    if WORLD.rank == 0:
        print(f"\n| Allreduce, {WORLD.size} ranks, idle (µs) | {' | '.join(SIZES)} |\n| --- |" + " --: |" * len(SIZES))
        for row, title in enumerate(rows):
            print(f"| {title} | {' | '.join(f'{each[row]:.1f} ({each[row] / each[0]:.2f})' for each in columns)} |")
        print(f"\n| µs | {WORLD.size} ranks |\n| --- | --: |")
        for title, microseconds in others:
            print(f"| {title} | {microseconds:.0f} |")


if __name__ == "__main__":
    main()
