"""Requests finish whatever else the process does, and where it has no thread for them."""

import textwrap

import pytest

from differential.job import library

START = """
import sys, threading, time, numpy as np, mpicache, places
from mpi4py import MPI
from mpicache import comm
"""
FINISHES = """
def until(condition):
    while not condition():
        pass
Request, testall = MPI.Request, MPI.Request.Testall
FINISHES = [
    lambda requests: [request.Wait() for request in requests[:: 1 if comm.rank else -1]],
    lambda requests: [Request.Wait(request) for request in requests],
    lambda requests: [Request.wait(request) for request in requests],
    lambda requests: [until(request.Get_status) or request.Wait() for request in requests],
    Request.Waitall,
    Request.waitall,
    lambda requests: until(lambda: testall(requests)),
    lambda requests: until(lambda: Request.Waitany(requests) == MPI.UNDEFINED),
    lambda requests: until(lambda: Request.waitany(requests)[0] == MPI.UNDEFINED),
    lambda requests: until(lambda: Request.Waitsome(requests) is None),
    lambda requests: until(lambda: Request.waitsome(requests)[0] is None),
]
gpu, other = places.gpu(), comm.Dup()
kept = gpu.put(np.ones(5000))
persistent = comm.Allreduce_init(MPI.IN_PLACE, kept)
def mixed_requests(finishes=FINISHES):
    '''On two communicators in different orders, and with a message between one rank's start and the other's.'''
    for finish in finishes:
        arrays = [np.ones(300_000), gpu.put(np.ones(5000)), gpu.put(np.ones(2)), np.full(3, comm.rank + 1.0)]
        inbox, before = gpu.put(np.zeros(2)), gpu.get(kept)[0]
        if comm.rank:
            comm.Recv(np.ones(1), 0, 1)
        starts = [(comm, arrays[0]), (other, arrays[1])][:: 1 if comm.rank else -1] + [(comm, arrays[2])]
        requests = [each.Iallreduce(MPI.IN_PLACE, array) for each, array in starts]
        requests += [comm.Iallreduce(MPI.IN_PLACE, arrays[3], MPI.MAX), persistent.Start() or persistent]
        requests += [comm.Irecv(inbox, tag=2), comm.Isend(gpu.put(np.full(2, 2.0)), 1 - comm.rank, 2)]
        if not comm.rank:
            comm.Send(np.ones(1), 1, 1)
        finish(requests)
        found = [arrays[0][-1], *(gpu.get(each)[-1] for each in (*arrays[1:3], inbox)), arrays[3][-1]]
        assert found == [2] * 5 and gpu.get(kept)[0] == 2 * before, found
    comm.Allreduce(MPI.IN_PLACE, fresh := gpu.put(np.ones(7000, "f2")))
    assert gpu.get(fresh)[-1] == 2
    print("right", flush=True)
"""


def program(text, prelude=""):
    return START + prelude + textwrap.dedent(text)


