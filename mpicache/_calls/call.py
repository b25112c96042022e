"""One rank's side of a collective."""

import copy
import itertools
from collections.abc import Sequence

from mpi4py import MPI

from .._device import HOST, Device
from .._device.reduction import OPS, Reduction
from .._device.strides import Layout
from .buffer import Buffer
from .kinds import BLOCKING, STREAM_ORDERED, Form, Kind, Pattern
from .on_stream import OnStream, words_for
from .specs import describe
from .strided.layouts import may_overlap

Range = tuple[int, int]
"""An offset into a buffer and a length, in bytes."""
Layouts = tuple[list[Layout], list[Layout]]
"""Those of the blocks that a rank sends and receives, from the start of each buffer."""

_OP_NAMES = {getattr(MPI, name).handle: name for name in (*OPS, "MAXLOC", "MINLOC", "REPLACE", "NO_OP")}


def op_name(op: MPI.Op) -> str:
    return _OP_NAMES.get(op.handle, "a user-defined op")


class Call:
    """The description of one rank's collective call. It keeps no array alive, and may be run any number of times.

    `send` is what this rank contributes and `recv` what it gets. Either may be None; in place they are one.
    """

    def __init__(
        self,
        kind: Kind,
        send: Buffer | None,
        recv: Buffer | None,
        op: MPI.Op | None = None,
        root: int | None = None,
        nbytes: int | None = None,
        counts: Sequence[int] | None = None,
        receives: int | None = None,
    ) -> None:
        first = recv or send or describe([None, MPI.BYTE], False)
        self.kind, self.send, self.recv, self.op, self.root = kind, send, recv, op, root
        self.label, self.form, self.stream_ordered, self.bucket = kind.name, BLOCKING, False, 0
        self.counts = counts
        """Reduce_scatter's."""
        self.first: Buffer = first
        self.nbytes = (send or first).nbytes if nbytes is None else nbytes
        """The size of the largest buffer. Unless the kind is uneven, all ranks of a valid call give the same."""
        self.receives = (recv.nbytes if recv else 0) if receives is None else receives
        """The bytes of `recv` that the call defines."""
        self.reduction: Reduction | None = None if op is None else first.element.reductions.get(op.handle)
        """None for a copy, and for an op that only the library can run."""
        place = first.device if first.nbytes else HOST
        self.device: Device = send.device if place is HOST and send and send.nbytes else place
        """A GPU that holds some of the data, or else the host. Empty arrays often do not say where they are."""
        self.on_stream: OnStream | None = None
        """Where a stream-ordered call is queued this time."""
        self.fingerprint = b""
        """Kept here once the planner has computed it."""

    def named(self, label: str, form: Form = BLOCKING, bucket: int = 0) -> "Call":
        """Complete a new call with the name and the form in which it was made.

        `bucket` bounds the scratch of a call whose buffers may be packed lists, and is equal on all ranks.
        """
        self.label, self.form, self.stream_ordered, self.bucket = label, form, form is STREAM_ORDERED, bucket
        return self

    def on(self, on_stream: OnStream | None) -> "Call":
        self.on_stream = on_stream
        return self

    def blocking(self) -> "Call":
        """A stream-ordered call as a blocking one."""
        return copy.copy(self).named(self.label).on(None)

    def __str__(self) -> str:
        return self.summary(self.label, self.type_name)

    def summary(self, name: str, type_name: str | None = None) -> str:
        """What MPI requires to be equal on all ranks, in words. A copy's type is left to the caller."""
        what = name if self.kind.uneven or self.kind.typed else f"{name} of {self.nbytes} bytes"
        if self.op is not None:
            what += f" of {self.first.element.name}, {op_name(self.op)}"
        elif type_name:
            what += f" of {type_name}"
        what += "" if self.root is None else f", root {self.root}"
        return what + ", on a stream" * self.stream_ordered + words_for(self.on_stream)

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for buffer in (self.send, self.recv) if buffer]

    @property
    def type_name(self) -> str | None:
        """The elements' type. None where it may stand for any other: bytes, a derived type, or mixed types."""
        names = {
            element.name if element.dtype is not None and element.datatype != MPI.BYTE else None
            for element in (buffer.element for buffer in (self.send, self.recv) if buffer and buffer.nbytes)
        }
        # Python's bytes and bytearray come as uint8, and C's as int8.
        return None if len(names) != 1 or names & {"uint8", "int8"} or self.kind.typed else names.pop()

    @property
    def in_place(self) -> bool:
        return self.send is self.recv is not None

    @property
    def order_matters(self) -> bool:
        """Whether the order in which ranks are combined can show in the result."""
        return self.reduction is not None and self.reduction.accumulator.kind in "fc"

    def retain(self) -> None:
        """Stop depending on the user's datatypes, which may be freed while a request is pending."""
        for buffer in (self.send, self.recv):
            if buffer:
                buffer.retain()

    def divisible(self, rank: int) -> bool:
        """Whether every block may be cut between any two elements, and the pieces handled one after another."""
        for buffer in self.send, self.recv:
            if buffer and not (buffer.plain and (self.op is None or buffer.element.predefined)):
                return False
        return bool(self.bucket) or not self._overlaps(rank)

    def ranges(self, rank: int) -> tuple[list[Range], list[Range]]:
        """The blocks that this rank sends and receives. In place too they are spelled out."""
        sends, recvs = (
            [(part.offset, part.nbytes) for part in buffer.parts()] if buffer else []
            for buffer in (self.send, self.recv)
        )
        if self.counts is not None:
            lengths = [count * self.first.element.size for count in self.counts]
            sends = list(zip(itertools.accumulate(lengths, initial=0), lengths, strict=False))
        if self.in_place:
            match self.kind.pattern:
                case Pattern.GATHER:
                    sends = [(0, 0)]
                    recvs[rank] = (0, 0)
                case Pattern.SCATTER:
                    recvs = [(0, 0)]
                    sends[rank] = (0, 0)
                case Pattern.ALLGATHER:
                    sends = [recvs[rank]]
                case Pattern.REDUCE_SCATTER:
                    recvs = [(0, self.receives)]
        return sends, recvs

    def layouts(self, rank: int) -> Layouts | None:
        """For a copy, the blocks of `ranges` with their strides. None if one is irregular, or if two overlap."""
        sends: list[Layout] = []
        recvs: list[Layout] = []
        for buffer, found in (self.send, sends), (self.recv, recvs):
            for part in buffer.parts() if buffer else ():
                # At MPI.BOTTOM the bytes may be in several allocations.
                if (layout := part.layout) is None or (part.nbytes and buffer and not buffer.address):
                    return None
                found.append(layout)
        if self.in_place and self.kind.pattern is Pattern.ALLGATHER:
            sends = [recvs[rank]]
        if self.send and self.recv and not self.in_place:
            own = (rank if len(sends) > 1 else 0, rank if len(recvs) > 1 else 0)
            if _any_overlap(_moved(sends, self.send.address), _moved(recvs, self.recv.address), own):
                return None
        return sends, recvs

    def misfit(self, rank: int) -> str | None:
        """The error text if the block that this rank sends to itself differs from the place for it."""
        sends, recvs = self.ranges(rank)
        if self.kind.elementwise or self.in_place or not (sends and recvs):
            return None
        sent, room = (blocks[rank if len(blocks) > 1 else 0][1] for blocks in (sends, recvs))
        if sent == room:
            return None
        sizes = f"a rank sends itself a block of {sent} bytes, and has room for {room}"
        return f"the counts of {self.kind.name} do not match: {sizes}"

    def _overlaps(self, rank: int) -> bool:
        """Whether a block that is sent overlaps one that is received. MPI forbids it, but libraries tolerate it."""
        send, recv = self.send, self.recv
        if not send or not recv or send is recv or not -recv.span < recv.address - send.address < send.span:
            return False
        sends, recvs = self.ranges(rank)
        # A block that is sent to where it already is does no harm.
        own = (rank if len(sends) > 1 else 0, rank if len(recvs) > 1 else 0)
        for (i, (start, sent)), (j, (other, received)) in itertools.product(enumerate(sends), enumerate(recvs)):
            distance = recv.address + other - send.address - start
            if sent and received and -received < distance < sent and (distance or (i, j) != own):
                return True
        return False


