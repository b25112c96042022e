"""The interface that every transport implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

from .._calls.call import Call, op_name
from .._calls.kinds import KINDS, Kind
from .._calls.peers import Peers
from .context import Context

Run = Callable[[Call], None]
"""Collective. Runs the call that it was prepared for, or any later one with the same fingerprints."""

SPLIT_BUFFERS = "a rank's two buffers are in different places"


class Transport(ABC):
    """One way to carry collectives, for one communicator. All ranks make it at set-up, which it may use to agree."""

    kinds: Collection[Kind] = KINDS
    """What it carries."""
    keeps_rank_order = False
    """Its sums have the bits that coll_mpicache_reproducible asks for."""
    takes_packed_lists = False
    """It reaches a fused call's buffers, which have no address, only through their `read` and `write`."""
    maps_arrays = False
    """It needs IPC handles for the ranks' own arrays."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def objection(self, call: Call) -> str | None:
        """Why it cannot take this rank's buffers. The other ranks find the answer in `PeerInfo.objections`."""
        return None

    def unsupported(self, call: Call, peers: Peers) -> str | None:
        """Why it cannot carry a call, where that is plain without trying. All ranks must get the same answer.

        By default it is taken to cut buffers into pieces, and to do the arithmetic itself.
        """
        if reason := self.out_of_order(call):
            return reason
        if not peers.divisible and (reason := self.needs_plain_buffers(call, peers)):
            return reason
        if call.op is not None and call.reduction is None:
            return f"only the MPI library can apply {op_name(call.op)} to {call.first.element.name}"
        if peers.any_split and (call.bucket or not peers.any_on_host):
            return SPLIT_BUFFERS
        if call.bucket and not self.takes_packed_lists:
            return f"it does not carry {call.label}"
        return None if call.kind in self.kinds else f"it does not carry {call.kind.name}"

    def needs_plain_buffers(self, call: Call, peers: Peers) -> str | None:
        """Why it cannot carry a call that is not `divisible`."""
        return "a datatype is derived or has gaps, or a rank's buffers overlap"

    def queues(self, call: Call, peers: Peers) -> bool:
        """Whether it can queue a call on GPUs on a stream, or in a graph. If not, it gets that as a blocking call."""
        return False

    @abstractmethod
    def prepare(self, call: Call, peers: Peers) -> Run:
        """Collective. Do what repeated calls can share. This, or the function returned, may raise Unavailable."""

    def close(self) -> None:  # noqa: B027
        """Collective, when the communicator is freed."""

    def out_of_order(self, call: Call) -> str | None:
        if self.context.settings.reproducible and call.order_matters and not self.keeps_rank_order:
            return "it does not combine the ranks in order, as coll_mpicache_reproducible asks"
        return None


class Unavailable(Exception):
    """A transport cannot carry this call after all. All ranks raise it together, before any buffer has changed."""

    trouble = True


class Unsuited(Unavailable):
    """A transport cannot carry this call because of how the job is set up, which is no failure."""

    trouble = False
