"""Other processes' allocations, mapped into this one."""

import contextlib
import os
import threading
import weakref

from .._device.base import Device
from .._device.exports import AllocationId, IpcHandle
from .._runtime.log import DEBUG, log
from .._runtime.shutdown import Step, at_exit

MAX_COUNT = 4096
_Key = tuple[Device, int, AllocationId]

_tables: "weakref.WeakSet[Mappings]" = weakref.WeakSet()
_tables_lock = threading.Lock()


class Mappings:
    """One communicator's mappings. Hold `lock` for as long as their addresses are in use."""

    def __init__(self, max_bytes: int) -> None:
        self.lock = threading.Lock()
        self.stale = False
        """Set when addresses given out earlier must no longer be used. Whoever holds such addresses clears it."""
        self.promised = False
        """A call that has let go of the lock half way still needs them."""
        self._max_bytes = max_bytes
        self._bytes = 0
        self._open: dict[_Key, tuple[int, int]] = {}
        self._process = os.getpid()
        with _tables_lock:
            _tables.add(self)

    def address(self, device: Device, rank: int, ipc_handle: IpcHandle, nbytes: int) -> int:
        """Where `device` can reach the memory of an IPC handle from `rank`, of which it will use `nbytes`.

        Only whole allocations can be mapped, but just the bytes that are used count against the bound. A pool may cut a
        small array from a block of any size.
        """
        key = (device, rank, ipc_handle.allocation)
        if key not in self._open:
            try:
                base = device.open(ipc_handle.handle)
            except Exception:
                # Another communicator's mappings may fill the address space, or hold the old life of this range.
                close_all_idle()
                base = device.open(ipc_handle.handle)
            self._open[key] = base, 0
            log(DEBUG, f"mapped {ipc_handle.size} bytes of rank {rank}")
        base, before = self._open[key]
        self._open[key] = base, (used := min(ipc_handle.size, before + nbytes))
        self._bytes += used - before
        return base + ipc_handle.offset

    def retire(self, dead: set[tuple[int, AllocationId]]) -> None:
        """Close the mappings of these ranks' allocations."""
        for key in [key for key in self._open if key[1:] in dead]:
            self._close(key)

    def trim(self) -> None:
        """Close everything if too much is open."""
        if self._bytes > self._max_bytes or len(self._open) > MAX_COUNT:
            self.close()

    def close(self) -> None:
        # A forked child has no share in its parent's CUDA context.
        for key in list(self._open) if self._process == os.getpid() else ():
            self.stale = True
            self._close(key)

    def _close(self, key: _Key) -> None:
        base, used = self._open.pop(key)
        self._bytes -= used
        # A stream-ordered call returns before its kernel has run.
        key[0].stream.synchronize()
        key[0].close(base)


def close_all_idle() -> None:
    """Close the mappings of every communicator that is not in a call."""
    with _tables_lock:
        tables = list(_tables)
    for table in tables:
        if table.lock.acquire(blocking=False):
            try:
                if not table.promised:
                    table.close()
            finally:
                table.lock.release()


def _close_before_cuda_shuts_down() -> None:
    # After a CUDA error, which the program has already seen, every close fails too.
    with contextlib.suppress(RuntimeError):
        close_all_idle()


at_exit(Step.MEMORY, _close_before_cuda_shuts_down)
