"""The control plane over MPI, on a private communicator that no receive of the program's can match."""

import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from .._runtime.shutdown import outlive_python
from .._runtime.threads import Recalled
from .monitor import Monitor
from .plane import Attempt, ControlPlane, RankError

_T = TypeVar("_T")
_Posted = tuple[MPI.Request, tuple[Any, Any]]
"""A request, with its send and its receive buffer."""
_TAG, _ALARM = 0, 1  # Large pickles take the highest.


class _OwningRequest(MPI.Request):
    """A request that keeps its buffers alive, which mpi4py's own does not for a collective."""

    buffers: object


class MpiControlPlane(ControlPlane):
    """Nonblocking MPI calls, polled. Their buffers belong to the monitor, in case the wait is aborted."""

    def __init__(self, comm: MPI.Intracomm, monitor: Monitor, is_split: bool = False, is_private: bool = False) -> None:
        """Collective. `comm` is the program's, unless it `is_split` from another plane's or `is_private` already."""
        self._wait, self.is_split = monitor.wait, is_split
        if not (is_split or is_private):
            monitor.check()
            # Nothing could end a wait inside Split. A rank that comes after another has given up passes set-up's vote.
            if monitor.timeout:
                self._wait(comm.Ibarrier().Test)
            # Unlike Dup, Split does not run the copy callbacks of the user's attributes.
            monitor.connect(comm := MPI.Intracomm(MPI.Intracomm(comm).Split(0, comm.rank)))
        super().__init__(comm, monitor)
        self._iallgather = comm.Iallgather
        self._recalled: _Posted | None = None
        self._no_flags, self._flags = bytes(self.size), bytearray(self.size)

    def allgather(self, data: bytes) -> bytes:
        # Persistent messages are no faster on Open MPI 4.1, and slower from 4 ranks.
        if self.monitor.failure:
            self.monitor.check()
        self.monitor.last_exchange = buffers = data, bytearray(len(data) * self.size)
        return bytes(self._finish(self._recalled or (self._iallgather(data, buffers[1]), buffers)))

    def allgather_among(self, ranks: Sequence[int], value: _T) -> list[_T]:
        requests = [self.send(value, rank) for rank in ranks]
        values = [self.receive(rank)[1] for rank in ranks]
        self._wait(lambda: MPI.Request.Testall(requests))
        return values

    def send(self, value: object, rank: int, tag: int = _TAG) -> MPI.Request:
        return self.comm.Isend(self.monitor.own(pickle.dumps(value)), rank, tag)

    def receive(self, rank: int, tag: int = _TAG) -> tuple[int, Any]:
        status = MPI.Status()
        self._wait(lambda: self.comm.Iprobe(rank, tag, status))
        data = self.monitor.own(bytearray(status.Get_count()))
        self._wait(self.comm.Irecv(data, status.source, tag).Test)
        return status.source, pickle.loads(data)

    def allreduce(self, value: _T, join: Callable[[_T, _T], _T]) -> _T:
        """Up and down a binomial tree."""
        reach = self.rank & -self.rank or self.size
        children = [self.rank + (1 << bit) for bit in range((min(reach, self.size - self.rank) - 1).bit_length())]
        for child in children:
            value = join(value, self.receive(child)[1])
        if self.rank:
            self._wait(self.send(value, self.rank - reach).Test)
            value = self.receive(self.rank - reach)[1]
        requests = [self.send(value, child) for child in reversed(children)]
        self._wait(lambda: MPI.Request.Testall(requests))
        return value

    def sum_words(self, words: Sequence[int]) -> list[int]:
        return list(self._finish(self._recalled or self._post_allreduce(np.array(words, np.uint64), MPI.SUM)).tolist())

    def or_bits(self, bits: bytes) -> bytes:
        return bytes(self._finish(self._post_allreduce(bytearray(bits), MPI.BOR)))

    def alltoall(self, numbers: Sequence[int]) -> list[int]:
        outgoing, incoming = self.monitor.own((np.array(numbers, np.int64), np.empty(self.size, np.int64)))
        self._wait(self.comm.Ialltoall(outgoing, incoming).Test)
        return list(incoming.tolist())

    def any(self, flag: bool) -> bool:
        if not self.one_node:
            return self.or_bits(b"\1" if flag else b"\0") == b"\1"
        if self.monitor.failure:
            self.monitor.check()
        self.monitor.last_exchange = flags = self._flags
        self._wait(self._iallgather(b"\1" if flag else b"\0", flags).Test)
        return flags != self._no_flags

    def post(self, data: bytes | Sequence[int]) -> MPI.Request:
        if isinstance(data, bytes):
            buffers = data, bytearray(len(data) * self.size)
            posted = self.comm.Iallgather(*buffers)
        else:
            posted, buffers = self._post_allreduce(np.array(data, np.uint64), MPI.SUM)
        request = _OwningRequest(posted)
        request.buffers = buffers
        return request

    def poll_until(self, done: Callable[[], bool]) -> RankError | None:
        attempt = Attempt()

        def ended() -> bool:
            with attempt:
                return done() or self.comm.Iprobe(MPI.ANY_SOURCE, _ALARM)
            return True

        self._wait(ended)
        alarms = [self.comm.Isend(b"", rank, _ALARM) for rank in range(self.size)] if attempt.error else []
        if first := self.first_error(attempt.error):
            count = self.allreduce(int(bool(alarms)), operator.add)
            alarms += [self.comm.Irecv(bytearray(), MPI.ANY_SOURCE, _ALARM) for _ in range(count)]
            self._wait(lambda: MPI.Request.Testall(alarms))
        return first

    def split(self, color: int | None, key: int) -> ControlPlane | None:
        comm = self.comm.Split(MPI.UNDEFINED if color is None else color, key)
        return MpiControlPlane(MPI.Intracomm(comm), self.monitor, is_split=True) if comm else None

    def close(self) -> None:
        may_free = not self.monitor.failure if self.is_split else self.monitor.disconnect()
        if may_free:
            self.comm.Free()

    def _post_allreduce(self, words: Any, op: MPI.Op) -> _Posted:
        return self.comm.Iallreduce(MPI.IN_PLACE, self.monitor.own(words), op), (None, words)

    def _finish(self, posted: _Posted) -> Any:
        """Wait, and return the result. If this thread is recalled meanwhile, the same call can be made again."""
        self._recalled = None
        try:
            self._wait(posted[0].Test)
        except Recalled:
            self._recalled = posted
            outlive_python(posted)
            raise
        return posted[1][1]
