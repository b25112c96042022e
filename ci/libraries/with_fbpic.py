"""A plasma wave in a periodic box, which FBPIC cuts into one slab for each rank."""

import numpy as np
import record
from fbpic.boundaries import boundary_communicator
from fbpic.main import Simulation
from mpi4py import MPI
from scipy.constants import c, e, m_e

CELLS, RADIAL, STEPS = (1024, 128, 20) if record.ON_GPU else (64, 8, 3)
CELLS *= MPI.COMM_WORLD.size
LENGTH, RADIUS = CELLS * 0.1e-6, 20e-6

np.random.seed(MPI.COMM_WORLD.rank)  # FBPIC draws the particles' angles from it.
simulation = Simulation(
    CELLS, LENGTH, RADIAL, RADIUS, 2, LENGTH / CELLS / c, n_order=8, use_cuda=record.ON_GPU, verbose_level=0
)
if simulation.use_cuda != record.ON_GPU:
    raise SystemExit("FBPIC finds no GPU")
electrons = simulation.add_new_species(-e, m_e, 2e24, p_nz=1, p_nr=1, p_nt=4, p_rmax=0.9 * RADIUS)
electrons.uz[:] = 0.01 * np.sin(6 * np.pi * electrons.z / LENGTH + 1) * np.exp(-((electrons.x / 8e-6) ** 2))
electrons.inv_gamma[:] = 1 / np.hypot(1, electrons.uz)

# A call ends by copying the fields to the host, so nothing is left to wait for.
_, seconds = record.timed(lambda: simulation.step(STEPS, show_progress=False), lambda: None, 3)
field = simulation.comm.gather_grid_array(simulation.fld.interp[0].Ez)
record.case("step of a plasma wave", field, 1e-8, seconds / STEPS)
record.save(boundary_communicator.gpudirect_enabled)
