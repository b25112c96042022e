"""Point to point on buffers. A call on host arrays goes to mpi4py."""

import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI
from numpy import ndarray

from .._calls import Buffer, describe, kinds, likely_size, on_device
from .._calls.arrays import array_of, is_instance, without_host_jax
from .._calls.kinds import BLOCKING, PERSISTENT, Message
from .._calls.specs import for_mpi4py, is_misread
from .._diagnostics.counters import Tally, count_call, tally
from .._engine import call_cache, messages
from .._errors import UnsupportedError
from .._runtime import threads
from .._transports.context import Local, process_defaults
from .._transports.library import PLAIN_TYPES
from . import requests
from .base import Base

_ANY_SOURCE, _ANY_TAG, _PROC_NULL = MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.PROC_NULL
_NATIVE = {name: tally(name, "native") for name in ("Recv", "Sendrecv", "Sendrecv_replace", "Isendrecv_replace")}
_recv = MPI.Comm.Recv
_ON_DEVICE = object()
_Post = Callable[[Any], MPI.Request]


def _start(
    local: Local,
    message: Message,
    send: Buffer | None,
    recv: Buffer | None,
    post_send: _Post | None,
    post_recv: _Post | None,
    keep: object,
) -> MPI.Request:
    _require_threads(message.label, send, recv)
    return requests.started(messages.start(local, message, send, recv, post_send, post_recv, keep), None)


def _request(local: Local, message: Message, buf: Any, post: Callable[[Any], Any]) -> MPI.Request:
    """A nonblocking or persistent send or receive of a device array. `post` makes the library's from a spec."""
    buffer = describe(buf, message.receives)
    send, recv = (None, buffer) if message.receives else (buffer, None)
    if message.form is not PERSISTENT:
        return _start(local, message, send, recv, post if send else None, post if recv else None, array_of(buf))
    _require_threads(message.label, buffer)
    buffer.retain()
    return requests.restartable(messages.Persistent(local, message, send, recv, post), [array_of(buf)])


def _require_threads(label: str, *buffers: Buffer | None) -> None:
    if not threads.possible():
        on_host = all(buffer.device.is_host for buffer in buffers if buffer)
        what = "a host array that mpi4py cannot take" if on_host else "a device array"
        raise UnsupportedError(threads.why_not(f"{label} on {what}"))


def _for_library(counter: Tally, buf: Any, peer: int, writable: bool) -> Any:
    """The spec to give to mpi4py, with the call counted, or else _ON_DEVICE."""
    if type(buf) is ndarray and buf.dtype in PLAIN_TYPES:
        counter.bytes += buf.nbytes
    elif peer != _PROC_NULL and on_device(buf):
        return _ON_DEVICE
    else:
        buf = _on_host(buf, peer, writable)
        counter.bytes += likely_size(buf) or 0
    counter.count += 1
    return buf


def _on_host(buf: Any, peer: int, writable: bool) -> Any:
    return buf if peer == _PROC_NULL else for_mpi4py(buf, writable)


def _needs_us(buf: Any) -> bool:
    """Whether Isendrecv, which some libraries lack, must be ours. Half types on the host work there too."""
    return on_device(buf) or is_misread(buf)


def _described(buf: Any, peer: int, writable: bool) -> Buffer | None:
    return None if peer == _PROC_NULL else describe(buf, writable)


def _for_replacing(label: str, buf: Any, dest: int, source: int) -> Any:
    return _for_library(_NATIVE[label], buf, dest if source == _PROC_NULL else source, True)


def _replaced_by_us(buf: Any) -> bool:
    """Whether a replacing call must be ours. mpi4py refuses a JAX array even where nothing is received."""
    return on_device(buf) or is_instance(array_of(buf), "jax", "Array")


def attachable(buf: Any) -> Any:
    """Only the library looks into the buffer for buffered sends, so host memory can stand in for a device array."""
    return bytearray(describe([buf, MPI.BYTE], True).nbytes) if on_device(buf) else buf


def _one_way(message: Message) -> Callable[..., Any]:
    native, counter = getattr(MPI.Comm, message.label), tally(message.label, "native")

    def send(self: Base, buf: Any, dest: int, tag: int = 0) -> None:
        known = None if type(buf) is ndarray else call_cache.find((None, id(buf)))
        # A description names the stream that was current, which matters only if the call does not wait for them all.
        if known and dest != _PROC_NULL and (local := self._local()).settings.sync_device:
            messages.send(local, message, known, native, self, dest, tag)
        elif (spec := _for_library(counter, buf, dest, False)) is not _ON_DEVICE:
            native(self, spec, dest, tag)
        else:
            messages.send(self._local(), message, buffer := describe(buf, False), native, self, dest, tag)
            call_cache.remember((None, id(buf)), buffer, [buf])

    def send_later(self: Base, buf: Any, dest: int, tag: int = 0) -> Any:
        if (spec := _for_library(counter, buf, dest, False)) is not _ON_DEVICE:
            return native(self, spec, dest, tag)
        return _request(self._local(), message, buf, lambda spec: native(self, spec, dest, tag))

    def recv_later(self: Base, buf: Any, source: int = _ANY_SOURCE, tag: int = _ANY_TAG) -> Any:
        if (spec := _for_library(counter, buf, source, True)) is not _ON_DEVICE:
            return native(self, spec, source, tag)
        return _request(self._local(), message, buf, lambda spec: native(self, spec, source, tag))

    method: Any = send if message.form is BLOCKING else recv_later if message.receives else send_later
    return functools.wraps(native)(method)


