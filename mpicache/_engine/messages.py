"""The messages that no channel takes. A device buffer goes as one ordinary message of mpi4py's, through a bounce buffer
or to a CUDA-aware library."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .._calls.buffer import Buffer
from .._calls.kinds import Message
from .._diagnostics.counters import count_call, count_fallback
from .._runtime import threads
from .._transports import aware
from .._transports.bounce import Staging, received_bytes
from .._transports.context import Local
from . import producers
from .polling import PolledTask


def run(
    local: Local,
    message: Message,
    send: Buffer | None,
    recv: Buffer | None,
    post: Callable[[Any, Any, MPI.Status | None], None],
    status: MPI.Status | None = None,
) -> None:
    """A blocking call. `post` makes the library's, given a spec for each buffer and a status."""
    bare = _for_aware_library(local, message, send, recv)
    staging = Staging(local, message.label, send, recv, as_they_are=bare)
    try:
        producers.wait_for(send, recv, local.settings.sync_device)
        if send:
            staging.fill()
        if recv and status is None:
            status = MPI.Status()
        post(staging.send and staging.send.spec(), staging.recv and staging.recv.spec(), status)
        _deliver(message, staging, bare, status)
    finally:
        staging.close()


def _for_aware_library(local: Local, message: Message, *buffers: Buffer | None) -> list[Buffer]:
    """The device buffers that need no bounce buffer."""
    if message.is_copied:
        return []
    bare = []
    for buffer in buffers:
        if buffer and aware.suits_message(local.settings, buffer):
            # A library moves a message on in any of its calls, on whichever GPU is current then.
            if (
                reason := aware.refusal([buffer])
                if buffer.device.is_current()
                else "the array is not on the current GPU"
            ):
                count_fallback(message.label, "aware", reason, trouble=False)
            else:
                threads.library_gpu = buffer.device
                bare.append(buffer)
    return bare


def start(
    local: Local,
    message: Message,
    send: Buffer | None,
    recv: Buffer | None,
    post_send: Callable[[Any], MPI.Request] | None,
    post_recv: Callable[[Any], MPI.Request] | None,
    keep: object,
) -> PolledTask:
    """A nonblocking call. A send must be posted in its order, so it waits for its producers now; a receive, later."""
    producers.wait_for(send, None, local.settings.sync_device)
    ready = producers.mark(None, recv, local.settings.sync_device)
    bare = _for_aware_library(local, message, send, recv)
    if recv in bare and not all(event.done for event in ready):
        count_fallback(
            message.label, "aware", "earlier work on the GPU may still use the receive buffer", trouble=False
        )
        bare.remove(recv)
    staging = Staging(local, message.label, send, recv, as_they_are=bare)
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
    deliver = functools.partial(_deliver, message, staging, bare)
    return PolledTask(requests, deliver, staging.close, ready, cancellable=True).watch(keep)


class Persistent:
    """The library's persistent send or receive, on a bounce buffer. It may outlive its communicator."""

    runs_tasks = is_recorded = False

    def __init__(
        self,
        local: Local,
        message: Message,
        send: Buffer | None,
        recv: Buffer | None,
        init: Callable[[Any], MPI.Prequest],
    ) -> None:
        self._send, self._recv = send, recv
        bare = _for_aware_library(local, message, send, recv)
        staging = self._staging = Staging(local, message.label, send, recv, as_they_are=bare)
        try:
            self._request = init((staging.send and staging.send.spec()) or (staging.recv and staging.recv.spec()))
        except BaseException:
            staging.close()
            raise
        self._deliver = functools.partial(_deliver, message, staging, bare)
        weakref.finalize(self, _release, self._request, staging).atexit = False

    def start(self, keep: object) -> PolledTask:
        # The stream that was current when it was made says nothing about now.
        producers.wait_for(self._send, self._recv, whole_device=True)
        self._staging.fill()
        self._request.Start()
        return PolledTask([self._request], self._deliver, cancellable=True).watch((self, keep))

    def free(self) -> None:
        """A message may be freed while it is under way, so all goes with the last reference."""


def _release(request: MPI.Prequest, staging: Staging) -> None:
    request.free()
    staging.close()


def _deliver(message: Message, staging: Staging, bare: list[Buffer], status: MPI.Status | None) -> None:
    received = received_bytes(status, staging.recv) if staging.recv and status is not None else 0
    staging.flush(received)
    count_call(message.label, "aware" if bare else "staged", received + (staging.send.nbytes if staging.send else 0))
