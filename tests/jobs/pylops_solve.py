"""An inverse problem for pylops-mpi, on NumPy and then on CuPy. It knows nothing of mpicache."""

import sys

import numpy as np
import pylops
import pylops_mpi
from mpi4py import MPI

comm = MPI.COMM_WORLD
N, COLUMNS = 40, 30


def solve(xp):
    """Least squares with a smoothness term, whose derivative needs the neighbours' edges."""
    engine, random = xp.__name__, np.random.default_rng(comm.rank)
    blur = pylops.MatrixMult(xp.asarray(np.eye(N) + 0.1 * random.standard_normal((N, N))), otherdims=(COLUMNS,))
    forward = pylops_mpi.MPIBlockDiag([blur])
    smooth = pylops_mpi.MPIFirstDerivative((N * comm.size, COLUMNS), dtype=np.float64)

    def filled(values):
        array = pylops_mpi.DistributedArray(N * COLUMNS * comm.size, engine=engine)
        array[:] = xp.asarray(values)
        return array

    truth = filled(np.sin(np.arange(N * COLUMNS) / 200 + comm.rank))
    data = pylops_mpi.StackedDistributedArray([forward @ truth, filled(0.0)])
    model = pylops_mpi.cgls(pylops_mpi.MPIStackedVStack([forward, 0.1 * smooth]), data, filled(0.0), niter=60, tol=0)[0]
    return [array.get() if xp is not np else array for array in (model.asarray(), truth.asarray())]


expected, truth = solve(np)
result, _ = solve(__import__(sys.argv[1]))
if comm.rank == 0:
    print("misfit", np.linalg.norm(result - truth) / np.linalg.norm(truth))
    print("difference", np.abs(result - expected).max())
    print("calls", sys.modules["mpicache"].stats()["calls"])
