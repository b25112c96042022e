"""A real persistent request for a persistent collective that a thread of ours finishes.

It is a receive from this rank itself, whose message is sent when a run ends. So its handle stays the same, and any copy
of it can be waited for, also by C code.
"""

import functools
import itertools

from mpi4py import MPI

from .._errors import error_text
from .._runtime import world
from .._runtime.log import ERROR, log
from .tasks import Operation

_start, _free = MPI.Prequest.Start, MPI.Request.Free
_channel = functools.cache(world.private_self)
_new_tags = itertools.count()
_free_tags: list[int] = []
failed: dict[int, BaseException] = {}
"""By their handles, the requests whose last run has an error that no wait has raised yet."""


class Completion:
    """It cannot carry an error: Open MPI does not report a message to oneself that is too long, and may crash on it."""

    def __init__(self) -> None:
        self._tag = _free_tags.pop() if _free_tags else next(_new_tags)
        self.request = _channel().Recv_init(bytearray(), 0, self._tag)

    def follow(self, operation: Operation) -> None:
        _start(self.request)
        operation.ignore()
        operation.then(self._send)

    def free(self) -> None:
        failed.pop(self.request.handle, None)
        _free(self.request)
        _free_tags.append(self._tag)

    def _send(self, operation: Operation) -> None:
        if operation.error is not None:
            failed[self.request.handle] = operation.error
            log(ERROR, f"a persistent request has failed: {error_text(operation.error)}")
        _channel().Send(b"", 0, self._tag)
