"""The nccl transport.

NCCL's kernels wait for their peers. So a rank launches one only when all have agreed to, and all processes launch
those of different communicators in one order. They have a stream to themselves, which nothing waits for until every
rank has launched. A captured call is launched on the program's stream, and its order is the graph's.

The communicator is nonblocking. The thread that makes a call polls it, which keeps MPI moving for the other ranks, and
is also the one that aborts it: no thread is inside NCCL then.
"""

import functools
import operator
import os
import threading
import time
from collections.abc import Callable

from ... import _device
from ..._calls import kinds
from ..._calls.call import Call
from ..._calls.kinds import Pattern
from ..._calls.peers import Peers
from ..._control.plane import Attempt, RankError
from ..._device import Device
from ..._device.base import Stream
from ..._device.cuda import libnccl
from ..._errors import CollectiveError
from ..._memory.graphs import Graph
from ..._runtime.log import ERROR, WARNING, log
from ..._runtime.shutdown import outlive_python
from .. import library, pack, peer_access
from ..base import Run, Transport, Unavailable, Unsuited
from ..context import Context
from . import operations

KINDS: tuple[kinds.Kind, ...] = (
    kinds.ALLREDUCE,
    kinds.REDUCE,
    kinds.BCAST,
    kinds.ALLGATHER,
    kinds.ALLGATHERV,
    kinds.ALLTOALL,
)
KINDS += (kinds.REDUCE_SCATTER, kinds.REDUCE_SCATTER_BLOCK)

_MAX_COMMUNICATORS = 8  # Each takes hundreds of megabytes of GPU memory, and a thread.
_PATIENCE = 120.0  # Seconds. Where the network is not as NCCL thinks, it can wait for a peer for ever.
_SPIN, _NAP = 0.01, 1e-3  # Seconds. A launch takes microseconds, and connecting leaves the core to NCCL's threads.

_launching = threading.Lock()
# Destroying one can wait for peers, which may have gone by the time that Python exits.
_live: set[libnccl.Communicator] = set()
outlive_python(_live)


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


class Nccl(Transport):
    """One communicator's use of NCCL, which starts with the first call that needs it."""

    takes_packed_lists = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._control = context.control
        self._comm: libnccl.Communicator | None = None
        self._device: Device | None = None
        self._connected = False
        self._may_be_running = False
        """A stream-ordered call has returned, and nobody has waited for its kernel."""
        self._graphs: list[Graph] | None = None
        """Those into which calls have been captured, from the first such call on."""
        self._given_up: Unavailable | None = None
        """Why it will not be used, on all ranks alike. Starting takes too long to try again."""

    def unsupported(self, call: Call, peers: Peers) -> str | None:
        if reason := super().unsupported(call, peers):
            return reason
        if call.kind is kinds.ALLTOALL and peers.any_in_place:
            return "it does not carry Alltoall in place"
        if not (peers.gpus_apart or self.context.settings.own_gpu):
            return "two ranks share a GPU"
        if call.kind not in KINDS or (call.kind is kinds.ALLTOALL and call.bucket):
            return f"it does not carry {call.kind.name}"
        return operations.lacks(call.reduction) if call.reduction else None

    def queues(self, call: Call, peers: Peers) -> bool:
        return True

    def prepare(self, call: Call, peers: Peers) -> Run:
        peer_access.require_for(self.context, call, peers, maps=False)
        # Its threads would make calls that ruin the capture.
        if call.on_stream and call.on_stream.graph and not (self._connected or self._given_up):
            raise Unsuited("NCCL cannot start during a capture: make the call once before you capture it")
        if self._comm is None and not self._given_up:
            self._start(call.device)
        self._check()
        if problem := self._control.first_error(None if call.device is self._device else "its array is on another GPU"):
            raise Unsuited(f"NCCL was started for the GPUs of an earlier call; {problem}")
        run: Run = self._run
        # NCCL's form of Reduce_scatter in place is not MPI's.
        if (
            call.bucket
            or library.widens(call.reduction)
            or (call.kind.pattern is Pattern.REDUCE_SCATTER and peers.any_in_place)
        ):
            run = functools.partial(pack.run, self.context, pack.Needs("nccl"), self._run)
        return functools.partial(self._in_turn, run)

    def close(self) -> None:
        if self._comm is None:
            return
        # Destroying it would wait for the graph's end.
        if self._graphs is not None and self._control.any(not all(each.is_destroyed() for each in self._graphs)):
            log(WARNING, "NCCL's communicator is not freed, as a CUDA graph uses it: destroy the graph first")
        elif failure := self._await_kernels():
            log(ERROR, failure)
        elif problem := self._complete(self._comm.finalize):
            log(WARNING, self._fail(problem))
        else:
            self._end(self._comm.destroy)

    def _check(self) -> None:
        if self._given_up:
            raise type(self._given_up)(*self._given_up.args)

    def _start(self, device: Device) -> None:
        control, identity = self._control, b""
        with Attempt() as attempt:
            binding = _load()
            identity = binding.unique_id() if control.rank == 0 else b""
        if problem := control.first_error(attempt.error):
            self._given_up = Unsuited(f"NCCL does not load on {problem}")
            return
        crowded = f"{_MAX_COMMUNICATORS} communicators use NCCL already: free some"
        if problem := control.first_error(crowded if len(_live) >= _MAX_COMMUNICATORS else None):
            raise Unavailable(problem)
        identity = control.allreduce(identity, lambda first, _: first)
        self._device, self._comm = device, libnccl.Communicator(binding)
        _live.add(self._comm)
        if problem := self._complete(functools.partial(self._comm.start, control.size, identity, control.rank)):
            self._give_up(f"NCCL did not start on {problem}")

    def _in_turn(self, run: Run, call: Call) -> None:
        self._check()
        mine = _launching.acquire(blocking=False)
        try:
            if busy := self._control.first_error(None if mine else "another thread is in a call of NCCL's"):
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
            text = self._fail(problem)
            untouched = not self._may_be_running and self._control.allreduce(refused, operator.and_)
            raise (Unavailable if untouched else CollectiveError)(text)
        if (on := call.on_stream) and on.graph:
            self._graphs = [*{on.graph, *(each for each in self._graphs or () if not each.is_destroyed())}]
        elif on:
            self._may_be_running = True
            on.stream.follow(_stream_of(call.device).handle)
        elif failure := self._await_kernels():
            raise CollectiveError(failure)

    def _launch(self, call: Call) -> None:
        assert self._comm
        on = call.on_stream
        stream = (on.stream if on and on.graph else _stream_of(call.device)).handle
        if on and not on.graph:
            on.stream.precede(stream)
        with self._comm.group():
            operations.add(self._comm, call, self._control.rank, stream)

    def _complete(self, begin: Callable[[], None]) -> RankError | None:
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

        return self._control.poll_until(done)

    def _await_kernels(self) -> str | None:
        """Collective. Wait for NCCL's stream. Returns the problem, if there is one."""
        comm = self._comm
        assert comm
        recorded = functools.cache(lambda: _stream_of(self._device).record())

        def done() -> bool:
            return comm.ready() and recorded().done

        if problem := self._control.poll_until(done):
            return self._fail(problem)
        self._may_be_running = False
        return None

    def _fail(self, problem: RankError) -> str:
        """Collective. Give NCCL up, and return what to tell the caller."""
        self._give_up(text := f"NCCL failed on {problem}")
        return text + ". Earlier stream-ordered calls may not have finished" * self._may_be_running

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
        if problem := self._control.first_error(attempt.error):
            log(WARNING, f"NCCL did not free its communicator on {problem}")


TRANSPORT = Nccl
