"""How a job starts and ends."""

import textwrap
from pathlib import Path

import pytest

import places

SUM = """
import numpy as np
from mpi4py import MPI
from mpicache import comm
comm.Allreduce(MPI.IN_PLACE, np.ones(2))
"""
ALL_PATHS = """
import numpy as np, places
from mpi4py import MPI
from mpicache import comm
gpu, other = places.gpu(), comm.Dup()
for each in comm, other:
    for data in np.ones(1 << 18), gpu.put(np.ones(4)), gpu.put(np.ones(1 << 18)), gpu.put(np.ones(1 << 18), "async"):
        each.Allreduce(MPI.IN_PLACE, data, MPI.MAX)
        message = each.Isendrecv_replace(gpu.put(np.ones(4)), 1 - each.rank)
        MPI.Request.Waitall([each.Iallreduce(MPI.IN_PLACE, data), message])
array, stream = gpu.put(np.ones(9)), gpu.new_stream()
gpu.device.wait(None)
replay = gpu.capture(stream, lambda: other.Allreduce(MPI.IN_PLACE, array, stream=stream))
replay()
comm.Allreduce(MPI.IN_PLACE, array, stream=stream)
"""


@pytest.mark.parametrize("ending", ["", "MPI.Finalize()", "other.Free(); MPI.Finalize()"])
def test_exit_is_prompt_and_silent(launch, ending):
    result = launch("-c", ALL_PATHS + ending, ranks=2)
    assert result.stdout + result.stderr == ""


@pytest.mark.parametrize("ending", ["", "MPI.Finalize()"])
def test_a_send_that_is_pending_at_exit_arrives(launch, ending):
    script = """
        import time, numpy as np, places
        from mpi4py import MPI
        from mpicache import comm
        gpu = places.gpu()
        comm.Barrier()
        if MPI.get_vendor()[0] == "Intel MPI":
            comm.rank or print("its own sends do not")
        elif comm.rank:
            time.sleep(0.5)
            comm.Recv(received := np.zeros(1 << 18))
            print(received.sum())
        else:
            comm.Isend(gpu.put(np.ones(1 << 18)), 1).Free()
    """
    output = launch("-c", textwrap.dedent(script) + ending, ranks=2).stdout
    if "its own" in output:
        pytest.skip("Intel MPI hangs on such a send of its own too")
    assert output == "262144.0\n"


@pytest.mark.parametrize("level", ["funneled", "multiple"])
def test_a_parcel_that_is_pending_at_exit_arrives(launch, level):
    script = f"""
        import mpi4py; mpi4py.rc.thread_level = "{level}"
        import time, numpy as np, internals, mpicache, places
        internals.set_bound(internals.FOR_GOOD, "bytes in a short pickle", 100)
        gpu = places.gpu()
        comm = mpicache.wrap(mpicache.comm)
        if comm.rank:
            time.sleep(1)
            print(gpu.get(comm.recv()).sum())
        else:
            comm.send(gpu.put(np.ones(5 << 20)), 1)
    """
    assert launch("-c", textwrap.dedent(script), ranks=2).stdout == "5242880.0\n"


def test_an_exit_handler_may_finish_requests_and_start_more(launch):
    script = """
        import atexit, time
        @atexit.register
        def last():
            finish(pending)
            finish(comm.Irecv(array))
            print(places.gpu().get(array))
        import numpy as np, places
        from mpi4py import MPI
        from mpicache import comm
        def finish(request):
            time.sleep(0.01)
            comm.Send(np.ones(2), 0)
            MPI.Request.Waitall([request])
        array = places.gpu().put(np.zeros(2))
        pending = comm.Irecv(array)
    """
    assert launch("-c", textwrap.dedent(script), ranks=1).stdout == "[1. 1.]\n"


def test_our_exit_actions_follow_all_handlers_while_threads_still_run(launch):
    script = """
        import atexit, os, queue, threading
        atexit.register(print, "early")
        from internals import at_exit
        asked, answered = queue.SimpleQueue(), queue.SimpleQueue()
        at_exit(lambda: (asked.put("ours"), print(answered.get(timeout=10))))
        if not os.fork():
            raise SystemExit
        os.wait()
        threading.Thread(target=lambda: answered.put(asked.get()), daemon=True).start()
        atexit.register(print, "late")
    """
    result = launch("-c", textwrap.dedent(script))
    assert (result.stdout.split(), result.stderr) == (["early", "late", "early", "ours"], "")


