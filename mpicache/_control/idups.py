"""The program's pending Idups.

Open MPI runs one as several nonblocking collectives on the parent, each posted when the one before has ended. If the
parent gets another meanwhile, the ranks match the wrong ones (its issue 2025). Making a communicator posts several.
"""

from mpi4py import MPI

from .monitor import Monitor

_started: dict[int, tuple[MPI.Request, int]] = {}
"""Requests by their handles, with the parent's. One that the program ends through a copy stays here, which is safe on
Open MPI alone: there it reads as complete, or as some part of a later Idup, which `finish` then waits for too. One that
a C library starts is not seen."""


def note(request: MPI.Request, parent: MPI.Comm) -> None:
    if MPI.get_vendor()[0] == "Open MPI":
        _started[request.handle] = request, parent.handle


def finish(parent: MPI.Comm, monitor: Monitor, label: str) -> None:
    """Before making a communicator from `parent`, when every rank has started these. The program still ends them."""
    for request, handle in _started.copy().values():
        if handle == parent.handle and not monitor.failure and not request.Get_status():
            with monitor.during(f"the wait for Idup before {label}"):
                monitor.wait(request.Get_status)
