"""Under `mpicache run`, no function of mpi4py's loses device data, whichever object it is called on."""

import json
import sys
from pathlib import Path

import pytest

import internals

RUN = ("-m", "mpicache", "run")
TOUCH_NO_DATA = ["MPI.Get_address", "buffer.__new__", "buffer.frombuffer", "Win.Detach"]
GET_HOST_MEMORY_INSTEAD = ["MPI.Attach_buffer", "Comm.Attach_buffer", "Session.Attach_buffer"]
REFUSED = {
    **dict.fromkeys(("Comm.Psend_init", "Comm.Precv_init"), "Use a Send_init or Recv_init"),
    **dict.fromkeys(("Comm.recv", "Comm.irecv", "Comm.sendrecv"), "Leave it out"),
    **dict.fromkeys(("Comm.Iagree", "Pickle.loads", "Pickle.loads_oob"), "pass a copy on the host"),
    **dict.fromkeys(("Win.Create", "Win.Attach"), "Make the window over host memory"),
}


@pytest.mark.parametrize("compiled", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_every_function_on_buffers_is_served_or_refused_with_the_fix(launch, compiled):
    walk = Path(__file__).with_name("api_walk.py")
    without = (
        internals.without_the_compiled_module() + "import runpy; runpy.run_module('mpicache', run_name='__main__')"
    )
    start = RUN if compiled else ("-c", without, "run")
    results = json.loads(launch(*start, walk, *TOUCH_NO_DATA, *GET_HOST_MEMORY_INSTEAD, ranks=1).stdout)
    assert len(results) > 130 and REFUSED.keys() <= results.keys()
    for name, outcomes in results.items():
        if name in REFUSED:
            assert all(REFUSED[name] in outcome for outcome in outcomes), (name, outcomes)
        else:
            # The library may lack the persistent collectives, and its own collective file requests.
            assert "served" in outcomes or (outcomes == ["missing"] and name.startswith("File.I")), (name, outcomes)
            assert set(outcomes) <= {"served", "missing"}, (name, outcomes)


# The same calls on a rank with mpicache and device arrays, and on one with neither.
CALLS = """
import sys, numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

if "mpicache" in sys.modules:
    import places
    put, get = places.gpu().put, places.gpu().get
else:
    put = get = np.array


def exchange(comm):
    other = 0 if comm.is_inter else 1 - comm.rank
    mine = 1 + ("mpicache" in sys.modules)
    theirs = 3 - mine
    for n in 3, 100_000:
        # A wrapped communicator would encode the values of the first two.
        for op, dtype, both in (MPI.MAX, "f8", 2), (MPI.SUM, "u1", 3), (MPI.SUM, "f4", 3):
            source, targets = put(np.full(n, mine, dtype)), [put(np.zeros(n, dtype)) for _ in range(2)]
            comm.Allreduce(source, targets[0], op)
            comm.Iallreduce(source, targets[1], op=op).Wait()
            assert all((get(target) == (theirs if comm.is_inter else both)).all() for target in targets)
        source, targets = put(np.full(n, mine)), [put(np.zeros(n, int)) for _ in range(3)]
        comm.Sendrecv(source, other, recvbuf=targets[0], status=(status := MPI.Status()))
        MPI.Request.Waitall([comm.Irecv(targets[1]), MPI.Comm.Isend(comm, source, other)])
        requests = [comm.Recv_init(targets[2], other), comm.Send_init(source, other)]
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        for request in requests:
            request.Free()
        comm.Sendrecv(source, MPI.PROC_NULL, 0, targets[0], MPI.PROC_NULL)
        assert all((get(target) == theirs).all() for target in targets) and status.count == 8 * n
    print("exchanged", flush=True)
"""


def test_copies_and_subclasses_meet_a_rank_that_has_no_mpicache(launch, tmp_path):
    (tmp_path / "both.py").write_text(f"""{CALLS}
class Own(MPI.Intracomm):
    pass
for kind in MPI.Intracomm, pkl5.Intracomm, Own:
    exchange(kind(MPI.COMM_WORLD))
    exchange(child := kind(MPI.COMM_WORLD).Dup())
    child.Free()
""")
    # Rank 0 starts MPI by itself, or `run` would set the world up, which needs all ranks.
    (tmp_path / "start.py").write_text("""
import ctypes, importlib.util, os, runpy, sys
if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK")) == "0":
    library = ctypes.CDLL(importlib.util.find_spec("mpi4py.MPI").origin, ctypes.RTLD_GLOBAL)
    library.MPI_Init_thread(None, None, 3, ctypes.byref(ctypes.c_int()))
    sys.argv[1:] = "run", "both.py"
    with open("both.py") as file:
        sys.argv[2:] = "-c", file.read() + "MPI.Finalize()"
    runpy.run_module("mpicache", run_name="__main__")
runpy.run_path("both.py")
""")
    assert launch("start.py", ranks=2).stdout.count("exchanged") == 12


def test_a_spawned_program_without_mpicache_gets_device_data(launch, tmp_path):
    (tmp_path / "both.py").write_text(f"""{CALLS}
link = MPI.Comm.Get_parent() or MPI.COMM_WORLD.Spawn({sys.executable!r}, [__file__], 1)
exchange(link)
exchange(merged := link.Merge())
merged.Free()
link.Disconnect()
""")
    assert launch(*RUN, tmp_path / "both.py", ranks=1).stdout.count("exchanged") == 4


def test_the_reason_for_staging_is_counted_and_a_wrapped_communicator_keeps_its_order(launch):
    script = """
import numpy as np, mpicache, places
from mpi4py import MPI
gpu, world = places.gpu(), MPI.COMM_WORLD
plain, other = MPI.Intracomm(world), 1 - world.rank
for senders in (world, plain, world), (plain, world, plain):
    targets = [gpu.put(np.zeros(50_000)) for _ in senders]
    receivers = senders if world.rank else [world] * 3
    requests = [comm.Irecv(target, other) for comm, target in zip(receivers, targets)]
    requests += [comm.Isend(gpu.put(np.full(50_000, at + 1.0)), other) for at, comm in enumerate(senders)]
    MPI.Request.Waitall(requests)
    assert [gpu.get(target)[-1] for target in targets] == [1, 2, 3]
world.Sendrecv(targets[0], MPI.PROC_NULL, 0, np.zeros(1), MPI.PROC_NULL)
print(any("not wrapped" in each["reason"] for each in mpicache.stats()["fallbacks"]))
"""
    assert launch(*RUN, "-c", script, ranks=2).stdout.split() == ["True", "True"]


def test_lowercase_calls_wait_for_the_kernels_of_their_arrays(launch):
    script = """
import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5
import places
gpu, other = places.gpu(), 1 - MPI.COMM_WORLD.rank
for comm in MPI.Intracomm(MPI.COMM_WORLD), pkl5.Intracomm(MPI.COMM_WORLD):
    for call in (
        comm.bcast,
        lambda x: comm.sendrecv(sendobj=x, dest=other),
        lambda x: comm.alltoall([x, x])[other],
        lambda x: comm.allgather([*range(5000), {"x": x}])[other][-1]["x"],
        lambda x: comm.allreduce([x])[other],
        lambda x: (request := comm.isend(x, other), comm.recv(), request.wait())[1],
    ):
        gpu.fill_slowly(array := gpu.put(np.zeros(9)), np.full(9, 7.0))
        print(gpu.get(call(array)).min(), flush=True)
"""
    assert launch(*RUN, "-c", script, ranks=2).stdout.count("7.0") == 24


def test_timed_files_count_what_they_move(launch):
    script = """
import numpy as np, mpicache, places
from mpi4py import MPI
file = MPI.File.Open(mpicache.comm, "file", MPI.MODE_CREATE | MPI.MODE_RDWR)
file.Write_at(0, bytes(100), None)
file.Read_at(0, np.zeros(99)), file.Read_at(0, buf=places.gpu().put(np.zeros(99)), status=MPI.Status())
file.Iwrite(bytes(5)).Wait()
file.Close()
stats = mpicache.stats()
for name, each in stats["calls"].items():
    for transport, tally in each.items():
        print(name, transport, *tally.values(), stats["seconds"][name][transport] > 0)
"""
    assert sorted(launch("-c", script, ranks=1, mpicache_stats_summary=1).stdout.splitlines()) == [
        "File.Iwrite native 1 5 True",
        "File.Read_at native 1 100 True",
        "File.Read_at staged 1 100 True",
        "File.Write_at native 1 100 True",
    ]


def test_requests_at_a_low_thread_level_are_refused_with_the_fix(launch, monkeypatch):
    monkeypatch.setenv("MPI4PY_RC_THREAD_LEVEL", "funneled")
    script = """
import numpy as np, mpicache, places
from mpi4py import MPI
gpu, plain = places.gpu(), MPI.Intracomm(MPI.COMM_SELF)
file, window = MPI.File.Open(plain, "file", MPI.MODE_CREATE | MPI.MODE_RDWR), MPI.Win.Allocate(32)
array = gpu.put(np.ones(4))
plain.Bcast(array), file.Iwrite(array).Wait(), window.Lock(0), window.Put(array, 0)
for call in plain.Ibcast, plain.Irecv, file.Iwrite_all, lambda array: window.Rget(array, 0):
    try:
        call(array)
    except mpicache.UnsupportedError as error:
        print(error)
window.Unlock(0), window.Free(), file.Close()
"""
    assert launch(*RUN, "-c", script, ranks=1).stdout.count("MPI runs at THREAD_FUNNELED") == 4


FINALIZER = """
import numpy as np, places
from mpi4py import MPI
from mpicache import comm
class Checkpoint:
    def __init__(self):
        self.file = MPI.File.Open(comm, "file", MPI.MODE_CREATE | MPI.MODE_WRONLY)
        self.specs = [np.full(2, 8, "u1"), MPI.UINT8_T], MPI.buffer(b"\\t"), places.gpu().put(np.full(4, 7, "u1"))
    def __del__(self):
        try:
            for spec in self.specs:
                self.file.Write(spec)
        finally:
            self.file.Close()
checkpoint = Checkpoint()
"""


def test_a_file_takes_device_arrays_without_run_and_from_a_finalizer(launch, tmp_path):
    assert not launch("-c", FINALIZER, ranks=1).stderr
    assert list((tmp_path / "file").read_bytes()) == [8, 8, 9, 7, 7, 7, 7]


def test_the_very_last_finalizers_write_host_data_and_no_zeros_for_a_device_array(launch, tmp_path):
    assert "Bad address" not in launch("-c", FINALIZER + "np.kept = checkpoint", ranks=1).stderr
    assert list((tmp_path / "file").read_bytes()) in ([8, 8, 9], [8, 8, 9, 7, 7, 7, 7])


@pytest.mark.parametrize("call", ["self.file.Write(self)", "self.comm.Bcast(self)"])
def test_the_very_last_finalizers_give_mpi4py_no_device_array_that_only_dlpack_shows(launch, call):
    script = f"""
import os, numpy as np
from mpi4py import MPI
from mpicache import comm
class Array:
    def __init__(self):
        self.comm, self.say = comm, os.write
        self.file = MPI.File.Open(comm, "file", MPI.MODE_CREATE | MPI.MODE_WRONLY)
    def __dlpack_device__(self):
        return 2, 0
    def __dlpack__(self, **_):
        self.say(1, b"exported")
    def __del__(self):
        self.say(1, b"called")
        try:
            {call}
        finally:
            self.file.Close()
np.kept = Array()
"""
    assert launch("-c", script, ranks=1).stdout == "called"


@pytest.mark.slow
def test_timing_fails_no_call_that_has_succeeded(launch):
    script = """
import sys, numpy as np
from mpi4py import MPI
world = MPI.COMM_WORLD
class Unhashable(type):
    __hash__ = None
class Holder:
    def __init__(self):
        self.part = Unhashable("Part", (), {})()
    def __reduce__(self):
        return Holder, ()
class Ignored:
    __cuda_array_interface__ = property(lambda self: 1 / 0)
class OldFinder:
    def find_module(self, name, path=None):
        return None
world.bcast(Holder())
world.Gather(np.zeros(1), np.zeros(2) if world.rank else Ignored(), root=1)
request = world.Irecv(np.zeros(1))
world.Send(np.zeros(1), 1 - world.rank)
MPI.Request.Waitall([request], ())
nested = []
for _ in range(300):
    nested = [nested, *[0.5] * 9000]
world.bcast(nested)
sys.meta_path.append(OldFinder())
try:
    import numba_mpi
except ImportError:
    pass
print("done")
"""
    assert launch(*RUN, "-c", script, ranks=2, mpicache_stats_summary=1).stdout.count("done") == 2
