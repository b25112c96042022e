"""What the tests of other libraries' arrays share."""

import pytest
from mpi4py import MPI

import mpicache

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
TOTAL = sum(range(1, SIZE + 1))
MESSAGE_FORMS = ["blocking", "nonblocking", "persistent", "matched", "replace", "ireplace"]

on_two_ranks = pytest.mark.skipif(SIZE != 2, reason="the imports take long, so they are made on two ranks only")


def pass_on(form, send, recv):
    """To the next rank. The forms that replace use `recv` alone."""
    comm = mpicache.comm
    if form == "blocking":
        for sender in range(SIZE):
            comm.Send(send, RIGHT) if sender == RANK else comm.Recv(recv, LEFT)
    elif form == "nonblocking":
        MPI.Request.Waitall([comm.Irecv(recv, LEFT), comm.Isend(send, RIGHT)])
    elif form == "persistent":
        requests = [comm.Recv_init(recv, LEFT), comm.Send_init(send, RIGHT)]
        for step in ("Start", "Wait", "Free"):
            for request in requests:
                getattr(request, step)()
    elif form == "matched":
        request = comm.Isend(send, RIGHT)
        comm.Mprobe(LEFT).Recv(recv)
        request.Wait()
    elif form == "replace":
        comm.Sendrecv_replace(recv, RIGHT, source=LEFT)
    else:
        try:
            comm.Isendrecv_replace(recv, RIGHT, source=LEFT).Wait()
        except NotImplementedError:
            pytest.skip("the library has no Isendrecv_replace")
