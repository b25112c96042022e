"""The nccl transport.

NCCL's kernels wait for their peers. So a rank launches one only when all have agreed to, and all processes launch
those of different communicators in one order. They have a stream to themselves, which nothing waits for until every
rank has launched.

The communicator is nonblocking. The thread that makes a call polls it, which keeps MPI moving for the other ranks, and
is also the one that aborts it: no thread is inside NCCL then.
"""

import functools
import operator
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _device
from .._calls.call import Call
from .._control.plane import Attempt, Team
from .._device import Device
from .._device.base import Stream
from .._device.cuda import libnccl
from .._device.reduction import Reduction
from .._errors import CollectiveError, error_text
from .._runtime.log import ERROR, WARNING, log
from .._runtime.shutdown import outlive_python
from . import library, pack
from .context import Context, Unavailable, Unsuited

METHODS = (
    *("Allreduce", "Reduce", "Bcast", "Allgather", "Allgatherv"),
    *("Reduce_scatter", "Reduce_scatter_block", "Alltoall"),
)

_MAX_COMMUNICATORS = 8  # Each takes hundreds of megabytes of GPU memory, and a thread.
_PATIENCE = 120.0  # Seconds. Where the network is not as NCCL thinks, it can wait for a peer for ever.
_SPIN, _NAP = 0.01, 1e-3  # Seconds. A launch takes microseconds, and connecting leaves the core to NCCL's threads.

_launching = threading.Lock()
# Destroying one can wait for peers, which may have gone by the time that Python exits.
_live: set[libnccl.Communicator] = set()
outlive_python(_live)


def lacks(call: Call) -> str | None:
    """Why NCCL cannot do this call, or would not give NumPy's result."""
    if call.method not in METHODS or (call.method == "Alltoall" and call.bucket):
        return f"it does not carry {call.method}"
    if (reduction := call.reduction) is None:
        return None
    dtype = _type_for(reduction)
    if reduction.op in ("MAX", "MIN") and dtype.kind == "f":
        return f"NCCL's {reduction.op} drops a NaN"
    known = reduction.op in libnccl.OPS and dtype in libnccl.TYPES
    return None if known else f"NCCL has no {reduction.op} of {reduction.dtype}"


def _type_for(reduction: Reduction) -> np.dtype[Any]:
    dtype = reduction.accumulator
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" and reduction.op == "SUM" else dtype


@functools.cache
def _stream_of(device: Device) -> Stream:
    return device.new_stream()


@functools.cache
def _spare_byte(device: Device) -> int:
    return device.memory.allocate(1)


def _load() -> libnccl.Library:
    # It overrides a communicator's own setting.
    if os.environ.get("NCCL_COMM_BLOCKING") == "1":
        raise RuntimeError("with NCCL_COMM_BLOCKING=1 nothing could end a wait inside NCCL: unset it")
    return _device.frontend().nccl()


