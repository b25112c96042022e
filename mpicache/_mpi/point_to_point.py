"""Point to point on buffers. A call on host arrays goes to mpi4py."""

import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI
from numpy import ndarray

from .._calls import Buffer, describe, kinds, likely_size, on_device
from .._calls.arguments import peer_count
from .._calls.arrays import array_of, inspect, is_instance, without_host_jax
from .._calls.kinds import BLOCKING, PERSISTENT, Message
from .._calls.specs import for_mpi4py, is_misread
from .._calls.strided.spec import Strided
from .._core import native as core
from .._diagnostics.counters import Tally, count_call, count_fallback, tally
from .._diagnostics.staging import NOT_WRAPPED, PROBED
from .._engine import messages, streams
from .._engine.channels import messages as in_channel
from .._engine.channels.messages import End
from .._engine.slots.stand_ins import copy_parts
from .._errors import UnsupportedError
from .._runtime import threads, world
from .._transports.context import Local, process_defaults
from .._transports.library import PLAIN_TYPES
from . import engines, requests
from .base import Base

_ANY_SOURCE, _ANY_TAG, _PROC_NULL = MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.PROC_NULL
_NATIVE = {name: tally(name, "native") for name in ("Recv", "Sendrecv", "Sendrecv_replace", "Isendrecv_replace")}
# Bound now: `mpicache run` later makes these hand device arrays to us.
_recv, _isend, _irecv = MPI.Comm.Recv, MPI.Comm.Isend, MPI.Comm.Irecv
_sendrecv, _sendrecv_replace = MPI.Comm.Sendrecv, MPI.Comm.Sendrecv_replace
_isendrecv, _isendrecv_replace = MPI.Comm.Isendrecv, MPI.Comm.Isendrecv_replace
_private_self = functools.cache(world.private_self)
_ON_DEVICE = object()
_Post = Callable[[Any], MPI.Request]


def _exchange_for(comm: Base, message: Message, send: End | None, recv: End | None, keep: object) -> tuple[Any, Local]:
    """The call's exchange on the communicator's channel, or None, and the parameters and caches."""
    if type(comm) is MPI.Comm:
        count_fallback(message.label, "direct", NOT_WRAPPED, trouble=False)
        return None, process_defaults()
    engine = engines.find(comm) if comm else None
    local = engine.local if engine else process_defaults()
    is_set_up = bool(engine and engine.planner)
    return in_channel.prepare(comm, local, is_set_up, message, send, recv, keep) if comm else None, local


def _run(
    comm: Base,
    message: Message,
    send: End | None,
    recv: End | None,
    keep: object,
    post: Callable[[Any, Any, MPI.Status | None], None],
    status: MPI.Status | None = None,
) -> None:
    """A blocking call. `post` makes the library's, given a spec for each buffer and a status."""
    if not (status is None or isinstance(status, MPI.Status)):
        raise TypeError(f"status must be an MPI.Status or None, not {type(status).__name__}")
    exchange, local = _exchange_for(comm, message, send, recv, keep)
    if exchange:
        in_channel.run(exchange, local, send, recv, status)
    else:
        messages.run(local, message, send and send.buffer, recv and recv.buffer, post, status)


def _start(
    comm: Base,
    message: Message,
    send: End | None,
    recv: End | None,
    post_send: _Post | None,
    post_recv: _Post | None,
    keep: object,
) -> MPI.Request:
    buffers = send and send.buffer, recv and recv.buffer
    _require_threads(message.label, *buffers)
    exchange, local = _exchange_for(comm, message, send, recv, keep)
    if exchange:
        return requests.started(in_channel.start(exchange, local, send, recv), None)
    return requests.started(messages.start(local, message, *buffers, post_send, post_recv, keep), None)


def _request(comm: Base, message: Message, buf: Any, peer: int, tag: int, native: Callable[..., Any]) -> MPI.Request:
    """A nonblocking or persistent send or receive of a device array. `native` is mpi4py's method."""
    end, array = End(describe(buf, message.receives), peer, tag), array_of(buf)
    send, recv = (None, end) if message.receives else (end, None)
    # A persistent message may need it while the communicator is being freed.
    post = functools.partial(_post, native, MPI.Comm(comm), peer, tag)
    if message.form is not PERSISTENT:
        return _start(comm, message, send, recv, post if send else None, post if recv else None, array)
    _require_threads(message.label, end.buffer)
    end.buffer.retain()
    exchange, local = _exchange_for(comm, message, send, recv, array)
    staged = functools.partial(messages.Persistent, local, message, send and send.buffer, recv and recv.buffer, post)
    return requests.restartable(in_channel.Persistent(comm, exchange, end, staged) if exchange else staged(), [array])


