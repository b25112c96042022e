"""What the compiled module asks of Python in order to export this rank's arrays and map the others'."""

import hashlib
import sys
from typing import Any

from .._device import HOST, Device
from .._device.exports import AllocationId, IpcHandle
from .._errors import UnsupportedError, error_text
from .._memory import graphs
from .._memory.registration import RegistrationCache
from .._runtime.log import INFO, log

_CALLS_AFTER_FAILED_MAP = 200


def name_of_gpu(uuid: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(uuid, digest_size=8).digest()) | 1


def _word_for(allocation: AllocationId) -> int:
    return 2 * allocation.identity + (allocation.uuid == HOST.uuid)


class Sharing:
    """The policy of a compiled Mappings object, on a registration cache."""

    def __init__(self, registrations: RegistrationCache) -> None:
        self._registrations = registrations
        self._maps_to_skip, self._why_skipped = 0, ""

    def announce_freed(self, mappings: Any) -> None:
        """Tell the others which of the exported allocations have been freed."""
        graphs.sweep()
        if freed := self._registrations.take_freed():
            mappings.announce_freed(map(_word_for, freed))

    def unmap(self, rank: int, freed: list[int] | None) -> None:
        """`freed` is None if there were too many to tell."""
        if freed is None and not self._registrations.promised:
            self._registrations.unmap_all()
        elif freed:
            self._registrations.unmap_of(rank, lambda each: _word_for(each) in freed)

    def name_of(self, device: Device) -> int:
        return name_of_gpu(device.uuid)

    def export(self, device: Device, address: int, nbytes: int) -> tuple[int, int, int, bytes]:
        """An array's allocation: its identity, base, size and handle. The identity is 0 if it cannot be exported."""
        try:
            allocation, offset, size, handle = self._registrations.export(device, address, nbytes)
        except Exception:
            return 0, 0, sys.maxsize, b""
        return allocation.identity, address - offset, size, bytes([len(allocation.uuid)]) + allocation.uuid + handle

    def map(self, device: Device, rank: int, identity: int, size: int, handle: bytes, nbytes: int) -> int:
        if self._maps_to_skip:
            self._maps_to_skip -= 1
            raise UnsupportedError(f"a mapping has failed lately. {self._why_skipped}")
        uuid, handle = handle[1 : 1 + handle[0]], handle[1 + handle[0] :]
        try:
            return self._registrations.map(
                device, rank, IpcHandle(AllocationId(uuid, identity), 0, size, handle), nbytes
            )
        except Exception as error:
            self._maps_to_skip, self._why_skipped = _CALLS_AFTER_FAILED_MAP, error_text(error)
            log(INFO, f"an array of another rank cannot be mapped: {self._why_skipped}")
            raise
