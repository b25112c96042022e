"""The staged transport: the MPI library works on host copies, a segment at a time. It always works.

A call that cannot be cut, or that is too small to be worth an exchange, is in whole.py. A large reduction
of device arrays is in combining.py.
"""

import contextlib
import itertools
from collections.abc import Iterator

from mpi4py import MPI

from ..._calls import Blocks, Buffer, Part, alignment, elements
from ..._calls.call import Call, Range
from ..._control.plane import Attempt
from .. import library, scratch
from ..context import Context


def run_elementwise(context: Context, call: Call) -> None:
    """While the library has one segment, the stream uploads the one before and downloads the one after. A buffer
    that is on the host already is used where it is."""
    send, recv, first, stream = call.send, call.recv, call.first, call.device.stream
    # Ranks may spell a broadcast's type differently.
    element = elements.of_datatype(MPI.BYTE) if call.op is None else first.element
    outgoing = send is not None and not send.in_reach
    incoming = recv is not None and not recv.in_reach
    # Two slots take turns. Each has a region for the data going out and one for the data coming in.
    regions = outgoing + (incoming and recv is not send)
    total = call.nbytes
    segment, ordered = context.segment_size(True, call.bucket), library.gathers(call, context.settings.reproducible)
    # In order, a scan brings every rank's segment to each.
    segment = alignment.slot_size(call.bucket or total, context.team.size if ordered else 1, segment)

    with _scratch(context, call, segment, 2 * regions) as (slot, segment, attempt):
        spare = slot + regions * segment
        with attempt:
            if send and outgoing:
                send.read(stream.copy, slot, 0, min(segment, total))
            stream.synchronize()
        for position in range(0, total, segment):
            length = min(segment, total - position)
            following = position + length
            ready = None
            if following < total:
                with attempt:
                    # This follows the upload from the spare slot, on the same stream.
                    if send and outgoing:
                        send.read(stream.copy, spare, following, min(segment, total - following))
                    ready = stream.record()

            count = length // element.size
            source = send and Buffer(slot if outgoing else send.address + position, count, length, element)
            address = slot + (regions - 1) * segment if incoming else first.address + position
            target = source if recv is send else recv and Buffer(address, count, length, element)
            piece = call
            if ordered:
                piece = Call(call.method, source, target, call.op, call.root)
                piece.receives = min(length, call.receives)
            comm = context.team.private
            library.run(comm, library.blocking_invocation(comm, piece, source, target, ordered))
            with attempt:
                if incoming and call.receives:
                    first.write(stream.upload, address, position, length)
                if ready:
                    ready.synchronize()
            slot, spare = spare, slot


def run_blocks(context: Context, longest: int, call: Call) -> None:
    """Each round passes a piece of every block through the library's v form. All of it is read before any is written,
    so the forms in place need nothing more."""
    team = context.team
    sends, recvs = call.ranges(team.rank)
    element = elements.of_datatype(MPI.BYTE) if call.op is None else call.first.element
    # The same on all ranks, which have at most this many blocks.
    width = alignment.slot_size(call.bucket or longest, 2 * team.size, 4 * context.segment_size(True, call.bucket))

    with _scratch(context, call, width, len(sends) + len(recvs)) as (block, width, attempt):
        for position in range(0, longest, width):
            outgoing, incoming = _pieces(sends, position, width), _pieces(recvs, position, width)
            result = block + len(sends) * width
            with attempt:
                for offset, packed, nbytes in outgoing:
                    if call.send and nbytes:
                        call.send.read(call.send.device.stream.copy, block + packed, offset, nbytes)
                # This waits for the last round's uploads too.
                _synchronize(call)

            source, target = (
                Blocks(Buffer(address, 0, 0, element), [Part(at, n // element.size, element) for _, at, n in pieces])
                for address, pieces in ((block, outgoing), (result, incoming))
            )
            library.run_native(team.private, _v_form(call, source, target))
            with attempt:
                for offset, packed, nbytes in incoming:
                    if call.recv and nbytes:
                        call.recv.write(call.recv.device.stream.upload, result + packed, offset, nbytes)


def _pieces(ranges: list[Range], position: int, width: int) -> list[tuple[int, int, int]]:
    """For each block in one round: the offset in the buffer, the offset when packed, and the length."""
    lengths = [max(0, min(width, nbytes - position)) for _, nbytes in ranges]
    packed = itertools.accumulate(lengths, initial=0)
    return [(offset + position, at, length) for (offset, _), at, length in zip(ranges, packed, lengths, strict=False)]


def _v_form(call: Call, source: Blocks, target: Blocks) -> Call:
    def joined(blocks: Blocks) -> Buffer:
        return Buffer(blocks.address, blocks.nbytes // blocks.element.size, blocks.nbytes, blocks.element)

    if call.op is not None:
        counts = [part.length for part in source.parts()]
        return Call("Reduce_scatter", joined(source), joined(target), call.op, counts=counts)
    send = joined(source) if call.family.endswith(("Gather", "gather")) else source
    recv = joined(target) if call.family == "Scatter" else target
    return Call(f"{call.family}v", call.send and send, call.recv and recv, None, call.root)


def _synchronize(call: Call) -> None:
    for buffer in (call.send, call.recv):
        if buffer:
            buffer.device.stream.synchronize()


@contextlib.contextmanager
def _scratch(context: Context, call: Call, segment: int, copies: int) -> Iterator[tuple[int, int, Attempt]]:
    """A rank whose copies fail stays for the library's calls, and then all raise."""
    attempt = Attempt()
    with scratch.agreed(context, context.pools.of(call.device.staging), call.label, segment, copies) as reserved:
        try:
            yield *reserved, attempt
        finally:
            with attempt:
                _synchronize(call)
    context.team.confirm(attempt.error)
