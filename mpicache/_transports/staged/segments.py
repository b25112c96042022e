"""Staged calls that pass through the MPI library's own collective, a segment at a time."""

from mpi4py import MPI

from ..._calls import elements, kinds
from ..._calls.buffer import Blocks, Buffer, Part
from ..._calls.call import Call
from ..._calls.kinds import Pattern
from ..._memory import alignment
from .. import library, scratch
from ..context import Context
from ..pipeline import Pipeline, Segment


def run_elementwise(context: Context, call: Call) -> None:
    """While the library has one segment, the stream uploads the one before and downloads the one after. A buffer
    that is on the host already is used where it is."""
    control, send, recv, stream, total = context.control, call.send, call.recv, call.device.stream, call.nbytes
    # Ranks may spell a broadcast's type differently.
    element = elements.of_datatype(MPI.BYTE) if call.op is None else call.first.element
    outgoing, incoming = send is not None and not send.in_reach, recv is not None and not recv.in_reach
    # Two slots take turns. Each has a region for the data going out and one for the data coming in.
    regions = outgoing + (incoming and recv is not send)
    # In order, a scan brings every rank's segment to each.
    ordered = library.gathers(call, context.settings.reproducible)
    width = alignment.slot_size(
        call.bucket or total, control.size if ordered else 1, context.segment_size(True, call.bucket)
    )

    def region(segment: Segment, number: int) -> int:
        return block + (segment.number % 2 * regions + number) * width

    def download(segment: Segment) -> None:
        """It follows the last upload from its slot, on the same stream."""
        if send and outgoing:
            send.read(stream.copy, region(segment, 0), segment.position, segment.length(total))

    def communicate(segment: Segment) -> None:
        position, length = segment.position, segment.length(total)
        count = length // element.size
        source = send and Buffer(region(segment, 0) if outgoing else send.address + position, count, length, element)
        address = region(segment, regions - 1) if incoming else call.first.address + position
        target = source if recv is send else recv and Buffer(address, count, length, element)
        piece = (
            Call(call.kind, source, target, call.op, call.root, receives=min(length, call.receives))
            if ordered
            else call
        )
        library.run(control.comm, library.blocking_invocation(control.comm, piece, source, target, ordered))

    def upload(segment: Segment) -> None:
        if incoming and call.receives:
            call.first.write(stream.upload, region(segment, regions - 1), segment.position, segment.length(total))

    pipeline, cache = Pipeline(control, stream), context.pools.of(call.device.staging)
    with scratch.or_heap(control, cache, call.label, width, 2 * regions) as (block, width):
        pipeline.run(total, width, [pipeline.local(download)], [communicate, pipeline.local(upload)])


def run_blocks(context: Context, longest: int, call: Call) -> None:
    """Each segment has a piece of every block, and goes through the library's v form. All of it is read before any is
    written, so the forms in place need nothing more."""
    control = context.control
    sends, recvs = call.ranges(control.rank)
    element = elements.of_datatype(MPI.BYTE) if call.op is None else call.first.element
    streams = {buffer.device.stream for buffer in call.buffers}
    # The same on all ranks, which have at most this many blocks.
    width = alignment.slot_size(call.bucket or longest, 2 * control.size, 4 * context.segment_size(True, call.bucket))

    def download(segment: Segment) -> None:
        for offset, packed, nbytes in segment.pieces(sends):
            if call.send and nbytes:
                call.send.read(call.send.device.stream.copy, block + packed, offset, nbytes)
        # This waits for the last segment's uploads too.
        for stream in streams:
            stream.synchronize()

    def communicate(segment: Segment) -> None:
        source, target = (
            Blocks(
                Buffer(at, 0, 0, element),
                [Part(packed, n // element.size, element) for _, packed, n in segment.pieces(side)],
            )
            for at, side in ((block, sends), (results, recvs))
        )
        library.run_native(control.comm, _v_form(call, source, target))

    def upload(segment: Segment) -> None:
        for offset, packed, nbytes in segment.pieces(recvs):
            if call.recv and nbytes:
                call.recv.write(call.recv.device.stream.upload, results + packed, offset, nbytes)

    pipeline, cache = Pipeline(control, *streams), context.pools.of(call.device.staging)
    with scratch.or_heap(control, cache, call.label, width, len(sends) + len(recvs)) as (block, width):
        results = block + len(sends) * width
        pipeline.run(longest, width, [pipeline.local(download), communicate, pipeline.local(upload)])


def _v_form(call: Call, source: Blocks, target: Blocks) -> Call:
    def joined(blocks: Blocks) -> Buffer:
        return Buffer(blocks.address, blocks.nbytes // blocks.element.size, blocks.nbytes, blocks.element)

    pattern = call.kind.pattern
    if pattern is Pattern.REDUCE_SCATTER:
        counts = [part.length for part in source.parts()]
        return Call(kinds.REDUCE_SCATTER, joined(source), joined(target), call.op, counts=counts)
    send = joined(source) if pattern in (Pattern.GATHER, Pattern.ALLGATHER) else source
    recv = joined(target) if pattern is Pattern.SCATTER else target
    return Call(kinds.V_FORMS[pattern], call.send and send, call.recv and recv, None, call.root)
