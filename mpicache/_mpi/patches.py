"""Every change that mpicache makes to mpi4py, for the places that a subclass cannot reach.

A replacement must leave all other uses as they were. Each is written beside the code that it serves. Those of the
sends, receives and probes are in guards.py, as they must be in place before our own methods are made from them. The
modules of screened/ list the functions on buffers that they serve, and those of hooks/ what they time.
"""

import functools
import sys

from mpi4py import MPI

from .._control import abort
from .._engine import completion, engine
from .._runtime import threads
from .._runtime.patching import patch
from .._runtime.shutdown import Step, at_exit
from . import classes, engines, point_to_point, requests, takeover, waits
from .lowercase import commctx, operands
from .screened import files, local, plain, windows


def install() -> None:
    """The patches that every program gets, when `comm` is first asked for."""
    # MPICH takes no locks inside MPI_Finalize, so our threads must stop first.
    patch(MPI, threads.stopping_first, "Finalize")
    patch(MPI, abort.noting_status, "_set_abort_status")
    # While MPICH deletes a communicator's attributes, its list of them still has the deleted ones. mpi4py reads that
    # list before each delete callback, and can crash in any but the first. So ours must be gone by then.
    patch(MPI.Comm, engines.closing_first, "Free", "Disconnect")
    # Set-up has to wait for a pending Idup, also of a communicator that is wrapped later.
    patch(MPI.Comm, classes.noting_idup, "Idup", "Idup_with_info")

    # In these mpi4py waits for other ranks with the GIL held, which a thread of ours may need before they can come.
    patch(MPI.Comm, commctx.preparing_rooted, "reduce")
    patch(MPI.Comm, commctx.preparing, "allreduce")
    patch(MPI.Intracomm, commctx.preparing, "scan", "exscan")
    patch(MPI.Comm, commctx.counting, "Reduce_scatter", "Ireduce_scatter", "Reduce_scatter_init")
    patch(MPI, commctx.preparing_for_pkl5, "_commctx_intra", "_commctx_inter")
    # pkl5 copies these two when it is imported, so a pkl5 that came before us holds the unpatched ones.
    if pkl5 := sys.modules.get("mpi4py.util.pkl5"):
        vars(pkl5).update(_commctx_intra=MPI._commctx_intra, _commctx_inter=MPI._commctx_inter)

    # Other ranks may have wrapped the communicator, and send their device arrays beside the pickles.
    patch(MPI.Comm, operands.meeting_ours, "reduce", "allreduce")
    patch(MPI.Intracomm, operands.meeting_ours, "scan", "exscan")

    # MPI.Message.Probe(comm) makes a message without asking the communicator, and its buffer may be on a GPU.
    patch(MPI.Message, point_to_point.matched_recv, "Recv")
    patch(MPI.Message, point_to_point.matched_irecv, "Irecv")

    # These hand the handles straight to the library, when called through the class or on a copy.
    patch(MPI.Prequest, requests.starting_all, "Startall")
    patch(MPI.Prequest, requests.through_the_class, "Start")
    patch(MPI.Request, requests.through_the_class, "Free", "free")
    # A program may bind these to names, so they cannot be patched later, as the rest are.
    patch(MPI.Request, waits.on_list, *waits.ON_LISTS)

    # mpi4py hands the library the address of a device array, and a file then gets zeros without an error.
    for functions in files, windows, local:
        functions.install()

    threads.when_missing.append(_patch_waits_to_poll)
    completion.when_used.append(_patch_every_wait)
    at_exit(Step.FINALIZERS, _patch_waits_to_poll)
    engine.when_early.append(_patch_barriers)


@functools.cache
def _patch_every_wait() -> None:
    """Only once a thread may be missing, or a persistent collective may fail: until then plain requests pay nothing."""
    waits.for_every_request.append(True)
    patch(MPI.Request, waits.on_one, *waits.ON_ONE)


@functools.cache
def _patch_waits_to_poll() -> None:
    waits.without_threads.append(True)
    _patch_every_wait()


@functools.cache
def _patch_barriers() -> None:
    """Once a Barrier is to set a communicator up, it must do so on all ranks, whichever object each one calls."""
    patch(MPI.Comm, engines.setting_up, "Barrier", "barrier")


def take_over(in_step: bool) -> None:
    """What `mpicache run` adds, so that a program gets wrapped communicators without asking.

    `in_step` says that all ranks come here if one does, so that set-up may wait for them.
    """
    abort.strict = True
    vars(MPI).update(classes.PREDEFINED, Init=takeover.init, Init_thread=takeover.init_thread)
    plain.install()
    # mpi4py pickles a copy of a predefined communicator by the name of the original, which is now taken.
    patch(MPI.Intracomm, takeover.reducing_copies, "__reduce__")
    # This is how Fortran and C code hands a communicator over.
    handing_over = {"f2py", "fromhandle", "fromint"} & vars(MPI.Comm).keys()
    patch(MPI.Comm, lambda native: staticmethod(takeover.wrapping(native, MPI.Intracomm)), *handing_over)
    # Programs call this one through the class, which passes an override by.
    patch(MPI.Intracomm, lambda native: takeover.wrapping(native, MPI.Intercomm), "Create_intercomm")
    if MPI.get_vendor()[0] == "Open MPI" and MPI.get_vendor()[1] < (5,):
        patch(MPI.Win, takeover.explaining, "Create", "Create_dynamic", "Allocate", "Allocate_shared")
    if in_step and MPI.Is_initialized():
        takeover.set_up()