def _post(native: Callable[..., Any], comm: MPI.Comm, peer: int, tag: int, spec: Any, *_: object) -> Any:
    return native(comm, spec, peer, tag)


def _require_threads(label: str, *buffers: Buffer | None) -> None:
    if not threads.possible():
        on_host = all(buffer.device.is_host for buffer in buffers if buffer)
        what = "a host array that mpi4py cannot take" if on_host else "a device array"
        raise UnsupportedError(threads.why_not(f"{label} on {what}"))


def _for_library(counter: Tally, buf: Any, peer: int, writable: bool) -> Any:
    """The spec to give to mpi4py, with the call counted, or else _ON_DEVICE."""
    if type(buf) is ndarray and buf.dtype in PLAIN_TYPES:
        if not buf.flags.forc and peer != _PROC_NULL:
            # Our error names the remedy.
            inspect(buf, writable)
        counter.bytes += buf.nbytes
    elif peer != _PROC_NULL and on_device(buf):
        return _ON_DEVICE
    else:
        buf = _on_host(buf, peer, writable)
        counter.bytes += likely_size(buf) or 0
    counter.count += 1
    return buf


def counted_size(buf: Any) -> int:
    """The bytes that a message counts for a host buffer as it starts."""
    if type(buf) is ndarray:
        return buf.nbytes
    nbytes = core.message_size(buf) if core else -1
    return nbytes if nbytes >= 0 else likely_size(buf) or 0


def _on_host(buf: Any, peer: int, writable: bool) -> Any:
    return buf if peer == _PROC_NULL else for_mpi4py(buf, writable)


def _needs_us(buf: Any) -> bool:
    """Whether Isendrecv, which some libraries lack, must be ours. Half types on the host work there too."""
    return on_device(buf) or is_misread(buf)


def _end(buf: Any, peer: int, tag: int, writable: bool) -> End | None:
    return None if peer == _PROC_NULL else End(describe(buf, writable), peer, tag)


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
        if (spec := _for_library(counter, buf, dest, False)) is not _ON_DEVICE:
            native(self, spec, dest, tag)
        else:
            post = functools.partial(_post, native, self, dest, tag)
            _run(self, message, _end(buf, dest, tag, False), None, array_of(buf), post)

    def send_later(self: Base, buf: Any, dest: int, tag: int = 0) -> Any:
        if (spec := _for_library(counter, buf, dest, False)) is not _ON_DEVICE:
            return native(self, spec, dest, tag)
        return _request(self, message, buf, dest, tag, native)

    def recv_later(self: Base, buf: Any, source: int = _ANY_SOURCE, tag: int = _ANY_TAG) -> Any:
        if (spec := _for_library(counter, buf, source, True)) is not _ON_DEVICE:
            return native(self, spec, source, tag)
        return _request(self, message, buf, source, tag, native)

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


