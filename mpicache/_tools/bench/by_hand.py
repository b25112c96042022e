"""Staging by hand, as a program does where MPI takes no device arrays."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI


class ByHand:
    """A communicator's Allreduce and messages, staged through pinned arrays that it keeps."""

    def __init__(self, comm: MPI.Comm, cupy: Any) -> None:
        self.plain, self._stream, self._pinned = comm, cupy.cuda.get_current_stream(), dict[int, Any]()
        self.rank, self.size = comm.rank, comm.size

    def Allreduce(self, x: Any, y: Any) -> None:
        self.plain.Allreduce(MPI.IN_PLACE, host := x.get(out=self.host(x)))
        y.set(host)

    def Send(self, x: Any, dest: int) -> None:
        self.plain.Send(x.get(out=self.host(x)), dest)

    def Recv(self, y: Any, source: int) -> None:
        self.plain.Recv(host := self.host(y), source)
        y.set(host)

    def Sendrecv(self, x: Any, dest: int, tag: int, y: Any, source: int) -> None:
        self.plain.Sendrecv(x.get(out=self.host(x)), dest, tag, self.host(y), source)
        y.set(self.host(y))

    def around(
        self, exchange: Callable[[], object], sent: Sequence[Any], received: Sequence[Any]
    ) -> Callable[[], None]:
        """An exchange between the pinned twins of these arrays, with one wait for the copies on each side of it."""
        downloads, uploads = ([(array, self.host(array)) for array in arrays] for arrays in (sent, received))

        def run() -> None:
            for x, host in downloads:
                x.get(out=host, blocking=False)
            self._stream.synchronize()
            exchange()
            for y, host in uploads:
                y.set(host, self._stream)
            self._stream.synchronize()

        return run

    def host(self, array: Any) -> np.ndarray[Any, Any]:
        """The pinned twin of a device array."""
        if array.data.ptr not in self._pinned:
            self._pinned[array.data.ptr] = importlib.import_module("cupyx").empty_like_pinned(array)
        host: np.ndarray[Any, Any] = self._pinned[array.data.ptr]
        return host
