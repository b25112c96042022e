"""The compiled methods. Each takes the common arguments itself, and gives the rest to the method that it replaces."""

import ctypes
import functools
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from .._calls import arrays, codes, elements, kinds
from .._calls.kinds import BLOCKING, NONBLOCKING, PERSISTENT
from .._control import abort
from .._core import native
from .._device import HOST
from .._diagnostics.counters import clocks, tally
from .._diagnostics.flight_recorder import note
from .._engine import slots
from .._engine.channels import counted
from .._engine.channels.messages import mode_of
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
    functions = [getattr(library, f"MPI_{name}") for name in native.LIBRARY_FUNCTIONS]
    marked = MPI.Status()
    marked.source, marked.tag, marked.error = marks = 101, 102, 103
    native.use_library(
        [ctypes.cast(function, ctypes.c_void_p).value for function in functions],
        MPI,
        _bytes_of(MPI.Status()),
        [memoryview(_bytes_of(marked)).cast("i").tolist().index(mark) for mark in marks],
        _report,
    )
    native.connect_messages(MPI.Status, MPI.BYTE, _describe_derived)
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
        persistent_request_type=requests.Prequest,
        addressof=MPI._addressof,
        summary=records.summary,
        timers=clocks,
        threads=progress_threads.start,
        rings=threads.rings,
        patched_waits=waits.for_every_request,
    )
    Task.register(native.Op)
    Task.register(native.Exchange)
    for kind in kinds.KINDS:
        for method in (slots.method_for(kind, form) for form in (BLOCKING, NONBLOCKING) if kind.planned):
            method.fallback = getattr(Intracomm, method.label)
            _replace(Intracomm, method, native.collective(method))
        for form in () if kind.planned else (BLOCKING, NONBLOCKING):
            _add_shortcut(Topocomm if kind.neighbors else Comm, kind.label(form), "unplanned", 0, _of_kind(kind, form))
        if kind.on_objects and not kind.reduces:
            _add_shortcut(Topocomm if kind.neighbors else Comm, kind.name.lower(), "object_collective")
    for message in *kinds.ONE_WAY, kinds.RECV:
        _add_shortcut(Comm, message.label, "message", 0, None if message.form is PERSISTENT else _of_message(message))
    _add_shortcut(Comm, "Sendrecv_replace", "message")
    _add_shortcut(Comm, "Sendrecv", "message", 4, _of_message(kinds.SENDRECV))
    for label in kinds.OBJECT_SENDS:
        _add_shortcut(Comm, label, "object_message")
    _add_shortcut(Comm, "sendrecv", "object_message", 4)
    _add_shortcut(Comm, "Barrier", "barrier")
    Comm.barrier = Comm.Barrier
    for label in "recv", "irecv":
        _add_shortcut(Comm, label, "object_receive")
    wait = native.Shortcut("Wait", MPI.Request.Free, requests.Request.Wait)
    _replace(requests.Request, wait, native.shortcut("wait", wait))


def _of_message(message: kinds.Message) -> Any:
    """The compiled module's Form."""
    incoming = {"source": MPI.ANY_SOURCE, "recvtag" if message.is_two_way else "tag": MPI.ANY_TAG}
    status = {"status": None} if message.form is BLOCKING else {}
    if message.is_two_way:
        parameters = {"sendbuf": ..., "dest": ..., "sendtag": 0, "recvbuf": None, **incoming, **status}
    else:
        parameters = {"buf": ..., **({**incoming, **status} if message.receives else {"dest": ..., "tag": 0})}
    shape = native.Shape.TWO_WAY if message.is_two_way else native.Shape.ONE_WAY
    return native.Form(counted(message.label), shape, mode_of(message), message.form is BLOCKING, False, parameters)


def _of_kind(kind: kinds.Kind, form: kinds.Form) -> Any:
    name = "SAME_TO_ALL" if kind.pattern is kinds.Pattern.ALLGATHER else "BLOCKS"
    shape = native.Shape[("TYPED_" if kind.typed else "COUNTED_" * kind.counted) + name]
    parameters = {"sendbuf": ..., "recvbuf": ...}
    return native.Form(counted(kind.label(form)), shape, native.STANDARD, form is BLOCKING, kind.neighbors, parameters)


def _describe_derived(datatype: MPI.Datatype) -> tuple[Any, ...]:
    element = elements.of_datatype(datatype)
    return element.size, element.extent, element.layout, elements.keyval(), datatype.Get_attr(elements.keyval())


def _bytes_of(status: MPI.Status) -> bytes:
    return ctypes.string_at(MPI._addressof(status), MPI._sizeof(status))


def _add_shortcut(cls: type, label: str, body: str, recvbuf_at: int = 0, form: Any = None) -> None:
    shortcut = native.Shortcut(
        label, getattr(MPI.Topocomm, label), getattr(cls, label), tally(label, "native"), recvbuf_at, form
    )
    _replace(cls, shortcut, native.shortcut(body, shortcut))


def _replace(cls: type, method: Any, function: Callable[..., Any]) -> None:
    setattr(cls, method.label, functools.wraps(method.fallback)(function))
    methods.append(method)


def _report(error: BaseException) -> None:
    """The library is about to make a mere error code of a request's error."""
    abort.note_raised(error)
    traceback.print_exception(error)
