"""The engine, through which every collective on buffers goes, whatever its form."""

import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from mpi4py import MPI

from .._calls.arguments import BUILDERS
from .._calls.call import Call
from .._calls.kinds import ALLTOALLV, ON_STREAM, Kind
from .._calls.lists import ListCall
from .._calls.on_stream import OnStream
from .._control import consistency
from .._control.monitor import Monitor
from .._core import native
from .._diagnostics.counters import clocks, count_call, count_fallback, tally
from .._diagnostics.flight_recorder import OUTCOME, Entry, note
from .._runtime import frames, threads
from .._transports import exchange
from .._transports.context import Local, process_defaults
from .._transports.staged import single_shot
from . import call_cache, polling, producers, setup
from .channels import Channels, collectives
from .planner import NO_THREAD, Planner
from .producers import Ready
from .progress import ProgressQueue
from .slots import PersistentRun, Slots
from .task import Task

_EARLY = (
    "the communicator is not set up, and a nonblocking call may not wait for that. "
    "Any blocking collective on it, or mpicache.wrap(comm), sets it up"
)
_EARLY_CALLS_BEFORE_WARNING = 20
_CLASSES: dict[int, type[MPI.Comm]] = {
    MPI.CART: MPI.Cartcomm,
    MPI.GRAPH: MPI.Graphcomm,
    MPI.DIST_GRAPH: MPI.Distgraphcomm,
}
_serials = itertools.count()

when_early: list[Callable[[], None]] = []
"""Called when a nonblocking collective has to do without set-up."""


@contextlib.contextmanager
def _timed(label: str) -> Iterator[list[str]]:
    """Time a request's work, if calls are timed. The caller appends the transport that it took."""
    begun, taken = clocks.running and time.perf_counter(), []  # type: ignore[var-annotated]
    yield taken
    if begun:
        tally(label, taken[0]).seconds += (seconds := time.perf_counter() - begun)
        clocks.collectives += seconds


