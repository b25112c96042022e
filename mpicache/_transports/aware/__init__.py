"""The aware transport: the MPI library gets device addresses, if it says at run time that it can take them."""

import math
from collections.abc import Sequence

from ..._calls import kinds
from ..._calls.buffer import Buffer
from ..._calls.call import Call
from ..._calls.peers import Peers
from ..._params import Settings
from ..._runtime import threads
from .. import library
from ..base import Run, Transport
from . import detection

KINDS = (kinds.BCAST, kinds.ALLGATHER, kinds.ALLTOALL)
"""Libraries do their arithmetic on the host, and are slow or unsafe in the other forms."""
_THRESHOLD = 1 << 20


class Aware(Transport):
    """A CUDA-aware library's blocking collective, on the program's own device arrays."""

    def objection(self, call: Call) -> str | None:
        return (
            None
            if call.device.is_host
            else refusal([buffer for buffer in call.buffers if buffer.nbytes and not buffer.device.is_host])
        )

    def unsupported(self, call: Call, peers: Peers) -> str | None:
        if reason := self.out_of_order(call) or library.too_long(peers) or super().unsupported(call, peers):
            return reason
        if call.kind is kinds.ALLTOALL and peers.any_in_place:
            return "it does not carry Alltoall in place"
        return f"it does not carry {call.label}" if call.kind not in KINDS else objection_in(peers)

    def prepare(self, call: Call, peers: Peers) -> Run:
        return self._run

    def _run(self, call: Call) -> None:
        threads.library_gpu = call.device
        call.device.within(library.run_native, self.context.control.comm, call)


TRANSPORT = Aware


def objection_in(peers: Peers) -> str | None:
    return next(filter(None, (peer.objections.get("aware") for peer in peers)), None)


def threshold(settings: Settings) -> float:
    if settings.aware_threshold is not None:
        return settings.aware_threshold
    # Unless it can map the peer's memory, ob1 copies through the host, at a third of staged's speed.
    return math.inf if detection.open_mpi_layer() == "ob1" else _THRESHOLD


def refusal(buffers: Sequence[Buffer]) -> str | None:
    """Why these device buffers cannot go to the library as they are."""
    if reason := detection.unsupported():
        return reason
    if not all(buffer.plain and buffer.element.predefined for buffer in buffers):
        return "a datatype is derived"
    # Libraries export what they are given, and some abort if that fails.
    if not all(buffer.device.exportable(buffer.address) for buffer in buffers):
        return "an array is not in cudaMalloc's memory"
    return None


def suits_message(settings: Settings, buffer: Buffer) -> bool:
    """Whether a buffer of a point-to-point call is meant to go to the library."""
    if buffer.device.is_host or not buffer.nbytes or "aware" not in settings.transport:
        return False
    return "staged" not in settings.transport or (not detection.unsupported() and buffer.nbytes >= threshold(settings))
