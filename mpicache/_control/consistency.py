"""The consistency check. With coll_mpicache_check or a timeout, ranks compare every collective before it starts."""

import hashlib
from typing import NamedTuple

from .._calls.call import Call, Range, misfit
from .._calls.kinds import Kind, Pattern
from .._diagnostics import flight_recorder
from .._errors import MismatchError, error_text
from .plane import ControlPlane

_WORD = 8
_WRAP = 1 << 8 * _WORD
_ALL_BITS = b"\xff" * 2 * _WORD
NO_MATCH = [1, 0, 0]
"""The `summands` of a rank that matches no other."""


class Signature(NamedTuple):
    """What a rank says that it calls."""

    text: str
    bits: bytes
    """Hashes, then their complements. After an OR over the ranks, a bit that is set in both halves is a difference."""
    problem: str | None = None
    """A fault in the call that the rank can see by itself."""
    blocks: tuple[Kind, list[int], list[int]] | None = None
    """Where counts vary: the kind, the bytes for each rank, and the room for each rank's."""


def signature(text: str, type_name: str | None = None, summary: str | None = None) -> Signature:
    """Ranks must agree on the `summary`, or else the text, and on the type if they give one."""
    same, complements = bytearray(2 * _WORD), bytearray(2 * _WORD)
    for start, words in ((0, summary or text), (_WORD, type_name)):
        if words:
            hashed = hashlib.blake2b(words.encode(), digest_size=_WORD).digest()
            same[start : start + _WORD], complements[start : start + _WORD] = hashed, bytes(255 - x for x in hashed)
    return Signature(text, bytes(same + complements))


def signature_of(call: Call, rank: int, size: int) -> Signature:
    made = signature(str(call), call.type_name, call.summary(call.label))
    if not call.kind.counted:
        return made._replace(problem=call.misfit(rank))

    def by_rank(ranges: list[Range], root_only: bool) -> list[int]:
        lengths = [nbytes for _, nbytes in ranges] or [0]
        if root_only:
            return [lengths[0] * (other == call.root) for other in range(size)]
        return lengths * (size // len(lengths))

    sends, recvs = call.ranges(rank)
    pattern = call.kind.pattern
    sent, room = by_rank(sends, pattern is Pattern.GATHER), by_rank(recvs, pattern is Pattern.SCATTER)
    return made._replace(blocks=(call.kind, sent, room))


def refusal(label: str, error: Exception) -> Signature:
    return Signature(f"{label}, refused with {error_text(error)}", _ALL_BITS * 2)


def digest(data: bytes) -> int:
    """A 64-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=_WORD).digest())


def summands(mine: Signature, rank: int) -> list[int]:
    """Three 64-bit words whose sums over the ranks tell `all_match` whether the calls are alike, block by block."""
    _, sent, room = mine.blocks or (None, [], [])
    balance = sum(hash((rank, other, nbytes)) for other, nbytes in enumerate(sent))
    balance -= sum(hash((other, rank, nbytes)) for other, nbytes in enumerate(room))
    return [mine.problem is not None, digest(mine.bits), balance % _WRAP]


def all_match(mine: list[int], sums: list[int], size: int) -> bool:
    return sums == [0, mine[1] * size % _WRAP, 0]


def verify(control: ControlPlane, mine: Signature, where: str, outcome: str = flight_recorder.VERIFIED) -> None:
    """Collective. All ranks raise MismatchError, or none does."""
    with control.monitor.during(mine.text, where) as entry:
        joined = control.or_bits(mine.bits)
        if int.from_bytes(joined[: 2 * _WORD]) & int.from_bytes(joined[2 * _WORD :]):
            raise different_calls(control, f"{mine.text} at {where}")
        problem = _first_misfit(control, *mine.blocks) if mine.blocks else mine.problem
        # A second round in any case: a rank that came after another had given up has passed the first.
        if found := control.first_error(problem and f"{problem}, at {where}"):
            raise MismatchError(str(found))
        entry[flight_recorder.OUTCOME] = outcome


def different_calls(control: ControlPlane, mine: str) -> MismatchError:
    """Collective. The error that lists every rank's call."""
    calls = "; ".join(f"{ranks}: {text}" for text, ranks in control.who_has(mine).items())
    return MismatchError(f"the ranks made different calls. {calls}")


def _first_misfit(control: ControlPlane, kind: Kind, sent: list[int], room: list[int]) -> str | None:
    coming = enumerate(control.alltoall(sent))
    return next(filter(None, (misfit(kind, rank, nbytes, control.rank, room[rank]) for rank, nbytes in coming)), None)
