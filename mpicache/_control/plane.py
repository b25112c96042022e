"""The ranks of one communicator, and the control messages between them."""

import hashlib
import operator
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from .._diagnostics.wording import name_ranks
from .._errors import CollectiveError, error_text
from .._runtime.shutdown import outlive_python
from .._runtime.threads import Recalled
from .monitor import Monitor

_T = TypeVar("_T")
_Holders = dict[str, tuple[list[int], int]]
_Posted = tuple[MPI.Request, Any, object]
"""A request, its receive buffer and its send buffer."""
_RANKS_NAMED = 32
_FAILED = "the collective failed on "
_TAG, _ALARM = 0, 1  # Parcels take the highest.


class Attempt:
    """As a context it keeps the first failure for `Team.confirm`: until then the other ranks need this one."""

    __slots__ = ("error",)

    def __init__(self) -> None:
        self.error: Exception | None = None

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.error = self.error or error
            return True
        return False

    @property
    def problem(self) -> str | None:
        return None if self.error is None else error_text(self.error)


class _Holding(MPI.Request):
    """A request that keeps its buffers alive, which mpi4py's own does not for a collective."""

    _buffers: tuple[object, ...]

    @classmethod
    def of(cls, request: MPI.Request, *buffers: object) -> "_Holding":
        holding = cls(request)
        holding._buffers = buffers
        return holding


