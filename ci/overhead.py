"""Measures the small costs in docs/benchmarks.md. ci/bench runs it: mpiexec -n 2 python ci/overhead.py

Separate jobs differ by more than these costs. So in one job each row has a communicator, and they take turns.
"""

import dataclasses
import time
from functools import partial

import cupy
import numpy as np
from mpi4py import MPI

import mpicache
from mpicache._mpi import hooks
from mpicache._params import Settings
from mpicache._tools.bench.contenders import Mpicache

WORLD = MPI.COMM_WORLD
SIZES = {"4K": 4 << 10, "1M": 1 << 20, "16M": 16 << 20}
ROWS = {
    "the defaults": {},
    "`mpicache_stats_summary`": {"stats_summary": True},
    "`mpicache_nvtx`": {"nvtx": True},
    "`coll_mpicache_check`": {"check": True},
    "`coll_mpicache_control_plane=mpi`": {"control_plane": "mpi"},
}
TURNS, CALLS, WARM_UP = 30, 40, 3


def allreduce_with(changes):
    settings = dataclasses.replace(Settings(), **changes)
    comm = Mpicache("mpicache", WORLD.Dup(), settings).comm
    hooked = (method for cls, name, method in hooks.overrides(settings) if (cls, name) == (type(comm), "Allreduce"))
    return partial(next(hooked, type(comm).Allreduce), comm)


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


def allreduces(functions, nbytes):
    send, recv = cupy.ones(nbytes // 4, "f4"), cupy.empty(nbytes // 4, "f4")
    times = medians([partial(allreduce, send, recv) for allreduce in functions])
    assert (recv == WORLD.size).all()
    return times


def other_costs(comm):
    send, recv = cupy.ones(256, "f4"), cupy.empty(256, "f4")

    def short_life(wraps):
        child = mpicache.wrap(comm.Dup()) if wraps else comm.Dup()
        child.Allreduce(send, recv)
        child.Free()

    rows = {
        "`Dup` and `Free` of a plain communicator": lambda: WORLD.Dup().Free(),
        "the same of a wrapped one": lambda: comm.Dup().Free(),
        "the same around an Allreduce of 1K": partial(short_life, False),
        "the same with `wrap`, which sets it up": partial(short_life, True),
    }
    return [*zip(rows, medians(list(rows.values())), strict=True), ("the host's time in `stream=`", on_stream(comm))]


def on_stream(comm):
    """A call's share of the time in which a loop of them returns."""
    send, recv, stream, times = cupy.ones(1 << 18, "f4"), cupy.empty(1 << 18, "f4"), cupy.cuda.Stream(), []
    for _ in range(TURNS):
        stream.synchronize()
        WORLD.Barrier()
        start = time.perf_counter()
        for _ in range(CALLS):
            comm.Allreduce(send, recv, stream=stream)
        times.append(WORLD.allreduce(time.perf_counter() - start, MPI.MAX))
    stream.synchronize()
    assert (recv == WORLD.size).all()
    return 1e6 * np.median(times) / CALLS


def main():
    rows = {title: allreduce_with(changes) for title, changes in ROWS.items()}
    columns = [allreduces(rows.values(), nbytes) for nbytes in SIZES.values()]
    others = other_costs(Mpicache("mpicache", WORLD.Dup()).comm)
    if WORLD.rank == 0:
        print(f"\n| Allreduce, {WORLD.size} ranks, idle (µs) | {' | '.join(SIZES)} |\n| --- |" + " --: |" * len(SIZES))
        for row, title in enumerate(rows):
            print(f"| {title} | {' | '.join(f'{each[row]:.1f} ({each[row] / each[0]:.2f})' for each in columns)} |")
        print(f"\n| µs | {WORLD.size} ranks |\n| --- | --: |")
        for title, microseconds in others:
            print(f"| {title} | {microseconds:.0f} |")


if __name__ == "__main__":
    main()
