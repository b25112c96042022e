"""Generalized requests that work while Python shuts down, when every callback of mpi4py's own returns an error."""

import ctypes
import itertools
import traceback
from collections.abc import Callable

from mpi4py import MPI

from .._exit import outlive_python

_Callbacks = tuple[Callable[[MPI.Status], None], Callable[[bool], None]]

_live: dict[int, _Callbacks] = {}
_keys = itertools.count(1)


def _query(key: int, address: int) -> int:
    status = MPI.Status()
    try:
        _live[key][0](status)
    except BaseException as error:
        traceback.print_exception(error)
        status.error = error.error_code if isinstance(error, MPI.Exception) else MPI.ERR_OTHER
    ctypes.memmove(address, MPI._addressof(status), MPI._sizeof(status))
    return status.error


def _free(key: int) -> int:
    del _live[key]
    return MPI.SUCCESS


def _cancel(key: int, completed: int) -> int:
    _live[key][1](bool(completed))
    return MPI.SUCCESS


_C_FUNCTIONS = (
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p)(_query),
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(_free),
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_int)(_cancel),
)
outlive_python(_C_FUNCTIONS)


def start(query: Callable[[MPI.Status], None], cancel: Callable[[bool], None]) -> MPI.Grequest:
    _live[key := next(_keys)] = query, cancel
    request = MPI.Grequest()
    handle = ctypes.c_void_p(MPI._addressof(request))
    if code := ctypes.PyDLL(MPI.__file__).MPI_Grequest_start(*_C_FUNCTIONS, ctypes.c_size_t(key), handle):
        raise MPI.Exception(code)
    # Only a copy knows that it has a handle to complete.
    return MPI.Grequest(request)
