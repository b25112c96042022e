"""Messages that MPI does not know of yet, where the program is in C or is ending."""

import textwrap

import pytest

import internals

pytestmark = pytest.mark.skipif(not internals.agrees_through_slots(), reason="needs the compiled module")

START = """
import ctypes, sys, numpy as np, mpicache, places
from mpi4py import MPI
gpu, comm = places.gpu(), mpicache.wrap(MPI.COMM_WORLD.Dup())
mpicache.wrap(MPI.COMM_WORLD)
rank, count = comm.rank, 100_000
values, handle = np.arange(count, dtype=float), ctypes.c_size_t
"""


def program(text):
    return START + textwrap.dedent(text)


def test_c_code_may_be_the_other_end(launch):
    script = """
        library, host = ctypes.CDLL(MPI.__file__), values.copy() if rank else None
        def in_c(name, *more):
            spec = ctypes.c_void_p(host.ctypes.data), count, handle(MPI.DOUBLE.handle)
            assert not getattr(library, name)(*spec, 0, 4, handle(comm.handle), *more)
        for step in range(3):
            array = gpu.put(values + step)
            if rank:
                in_c("MPI_Recv", (ctypes.c_char * 64)())
                assert (host == values + step).all()
                host += 10
                in_c("MPI_Send")
                comm.Send(gpu.put(-values), 0, 4)
            else:
                comm.Send(array, 1, 4)
                for expected in values + step + 10, -values:
                    comm.Recv(array, 1, 4)
                    assert (gpu.get(array) == expected).all()
    """
    launch("-c", program(script), ranks=2)


@pytest.mark.skipif(not internals.has_real_gpu(), reason="the fake GPU's driver needs the GIL")
@pytest.mark.parametrize("own_gpu", [0, 1])
@pytest.mark.parametrize("other_end", ["host", "device"])
@pytest.mark.parametrize("role", ["sends", "receives"])
def test_a_rank_that_keeps_the_gil_in_c_holds_no_message_up(launch, role, other_end, own_gpu):
    script = """
        place = places.HOST if rank and sys.argv[2] == "host" else gpu
        sends = (sys.argv[1] == "sends") != bool(rank)
        array = place.put(values * sends)
        request = (comm.Isend if sends else comm.Irecv)(array, 1 - rank)
        if rank:
            request.Wait()
        ctypes.PyDLL(MPI.__file__).MPI_Barrier(handle(comm.handle))
        request.Wait()
        assert (place.get(array) == values).all()
    """
    launch("-c", program(script), role, other_end, ranks=2, coll_mpicache_own_gpu=own_gpu)


@pytest.mark.parametrize("end", ["exit", "MPI.Finalize()"])
def test_what_a_rank_has_sent_arrives_after_it_has_left(launch, end):
    script = f"""
        import time
        if rank:
            time.sleep(0.05)
            comm.Recv(array := gpu.put(np.zeros(9)), 0, 1)
            assert (gpu.get(array) == 7).all() and (gpu.get(comm.recv(source=0, tag=2)) == values).all()
        else:
            comm.send(gpu.put(values), 1, 2)
            comm.Isend(gpu.put(np.full(9, 7.0)), 1, 1).Free()
        {end}
    """
    assert not launch("-c", program(script), ranks=2).stderr


def test_a_program_that_never_sets_up_is_told_how(launch):
    script = """
        import numpy as np, places
        from mpicache import comm
        source, target = (places.gpu().put(np.zeros(1 << 20)) for _ in range(2))
        for _ in range(9):
            comm.Sendrecv(source, 0, 0, target)
    """
    assert "mpicache.wrap(comm), sets it up" in launch("-c", textwrap.dedent(script)).stderr
