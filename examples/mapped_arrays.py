"""Allreduce of an array that is new in every step: from the system's allocator, or from mpicache.empty.

    mpirun -n 2 python examples/mapped_arrays.py

It takes the GPU if there is one. There the system's allocator is cudaMalloc, with CuPy's pool off.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

import mpicache
from mpicache import comm

try:
    import cupy

    xp: Any = cupy if cupy.cuda.is_available() else np
except ImportError:
    xp = np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mib", type=int, default=16)
    count = parser.parse_args().mib << 18
    if count < 1:
        parser.error("--mib must be at least 1")
    if xp is not np:
        xp.cuda.set_allocator(None)
    ways: dict[str, Callable[[], Any]] = {
        f"{xp.__name__}.empty": lambda: xp.empty(count, "f4"),
        "mpicache.empty": lambda: mpicache.empty(count, "f4", "host" if xp is np else "device"),
    }
    for name, empty in ways.items():
        seconds, before = [], mpicache.stats()["calls"].get("Allreduce", {})
        for step in range(30):
            comm.Barrier()
            start = time.perf_counter()
            array = empty()
            array.fill(comm.rank + step)
            comm.Allreduce(MPI.IN_PLACE, array)
            seconds.append(comm.allreduce(time.perf_counter() - start, MPI.MAX))
            if not (array == sum(range(step, step + comm.size))).all():
                raise SystemExit("the result is wrong")
            del array
        taken = [each for each, tally in mpicache.stats()["calls"]["Allreduce"].items() if tally != before.get(each)]
        if comm.rank == 0:
            print(
                f"{name:16}{statistics.median(seconds) * 1e6:9.0f} us to allocate, fill and sum, by {'+'.join(taken)}"
            )


if __name__ == "__main__":
    main()
