"""Choosing a transport with the other ranks, and running a call on it."""

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Hashable
from typing import Any

from mpi4py import MPI

from .._calls.call import Call
from .._calls.kinds import Kind
from .._calls.lists import ListCall
from .._control.plan_cache import PlanCache, Subject
from .._control.shared_plane import SharedControlPlane
from .._core import native
from .._diagnostics.counters import NOT_ALLOWED, count_fallback
from .._memory.graphs import Graph
from .._params.kinds import TRANSPORTS
from .._runtime.log import INFO, is_logged, log
from .._transports import exchange, library
from .._transports.base import Run, Transport, Unavailable
from .._transports.context import Context
from .._transports.direct.stream_messages import StreamMessages
from .._transports.staged import single_shot
from . import choice, producers
from .fused import ListPlan
from .fused.relay import Relays
from .plan import Plan
from .producers import Ready
from .slots import Slots

NO_THREAD = "a rank has no thread for it, as it is ending or can start none, so the MPI library runs it"
_CLASSES: dict[str, Callable[[Context], Transport]] = {
    name: importlib.import_module(f".._transports.{name}", __package__).TRANSPORT for name in TRANSPORTS
}
_MAPPING = ("direct", "shared")
"""The transports that a captured call gets anew, so that their mappings are its graph's."""


