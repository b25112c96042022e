import json
import os
import shutil
import subprocess
import textwrap

import pytest

import places

JOB = """
import os, time
import numpy as np
from mpi4py import MPI
from mpicache import comm

os.chdir("/")
x = np.ones(1 << 20, "f")
time.sleep(0.5 * comm.rank)
comm.Allreduce(x, x.copy())
comm.Bcast([x, 1, MPI.FLOAT.Create_vector(2, 1, 2).Commit()])
MPI.Finalize()
"""

REPORT = """
import sys
from mpicache._tools.cli import main

main(["report", "stats", "--html", "page.html"])
assert "mpi4py.MPI" not in sys.modules
"""

WORKERS = """
import multiprocessing, os, sys
import mpicache
from mpicache._diagnostics import statistics

mpicache.empty(1, memory="host")
if __name__ == "__main__":
    if not os.fork():
        statistics.save()
        sys.exit()
    os.wait()
    worker = multiprocessing.get_context("spawn").Process()
    worker.start()
    worker.join()
    assert not worker.exitcode and not os.listdir("stats") and "mpi4py.MPI" not in sys.modules
"""


def test_from_a_job_to_its_report(launch, tmp_path):
    parameters = {"mpicache_stats_dir": "stats", "mpicache_stats_summary": "on", "allocator_devicebucket_limit": "1M"}
    job = launch("-c", JOB, ranks=2, coll_mpicache_transport="shared", **parameters)
    assert job.stderr.count("Allreduce (shared): 1 call, 4 MiB") == 1
    files = {path.name: path.read_text() for path in (tmp_path / "stats").iterdir()}
    assert sorted(files) == ["rank-00000.json", "rank-00001.json"]
    text = launch("-c", REPORT, **parameters).stdout
    assert "The others waited for rank 1" in text
    assert "export MPICACHE_MCA_allocator_devicebucket_limit=2M" in text
    assert "export MPICACHE_MCA_coll_mpicache_transport=all" in text
    assert "Pool host over time" in (tmp_path / "page.html").read_text()
    assert files == {path.name: path.read_text() for path in (tmp_path / "stats").iterdir()}


