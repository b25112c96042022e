"""A real persistent request for a persistent collective that a thread of ours finishes.

It is a receive from this rank itself, whose message is sent when a run ends. So its handle stays the same, and any copy
of it can be waited for, also by C code.
"""

import functools
import itertools
from collections.abc import Callable

from mpi4py import MPI

from .._errors import error_text
from .._runtime import world
from .._runtime.log import ERROR, log
from .task import Task

_start, _free = MPI.Prequest.Start, MPI.Request.Free
_channel = functools.cache(world.private_self)
_new_tags = itertools.count()
_free_tags: list[int] = []
failed: dict[int, BaseException] = {}
"""By their handles, the requests whose last run has an error that no wait has raised yet."""
when_used: list[Callable[[], None]] = []
"""Called before one is made, as from then on any wait may have such an error to raise."""


class Completion:
    """The receive that stands for one persistent collective.

    It cannot carry an error: Open MPI does not report a message to oneself that is too long, and may crash on it.
    """

    def __init__(self) -> None:
        for action in when_used:
            action()
        self._tag = _free_tags.pop() if _free_tags else next(_new_tags)
        self.request = _channel().Recv_init(bytearray(), 0, self._tag)

    def follow(self, task: Task) -> None:
        _start(self.request)
        task.ignore()
        task.then(self._send)

    def free(self) -> None:
        failed.pop(self.request.handle, None)
        _free(self.request)
        _free_tags.append(self._tag)

    def _send(self, task: Task) -> None:
        if task.error is not None:
            failed[self.request.handle] = task.error
            log(ERROR, f"a persistent request has failed: {error_text(task.error)}")
        _channel().Send(b"", 0, self._tag)
