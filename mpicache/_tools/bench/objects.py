"""What wrapping costs the lowercase calls on small host objects, beside plain mpi4py."""

import pickle
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from mpi4py import MPI

from ..._mpi import wrap
from .results import Row

_CALLS = 1000  # In a batch: one call is too short to time.
_NUMBER, _DICT = 3.5, {"step": 7, "loss": 0.25, "name": "train", "shape": (64, 10)}


def _there_and_back(comm: MPI.Comm, obj: Any, op: Any) -> None:
    peer = min(comm.rank ^ 1, comm.size - 1)
    if comm.rank % 2:
        for _ in range(_CALLS // 2):
            comm.send(comm.recv(source=peer), peer)
    else:
        for _ in range(_CALLS // 2):
            comm.send(obj, peer)
            obj = comm.recv(source=peer)


def _bcast(comm: MPI.Comm, obj: Any, op: Any) -> None:
    for _ in range(_CALLS):
        comm.bcast(obj, root=0)


def _allgather(comm: MPI.Comm, obj: Any, op: Any) -> None:
    for _ in range(_CALLS):
        comm.allgather(obj)


def _gather(comm: MPI.Comm, obj: Any, op: Any) -> None:
    for _ in range(_CALLS):
        comm.gather(obj, root=0)


def _allreduce(comm: MPI.Comm, obj: Any, op: Any) -> None:
    for _ in range(_CALLS):
        comm.allreduce(obj, op)


_LOOPS: dict[str, Callable[[MPI.Comm, Any, Any], None]] = {
    "send": _there_and_back,
    "bcast": _bcast,
    "gather": _gather,
    "allgather": _allgather,
    "allreduce": _allreduce,
}


def measure(label: str, batches: int) -> Iterator[Row]:
    """Time a wrapped and a plain communicator in turns, so that noise hits both alike. A row's size is the pickle's."""
    plain = MPI.Intracomm(MPI.COMM_WORLD).Dup()
    comms = {"mpicache": wrap(plain), label: plain}
    for method, loop in _LOOPS.items():
        for obj, op in (_NUMBER, MPI.SUM), (_DICT, dict.__or__):
            times: dict[str, list[float]] = {name: [] for name in comms}
            for _ in range(batches):
                for name, comm in comms.items():
                    plain.Barrier()
                    start = time.perf_counter()
                    loop(comm, obj, op)
                    times[name].append(plain.allreduce(time.perf_counter() - start, MPI.MAX))
            for name, seconds in times.items():
                microseconds = round(statistics.median(seconds) / _CALLS * 1e6, 4)
                nbytes, calls = len(pickle.dumps(obj)), batches * _CALLS
                yield Row(method, "idle", nbytes, name, name == label, microseconds, 0, 0, calls=calls)
    plain.Free()
