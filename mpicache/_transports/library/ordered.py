"""Reproducible reductions in any of the library's forms: it gathers the values, and each rank combines them."""

from typing import Any

import numpy as np
from mpi4py import MPI

from ..._calls import Buffer, kinds
from ..._calls.arguments import peer_count
from ..._calls.call import Call
from ..._device import HOST
from ..._device.base import ReduceCopy


class Ordered:
    """A reduction as a gather and a local sum in rank order. It stands in for an Invocation."""

    has_an_end = True

    def __init__(self, comm: MPI.Comm, call: Call, send: Buffer | None, recv: Buffer | None) -> None:
        self._call, self._recv = call, recv
        rank, size = comm.rank, peer_count(comm)
        self._sources = {kinds.SCAN: rank + 1, kinds.EXSCAN: rank}.get(call.kind, size)
        self._offset = 0 if call.kind.elementwise else call.ranges(rank)[0][rank][0]
        element = call.first.element
        count = call.nbytes // element.size
        self._gathered = np.empty((size if recv else 0, call.nbytes), np.uint8)
        self.kind = kinds.GATHER if call.kind.rooted else kinds.ALLGATHER
        self.arguments: list[Any] = [
            send and Buffer(send.address, count, call.nbytes, element).spec(),
            recv and Buffer(self._gathered.ctypes.data, count, self._gathered.nbytes, element).spec(),
            *([] if call.root is None else [call.root]),
        ]

    def before(self) -> None:
        """The library reads the send buffer itself."""

    def after(self) -> None:
        if self._recv and self._call.receives:
            sources = [row.ctypes.data + self._offset for row in self._gathered[: self._sources]]
            HOST.prepare([ReduceCopy(sources, [self._recv.address], self._call.receives)], self._call.reduction)()
