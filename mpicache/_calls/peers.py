"""What the ranks have told each other about a call. The choice of a transport rests on this and nothing else."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._device.exports import IpcHandle
from .._device.strides import Layout
from .call import Layouts, Range


class PeerInfo(NamedTuple):
    """One rank's description of its side of a call."""

    summary: str
    """What MPI requires to be equal on all ranks, in words."""
    type_name: str | None
    """Equal on the ranks that give one."""
    divisible: bool
    on_host: bool
    gpu: bytes | None
    """The UUID of the GPU that holds all of the rank's buffers, if one does. On several nodes, a word for any."""
    in_place: bool
    longest: int
    """The bytes in its longest block."""
    objections: dict[str, str]
    """By transport, why that cannot take this rank's buffers."""
    sends: Sequence[Range] = ()
    recvs: Sequence[Range] = ()
    """Its blocks. On several nodes nobody needs them, and they are left out."""
    unreachable: tuple[bytes, ...] = ()
    """GPUs to which its own has no peer access."""
    own_gpu: bool = False
    """It is to be taken as alone on its GPU."""
    misfit: str | None = None
    """On several nodes, how the block that it sends to itself differs from the place for it."""
    send: IpcHandle | None = None
    recv: IpcHandle | None = None
    not_exported: str | None = None
    layouts: Layouts | None = None
    """Those of its blocks, in a copy on one node's GPUs that is not `divisible` but is regular."""

    def layout(self, side: str, block: int) -> Layout:
        """That of one block of its "send" or "recv" buffer, if it is `divisible` or has `layouts`."""
        if self.layouts:
            return self.layouts[side == "recv"][block]
        return Layout(*(self.recvs if side == "recv" else self.sends)[block])


class Step(NamedTuple):
    """Combine the sources' bytes in rank order (copy them, if there is one source) and give them to the targets."""

    nbytes: int
    sources: list[tuple[int, int]]
    """Ranks, each with an offset into its send buffer."""
    targets: list[tuple[int, int]]
    """Ranks, each with an offset into its receive buffer."""
    source_block: int
    target_block: int
    """The numbers that the blocks have in those buffers."""


class Peers(list[PeerInfo]):
    """Every rank's description, by rank. On several nodes each distinct one stands once."""

    size = 0
    """The bytes in the call, as all ranks know them alike."""
    steps: Sequence[Step] = ()
    """What the call amounts to. It is known on one node only."""
    gpus_apart = False
    """Each of several ranks really has a GPU of its own. It is found out only where nccl is allowed."""

    def __init__(self, infos: Iterable[PeerInfo]) -> None:
        super().__init__(infos)
        column = dict(zip(PeerInfo._fields, zip(*self, strict=True), strict=True))
        self.on_gpus, self.on_host, self.any_on_host = (
            all(column["gpu"]),
            all(column["on_host"]),
            any(column["on_host"]),
        )
        self.divisible, self.any_in_place = all(column["divisible"]), any(column["in_place"])
        self.regular = all(peer.divisible or peer.layouts for peer in self)
        """Every block has a layout."""
        self.longest: int = max(column["longest"])
        self.any_split = not (self.on_gpus or all(peer.gpu or peer.on_host for peer in self))
        """Some rank has its two buffers in different places."""
        first: dict[bytes | int, int] = {}
        for rank, peer in enumerate(self):
            if peer.longest:
                first.setdefault(rank if peer.gpu is None or peer.own_gpu else peer.gpu, rank)
        self.executors = list(first.values())
        """The ranks that do the work: all on the host, and the first on each GPU, as its processes take turns."""
        self._first_on = first

    def executor_of(self, rank: int) -> int:
        """The executor on the GPU of a rank that has data."""
        peer = self[rank]
        return self._first_on[rank if peer.gpu is None or peer.own_gpu else peer.gpu]
