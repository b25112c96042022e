"""The control plane of ranks that share a node: rings of slots in one segment of shared memory."""

import ctypes
import functools
import operator
import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from mpi4py import MPI

from .. import _core
from .._calls.arrays import array_of
from .._core import native
from .._device.host import shared_memory
from .._diagnostics.counters import count_fallback
from .._errors import CollectiveError, error_text
from .._runtime.shutdown import outlive_python
from .monitor import Monitor
from .mpi_plane import MpiControlPlane
from .plane import Attempt, ControlPlane

_T = TypeVar("_T")
MAX_RANKS = 64
CALL_SLOTS, CALL_BYTES = 64, 256 << 10
"""How many calls a rank may be ahead of the slowest, and the room for their data."""
_BOARD_SLOTS, _BOARD_BYTES = 4, 16 << 10
_read, _write = native and native.read_process, native and native.write_process
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


class _Process(NamedTuple):
    """What a rank tells the others at set-up."""

    number: int
    token: bytes
    token_address: int
    cores: set[int]
    segment: bytes | None


class Waiting:
    """The least that a ring asks of Python: to wait long, and to raise."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor

    def wait(self, op: Any) -> None:
        self.monitor.check()
        self.monitor.wait(op.pursue, op.entry, is_request=op.is_request)

    def abort(self, op: Any, error: BaseException) -> None:
        # The program may reuse a spec's list.
        outlive_python([*map(array_of, op.arguments)] if op.entry else None)
        self.monitor.abort(error, op.entry)

    def resolve(self, op: Any) -> None:
        raise CollectiveError("the ranks are out of step: they have made different calls")


class SharedControlPlane(MpiControlPlane):
    """Collective exchanges go through shared memory. Those among only some ranks remain MPI messages.

    The segment has two rings. `calls` has a record for every collective on buffers, which a nonblocking one writes
    when it starts. The board is for the exchanges of the one call that is being planned.
    """

    def __init__(self, plane: MpiControlPlane, address: int, processes: list[_Process], no_single_copy: str | None):
        super().__init__(plane.comm, plane.monitor, plane.is_split, is_private=True)
        self.one_node = True
        self.processes = [process.number for process in processes]
        self.why_no_single_copy = no_single_copy
        """Why a rank cannot use process_vm_readv or process_vm_writev on another."""
        self._address = address
        ring = functools.partial(
            native.Ring, comm=self.comm.handle, crowded=is_crowded([each.cores for each in processes])
        )
        waiting, board = Waiting(self.monitor), address + native.ring_size(self.size, CALL_SLOTS, CALL_BYTES)
        self.calls = ring(address, self.rank, self.size, CALL_SLOTS, CALL_BYTES, policy=waiting)
        self._board = ring(board, self.rank, self.size, _BOARD_SLOTS, _BOARD_BYTES, policy=waiting)

    def allgather(self, data: bytes) -> bytes:
        if self.monitor.failure:
            self.monitor.check()
        if len(data) <= (most := _BOARD_BYTES // 2):
            gathered: bytes = self._board.allgather(data)
            return gathered
        pieces = [self._rows(data[start : start + most], np.uint8) for start in range(0, len(data), most)]
        return np.hstack(pieces).tobytes()

    def allreduce(self, value: _T, join: Callable[[_T, _T], _T]) -> _T:
        return functools.reduce(join, self.allgather_objects(value))

    def sum_words(self, words: Sequence[int]) -> list[int]:
        return list(self._rows(np.array(words, np.uint64).tobytes(), np.uint64).sum(0, np.uint64).tolist())

    def or_bits(self, bits: bytes) -> bytes:
        gathered, width = self.allgather(bits), len(bits)
        words = (int.from_bytes(gathered[start : start + width]) for start in range(0, len(gathered), width))
        return functools.reduce(operator.or_, words).to_bytes(width)

    def alltoall(self, numbers: Sequence[int]) -> list[int]:
        return list(self._rows(np.array(numbers, np.int64).tobytes(), np.int64)[:, self.rank].tolist())

    def any(self, flag: bool) -> bool:
        return 1 in self.allgather(b"\1" if flag else b"\0")

    def post(self, data: bytes | Sequence[int]) -> MPI.Request:
        raise CollectiveError("a request meets the other ranks by its record in the ring of calls")

    def close(self) -> None:
        if self.calls.close() & self._board.close():
            shared_memory.unmap_segment(self._address, segment_size(self.size))
        super().close()

    def _rows(self, data: bytes, dtype: type) -> Any:
        return np.frombuffer(self.allgather(data), dtype).reshape(self.size, -1)


def segment_size(ranks: int) -> int:
    return int(native.ring_size(ranks, CALL_SLOTS, CALL_BYTES) + native.ring_size(ranks, _BOARD_SLOTS, _BOARD_BYTES))


def why_not(ranks: int = 1) -> str | None:
    """Why this process cannot have this control plane."""
    if not native:
        return f"the compiled module is missing ({_core.why_missing}): see mpicache info"
    return f"it serves at most {MAX_RANKS} ranks" if ranks > MAX_RANKS else shared_memory.unavailable()


def instead_of(plane: MpiControlPlane) -> ControlPlane:
    """Collective, on one node. The shared-memory control plane, or on all ranks `plane` if any rank cannot have it."""
    if problem := plane.first_error(why_not(plane.size)):
        count_fallback("set-up", "control plane", f"ranks agree over MPI, because on {problem}", trouble=False)
        return plane
    size, address, segment = segment_size(plane.size), 0, None
    token = ctypes.create_string_buffer(secrets.token_bytes(8), 8)
    with Attempt() as attempt:
        segment = shared_memory.Segment(size) if plane.rank == 0 else None
    try:
        mine = _Process(os.getpid(), token.raw, ctypes.addressof(token), os.sched_getaffinity(0), None)
        processes = plane.allgather_objects(mine._replace(segment=segment.handle) if segment else mine)
        with attempt:
            address = shared_memory.map_segment(processes[0].segment) if processes[0].segment else 0
        refusals = plane.allgather_objects((attempt.error and error_text(attempt.error), _try_single_copy(processes)))
    finally:
        # From here only the mappings keep it, so no other process can open it.
        if segment:
            segment.close()
    no_segment, no_single_copy = (
        next((f"rank {rank}: {text}" for rank, text in enumerate(column) if text), None)
        for column in zip(*refusals, strict=True)
    )
    if no_segment:
        if address:
            shared_memory.unmap_segment(address, size)
        reason = f"ranks agree over MPI, because memory cannot be shared on {no_segment}"
        count_fallback("set-up", "control plane", reason, trouble=True)
        return plane
    return SharedControlPlane(plane, address, processes, no_single_copy)


def _try_single_copy(processes: list[_Process]) -> str | None:
    """Yama, a seccomp filter or a user namespace can refuse it. In another PID namespace a number is another's."""
    try:
        for number, token, address, *_ in processes:
            if _read(number, address, len(token)) != token:
                return "the ranks are in different PID namespaces"
            _write(number, address, token)
    except OSError as error:
        return f"process_vm_readv or process_vm_writev fails: {error.strerror}"
    return None


def is_crowded(affinities: Sequence[set[int]]) -> bool:
    """Whether ranks have to share cores. The launcher knows of those that are not in this communicator."""
    cores = set.union(*affinities)
    on_machine = max(int(text) if (text := os.environ.get(name, "")).isdigit() else 0 for name in _LOCAL_SIZES)
    is_unbound = len(cores) == len(affinities[0]) > 1
    return len(affinities) > len(cores) or on_machine > (len(cores) if is_unbound else os.cpu_count() or 1)
