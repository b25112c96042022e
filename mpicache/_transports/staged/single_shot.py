"""A collective handed to the MPI library in one piece, with mirrors for its device buffers.

It needs no exchange and no set-up, so it meets ranks that went straight to the library, on any communicator.
"""

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from ..._calls.call import ELEMENTWISE, Call, wait_for_producers
from ..._control.plane import Attempt, Team
from ..._diagnostics.counters import count_call
from ..._engine.tasks import Watched
from ..._errors import MismatchError, OutOfMemoryError, error_text
from .. import library
from ..bounce import Staging
from ..context import Local


class Whole:
    def __init__(self, local: Local, comm: MPI.Comm, call: Call, blocks: bool = False) -> None:
        self._comm, self._call = comm, call
        self._whole_device, self._reproducible = local.settings.sync_device, local.settings.reproducible
        self._staging = staging = Staging(local, call.label, call.send, call.recv, keep_layout=call.op is not None)
        self._asks = blocks and library.may_skip_encoding(comm, call)
        try:
            if not self._asks:
                self._invocation = library.invocation(comm, call, staging.send, staging.recv, self._reproducible)
        except BaseException:
            self.close()
            raise

    @property
    def has_an_end(self) -> bool:
        """Whether anything remains to be done once the library has finished."""
        return not self._call.device.is_host or self._invocation.has_an_end

    def post(self, form: Callable[[str], str], *more: Any) -> Any:
        """Call mpi4py's method. `form` gives its name from that of the blocking form."""
        return library.method(form(self._invocation.method))(self._comm, *self._invocation.arguments, *more)

    def wait_for_producers(self) -> None:
        wait_for_producers(self._call.send, self._call.recv, self._whole_device)

    def fill(self) -> None:
        call = self._call
        # A block from MPI.PROC_NULL, or one with too large a count, is not written in full.
        self._staging.fill(recv_too=call.op is None and call.method not in ELEMENTWISE)

    def block(self) -> None:
        """The blocking form, between `fill` and `flush`."""
        if self._asks:
            send, recv = self._staging.send, self._staging.recv
            self._invocation = library.blocking_invocation(self._comm, self._call, send, recv, self._reproducible)
        library.run(self._comm, self._invocation)

    def flush(self) -> None:
        self._staging.flush(self._call.receives)

    def begin(self) -> None:
        """Before each start of a request, as `end` follows it."""
        self.fill()
        self._invocation.before()

    def end(self, status: MPI.Status | None = None) -> None:
        self._invocation.after()
        self.flush()

    def close(self) -> None:
        self._staging.close()


def transport(call: Call) -> str:
    return "native" if call.device.is_host and not (call.nbytes and library.widens(call.reduction)) else "staged"


def run(local: Local, comm: MPI.Comm, call: Call, team: Team | None = None) -> None:
    """The producers must have finished. With a `team`, all ranks raise if one cannot take part."""
    try:
        whole = Whole(local, comm, call, blocks=True)
    except Exception as error:
        if team:
            team.agree(error_text(error))
        raise
    try:
        if team is None:
            whole.fill()
            whole.block()
            whole.flush()
            return
        with Attempt() as attempt:
            whole.fill()
        if problem := team.agree(attempt.problem):
            raise _not_staged(problem) from attempt.error
        whole.block()
        team.perform([whole.flush])
    finally:
        whole.close()


def _not_staged(problem: str) -> Exception:
    kind = OutOfMemoryError if "MemoryError" in problem else MismatchError
    return kind(f"the call cannot be staged on {problem}")


def meet_request(local: Local, team: Team, call: Call) -> None:
    """`run` in the nonblocking form, which is the only one that matches another rank's `start`."""
    whole = Whole(local, team.private, call)
    try:
        whole.begin()
        team.monitor.wait(whole.post(library.nonblocking_name).Test)
        whole.end()
    finally:
        # The library still has the mirrors of an abandoned call.
        if not team.monitor.failure:
            whole.close()


def start(
    local: Local, comm: MPI.Comm, call: Call, keep: object, announce: Callable[[], MPI.Request] | None = None
) -> MPI.Request | Watched:
    """Posted at once, as the order of posting is what matches collectives. So it waits for this rank's kernels.

    `announce` posts another collective just before it.
    """
    whole = Whole(local, comm, call)
    try:
        whole.wait_for_producers()
        whole.begin()
        earlier = [announce()] if announce else []
        request: MPI.Request = whole.post(library.nonblocking_name)
    except BaseException:
        whole.close()
        raise
    count_call(call.label, transport(call), call.nbytes)
    if not (whole.has_an_end or earlier):
        return request
    return Watched([request, *earlier], whole.end, whole.close).watch(keep)
