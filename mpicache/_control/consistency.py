"""With coll_mpicache_check or a timeout, ranks compare every collective before any of them starts it."""

import hashlib
import sys
from typing import NamedTuple

import numpy as np

from .._calls.call import Call, Range, misfit
from .._diagnostics import flight_recorder
from .._errors import MismatchError, error_text
from .._transports.peer_info import different_calls
from .abort import is_ours
from .plane import Team

_WORD = 8
_ALL_BITS = b"\xff" * 2 * _WORD


class Claim(NamedTuple):
    """What a rank says that it calls."""

    text: str
    bits: bytes
    """Hashes, then their complements. After an OR over the ranks, a bit that is set in both halves is a difference."""
    problem: str | None = None
    """One that the rank can see by itself."""
    blocks: tuple[str, list[int], list[int]] | None = None
    """Where counts vary: the method, the bytes for each rank, and the room for each rank's."""


def claim(text: str, type_name: str | None = None, summary: str | None = None) -> Claim:
    """Ranks must agree on the `summary`, or else the text, and on the type if they give one."""
    same, complements = bytearray(2 * _WORD), bytearray(2 * _WORD)
    for start, words in ((0, summary or text), (_WORD, type_name)):
        if words:
            hashed = hashlib.blake2b(words.encode(), digest_size=_WORD).digest()
            same[start : start + _WORD], complements[start : start + _WORD] = hashed, bytes(255 - x for x in hashed)
    return Claim(text, bytes(same + complements))


def claim_of(call: Call, rank: int, size: int) -> Claim:
    made = claim(str(call), call.type_name, call.summary(call.label))
    if not call.method.endswith(("v", "w", "Reduce_scatter")):
        return made._replace(problem=call.misfit(rank))

    def by_rank(ranges: list[Range], root_only: bool) -> list[int]:
        lengths = [nbytes for _, nbytes in ranges] or [0]
        if root_only:
            return [lengths[0] * (other == call.root) for other in range(size)]
        return lengths * (size // len(lengths))

    sends, recvs = call.ranges(rank)
    sent, room = by_rank(sends, call.family == "Gather"), by_rank(recvs, call.family == "Scatter")
    return made._replace(blocks=(call.method, sent, room))


def refusal(label: str, error: Exception) -> Claim:
    return Claim(f"{label}, refused with {error_text(error)}", _ALL_BITS * 2)


def origin() -> str:
    """The line of the user's program that is calling."""
    frame = sys._getframe(1)
    while frame.f_back and is_ours(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def admit(team: Team, mine: Claim, where: str, outcome: str = flight_recorder.ADMITTED) -> None:
    """Collective. All ranks raise MismatchError, or none does."""
    with team.monitor.during(mine.text, None, where) as entry:
        joined = team.either(mine.bits)
        if int.from_bytes(joined[: 2 * _WORD]) & int.from_bytes(joined[2 * _WORD :]):
            raise different_calls(team, f"{mine.text} at {where}")
        problem = _first_misfit(team, *mine.blocks) if mine.blocks else mine.problem
        # A second round in any case: a rank that came after another had given up has passed the first.
        if found := team.agree(problem and f"{problem}, at {where}"):
            raise MismatchError(found)
        entry[flight_recorder.OUTCOME] = outcome


def _first_misfit(team: Team, method: str, sent: list[int], room: list[int]) -> str | None:
    outgoing, coming = np.array(sent, np.int64), np.empty(team.size, np.int64)
    team.monitor.wait(team.private.Ialltoall(outgoing, coming).Test)
    problems = (misfit(method, sender, int(coming[sender]), team.rank, room[sender]) for sender in range(team.size))
    return next(filter(None, problems), None)
