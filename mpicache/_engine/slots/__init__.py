"""Calls by their records in shared memory: the limits that the compiled ring applies, and all that it asks of Python.

Every collective on buffers writes a record. From the records all ranks find the same route. The ring carries the call
where it can, with no plan. If not, the call goes on to the MPI library or to the planner.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from ... import _device
from ..._calls import codes, kinds
from ..._calls.call import Call, op_name
from ..._calls.kinds import NONBLOCKING, Kind, Method, Pattern
from ..._calls.lists import ListCall
from ..._control.shared_plane import CALL_BYTES, SharedControlPlane, Waiting
from ..._core import native
from ..._device import HOST, Device, flags
from ..._device.reduction import Reduction
from ..._diagnostics.counters import clocks, count_call, tally
from ..._diagnostics.flight_recorder import Entry
from ..._errors import UnsupportedError, error_text
from ..._runtime.log import INFO, WARNING, is_logged, log
from ..._transports import library, nccl, peer_access
from ..._transports.context import Context
from .. import choice, producers
from ..producers import Ready
from ..sharing import Sharing, name_of_gpu
from ..task import Task
from . import records
from .stand_ins import StandIns

_INLINE_UP_TO = CALL_BYTES // 4
_NEVER = sys.maxsize
_ONE_WAY = (Pattern.REDUCE, Pattern.BCAST, Pattern.SCAN, Pattern.EXSCAN, Pattern.GATHER, Pattern.SCATTER)
_LONGEST_REFUSAL = 4096
_WHY = {
    "shared": "its data fits the slots in shared memory",
    "direct": "the ranks can reach each other's arrays",
    "staged": "a small rooted call or scan goes through the host, so that its senders need not wait",
}
_warned_of_sloppy = False


@functools.cache
def method_for(kind: Kind, form: kinds.Form, label: str | None = None) -> Any:
    """The compiled module's Method."""
    method = Method(kind, form)
    method.label = label or method.label
    parameters: dict[str, object] = dict.fromkeys(["buf"] if kind is kinds.BCAST else ["sendbuf", "recvbuf"], ...)
    optional = (
        ("recvcounts", None, kind is kinds.REDUCE_SCATTER),
        ("op", MPI.SUM, kind.reduces),
        ("root", 0, kind.rooted),
    )
    parameters |= {name: default for name, default, is_taken in optional if is_taken}
    return native.Method(
        method,
        kinds.KINDS.index(kind),
        kind.pattern.value,
        form is NONBLOCKING,
        kind in nccl.KINDS,
        parameters,
        *(tally(method.label, transport) for transport in ("shared", "direct")),
    )


@functools.cache
def _fused() -> Any:
    return native.Method(Method(kinds.ALLREDUCE), codes.LIST, 0, False, False, {}, None, None)


class PersistentRun(Task):
    """One run of a persistent collective. `after_plan` is called, collectively, if it took a plan."""

    op: Any

    def __init__(self, after_plan: Callable[[], None]) -> None:
        super().__init__()
        self.after_plan = after_plan

    def test(self) -> bool:
        return bool(self.op.test()) and self.done

    def wait(self) -> None:
        self.op.wait()

    def end(self, error: BaseException | None) -> None:
        self.error = error
        self._finish()


