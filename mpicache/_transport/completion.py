"""A real persistent request for a persistent collective that a thread of ours finishes.

It is a receive from this rank itself, whose message is sent when a run ends. So its handle stays the same, and any copy
of it can be waited for, also by C code.
"""

import functools
import itertools
import traceback
from collections.abc import Callable

from mpi4py import MPI

from .. import _world
from .operations import Operation

_start, _free = MPI.Prequest.Start, MPI.Request.Free
_new_tags = itertools.count()
_free_tags: list[int] = []


@functools.cache
def _channel() -> MPI.Intracomm:
    comm = MPI.Intracomm(MPI.Intracomm(_world.comm_self()).Split())
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    return comm


class Completion:
    """A run that fails sends more than there is room for, so that every wait raises. The library may then free the
    request."""

    def __init__(self) -> None:
        self._tag = _free_tags.pop() if _free_tags else next(_new_tags)
        self.request = _channel().Recv_init(bytearray(1), 0, self._tag)
        self.has_failed = False
        self.is_awaited = False
        """A caller is about to raise the run's error itself."""

    def follow(self, operation: Operation, on_failure: Callable[[], object]) -> None:
        _start(self.request)
        operation.ignore()
        operation.then(functools.partial(self._send, on_failure))

    def free(self) -> None:
        if not self.has_failed:
            _free(self.request)
            _free_tags.append(self._tag)

    def _send(self, on_failure: Callable[[], object], operation: Operation) -> None:
        if (error := operation.error) is not None and not self.is_awaited:
            self.has_failed = True
            on_failure()
            traceback.print_exception(error)
        _channel().Send(bytes(2 * self.has_failed), 0, self._tag)
