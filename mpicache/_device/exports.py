"""The allocations that this process has offered to others, and which of them have since been freed."""

import functools
import itertools
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from . import descriptors

_SWEEP_INTERVAL = 0.05
_SWEEP_INTERVAL_PER_ALLOCATION = 2e-4  # A look costs about 2 microseconds: sweeping takes 1% of the time at most.
_run_identities = itertools.count(1 << 48)  # Beyond the driver's.


class Allocation(NamedTuple):
    """One allocation of this process, as the driver or the operating system made it."""

    base: int
    size: int
    handle: bytes
    """With this another process maps the whole allocation."""


class Chunk(NamedTuple):
    """One mapping of memory from the driver's virtual memory calls. An array may lie in several."""

    base: int
    size: int
    identity: int


class AllocationId(NamedTuple):
    """Names one allocation of a process. Addresses are reused after a free; this is not."""

    uuid: bytes
    identity: int


class IpcHandle(NamedTuple):
    """An address, in a form that another process on the node can use."""

    allocation: AllocationId
    offset: int
    size: int
    handle: bytes


class _Exporter(Protocol):
    """What `Exports` needs of a Device."""

    uuid: bytes

    def identify(self, address: int) -> int: ...

    def export(self, address: int) -> Allocation: ...

    def exportable(self, address: int, /) -> bool: ...

    def chunk_at(self, address: int, /) -> Chunk: ...

    def descriptor_of(self, chunk: Chunk, /) -> int: ...


class Exports:
    """A device's exported allocations.

    A peer's mapping keeps a freed allocation's memory, and only the owner can see that it was freed.
    """

    def __init__(self, device: _Exporter) -> None:
        self._device = device
        self._known: dict[int, Allocation] = {}
        self._chunks: dict[int, Chunk] = {}
        self._runs: dict[tuple[Chunk, ...], tuple[int, Allocation]] = {}
        self._run_identities: set[int] = set()
        self._lock = threading.Lock()
        self._deaths = 0
        self._next_sweep = 0.0
        self._hinted = False

    def ipc_handle(self, address: int, nbytes: int = 0) -> IpcHandle:
        """Export the memory at `address`. Raises RuntimeError or OSError if it cannot be shared.

        With `nbytes` it may be in chunks. The caller must then ask again for each use, as any chunk may be replaced.
        """
        identity = self._device.identify(address)
        allocation = self._known.get(identity)
        if allocation is None and nbytes and (identity in self._chunks or not self._device.exportable(address)):
            identity, allocation = self._run_of_chunks(address, address + nbytes)
        elif allocation is None:
            allocation = self._device.export(address)
            with self._lock:
                self._known[identity] = allocation
            # It may have the addresses of one that was freed.
            self.sweep_soon()
        allocation_id = AllocationId(self._device.uuid, identity)
        return IpcHandle(allocation_id, address - allocation.base, allocation.size, allocation.handle)

    def is_dead(self, allocation_id: AllocationId) -> bool:
        return allocation_id.identity not in self._known and allocation_id.identity not in self._run_identities

    def deaths(self) -> int:
        """How many exported allocations are known to have been freed."""
        if self._hinted or time.monotonic() >= self._next_sweep:
            with self._lock:
                self._sweep()
        return self._deaths

    def sweep_soon(self) -> None:
        """Have the next `deaths` look. Takes no lock, as a finalizer may call it."""
        self._hinted = True

    def _run_of_chunks(self, address: int, end: int) -> tuple[int, Allocation]:
        """The chunks that hold a range, as one allocation. A single one has its own identity."""
        found: list[Chunk] = []
        while address < end:
            found.append(chunk := self._chunks.get(self._device.identify(address)) or self._device.chunk_at(address))
            address = chunk.base + chunk.size
        if (known := self._runs.get(run := tuple(found))) is None:
            identity = run[0].identity if len(run) == 1 else next(_run_identities)
            handle = descriptors.offer(identity, functools.partial(self._descriptors_of, run))
            known = identity, Allocation(run[0].base, address - run[0].base, handle)
            with self._lock:
                self._runs[run] = known
                self._run_identities.add(identity)
                self._chunks.update({chunk.identity: chunk for chunk in run})
            self.sweep_soon()
        return known

    def _descriptors_of(self, run: tuple[Chunk, ...]) -> Iterator[tuple[int, int]]:
        for chunk in run:
            if self._device.identify(chunk.base) != chunk.identity:
                raise RuntimeError("the memory has been freed")
            yield self._device.descriptor_of(chunk), chunk.size

    def _sweep(self) -> None:
        self._hinted = False
        for identity, allocation in list(self._known.items()):
            if self._device.identify(allocation.base) != identity:
                del self._known[identity]
                self._deaths += 1
        dead = {chunk for chunk in self._chunks.values() if self._device.identify(chunk.base) != chunk.identity}
        for chunk in dead:
            del self._chunks[chunk.identity]
        for run in [run for run in self._runs if not dead.isdisjoint(run)] if dead else ():
            descriptors.withdraw(identity := self._runs.pop(run)[0])
            self._run_identities.discard(identity)
            self._deaths += 1
        interval = max(_SWEEP_INTERVAL, _SWEEP_INTERVAL_PER_ALLOCATION * (len(self._known) + len(self._chunks)))
        self._next_sweep = time.monotonic() + interval
