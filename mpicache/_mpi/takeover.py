"""What `mpicache run` changes in mpi4py.MPI, so that a program gets wrapped communicators without asking."""

import functools
import os
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .._control import abort
from .._runtime import threads
from .classes import PREDEFINED, wrap, wrapper
from .patches import amend
from .point_to_point import attachable

_init_thread, _attach_buffer, _reduce = MPI.Init_thread, MPI.Attach_buffer, MPI.Comm.__reduce__
_LEVEL_VARIABLE = "MPI4PY_RC_THREAD_LEVEL"  # mpi4py puts it before mpi4py.rc.


class WindowError(MPI.Exception):
    """Open MPI 4 has no component for some windows at THREAD_MULTIPLE, and does not say so."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()}. mpicache run starts MPI at THREAD_MULTIPLE, at which this library cannot make some "
            f"windows. Set {_LEVEL_VARIABLE}=single in the environment, or the level that the program needs."
        )


def take_over(in_step: bool) -> None:
    """`in_step` says that all ranks come here if one does, so that set-up may wait for them."""
    abort.strict = True
    vars(MPI).update(PREDEFINED, Init=_init, Init_thread=_init_with_threads, Attach_buffer=_attach)
    # mpi4py pickles a copy of a predefined communicator by the name of the original, which is now taken.
    amend(MPI.Intracomm, "__reduce__", _reduce_copy)
    # This is how Fortran and C code hands a communicator over.
    for name in {"f2py", "fromhandle", "fromint"} & vars(MPI.Comm).keys():
        amend(MPI.Comm, name, staticmethod(_wrapping(getattr(MPI.Comm, name), MPI.Intracomm)))
    # Programs call this one through the class, which passes an override by.
    amend(MPI.Intracomm, "Create_intercomm", _wrapping(MPI.Intracomm.Create_intercomm, MPI.Intercomm))
    if MPI.get_vendor()[0] == "Open MPI" and MPI.get_vendor()[1] < (5,):
        for name in "Create", "Create_dynamic", "Allocate", "Allocate_shared":
            amend(MPI.Win, name, classmethod(_explaining(vars(MPI.Win)[name])))
    if in_step and MPI.Is_initialized():
        _set_up()


def _set_up() -> None:
    for comm in PREDEFINED.values():
        wrap(comm)


@functools.wraps(MPI.Init)
def _init() -> None:
    _init_with_threads()


@functools.wraps(MPI.Init_thread)
def _init_with_threads(required: int = MPI.THREAD_MULTIPLE) -> int:
    level = os.environ.get(_LEVEL_VARIABLE, "multiple").upper()
    provided = _init_thread(getattr(MPI, f"THREAD_{level}", MPI.THREAD_MULTIPLE))
    _set_up()
    return provided


@functools.wraps(MPI.Attach_buffer)
def _attach(buf: Any) -> None:
    _attach_buffer(attachable(buf))


def _wrapping(make: Callable[..., Any], kind: type) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_wrapped(*arguments: Any, **keywords: Any) -> Any:
        comm: Any = make(*arguments, **keywords)
        return wrapper(comm) if issubclass(type(comm), kind) else comm

    return make_wrapped


def _explaining(make: Any) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_window(cls: type, *arguments: Any, **keywords: Any) -> Any:
        try:
            return make.__get__(None, cls)(*arguments, **keywords)
        except MPI.Exception as error:
            if error.error_class == MPI.ERR_WIN and threads.possible():
                raise WindowError(error.error_code) from None
            raise

    return make_window


def _reduce_copy(comm: Any) -> Any:
    return next(((type(comm), (ours,)) for ours in PREDEFINED.values() if ours == comm), None) or _reduce(comm)