class Session:
    """One communicator's use of NCCL, which starts with the first call that needs it."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._comm: libnccl.Communicator | None = None
        self._device: Device | None = None
        self._connected = False
        self._may_be_running = False
        """A stream-ordered call has returned, and nobody has waited for its kernel."""
        self._given_up: Unavailable | None = None
        """Equal on all ranks. Starting takes too long to try again."""

    def prepare(self, context: Context, call: Call, any_in_place: bool) -> Callable[[Call], None]:
        """Collective."""
        if self._comm is None and not self._given_up:
            self._start(call.device)
        self._check()
        if problem := self._team.agree(None if call.device is self._device else "its array is on another GPU"):
            raise Unsuited(f"NCCL was started for the GPUs of an earlier call; {problem}")
        run: Callable[[Call], None] = self._run
        # NCCL's form of Reduce_scatter in place is not MPI's.
        if call.bucket or library.widens(call.reduction) or (call.family == "Reduce_scatter" and any_in_place):
            run = functools.partial(pack.run, context, pack.Needs("nccl"), self._run)
        return functools.partial(self._in_turn, run)

    def close(self) -> None:
        """Collective."""
        if self._comm is None:
            return
        if problem := self._await_kernels():
            log(ERROR, problem)
        elif problem := self._complete(self._comm.finalize):
            log(WARNING, self._fail(problem))
        else:
            self._end(self._comm.destroy)

    def _check(self) -> None:
        if self._given_up:
            raise type(self._given_up)(*self._given_up.args)

    def _start(self, device: Device) -> None:
        team, identity, problem = self._team, b"", None
        try:
            binding = _load()
            identity = binding.unique_id() if team.rank == 0 else b""
        except Exception as error:
            problem = error_text(error)
        if problem := team.agree(problem):
            self._given_up = Unsuited(f"NCCL does not load on {problem}")
            return
        crowded = f"{_MAX_COMMUNICATORS} communicators use NCCL already: free some"
        if problem := team.agree(crowded if len(_live) >= _MAX_COMMUNICATORS else None):
            raise Unavailable(problem)
        identity = team.merge(identity, lambda first, _: first)
        self._device, self._comm = device, libnccl.Communicator(binding)
        _live.add(self._comm)
        if problem := self._complete(functools.partial(self._comm.start, team.size, identity, team.rank)):
            self._give_up(f"NCCL did not start on {problem}")

    def _in_turn(self, run: Callable[[Call], None], call: Call) -> None:
        self._check()
        mine = _launching.acquire(blocking=False)
        try:
            if busy := self._team.agree(None if mine else "another thread is in a call of NCCL's"):
                raise Unsuited(busy)
            if not self._connected:
                self._connect()
            run(call)
        finally:
            if mine:
                _launching.release()

    def _connect(self) -> None:
        """Collective. Broadcasts a spare byte, as NCCL connects to its peers in the first launch.

        An aborted kernel writes garbage, and nothing tells whether a launch that was in progress came to one. So a
        wrong network must show before the user's arrays are at stake, or the call could not go another way.
        """
        comm, device = self._comm, self._device
        assert comm and device

        def launch() -> None:
            with comm.group():
                comm.broadcast(_spare_byte(device), _spare_byte(device), 1, 0, _stream_of(device).handle)

        if problem := self._complete(launch):
            self._give_up(f"NCCL did not connect on {problem}")
            self._check()
        self._connected = True

    def _run(self, call: Call) -> None:
        refused = True

        def launch() -> None:
            nonlocal refused
            self._launch(call)
            refused = False

        if problem := self._complete(launch):
            problem = self._fail(problem)
            untouched = not self._may_be_running and self._team.merge(refused, operator.and_)
            raise (Unavailable if untouched else CollectiveError)(problem)
        if call.queued:
            self._may_be_running = True
            call.device.stream.follow(_stream_of(call.device).handle)
        elif problem := self._await_kernels():
            raise CollectiveError(problem)

    def _launch(self, call: Call) -> None:
        assert self._comm
        stream = _stream_of(call.device).handle
        if call.queued:
            call.device.stream.precede(stream)
        with self._comm.group():
            if call.reduction:
                _add_reduction(self._comm, call, call.reduction, self._team.rank, stream)
            else:
                _add_copies(self._comm, call, self._team.rank, stream)

    def _complete(self, begin: Callable[[], None]) -> str | None:
        """Collective. Makes a call of NCCL's, and polls until it has taken effect. Returns any rank's problem."""
        comm, device, start = self._comm, self._device, time.monotonic()
        assert comm and device
        begin_once = functools.cache(lambda: device.within(begin))

        def done() -> bool:
            begin_once()
            if comm.ready():
                return True
            if (waited := time.monotonic() - start) > _PATIENCE:
                raise TimeoutError(f"no answer in {_PATIENCE:g} seconds")
            if waited > _SPIN:
                time.sleep(_NAP)
            return False

        return self._team.watch(done)

    def _await_kernels(self) -> str | None:
        """Collective. Returns the problem, if there is one."""
        comm = self._comm
        assert comm
        recorded = functools.cache(lambda: _stream_of(self._device).record())

        def done() -> bool:
            return comm.ready() and recorded().done

        if problem := self._team.watch(done):
            return self._fail(problem)
        self._may_be_running = False
        return None

    def _fail(self, problem: str) -> str:
        """Returns what to tell the caller."""
        self._give_up(problem := f"NCCL failed on {problem}")
        return problem + ". Earlier stream-ordered calls may not have finished" * self._may_be_running

    def _give_up(self, reason: str) -> None:
        assert self._comm
        self._given_up = Unavailable(reason)
        self._end(self._comm.abort)

    def _end(self, end: Callable[[], None]) -> None:
        """Collective. `end` blocks, so the ranks come here straight from an agreement, and need no more of MPI."""
        comm, self._comm = self._comm, None
        assert comm and self._device
        with Attempt() as attempt:
            self._device.within(end)
        _live.discard(comm)
        if problem := self._team.agree(attempt.problem):
            log(WARNING, f"NCCL did not free its communicator on {problem}")


def _add_reduction(comm: libnccl.Communicator, call: Call, reduction: Reduction, rank: int, stream: int) -> None:
    dtype = _type_for(reduction)
    kind, size, op = libnccl.TYPES[dtype], dtype.itemsize, libnccl.OPS[reduction.op]
    send, recv = (call.send or call.first).address, call.first.address
    if call.method == "Allreduce":
        comm.all_reduce(send, recv, call.nbytes // size, kind, op, stream)
        return
    if call.method == "Reduce":
        assert call.root is not None
        comm.reduce(send, recv, call.nbytes // size, kind, op, call.root, stream)
        return
    sends, _ = call.ranges(rank)
    if len({nbytes for _, nbytes in sends}) == 1:
        comm.reduce_scatter(send, recv, sends[0][1] // size, kind, op, stream)
        return
    for peer, (offset, nbytes) in enumerate(sends):
        if nbytes:
            comm.reduce(send + offset, recv if peer == rank else 0, nbytes // size, kind, op, peer, stream)


def _add_copies(comm: libnccl.Communicator, call: Call, rank: int, stream: int) -> None:
    send, recv = (call.send or call.first).address, call.first.address
    if call.method == "Bcast":
        assert call.root is not None
        comm.broadcast(send, recv, call.nbytes, call.root, stream)
        return
    sends, recvs = call.ranges(rank)
    if call.method == "Allgather":
        comm.all_gather(send + sends[0][0], recv, sends[0][1], stream)
        return
    for peer, (offset, nbytes) in enumerate(recvs):
        if call.method == "Alltoall":
            comm.send(send + sends[peer][0], sends[peer][1], peer, stream)
            comm.recv(recv + offset, nbytes, peer, stream)
        elif nbytes:
            comm.broadcast(send + sends[0][0] if peer == rank else recv + offset, recv + offset, nbytes, peer, stream)
