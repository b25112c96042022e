"""COMM_WORLD and COMM_SELF, which a program that uses only MPI Sessions does not have."""

import functools

from mpi4py import MPI

from .shutdown import Step, at_exit


def exists() -> bool:
    return MPI.Is_initialized() and not MPI.Is_finalized()


def comm_self() -> MPI.Intracomm:
    """COMM_SELF, or a stand-in for it."""
    return MPI.COMM_SELF if exists() else _own_session()


def private_self() -> MPI.Intracomm:
    """A new communicator of this rank alone, whose errors are raised. Unlike Dup, it copies no attribute."""
    comm = MPI.Intracomm(MPI.Intracomm(comm_self()).Split())
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    return comm


def keep_library_open() -> None:
    """A library forgets our attribute keys and datatypes when its last session ends, so we hold one of our own."""
    comm_self()


@functools.cache
def _own_session() -> MPI.Intracomm:
    session = MPI.Session.Init()
    group = session.Create_group("mpi://SELF")
    comm = MPI.Intracomm.Create_from_group(group, "mpicache")
    group.Free()
    at_exit(Step.SESSION, session.Finalize)
    at_exit(Step.SESSION, comm.Free)
    return comm
