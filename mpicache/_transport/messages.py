"""Point to point. A device buffer goes through a mirror as one ordinary message, so MPI's ordering, wildcards and
Probe hold, and the other end needs nothing of ours."""

import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .._buffers import Buffer
from .._stats import count_call
from .call import mark_producers, wait_for_producers
from .context import Local
from .mirror import Staging
from .operations import Watched


def run(
    local: Local,
    label: str,
    send: Buffer | None,
    recv: Buffer | None,
    post: Callable[[Any, Any, MPI.Status | None], None],
    status: MPI.Status | None = None,
) -> None:
    """`post` makes the library's blocking call, given a spec for each buffer and a status."""
    staging = Staging(local, label, send, recv)
    try:
        wait_for_producers(send, recv, local.settings.sync_device)
        if send:
            staging.fill()
        if recv and status is None:
            status = MPI.Status()
        post(staging.send and staging.send.spec(), staging.recv and staging.recv.spec(), status)
        _deliver(label, staging, status)
    finally:
        staging.close()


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
    staging = Staging(local, label, send, recv)
    requests: list[MPI.Request] = []
    try:
        wait_for_producers(send, None, local.settings.sync_device)
        ready = mark_producers(None, recv, local.settings.sync_device)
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
    deliver = functools.partial(_deliver, label, staging)
    return Watched(requests, deliver, staging.close, ready, cancellable=True).watch(keep)


def _deliver(label: str, staging: Staging, status: MPI.Status | None) -> None:
    send, recv = staging.send, staging.recv
    received = 0
    if recv and status is not None:
        received = status.Get_elements(MPI.BYTE)
        # MPICH over UCX can give the full length of a message that did not fit, and no error.
        if received > recv.nbytes:
            raise MPI.Exception(MPI.ERR_TRUNCATE)
        staging.flush(received)
    count_call(label, "staged", received + (send.nbytes if send else 0))
