"""What the library programs share. They know nothing of mpicache, and take: gpu|cpu FILE."""

import pickle
import statistics
import sys
import time
from pathlib import Path

from mpi4py import MPI

ON_GPU = {"gpu": True, "cpu": False}[sys.argv[1]]
_cases = {}


def case(name, result, tolerance, seconds=None):
    """Rank 0 keeps a NumPy array for compare.py, which allows `tolerance` times its largest magnitude as an error."""
    if MPI.COMM_WORLD.rank == 0:
        _cases[name] = {"result": result, "tolerance": tolerance, "seconds": seconds}


def timed(step, synchronize, repeats):
    """The last result of `step` and its median time, to the end of the slowest rank. The first call is not timed."""
    times = []
    for _ in range(repeats + 1):
        synchronize()
        MPI.COMM_WORLD.Barrier()
        start = time.perf_counter()
        result = step()
        synchronize()
        times.append(MPI.COMM_WORLD.allreduce(time.perf_counter() - start, MPI.MAX))
    return result, statistics.median(times[1:])


def save(passes_gpu_arrays):
    """With the library's own flag, as proof of the path that it took."""
    if MPI.COMM_WORLD.rank == 0:
        Path(sys.argv[2]).write_bytes(pickle.dumps({"told": bool(passes_gpu_arrays), "cases": _cases}))
