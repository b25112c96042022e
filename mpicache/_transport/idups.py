"""The program's pending Idups.

Open MPI runs one as several nonblocking collectives on the parent, each posted when the one before has ended. If the
parent gets another meanwhile, the ranks match the wrong ones (its issue 2025). Making a communicator or a persistent
collective counts as one.
"""

from mpi4py import MPI

from .vigil import Vigil

_started: dict[int, tuple[MPI.Request, Vigil]] = {}
"""By handle. One that the program ends through a copy stays here, which is safe on Open MPI alone: it keeps these
requests in a list for reuse, where they read as complete."""


def note(request: MPI.Request, parent: Vigil) -> None:
    if MPI.get_vendor()[0] == "Open MPI":
        _started[request.handle] = request, parent


def finish(parent: Vigil, label: str) -> None:
    """In a blocking collective, which every rank reaches with these started. The program still completes them."""
    for request, vigil in _started.copy().values():
        if vigil is parent and not vigil.failure and not request.Get_status():
            with vigil.during(f"the wait for Idup before {label}"):
                vigil.wait(request.Get_status)
