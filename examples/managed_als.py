"""Implicit-feedback alternating least squares, on a matrix that is twice what mpicache may take of the GPU.

    mpirun -n 2 python examples/managed_als.py

Each rank has a share of the users' rows and of the items' rows, and Allgatherv exchanges the factors. It trains with
NumPy, then with the matrix in device memory, then with the matrix in managed memory and every other device array under
the limit. The losses must agree. Without a GPU it compares NumPy on all ranks with NumPy on one.

The limit stands in for a small card. The matrix must still fit the real one, so its pages are never pushed out.
"""

import argparse
import contextlib
import itertools
import os
import time
from typing import Any

import numpy as np
import scipy.sparse
from mpi4py import MPI

import mpicache

try:
    import cupy
    import cupyx.scipy.sparse

    HAS_GPU = cupy.cuda.is_available()
except ImportError:
    HAS_GPU = False

FACTORS, PENALTY, GRADIENT_STEPS = 8, 10.0, 3
PASSES = 32  # Over a rank's rows in one sweep. More make the temporaries smaller.


def interactions(users: int, items: int, per_user: int) -> Any:
    """Confidences above 1. Each user has one of 8 tastes, and mostly picks items of that taste."""
    random = np.random.default_rng(0)
    picks = random.integers(0, items // 8, (users, per_user), "i4") * 8
    stray = random.integers(0, 40, picks.shape, "i1")
    picks += np.where(stray < 8, stray, (np.arange(users) % 8).astype("i1")[:, None])
    starts = np.arange(users + 1, dtype="i4") * per_user
    matrix = scipy.sparse.csr_matrix((np.full(picks.size, 5, "f4"), picks.ravel(), starts), (users, items))
    matrix.sum_duplicates()
    return matrix


class Half:
    """One rank's rows of the matrix, or of its transpose, in the parts that are solved at one time."""

    def __init__(self, xp: Any, rows: Any, starts: Any) -> None:
        self.xp, self.rows, self.starts = xp, rows, starts
        self.csr = (scipy.sparse if xp is np else cupyx.scipy.sparse).csr_matrix
        self.cuts = np.unique(np.linspace(0, rows.shape[0], PASSES + 1).astype(int)).tolist()

    def solve(self, own: Any, other: Any) -> Any:
        """Improve the factors `own` by conjugate gradients. Returns their part of the loss."""
        gram = other.T @ other + PENALTY * self.xp.eye(FACTORS, dtype="f4")
        return sum(self._solve_part(own[a:b], other, gram, a, b) for a, b in itertools.pairwise(self.cuts))

    def _solve_part(self, x: Any, other: Any, gram: Any, first: int, last: int) -> Any:
        xp, low, high = self.xp, int(self.starts[first]), int(self.starts[last])
        confidence, columns = self.rows.data[low:high], self.rows.indices[low:high]
        starts = self.rows.indptr[first : last + 1] - low
        row_of = xp.searchsorted(starts, xp.arange(high - low, dtype="i4"), side="right") - 1
        picked = other[columns]
        weighted = self.csr((confidence, columns, starts), shape=(last - first, len(other)))
        weighted.has_canonical_format = True

        def predictions(factors: Any) -> Any:
            return (factors[row_of] * picked).sum(1)

        def times(vector: Any) -> Any:
            weighted.data = (confidence - 1) * predictions(vector)
            return vector @ gram + weighted @ other

        residual = weighted @ other
        residual -= times(x)
        direction, norm = residual.copy(), (residual * residual).sum(1, keepdims=True)
        for _ in range(GRADIENT_STEPS):
            product = times(direction)
            length = norm / ((direction * product).sum(1, keepdims=True) + 1e-20)
            x += length * direction
            residual -= length * product
            before, norm = norm, (residual * residual).sum(1, keepdims=True)
            direction = residual + norm / (before + 1e-20) * direction
        predicted = predictions(x)
        return (confidence * (1 - predicted) ** 2 - predicted**2).sum(dtype="f8") + (x @ gram * x).sum(dtype="f8")


def train(comm: Any, xp: Any, halves: list[Half], sweeps: int) -> tuple[float, float]:
    """The loss, and the seconds for the last sweep."""
    counts = [np.array(comm.allgather(half.rows.shape[0])) for half in halves]
    random = np.random.default_rng(1)
    factors = [xp.asarray(random.normal(0, 0.1, (count.sum(), FACTORS)), "f4") for count in counts]
    for _ in range(sweeps):
        comm.Barrier()
        start = time.perf_counter()
        for half, count, own, other in zip(halves, counts, factors, factors[::-1], strict=True):
            first = count[: comm.rank].sum()
            loss = half.solve(own[first : first + count[comm.rank]], other)
            comm.Allgatherv(MPI.IN_PLACE, [own, (count * FACTORS).tolist()])
        loss = comm.allreduce(float(loss)) + PENALTY * float((other * other).sum(dtype="f8"))
    return loss, comm.allreduce(time.perf_counter() - start, MPI.MAX)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--users", type=int, default=80_000 if HAS_GPU else 8_000)
    parser.add_argument("--sweeps", type=int, default=3)
    arguments = parser.parse_args()
    world = MPI.COMM_WORLD
    if arguments.users < 64 * world.size or arguments.sweeps < 1:
        parser.error("--users must be at least 64 for each rank, and --sweeps at least 1")
    matrix = interactions(arguments.users, arguments.users // 4, 256)
    wholes = [matrix, matrix.T.tocsr()]
    shares = [m[m.shape[0] * world.rank // world.size : m.shape[0] * (world.rank + 1) // world.size] for m in wholes]
    nbytes = sum(part.nbytes for share in shares for part in (share.data, share.indices, share.indptr))
    # Parameters are read when mpicache first needs them.
    os.environ["MPICACHE_MCA_allocator_devicebucket_limit"] = str(nbytes // 2)  # noqa: SIM112
    comm = mpicache.comm

    def run(xp: Any, move: Any) -> tuple[float, float]:
        return train(comm, xp, [Half(xp, move(share), share.indptr) for share in shares], arguments.sweeps)

    results = {"NumPy": run(np, lambda share: share)}
    if HAS_GPU:
        results["all on the device"] = run(cupy, cupyx.scipy.sparse.csr_matrix)
        cupy.get_default_memory_pool().free_all_blocks()
        with contextlib.closing(mpicache.cached()) as scope, scope:
            results["matrix in managed memory"] = run(cupy, lambda share: mpicache.to_managed(share, prefetch=True))
    else:
        results["NumPy on one rank"] = train(
            MPI.COMM_SELF, np, [Half(np, m, m.indptr) for m in wholes], arguments.sweeps
        )

    if comm.rank == 0:
        print(f"{comm.size} ranks, {matrix.nnz} interactions; rank 0 has {nbytes / 2**20:.1f} MiB of the matrix")
        for name, (loss, seconds) in results.items():
            print(f"{name:26}loss {loss / matrix.nnz:.6f}{seconds * 1e3:10.1f} ms a sweep")
    if comm.rank == 0 and HAS_GPU:
        peaks = (f"{name} {pool['peak_bytes'] / 2**20:.1f}" for name, pool in mpicache.stats()["pools"].items())
        print(f"peak MiB under a limit of {nbytes / 2**21:.1f}: {', '.join(peaks)}")
    losses = [loss for loss, _ in results.values()]
    if not (np.allclose(losses, losses[0], rtol=1e-4) and losses[0] < matrix.sum()):
        raise SystemExit("the result is wrong")


if __name__ == "__main__":
    main()