def test_the_folder_in_a_file_may_name_variables(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("JOB_NUMBER", "7")
    (tmp_path / "job.conf").write_text('export MPICACHE_MCA_mpicache_stats_dir="stats/$JOB_NUMBER"')
    launch("-c", "import mpicache; mpicache.empty(1, memory='host')", mpicache_param_files="job.conf")
    assert os.listdir(tmp_path / "stats/7") == ["rank-00000.json"]


def test_only_the_rank_itself_writes(launch, tmp_path):
    (tmp_path / "program.py").write_text(WORKERS)
    result = launch("program.py", mpicache_stats_dir="stats", mpicache_stats_summary="on")
    assert result.stderr.count("pool host") == 1
    assert json.loads((tmp_path / "stats/rank-00000.json").read_text())["finished"]


def test_importing_reads_no_parameter_and_hides_no_builtin(launch, tmp_path):
    script = (
        "import builtins, os, mpicache\n"
        "assert not set(mpicache.__all__) & set(vars(builtins))\n"
        "from mpicache import cached, empty, empty_cache, stats, to_managed, workspace\n"
        "os.environ['MPICACHE_MCA_mpicache_stats_dir'] = 'late'\n"
        "empty(1, memory='host')"
    )
    launch("-c", script)
    assert json.loads((tmp_path / "late/rank-00000.json").read_text())["pools"]["host"]["misses"] == 1


COUNTING = """
import collections, contextlib, dataclasses, sys, time
import numpy as np
import mpicache, places
from mpi4py import MPI
from mpicache import comm, wrap

rank, other = comm.rank, 1 - comm.rank
host = lambda nbytes: np.ones(nbytes, "u1")
device = lambda nbytes: places.gpu().put(host(nbytes))

def figures():
    stats, found = mpicache.stats(), {}
    for method, transports in stats["calls"].items():
        for transport, each in transports.items():
            seconds = stats["seconds"].get(method, {}).get(transport, 0)
            found[method, transport] = np.array([each["count"], each["bytes"], seconds])
    return found

@contextlib.contextmanager
def counts(method, transports, count, nbytes, slack=0):
    "The block has these calls and no others, and they are timed."
    before = figures()
    yield
    # A message that mpi4py's own test has found complete is counted by the thread that ended it, a moment later.
    for _ in range(5000):
        gains = {key: now - before.get(key, 0) for key, now in figures().items()}
        calls, moved, seconds = sum((gain for key, gain in gains.items() if key[0] == method), np.zeros(3))
        if calls >= count:
            break
        time.sleep(1e-3)
    gains = {key: gain for key, gain in gains.items() if gain[:2].any()}
    assert all(key[0] == method and key[1] in transports.split() for key in gains), (method, gains)
    assert calls == count and nbytes <= moved <= nbytes + slack and (seconds or not count), (method, gains)
"""


def program(script):
    return COUNTING + textwrap.dedent(script)


@pytest.fixture
def job(launch, tmp_path):
    """Run a script on two ranks. Gives the summary, and the report's findings, each as one line."""

    def run(script, *runner, **parameters):
        (tmp_path / "program.py").write_text(program(script))
        parameters = {"mpicache_stats_dir": "stats", "mpicache_stats_summary": "on", **parameters}
        summary = launch(*runner or ["-m", "mpi4py"], "program.py", ranks=2, **parameters).stderr
        return " ".join(summary.split()), " ".join(launch("-c", REPORT).stdout.partition("\nWaiting")[0].split())

    return run


def test_a_message_counts_what_it_moves_and_is_timed_however_it_ends(job):
    script = """
        places.gpu(), wrap(comm)
        R = MPI.Request
        def until(test):
            while not test():
                pass
        ends = [
            lambda r: r.Wait(), lambda r: R.Wait(r, status=MPI.Status()), lambda r: r.wait(), lambda r: until(r.Test),
            lambda r: R.Waitall([R(), r]), lambda r: R.Waitall([R(), r], statuses=None), lambda r: R.Waitall([r], []),
            lambda r: R.Waitany([R(), r]), lambda r: R.Waitsome([R(), r]), lambda r: until(lambda: R.Testall([r])),
            lambda r: until(lambda: R.Testany([R(), r])[1]), lambda r: until(lambda: R.Testsome([R(), r])),
        ]
        for make, ways in (host, "native"), (device, "direct staged"):
            x = make(1000)
            for spec in x, [x, MPI.BYTE], [x, 500, MPI.BYTE], [x, (None, 8), MPI.BYTE]:
                with counts("Recv" if rank else "Send", ways, 1, 100):
                    comm.Recv(spec, 0, 0, None) if rank else comm.Send(make(100), dest=1)
            for end in ends:
                with counts("Irecv" if rank else "Isend", ways, 1, 100):
                    end(comm.Irecv(make(1000), 0) if rank else comm.Isend(make(100), 1))
            request = comm.Recv_init(make(1000), 0) if rank else comm.Send_init(make(100), 1)
            with counts("Recv_init" if rank else "Send_init", ways, 3, 300):
                for start in request.Start, request.Start, lambda: MPI.Prequest.Startall([request]):
                    start(), request.Wait(), request.Wait()
            with counts("Sendrecv", ways, 1, 200):
                comm.Sendrecv(make(100), other, recvbuf=make(1000), status=(status := MPI.Status()))
            assert status.source == other
            with counts("Sendrecv", ways, 1, 100):
                comm.Sendrecv(make(100), MPI.PROC_NULL if rank else 1, 0, make(1000), 0 if rank else MPI.PROC_NULL)
            with counts("Sendrecv_replace", ways, 1, 200):
                comm.Sendrecv_replace(make(100), other)
            with counts("Send", "native", 1, 0):
                comm.Send(make(100), MPI.PROC_NULL)
            with counts("Mrecv" if rank else "Send", ways, 1, 100):
                comm.Mprobe(0).Recv(make(1000)) if rank else comm.Send(make(100), 1)
            with counts("Imrecv" if rank else "Send", ways, 1, 100):
                comm.Mprobe(0).Irecv(make(1000)).Wait() if rank else comm.Send(make(100), 1)
            with counts("Irecv", ways, 0, 0):
                (request := comm.Irecv(make(1000), other, 99)).Cancel(), request.Wait()
            with counts("Ialltoallw", ways, 1, 200):
                comm.Ialltoallw(*([make(200), [100] * 2, [0, 100], [MPI.BYTE] * 2] for _ in "sr")).Wait()
        try:
            R.Waitall(iter([R()]))
        except TypeError:
            pass
        else:
            raise AssertionError("mpi4py refuses an iterator")
    """
    assert "The figures call for no change." in job(script)[1]


def test_a_lowercase_call_counts_once_at_each_end(job):
    script = """
        places.gpu(), wrap(comm)
        R, Box = MPI.Request, dataclasses.make_dataclass("Box", ["array"])
        Box.__module__ = __name__
        for make, n, way in (host, 10_000, "native"), (device, 10_000, "staged"), (device, 1 << 18, "direct"):
            for pack in (lambda x: x), (lambda x: {"step": 1, "x": [Box(x), x]}):
                with counts("recv" if rank else "ssend", way, 1, n, 300):
                    comm.recv() if rank else comm.ssend(pack(make(n)), 1)
            for end in R.wait, lambda r: R.waitall([r]), lambda r: R.waitany([R(), r]), lambda r: R.waitsome([R(), r]):
                with counts("irecv" if rank else "isend", way, 1, n, 300):
                    end(comm.irecv(1 << 19) if rank else comm.isend(obj=make(n), dest=1))
            with counts("mrecv" if rank else "send", way, 1, n, 300):
                comm.mprobe().recv() if rank else comm.send(make(n), 1)
            with counts("sendrecv", way, 1, 2 * n, 300):
                comm.sendrecv(make(n), other)
            with counts("bcast", way, 1, n, 300):
                comm.bcast(host(9 * n) if rank else make(n))
            with counts("scatter", way, 1, n if rank else 2 * n, 300):
                comm.scatter(None if rank else (make(n) for _ in range(2)) if way != "native" else [make(n), make(n)])
            with counts("gather", way, 1, n if rank else 2 * n, 300):
                comm.gather(make(n))
            with counts("allreduce", way, 1, n, 300):
                comm.allreduce(make(n))
        with counts("allreduce", "native", 1, 4):
            comm.allreduce(np.float32(1))
        loop = [[0.5] * 10_000]
        loop.append(loop)
        with counts("allgather", "native", 1, 160_000):
            comm.allgather(loop)
    """
    job(script)


@pytest.mark.slow
def test_traffic_tells_host_arrays_from_device_arrays_on_any_transport(job):
    script = """
        places.gpu(), wrap(comm)
        def persistent(request):
            for _ in range(2):
                request.Start(), request.Wait()
            request.Free()
        calls = [
            lambda make: comm.Allreduce(make(8000), recvbuf=make(8000)),
            lambda make: comm.Ibcast(make(8000), 0).Wait(),
            lambda make: persistent(comm.Bcast_init(make(4000))),
            lambda make: comm.Allreduce_many(make(4000) for _ in range(2)),
            lambda make: comm.Bcast_many(arrays={"a": make(8000)}),
            lambda make: comm.Sendrecv(make(4000), other, 0, make(4000)),
        ]
        for call in calls:
            for make, key in (host, "host_bytes"), (device, "device_bytes"):
                before = collections.Counter(mpicache.stats()["traffic"])
                call(make)
                assert (gain := collections.Counter(mpicache.stats()["traffic"]) - before) == {key: 8000}, gain
    """
    job(script)


DRIVER = """
#include <stdlib.h>
static int started, active[2];
int cuInit(int flags) { abort(); }
void use(int gpu) { started = 1; if (gpu >= 0) active[gpu] = 1; }
int cuDeviceGetCount(int *count) { *count = 2; return started ? 0 : 3; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) { *is_active = active[device]; return 0; }
"""


@pytest.fixture
def driver(tmp_path):
    """A line that loads a stand-in for the CUDA driver, whose `use` starts CUDA and makes a GPU's context."""
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    (tmp_path / "driver.c").write_text(DRIVER)
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "driver.so", "driver.c"]
    subprocess.run(command, cwd=tmp_path, check=True)
    return f"import ctypes; use = ctypes.CDLL('{tmp_path}/driver.so').use\n"