def _partitioned(label: str, receives: bool) -> Callable[..., Any]:
    """Host arrays only: Open MPI loses the completion if a second thread calls it meanwhile, as an upload must."""
    native = getattr(MPI.Comm, label)

    @functools.wraps(native)
    def init(self: Base, buf: Any, partitions: int, *arguments: Any, **keywords: Any) -> Any:
        if on_device(buf):
            raise UnsupportedError(
                f"{label} does not take a device array. Use a Send_init or Recv_init for each partition, "
                "or pass a host array."
            )
        return native(self, for_mpi4py(buf, receives, partitions), partitions, *arguments, **keywords)

    return init


class PointToPoint(Base):
    """The messages on buffers. The sends, and the receives that return a request, are generated."""

    Psend_init, Precv_init = _partitioned("Psend_init", receives=False), _partitioned("Precv_init", receives=True)

    def Recv(self, buf: Any, source: int = _ANY_SOURCE, tag: int = _ANY_TAG, status: MPI.Status | None = None) -> None:
        """Blocking receive."""
        if (spec := _for_library(_NATIVE["Recv"], buf, source, True)) is not _ON_DEVICE:
            _recv(self, spec, source, tag, status)
        else:
            messages.recv(self._local(), describe(buf, True), self, source, tag, status)

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = _ANY_SOURCE,
        recvtag: int = _ANY_TAG,
        status: MPI.Status | None = None,
    ) -> None:
        """Send and receive a message."""
        spec = _ON_DEVICE if on_device(recvbuf) else _for_library(_NATIVE["Sendrecv"], sendbuf, dest, False)
        if spec is not _ON_DEVICE:
            MPI.Comm.Sendrecv(self, spec, dest, sendtag, _on_host(recvbuf, source, True), source, recvtag, status)
        else:
            self._exchange(kinds.SENDRECV, sendbuf, dest, sendtag, recvbuf, source, recvtag, status)

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = _ANY_SOURCE,
        recvtag: int = _ANY_TAG,
        status: MPI.Status | None = None,
    ) -> None:
        """Send and receive a message in one buffer."""
        if _replaced_by_us(buf):
            self._exchange(kinds.SENDRECV_REPLACE, buf, dest, sendtag, buf, source, recvtag, status)
        else:
            spec = _for_replacing("Sendrecv_replace", buf, dest, source)
            MPI.Comm.Sendrecv_replace(self, spec, dest, sendtag, source, recvtag, status)

    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = _ANY_SOURCE,
        recvtag: int = _ANY_TAG,
    ) -> MPI.Request:
        """Nonblocking send and receive."""
        sendbuf = without_host_jax(sendbuf)
        if _needs_us(recvbuf) or (dest != _PROC_NULL and _needs_us(sendbuf)):
            return self._start_exchange(kinds.ISENDRECV, sendbuf, dest, sendtag, recvbuf, source, recvtag)
        count_call("Isendrecv", "native", likely_size(sendbuf) or 0)
        return MPI.Comm.Isendrecv(self, sendbuf, dest, sendtag, recvbuf, source, recvtag)

    def Isendrecv_replace(
        self, buf: Any, dest: int, sendtag: int = 0, source: int = _ANY_SOURCE, recvtag: int = _ANY_TAG
    ) -> MPI.Request:
        """Nonblocking send and receive in one buffer."""
        if _replaced_by_us(buf):
            return self._start_exchange(kinds.ISENDRECV_REPLACE, buf, dest, sendtag, buf, source, recvtag)
        spec = _for_replacing("Isendrecv_replace", buf, dest, source)
        return MPI.Comm.Isendrecv_replace(self, spec, dest, sendtag, source, recvtag)

    def Attach_buffer(self, buf: Any) -> None:
        """Attach a buffer for sending in buffered mode."""
        super().Attach_buffer(attachable(buf))

    def _exchange(
        self,
        message: Message,
        sendbuf: Any,
        dest: int,
        sendtag: int,
        recvbuf: Any,
        source: int,
        recvtag: int,
        status: Any,
    ) -> None:
        def post(send: Any, recv: Any, status: MPI.Status | None) -> None:
            MPI.Comm.Sendrecv(self, send, dest, sendtag, recv, source, recvtag, status)

        send, recv = _described(sendbuf, dest, False), _described(recvbuf, source, True)
        messages.run(self._local(), message, send, recv, post, status)

    def _start_exchange(
        self, message: Message, sendbuf: Any, dest: int, sendtag: int, recvbuf: Any, source: int, recvtag: int
    ) -> MPI.Request:
        return _start(
            self._local(),
            message,
            _described(sendbuf, dest, False),
            _described(recvbuf, source, True),
            lambda spec: MPI.Comm.Isend(self, spec, dest, sendtag),
            lambda spec: MPI.Comm.Irecv(self, spec, source, recvtag),
            (array_of(sendbuf), array_of(recvbuf)),
        )


for _message in kinds.ONE_WAY:
    setattr(PointToPoint, _message.label, _one_way(_message))


def matched_recv(native: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(native)
    def recv(self: MPI.Message, buf: Any, status: MPI.Status | None = None) -> None:
        if self == MPI.MESSAGE_NO_PROC or not on_device(buf):
            native(self, buf if self == MPI.MESSAGE_NO_PROC else for_mpi4py(buf, True), status)
            return
        post = functools.partial(native, self)
        messages.run(process_defaults(), kinds.MRECV, None, describe(buf, True), lambda _, *rest: post(*rest), status)

    return recv


def matched_irecv(native: Callable[..., MPI.Request]) -> Callable[..., MPI.Request]:
    @functools.wraps(native)
    def irecv(self: MPI.Message, buf: Any) -> MPI.Request:
        if self == MPI.MESSAGE_NO_PROC or not on_device(buf):
            return native(self, buf if self == MPI.MESSAGE_NO_PROC else for_mpi4py(buf, True))
        return _request(process_defaults(), kinds.IMRECV, buf, functools.partial(native, self))

    return irecv