class Planner:
    """The part of an engine that set-up makes: the communicator's transports and its plans.

    By itself it is a sub-engine, which runs the parts of a larger call.
    """

    def __init__(self, context: Context) -> None:
        """Collective."""
        self.context = context
        self.eager_limit = choice.eager_limit(context)
        self.transports = {
            name: _CLASSES[name](context) for name in dict.fromkeys(("staged", *context.settings.transport))
        }
        self._uneven_calls_exchange = choice.may_leave_library(context) or not self.eager_limit
        self._sync_device, self._monitor = context.settings.sync_device, context.control.monitor
        self._relays = Relays(context)
        self._explained: set[tuple[str, str]] = set()
        self.nccl_runs: dict[Hashable, Run] = {}
        self.slots: Slots | None = None
        """Where the ranks agree through shared memory."""
        if isinstance(context.control, SharedControlPlane):
            self.slots = Slots(context, context.control, self.eager_limit, self._uneven_calls_exchange)

    @functools.cached_property
    def stream_messages(self) -> StreamMessages:
        return StreamMessages(self.context)

    def exchanges(self, kind: Kind, nbytes: int) -> bool:
        """Whether a call starts with an exchange. All ranks get the same answer."""
        return self._uneven_calls_exchange if kind.uneven else nbytes > self.eager_limit

    def has_record(self, call: Call | ListCall) -> bool:
        """Whether a call starts with a record in shared memory. All ranks get the same answer."""
        if self.slots is None or isinstance(call, ListCall) or call.stream_ordered:
            return self.slots is not None
        return call.kind.planned and (self.slots.all_have_records or self.exchanges(call.kind, call.nbytes))

    def carry(self, call: Call) -> str:
        """Collective. Run a part of a larger call, whose producers have finished. Returns the transport."""
        if self.slots is None or call.bucket:
            return self.carry_by_plan(call)
        op = self.slots.run(call, (), (), None)
        if op.route < native.LIBRARY:
            return str(op.transport)
        return self.carry_by_library(call) if op.route == native.LIBRARY else self.carry_by_plan(call)

    def carry_by_library(self, call: Call) -> str:
        """Collective. Run a call on host arrays whose records have sent it to the MPI library."""
        if self.slots and (reason := self.slots.why_no_single_copy) and "direct" in self.context.settings.transport:
            count_fallback(call.label, "direct", reason, trouble=False)
        return self.carry_eagerly(self.context.control.comm, call)

    def carry_by_plan(self, call: Call | ListCall, ready: Ready = (), likeness: Hashable = None) -> str:
        """Collective. Exchange fingerprints, and run the plan that they find. Returns the transport.

        NCCL maps nothing, so where a call has taken it, any other that has the same `likeness` needs no plan.
        """
        context, plans = self.context, self.context.plans
        if (run := self.nccl_runs.get(likeness)) and isinstance(call, Call):
            with contextlib.suppress(Unavailable), plans.registrations.lock:
                run(call)
                return "nccl"
            del self.nccl_runs[likeness]
        if self.slots:
            self.slots.ring.has_exports = True
        graph = call.on_stream and call.on_stream.graph
        with plans.registrations.lock:
            try:
                fingerprint = Subject.CAPTURE.fingerprint() if graph else call.fingerprint or self._fingerprint(call)
                producers.wait(call, ready, self._sync_device, self._monitor)
            except Exception as error:
                exchange.refuse(context, error)
                raise
            key, plan = plans.look_up(fingerprint)
            if plan is None:
                if isinstance(call, Call) and plans.any_sent_to_library(key):
                    return self.meet_request(call)
                if isinstance(call, Call) and plans.all_prefer_mpi(key):
                    return self.carry_eagerly(context.control.comm, call)
                plan = self._plan(call, graph)
                if not graph:
                    plans.remember(key, plan, plan.weight)
            transport: str = plan.run(call)
            if likeness and transport == plan.transport == "nccl":
                self.nccl_runs[likeness] = plan.first_run
            if plans.failures or plans.registrations.overfull:
                plans.tidy()
        if type(call) is ListCall:
            # Each bucket is a call of its own, between which other threads may close the mappings.
            transport = plan.run_buckets(self, self._relays, call)
        return transport

    def meet_request(self, call: Call) -> str:
        """Collective. Run a call in the library's nonblocking form, as a rank with no thread has."""
        count_fallback(call.label, "request", NO_THREAD, trouble=False)
        single_shot.meet_request(self.context, call)
        return single_shot.transport(call)

    def carry_eagerly(self, comm: MPI.Comm, call: Call) -> str:
        """Collective. Give a call to the MPI library with no exchange. Its producers must have finished."""
        allowed, transport = self.context.settings.transport, single_shot.transport(call)
        single_shot.run(self.context, comm, call)
        if call.nbytes and transport not in allowed:
            transport = "staged"
            if transport not in allowed:
                count_fallback(call.label, ",".join(allowed), NOT_ALLOWED, trouble=True)
        if is_logged(INFO):
            unseen = call.kind.uneven and not self._uneven_calls_exchange
            why = "at every size here" if unseen else f"up to the eager limit of {self.eager_limit} bytes"
            why = "as the slots in shared memory cannot carry it" if self.has_record(call) else why
            self._explain(call.kind.name, transport, f" {why}")
        return transport

    def close(self) -> None:
        """Collective."""
        context = self.context
        # After an abort, what the others may still use, or would have to help to close, stays.
        if not context.control.monitor.failure:
            self._relays.close()
            if "stream_messages" in vars(self):
                self.stream_messages.close()
            for transport in self.transports.values():
                transport.close()
            with context.plans.registrations.lock:
                context.plans.reset()
        context.control.close()

    def _fingerprint(self, call: Call | ListCall) -> bytes:
        if isinstance(call, ListCall):
            return Subject.LIST.fingerprint(
                b"%d %d" % (call.serial, call.on_stream.device.ordinal if call.on_stream else -1)
            )
        # Counts of the v forms often change with every call. Where no rank would gain from a plan, none is made.
        is_native = call.device.is_host and "native" in self.context.settings.transport
        prefers_mpi = call.kind.uneven and call.nbytes <= (library.MAX_BYTES if is_native else self.eager_limit)
        prefers_mpi &= not call.stream_ordered
        call.fingerprint = exchange.fingerprint(Subject.CALL, call, self.context.control.rank, prefers_mpi)
        return call.fingerprint

    def _plan(self, call: Call | ListCall, graph: Graph | None) -> Any:
        mapper, transports = self.context, self.transports
        if graph:
            mapper = dataclasses.replace(mapper, plans=PlanCache(mapper.control, sys.maxsize))
            graph.keep(mapper.plans.registrations)
            transports = transports | {name: _CLASSES[name](mapper) for name in _MAPPING if name in transports}
        if isinstance(call, ListCall):
            return ListPlan(self.context, call, mapper)
        plan = Plan(self.context, transports, call)
        if is_logged(INFO):
            what = plan.summary if call.label == call.kind.name else f"{call.label} ({plan.summary})"
            self._explain(what, plan.transport, f": {plan.why}")
        return plan

    def _explain(self, what: str, transport: str, why: str) -> None:
        if (what, transport) not in self._explained:
            self._explained.add((what, transport))
            log(INFO, f"{what} takes {transport}{why}")
