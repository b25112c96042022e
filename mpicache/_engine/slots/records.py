"""The records of a call in shared memory, in words."""

from typing import Any, NamedTuple

from ..._calls import codes, kinds
from ..._calls.call import misfit
from ..._calls.kinds import BLOCKING, NONBLOCKING, Kind, Method
from ..._core import native
from ..._diagnostics.wording import name_ranks
from ..._errors import CollectiveError, Error, MismatchError


class Record(NamedTuple):
    """One rank's record of a call."""

    rank: int
    kind: int
    flags: int
    op: int
    type: int
    root: int
    nbytes: int
    text: str
    """Why its arguments were refused, or what broke its share."""
    sent: list[int]
    """The bytes for each rank."""
    room: dict[int, int]
    """For the bytes of each rank that sends to it."""

    def words(self, exact: bool) -> str:
        """Unless `exact`, only what MPI requires to be equal on all ranks."""
        if self.kind == codes.LIST:
            return "a fused call"
        kind = kinds.KINDS[self.kind]
        label = kind.label(NONBLOCKING if exact and self.flags & native.NONBLOCKING else BLOCKING)
        text = _words(kind, label, self.op, self.type if exact or self.op else 0, self.root, self.nbytes)
        return text + ", on a stream" * bool(self.flags & native.STREAM)


def summary(method: Method, op: int, type_: int, root: int, nbytes: int) -> str:
    """What `str` of the Call would be."""
    return _words(method.kind, method.label, op, type_, root, nbytes)


def _words(kind: Kind, label: str, op: int, type_: int, root: int, nbytes: int) -> str:
    text = label + f" of {nbytes} bytes" * (not kind.uneven) + f" of {codes.TYPES[type_]}" * bool(op or type_)
    return text + f", {codes.OP_NAMES[op]}" * bool(op) + f", root {root}" * (root >= 0)


def error_of(op: Any) -> Error:
    """The error of a call whose route is MISMATCH or FAILED."""
    records = [Record(*fields) for fields in op.records()]
    told = next((record for record in records if record.text), None)
    if op.route == native.FAILED:
        return CollectiveError(f"the collective failed on {told and told.text}")
    if told:
        return MismatchError(f"rank {told.rank} could not take part in this call. {told.text}")
    calls = {record.words(exact=False) for record in records}
    if len(calls) == 1 and (text := _first_misfit(records)):
        return MismatchError(text)
    ranks: dict[str, list[int]] = {}
    for record in records:
        ranks.setdefault(record.words(exact=True), []).append(record.rank)
    listing = "; ".join(f"{name_ranks(each)}: {text}" for text, each in ranks.items())
    return MismatchError(f"the ranks made different calls. {listing}")


def _first_misfit(records: list[Record]) -> str | None:
    texts = (
        misfit(kinds.KINDS[target.kind], source.rank, source.sent[target.rank], target.rank, target.room[source.rank])
        for source in records
        for target in records
        if source.rank in target.room
    )
    return next(filter(None, texts), None)
