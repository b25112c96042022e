"""Partitioned messages: the library's own request on a mirror, with a copy for each partition."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mpi4py import MPI

from .._accelerator.base import Event
from .._buffers import Buffer
from .._errors import UnsupportedError
from .._stats import count_call
from .context import Local
from .mirror import Mirror
from .operations import Watched


class Partitioned:
    def __init__(
        self, local: Local, label: str, buffer: Buffer, init: Callable[[Any], MPI.Prequest], keep: object
    ) -> None:
        """Each block of `buffer` is a partition. `init` makes the library's request, given a spec."""
        if not buffer.plain:
            raise UnsupportedError(f"{label} takes a device array only with a datatype that has no gaps")
        self._label, self._buffer, self._keep = label, buffer, keep
        self._mirror = Mirror(local, label, buffer, keep_layout=False)
        self._width = buffer.count * buffer.element.size
        self._ready: Sequence[Event] = ()
        self._undelivered: set[int] = set()
        self._lock = threading.Lock()
        try:
            self._request = init(self._mirror.host.spec())
        except BaseException:
            self._mirror.close()
            raise

    def start(self) -> Watched:
        if self._label == "Precv_init":
            self._ready = list(filter(None, [self._buffer.accelerator.mark(0, True)]))
            self._undelivered = set(range(self._buffer.blocks))
        self._request.Start()
        count_call(self._label, "staged", self._buffer.nbytes)
        everything = range(self._buffer.blocks)
        return Watched([self._request], lambda _: self._deliver(everything), ready=self._ready).watch(self._keep)

    def send(self, partitions: list[int]) -> None:
        buffer, host, width = self._buffer, self._mirror.host, self._width
        if not all(0 <= partition < buffer.blocks for partition in partitions):
            raise MPI.Exception(MPI.ERR_ARG)
        buffer.accelerator.wait(None)
        for offset in (partition * width for partition in partitions if width):
            buffer.accelerator.stream.copy(host.address + offset, buffer.address + offset, width)
        self._mirror.synchronize()
        self._request.Pready_list(partitions)

    def arrived(self, partition: int) -> bool:
        if partition in self._undelivered:
            if not (self._request.Parrived(partition) and all(event.done for event in self._ready)):
                return False
            self._deliver([partition])
        elif not 0 <= partition < self._buffer.blocks:
            raise MPI.Exception(MPI.ERR_ARG)
        return True

    def free(self) -> None:
        self._request.Free()
        self._mirror.close()

    def _deliver(self, partitions: Iterable[int]) -> None:
        """Each only once, as the user may change one that has arrived."""
        buffer, host, width = self._buffer, self._mirror.host, self._width
        with self._lock:
            due = self._undelivered.intersection(partitions)
            for offset in (partition * width for partition in due if width):
                buffer.accelerator.stream.upload(buffer.address + offset, host.address + offset, width)
            self._mirror.synchronize()
            self._undelivered -= due