def _exchange(
    comm: Base,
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
        _sendrecv(comm, send, dest, sendtag, recv, source, recvtag, status)

    send, recv = _end(sendbuf, dest, sendtag, False), _end(recvbuf, source, recvtag, True)
    _run(comm, message, send, recv, (array_of(sendbuf), array_of(recvbuf)), post, status)


def _exchange_on_stream(
    comm: Base, sendbuf: Any, dest: int, sendtag: int, recvbuf: Any, source: int, recvtag: int, status: Any, stream: Any
) -> None:
    # With no rank at either end, this has the library check the tags and fill in the status.
    _sendrecv(comm, None, _PROC_NULL, sendtag, None, _PROC_NULL, recvtag, status)
    ranks = range(peer_count(comm))
    if not ((dest in ranks or dest == _PROC_NULL) and (source in ranks or source in (_PROC_NULL, _ANY_SOURCE))):
        raise MPI.Exception(MPI.ERR_RANK)
    send, recv = _end(sendbuf, dest, sendtag, False), _end(recvbuf, source, recvtag, True)
    outcome = streams.sendrecv(comm._open_engine(), send, recv, streams.of("Sendrecv", stream))
    if outcome is None:
        _exchange(comm, kinds.SENDRECV, sendbuf, dest, sendtag, recvbuf, source, recvtag, status)
    elif recv and status is not None:
        status.source, status.tag = outcome.source, outcome.tag
        status.Set_elements(MPI.BYTE, outcome.nbytes)


def _start_exchange(
    comm: Base, message: Message, sendbuf: Any, dest: int, sendtag: int, recvbuf: Any, source: int, recvtag: int
) -> MPI.Request:
    return _start(
        comm,
        message,
        _end(sendbuf, dest, sendtag, False),
        _end(recvbuf, source, recvtag, True),
        lambda spec: _isend(comm, spec, dest, sendtag),
        lambda spec: _irecv(comm, spec, source, recvtag),
        (array_of(sendbuf), array_of(recvbuf)),
    )


class PointToPoint(Base):
    """The messages on buffers. The sends, and the receives that return a request, are generated."""

    Psend_init, Precv_init = _partitioned("Psend_init", receives=False), _partitioned("Precv_init", receives=True)

    def Recv(self, buf: Any, source: int = _ANY_SOURCE, tag: int = _ANY_TAG, status: MPI.Status | None = None) -> None:
        """Blocking receive."""
        if (spec := _for_library(_NATIVE["Recv"], buf, source, True)) is not _ON_DEVICE:
            _recv(self, spec, source, tag, status)
            return

        def post(_: None, spec: Any, status: MPI.Status | None) -> None:
            _recv(self, spec, source, tag, status)

        _run(self, kinds.RECV, None, _end(buf, source, tag, True), array_of(buf), post, status)

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = _ANY_SOURCE,
        recvtag: int = _ANY_TAG,
        status: MPI.Status | None = None,
        *,
        stream: Any = None,
    ) -> None:
        """Send and receive a message. With a CUDA `stream`, which the other ends give too, both are queued on it."""
        if stream is not None:
            _exchange_on_stream(self, sendbuf, dest, sendtag, recvbuf, source, recvtag, status, stream)
            return
        spec = _ON_DEVICE if on_device(recvbuf) else _for_library(_NATIVE["Sendrecv"], sendbuf, dest, False)
        if spec is not _ON_DEVICE:
            _sendrecv(self, spec, dest, sendtag, _on_host(recvbuf, source, True), source, recvtag, status)
        else:
            _exchange(self, kinds.SENDRECV, sendbuf, dest, sendtag, recvbuf, source, recvtag, status)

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
            _exchange(self, kinds.SENDRECV_REPLACE, buf, dest, sendtag, buf, source, recvtag, status)
        else:
            spec = _for_replacing("Sendrecv_replace", buf, dest, source)
            _sendrecv_replace(self, spec, dest, sendtag, source, recvtag, status)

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
            return _start_exchange(self, kinds.ISENDRECV, sendbuf, dest, sendtag, recvbuf, source, recvtag)
        count_call("Isendrecv", "native", likely_size(sendbuf) or 0)
        return _isendrecv(self, sendbuf, dest, sendtag, recvbuf, source, recvtag)

    def Isendrecv_replace(
        self, buf: Any, dest: int, sendtag: int = 0, source: int = _ANY_SOURCE, recvtag: int = _ANY_TAG
    ) -> MPI.Request:
        """Nonblocking send and receive in one buffer."""
        if _replaced_by_us(buf):
            return _start_exchange(self, kinds.ISENDRECV_REPLACE, buf, dest, sendtag, buf, source, recvtag)
        if type(buf) is Strided and threads.possible():
            # Intel MPI delivers garbage for a datatype with gaps.
            view, copy = describe(buf, True), bytearray(buf.origin.nbytes)
            copy_parts(_private_self(), describe(copy, True), view)
            return _start_exchange(self, kinds.ISENDRECV_REPLACE, copy, dest, sendtag, buf, source, recvtag)
        spec = _for_replacing("Isendrecv_replace", buf, dest, source)
        return _isendrecv_replace(self, spec, dest, sendtag, source, recvtag)


for _message in kinds.ONE_WAY:
    setattr(PointToPoint, _message.label, _one_way(_message))


def matched_recv(native: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(native)
    def recv(self: MPI.Message, buf: Any, status: MPI.Status | None = None) -> None:
        if self == MPI.MESSAGE_NO_PROC or not on_device(buf):
            native(self, buf if self == MPI.MESSAGE_NO_PROC else for_mpi4py(buf, True), status)
            return
        post = functools.partial(native, self)
        count_fallback(kinds.MRECV.label, "direct", PROBED, trouble=False)
        messages.run(process_defaults(), kinds.MRECV, None, describe(buf, True), lambda _, *rest: post(*rest), status)

    return recv


def matched_irecv(native: Callable[..., MPI.Request]) -> Callable[..., MPI.Request]:
    @functools.wraps(native)
    def irecv(self: MPI.Message, buf: Any) -> MPI.Request:
        if self == MPI.MESSAGE_NO_PROC or not on_device(buf):
            return native(self, buf if self == MPI.MESSAGE_NO_PROC else for_mpi4py(buf, True))
        _require_threads(kinds.IMRECV.label, buffer := describe(buf, True))
        post = functools.partial(native, self)
        count_fallback(kinds.IMRECV.label, "direct", PROBED, trouble=False)
        task = messages.start(process_defaults(), kinds.IMRECV, None, buffer, None, post, array_of(buf))
        return requests.started(task, None)

    return irecv
