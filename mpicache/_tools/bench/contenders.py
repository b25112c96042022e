"""The ways of making a call that the benchmark compares. Creating and closing one is collective."""

import dataclasses
import functools
import importlib.util
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from ... import _params
from ..._memory.pools import Pools
from ..._mpi import wrap
from ..._mpi.engines import engine_of
from ..._params.kinds import TRANSPORTS
from ..._transports.aware import detection
from ..._transports.context import Local
from .. import job
from .methods import STREAM_ORDERED

_NONBLOCKING = ("Iallreduce", "Iallreduce+Waitall")


class CannotCompete(Exception):
    """A contender cannot run here. All ranks raise it, with the reason."""


class Contender:
    """One way of making the benchmark's calls, with rank 0 as the root. This base class calls the MPI library."""

    peer = True
    in_place: tuple[str, ...] = ()
    """The methods for which the result array must hold the input beforehand."""
    lacks: tuple[str, ...] = (STREAM_ORDERED,)
    pools: Pools | None = None

    def __init__(self, name: str, comm: MPI.Intracomm) -> None:
        self.name = name
        self.comm = comm

    def bind(self, method: str, send: Any, recv: Any) -> Callable[[], object]:
        """The call, ready to time. Its result is complete when it returns."""
        if method == "Bcast":
            return functools.partial(self.comm.Bcast, recv if self.comm.rank else send)
        if method == "Iallreduce":
            return lambda: self.comm.Iallreduce(send, recv).Wait()
        if method == "Iallreduce+Waitall":
            return lambda: MPI.Request.Waitall([self.comm.Iallreduce(send, recv)])
        if method == "Send":
            return self._there_and_back(
                functools.partial(self.comm.Send, send), functools.partial(self.comm.Recv, recv)
            )
        return functools.partial(getattr(self.comm, method), send, recv)

    def _there_and_back(self, send: Callable[[int], None], recv: Callable[[int], None]) -> Callable[[], None]:
        peer = self.comm.rank ^ 1
        halves = () if peer >= self.comm.size else (send, recv) if peer > self.comm.rank else (recv, send)

        def run() -> None:
            for half in halves:
                half(peer)

        return run

    def close(self) -> None:
        self.comm.Free()


class Mpicache(Contender):
    """A wrapped communicator. It has a cache of its own, so that no other contender's allocations count for it."""

    peer = False
    lacks = ()

    def __init__(self, name: str, comm: MPI.Intracomm, settings: _params.Settings | None = None) -> None:
        settings = settings or _params.current().settings
        options = name.split(":")[1:]
        if forced := tuple(transport for transport in TRANSPORTS if transport in options):
            settings = dataclasses.replace(settings, transport=forced)
        if "nocache" in options:
            settings = dataclasses.replace(settings, max_cache_size=0)
        if "reproducible" in options:
            settings = dataclasses.replace(settings, reproducible=True)
        self.pools = Pools(settings)
        self.planner = engine_of(comm).set_up("wrap", Local(settings, self.pools))
        super().__init__(name, wrap(comm))

    def bind(self, method: str, send: Any, recv: Any) -> Callable[[], object]:
        if method != STREAM_ORDERED:
            return super().bind(method, send, recv)
        import cupy

        allreduce: Callable[..., None] = self.comm.Allreduce
        return functools.partial(allreduce, send, recv, stream=cupy.cuda.get_current_stream())

    def close(self) -> None:
        super().close()
        self.planner.context.pools.empty()


