"""A communicator's two channels, their set-up, and all that the compiled module asks of Python for them.

One channel has the program's messages. The other, on the private communicator, has those that make up Alltoallw, the
neighbour collectives and the parcels of lowercase calls. docs/architecture.md describes how a message is matched.
"""

import functools
import os
import weakref
from typing import Any, Protocol

from mpi4py import MPI

from ..._control import shared_plane
from ..._control.plane import Attempt
from ..._core import native
from ..._device import Device
from ..._device.cuda.driver import beside_captures
from ..._device.host import shared_memory
from ..._diagnostics import staging
from ..._diagnostics.counters import count_fallback, tally
from ..._errors import UnsupportedError, error_text
from ..._memory.registration import RegistrationCache
from ..._runtime import threads, world
from ..._runtime.log import INFO, log
from ..._runtime.shutdown import Step
from ..._transports import peer_access
from ..._transports.context import Context
from ..sharing import Sharing
from . import edges
from .edges import Edges

# On the private communicator, after those of _control and of the slots. A rescued message has one of 64.
_PROGRAM_TAGS, _PRIVATE_TAGS = (5, 64, 0), (6, 128, 7)
COLLECTIVE_TAG, FIRST_PARCEL_TAG = _PRIVATE_TAGS[2], 256
_LEAST_HIGHEST_TAG = 32767
_REASONS = {
    "NOT_EXPORTED": staging.NOT_EXPORTED,
    "NO_KERNEL": "the kernel for messages cannot be loaded",
    "NO_THREAD": "this rank has no thread to move it on, as it is ending or can start none",
    "NOT_AWAITED": staging.NOT_AWAITED,
    "OTHER_RECEIVE": staging.OTHER_RECEIVE,
    "OVERTAKEN": staging.OVERTAKEN,
    "COMPETING": staging.COMPETING,
    "SENT_BY_MPI": staging.SENT_BY_MPI,
    "NOT_COPIED": "it could not be copied between the two arrays",
    "CLOSING": "the communicator was freed, or a process was ending",
}
_open: "weakref.WeakSet[Channels]" = weakref.WeakSet()


class Leaver(Protocol):
    """A persistent message, which may outlive its communicator."""

    def leave_channel(self) -> None: ...


@functools.cache
def counted(label: str, on_host: str = "native") -> Any:
    """The compiled module's counters for a method. `on_host` is the transport if no transfer is on a GPU."""
    return native.Counted(label, tally(label, "direct"), tally(label, "staged"), tally(label, on_host))


def flush_all() -> None:
    """Before MPI is finalized, leave to it all that it does not know of."""
    # A callback inside MPI_Finalize may have set a communicator up.
    while _open and not MPI.Is_finalized():
        _open.pop().flush()


