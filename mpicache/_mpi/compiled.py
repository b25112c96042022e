"""The compiled methods. Each takes the common arguments itself, and gives the rest to the method that it replaces."""

import ctypes
import functools
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from .._calls import arrays, codes, kinds
from .._calls.kinds import BLOCKING, NONBLOCKING
from .._control import abort
from .._core import native
from .._device import HOST
from .._diagnostics.counters import clocks, tally
from .._diagnostics.flight_recorder import note
from .._engine import slots
from .._engine.slots import progress_threads, records
from .._engine.task import Task
from .._runtime import threads
from . import requests, waits
from .classes import Comm, Intracomm, Topocomm

_NUMPY_TYPES = [np.dtype(code) for code in "?bhilqBHILQfdFD"]

methods: list[Any] = []
"""What holds each replaced method, as its `fallback`."""


def install() -> None:
    if not native:
        return
    library = ctypes.CDLL(MPI.__file__)
    functions = library.MPI_Grequest_start, library.MPI_Grequest_complete, library.MPI_Iprobe
    status = MPI.Status()
    native.use_library(
        [ctypes.cast(function, ctypes.c_void_p).value for function in functions],
        MPI.ANY_SOURCE,
        MPI.ERR_OTHER,
        MPI._sizeof(MPI.Request),
        ctypes.string_at(MPI._addressof(status), MPI._sizeof(status)),
        _report,
    )
    native.connect(
        in_place=MPI.IN_PLACE,
        sum_op=MPI.SUM,
        datatype_type=MPI.Datatype,
        inspect=arrays.inspect,
        element=lambda code: (found := codes.of_element(code)) and native.Element(*found),
        host=HOST,
        ops=[(getattr(MPI, codes.OP_NAMES[code]), code) for code in codes.OWN_OPS.values()],
        dtypes={dtype.num: native.Element(*codes.of_dtype(dtype)) for dtype in _NUMPY_TYPES},
        record=note,
        request_type=requests.Request,
        addressof=MPI._addressof,
        summary=records.summary,
        timers=clocks,
        threads=progress_threads.start,
        rings=threads.rings,
        patched_waits=waits.for_every_request,
    )
    Task.register(native.Op)
    for kind in kinds.KINDS:
        for method in (slots.method_for(kind, form) for form in (BLOCKING, NONBLOCKING) if kind.planned):
            method.fallback = getattr(Intracomm, method.label)
            _replace(Intracomm, method, native.collective(method))
        if not kind.planned:
            _add_shortcut(Topocomm if kind.neighbors else Comm, kind.name, "unplanned")
        if kind.on_objects and not kind.reduces:
            _add_shortcut(Topocomm if kind.neighbors else Comm, kind.name.lower(), "object_collective")
    for label in (*(message.label for message in kinds.ONE_WAY), "Recv", "Sendrecv_replace"):
        _add_shortcut(Comm, label, "message")
    _add_shortcut(Comm, "Sendrecv", "message", 4)
    for label in "send", "ssend", "bsend", "isend", "issend", "ibsend":
        _add_shortcut(Comm, label, "object_message")
    _add_shortcut(Comm, "sendrecv", "object_message", 4)
    _add_shortcut(Comm, "Barrier", "barrier")
    Comm.barrier = Comm.Barrier
    for label in "recv", "irecv":
        _add_shortcut(Comm, label, "object_receive")
    wait = native.Shortcut("Wait", MPI.Request.Free, requests.Request.Wait)
    _replace(requests.Request, wait, native.shortcut("wait", wait))


def _add_shortcut(cls: type, label: str, body: str, recvbuf_at: int = 0) -> None:
    shortcut = native.Shortcut(
        label, getattr(MPI.Topocomm, label), getattr(cls, label), tally(label, "native"), recvbuf_at
    )
    _replace(cls, shortcut, native.shortcut(body, shortcut))


def _replace(cls: type, method: Any, function: Callable[..., Any]) -> None:
    setattr(cls, method.label, functools.wraps(method.fallback)(function))
    methods.append(method)


def _report(error: BaseException) -> None:
    """The library is about to make a mere error code of a request's error."""
    abort.note_raised(error)
    traceback.print_exception(error)