def _moved(layouts: list[Layout], address: int) -> dict[int, Layout]:
    return {number: layout.moved(address) for number, layout in enumerate(layouts) if layout.run}


def _any_overlap(sends: dict[int, Layout], recvs: dict[int, Layout], own: tuple[int, int]) -> bool:
    """Whether a block that is sent overlaps one that is received, unless it is the `own` one and is there already."""
    reads, writes = ([bound for each in side.values() for bound in each.extent()] for side in (sends, recvs))
    if not (reads and writes and min(reads) < max(writes) and min(writes) < max(reads)):
        return False
    return any(
        may_overlap(sent, received) and ((i, j) != own or sent != received)
        for (i, sent), (j, received) in itertools.product(sends.items(), recvs.items())
    )


def misfit(kind: Kind, sender: int, nbytes: int, receiver: int, room: int) -> str | None:
    """The error text if a block differs from the place for it."""
    # MPI forbids a receive count that is too large as well, but libraries let it pass in these forms.
    # Unless the block is empty: that they do not send, and its receiver waits for ever.
    loose = (kind.uneven or kind.typed) and (nbytes or receiver == sender)
    if room == nbytes or (room > nbytes and loose):
        return None
    return (
        f"the counts of {kind.name} do not match: a block has {nbytes} bytes on rank {sender}, "
        f"which sends it, and room for {room} on rank {receiver}"
    )
