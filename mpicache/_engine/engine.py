"""Runs one communicator's calls: small ones at once, the others by a plan that all ranks agree on."""

import functools
import sys
import time
from collections.abc import Callable, Sequence

from mpi4py import MPI

from .._calls.call import UNEVEN, Call, mark_producers, wait_for_producers
from .._control import consistency
from .._control.monitor import Monitor
from .._control.plane import Attempt
from .._device import Device
from .._device.base import Event
from .._diagnostics.counters import clocks, count_call, count_fallback, tally
from .._diagnostics.flight_recorder import OUTCOME, note
from .._errors import CollectiveError, error_text
from .._runtime import threads
from .._runtime.log import INFO, is_logged, log
from .._transports import library, nccl, peer_info
from .._transports.context import Context, Local, Unavailable
from .._transports.direct import stream_ordered
from .._transports.levels import Levels
from .._transports.staged import single_shot
from . import choice
from .call_cache import Repeats
from .plan import NOT_ALLOWED, Plan
from .tasks import Backlog, Operation, Queued

_Ready = Sequence[Event] | None
"""Stands for the work that a call follows. None means all that has been queued by now."""

# Plans remember failures, whose cause may have passed.
_FAILURES_BEFORE_RETRY = 200
_NO_THREAD = "a rank has no thread for it, as it is ending or can start none, so the MPI library runs it"
_BLOCKS = "only direct, shared and nccl, with every rank's arrays on a GPU, can return before the GPU has finished"