@pytest.mark.parametrize("fast_reduce", ["1", "0"])
def test_a_request_goes_on_during_a_communicators_first_lowercase_reduction(launch, monkeypatch, fast_reduce):
    monkeypatch.setenv("MPI4PY_RC_FAST_REDUCE", fast_reduce)
    script = """
        for each in MPI.COMM_WORLD, MPI.COMM_SELF:
            each.Set_errhandler(MPI.ERRORS_ARE_FATAL)
        copies, array = [], np.ones(300_000)
        keyval = MPI.Comm.Create_keyval(lambda *_: copies.append(1))
        half = comm.Split(comm.rank > 0)
        kinds = {"same": None, "other": comm.Dup, "inter": lambda: half.Create_intercomm(0, comm, int(not comm.rank))}
        for kind, name, plain in [
            ("same", "allreduce", False), ("other", "allreduce", True), ("other", "reduce", False),
            ("other", "scan", True), ("other", "exscan", False), ("inter", "allreduce", False),
        ]:
            first = mpicache.wrap(comm.Dup())
            second = first if kind == "same" else kinds[kind]()
            second.Set_attr(keyval, 1)
            time.sleep(0.05 * comm.rank)
            request = first.Iallreduce(MPI.IN_PLACE, array)
            # This rank then has no request, and leaves the reduction to mpi4py.
            if comm.rank == 1:
                request.Wait()
                time.sleep(0.01)
            used = MPI.Intracomm(second) if plain else second
            expected = {"reduce": None if comm.rank else 3, "scan": comm.rank + 1, "exscan": comm.rank or None}
            total = second.remote_size if kind == "inter" else expected.get(name, 3)
            assert [getattr(used, name)(1), getattr(second, name)(1)] == [total] * 2
            request.Wait()
            second.Free()
        assert array[0] == 3**6 and len(copies) == 6 * int(sys.argv[1])
        from mpi4py.util import pkl5
        for call in (
            lambda plain: pkl5.Intracomm(plain).alltoall([1] * 3) == [1] * 3,
            lambda plain: plain.Reduce_scatter(np.ones(6), part := np.zeros(plain.rank + 1)) or (part == 3).all(),
        ):
            plain = MPI.COMM_WORLD.Dup()
            time.sleep(0.05 * comm.rank)
            request = first.Iallreduce(MPI.IN_PLACE, array)
            if comm.rank == 1:
                request.Wait()
                time.sleep(0.01)
            assert call(plain) and request.Wait()
    """
    assert launch("-c", program(script), fast_reduce, ranks=3).stderr == ""


def test_no_predefined_op_runs_python_inside_the_library(launch):
    script = """
        import ctypes, ml_dtypes
        without_the_lock = ctypes.PyDLL(MPI.__file__).MPI_Barrier
        other, calls = MPI.COMM_WORLD.Dup(), []
        mpicache.wrap(comm)
        for dtype, op in ("f2", MPI.MAX), ("f8", MPI.MIN), ("u4", MPI.MAX), ("i1", MPI.SUM), ("g", MPI.MAX):
            for pause in range(12):
                request = comm.Iallreduce(MPI.IN_PLACE, array := np.ones(64, dtype), op)
                time.sleep(pause * 2e-4)
                without_the_lock(ctypes.c_void_p(other.handle))
                request.Wait()
                assert array[0] == 1 + (op is MPI.SUM)
        ops = [MPI.Op.Create(print) for _ in range(32)]
    """
    launch("-c", program(script), ranks=2)


@pytest.mark.parametrize(("short", "node_size"), [("comm.rank", 0), ("True", 0), ("comm.rank", 1)])
def test_a_rank_that_can_start_no_thread(launch, short, node_size):
    script = f"""
        if {short}:
            start = threading.Thread.start
            def refusing(thread):
                if thread.name.startswith("mpicache"):
                    raise RuntimeError("can't start new thread")
                start(thread)
            threading.Thread.start = refusing
        mixed_requests()
        assert "no thread" in str(mpicache.stats()["fallbacks"])
        pending = other.Iallreduce(MPI.IN_PLACE, array := np.ones(300_000))
        other.Free()
        assert pending.Wait() and array[0] == 2
    """
    parameters = {"coll_mpicache_node_size": node_size, "coll_mpicache_eager_limit": "2K"}
    assert launch("-c", program(script, FINISHES), ranks=2, **parameters).stdout.count("right") == 2


@pytest.mark.parametrize("low", ["launch_rank()", "True"])
def test_ranks_below_thread_multiple_do_the_same_arithmetic(launch, low):
    if low != "True" and library()[0] == "MPICH":
        pytest.skip("its own Barrier hangs if the ranks' thread levels differ")
    prelude = "import mpi4py; from internals import launch_rank"
    prelude += f"\nif {low}: mpi4py.rc.thread_level = 'funneled'"
    script = """
        for count in 3, 3, 300_000:
            mine = np.resize([[4, 2.5, np.nan], [-8.0, 5, -1]][comm.rank], count)
            comm.Iallreduce(mine, first := np.zeros(count), MPI.MAX).Wait()
            comm.Iallreduce(MPI.IN_PLACE, bytes_ := np.full(count, 100, "i1")).Wait()
            comm.Barrier()
            (request := comm.Allreduce_init(mine, second := np.zeros(count), op=MPI.MIN)).Start()
            MPI.Request.Waitany([request])
            np.testing.assert_array_equal([first[:3], second[:3]], [[4, 5, np.nan], [-8, 2.5, np.nan]])
            assert (bytes_ == -56).all()
    """
    launch("-c", prelude + program(script), ranks=2)


