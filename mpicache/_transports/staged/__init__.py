"""The staged transport: the MPI library works on host copies. It always works."""

import functools

from ..._calls.call import Call
from ..._calls.peers import Peers
from ..base import Run, Transport
from . import gpu_reduce, segments, single_shot


class Staged(Transport):
    """Copies through pinned memory: a segment at a time, or in one piece if the call cannot be cut."""

    keeps_rank_order = takes_packed_lists = True

    def unsupported(self, call: Call, peers: Peers) -> str | None:
        return None

    def prepare(self, call: Call, peers: Peers) -> Run:
        context = self.context
        if not peers.divisible or (call.kind.uneven and self._may_leave_room(peers)):
            return functools.partial(single_shot.run_together, context)
        if gpu_reduce.suits(context, call, peers):
            return functools.partial(gpu_reduce.run, context)
        if call.kind.elementwise:
            return functools.partial(segments.run_elementwise, context)
        return functools.partial(segments.run_blocks, context, peers.longest)

    def _may_leave_room(self, peers: Peers) -> bool:
        """Whether some block may be shorter than the place for it, so that its two ends would cut it differently."""
        room = sum(nbytes for peer in peers for _, nbytes in peer.recvs)
        return not self.context.one_node or room > sum(nbytes for peer in peers for _, nbytes in peer.sends)


TRANSPORT = Staged