class Engine:
    def __init__(self, context: Context, set_up: Callable[[MPI.Intracomm, Monitor, Local], "Engine"]) -> None:
        self.context = context
        self.monitor = context.team.monitor
        self.checks = context.settings.checks
        """Every collective passes the gate first."""
        self.eager_limit = choice.eager_limit(context)
        self.repeats = Repeats()
        self.nccl = nccl.Session(context.team)
        self.closed = False
        self.children = 0
        """How many communicators have been made from this one."""
        self.helpers: dict[object, tuple[Engine | None, ...]] = {}
        """Those of Bcast_sharded. All ranks have the same keys."""
        self.levels: Levels | None = None
        self._set_up = set_up
        self._uneven_calls_exchange = choice.may_leave_library(context) or not self.eager_limit
        self._backlog = Backlog()
        self._in_library: list[Operation] = []
        self._failures = 0
        self._explained: set[tuple[str, str]] = set()

    def exchanges(self, method: str, nbytes: int) -> bool:
        """Whether a call starts with an exchange. All ranks get the same answer."""
        return self._uneven_calls_exchange if method in UNEVEN else nbytes > self.eager_limit

    def defers(self, call: Call) -> bool:
        """Whether the nonblocking form can be left to `start`. A user's op may be freed before it has run."""
        return (
            self.context.threads
            and (self.checks or self.exchanges(call.method, call.nbytes))
            and (call.op is None or call.op.is_predefined)
        )

    def run(self, call: Call) -> None:
        if not (call.fingerprint or self.exchanges(call.method, call.nbytes)):
            self._run_small(call)
            return
        if self._backlog.pending:
            self._backlog.drain()
        self._run_noted(self._run_planned, call, None)

    def admit(self, claim: consistency.Claim, where: str) -> None:
        """Collective, before a blocking call."""
        if self._backlog.pending:
            self._backlog.drain()
        consistency.admit(self.context.team, claim, where)

    def admit_later(self, claim: consistency.Claim) -> Queued:
        """For a call that is nothing but its check."""
        check = functools.partial(consistency.admit, self.context.team, claim, consistency.origin(), "done")
        return self._backlog.add_or_run(check, None)

    def queue(self, call: Call, device: Device, stream: int) -> None:
        """Run a call that is `queued`, in the order of the user's stream on `device`. It exchanges at any size."""
        if self._backlog.pending:
            self._backlog.drain()
        ours = call.device is device
        try:
            if ours:
                device.stream.follow(stream)
            else:
                device.wait(stream)
                wait_for_producers(call.send, call.recv, whole_device=True)
            if not call.device.is_host:
                stream_ordered.announce(self.context, call.device)
                if not ours:
                    count_fallback(call.label, "stream", "the stream is on another GPU than the arrays", trouble=True)
        except Exception as error:
            self.refuse(call.label, error, later=False)
            raise
        try:
            self._run_noted(self._run_planned, call, ())
        finally:
            if ours:
                device.stream.precede(stream)
            else:
                call.device.stream.synchronize()

    def drain(self) -> None:
        """Finish the nonblocking calls that use the private communicator."""
        self._backlog.drain()
        while self._in_library:
            self._in_library.pop().wait()

    def carry(self, call: Call) -> str:
        """Run part of a larger call, which waits for the producers and does the counting. Returns the transport."""
        return self._run_planned(call, ())

    def start(self, call: Call, keep: object, then: Callable[[], None] | None = None) -> Operation:
        """Queue a call, and `then` after it. `keep` owns its buffers."""
        try:
            ready = mark_producers(call.send, call.recv, self.context.settings.sync_device)
        except Exception as error:
            self.refuse(call.label, error, later=True)
            raise
        team = self.context.team
        check = self.checks and (consistency.claim_of(call, team.rank, team.size), consistency.origin())

        def work(keep: object = keep) -> None:
            """Its frame holds the arrays, for Monitor to keep if the call is abandoned."""
            threads.adopt(call.device)
            begun = clocks.running and time.perf_counter()
            try:
                if check:
                    consistency.admit(team, *check)
                self.monitor.may_be_recalled = not check
                run = self._run_planned if self.exchanges(call.method, call.nbytes) else self._run_deferred
                transport = self._run_noted(run, call, ready)
            finally:
                if then and not self.monitor.failure:
                    then()
            if begun:
                tally(call.label, transport).seconds += (seconds := time.perf_counter() - begun)
                clocks.collectives += seconds

        if check:
            return self._backlog.add_or_run(work, keep)
        return self._backlog.add(work, keep) or self._start_in_library(call, keep)

    def _start_in_library(self, call: Call, keep: object) -> Operation:
        """With no thread, this rank cannot answer the others later. So it posts all of its part now: a fingerprint
        that sends them to the library's nonblocking form, and that form."""
        self._backlog.drain()
        if self.monitor.failure:
            raise self.monitor.refusal()
        count_fallback(call.label, "request", _NO_THREAD, trouble=not (sys.is_finalizing() or threads.abandoned))
        announce = functools.partial(self.context.links.send_to_library, peer_info.REFUSED)
        operation = single_shot.start(self.context, self.context.team.private, call, keep, announce)
        assert isinstance(operation, Operation)
        self._in_library = [*(each for each in self._in_library if not each.done), operation]
        return operation

    def refuse(self, label: str, error: Exception, later: bool) -> None:
        """Tell the others, in the exchange that they will make, that this rank cannot make the call."""

        def announce() -> None:
            with self.monitor.during(label) as entry, self.context.links.mappings.lock:
                self._announce(error)
                entry[OUTCOME] = type(error).__name__

        if later and self.checks:
            self.admit_later(consistency.refusal(label, error)).ignore()
        elif later:
            self._backlog.add_or_run(announce, None).ignore()
        else:
            self._backlog.drain()
            announce()

    def agree(self, label: str, problem: str | None) -> str | None:
        """Collective. The first problem that any rank has."""
        self._backlog.drain()
        with self.monitor.during(label):
            return self.context.team.agree(problem)

    def return_scratch(self) -> None:
        """Collective. After it, `close` waits for nobody."""
        self.context.links.give_back()

    def close(self) -> None:
        self.drain()
        self.closed = True
        if self.monitor.failure:
            # What the others may still use, or would have to help to close, stays.
            self.context.team.close()
            return
        self.close_helpers()
        if self.levels:
            self.context.links.followers.clear()
            self.levels.close()
        self.nccl.close()
        with self.context.links.mappings.lock:
            self.context.links.reset()
        self.context.team.close()

    def split(self, colour: int | None, key: int, local: Local) -> "Engine | None":
        """Collective. An engine for the ranks that give the same colour."""
        comm = self.context.team.private.Split(MPI.UNDEFINED if colour is None else colour, key)
        if not comm:
            return None
        helper = self._set_up(MPI.Intracomm(comm), self.monitor, local)
        self.context.links.followers.append(helper.context.links)
        return helper

    def close_helpers(self) -> None:
        """Collective."""
        while self.helpers:
            for helper in filter(None, self.helpers.popitem()[1]):
                self.context.links.followers.remove(helper.context.links)
                helper.close()

    def _await_producers(self, call: Call, ready: _Ready) -> None:
        begun = clocks.running and time.perf_counter()
        self.monitor.on_gpu = True
        try:
            if ready is None:
                wait_for_producers(call.send, call.recv, self.context.settings.sync_device)
            else:
                for event in ready:
                    event.synchronize()
        finally:
            self.monitor.on_gpu = False
        if begun:
            clocks.own_kernels += time.perf_counter() - begun

    def _run_noted(self, run: Callable[[Call, _Ready], str], call: Call, ready: _Ready) -> str:
        """Monitor.during would cost a repeated call several microseconds."""
        entry = self.monitor.begin(call.label, call)
        try:
            entry[OUTCOME] = transport = run(call, ready)
        except BaseException as error:
            self.monitor.fail(entry, error)
            raise
        count_call(call.label, transport, call.nbytes)
        return transport

    def _run_deferred(self, call: Call, ready: _Ready) -> str:
        """A small call that was queued only for its check."""
        self._await_producers(call, ready)
        return self._run_eager(self.context.team.private, call)

    def _run_small(self, call: Call) -> None:
        if self.monitor.failure:
            raise self.monitor.refusal()
        note(entry := [call.label, call, self.monitor, None])
        try:
            self._await_producers(call, None)
            entry[OUTCOME] = transport = self._run_eager(self.context.team.comm, call)
        except BaseException as error:
            entry[OUTCOME] = type(error).__name__
            raise
        count_call(call.label, transport, call.nbytes)

    def _run_planned(self, call: Call, ready: _Ready) -> str:
        links = self.context.links
        with links.mappings.lock:
            try:
                fingerprint = call.fingerprint = call.fingerprint or self._fingerprint(call)
                self._await_producers(call, ready)
            except Exception as error:
                self._announce(error)
                raise
            plan: Plan | None
            key, plan = links.look_up(fingerprint)
            if plan is None:
                if links.any_sent_to_library(key):
                    count_fallback(call.label, "request", _NO_THREAD, trouble=False)
                    single_shot.meet_request(self.context, self.context.team, call)
                    return single_shot.transport(call)
                if links.all_start_with_one(key):
                    return self._run_eager(self.context.team.private, call)
                links.remember(key, plan := Plan(self, call))
                if is_logged(INFO):
                    what = plan.summary if call.label == call.method else f"{call.label} ({plan.summary})"
                    self._explain(what, plan.first.transport, f": {plan.why}")
            number, route = 0, plan.first
            while True:
                for transport, reason, trouble in route.fallbacks:
                    self.fall_back(call.label, transport, reason, trouble)
                try:
                    route.run(call) if route.queues or not call.queued else self._run_blocking(route.run, call)
                    break
                except Unavailable as failure:
                    self.fall_back(call.label, route.transport, str(failure), failure.trouble)
                    route = plan.route(number := number + 1)
                except CollectiveError:
                    # Copies that were queued before the failure must not outlive the caller's arrays.
                    with Attempt():
                        if not (call.queued or self.monitor.failure):
                            call.device.stream.synchronize()
                    raise
            self.tidy()
            return route.transport

    def _run_blocking(self, run: Callable[[Call], None], call: Call) -> None:
        """For a call that is `queued`."""
        count_fallback(call.label, "stream", _BLOCKS, trouble=False)
        call.device.stream.synchronize()
        blocking = Call(call.method, call.send, call.recv, call.op, call.root, call.nbytes)
        blocking.receives = call.receives
        run(blocking)

    def tidy(self) -> None:
        """Collective, at the end of a call that holds the mappings' lock."""
        links = self.context.links
        if self._failures >= _FAILURES_BEFORE_RETRY:
            self._failures = 0
            links.reset()
        links.mappings.trim()

    def _fingerprint(self, call: Call) -> bytes:
        """Counts of the v forms often change with every call. Where no rank would gain from a plan, none is made."""
        native = call.device.is_host and "native" in self.context.settings.transport
        for_library = call.method in UNEVEN and call.nbytes <= (library.MAX_BYTES if native else self.eager_limit)
        return peer_info.fingerprint(call, self.context.team.rank, for_library)

    def fall_back(self, label: str, transport: str, reason: str, trouble: bool) -> None:
        """All ranks get here together, so their counts of failures stay equal."""
        count_fallback(label, transport, reason, trouble)
        self._failures += trouble

    def _announce(self, error: Exception) -> None:
        self.context.links.look_up(peer_info.REFUSED)
        self.context.links.introduce(error_text(error))

    def _run_eager(self, comm: MPI.Intracomm, call: Call) -> str:
        allowed = self.context.settings.transport
        transport = single_shot.transport(call)
        if call.device.is_host and not self.context.settings.reproducible:
            library.run_native(comm, call)
        else:
            single_shot.run(self.context, comm, call)
        if call.nbytes and transport not in allowed:
            transport = "staged"
            if transport not in allowed:
                count_fallback(call.label, ",".join(allowed), NOT_ALLOWED, trouble=True)
        if is_logged(INFO):
            unseen = call.method in UNEVEN and not self._uneven_calls_exchange
            why = "at every size here" if unseen else f"up to the eager limit of {self.eager_limit} bytes"
            self._explain(call.method, transport, f" {why}")
        return transport

    def _explain(self, what: str, transport: str, why: str) -> None:
        if (what, transport) not in self._explained:
            self._explained.add((what, transport))
            log(INFO, f"{what} takes {transport}{why}")