def test_many_requests_can_be_pending_with_no_thread_to_poll_them(launch):
    script = """
        mpicache.wrap(comm)
        maxima, blocks = np.full((30, 2), comm.rank + 1.0), np.tile([0.0, 1.0], (30, 1))
        comm.rank and comm.recv()
        requests = [comm.Iallreduce(MPI.IN_PLACE, each, MPI.MAX) for each in maxima]
        requests += [comm.Ialltoallv(MPI.IN_PLACE, [each, [1, 1]]) for each in blocks]
        comm.rank or comm.send(None, 1)
        MPI.Request.Waitall(requests)
        assert (maxima == 2).all() and (blocks == comm.rank).all()
    """
    launch("-c", "import mpi4py; mpi4py.rc.thread_level = 'single'" + program(script), ranks=2)


def test_below_thread_multiple_requests_on_plain_arrays_go_straight_to_the_library(launch):
    script = """
        import internals
        described, ones = internals.spy(internals.FOR_GOOD, "describe a collective"), np.ones(300_000)
        comm.Iallreduce(ones, sums := np.zeros_like(ones)).Wait()
        comm.Ibcast([sums, MPI.DOUBLE], 1).Wait()
        comm.Iallgather(sums, joined := np.zeros((2, len(ones)))).Wait()
        assert (joined == 2).all() and not described
    """
    launch("-c", "import mpi4py; mpi4py.rc.thread_level = 'single'" + program(script), ranks=2)


def test_a_request_that_ends_does_not_deadlock_with_a_thread_that_calls_mpi(launch):
    script = """
        def keep_calling():
            while not stop:
                MPI.Status().Set_elements(MPI.BYTE, 1)
                time.sleep(0)
        stop, inbox = False, gpu.put(np.zeros(2))
        sys.setswitchinterval(1e-5)
        (thread := threading.Thread(target=keep_calling)).start()
        for finish in FINISHES * 20:
            finish([comm.Irecv(inbox, comm.rank), comm.Isend(gpu.put(np.ones(2)), comm.rank)])
            comm.Irecv(inbox, comm.rank).Free()
            comm.Send(np.ones(2), comm.rank)
            (request := comm.Irecv(inbox, comm.rank)).Cancel()
            assert request.Wait(status := MPI.Status()) and status.Is_cancelled()
        stop = True
        thread.join()
    """
    launch("-c", program(script, FINISHES), ranks=1)


def test_a_checked_request_that_can_have_no_thread_runs_once(launch):
    script = """
        comm.Bcast(array := np.ones(400_000))
        threading.stack_size(1 << 46)
        MPI.Request.Waitall([comm.Iallreduce(MPI.IN_PLACE, array), comm.Ibarrier()])
        comm.Bcast(np.ones(400_000))
        assert (array == 2).all()
    """
    launch("-c", program(script), ranks=2, coll_mpicache_check=1)


ENDINGS = {
    "an exit handler": "import atexit; atexit.register(last)",
    "a finalizer": "class Last:\n    def __del__(self): last()\nholder = Last()",
    "a finalizer on one rank": "class Last:\n    def __del__(self): last()\nholder = Last() if comm.rank else last()",
    "a callback of MPI_Finalize": "MPI.COMM_SELF.Set_attr(keyval, None); MPI.Finalize()",
    "a callback from before the import, called by C": "import ctypes; ctypes.CDLL(MPI.__file__).MPI_Finalize()",
}