class ByHand(Contender):
    """Staging as people write it for an MPI without CUDA support: copy to the host, call MPI, copy back."""

    peer = False
    lacks = (*_NONBLOCKING, STREAM_ORDERED)
    _pinned: Any = ()

    def bind(self, method: str, send: Any, recv: Any) -> Callable[[], None]:
        import cupy

        root = self.comm.rank == 0
        if method == "Send":
            return self._through_pinned_memory(send, recv)

        def bcast() -> None:
            host = send.get() if root else _host_like(recv)
            self.comm.Bcast(host)
            if not root:
                recv.set(host)
                cupy.cuda.get_current_stream().synchronize()

        def reduce() -> None:
            result = _host_like(recv)
            getattr(self.comm, method)(send.get(), result)
            if root or method != "Reduce":
                recv.set(result)
                cupy.cuda.get_current_stream().synchronize()

        return bcast if method == "Bcast" else reduce

    def _through_pinned_memory(self, send: Any, recv: Any) -> Callable[[], None]:
        import cupy
        import cupyx

        if len(self._pinned) != len(send):
            self._pinned = cupyx.empty_like_pinned(send)
        pinned, stream = self._pinned, cupy.cuda.get_current_stream()

        def there(peer: int) -> None:
            self.comm.Send(send.get(out=pinned), peer)

        def back(peer: int) -> None:
            self.comm.Recv(pinned, peer)
            recv.set(pinned)
            stream.synchronize()

        return self._there_and_back(there, back)


def _host_like(array: Any) -> Any:
    return np.empty(array.shape, array.dtype)


class Gloo(Contender):
    """PyTorch's Gloo back end, on one node."""

    in_place = ("Allreduce", "Reduce", "Bcast")
    lacks = (*_NONBLOCKING, STREAM_ORDERED, "Send")

    def __init__(self, name: str, comm: MPI.Intracomm) -> None:
        import torch.distributed

        super().__init__(name, comm)
        self._folder = tempfile.TemporaryDirectory()
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        meeting = f"file://{comm.bcast(self._folder.name)}/store"
        torch.distributed.init_process_group("gloo", meeting, rank=comm.rank, world_size=comm.size)

    def bind(self, method: str, send: Any, recv: Any) -> Callable[[], None]:
        import torch

        tensor, source = torch.from_dlpack(recv), torch.from_dlpack(send)
        call = {
            "Allreduce": functools.partial(torch.distributed.all_reduce, tensor),
            "Reduce": functools.partial(torch.distributed.reduce, tensor, 0),
            "Bcast": functools.partial(torch.distributed.broadcast, tensor, 0),
            "Allgather": functools.partial(torch.distributed.all_gather_into_tensor, tensor, source),
            "Alltoall": functools.partial(torch.distributed.all_to_all_single, tensor, source),
            "Reduce_scatter_block": functools.partial(torch.distributed.reduce_scatter_tensor, tensor, source),
        }[method]

        def run() -> None:
            call()
            if tensor.is_cuda:
                torch.cuda.synchronize()

        return run

    def close(self) -> None:
        import torch.distributed

        self.comm.Barrier()
        torch.distributed.destroy_process_group()
        self.comm.Barrier()
        self._folder.cleanup()
        super().close()


def create(name: str, label: str, on_device: bool) -> Contender:
    world = MPI.COMM_WORLD
    if name == "mpi":
        if on_device and (reason := job.first_problem(detection.unsupported())):
            raise CannotCompete(reason)
        library = Contender(label, world.Dup())
        # Open MPI adds on the host in its nonblocking collectives, and crashes.
        library.lacks += _NONBLOCKING if on_device and MPI.get_vendor()[0] == "Open MPI" else ()
        return library
    if name == "by-hand":
        if not on_device:
            raise CannotCompete("host arrays need no staging")
        return ByHand(name, world.Dup())
    if name == "gloo":
        if not all(world.allgather(importlib.util.find_spec("torch") is not None)):
            raise CannotCompete("PyTorch is not installed")
        if len(set(world.allgather(MPI.Get_processor_name()))) > 1:
            raise CannotCompete("it is set up for one node only")
        if on_device and not all(world.allgather(importlib.import_module("torch").cuda.is_available())):
            raise CannotCompete("this PyTorch has no CUDA support")
        return Gloo(name, world.Dup())
    return Mpicache(name, world.Dup())
