"""A three-dimensional FFT of an array that is split into pencils, transposed twice by Alltoallw on subarray types.

    mpirun -n 4 mpicache run examples/fft_alltoall.py

This is a plain mpi4py program, written for a CUDA-aware MPI, where it runs with plain python. It takes CuPy if there
is a GPU, and NumPy otherwise.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

try:
    import cupy as xp

    xp.cuda.Device(MPI.COMM_WORLD.rank % xp.cuda.runtime.getDeviceCount()).use()
except (ImportError, RuntimeError):
    xp = np

WARM_UP = 8


def synchronize() -> None:
    """A CUDA-aware MPI knows nothing of streams, so the kernels must finish before it is called."""
    if xp is not np:
        xp.cuda.get_current_stream().synchronize()


def share(n: int, comm: MPI.Comm, rank: int) -> slice:
    """A rank's part of an axis."""
    return slice(n * rank // comm.size, n * (rank + 1) // comm.size)


class Transpose:
    """Turns pencils that are whole along `axis` into pencils that are whole along the axis before it."""

    def __init__(self, comm: MPI.Comm, shape: tuple[int, ...], axis: int) -> None:
        n = shape[axis]
        mine = share(n, comm, comm.rank)
        self.comm, self.blocks = comm, ([1] * comm.size, [0] * comm.size)
        self.result = xp.empty((*shape[: axis - 1], n, mine.stop - mine.start, *shape[axis + 1 :]), np.complex64)
        self.sent = [self._block(shape, axis, rank) for rank in range(comm.size)]
        self.received = [self._block(self.result.shape, axis - 1, rank) for rank in range(comm.size)]

    def _block(self, shape: tuple[int, ...], axis: int, rank: int) -> MPI.Datatype:
        part, sizes, starts = share(shape[axis], self.comm, rank), list(shape), [0, 0, 0]
        sizes[axis], starts[axis] = part.stop - part.start, part.start
        return MPI.C_FLOAT_COMPLEX.Create_subarray(shape, sizes, starts).Commit()

    def __call__(self, pencils: Any) -> Any:
        pencils = xp.ascontiguousarray(pencils, np.complex64)
        synchronize()
        self.comm.Alltoallw([pencils, self.blocks, self.sent], [self.result, self.blocks, self.received])
        return self.result

    def free(self) -> None:
        for datatype in self.sent + self.received:
            datatype.Free()


def measure(comm: MPI.Comm, step: Callable[[], None], most: int, seconds: float) -> tuple[float, int]:
    """The slowest rank's seconds a step after a warm-up, and over how many steps. Each stage gets about `seconds`."""

    def timed(steps: int) -> float:
        synchronize()
        comm.Barrier()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        synchronize()
        return float(comm.allreduce(time.perf_counter() - start, MPI.MAX)) / steps

    # The first step plans the FFTs, and says nothing of the others.
    timed(1)
    trials = [timed(1)]
    while len(trials) < WARM_UP and sum(trials) < seconds:
        trials.append(timed(1))
    steps = max(1, int(min(most, seconds / min(trials))))
    return timed(steps), steps


def outer(x: Any, y: Any, z: Any) -> Any:
    x, y, z = (xp.asarray(factor.astype(np.complex64)) for factor in (x, y, z))
    return x[:, None, None] * y[:, None] * z


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=32 if xp is np else 256, help="points along an axis")
    parser.add_argument("--thickness", type=int, help="planes per rank, in place of --size")
    parser.add_argument("--steps", type=int, default=50, help="timed transforms")
    parser.add_argument("--seconds", type=float, default=np.inf, help="make fewer steps if they would take longer")
    arguments = parser.parse_args()
    dims = MPI.Compute_dims(MPI.COMM_WORLD.size, 2)
    n = arguments.size if arguments.thickness is None else arguments.thickness * MPI.COMM_WORLD.size
    if n < max(dims) or arguments.steps < 1 or not arguments.seconds > 0:
        parser.error(f"an axis needs at least {max(dims)} points, and --steps and --seconds must be positive")

    grid = MPI.COMM_WORLD.Create_cart(dims)
    column, row = grid.Sub([True, False]), grid.Sub([False, True])
    down, across = share(n, column, column.rank), share(n, row, row.rank)
    x, y, z = np.random.default_rng(0).standard_normal((3, 2 * n)).view(np.complex128)
    signal = outer(x[down], y[across], z)
    # The sign alternates, so that what an earlier step left in a buffer is wrong.
    signals, made, result = [signal, -signal], 0, signal
    first = Transpose(row, signal.shape, 2)
    second = Transpose(column, first.result.shape, 1)

    def step() -> None:
        nonlocal made, result
        made += 1
        result = xp.fft.fft(signals[made % 2], axis=2)
        result = xp.fft.fft(first(result), axis=1)
        result = xp.fft.fft(second(result), axis=0)

    seconds, steps = measure(grid, step, arguments.steps, arguments.seconds)
    first.free()
    second.free()

    # The transform of an outer product is the outer product of the transforms.
    expected = outer((-1) ** made * np.fft.fft(x), np.fft.fft(y)[down], np.fft.fft(z)[across])
    error = np.max(grid.allgather(float(xp.abs(result - expected).max() / xp.abs(expected).max())))
    if grid.rank == 0:
        print(
            f"{n}^3 points, {dims[0]} x {dims[1]} ranks on {xp.__name__}: "
            f"{seconds * 1e3:.3f} ms a step over {steps} steps, relative error {error:.1e}"
        )
    if not error < 1e-5:
        raise SystemExit("the result is wrong")


if __name__ == "__main__":
    main()