@pytest.mark.parametrize("name", ENDINGS)
def test_every_form_of_call_at_the_end(launch, name):
    prelude = "from mpi4py import MPI\n"
    if "callback" in name:
        prelude += "keyval = MPI.Comm.Create_keyval(delete_fn=lambda *_: last())\n"
    if "before" in name:
        prelude += "MPI.COMM_SELF.Set_attr(keyval, None)\n"
    script = """
        mixed_requests(FINISHES[:1])
        early, status = gpu.put(np.zeros(2)), MPI.Status()
        pending = other.Irecv(early, tag=9)
        def overlap(each):
            time.sleep(0.05 * comm.rank)
            request = comm.Iallreduce(MPI.IN_PLACE, np.ones(300_000))
            comm.rank and request.Wait()
            assert each.allreduce(1) == 2 and request.Wait()
        overlap(other)
        def last():
            # CuPy could make no array in a finalizer before this.
            comm.Barrier()
            mixed_requests()
            other.Send(np.ones(1), 1 - comm.rank, 9)
            MPI.Request.Waitall([pending], [status])
            assert gpu.get(early).tolist() == [1, 0] and (status.tag, status.count) == (9, 8)
            fresh = comm.Dup()
            fresh.Allreduce_many([array := gpu.put(np.ones(9))])
            assert gpu.get(array)[0] == 2
            overlap(fresh), overlap(other)
            fresh.Free()
            print("ended", flush=True)
    """
    result = launch("-c", prelude + program(script, FINISHES) + ENDINGS[name], ranks=2)
    assert result.stdout.count("ended") == 2 and "Traceback" not in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("ending", "wait", "node_size"),
    [("a finalizer", "MPI.Request.Waitall(requests)", 0), ("a callback of MPI_Finalize", "requests[1].Wait()", 1)],
)
def test_requests_that_another_rank_starts_long_after_this_one_began_to_end(launch, ending, wait, node_size):
    script = f"""
        # A key would keep the module alive, and its finalizers from running.
        keyval, gpu = {"callback" in ending} and MPI.Comm.Create_keyval(delete_fn=lambda *_: last()), places.gpu()
        mpicache.wrap(comm)
        arrays = [gpu.put(np.ones(300_000)) for _ in range(2)]
        for array in arrays:
            comm.Iallreduce(MPI.IN_PLACE, array).Wait()
        time.sleep(2.7 * comm.rank)
        requests = [comm.Iallreduce(MPI.IN_PLACE, array) for array in arrays]
        def last():
            {wait}
            requests[0].Wait()
            print([float(gpu.get(array)[-1]) for array in arrays], flush=True)
    """
    result = launch("-c", program(script) + ENDINGS[ending], ranks=2, coll_mpicache_node_size=node_size)
    assert result.stdout.count("[4.0, 4.0]") == 2


HOLDERS = {
    "a filter": "import logging; logging.getLogger().addFilter(lambda record: True)",
    "an excepthook": "sys.excepthook = lambda *_: comm.Abort(1)",
    "sys": "sys.totals = totals",
}


@pytest.mark.parametrize("name", HOLDERS)
def test_the_programs_objects_are_finalized_whatever_refers_to_them(launch, tmp_path, name):
    script = """
        import os
        class Totals:
            def __del__(self, comm=comm, write=os.write, arrays=(np.ones(300_000), np.zeros(300_000))):
                comm.Allreduce(*arrays)
                comm.Ibcast(arrays[1]).Wait()
                write(1, b"%d %d;" % (arrays[1][0], comm.allreduce(1)))
        totals, file = Totals(), open(f"{comm.rank}.txt", "w")
        file.write("left open")
        comm.Iallreduce(MPI.IN_PLACE, np.ones(300_000)).Wait(), comm.Barrier()
    """
    assert launch("-c", program(script) + HOLDERS[name], ranks=2).stdout == "2 2;" * 2
    assert (tmp_path / "1.txt").read_text() == "left open" or name == "sys"
