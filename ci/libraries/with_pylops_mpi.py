"""A CGLS solve on a VStack, in which every rank holds the whole model and one block of the operator."""

import importlib

import numpy as np
import pylops
import pylops_mpi
import record
from mpi4py import MPI
from pylops_mpi.utils import deps

xp = importlib.import_module("cupy" if record.ON_GPU else "numpy")
SIZE = 1 << 21 if record.ON_GPU else 1 << 12
if record.ON_GPU:
    xp.cuda.Device(MPI.COMM_WORLD.rank % xp.cuda.runtime.getDeviceCount()).use()
synchronize = xp.cuda.runtime.deviceSynchronize if record.ON_GPU else lambda: None


def model(values):
    array = pylops_mpi.DistributedArray(SIZE, partition=pylops_mpi.Partition.BROADCAST, engine=xp.__name__)
    array[:] = xp.asarray(values)
    return array


weights = np.random.default_rng(MPI.COMM_WORLD.rank).uniform(0.5, 1.5, SIZE)
operator = pylops_mpi.MPIVStack([pylops.Diagonal(xp.asarray(weights))])
data, start = operator @ model(np.sin(np.arange(SIZE) / 100)), model(np.zeros(SIZE))
solution, seconds = record.timed(lambda: pylops_mpi.cgls(operator, data, start, niter=4, tol=0)[0], synchronize, 3)
values = solution.local_array
record.case("CGLS on a VStack", values.get() if record.ON_GPU else values, 1e-10, seconds)
record.save(deps.cuda_aware_mpi_enabled)