class Channels(Sharing):
    """This rank's ends of both channels, and their policy."""

    def __init__(self, context: Context, comm: MPI.Comm) -> None:
        """Collective."""
        settings, control = context.settings, context.control
        super().__init__(RegistrationCache(settings.max_mapped_size))
        self.context, self.monitor, self._comm = context, control.monitor, comm
        self.sync_device, self.takes_requests = settings.sync_device, context.threads
        self.persistent: weakref.WeakSet[Leaver] = weakref.WeakSet()
        self._links: dict[tuple[Device, int, int], bool] = {}
        self._why_apart = "the other rank is on another node"
        self._each = native.channel_size(len(context.topology.members))
        self._address, crowded = self._share()
        self._mappings = native.Mappings(self, self._registrations)
        make = functools.partial(
            native.Channel,
            policy=self,
            mappings=self._mappings,
            private_comm=control.comm,
            ranks=context.topology.members if self._address else (),
            highest_tag=_highest_tag(),
            own_gpu=settings.own_gpu,
            crowded=crowded,
        )
        second = self._address and self._address + self._each
        self.private = make(private=None, comm=control.comm, address=second, tags=_PRIVATE_TAGS)
        self.program = make(private=self.private, comm=comm, address=self._address, tags=_PROGRAM_TAGS)
        if "aware" in settings.transport:
            # The threshold is known only once CUDA has started, and is never less.
            floor = 1 << 20 if settings.aware_threshold is None else settings.aware_threshold
            self.program.library_from = floor * ("staged" in settings.transport)
        _open.add(self)
        threads.before_finalize(Step.RINGS, flush_all)

    @functools.cached_property
    def everyone(self) -> tuple[Edges, Edges]:
        return edges.everyone(self.context.control.rank, self.context.control.size)

    @functools.cached_property
    def neighbors(self) -> tuple[Edges, Edges]:
        return edges.neighbors(self._comm)

    def flush(self) -> None:
        self.program.flush()
        self.private.flush()

    def close(self) -> None:
        """It waits for no other rank. The transfers that are pending go on."""
        for message in list(self.persistent):
            message.leave_channel()
        self.flush()
        _open.discard(self)
        with self._registrations.lock:
            self.program.close()
            self.private.close()
            self._registrations.unmap_all()
        if self._address:
            shared_memory.unmap_segment(self._address, 2 * self._each)
        # Requests that the program keeps lead here, and these lead back.
        self.program = self.private = self._mappings = None

    def _share(self) -> tuple[int, bool]:
        """Collective. The address of the node's segment, or 0, and whether its ranks have to share cores."""
        settings, control, members = self.context.settings, self.context.control, self.context.topology.members
        if "direct" not in settings.transport or settings.control_plane != "auto":
            self._why_apart = staging.RULED_OUT
            return 0, True

        def tell(value: Any) -> list[Any]:
            return control.allgather_objects(value) if control.one_node else control.allgather_among(members, value)

        address, segment = 0, None
        with Attempt() as attempt:
            if reason := shared_plane.why_not(len(members)):
                raise UnsupportedError(reason)
            segment = shared_memory.Segment(2 * self._each) if control.rank == members[0] else None
        try:
            handles, cores = zip(*tell((segment and segment.handle, os.sched_getaffinity(0))), strict=True)
            with attempt:
                address = shared_memory.map_segment(handles[0]) if handles[0] else 0
            problems = tell(attempt.error and f"rank {control.rank}: {error_text(attempt.error)}")
        finally:
            if segment:
                segment.close()
        if problem := next(filter(None, problems), None):
            if address:
                shared_memory.unmap_segment(address, 2 * self._each)
            address, self._why_apart = 0, f"the other rank is on another node, or memory cannot be shared on {problem}"
        return address, shared_plane.is_crowded(cores)

    # The channels call the rest.

    def wait(self, exchange: Any) -> None:
        """A long wait for a request, in which a signal's handler may run."""
        while not exchange.pursue():
            pass

    def error_of(self, code: int, gpu_failure: str | None) -> Exception:
        return RuntimeError(gpu_failure) if gpu_failure else MPI.Exception(code or MPI.ERR_COMM)

    def explain(self, label: str, reason: int) -> None:
        if reason:
            count_fallback(label, "direct", _words(reason) or self._why_apart, trouble=False)
        else:
            log(INFO, f"{label} takes direct: the ranks can reach each other's arrays")

    def note_failure(self, error: Exception) -> None:
        count_fallback("messages", "direct", error_text(error), trouble=not isinstance(error, UnsupportedError))

    def unmap(self, rank: int, freed: list[int] | None) -> None:
        with beside_captures():
            super().unmap(rank, freed)

    def tidy(self) -> None:
        self.announce_freed(self._mappings)

    def bounce(self, label: str, device: Device, nbytes: int) -> int:
        """A pinned block, or 0."""
        try:
            with beside_captures():
                return self.context.pools.of(device.staging).allocate(nbytes)
        except Exception as error:
            count_fallback(label, "staged", f"ordinary host memory stands in after {error_text(error)}", trouble=True)
            return 0

    def free_bounce(self, device: Device, address: int) -> None:
        with beside_captures():
            self.context.pools.of(device.staging).free_or_drop(address)

    def strided_kernel(self, device: Device) -> int:
        try:
            return device.strided_kernel()
        except Exception as error:
            self.note_failure(error)
            return 0

    def pattern(self, device: Device) -> tuple[int, int]:
        """The address and size of this rank's pattern, with which others test their access to its GPU."""
        try:
            return peer_access.pattern_on(device)
        except Exception as error:
            self.note_failure(error)
            return 0, 0

    def knows_link(self, device: Device, rank: int, gpu: int) -> bool:
        """Whether `device` has been shown to read another GPU rightly. Raises if it must not be used for that."""
        if reason := peer_access.disabled():
            raise UnsupportedError(reason)
        if self._links.get((device, rank, gpu)) is False:
            raise RuntimeError(f"peer access to the GPU of rank {rank} corrupts data")
        return (device, rank, gpu) in self._links

    def test_link(self, device: Device, rank: int, gpu: int, pattern: int) -> None:
        if not pattern:
            raise UnsupportedError(f"peer access to the GPU of rank {rank} cannot be tested now")
        self._links[device, rank, gpu] = peer_access.reads_pattern(self.context, device, pattern)
        self.knows_link(device, rank, gpu)


@functools.cache
def _words(reason: int) -> str | None:
    return _REASONS.get(native.Reason(reason).name)


def _highest_tag() -> int:
    from_world: Any = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) if world.exists() else None
    return int(from_world or _LEAST_HIGHEST_TAG)
