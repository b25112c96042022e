"""Device arrays on communicators that are not wrapped, under `mpicache run`.

Their other ranks may be plain processes. So each call is the library's own, with no set-up and no encoding of values,
on bounce buffers.
"""

import contextlib
import functools
from typing import Any, NoReturn

from mpi4py import MPI

from ..._calls import kinds
from ..._calls.arguments import BUILDERS
from ..._calls.arrays import array_of
from ..._calls.kinds import BLOCKING, NONBLOCKING, PERSISTENT, Form, Message, Method
from ..._diagnostics.counters import count_call, count_fallback
from ..._diagnostics.staging import NOT_WRAPPED
from ..._engine import persistent, polling, producers
from ..._errors import UnsupportedError
from ..._runtime import threads
from ..._runtime.patching import patch
from ..._transports import library
from ..._transports.aware import detection
from ..._transports.context import process_defaults
from ..._transports.staged import single_shot
from .. import requests
from ..lowercase import objects
from ..point_to_point import PointToPoint
from .screen import Function, screen


def _is_for_library(label: str, form: Form) -> bool:
    """Whether a request goes as it is to a library with CUDA support, as no thread could finish its staging."""
    if is_so := form is not BLOCKING and not threads.possible() and detection.reports_support():
        count_call(label, "aware", 0)
    return is_so


def _collective(method: Method, native: Function, comm: MPI.Comm, /, *arguments: Any, **keywords: Any) -> Any:
    label, form, local = method.label, method.form, process_defaults()
    if _is_for_library(label, form):
        return native(comm, *arguments, **keywords)
    if form is not BLOCKING and not threads.possible():
        raise UnsupportedError(threads.why_not(f"{label} on a device array"))
    info = MPI.INFO_NULL
    if form is PERSISTENT:
        info = keywords.pop("info", info)
        if arguments and isinstance(arguments[-1], MPI.Info):
            arguments, info = arguments[:-1], arguments[-1]
    # As a blocking call that only the library can combine, it reaches the library with nothing changed.
    call = BUILDERS[method.kind](comm, *arguments, **keywords).named(label)
    call.reduction = None
    if call.op is not None:
        library.check_own_arithmetic(label, call.first, call.op)
    count_fallback(label, "direct", NOT_WRAPPED, trouble=False)
    if form is BLOCKING:
        producers.wait_for(call.send, call.recv, local.settings.sync_device)
        single_shot.run(local, comm, call)
        count_call(label, single_shot.transport(call), call.nbytes)
        return None
    call.retain()
    keep = [*map(array_of, (*arguments, *keywords.values()))]
    if form is NONBLOCKING:
        return requests.started(polling.post(local, comm, call, keep), keep)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback((shot := single_shot.SingleShot(local, comm, call)).close)
        source = persistent.InLibrary(shot, shot.post(PERSISTENT, info), call)
        cleanup.pop_all()
    return requests.restartable(source, keep)


def _message(message: Message, native: Function, comm: MPI.Comm, /, *arguments: Any, **keywords: Any) -> Any:
    if _is_for_library(message.label, message.form):
        return native(comm, *arguments, **keywords)
    return getattr(PointToPoint, message.label)(MPI.Comm(comm), *arguments, **keywords)


def _partitioned(ours: Function, native: Function, comm: MPI.Comm, buf: Any, *arguments: Any, **keywords: Any) -> Any:
    return (native if detection.reports_support() else ours)(comm, buf, *arguments, **keywords)


def _refuse_for_pickle(native: Function, *_: Any, **__: Any) -> NoReturn:
    raise objects.device_buffer_error(native.__name__)


def _owner_of(name: str) -> type:
    return next(cls for cls in (MPI.Comm, MPI.Intracomm, MPI.Topocomm) if name in vars(cls))


def install() -> None:
    for method in (Method(kind, form) for kind in kinds.KINDS for form in (BLOCKING, NONBLOCKING, PERSISTENT)):
        screen(_owner_of(method.label), method.label, functools.partial(_collective, method))
    for message in *kinds.ONE_WAY, kinds.RECV, *kinds.TWO_WAY:
        screen(MPI.Comm, message.label, functools.partial(_message, message))
    for name in "Psend_init", "Precv_init":
        screen(MPI.Comm, name, functools.partial(_partitioned, getattr(PointToPoint, name)))
    for name in *kinds.OBJECT_SENDS, "sendrecv", *(kind.name.lower() for kind in kinds.KINDS if kind.on_objects):
        patch(_owner_of(name), objects.waiting, name)
    # pkl5 pickles by this one.
    patch(MPI.Pickle, objects.waiting, "dumps_oob")
    for name in "recv", "irecv", "sendrecv":
        screen(MPI.Comm, name, _refuse_for_pickle)
