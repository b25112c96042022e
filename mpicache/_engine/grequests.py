"""Generalized requests, in place of mpi4py's, whose callbacks fail once Python is shutting down and all take the GIL.

Intel MPI holds its lock while it frees a request. A callback that waited for the GIL there would deadlock with any
thread that has the GIL and calls MPI. So freeing runs no Python: it marks the request's state, which is dropped later.
"""

import ctypes
import traceback
from collections import deque
from collections.abc import Callable

from mpi4py import MPI

from .._runtime.shutdown import outlive_python

_Query = Callable[[MPI.Status], None]
_Mark = ctypes.c_ubyte * 128
"""A sigset_t, as sigfillset is a C function that writes to its one argument and returns MPI_SUCCESS."""

_start = ctypes.CDLL(MPI.__file__).MPI_Grequest_start
_start.argtypes = [ctypes.c_void_p] * 5
_STATUS_SIZE = MPI._sizeof(MPI.Status)
_states: dict[int, tuple[_Query, Callable[[], None], "ctypes.Array[ctypes.c_ubyte]"]] = {}
"""By the address of the mark."""
_to_visit: deque[int] = deque()


def _query(key: int, address: int) -> int:
    status = MPI.Status()
    try:
        _states[key][0](status)
    except BaseException as error:
        traceback.print_exception(error)
        status.error = error.error_code if isinstance(error, MPI.Exception) else MPI.ERR_OTHER
    ctypes.memmove(address, MPI._addressof(status), _STATUS_SIZE)
    return status.error


def _cancel(key: int, completed: int) -> int:
    _states[key][1]()
    return MPI.SUCCESS


CALLBACKS = (_query.__code__, _cancel.__code__)
_C_FUNCTIONS = (
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p)(_query),
    ctypes.CDLL(None).sigfillset,
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_int)(_cancel),
)
_ADDRESSES = [ctypes.cast(function, ctypes.c_void_p) for function in _C_FUNCTIONS]
outlive_python((_C_FUNCTIONS, _states))


def start(query: _Query, cancel: Callable[[], None]) -> MPI.Grequest:
    _drop_some_freed()
    mark, request = _Mark(), MPI.Grequest()
    if code := _start(*_ADDRESSES, key := ctypes.addressof(mark), MPI._addressof(request)):
        raise MPI.Exception(code)
    _states[key] = query, cancel, mark
    _to_visit.append(key)
    # Only a copy knows that it has a handle to complete.
    return MPI.Grequest(request)


def _drop_some_freed() -> None:
    """Two for each new one, so that they cannot pile up."""
    for _ in range(2):
        try:
            key = _to_visit.popleft()
        except IndexError:
            return
        if _states[key][2][0]:
            del _states[key]
        else:
            _to_visit.append(key)
