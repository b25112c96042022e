"""The allocations that this process has offered to others, and which of them have since been freed."""

import threading
import time
from typing import NamedTuple, Protocol

_SWEEP_INTERVAL = 0.05
_SWEEP_INTERVAL_PER_ALLOCATION = 2e-4  # A look costs about 2 microseconds: sweeping takes 1% of the time at most.


class Allocation(NamedTuple):
    """One allocation of this process, as the driver or the operating system made it."""

    base: int
    size: int
    handle: bytes
    """With this another process maps the whole allocation."""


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


class Exports:
    """A device's exported allocations.

    A peer's mapping keeps a freed allocation's memory, and only the owner can see that it was freed.
    """

    def __init__(self, device: _Exporter) -> None:
        self._device = device
        self._known: dict[int, Allocation] = {}
        self._lock = threading.Lock()
        self._deaths = 0
        self._next_sweep = 0.0
        self._hinted = False

    def ipc_handle(self, address: int) -> IpcHandle:
        """Export the memory at `address`. Raises RuntimeError or OSError if it cannot be shared."""
        identity = self._device.identify(address)
        allocation = self._known.get(identity)
        if allocation is None:
            allocation = self._device.export(address)
            with self._lock:
                self._known[identity] = allocation
            # It may have the addresses of one that was freed.
            self.sweep_soon()
        allocation_id = AllocationId(self._device.uuid, identity)
        return IpcHandle(allocation_id, address - allocation.base, allocation.size, allocation.handle)

    def is_dead(self, allocation_id: AllocationId) -> bool:
        return allocation_id.identity not in self._known

    def deaths(self) -> int:
        """How many exported allocations are known to have been freed."""
        if self._hinted or time.monotonic() >= self._next_sweep:
            with self._lock:
                self._sweep()
        return self._deaths

    def sweep_soon(self) -> None:
        """Have the next `deaths` look. Takes no lock, as a finalizer may call it."""
        self._hinted = True

    def _sweep(self) -> None:
        self._hinted = False
        for identity, allocation in list(self._known.items()):
            if self._device.identify(allocation.base) != identity:
                del self._known[identity]
                self._deaths += 1
        interval = max(_SWEEP_INTERVAL, _SWEEP_INTERVAL_PER_ALLOCATION * len(self._known))
        self._next_sweep = time.monotonic() + interval
