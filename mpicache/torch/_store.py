"""The key-value store that PyTorch wants of a rendezvous. Our groups never use it, so it gets no network listener."""

import contextlib
import functools
import os
from typing import Any, NoReturn

import torch.distributed as dist
from mpi4py import MPI

from .._control import topology
from .._errors import UnsupportedError


def shared_by(comm: MPI.Intracomm) -> Any:
    """Collective. A store in an anonymous file, which leaves nothing behind, if all the ranks can open that."""
    machine = topology.same_machine(comm)
    on_one_machine = machine.size == comm.size
    machine.Free()
    descriptor = os.memfd_create("mpicache-store") if comm.rank == 0 else None
    path = comm.bcast(f"/proc/{os.getpid()}/fd/{descriptor}")
    if on_one_machine and descriptor is None:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDWR)
    if comm.allreduce(descriptor is not None, MPI.LAND):
        # The store opens its path for each request, for as long as it lives. So the descriptor stays open.
        return dist.FileStore(f"/proc/self/fd/{descriptor}", -1)
    if descriptor is not None:
        os.close(descriptor)
    return _refusing_store()


class _RefusingStore(dist.Store):  # type: ignore[misc]
    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(
            "the ranks cannot share a file, so torch.distributed has no store. "
            "Give init_process_group a store, or an init_method such as tcp://HOST:PORT"
        )

    set = get = add = compare_set = delete_key = num_keys = check = wait = clone = _refuse


@functools.cache
def _refusing_store() -> _RefusingStore:
    """The cache keeps the Python object alive, which PyTorch does not."""
    return _RefusingStore()
