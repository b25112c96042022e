"""Open MPI hangs if a communicator is made while an Idup of its parent is pending, and mpicache makes some."""

import pytest

SCRIPT = """
import random, time, numpy as np
from mpi4py import MPI
import mpicache

def reduce(comm):
    comm.Allreduce(MPI.IN_PLACE, array := np.ones(4))
    assert (array == 3).all()

def persistent(request):
    request.Start()
    request.Wait()
    request.Free()

meanwhile = [
    (False, reduce),
    (False, lambda comm: comm.Dup().Free()),
    (True, lambda comm: comm.Split(0).Free()),
    (True, lambda comm: persistent(comm.Allreduce_init(MPI.IN_PLACE, np.ones(1 << 18)))),
]
if MPI.get_vendor()[1] < (5,):
    meanwhile.append((True, lambda comm: persistent(comm.Barrier_init())))
rank = MPI.COMM_WORLD.rank
random.seed(rank)
for turn in range(60):
    is_set_up, call = meanwhile[turn % len(meanwhile)]
    comm = type(mpicache.comm)(MPI.COMM_WORLD.Dup())
    if is_set_up:
        mpicache.wrap(comm)
    child, request = (comm if turn % 4 else MPI.Intracomm(comm)).Idup()
    # The ranks' duplications get to different stages, and one may end through a copy of its request.
    for _ in range(random.choice([0, 0, 1, 3, 30])):
        time.sleep(0.0003)
        comm.Iprobe()
    if turn % 7 == rank:
        MPI.Request(request).Wait()
        request = MPI.REQUEST_NULL
    call(comm)
    request.Wait()
    reduce(type(comm)(child))
    child.Free()
    comm.Free()
print("ended")
"""


@pytest.mark.parametrize("timeout", ["none", 60])
def test_blocking_calls_may_come_while_an_idup_is_pending(launch, timeout):
    assert launch("-c", SCRIPT, ranks=3, coll_mpicache_timeout=timeout).stdout.count("ended") == 3


def test_no_call_takes_the_idup_of_another_communicator_for_its_own(launch):
    script = """
from mpi4py import MPI
from mpicache import comm
other = MPI.COMM_WORLD.Dup()
# Open MPI gives the next Idup the handle that this request still has.
MPI.Request(comm.Idup()[1]).Wait()
early = comm.rank and other.Idup()
comm.Dup()
(early or other.Idup())[1].Wait()
print("ended")
"""
    assert launch("-c", script, ranks=2).stdout.count("ended") == 2


def test_a_rank_that_never_starts_its_idup_is_named(launch):
    script = """
import time, mpicache
comm = mpicache.comm
if comm.rank:
    time.sleep(60)
child, request = comm.Idup()
mpicache.wrap(comm)
"""
    result = launch("-c", script, ranks=2, check=False, coll_mpicache_timeout="500ms")
    assert result.returncode and "wrap on COMM_WORLD has waited 0.5 s. Not arrived: rank 1." in result.stderr
