"""What each rank tells the others about a call. A choice of path rests on the offers and nothing else."""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from .._accelerator.exports import Ticket
from .._buffers import Buffer
from .._errors import MismatchError, describe
from .call import ELEMENTWISE, UNEVEN, Call, Range
from .library import op_name
from .links import Links

_FINGERPRINT = struct.Struct("<? 16s Q Q 32s Q ? h h 4Q")
REFUSED = bytes(_FINGERPRINT.size)
"""The fingerprint of a rank whose arguments were refused. No plan is ever remembered for it."""


class _Summarized(Protocol):
    @property
    def summary(self) -> str: ...


_Answer = TypeVar("_Answer", bound=_Summarized)


class Offer(NamedTuple):
    summary: str
    """What MPI requires to be equal on all ranks, in words."""
    divisible: bool
    on_host: bool
    gpu: bytes | None
    """The UUID of the GPU that holds all of the rank's buffers, if one does."""
    in_place: bool
    longest: int
    """The bytes in its longest block."""
    sends: Sequence[Range]
    recvs: Sequence[Range]
    """Its blocks. On several nodes nobody needs them, and they are left out."""
    send: Ticket | None = None
    recv: Ticket | None = None
    not_exported: str | None = None


def fingerprint(call: Call, rank: int, for_library: bool) -> bytes:
    """Equal for two calls of this rank only if the same plan serves both. It starts with `for_library`."""
    send, recv, element = call.send, call.recv, call.first.element
    send_gpu, send_identity, send_address = _whereabouts(send)
    recv_gpu, recv_identity, recv_address = (
        (send_gpu, send_identity, send_address) if recv is send else _whereabouts(recv)
    )
    shape = f"{call.method} {call.root} {send is recv} {call.bucket}"
    if call.method not in ELEMENTWISE:
        shape += str(call.ranges(rank))
    return _FINGERPRINT.pack(
        for_library,
        hashlib.blake2b(shape.encode(), digest_size=16).digest(),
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


def fingerprint_of(serial: int) -> bytes:
    """For a call that this rank has given a number of its own."""
    return b"\0" + serial.to_bytes(_FINGERPRINT.size - 1, "little")


def _whereabouts(buffer: Buffer | None) -> tuple[int, int, int]:
    if buffer is None or not buffer.nbytes:
        return -1, 0, 0
    accelerator = buffer.accelerator
    identity = accelerator.identify(buffer.address)
    # No plan holds the address of a host array that cannot be mapped.
    return accelerator.ordinal, identity, buffer.address if identity or not accelerator.is_host else 0


def make(call: Call, rank: int, links: Links, one_node: bool, export: bool) -> Offer:
    device = call.device
    buffers = (call.send, call.recv)
    together = all(buffer.accelerator is device for buffer in buffers if buffer and buffer.nbytes)
    sends, recvs = call.ranges(rank)
    offer = Offer(
        summary(call),
        call.divisible(rank),
        device.is_host,
        device.uuid if together and not device.is_host else None,
        call.in_place,
        max(nbytes for _, nbytes in sends + recvs),
        sends if one_node else (),
        recvs if one_node else (),
    )
    if not (one_node and export and together) or call.bucket:
        return offer
    if device.is_host and not all(device.identify(buffer.address) for buffer in buffers if buffer and buffer.nbytes):
        return offer
    try:
        send, recv = (links.ticket(device, buffer.address) if buffer and buffer.nbytes else None for buffer in buffers)
    except Exception as error:
        return offer._replace(not_exported=describe(error))
    return offer._replace(send=send, recv=recv)


def summary(call: Call) -> str:
    root = "" if call.root is None else f", root {call.root}"
    if call.method in UNEVEN:
        return f"{call.method}{root}"
    if call.op is None:
        return f"{call.method} of {call.nbytes} bytes{root}"
    return f"{call.method} of {call.nbytes} bytes of {call.first.element.name}, {op_name(call.op)}{root}"


def same_call(answers: Sequence[_Answer | str]) -> list[_Answer]:
    """The answers, if all ranks made the same call. A rank that was refused sends the reason instead."""
    offers: list[_Answer] = []
    groups: dict[str, list[int]] = {}
    for rank, answer in enumerate(answers):
        if isinstance(answer, str):
            raise MismatchError(f"rank {rank} could not take part in this call. {answer}")
        offers.append(answer)
        groups.setdefault(answer.summary, []).append(rank)
    if len(groups) > 1:
        calls = "; ".join(f"{ranks_text(ranks)}: {text}" for text, ranks in groups.items())
        raise MismatchError(f"the ranks made different calls. {calls}")
    return offers


def check(answers: list[Offer | str]) -> list[Offer]:
    offers: list[Offer] = same_call(answers)
    # A rank with no data counts as being wherever the first with some is.
    busy = next((offer for offer in offers if offer.longest), offers[0])
    return [offer if offer.longest else offer._replace(on_host=busy.on_host, gpu=busy.gpu) for offer in offers]


def executors_of(offers: list[Offer]) -> list[int]:
    """The first rank on each GPU, whose processes take turns, so that one launch beats one each. On the host, all."""
    first: dict[bytes | int, int] = {}
    for rank, offer in enumerate(offers):
        if offer.longest:
            first.setdefault(offer.gpu or rank, rank)
    return list(first.values())


def ranks_text(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
