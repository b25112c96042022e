"""Other ways to start MPI than mpi4py's default."""

import pytest

RUN = ("-m", "mpicache", "run")
SESSIONS = """
import mpi4py; mpi4py.rc.initialize = False
import sys, numpy as np, mpicache, places
from mpi4py import MPI
gpu = places.gpu()
vendor, version = MPI.get_vendor()
if vendor == "Open MPI" and version < (5,):
    sys.exit(print("no sessions"))
# Intel MPI cannot start again once it has ended.
for turn in range(1 if vendor == "Intel MPI" else 2):
    session = MPI.Session.Init(MPI.Info.Create({"thread_level": "MPI_THREAD_" + sys.argv[1]}))
    group = session.Create_group("mpi://WORLD")
    comm = mpicache.wrap(MPI.Intracomm.Create_from_group(group))
    child, pairs = comm.Split(), MPI.SHORT_INT
    for each, place, count in (comm, places.HOST, 400_000), (child, gpu, 5000), (child, gpu, 2):
        each.Allreduce(MPI.IN_PLACE, array := place.put(np.ones(count)))
        if place is places.HOST or MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            each.Iallreduce(MPI.IN_PLACE, array, MPI.MAX).Wait()
        each.Reduce_scatter(array, half := place.put(np.zeros(count // 2)))
        each.Bcast([array, 1, pairs])
        assert place.get(half)[-1] == 4
    for each in child, comm, group:
        each.Free()
    session.Finalize()
print("ended")
"""


@pytest.mark.parametrize(("level", "node_size"), [("SINGLE", 0), ("MULTIPLE", 1)])
def test_a_program_that_uses_only_sessions(launch, level, node_size):
    result = launch("-c", SESSIONS, level, ranks=2, coll_mpicache_node_size=node_size)
    if "no sessions" in result.stdout:
        pytest.skip("the library has no sessions")
    assert result.stdout.count("ended") == 2


WINDOW = """
import sys, mpi4py
mpi4py.rc(thread_level="single", initialize=sys.argv[1] == "import", finalize=True)
from mpi4py import MPI
MPI.Is_initialized() or MPI.Init()
print(MPI.Query_thread() == MPI.THREAD_MULTIPLE)
try:
    MPI.Win.Create(bytearray(8), comm=MPI.COMM_WORLD).Free()
except MPI.Exception as error:
    print(error.error_class == MPI.ERR_WIN and str(error))
else:
    print("made")
"""


@pytest.mark.parametrize("start", ["import", "Init"])
def test_a_window_is_made_under_run_or_the_error_names_a_setting_that_helps(launch, monkeypatch, start):
    if launch("-c", WINDOW, start, ranks=1).stdout.split() != ["False", "made"]:
        pytest.skip("the library makes no such window at any thread level")
    raised, outcome = launch(*RUN, "-c", WINDOW, start, ranks=1).stdout.splitlines()
    assert raised == "True" and (outcome == "made" or "Set MPI4PY_RC_THREAD_LEVEL=single" in outcome)
    monkeypatch.setenv("MPI4PY_RC_THREAD_LEVEL", "single")
    assert launch(*RUN, "-c", WINDOW, start, ranks=1).stdout.split() == ["False", "made"]
