"""The MPI job behind the process groups: a communicator for each group, and the end of the job if a rank fails."""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, cast

from mpi4py import MPI, run

from .. import _errors
from .._diagnostics.wording import name_ranks
from .._mpi.classes import Intracomm
from .._runtime import threads
from .._transports.context import Local, process_defaults

WORLD = MPI.Intracomm(MPI.COMM_WORLD)
_MEETING_TAG, _CREATION_TAG = 32123, 32124
_private: MPI.Intracomm | None = None
"""A copy of COMM_WORLD that no receive of the program's can match, from the first meeting of all ranks on."""


def communicator(members: Sequence[int], rank: int, timeout: timedelta, name: str) -> Intracomm:
    """Collective over the `members` of COMM_WORLD alone. `rank` is PyTorch's number for this process."""
    _end_job_on_uncaught_errors()
    if not threads.possible():
        raise _errors.UnsupportedError(threads.why_not("An asynchronous call of torch.distributed"))
    meet(members, timeout, "the creation of a process group")
    everyone = WORLD.group
    group = everyone.Incl(members)
    plain = MPI.Intracomm((_private or WORLD).Create_group(group, _CREATION_TAG))
    group.Free()
    everyone.Free()
    if odd := [(ours, theirs) for ours, theirs in zip(members, plain.allgather(rank), strict=True) if ours != theirs]:
        plain.Free()
        raise _errors.Error(
            "rank {} of the MPI job is rank {} to PyTorch: give init_process_group no rank".format(*odd[0])
        )
    comm = Intracomm(plain)
    comm.name = f"process group {name}"
    # With no eager limit the ranks compare every call, and none waits inside the library, where no timeout can end it.
    defaults = process_defaults()
    comm._open_engine().set_up(
        "new_group", Local(dataclasses.replace(defaults.settings, eager_limit=0), defaults.pools)
    )
    return comm


def meet(members: Sequence[int], timeout: timedelta, occasion: str) -> None:
    """A barrier with a timeout, for ranks that have no communicator yet."""
    global _private
    comm, (first, *others) = _private or WORLD, members
    peers = others if WORLD.rank == first else [first]
    empty: Any = [None, 0, MPI.BYTE]
    sends = [] if WORLD.rank == first else [comm.Isend(empty, first, _MEETING_TAG)]
    receives = [comm.Irecv(empty, peer, _MEETING_TAG) for peer in peers]
    if not poll(lambda: MPI.Request.Testall(receives), timeout):
        absent = [peer for peer, request in zip(peers, receives, strict=True) if not request.Test()]
        if absent:
            whom = name_ranks(absent) if WORLD.rank == first else f"rank {first}, or a rank that it waits for"
            raise _errors.TimeoutError(f"{occasion} has waited {timeout.total_seconds():g} s for {whom}")
    MPI.Request.Waitall(sends or [comm.Isend(empty, peer, _MEETING_TAG) for peer in peers])
    if _private is None and len(members) == WORLD.size:
        _private = MPI.Intracomm(WORLD.Split(0, WORLD.rank))


def poll(test: Callable[[], bool], timeout: timedelta) -> bool:
    """Whether `test` became true in time. A timeout of 0 is none, as in PyTorch."""
    deadline = time.monotonic() + (timeout.total_seconds() or float("inf"))
    while not test():
        if time.monotonic() > deadline:
            return False
        if threads.abandoned:
            threads.park()
        os.sched_yield()
    return True


@functools.cache
def _end_job_on_uncaught_errors() -> None:
    """As torchrun does. MPI_Finalize would wait for the other ranks, and they for this one."""
    theirs = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        theirs(kind, error, traceback)
        if not hasattr(sys, "ps1") and WORLD.size > 1:
            run.set_abort_status(cast(Any, error))

    sys.excepthook = hook