class Slots(Waiting, Sharing):
    """One communicator's ring of calls, and that ring's policy."""

    def __init__(self, context: Context, control: SharedControlPlane, eager_limit: int, uneven_exchange: bool) -> None:
        Waiting.__init__(self, control.monitor)
        Sharing.__init__(self, context.plans.registrations)
        self.ring, self._context, self._eager_limit = control.calls, context, eager_limit
        self.go_on: Callable[[Any], None] | None = None
        """Takes a call whose route is LIBRARY or later. The engine sets it."""
        self.why_no_single_copy = control.why_no_single_copy
        self._explained: set[tuple[str, str]] = set()
        settings, size = context.settings, control.size
        allowed, threshold = settings.transport, settings.host_shared_threshold
        # With these parameters the user has said which calls go straight to the library.
        self.all_have_records = settings.eager_limit is None and threshold is None and "shared" in allowed
        # Between two ranks the single copy needs so few system calls that it wins sooner.
        inline = (
            min(_INLINE_UP_TO // (2 if size <= 2 else 1), context.segment_size(on_host=True))
            if "shared" in allowed
            else -1
        )
        single_copy = "direct" in allowed and not control.why_no_single_copy
        in_library = "native" in allowed and not settings.reproducible
        self._uneven_leave = self.all_have_records and single_copy and not uneven_exchange
        self.ring.configure(
            self,
            self._registrations,
            control.processes,
            inline_up_to=inline,
            leave_up_to=min(eager_limit, inline) if self.all_have_records else -1,
            lenient_up_to=eager_limit,
            library_up_to=-1 if self.all_have_records else eager_limit,
            library_reductions_below=in_library * min(choice.host_shared_threshold(settings), library.MAX_BYTES),
            library_copies_below=("native" in allowed) * library.MAX_BYTES,
            native_reductions_below=in_library * min(threshold or 0, library.MAX_BYTES),
            # Each rank would otherwise read all the data of all.
            split_from=(16 << 10) // size if size > 2 else _NEVER,
            nccl_from=settings.nccl_threshold if "nccl" in allowed else _NEVER,
            uneven_leave=self._uneven_leave,
            uneven_have_record=self.all_have_records or uneven_exchange,
            single_copy=single_copy,
            kernels="direct" in allowed,
            own_gpu=settings.own_gpu,
            sync_device=settings.sync_device,
        )
        self.ring.takes_requests = context.threads and not settings.checks

    def run(self, call: Call | ListCall, arguments: Sequence[object], ready: Ready, entry: Entry | None) -> Any:
        """Collective. Returns the finished Op. Without an `entry` it is part of a larger call, and is not counted."""
        self.monitor.check()
        try:
            producers.wait(call, ready, self._context.settings.sync_device, self.monitor)
            op = self._describe(call, may_leave=entry is not None)
        except Exception as error:
            if not (entry and isinstance(call, Call) and self._is_small(call)):
                self.refuse(error, later=False)
            raise
        op.arguments, op.entry, op.counts = arguments, entry, entry is not None
        self.ring.run(op)
        return op

    def start(self, call: Call, keep: Sequence[object], entry: Entry, follower: PersistentRun | None) -> Any:
        """Start a nonblocking call, and return its Op. That has a request, unless it has a `follower`."""
        self.monitor.check()
        call.retain()
        whole_device = self._context.settings.sync_device
        try:
            if not follower and self.senders_may_leave(call):
                producers.wait_for(call.send, call.recv, whole_device)
            op = self._describe(call, may_leave=not follower)
            events = [] if op.staging else producers.mark(call.send, call.recv, whole_device)
        except Exception as error:
            if not self._is_small(call):
                self.refuse(error, later=True)
            raise
        op.arguments, op.entry, op.counts, op.described = keep, entry, True, call
        op.request, op.follower = None if follower else MPI.Request(), follower
        op.follow(events)
        self.ring.start(op, 0 if follower else MPI._addressof(op.request))
        return op

    def send_to_library(self, call: Call) -> MPI.Request:
        """With no thread, write the record that sends the others to the library's nonblocking form."""
        self.ring.start(self._record(call, native.ODD, False), 0)
        return MPI.Request()

    def refuse(self, error: Exception, later: bool) -> None:
        """Write the record that tells the others why this rank cannot make their call."""
        op = self.ring.refusal(error_text(error).encode(errors="replace")[:_LONGEST_REFUSAL])
        self.ring.start(op, 0) if later else self.ring.run(op)

    def carries(self, call: Call) -> bool:
        """Whether the ring has the arithmetic for a call."""
        known = 0 < codes.of_type(call.first.element.name) <= codes.LAST_REDUCED_TYPE
        return call.op is None or (call.reduction is not None and known)

    def _is_small(self, call: Call) -> bool:
        """Whether the others may not be waiting for this rank, so that a failure here is its own."""
        return not call.stream_ordered and (
            self._uneven_leave if call.kind.uneven else call.nbytes <= self._eager_limit
        )

    def senders_may_leave(self, call: Call) -> bool:
        """If so, every rank has to be able to finish the call on the host, whatever its arrays."""
        return self.all_have_records and call.kind.pattern in _ONE_WAY and self._is_small(call)

    def _describe(self, call: Call | ListCall, may_leave: bool) -> Any:
        if isinstance(call, ListCall):
            return self.ring.describe(_fused(), None, 0, 0, 0, False)
        may_leave = may_leave and self.senders_may_leave(call)
        is_plain, marks, stand_ins = call.divisible(self._context.control.rank), 0, None
        if call.stream_ordered:
            marks = native.STREAM | native.ODD
        elif not self.carries(call):
            marks = native.OUTSIDE | native.MAY_LEAVE if may_leave else native.ODD
        elif may_leave and not (is_plain and call.device.is_host):
            stand_ins = StandIns(self._context, call)
        elif not is_plain:
            marks = native.ODD
        op = self._record(stand_ins.call if stand_ins else call, marks, may_leave)
        if stand_ins:
            op.stage(stand_ins)
        return op

    def _record(self, call: Call, marks: int, may_leave: bool) -> Any:
        return self.ring.describe(
            method_for(call.kind, call.form, call.label),
            call,
            0 if call.op is None else codes.OP_NAMES.index(op_name(call.op)),
            codes.of_type(call.type_name if call.op is None else call.first.element.name),
            marks,
            may_leave,
        )

    # The ring calls the rest.

    def resolve(self, op: Any) -> None:
        """End a call that the ring cannot end by itself. Until this returns, its records can be read."""
        try:
            if op.route in (native.MISMATCH, native.FAILED):
                raise records.error_of(op)
            if op.route == native.UPLOAD:
                op.upload()
            elif op.route < native.UPLOAD and op.staging:
                is_short = op.is_sloppy and op.method.python.kind is kinds.BCAST
                op.staging.deliver(op.sent_by_root() if is_short else None)
            elif op.route >= native.LIBRARY and op.is_request and self.go_on:
                self.go_on(op)
        finally:
            if op.staging:
                op.staging.close()

    def count(self, op: Any) -> None:
        count_call(label := op.method.label, transport := op.transport, op.nbytes)
        if is_logged(INFO) and (label, transport) not in self._explained:
            self._explained.add((label, transport))
            log(INFO, f"{op} takes {transport}: {_WHY[transport]}, on {self._context.topology}")

    def add_time(self, op: Any, seconds: float) -> None:
        tally(op.method.label, op.transport).seconds += seconds
        clocks.collectives += seconds

    def warn_of_sloppy(self, op: Any) -> None:
        global _warned_of_sloppy
        if not _warned_of_sloppy:
            _warned_of_sloppy = True
            log(
                WARNING,
                f"{op} on {self.monitor.name} does not match the other ranks' call: a receive buffer is too long, or "
                f"the types differ. MPI forbids that. The bytes were copied, but above {self._eager_limit} bytes the "
                "call raises MismatchError. coll_mpicache_check=1 shows each rank's call",
            )

    def are_cached(self, *addresses: int) -> bool:
        """Whether host arrays are all from the cache. 0 stands for none."""
        is_cached = all(HOST.identify(address) for address in addresses if address)
        self.ring.has_exports |= is_cached
        return is_cached

    def tidy(self) -> bool:
        """Announce the exported allocations that were freed. Returns whether scratch waits for a plan to free it."""
        self.announce_freed(self.ring.executor)
        return self._context.plans.lends_evicted()

    def name_of(self, device: Device) -> int:
        self.ring.has_exports = True
        return name_of_gpu(device.uuid)

    def flags_on(self, device: Device) -> tuple[flags.Flags, list[int]] | None:
        """This process's flags and where a GPU reaches each rank's, if a plan has mapped those."""
        pages = self._context.flag_pages.get(device)
        return (flags.own(), pages) if pages else None

    def stream_of(self, stream: Any) -> tuple[Device, int]:
        """The GPU and the handle of a stream."""
        return _device.frontend().queue_of(stream)

    def require_peer_access(self, layout: tuple[int, ...]) -> None:
        """Raise unless these GPUs have passed their test. The plan that then takes the call over runs it."""
        proven = peer_access.proven_layouts(self._context.control)
        if not any(layout == tuple(uuid and name_of_gpu(uuid) for uuid in each) for each in proven):
            raise UnsupportedError("peer access has not been proven")

    def kernel(self, device: Device, type_: int, op: int, words: int) -> int:
        return device.combine_kernel(Reduction(codes.OP_NAMES[op], np.dtype(codes.TYPES[type_])), words)

    def error_text(self, error: Exception) -> bytes:
        return error_text(error).encode(errors="replace")