class Team:
    """Every method is collective. The traffic is on a private communicator, which no user's receive can match.

    `exchange` and `share` bring something from every rank, so they are for a team on one node. The others take a
    number of messages that grows with the logarithm of the size, unless the team is known to be on one node.
    """

    def __init__(self, comm: MPI.Intracomm, monitor: Monitor, is_helper: bool = False) -> None:
        """A helper's communicator is private already, and is freed with the team."""
        self.comm = MPI.Intracomm(comm)
        """The user's communicator, unwrapped: small calls must meet those of ranks that went straight to MPI."""
        self.rank: int = comm.rank
        self.size: int = comm.size
        self.monitor = monitor
        self._wait, self._is_helper = monitor.wait, is_helper
        self.private = self.comm if is_helper else self._make_private()
        """Also for the library's part in a call that follows an exchange, which may run in a thread of ours."""
        self.one_node = False
        """Set-up finds out."""
        self._recalled: _Posted | None = None
        self._all_well = bytes(self.size)
        self._verdicts = bytearray(self.size)

    def exchange(self, data: bytes) -> bytes:
        """Everyone's `data`, joined in rank order. All must give the same length."""
        if self.monitor.failure:
            raise self.monitor.refusal()
        # Persistent messages are no faster on Open MPI 4.1, and slower from 4 ranks.
        gathered = bytearray(len(data) * self.size)
        return bytes(self._finish(self._recalled or (self.private.Iallgather(data, gathered), gathered, data)))

    def digest(self, data: bytes, *flags: int) -> tuple[bytes, list[int]]:
        """A hash of everyone's `data` with their ranks, and the sum of each flag."""
        hashed = hashlib.blake2b(self.rank.to_bytes(4, "little") + data, digest_size=16).digest()
        words = np.array([*memoryview(hashed).cast("Q"), *flags], np.uint64)
        words = self._reduce(words, MPI.SUM)
        return words[:2].tobytes(), words[2:].tolist()

    def post_exchange(self, data: bytes) -> MPI.Request:
        """Meets the others' `exchange`, for a rank that needs no answer."""
        gathered = bytearray(len(data) * self.size)
        return _Holding.of(self.private.Iallgather(data, gathered), data, gathered)

    def post_digest(self, *flags: int) -> MPI.Request:
        """The same for `digest`."""
        words = np.array([0, 0, *flags], np.uint64)
        return _Holding.of(self.private.Iallreduce(MPI.IN_PLACE, words, MPI.SUM), words)

    def either(self, bits: bytes) -> bytearray:
        """The OR of everyone's."""
        self._reduce(joined := bytearray(bits), MPI.BOR)
        return joined

    def share(self, value: _T) -> list[_T]:
        """Everyone's `value`."""
        data = pickle.dumps(value)
        width = max(memoryview(self.exchange(len(data).to_bytes(4, sys.byteorder))).cast("I"))
        gathered = self.exchange(data.ljust(width, b"\0"))
        return [pickle.loads(gathered[start : start + width]) for start in range(0, len(gathered), width)]

    def share_among(self, ranks: Sequence[int], value: _T) -> list[_T]:
        """The values of some ranks, which all name the same ones."""
        requests = [self._send(value, rank) for rank in ranks]
        values = [self._receive(rank) for rank in ranks]
        self._wait(lambda: MPI.Request.Testall(requests))
        return values

    def merge(self, value: _T, join: Callable[[_T, _T], _T]) -> _T:
        """Everyone's `value`, joined in rank order up a binomial tree."""
        reach = self.rank & -self.rank or self.size
        children = [self.rank + (1 << bit) for bit in range((min(reach, self.size - self.rank) - 1).bit_length())]
        for child in children:
            value = join(value, self._receive(child))
        if self.rank:
            self._wait(self._send(value, self.rank - reach).Test)
            value = self._receive(self.rank - reach)
        requests = [self._send(value, child) for child in reversed(children)]
        self._wait(lambda: MPI.Request.Testall(requests))
        return value

    def survey(self, value: _T) -> dict[int, _T]:
        """The values by rank. On several nodes each stands only once, under the first rank that has it."""
        if self.one_node:
            return dict(enumerate(self.share(value)))
        firsts = self.merge({pickle.dumps(value): self.rank}, lambda lower, higher: higher | lower)
        return {firsts[data]: pickle.loads(data) for data in sorted(firsts, key=firsts.__getitem__)}

    def who_has(self, value: str) -> dict[str, str]:
        """For each of the ranks' values, which ranks have it, in words."""

        def join(lower: _Holders, higher: _Holders) -> _Holders:
            for text, (ranks, count) in higher.items():
                before, counted = lower.get(text, ([], 0))
                lower[text] = (before + ranks)[:_RANKS_NAMED], counted + count
            return lower

        holders = self.merge({value: ([self.rank], 1)}, join)
        return {text: name_ranks(ranks, count - len(ranks)) for text, (ranks, count) in holders.items()}

    def agree(self, problem: str | None = None) -> str | None:
        """A barrier that returns the first problem that any rank has."""
        if self.monitor.failure:
            raise self.monitor.refusal()
        if self.one_node:
            self._wait(self.private.Iallgather(b"\0" if problem is None else b"\1", self._verdicts).Test)
            if self._verdicts == self._all_well:
                return None
        elif not self.either(b"\0" if problem is None else b"\1")[0]:
            return None
        return self.merge(None if problem is None else f"rank {self.rank}: {problem}", lambda one, other: one or other)

    def confirm(self, error: Exception | None) -> None:
        """A barrier after work that cannot be undone. If any rank failed, all raise."""
        if error is None:
            problem = self.agree()
        elif self.monitor.failure:
            raise error
        else:
            problem = self.agree(error_text(error))
        if problem is not None:
            raise CollectiveError(_FAILED + problem) from error

    def perform(self, steps: Iterable[Callable[[], object]]) -> None:
        """This rank's part of such work, then `confirm`."""
        try:
            for step in steps:
                step()
        except Exception as error:
            self.confirm(error)
        else:
            if (problem := self.agree()) is not None:
                raise CollectiveError(_FAILED + problem)

    def watch(self, done: Callable[[], bool]) -> str | None:
        """`agree`, after polling for what MPI knows nothing of. If `done` raises on one rank, all stop polling."""
        attempt = Attempt()

        def ended() -> bool:
            with attempt:
                return done() or self.private.Iprobe(MPI.ANY_SOURCE, _ALARM)
            return True

        self._wait(ended)
        alarms = [self.private.Isend(b"", rank, _ALARM) for rank in range(self.size)] if attempt.error else []
        if first := self.agree(attempt.problem):
            count = self.merge(int(bool(alarms)), operator.add)
            alarms += [self.private.Irecv(bytearray(), MPI.ANY_SOURCE, _ALARM) for _ in range(count)]
            self._wait(lambda: MPI.Request.Testall(alarms))
        return first

    def close(self) -> None:
        may_free = not self.monitor.failure if self._is_helper else self.monitor.disconnect()
        if may_free:
            self.private.Free()

    def _make_private(self) -> MPI.Intracomm:
        if self.monitor.failure:
            raise self.monitor.refusal()
        # Nothing could end a wait inside Split. A rank that came after another had given up passes only one barrier.
        for _ in range(2 if self.monitor.timeout else 0):
            self._wait(self.comm.Ibarrier().Test)
        # Unlike Dup, Split does not run the copy callbacks of the user's attributes.
        self.monitor.connect(private := MPI.Intracomm(self.comm.Split(0, self.rank)))
        return private

    def _finish(self, posted: _Posted) -> Any:
        """Returns the result. If this thread is recalled meanwhile, the same call can be made again."""
        self._recalled = None
        try:
            self._wait(posted[0].Test)
        except Recalled:
            self._recalled = posted
            outlive_python(posted)
            raise
        return posted[1]

    def _reduce(self, words: Any, op: MPI.Op) -> Any:
        if self.monitor.failure:
            raise self.monitor.refusal()
        return self._finish(self._recalled or (self.private.Iallreduce(MPI.IN_PLACE, words, op), words, None))

    def _send(self, value: object, rank: int) -> MPI.Request:
        return self.private.Isend(pickle.dumps(value), rank, _TAG)

    def _receive(self, rank: int) -> Any:
        status = MPI.Status()
        self._wait(lambda: self.private.Iprobe(rank, _TAG, status))
        data = bytearray(status.Get_count())
        self._wait(self.private.Irecv(data, rank, _TAG).Test)
        return pickle.loads(data)
