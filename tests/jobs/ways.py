"""For the scripts of whole jobs: arrays that take each transport of one node under the default parameters."""

import contextlib
import faulthandler
import sys
import traceback
from typing import NamedTuple

from mpi4py import MPI

import internals
import places
import workload
from cases import Case


class Way(NamedTuple):
    place: object
    count: int
    transport: str

    def case(self, comm, dtype="f4", op="SUM", seed=0):
        return Case("Allreduce", self.count, dtype, op, seed=seed).prepare(comm, self.place)


def ways():
    gpu = places.gpu()
    unexportable = places.OfKind(gpu, "async")
    slots = internals.agrees_through_slots()
    return {
        "host-small": Way(places.HOST, 100, "shared" if slots else "native"),
        "host-medium": Way(places.HOST, 50_000, "direct" if slots else "native"),
        "host-large": Way(places.HOST, 1 << 19, "direct" if slots else "shared"),
        "host-cached": Way(places.HOST_CACHE, 1 << 17, "direct"),
        "gpu-small": Way(gpu, 100, "direct" if slots else "staged"),
        "gpu-staged": Way(unexportable, 5000, "staged"),
        "gpu-shared": Way(unexportable, 1 << 18, "shared"),
        "gpu-direct": Way(gpu, 5000, "direct"),
    }


@contextlib.contextmanager
def taking(*transports, perhaps=()):
    before = workload.transports()
    yield
    taken = workload.transports() - before
    assert set(transports) <= set(taken) <= {*transports, *perhaps}, taken


def run(scenarios):
    """Those that the command line names. Rank 0 prints the name of each as it ends, and a failure ends the job."""
    faulthandler.enable()
    first = MPI.COMM_WORLD.rank == 0
    for name in sys.argv[1:]:
        try:
            scenarios[name]()
        except Exception:
            traceback.print_exc()
            MPI.COMM_WORLD.Abort(1)
        if first:
            print(name, flush=True)