def test_importing_starts_neither_mpi_nor_cuda(launch):
    script = """
        import sys, mpicache
        mpicache.stats(), mpicache.empty_cache()
        print([name for name in ("mpi4py.MPI", "cupy", "cuda.bindings") if name in sys.modules])
        import numpy as np
        mpicache.comm.Allreduce(np.ones(1 << 18), np.ones(1 << 18))
        mpicache.comm.Iallgather(bytes(4), bytearray(4)).Wait(), mpicache.comm.allreduce([1]), mpicache.comm.bcast({})
        libraries = "cupy", "cuda.bindings", "torch", "jax", "numba", "ml_dtypes"
        print([name for name in libraries if name in sys.modules])
    """
    assert launch("-c", textwrap.dedent(script)).stdout == "[]\n[]\n"


@pytest.mark.parametrize("stand_in", ["None", "unittest.mock.MagicMock()"])
def test_a_program_may_block_or_mock_cupy(launch, stand_in):
    script = f"import sys, unittest.mock\nsys.modules['cupy'] = {stand_in}{SUM}print(comm.size)"
    assert launch("-c", script, ranks=2).stdout.count("2") == 2


def test_comm_may_be_imported_before_the_program_starts_mpi(launch):
    script = "import mpi4py; mpi4py.rc(initialize=False, finalize=True); from mpicache import comm; mpi4py.MPI.Init()"
    assert launch("-c", f"{script}{SUM}print(comm.size)", ranks=2).stdout.count("2") == 2


def test_one_rank_alone_may_import_comm(launch):
    script = "from mpi4py import MPI\nif MPI.COMM_WORLD.rank:\n from mpicache import comm\n print(comm.rank)"
    assert launch("-c", script, ranks=2).stdout == "1\n"


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("coll_mpicache_eager_limit", "0", "ranks disagree on coll_mpicache_eager_limit: auto on rank 0; 0 on rank 1"),
        ("coll_mpicache_transport", "staged", "ranks disagree on coll_mpicache_transport"),
        ("allocator_devicebucket_limit", "lots", "allocator_devicebucket_limit = 'lots'"),
    ],
)
def test_one_ranks_parameter_gives_an_error_on_all(launch, name, text, words):
    script = f"import mpicache\ntry:{textwrap.indent(SUM, ' ')}except mpicache.ParameterError as error: print(error)"
    assert launch("-c", script, ranks=[{}, {name: text}]).stdout.count(words) == 2


@pytest.mark.parametrize("on_rank_0", [True, False])
def test_an_unknown_name_warns_once(launch, on_rank_0):
    typo = {"mpicache_verbos": 1}
    result = launch("-c", SUM + "comm.Dup().Bcast(np.ones(1))", ranks=[typo if on_rank_0 else {}, typo, typo])
    assert result.stderr.count("Did you mean mpicache_verbose?") == 1


def test_rank_0_shows_the_parameters_when_asked(launch):
    lines = launch("-c", SUM, ranks=2, mpicache_show_mca_params="enviro", coll_mpicache_eager_limit="1k").stderr
    assert lines.count("coll_mpicache_eager_limit = 1K (from MPICACHE_MCA_coll_mpicache_eager_limit)") == 1
    assert "default" not in lines


def test_a_bad_value_is_logged_in_a_program_that_never_sets_up(launch):
    script = "from mpicache import comm; comm.Barrier(); comm.allreduce(1)"
    errors = launch("-c", script, ranks=[{}, {"coll_mpicache_timeout": "soon"}]).stderr
    assert errors.startswith("mpicache[1]: no parameter takes effect") and errors.count("'soon'") == 1


def test_a_line_is_logged_once_whenever_logging_is_set_up(launch):
    script = """
        import logging, internals
        from mpicache import comm
        log, logger = internals.unit("log").log, logging.getLogger("mpicache")
        log(logging.INFO, "none")
        logger.addHandler(own := logging.StreamHandler())
        log(logging.INFO, "own")
        logger.removeHandler(own)
        logging.basicConfig()
        log(logging.INFO, "root")
        logger.propagate = False
        log(logging.INFO, "cut off")
    """
    lines = launch("-c", textwrap.dedent(script), mpicache_verbose=1).stderr.splitlines()
    assert [line.rpartition(": ")[2] for line in lines] == ["none", "own", "root", "cut off"]


def test_verbose_says_what_ran(launch):
    log = launch("-c", SUM + "comm.Allreduce(MPI.IN_PLACE, np.ones(1 << 18))", ranks=2, mpicache_verbose=1).stderr
    assert "mpicache[1]: Allreduce of 2097152 bytes of float64, SUM takes " in log