class Engine:
    """Runs one communicator's collectives. Until set-up, and on an intercommunicator, the MPI library gets each whole.

    A blocking call goes to `run`. A nonblocking one goes to `submit`, which either posts it to the library or queues
    it, to be `run` on a progress thread.
    """

    def __init__(self, comm: MPI.Comm) -> None:
        self.is_intra = not comm.is_inter
        kind = _CLASSES.get(comm.topology, MPI.Intracomm) if self.is_intra else MPI.Intercomm
        self.comm: MPI.Comm = kind(comm)
        """The program's, unwrapped: small calls must meet those of ranks that went straight to the library."""
        self.monitor, self.serial = Monitor(comm), next(_serials)
        self.planner: Planner | None = None
        self.ring: Any = None
        """The compiled ring of calls, where the ranks agree through shared memory."""
        self.channels: Channels | None = None
        """The ways of messages on GPUs, and of the kinds of collective that are not planned."""
        self.library_runs_unplanned = not self.is_intra
        """It is settled that those kinds go to the MPI library."""
        self.checks = self.closed = False
        self.native_limit = self.reduce_limit = -1
        """The sizes up to which NumPy arrays may bypass the engine, in a copy and in a reduction."""
        self.uneven_is_native = False
        """They may do so at any size in the kinds whose size no rank knows."""
        self.early_calls = 0
        """Nonblocking collectives that have had to do without set-up. The next Barrier then makes it."""
        self.children = 0
        """How many communicators have been made from this one."""
        self.spare_calls = 0
        """How many more small blocking calls may do without set-up."""
        self._queue = ProgressQueue()
        self._in_library: list[Task] = []

    @functools.cached_property
    def local(self) -> Local:
        """The parameters and caches: the process's, until set-up."""
        return process_defaults()

    def set_up(self, label: str, local: Local | None = None) -> Planner:
        """Collective the first time, which is also the only time that `local` can replace the process's parameters."""
        if self.planner is None:
            self._start(label, local, None)
        assert self.planner
        return self.planner

    def may_put_off_set_up(self) -> bool:
        """Whether this rank would give a small blocking call to the MPI library, and leave set-up to a later one."""
        if self.planner or self.early_calls or not self.spare_calls:
            return False
        settings = self.local.settings
        return {"native", "staged"} <= set(settings.transport) and not (settings.checks or settings.reproducible)

    def put_off_set_up(self, label: str, call: consistency.Signature) -> bool:
        """Collective, in place of `set_up`, which it makes unless all ranks put it off for the same call."""
        self.spare_calls -= 1
        self._start(label, None, call)
        return self.planner is None

    def _start(self, label: str, local: Local | None, call: consistency.Signature | None) -> None:
        if (made := setup.start(self.comm, self.monitor, label, local, call)) is None:
            return
        planner, self.channels = made
        self.planner = planner
        self.local, settings = planner.context, planner.context.settings
        self.checks, self.early_calls = settings.checks, 0
        self.library_runs_unplanned = self.channels is None
        if planner.slots:
            self.ring, planner.slots.go_on = planner.slots.ring, self._take_over
        if not (planner.slots and planner.slots.all_have_records):
            self.native_limit = planner.eager_limit if "native" in settings.transport else -1
            self.reduce_limit = -1 if settings.reproducible else self.native_limit
            self.uneven_is_native = not planner.exchanges(ALLTOALLV, 0)

    def run(self, call: Call | ListCall, arguments: Sequence[object], ready: Ready = None) -> str:
        """Collective. Run a call, record it and count it. `arguments` own its buffers.

        With `ready` it is the call's turn already. Returns the transport.
        """
        if self.channels and isinstance(call, Call) and not call.kind.planned:
            return collectives.run(self.channels, call, arguments)
        planner, entry = self.planner, [call.label, call, self.monitor, None]
        if not (planner and planner.slots and planner.has_record(call)):
            return self._run_by(None, call, arguments, entry, ready)
        # With the check, a request writes its record only when its turn comes.
        if self.checks and ready is None:
            self.drain_requests()
        note(entry)
        try:
            op = planner.slots.run(call, arguments, ready, entry)
        except BaseException as error:
            entry[OUTCOME] = entry[OUTCOME] or type(error).__name__
            raise
        if op.route < native.LIBRARY and op.route != native.DISMISSED:
            return str(op.transport)
        return self._run_by(op, call, arguments, entry, ready)

    def _run_by(self, op: Any, call: Call | ListCall, arguments: Sequence[object], entry: Entry, ready: Ready) -> str:
        """Run a call by a plan or in the library. With an `op` it has a record, and its producers are done."""
        monitor, planner = self.monitor, self.planner
        exchanges = planner and (
            isinstance(call, ListCall)
            or call.stream_ordered
            or (call.kind.planned and planner.exchanges(call.kind, call.nbytes))
            or (op and op.route == native.REPLANNED and not op.is_sloppy)
        )
        is_private = bool(op) and op.route != native.DISMISSED
        # Any other call leaves the queue and the monitor alone, as a progress thread may be using them.
        in_turn = exchanges or is_private or ready is not None
        if in_turn and ready is None and self._queue.pending:
            self._queue.drain()
        if not op:
            note(entry)
        if in_turn:
            monitor.entry, monitor.arguments = entry, arguments
        try:
            if planner and op and op.route == native.LIBRARY and isinstance(call, Call):
                transport = planner.carry_by_library(call)
            elif planner and op and op.route == native.POLLED and isinstance(call, Call):
                transport = planner.meet_request(call)
            elif planner and exchanges:
                likeness = op.likeness if op and op.route == native.NCCL else None
                transport = planner.carry_by_plan(call, () if op else ready, likeness)
            else:
                transport = self._run_eagerly(call, () if op else ready, is_private or ready is not None)
            entry[OUTCOME] = transport
        except BaseException as error:
            entry[OUTCOME] = type(error).__name__
            # An interrupt can come at any point, while other errors keep the ranks in step.
            if planner and in_turn and not isinstance(error, Exception):
                planner.context.control.abort(error)
            raise
        finally:
            if in_turn:
                monitor.arguments = ()
                monitor.owned.clear()
        # A list can take several transports, so its plan counts it.
        if type(call) is Call:
            count_call(call.label, transport, call.nbytes)
        return transport

    def _take_over(self, op: Any) -> None:
        """Go on with a call that the ring does not carry: now, or if it has a request, in the progress queue."""
        if op.stream:
            device, handle = op.stream
            call = self._call_of(op).on(OnStream(device, device.stream_at(handle)))
            self._run_by(op, call, op.arguments, op.entry, None)
        elif not op.is_request:
            self._run_by(op, self._call_of(op), op.arguments, op.entry, None)
        elif op.has_no_thread:
            task = op.task = self._post_in_turn(call := self._call_of(op), op.arguments, MPI.Request)
            op.entry[OUTCOME] = single_shot.transport(call)
            task.ignore()
            task.then(lambda task: op.conclude(task.error))
        else:
            op.task = self._queue.add_or_run(functools.partial(self._conclude, op))
            op.task.ignore()

    def _conclude(self, op: Any) -> None:
        try:
            threads.adopt((call := self._call_of(op)).device)
            try:
                with _timed(call.label) as taken:
                    taken.append(self._run_by(op, call, op.arguments, op.entry, ()))
            finally:
                if op.follower and op.route != native.POLLED and not self.monitor.failure:
                    op.follower.after_plan()
        except BaseException as error:
            op.conclude(error)
        else:
            op.conclude(None)

    def _call_of(self, op: Any) -> Call:
        if op.described:
            return cast(Call, op.described)
        method = ON_STREAM[op.method.python.kind] if op.stream else op.method.python
        key = call_cache.key_of(self.serial, method, op.arguments, {})
        call: Call | None = call_cache.find(key)
        if call is None:
            try:
                call = BUILDERS[method.kind](self.comm, *op.arguments).named(method.label, method.form)
            except Exception as error:
                # An array has changed under its request, and the others have gone ahead.
                self.monitor.abort(error, op.entry)
                raise
            if call_cache.may_repeat(call, self.local.settings.sync_device):
                call_cache.remember(key, call, op.arguments)
        return call

    def defers(self, call: Call) -> bool:
        """Whether a request for this call runs in the progress queue. A user's op may be freed before it has run."""
        if not (self.planner and self.planner.context.threads and call.kind.planned):
            return False
        return (self.checks or self.planner.exchanges(call.kind, call.nbytes)) and (
            call.op is None or call.op.is_predefined
        )

    def starts_in_channel(self, kind: Kind) -> bool:
        """Whether a request of this kind is made of messages of ours."""
        return bool(self.channels and self.channels.takes_requests and not kind.planned)

    def submit(self, call: Call, keep: Sequence[object], then: Callable[[], None] | None = None) -> MPI.Request | Task:
        """Start a nonblocking call. `keep` owns its buffers.

        A call with a callback, `then`, is always queued. The callback runs after it, unless the communicator aborted.
        """
        if self.channels and self.starts_in_channel(call.kind):
            return collectives.start(self.channels, call, keep)
        if (planner := self.planner) and planner.slots and self._starts_in_ring(planner, planner.slots, call):
            return self._start_in_ring(planner.slots, call, keep, then)
        if not (then or self.defers(call)):
            self.note_if_early(call.kind, call.label, not call.device.is_host)
            return polling.post(self.local, self.comm, call, keep)
        call.retain()
        try:
            ready = producers.mark(call.send, call.recv, self.local.settings.sync_device)
        except Exception as error:
            self.refuse(call.label, error, later=True)
            raise
        check = self.checks and (consistency.signature_of(call, self.comm.rank, self.comm.size), frames.caller())

        def work() -> None:
            threads.adopt(call.device)
            with _timed(call.label) as taken:
                try:
                    if check:
                        consistency.verify(self.set_up(call.label).context.control, *check)
                    self.monitor.may_be_recalled = not check
                    taken.append(self.run(call, keep, ready))
                finally:
                    if then and not self.monitor.failure:
                        then()

        if check:
            return self._queue.add_or_run(work)
        return self._queue.add(work) or self._post_in_turn(
            call, keep, self.set_up(call.label).context.plans.send_to_library
        )

    def _starts_in_ring(self, planner: Planner, slots: Slots, call: Call) -> bool:
        takes = slots.ring.takes_requests and planner.has_record(call)
        return takes and (slots.carries(call) or self.defers(call))

    def _start_in_ring(self, slots: Slots, call: Call, keep: Sequence[object], then: Callable[[], None] | None) -> Task:
        if not (native.has_threads() or (not then and slots.senders_may_leave(call))):
            slots.ring.drain(leavers_too=False)
            return self._post_in_turn(call, keep, functools.partial(slots.send_to_library, call))
        entry = [call.label, call, self.monitor, None]
        run = PersistentRun(then) if then else None
        op = slots.start(call, keep, entry, run)
        note(entry)
        if run:
            run.op = op
        return run or cast(Task, op)

    def note_if_early(self, kind: Kind, label: str, on_gpu: bool) -> None:
        """Count a nonblocking call that would have used set-up.

        That cannot be started in the background: Open MPI mismatches an Idup with later nonblocking calls.
        """
        if self.planner is None and kind.planned and self.is_intra:
            for action in when_early:
                action()
            self.early_calls += 1
            if on_gpu:
                persists = self.early_calls >= _EARLY_CALLS_BEFORE_WARNING
                count_fallback(label, "direct", f"{'again and again ' * persists}{_EARLY}", trouble=persists)
        elif self.planner is None and self.is_intra and on_gpu:
            count_fallback(label, "direct", _EARLY, trouble=False)

    def verify(self, signature: consistency.Signature) -> None:
        """Collective. The consistency check before a blocking call."""
        self.drain_requests()
        consistency.verify(self.set_up(signature.text).context.control, signature, frames.caller())

    def verify_later(self, signature: consistency.Signature) -> Task:
        """A request that is nothing but its check."""
        control = self.set_up(signature.text).context.control
        return self._queue.add_or_run(
            functools.partial(consistency.verify, control, signature, frames.caller(), "done")
        )

    def refuse(self, label: str, error: Exception, later: bool) -> None:
        """Tell the others, in the exchange that they will make, that this rank cannot make the call."""
        planner = self.set_up(label)

        def announce() -> None:
            with self.monitor.during(label) as entry:
                if planner.slots:
                    planner.slots.refuse(error, later=False)
                else:
                    with planner.context.plans.registrations.lock:
                        exchange.refuse(planner.context, error)
                entry[OUTCOME] = type(error).__name__

        if later and self.checks:
            self.verify_later(consistency.refusal(label, error)).ignore()
        elif later and planner.slots:
            planner.slots.refuse(error, later=True)
        elif later:
            self._queue.add_or_run(announce).ignore()
        else:
            self.drain_requests()
            announce()

    def first_error(self, label: str, error: Exception | str | None) -> str | None:
        """Collective. The first error that any rank has, in words."""
        control = self.set_up(label).context.control
        self.drain_requests()
        with self.monitor.during(label):
            return str(found) if (found := control.first_error(error)) else None

    def drain(self) -> None:
        """Finish the nonblocking calls that use the private communicator."""
        self.drain_requests()
        while self._in_library:
            self._in_library.pop().wait()

    def drain_requests(self) -> None:
        """Finish those that are in the ring or in the progress queue."""
        if self.ring and not self.monitor.failure:
            self.ring.drain()
        self._queue.drain()

    def close(self) -> None:
        """Collective, before the communicator is freed."""
        if self.planner:
            self.drain()
        if self.channels:
            self.channels.close()
        self.channels, self.library_runs_unplanned = None, not self.is_intra
        planner, self.planner, self.ring, self.closed = self.planner, None, None, True
        self.native_limit, self.reduce_limit, self.uneven_is_native = -1, -1, False
        if planner:
            call_cache.forget(self.serial)
            with self.monitor.during("Free"):
                planner.close()
        self.monitor.close()

    def _run_eagerly(self, call: Call | ListCall, ready: Ready, in_turn: bool) -> str:
        """Give a call to the MPI library with no exchange. One that has its turn takes the private communicator."""
        assert isinstance(call, Call)
        if self.monitor.failure:
            self.monitor.check()
        producers.wait(call, ready, self.local.settings.sync_device, self.monitor)
        if self.planner and call.kind.planned:
            return self.planner.carry_eagerly(self.planner.context.control.comm if in_turn else self.comm, call)
        single_shot.run(self.local, self.comm, call)
        return single_shot.transport(call)

    def _post_in_turn(self, call: Call, keep: object, announce: Callable[[], MPI.Request]) -> Task:
        """With no thread, this rank cannot answer the others later. So it posts all of its part now, in the library's
        nonblocking form. `announce` sends the others there too."""
        context = self.set_up(call.label).context
        self._queue.drain()
        self.monitor.check()
        count_fallback(call.label, "request", NO_THREAD, trouble=not (sys.is_finalizing() or threads.abandoned))
        task = polling.post(context, context.control.comm, call, keep, announce)
        assert isinstance(task, Task)
        self._in_library = [*(each for each in self._in_library if not each.done), task]
        return task
