"""The direct transport: executors map the ranks' own arrays and work on them where they are."""

import functools

from ..._calls import steps
from ..._calls.call import Call
from ..._calls.peers import Peers
from .. import peer_access
from ..base import Run, Transport
from ..pipeline import perform
from . import in_place, kernels


class Direct(Transport):
    """Zero-copy collectives on one node, through CUDA IPC or shared host memory."""

    keeps_rank_order = maps_arrays = True

    def unsupported(self, call: Call, peers: Peers) -> str | None:
        if (
            reason := peer_access.several_nodes(self.context)
            or super().unsupported(call, peers)
            or peer_access.absent(peers)
        ):
            return reason
        if steps.need_scratch(call, peers) and not peers.on_gpus:
            return f"{call.kind.name} in place overwrites what it has yet to send"
        for rank, peer in enumerate(peers):
            if peer.not_exported and peers.executors != [rank]:
                return f"rank {rank} cannot export its array. {peer.not_exported}"
        return None

    def needs_plain_buffers(self, call: Call, peers: Peers) -> str | None:
        if call.op is not None or not peers.on_gpus:
            return super().needs_plain_buffers(call, peers)
        if not peers.regular:
            return "a datatype is irregular or has absolute addresses, or a rank's buffers overlap"
        return None

    def queues(self, call: Call, peers: Peers) -> bool:
        return not steps.need_scratch(call, peers)

    def prepare(self, call: Call, peers: Peers) -> Run:
        peer_access.require_for(self.context, call, peers)
        if call.stream_ordered:
            return kernels.on_streams(self.context, call, peers)
        if steps.need_scratch(call, peers):
            return in_place.prepare(self.context, call, peers)
        launches, control = kernels.prepare(self.context, call, peers), self.context.control
        work = [*launches, call.device.stream.synchronize] if launches else []
        return functools.partial(perform, control, work)


TRANSPORT = Direct