@pytest.mark.parametrize("folder", ["", "unit", "jobs"])
def test_loading_the_fixtures_starts_no_mpi(launch, folder):
    path = Path(__file__).parents[1] / folder / "conftest.py"
    script = "import runpy, sys; runpy.run_path(sys.argv[1]); print('mpi4py.MPI' in sys.modules)"
    assert launch("-c", script, path).stdout == "False\n"


@pytest.mark.skipif(places.REAL_GPU, reason="is about the fake GPU")
def test_the_host_cannot_touch_the_fake_gpu(launch):
    script = "import ctypes, places; gpu = places.gpu(); x = gpu.put([1.0]); ctypes.memset(x.address, 0, 1)"
    assert launch("-c", script, check=False).returncode in (-11, 139)


def test_exit_with_arrays_scopes_and_workspaces_alive(launch):
    script = """
        import mpicache, places
        gpu, scope = places.gpu(), mpicache.cached()
        arrays = [mpicache.empty(1 << 20, "u1", memory) for memory in ("device", "managed", "pinned", "host")]
        arrays.append(mpicache.workspace().empty(1 << 20, "u1"))
        with scope:
            arrays.append(gpu.empty(1 << 20))
        scope.close()
        mpicache.comm.Allreduce_many(arrays)
        mpicache.comm.Bcast_sharded(arrays, arrays, [[0], [1]])
        mpicache.cached().__enter__()
    """
    result = launch("-c", textwrap.dedent(script), ranks=2, allocator_devicebucket_max_cache_size="4K")
    assert result.stdout + result.stderr == ""


def test_a_forked_child_neither_frees_nor_reuses_its_parents_blocks(launch):
    script = """
        import os, mpicache
        kept = mpicache.empty(1 << 20, "u1", "host")
        kept[:] = 1
        mpicache.empty(1 << 20, "u1", "host")[:] = 2
        if not os.fork():
            del kept
            mpicache.empty(1 << 20, "u1", "host")[:] = 3
            mpicache.empty_cache()
            os._exit(0)
        print(os.wait()[1], kept[-1], mpicache.empty(1 << 20, "u1", "host")[-1])
    """
    assert launch("-c", textwrap.dedent(script)).stdout == "0 1 2\n"


def test_many_host_arrays_leave_the_program_its_files(launch):
    script = """
        import contextlib, gc, resource, mpicache
        from mpi4py import MPI
        from mpicache import comm
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        arrays = [mpicache.empty(8, "i4", "host") for _ in range(400)]
        for array in arrays:
            array[:] = 1
        comm.Allreduce_many(arrays)
        files = [open("/dev/null") for _ in range(50)]
        del arrays[100:]
        # The error of the fallback has them in its traceback.
        gc.collect()
        comm.Allreduce(MPI.IN_PLACE, mpicache.empty(1 << 22, "u1", "host"))
        assert "direct" in mpicache.stats()["calls"]["Allreduce"], "idle blocks kept their files"
        with contextlib.suppress(OSError):
            while True:
                files.append(open("/dev/null"))
        mpicache.empty(1 << 16, "u1", "host")
        del files
        assert all((array == 2).all() for array in arrays)
        assert "open files" in str(mpicache.stats()["fallbacks"])
        print("ok")
    """
    assert launch("-c", textwrap.dedent(script), ranks=2).stdout.count("ok") == 2


@pytest.mark.skipif(places.REAL_GPU, reason="needs a machine with no GPU")
def test_without_a_gpu_scopes_do_nothing_and_device_memory_is_refused(launch):
    script = """
        import mpicache
        with mpicache.cached(), mpicache.uncached(), mpicache.workspace() as workspace:
            print(type(workspace.empty(3)).__module__)
        mpicache.empty(3)
    """
    result = launch("-c", textwrap.dedent(script), check=False)
    assert result.stdout == "numpy\n"
    assert "needs a GPU" in result.stderr and 'memory="host"' in result.stderr


@pytest.mark.parametrize("owner", ["sys.modules[__name__]", "np"])
def test_a_finalizer_may_be_the_first_to_name_a_datatype(launch, owner):
    script = f"""
import os, sys, numpy as np
from mpi4py import MPI
from mpicache import comm
class Last:
    def __init__(self):
        self.comm, self.write = comm, os.write
        self.source, self.target = [np.full(1, 55, "i2"), MPI.SHORT], [np.zeros(1, "i2"), MPI.SHORT]
    def __del__(self):
        self.comm.Sendrecv(self.source, 0, 0, self.target)
        self.write(1, self.target[0].data[:1].tobytes()[:1])
{owner}.last = Last()
"""
    result = launch("-c", script, ranks=1)
    assert (result.stdout, result.stderr) == ("7", "")
