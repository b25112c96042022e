"""Run an unmodified mpi4py program with MPI.COMM_WORLD and MPI.COMM_SELF wrapped. Start it with mpirun."""

import copyreg
import functools
import os
import runpy
import signal
import sys
import types
from collections.abc import Callable
from typing import Any

from .._errors import Error

USAGE = "mpicache run SCRIPT [ARGS...] | mpicache run -m MODULE [ARGS...] | mpicache run -c COMMAND [ARGS...]"


def main(words: list[str]) -> int:
    if not words or (words[0].startswith("-") and (words[0] not in ("-m", "-c") or len(words) < 2)):
        raise Error(f"there is nothing to run. Usage: {USAGE}")
    if not words[0].startswith("-") and not os.path.exists(words[0]):
        raise Error(f"cannot run {words[0]}: there is no such file")
    _swap()
    try:
        _execute(words)
    except SystemExit as exit:
        if exit.code is not None and not isinstance(exit.code, int):
            print(exit.code, file=sys.stderr)
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    else:
        status = 0
    if status:
        _abort_at_exit(status)
    return status


def _swap() -> None:
    from mpi4py import MPI

    from .._communicator.amend import amend
    from .._communicator.classes import PREDEFINED, wrap
    from .._communicator.point_to_point import attachable

    if not MPI.Is_initialized():
        MPI.Init_thread()
    # mpi4py pickles a copy of a predefined communicator by the name of the original, which is about to be taken.
    copyreg.pickle(MPI.Intracomm, _reduce_copy)
    for name, comm in PREDEFINED.items():
        setattr(MPI, name, wrap(comm))
    # This is how Fortran and C code hands a communicator over.
    for name in {"f2py", "fromhandle", "fromint"} & vars(MPI.Comm).keys():
        amend(MPI.Comm, name, staticmethod(_wrapping(getattr(MPI.Comm, name), MPI.Intracomm)))
    # Programs call this one through the class, which passes an override by.
    amend(MPI.Intracomm, "Create_intercomm", _wrapping(MPI.Intracomm.Create_intercomm, MPI.Intercomm))
    attach = MPI.Attach_buffer
    vars(MPI).update(
        Attach_buffer=functools.wraps(attach)(lambda buf: attach(attachable(buf))),
        # MPI is running before the program can ask mpi4py to leave the start to it.
        Init=functools.wraps(MPI.Init)(lambda: None),
        Init_thread=functools.wraps(MPI.Init_thread)(lambda required=None: MPI.Query_thread()),
    )


def _wrapping(make: Callable[..., Any], kind: type) -> Callable[..., Any]:
    from .._communicator.classes import wrapper

    @functools.wraps(make)
    def make_wrapped(*arguments: Any, **keywords: Any) -> Any:
        comm: Any = make(*arguments, **keywords)
        return wrapper(comm) if issubclass(type(comm), kind) else comm

    return make_wrapped


def _reduce_copy(comm: Any) -> Any:
    from .._communicator.classes import PREDEFINED

    return next(((type(comm), (ours,)) for ours in PREDEFINED.values() if ours == comm), None) or comm.__reduce__()


def _execute(words: list[str]) -> None:
    """As the interpreter would."""
    if words[0] == "-m":
        sys.argv, sys.path[0] = words[1:], os.getcwd()
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *words[2:]], ""
        sys.modules["__main__"] = module = types.ModuleType("__main__")
        exec(compile(words[1], "<string>", "exec"), vars(module))
    else:
        sys.argv, sys.path[0] = words, os.path.dirname(os.path.realpath(words[0]))
        runpy.run_path(words[0], run_name="__main__")


def _abort_at_exit(status: int) -> None:
    """The other ranks may be waiting for this one, and MPI_Finalize would wait for them."""
    from mpi4py import run

    run.set_abort_status(status)
