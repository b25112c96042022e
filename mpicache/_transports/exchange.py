"""How ranks tell each other about a call: by a fingerprint, and if that finds no plan, by a full description."""

import functools
import hashlib
import struct
from typing import Protocol, TypeVar

from .._calls import steps
from .._calls.buffer import Buffer
from .._calls.call import Call, Range
from .._calls.peers import PeerInfo, Peers
from .._control import topology
from .._control.consistency import different_calls
from .._control.plan_cache import Subject
from .._device import Device
from .._errors import MismatchError, error_text
from .context import Context

_WHAT, _WHERE = struct.Struct("<16s Q Q 32s Q ?"), struct.Struct("<h h 4Q")


class _Summarized(Protocol):
    """A description of a call, whose summary must be equal on all ranks."""

    @property
    def summary(self) -> str: ...


_Description = TypeVar("_Description", bound=_Summarized)


def fingerprint(subject: Subject, call: Call, rank: int, prefers_mpi: bool = False) -> bytes:
    """Equal for two calls of this rank only if the same plan serves both."""
    send, recv, element = call.send, call.recv, call.first.element
    send_gpu, send_id, send_address = sent = _whereabouts(send)
    recv_gpu, recv_id, recv_address = sent if recv is send else _whereabouts(recv)
    shape: tuple[object, ...] = (call.kind.name, call.root, send is recv, call.bucket, call.stream_ordered)
    if not call.kind.elementwise:
        sends, recvs = call.ranges(rank)
        shape += (len(sends), *sends, *recvs, call.type_name)
    for buffer in send, recv:
        # The handle of a datatype that has been freed may name another by now.
        if buffer and not (buffer.device.is_host or buffer.plain):
            shape += (buffer is send, *(part.layout for part in buffer.parts()))
    op = 0 if call.op is None else call.op.handle
    what = _WHAT.pack(
        _hashed(shape), call.nbytes, op, element.name.encode(), element.datatype.handle, call.divisible(rank)
    )
    where = _WHERE.pack(send_gpu, recv_gpu, send_id, send_address, recv_id, recv_address)
    return subject.fingerprint(what + where, prefers_mpi)


@functools.lru_cache(maxsize=256)
def _hashed(shape: tuple[object, ...]) -> bytes:
    return hashlib.blake2b(repr(shape).encode(), digest_size=16).digest()


def _whereabouts(buffer: Buffer | None) -> tuple[int, int, int]:
    if buffer is None or not buffer.nbytes:
        return -1, 0, 0
    device = buffer.device
    identity = device.identify(buffer.address)
    # No plan holds the address of a host array that cannot be mapped.
    return device.ordinal, identity, buffer.address if identity or not device.is_host else 0


def gather_peers(context: Context, call: Call, export: bool, objections: dict[str, str]) -> Peers:
    """Collective, after a miss. Raises MismatchError unless all ranks made the same call."""
    infos = list(same_call(context, _describe(context, call, export, objections), call).values())
    if misfit := next((peer.misfit for peer in infos if peer.misfit), None):
        raise MismatchError(misfit)
    if len({peer.type_name for peer in infos} - {None}) > 1:
        raise different_calls(context.control, str(call))
    # A rank with no data counts as being wherever the first with some is.
    busy = next((peer for peer in infos if peer.longest), infos[0])
    peers = Peers(peer if peer.longest else peer._replace(on_host=busy.on_host, gpu=busy.gpu) for peer in infos)
    peers.size = peers.longest * context.control.size if call.kind.uneven else call.nbytes
    all_have_gpus = "nccl" in context.settings.transport and all(peer.gpu and peer.longest for peer in peers)
    if context.one_node:
        peers.steps = steps.of(call, peers)
        peers.gpus_apart = all_have_gpus and len({peer.gpu for peer in peers}) == len(peers) > 1
    elif all_have_gpus:
        peers.gpus_apart = topology.gpus_apart(context.control, context.topology, call.device.uuid)
    return peers


def same_call(context: Context, mine: _Description, call: Call | None = None) -> dict[int, _Description]:
    """Collective, after a miss. The descriptions, if all ranks made the same call.

    A summary names the blocking form, so an error takes the name from `call`, if there is one.
    """
    answers = context.plans.exchange(mine)
    for rank, answer in answers.items():
        if isinstance(answer, str):
            raise MismatchError(f"rank {rank} could not take part in this call. {answer}")
    if len({answer.summary for answer in answers.values()}) > 1:
        raise different_calls(
            context.control, mine.summary.replace(call.kind.name, call.label, 1) if call else mine.summary
        )
    return answers


def refuse(context: Context, error: Exception) -> None:
    """Collective, in place of a look-up. Tell the others why this rank cannot make the call."""
    context.plans.look_up(Subject.REFUSAL.fingerprint())
    context.plans.exchange(error_text(error))


@functools.cache
def unreachable_from(device: Device) -> tuple[bytes, ...]:
    return device.unreachable()


def _describe(context: Context, call: Call, export: bool, objections: dict[str, str]) -> PeerInfo:
    """This rank's side. On several nodes it says nothing that tells one rank from another like it."""
    device, rank = call.device, context.control.rank
    buffers = [buffer for buffer in call.buffers if buffer.nbytes]
    together = all(buffer.device is device for buffer in buffers)
    gpu = b"any" if together and not device.is_host else None
    sends, recvs = call.ranges(rank)
    longest = max(nbytes for _, nbytes in sends + recvs)
    summary, blocks = call.summary(call.kind.name), (sends, recvs) if context.one_node else ()
    info = PeerInfo(
        summary, call.type_name, call.divisible(rank), device.is_host, gpu, call.in_place, longest, objections, *blocks
    )
    if not context.one_node:
        if call.kind.uneven:
            return info._replace(longest=longest and 1 << (longest - 1).bit_length())
        return info if call.kind.elementwise else _with_counts(info, call, rank, recvs if call.op is None else sends)
    if gpu:
        info = info._replace(gpu=device.uuid, unreachable=unreachable_from(device), own_gpu=context.settings.own_gpu)
    if not info.divisible and call.op is None and (gpu or not longest):
        info = info._replace(layouts=call.layouts(rank))
    if not (export and together) or call.bucket:
        return info
    if device.is_host and not all(device.identify(buffer.address) for buffer in buffers):
        return info
    # A chunk of virtual memory may be replaced under a plan, but not under a graph.
    in_chunks = bool(call.on_stream and call.on_stream.graph) and info.divisible
    try:
        send, recv = (
            context.plans.registrations.export(device, buffer.address, buffer.span * in_chunks)
            if buffer and buffer.nbytes
            else None
            for buffer in (call.send, call.recv)
        )
    except Exception as error:
        return info._replace(not_exported=error_text(error))
    return info._replace(send=send, recv=recv)


def _with_counts(info: PeerInfo, call: Call, rank: int, blocks: list[Range]) -> PeerInfo:
    """Add what ranks that do not see each other's blocks need in order to compare them."""
    info = info._replace(misfit=call.misfit(rank))
    if not call.kind.counted:
        return info
    lengths = str([nbytes for _, nbytes in blocks]).encode()
    return info._replace(summary=f"{info.summary}, counts #{hashlib.blake2b(lengths, digest_size=8).hexdigest()}")