@pytest.mark.slow
@pytest.mark.parametrize("first", ["the program", "MPI", "mpicache"])
def test_only_the_programs_own_use_of_a_gpu_counts(launch, driver, first):
    script = """
        import contextlib, sys
        from unittest import mock
        import mpicache
        from mpicache import _device

        used = lambda: mpicache.stats()["used_gpu"]
        if FIRST == "MPI":
            use(0)
        mpicache.comm
        assert used() is False
        use(-1)
        assert used() is False
        if FIRST == "mpicache":
            with mock.patch.dict(sys.modules, cupy=None), contextlib.suppress(mpicache.UnsupportedError):
                _device.gpu(1)
        use(1)
        assert used() is (FIRST == "the program")
        assert not {"cupy", "torch", "jax", "numba"} & sys.modules.keys()
        answers = {
            "cupy": "get_default_memory_pool.return_value.total_bytes.return_value",
            "torch": "cuda.is_initialized.return_value",
            "jax._src.xla_bridge": "backends_are_initialized.return_value",
            "numba.cuda.cudadrv.driver": "driver.is_initialized",
        }
        for name, answer in answers.items() if FIRST != "the program" else ():
            for yes in False, True:
                library = mock.Mock(**{answer: yes, "local_devices.return_value": [mock.Mock(platform="gpu")]})
                with mock.patch.dict(sys.modules, {name: library}):
                    assert used() is yes, name
            with mock.patch.dict(sys.modules, {name: object()}):
                assert used() is False
    """
    launch("-c", f"{driver}FIRST = {first!r}\n{textwrap.dedent(script)}", mpicache_stats_summary="on")


