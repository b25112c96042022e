"""Heat diffusion on a periodic three-dimensional grid, with a seven-point stencil and a halo of six faces.

    mpirun -n 4 mpicache run examples/halo_stencil.py

This is a plain mpi4py program, written for a CUDA-aware MPI, where it runs with plain python. It takes CuPy if there
is a GPU, and NumPy otherwise. The faces go through persistent requests on subarray types.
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

RATE = 0.1
WARM_UP = 8
THREADS = 128
SOURCE = """
extern "C" __global__ void diffuse(const double* u, double* result, double rate, int length) {
    const int z = blockIdx.x * blockDim.x + threadIdx.x;
    if (z >= length) return;
    const long long row = length + 2, plane = row * (gridDim.y + 2);
    const long long i = (blockIdx.z + 1) * plane + (blockIdx.y + 1) * row + z + 1;
    const double neighbours = u[i - plane] + u[i + plane] + u[i - row] + u[i + row] + u[i - 1] + u[i + 1];
    result[i] = (1 - 6 * rate) * u[i] + rate * neighbours;
}
"""
KERNEL: Any = None if xp is np else xp.RawKernel(SOURCE, "diffuse")
INSIDE = (slice(1, -1),) * 3


def synchronize() -> None:
    """A CUDA-aware MPI knows nothing of streams, so the kernels must finish before it is called."""
    if xp is not np:
        xp.cuda.get_current_stream().synchronize()


def update(old: Any, new: Any) -> None:
    if xp is np:
        neighbours = sum(np.roll(old, step, axis) for axis in range(3) for step in (1, -1))
        new[INSIDE] = ((1 - 6 * RATE) * old + RATE * neighbours)[INSIDE]
    else:
        planes, rows, length = (cells - 2 for cells in old.shape)
        blocks = (length + THREADS - 1) // THREADS, rows, planes
        KERNEL(blocks, (THREADS, 1, 1), (old, new, np.float64(RATE), np.int32(length)))


class Halo:
    """Receives a field's outermost faces, and sends the ones next to them."""

    def __init__(self, grid: MPI.Cartcomm, field: Any, pack: bool) -> None:
        self.field, self.pack = field, pack
        self.types: list[MPI.Datatype] = []
        self.to_pack: list[tuple[Any, Any]] = []
        self.to_unpack: list[tuple[Any, Any]] = []
        receives, sends = [], []
        for axis in range(3):
            for tag, (step, outgoing, incoming) in enumerate([(1, -2, 0), (-1, 1, -1)], start=2 * axis):
                source, dest = grid.Shift(axis, step)
                receives.append(grid.Recv_init(self._face(axis, incoming, self.to_unpack), source, tag))
                sends.append(grid.Send_init(self._face(axis, outgoing, self.to_pack), dest, tag))
        self.requests = receives + sends

    def _face(self, axis: int, index: int, copies: list[tuple[Any, Any]]) -> list[Any]:
        """The buffer spec of a face. If it is packed, its view and its contiguous copy join `copies`."""
        sizes, starts = [cells - 2 for cells in self.field.shape], [1, 1, 1]
        sizes[axis], starts[axis] = 1, index % self.field.shape[axis]
        if self.pack:
            view = self.field[tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))]
            copies.append((view, packed := xp.empty(view.shape)))
            return [packed, MPI.DOUBLE]
        self.types.append(MPI.DOUBLE.Create_subarray(self.field.shape, sizes, starts).Commit())
        return [self.field, 1, self.types[-1]]

    def exchange(self) -> None:
        for view, packed in self.to_pack:
            packed[...] = view
        synchronize()
        MPI.Prequest.Startall(self.requests)
        MPI.Request.Waitall(self.requests)
        for view, packed in self.to_unpack:
            view[...] = packed

    def free(self) -> None:
        for request in self.requests:
            request.Free()
        for datatype in self.types:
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

    # The first step compiles the kernels, and says nothing of the others.
    timed(1)
    trials = [timed(1)]
    while len(trials) < WARM_UP and sum(trials) < seconds:
        trials.append(timed(1))
    steps = max(1, int(min(most, seconds / min(trials))))
    return timed(steps), steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=32 if xp is np else 256, help="cells along an axis of the grid")
    parser.add_argument("--tile", type=int, help="cells along an axis per rank, in place of --size")
    parser.add_argument("--steps", type=int, default=200, help="timed steps")
    parser.add_argument("--seconds", type=float, default=np.inf, help="make fewer steps if they would take longer")
    parser.add_argument("--pack", action="store_true", help="copy the faces to contiguous arrays, and use no datatypes")
    arguments = parser.parse_args()
    dims = MPI.Compute_dims(MPI.COMM_WORLD.size, 3)
    tile = [arguments.size // ranks if arguments.tile is None else arguments.tile for ranks in dims]
    if min(tile) < 2 or arguments.steps < 1 or not arguments.seconds > 0:
        parser.error("a rank needs at least 2 cells along each axis, and --steps and --seconds must be positive")

    grid = MPI.COMM_WORLD.Create_cart(dims, periods=[True] * 3)
    shape = [cells * ranks for cells, ranks in zip(tile, dims, strict=True)]
    x, y, z = (
        xp.asarray(np.sin(2 * np.pi * (np.arange(cells) + cells * at) / whole + 1))
        for cells, at, whole in zip(tile, grid.coords, shape, strict=True)
    )
    start = x[:, None, None] * y[:, None] * z
    fields = [xp.zeros(tuple(cells + 2 for cells in tile)) for _ in range(2)]
    fields[0][INSIDE] = start
    halos = [Halo(grid, field, arguments.pack) for field in fields]
    made = 0

    def step() -> None:
        nonlocal made
        halos[made % 2].exchange()
        update(fields[made % 2], fields[1 - made % 2])
        made += 1

    seconds, steps = measure(grid, step, arguments.steps, arguments.seconds)
    for halo in halos:
        halo.free()

    # A product of waves keeps its shape, and shrinks by a known factor at each step.
    factor = 1 - 2 * RATE * sum(1 - float(np.cos(2 * np.pi / whole)) for whole in shape)
    error = np.max(grid.allgather(float(xp.abs(fields[made % 2][INSIDE] - factor**made * start).max())))
    if grid.rank == 0:
        print(
            f"{' x '.join(map(str, shape))} cells, {' x '.join(map(str, dims))} ranks on {xp.__name__}: "
            f"{seconds * 1e3:.3f} ms a step over {steps} steps, largest error {error:.1e}"
        )
    if not error < 1e-11:
        raise SystemExit("the result is wrong")


if __name__ == "__main__":
    main()
