"""What the shared-memory control plane takes, what it leaves, and who can reach it."""

import os
import textwrap

import pytest

import internals
from differential.job import library

pytestmark = pytest.mark.skipif(not internals.agrees_through_slots(), reason="needs the shared-memory control plane")

START = """
import os, re, sys, time, numpy as np, mpicache, places
from pathlib import Path
from mpi4py import MPI
from mpicache import comm
def segments():
    '''The size and the resident part of each, in KiB.'''
    found = re.findall(r"memfd:mpicache.*\\nSize: +(\\d+)(?:.*\\n)+?Rss: +(\\d+)", Path("/proc/self/smaps").read_text())
    return [tuple(map(int, each)) for each in found]
"""


def program(text):
    return START + textwrap.dedent(text)


@pytest.mark.slow
def test_many_live_communicators_take_little_memory_and_no_files(launch):
    script = """
        comm.Bcast(array := np.ones(4))
        files, made = len(os.listdir("/proc/self/fd")), [comm.Dup() for _ in range(int(sys.argv[1]))]
        for each in made:
            mpicache.wrap(each).Allreduce(MPI.IN_PLACE, array, MPI.MAX)
        sizes, resident = zip(*segments())
        assert len(sizes) == len(made) + 1 and len(os.listdir("/proc/self/fd")) == files
        assert max(sizes) <= 2 * 328 and sum(resident) <= 64 * len(sizes), (max(sizes), sum(resident))
        for each in made:
            each.Free()
        assert len(segments()) == 1
    """
    # MPICH has 2,048 context ids.
    launch("-c", program(script), 2000 if library()[0] == "Open MPI" else 500, ranks=2)


def test_a_rank_killed_among_small_calls_leaves_nothing(launch, tmp_path):
    script = """
        import signal, threading
        gpu = places.gpu()
        comm.Allreduce(MPI.IN_PLACE, gpu.put(np.ones(9000), "virtual"))
        mine = {os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
        sockets = re.findall(r"(\\d+) (@mpicache-\\w+)", Path("/proc/net/unix").read_text())
        print(*(name for inode, name in sockets if f"socket:[{inode}]" in mine), flush=True)
        assert segments() and not any("mpicache" in name for name in os.listdir("/dev/shm"))
        if comm.rank:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGKILL)).start()
        send, recv = np.empty(4000), np.empty(4000)
        for step in range(1 << 60):
            send[:] = step
            comm.Allreduce(send, recv)
            assert (recv == 2 * step).all()
    """
    result = launch("-c", program(script), ranks=2, check=False)
    assert result.returncode and "Traceback" not in result.stderr
    left = [word for word in result.stdout.split() if word.startswith("@mpicache-")]
    with open("/proc/net/unix") as table:
        assert len(left) >= 1 and not set(left) & set(table.read().split())
    assert not [*tmp_path.iterdir()]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
def test_another_user_can_neither_open_nor_attach_to_anything(launch):
    script = """
        import ctypes, internals
        array, gpu = mpicache.empty(1 << 20, "u1", "host"), places.gpu()
        comm.Allreduce(MPI.IN_PLACE, virtual := gpu.put(np.ones(9000), "virtual"))
        handle, owner = internals.descriptors_handle(gpu.device, gpu.address(virtual)), os.getpid()
        paths = [path for kind in ("fd", "map_files") for path in Path(f"/proc/{owner}/{kind}").iterdir()]
        paths = [path for path in paths if "memfd:mpicache" in os.path.realpath(path)]
        attempts = [lambda path=path: open(path, "rb") for path in paths]
        attempts += [lambda: internals.read_process(owner, array.ctypes.data, 8)]
        attempts += [lambda: internals.fetch_descriptors(handle)]
        for attempt in attempts[-2:]:
            attempt()
        if not (child := os.fork()):
            os.setuid(65534)
            # The server has to refuse by itself.
            internals.trust_any_user(internals.FOR_GOOD)
            allowed = 0
            for attempt in attempts:
                try:
                    attempt()
                    allowed += 1
                except OSError:
                    pass
            os._exit(allowed)
        assert len(paths) >= 2 and os.waitpid(child, 0)[1] == 0
    """
    launch("-c", program(script), ranks=2)


def test_a_stuck_call_is_logged_in_any_form_and_then_goes_on(launch):
    script = """
        mpicache.wrap(comm)
        for call in comm.Allreduce, lambda *both: MPI.Request.Waitall([comm.Iallreduce(*both)]):
            time.sleep(1.5 * comm.rank)
            call(np.ones(1), total := np.zeros(1))
            assert total == 2
    """
    log = launch("-c", program(script), ranks=2, coll_mpicache_warn_after="400ms").stderr
    for label in "Allreduce", "Iallreduce":
        assert f"[0]: {label} of 8 bytes of float64, SUM on COMM_WORLD has waited 0.4 s. Not arrived: rank 1" in log


def test_without_the_compiled_module_all_works_and_info_says_what_is_lost(launch):
    prelude = internals.without_the_compiled_module()
    script = """
        comm.Iallreduce(MPI.IN_PLACE, array := places.gpu().put(np.ones(5000))).Wait()
        comm.Allreduce(MPI.IN_PLACE, array)
        assert (places.gpu().get(array) == 4).all()
        assert "compiled module is missing" in str(mpicache.stats()["fallbacks"])
    """
    launch("-c", prelude + program(script), ranks=2)
    info = "import runpy; sys.argv[1:] = ['info']; runpy.run_module('mpicache', run_name='__main__')"
    assert "C compiler" in launch("-c", prelude + info).stdout
    assert "C compiler" not in launch("-m", "mpicache", "info").stdout
