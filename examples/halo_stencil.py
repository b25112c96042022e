"""Heat diffusion on a periodic grid that is split over a two-dimensional grid of ranks.

    mpirun -n 4 mpicache run examples/halo_stencil.py

This is a plain mpi4py program, written as for a CUDA-aware MPI. It takes CuPy if there is a GPU, and NumPy otherwise.
The halos go through persistent requests on subarray types while the interior is updated.
"""

import argparse
from typing import Any

import numpy as np
from mpi4py import MPI

try:
    import cupy as xp

    xp.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError):
    xp = np

RATE = 0.2


def update(old: Any, new: Any, rows: tuple[int, int], columns: tuple[int, int]) -> None:
    def shifted(down: int, right: int) -> Any:
        return old[rows[0] + down : rows[1] + down, columns[0] + right : columns[1] + right]

    neighbours = shifted(-1, 0) + shifted(1, 0) + shifted(0, -1) + shifted(0, 1)
    new[slice(*rows), slice(*columns)] = (1 - 4 * RATE) * shifted(0, 0) + RATE * neighbours


def halo_requests(grid: MPI.Cartcomm, field: Any) -> list[MPI.Prequest]:
    """Receive the outermost rows and columns, and send the ones next to them."""

    def line(axis: int, index: int) -> list[Any]:
        sizes, starts = [length - 2 for length in field.shape], [1, 1]
        sizes[axis], starts[axis] = 1, index % field.shape[axis]
        return [field, 1, MPI.DOUBLE.Create_subarray(field.shape, sizes, starts).Commit()]

    requests = []
    for axis in (0, 1):
        for tag, (step, outgoing, incoming) in enumerate([(1, -2, 0), (-1, 1, -1)], start=2 * axis):
            source, dest = grid.Shift(axis, step)
            requests += [
                grid.Recv_init(line(axis, incoming), source, tag),
                grid.Send_init(line(axis, outgoing), dest, tag),
            ]
    return requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tile", type=int, default=256, help="rows and columns per rank")
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    n, steps = arguments.tile, arguments.steps
    if n < 2 or steps < 1:
        parser.error("--tile must be at least 2, and --steps at least 1")

    grid = MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(MPI.COMM_WORLD.size, 2), periods=[True, True])
    waves = [2 * np.pi * 3 / (n * ranks) for ranks in grid.dims]
    down, across = (xp.sin(wave * (xp.arange(n) + n * at) + 1) for wave, at in zip(waves, grid.coords, strict=True))
    start = xp.outer(down, across)

    fields = [xp.pad(start, 1), xp.zeros((n + 2, n + 2))]
    halos = [halo_requests(grid, field) for field in fields]
    for step in range(steps):
        old, new, halo = fields[step % 2], fields[1 - step % 2], halos[step % 2]
        MPI.Prequest.Startall(halo)
        update(old, new, (2, n), (2, n))
        MPI.Request.Waitall(halo)
        for edge in (1, 2), (n, n + 1):
            update(old, new, edge, (1, n + 1))
            update(old, new, (1, n + 1), edge)
    for request in halos[0] + halos[1]:
        request.Free()

    # A product of waves keeps its shape, and shrinks by a known factor at each step.
    factor = 1 - 2 * RATE * sum(1 - np.cos(wave) for wave in waves)
    error = xp.abs(fields[steps % 2][1:-1, 1:-1] - factor**steps * start).max(keepdims=True)
    grid.Allreduce(MPI.IN_PLACE, error, MPI.MAX)
    if grid.rank == 0:
        print(
            f"{grid.dims[0]} x {grid.dims[1]} ranks on {xp.__name__}, {steps} steps: largest error {error.item():.1e}"
        )
    if not error.item() < 1e-12:
        raise SystemExit("the result is wrong")


if __name__ == "__main__":
    main()
