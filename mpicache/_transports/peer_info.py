"""What each rank tells the others about a call. A choice of path rests on the offers and nothing else."""

import functools
import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from .._calls import Buffer
from .._calls.call import ELEMENTWISE, UNEVEN, Call, Range
from .._control.plane import Team
from .._device import Device
from .._device.exports import IpcHandle
from .._errors import MismatchError, error_text
from . import aware
from .context import Context

_FINGERPRINT = struct.Struct("<? 16s Q Q 32s Q ? h h 4Q")
REFUSED = bytes(_FINGERPRINT.size)
"""The fingerprint of a rank whose arguments were refused. No plan is ever remembered for it."""


class _Summarized(Protocol):
    @property
    def summary(self) -> str: ...


_Answer = TypeVar("_Answer", bound=_Summarized)


class PeerInfo(NamedTuple):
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
    sends: Sequence[Range]
    recvs: Sequence[Range]
    """Its blocks. On several nodes nobody needs them, and they are left out."""
    not_aware: str | None
    """Why the MPI library cannot be given its device buffers."""
    unreachable: tuple[bytes, ...] = ()
    """GPUs to which its own has no peer access."""
    own_gpu: bool = False
    """It is to be taken as alone on its GPU."""
    misfit: str | None = None
    """On several nodes, how the block that it sends to itself differs from the place for it."""
    send: IpcHandle | None = None
    recv: IpcHandle | None = None
    not_exported: str | None = None


def fingerprint(call: Call, rank: int, for_library: bool) -> bytes:
    """Equal for two calls of this rank only if the same plan serves both. It starts with `for_library`."""
    send, recv, element = call.send, call.recv, call.first.element
    send_gpu, send_identity, send_address = _whereabouts(send)
    recv_gpu, recv_identity, recv_address = (
        (send_gpu, send_identity, send_address) if recv is send else _whereabouts(recv)
    )
    shape: tuple[object, ...] = (call.method, call.root, send is recv, call.bucket, call.queued)
    if call.method not in ELEMENTWISE:
        sends, recvs = call.ranges(rank)
        shape += (len(sends), *sends, *recvs, call.type_name)
    return _FINGERPRINT.pack(
        for_library,
        _hashed(shape),
        call.nbytes,
        0 if call.op is None else call.op.handle,
        element.name.encode(),
        element.datatype.handle,
        call.divisible(rank),
        send_gpu,
        recv_gpu,
        send_identity,
        send_address,
        recv_identity,
        recv_address,
    )


@functools.lru_cache(maxsize=256)
def _hashed(shape: tuple[object, ...]) -> bytes:
    return hashlib.blake2b(repr(shape).encode(), digest_size=16).digest()


def fingerprint_of(serial: int) -> bytes:
    """For a call that this rank has given a number of its own."""
    return b"\0" + serial.to_bytes(_FINGERPRINT.size - 1, "little")


def _whereabouts(buffer: Buffer | None) -> tuple[int, int, int]:
    if buffer is None or not buffer.nbytes:
        return -1, 0, 0
    device = buffer.device
    identity = device.identify(buffer.address)
    # No plan holds the address of a host array that cannot be mapped.
    return device.ordinal, identity, buffer.address if identity or not device.is_host else 0


def make(context: Context, call: Call, export: bool) -> PeerInfo:
    """On several nodes it says nothing that tells one rank from another like it."""
    device, rank = call.device, context.team.rank
    buffers = [buffer for buffer in (call.send, call.recv) if buffer and buffer.nbytes]
    together = all(buffer.device is device for buffer in buffers)
    on_gpu = together and not device.is_host
    sends, recvs = call.ranges(rank)
    longest = max(nbytes for _, nbytes in sends + recvs)
    offer = PeerInfo(
        call.summary(call.method),
        call.type_name,
        call.divisible(rank),
        device.is_host,
        b"any" if on_gpu else None,
        call.in_place,
        longest,
        (),
        (),
        aware.refusal(buffers) if on_gpu and "aware" in context.settings.transport else None,
    )
    if not context.one_node:
        if call.method in UNEVEN:
            return offer._replace(longest=longest and 1 << (longest - 1).bit_length())
        return offer if call.method in ELEMENTWISE else _with_counts(offer, call, rank, sends, recvs)
    offer = offer._replace(sends=sends, recvs=recvs)
    if on_gpu:
        offer = offer._replace(gpu=device.uuid, unreachable=unreachable_from(device), own_gpu=context.settings.own_gpu)
    if not (export and together) or call.bucket:
        return offer
    if device.is_host and not all(device.identify(buffer.address) for buffer in buffers):
        return offer
    try:
        send, recv = (
            context.links.ipc_handle(device, buffer.address) if buffer and buffer.nbytes else None
            for buffer in (call.send, call.recv)
        )
    except Exception as error:
        return offer._replace(not_exported=error_text(error))
    return offer._replace(send=send, recv=recv)


@functools.cache
def unreachable_from(device: Device) -> tuple[bytes, ...]:
    return device.unreachable()


def _with_counts(offer: PeerInfo, call: Call, rank: int, sends: list[Range], recvs: list[Range]) -> PeerInfo:
    """For ranks that do not see each other's blocks."""
    offer = offer._replace(misfit=call.misfit(rank))
    if call.method not in ("Allgatherv", "Reduce_scatter"):
        return offer
    lengths = str([nbytes for _, nbytes in (recvs if call.op is None else sends)]).encode()
    return offer._replace(summary=f"{offer.summary}, counts #{hashlib.blake2b(lengths, digest_size=8).hexdigest()}")


def same_call(context: Context, mine: _Answer, call: Call | None = None) -> dict[int, _Answer]:
    """Collective, after Links.look_up found nothing. The answers, if all ranks made the same call.

    A summary names the blocking form, so an error takes the name from `call`, if there is one.
    """
    answers = context.links.introduce(mine)
    for rank, answer in answers.items():
        # A rank that was refused sends the reason instead.
        if isinstance(answer, str):
            raise MismatchError(f"rank {rank} could not take part in this call. {answer}")
    if len({answer.summary for answer in answers.values()}) > 1:
        text = mine.summary.replace(call.method, call.label, 1) if call else mine.summary
        raise different_calls(context.team, text)
    return answers


def different_calls(team: Team, mine: str) -> MismatchError:
    """Collective."""
    calls = "; ".join(f"{ranks}: {text}" for text, ranks in team.who_has(mine).items())
    return MismatchError(f"the ranks made different calls. {calls}")


def gather(context: Context, call: Call, export: bool) -> list[PeerInfo]:
    """Collective, likewise. On one node the offers are by rank."""
    offers = list(same_call(context, make(context, call, export), call).values())
    if misfit := next((offer.misfit for offer in offers if offer.misfit), None):
        raise MismatchError(misfit)
    if len({offer.type_name for offer in offers} - {None}) > 1:
        raise different_calls(context.team, str(call))
    # A rank with no data counts as being wherever the first with some is.
    busy = next((offer for offer in offers if offer.longest), offers[0])
    return [offer if offer.longest else offer._replace(on_host=busy.on_host, gpu=busy.gpu) for offer in offers]


def executors_of(offers: list[PeerInfo]) -> list[int]:
    """The first rank on each GPU, whose processes take turns, so that one launch beats one each. On the host, all."""
    first: dict[bytes | int, int] = {}
    for rank, offer in enumerate(offers):
        if offer.longest:
            first.setdefault(rank if offer.gpu is None or offer.own_gpu else offer.gpu, rank)
    return list(first.values())
