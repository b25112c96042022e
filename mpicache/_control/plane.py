"""The control plane: how the ranks of one communicator agree. Transports see nothing of what is behind it."""

import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from mpi4py import MPI

from .._diagnostics.wording import name_ranks
from .._errors import CollectiveError, Error, error_text
from .monitor import Monitor

_T = TypeVar("_T")
_Holders = dict[str, tuple[list[int], int]]
_RANKS_NAMED = 32


class RankError(NamedTuple):
    """One rank's error, as the other ranks hear of it."""

    rank: int
    text: str
    kind: type[Exception]
    """Its nearest class that is ours or built in, as a rank may lack the library that raised it."""

    @classmethod
    def of(cls, rank: int, error: Exception | str) -> "RankError":
        if isinstance(error, str):
            return cls(rank, error, Error)
        known = (kind for kind in type(error).__mro__ if kind.__module__ in ("builtins", Error.__module__))
        return cls(rank, error_text(error), next(known))

    def __str__(self) -> str:
        return f"rank {self.rank}: {self.text}"


class Attempt:
    """A context that keeps the first exception for the next barrier: until then the other ranks need this one."""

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


class ControlPlane(ABC):
    """Small messages among the ranks of one communicator. Every method is collective, and waits through `monitor`.

    The `allgather` methods bring something from every rank, so they are for one node. The others take a number of
    messages that grows with the logarithm of the size, unless the ranks are known to be on one node.
    """

    def __init__(self, comm: MPI.Intracomm, monitor: Monitor) -> None:
        self.comm = comm
        """A private communicator of the same ranks, for the data that transports give to the MPI library."""
        self.rank: int = comm.rank
        self.size: int = comm.size
        self.monitor = monitor
        self.one_node = False
        """Set-up finds out."""

    @abstractmethod
    def allgather(self, data: bytes) -> bytes:
        """Everyone's `data`, joined in rank order. All must give the same length."""

    @abstractmethod
    def allgather_among(self, ranks: Sequence[int], value: _T) -> list[_T]:
        """The values of some ranks, which all name the same ones."""

    @abstractmethod
    def send(self, value: object, rank: int, tag: int) -> MPI.Request:
        """Start a message to one rank. Unlike the other methods, this and `receive` are not collective."""

    @abstractmethod
    def receive(self, rank: int, tag: int) -> tuple[int, Any]:
        """The sender and the value of a message. `rank` may be MPI.ANY_SOURCE."""

    @abstractmethod
    def allreduce(self, value: _T, join: Callable[[_T, _T], _T]) -> _T:
        """Everyone's `value`, joined in rank order."""

    @abstractmethod
    def sum_words(self, words: Sequence[int]) -> list[int]:
        """The sums of everyone's 64-bit words, which wrap."""

    @abstractmethod
    def or_bits(self, bits: bytes) -> bytes:
        """The bitwise OR of everyone's."""

    @abstractmethod
    def alltoall(self, numbers: Sequence[int]) -> list[int]:
        """Each rank's number for this one."""

    @abstractmethod
    def any(self, flag: bool) -> bool:
        """A barrier that tells whether any rank's flag is set."""

    @abstractmethod
    def post(self, data: bytes | Sequence[int]) -> MPI.Request:
        """Meet the others' `allgather` of bytes or `sum_words`, without waiting for the answer."""

    @abstractmethod
    def poll_until(self, done: Callable[[], bool]) -> RankError | None:
        """`first_error`, after polling for work that is not the plane's. If `done` raises on one rank, all stop."""

    @abstractmethod
    def split(self, color: int | None, key: int) -> "ControlPlane | None":
        """A plane, with the same monitor, for the ranks that give the same color."""

    @abstractmethod
    def close(self) -> None: ...

    def abort(self, error: BaseException) -> None:
        """Leave a call half way. This is not collective: the others raise in their next wait."""
        self.monitor.abort(error)

    def first_error(self, error: Exception | str | None = None) -> RankError | None:
        """A barrier that returns the error, or the objection, of the lowest rank that has one."""
        return self._lowest(error) if self.any(error is not None) else None

    def barrier(self, error: Exception | None = None) -> None:
        """A barrier after work that cannot be undone. If any rank has an error, all raise CollectiveError."""
        if error is not None and self.monitor.failure:
            raise error
        if self.any(error is not None):
            raise CollectiveError(f"the collective failed on {self._lowest(error)}") from error

    def allgather_objects(self, value: _T) -> list[_T]:
        data = pickle.dumps(value)
        width = max(memoryview(self.allgather(len(data).to_bytes(4, sys.byteorder))).cast("I"))
        gathered = self.allgather(data.ljust(width, b"\0"))
        return [pickle.loads(gathered[start : start + width]) for start in range(0, len(gathered), width)]

    def collect(self, value: _T) -> dict[int, _T]:
        """The values by rank. On several nodes each stands only once, under the first rank that has it."""
        if self.one_node:
            return dict(enumerate(self.allgather_objects(value)))
        firsts = self.allreduce({pickle.dumps(value): self.rank}, lambda lower, higher: higher | lower)
        return {firsts[data]: pickle.loads(data) for data in sorted(firsts, key=firsts.__getitem__)}

    def who_has(self, value: str) -> dict[str, str]:
        """For each of the ranks' values, which ranks have it, in words."""

        def join(lower: _Holders, higher: _Holders) -> _Holders:
            for text, (ranks, count) in higher.items():
                before, counted = lower.get(text, ([], 0))
                lower[text] = (before + ranks)[:_RANKS_NAMED], counted + count
            return lower

        holders = self.allreduce({value: ([self.rank], 1)}, join)
        return {text: name_ranks(ranks, count - len(ranks)) for text, (ranks, count) in holders.items()}

    def _lowest(self, error: Exception | str | None) -> RankError | None:
        return self.allreduce(None if error is None else RankError.of(self.rank, error), lambda low, high: low or high)
