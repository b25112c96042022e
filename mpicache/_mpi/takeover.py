"""The functions that `mpicache run` puts in the place of mpi4py's."""

import functools
import os
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .._runtime import threads
from .classes import PREDEFINED, wrap, wrapper

_init_thread = MPI.Init_thread
_LEVEL_VARIABLE = "MPI4PY_RC_THREAD_LEVEL"  # mpi4py puts it before mpi4py.rc.


class WindowError(MPI.Exception):
    """The failure to make a window, with its cause: Open MPI 4 has no component for some at THREAD_MULTIPLE."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()}. mpicache run starts MPI at THREAD_MULTIPLE, at which this library cannot make some "
            f"windows. Set {_LEVEL_VARIABLE}=single in the environment, or the level that the program needs."
        )


def set_up() -> None:
    for comm in PREDEFINED.values():
        wrap(comm)


@functools.wraps(MPI.Init)
def init() -> None:
    init_thread()


@functools.wraps(MPI.Init_thread)
def init_thread(required: int = MPI.THREAD_MULTIPLE) -> int:
    level = os.environ.get(_LEVEL_VARIABLE, "multiple").upper()
    provided = _init_thread(getattr(MPI, f"THREAD_{level}", MPI.THREAD_MULTIPLE))
    set_up()
    return provided


def wrapping(make: Callable[..., Any], kind: type) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_wrapped(*arguments: Any, **keywords: Any) -> Any:
        comm: Any = make(*arguments, **keywords)
        return wrapper(comm) if issubclass(type(comm), kind) else comm

    return make_wrapped


def explaining(native: Any) -> Any:
    make = vars(MPI.Win)[native.__name__]

    @functools.wraps(make)
    def make_window(cls: type, *arguments: Any, **keywords: Any) -> Any:
        try:
            return make.__get__(None, cls)(*arguments, **keywords)
        except MPI.Exception as error:
            if error.error_class == MPI.ERR_WIN and threads.possible():
                raise WindowError(error.error_code) from None
            raise

    return classmethod(make_window)


def reducing_copies(native: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda comm: (
        next(((type(comm), (ours,)) for ours in PREDEFINED.values() if ours == comm), None) or native(comm)
    )