@pytest.mark.slow
@pytest.mark.parametrize("used_gpu", [True, False])
def test_a_gpu_job_that_passes_only_host_arrays_is_told_the_switch(job, driver, tmp_path, used_gpu):
    (tmp_path / "fbpic.py").touch()
    # mpicache run loads a real driver before the program can load its stand-in.
    real = "import cupy; use = lambda gpu: cupy.cuda.runtime.getDeviceCount() if gpu < 0 else cupy.ones(1)"
    script = f"""
        {real if places.REAL_GPU else driver}
        import fbpic
        use({0 if used_gpu else -1})
        for _ in range(4):
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, np.ones(1 << 19))
    """
    summary, found = job(script, "-m", "mpicache", "run")
    for text, nbytes in (summary, 16), (found, 32):
        assert (
            f"used a GPU but passed no device array to mpicache, and {nbytes} MiB as host arrays" in text
        ) == used_gpu
        assert ("(FBPIC_ENABLE_GPUDIRECT=1). Start the program with mpicache run" in text) == used_gpu


@pytest.mark.slow
def test_a_job_that_spends_its_time_in_lowercase_calls_is_told(job):
    script = """
        data = [float(each) for each in range(500_000)]
        for _ in range(30):
            comm.bcast(data)
    """
    for text in job(script):
        assert "lowercase calls" in text and "use Bcast for bcast." in text


@pytest.mark.slow
def test_waiting_in_a_lowercase_call_is_not_put_down_to_pickling(job):
    script = """
        for _ in range(5):
            time.sleep(0.1 * rank)
            comm.allreduce(1.0)
    """
    assert not any("lowercase calls" in text for text in job(script))


@pytest.mark.slow
@pytest.mark.parametrize("cured", [False, True])
def test_staged_messages_are_explained_and_the_remedy_cures_them(job, cured):
    script = f"""
        send, recv = device(4 << 20), device(4 << 20)
        if {cured}:
            wrap(comm)
        for _ in range({10 if cured else 100}):
            MPI.Request.Waitall([comm.Irecv(recv, other), comm.Isend(send, other)])
    """
    for text in job(script):
        assert ("were staged through the host" in text) != cured
        assert ("or call mpicache.wrap(comm) on all ranks before the first message" in text) != cured
