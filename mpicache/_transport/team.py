"""The ranks of one communicator, and the control messages between them."""

import os
import pickle
import sys
from typing import TypeVar

from mpi4py import MPI

from .._errors import CollectiveError, describe

_T = TypeVar("_T")
POLLS_BEFORE_YIELD = 16


def _wait(request: MPI.Request) -> None:
    """Polling keeps the user's own requests moving; yielding lets ranks outnumber cores."""
    test = request.Test
    polls = 0
    while not test():
        polls += 1
        if polls > POLLS_BEFORE_YIELD:
            os.sched_yield()


class Team:
    """Every method is collective. The traffic is on a private communicator, which no user's receive can match."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = MPI.Intracomm(comm)
        """The user's communicator, unwrapped: small calls must meet those of ranks that went straight to MPI."""
        self.rank: int = comm.rank
        self.size: int = comm.size
        # Unlike Dup, Split does not run the copy callbacks of the user's attributes.
        self.private = MPI.Intracomm(self.comm.Split(0, self.rank))
        """Also for the library's part in a call that follows an exchange, which may run in a thread of ours."""
        self._all_well = bytes(self.size)
        self._verdicts = bytearray(self.size)

    def exchange(self, data: bytes) -> bytes:
        """Everyone's `data`, joined in rank order. All must give the same length."""
        gathered = bytearray(len(data) * self.size)
        _wait(self.private.Iallgather(data, gathered))
        return bytes(gathered)

    def share(self, value: _T) -> list[_T]:
        """Everyone's `value`."""
        data = pickle.dumps(value)
        width = max(memoryview(self.exchange(len(data).to_bytes(4, sys.byteorder))).cast("I"))
        gathered = self.exchange(data.ljust(width, b"\0"))
        return [pickle.loads(gathered[start : start + width]) for start in range(0, len(gathered), width)]

    def agree(self, problem: str | None = None) -> str | None:
        """A barrier that returns the first problem that any rank has."""
        _wait(self.private.Iallgather(b"\0" if problem is None else b"\1", self._verdicts))
        if self._verdicts == self._all_well:
            return None
        return next(f"rank {rank}: {text}" for rank, text in enumerate(self.share(problem)) if text is not None)

    def confirm(self, error: Exception | None) -> None:
        """A barrier after work that cannot be undone. If any rank failed, all raise."""
        problem = self.agree(None if error is None else describe(error))
        if problem is not None:
            raise CollectiveError(f"the collective failed on {problem}") from error

    def on_one_node(self) -> bool:
        node = self.private.Split_type(MPI.COMM_TYPE_SHARED)
        together = node.size == self.size
        node.Free()
        return together

    def close(self) -> None:
        self.private.Free()
