"""Point to point. A device buffer goes as one ordinary message, through a mirror or to a CUDA-aware library. So MPI's
ordering, wildcards and Probe hold, and the other end needs nothing of ours."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .._calls import Buffer
from .._calls.call import mark_producers, wait_for_producers
from .._diagnostics.counters import count_call, count_fallback
from .._memory.cache import BucketCache
from .._transports import aware
from .._transports.bounce import Staging
from .._transports.context import Local
from .tasks import Watched

_at, _recv = MPI.buffer.fromaddress, MPI.Comm.Recv


def run(
    local: Local,
    label: str,
    send: Buffer | None,
    recv: Buffer | None,
    post: Callable[[Any, Any, MPI.Status | None], None],
    status: MPI.Status | None = None,
) -> None:
    """`post` makes the library's blocking call, given a spec for each buffer and a status."""
    bare = _for_aware_library(local, label, send, recv)
    staging = Staging(local, label, send, recv, as_they_are=bare)
    try:
        wait_for_producers(send, recv, local.settings.sync_device)
        if send:
            staging.fill()
        if recv and status is None:
            status = MPI.Status()
        post(staging.send and staging.send.spec(), staging.recv and staging.recv.spec(), status)
        _deliver(label, staging, bare, status)
    finally:
        staging.close()


def send(
    local: Local, label: str, buffer: Buffer, post: Callable[..., None], comm: MPI.Comm, dest: int, tag: int
) -> None:
    """`run`, cut down for one run of bytes: a mirror's ten microseconds are a fifth of a small message's time."""
    cache, block = _pinned(local, buffer)
    if not block:
        run(local, label, buffer, None, lambda spec, *_: post(comm, spec, dest, tag))
        return
    stream = buffer.device.stream
    try:
        buffer.device.wait(None if local.settings.sync_device else buffer.stream)
        stream.copy(block, buffer.address, buffer.nbytes)
        spec = [_at(block, 0), buffer.count, buffer.element.datatype]
        stream.synchronize()
        post(comm, spec, dest, tag)
    except BaseException:
        cache.free(block, stream)
        raise
    cache.free(block)
    count_call(label, "staged", buffer.nbytes)


def recv(local: Local, buffer: Buffer, comm: MPI.Comm, source: int, tag: int, status: MPI.Status | None) -> None:
    """Likewise."""
    cache, block = _pinned(local, buffer)
    if not block:
        run(local, "Recv", None, buffer, lambda _, spec, status: _recv(comm, spec, source, tag, status), status)
        return
    stream, status = buffer.device.stream, MPI.Status() if status is None else status
    try:
        buffer.device.wait(None if local.settings.sync_device else buffer.stream)
        _recv(comm, [_at(block, 0), buffer.count, buffer.element.datatype], source, tag, status)
        stream.upload(buffer.address, block, received := _received(status, buffer))
        count_call("Recv", "staged", received)
        stream.synchronize()
    except BaseException:
        cache.free(block, stream)
        raise
    cache.free(block)


def _pinned(local: Local, buffer: Buffer) -> tuple[BucketCache, int]:
    """The block is 0 if the buffer needs `run`, which also knows what to do when there is no memory."""
    cache = local.pools.of(buffer.device.staging)
    simple = buffer.element.plain and buffer.nbytes and not aware.suits_message(local.settings, buffer)
    try:
        return cache, cache.allocate(buffer.nbytes) if simple else 0
    except MemoryError:
        return cache, 0


def _for_aware_library(local: Local, label: str, *buffers: Buffer | None) -> list[Buffer]:
    """The device buffers that need no mirror."""
    # For these the library would copy to the host itself.
    if "bsend" in label.lower() or label.endswith("_replace"):
        return []
    bare = []
    for buffer in buffers:
        if buffer and aware.suits_message(local.settings, buffer):
            if reason := aware.message_refusal(buffer):
                count_fallback(label, "aware", reason, trouble=False)
            else:
                bare.append(buffer)
    return bare


def start(
    local: Local,
    label: str,
    send: Buffer | None,
    recv: Buffer | None,
    post_send: Callable[[Any], MPI.Request] | None,
    post_recv: Callable[[Any], MPI.Request] | None,
    keep: object,
) -> Watched:
    """A send must be posted in its order, so it waits for this rank's kernels now. A receive waits for them later."""
    wait_for_producers(send, None, local.settings.sync_device)
    ready = mark_producers(None, recv, local.settings.sync_device)
    bare = _for_aware_library(local, label, send, recv)
    if recv in bare and not all(event.done for event in ready):
        count_fallback(label, "aware", "earlier work on the GPU may still use the receive buffer", trouble=False)
        bare.remove(recv)
    staging = Staging(local, label, send, recv, as_they_are=bare)
    requests: list[MPI.Request] = []
    try:
        staging.fill()
        for post, buffer in (post_recv, staging.recv), (post_send, staging.send):
            if post:
                requests.append(post(buffer and buffer.spec()))
    except BaseException:
        for request in requests:
            request.Cancel()
            request.Wait()
        staging.close()
        raise
    deliver = functools.partial(_deliver, label, staging, bare)
    return Watched(requests, deliver, staging.close, ready, cancellable=True).watch(keep)


class Persistent:
    """The library's persistent send or receive, on a mirror. As the library's, it may outlive its communicator."""

    def __init__(
        self, local: Local, label: str, send: Buffer | None, recv: Buffer | None, init: Callable[[Any], MPI.Prequest]
    ) -> None:
        self._send, self._recv = send, recv
        bare = _for_aware_library(local, label, send, recv)
        staging = self._staging = Staging(local, label, send, recv, as_they_are=bare)
        try:
            self._request = init((staging.send and staging.send.spec()) or (staging.recv and staging.recv.spec()))
        except BaseException:
            staging.close()
            raise
        self._deliver = functools.partial(_deliver, label, staging, bare)
        weakref.finalize(self, _release, self._request, staging).atexit = False

    def start(self, keep: object) -> Watched:
        # The stream that was current when it was made says nothing about now.
        wait_for_producers(self._send, self._recv, whole_device=True)
        self._staging.fill()
        self._request.Start()
        return Watched([self._request], self._deliver, cancellable=True).watch((self, keep))

    def free(self) -> None:
        """A message may be freed while it is under way, so all goes with the last reference."""


def _release(request: MPI.Prequest, staging: Staging) -> None:
    request.free()
    staging.close()


def _deliver(label: str, staging: Staging, bare: list[Buffer], status: MPI.Status | None) -> None:
    received = _received(status, staging.recv) if staging.recv and status is not None else 0
    staging.flush(received)
    count_call(label, "aware" if bare else "staged", received + (staging.send.nbytes if staging.send else 0))


def _received(status: MPI.Status, buffer: Buffer) -> int:
    nbytes = status.Get_elements(MPI.BYTE)
    # MPICH over UCX can give the full length of a message that did not fit, and no error.
    if nbytes > buffer.nbytes:
        raise MPI.Exception(MPI.ERR_TRUNCATE)
    return nbytes
