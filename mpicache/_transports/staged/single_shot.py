"""A collective handed to the MPI library in one piece, with bounce buffers for its device arrays.

It needs no exchange and no set-up, so it meets ranks that went straight to the library, on any communicator.
"""

import contextlib
from typing import Any

from mpi4py import MPI

from ..._calls.call import Call
from ..._calls.kinds import NONBLOCKING, Form
from ..._control.plane import Attempt
from ..._errors import MismatchError, OutOfMemoryError
from .. import library
from ..bounce import Staging
from ..context import Context, Local
from ..pipeline import perform


class SingleShot:
    """One call of the library's, in any form, with the copies before and after it. The producers must have finished."""

    def __init__(self, local: Local, comm: MPI.Comm, call: Call, blocking: bool = False) -> None:
        self._comm, self._call, self._reproducible = comm, call, local.settings.reproducible
        self._staging = staging = Staging(local, call.label, call.send, call.recv, keep_layout=call.op is not None)
        self.close = staging.close
        self._asks = blocking and library.may_skip_encoding(comm, call)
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

    def fill(self) -> None:
        # A block from MPI.PROC_NULL, or one with too large a count, is not written in full.
        self._staging.fill(recv_too=not (self._call.kind.reduces or self._call.kind.elementwise))

    def block(self) -> None:
        """Make the blocking call, between `fill` and `flush`."""
        if self._asks:
            send, recv = self._staging.send, self._staging.recv
            self._invocation = library.blocking_invocation(self._comm, self._call, send, recv, self._reproducible)
        library.run(self._comm, self._invocation)

    def flush(self) -> None:
        self._staging.flush(self._call.receives)

    def post(self, form: Form, *more: Any) -> Any:
        """Make the library's request. Each start of it goes between `begin` and `end`."""
        return library.method_for(self._invocation.kind, form)(self._comm, *self._invocation.arguments, *more)

    def begin(self) -> None:
        self.fill()
        self._invocation.before()

    def end(self, status: MPI.Status | None = None) -> None:
        self._invocation.after()
        self.flush()


def transport(call: Call) -> str:
    """The name under which a call that goes this way is counted."""
    return "native" if call.device.is_host and not (call.nbytes and library.widens(call.reduction)) else "staged"


def run(local: Local, comm: MPI.Comm, call: Call) -> None:
    """The blocking form. A failure on this rank does not reach the others."""
    if call.device.is_host and not local.settings.reproducible:
        library.run_native(comm, call)
        return
    shot = SingleShot(local, comm, call, blocking=True)
    try:
        shot.fill()
        shot.block()
        shot.flush()
    finally:
        shot.close()


def run_together(context: Context, call: Call) -> None:
    """The blocking form after an exchange. All ranks raise if one cannot take part."""
    control, shot = context.control, None
    with contextlib.ExitStack() as stack:
        with Attempt() as attempt:
            shot = SingleShot(context, control.comm, call, blocking=True)
            stack.callback(shot.close)
            shot.fill()
        problem = control.first_error(attempt.error)
        if shot is None:
            assert attempt.error
            raise attempt.error
        if problem:
            kind = OutOfMemoryError if issubclass(problem.kind, MemoryError) else MismatchError
            raise kind(f"the call cannot be staged on {problem}") from attempt.error
        shot.block()
        perform(control, [shot.flush])


def meet_request(context: Context, call: Call) -> None:
    """`run` in the nonblocking form, which is the only one that matches the request of a rank with no thread."""
    monitor = context.control.monitor
    shot = monitor.own(SingleShot(context, context.control.comm, call))
    try:
        shot.begin()
        monitor.wait(monitor.own(shot.post(NONBLOCKING)).Test)
        shot.end()
    finally:
        # The library still has the bounce buffers of an aborted call.
        if not monitor.failure:
            shot.close()
