"""Timing the messages on buffers, and counting those of host arrays by what they move.

An untimed call on a host array counts its buffer as it starts, as it has no time for more. These hooks correct that.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from ..._calls import kinds, likely_size, on_device
from ..._calls.kinds import BLOCKING, PERSISTENT, Message
from ..._diagnostics.counters import Tally
from ..._runtime.patching import patch
from .. import point_to_point
from . import requests
from .tallies import Tallies, share, tallies_of

_Method = Callable[..., Any]

_PARTITIONED = (Message("Psend_init", PERSISTENT), Message("Precv_init", PERSISTENT, receives=True))
_MATCHED = {"Recv": kinds.MRECV, "Irecv": kinds.IMRECV}
ON_COMM = {message.label: message for message in (*kinds.ONE_WAY, kinds.RECV, *kinds.TWO_WAY, *_PARTITIONED)}


def install() -> None:
    for name, message in _MATCHED.items():
        patch(MPI.Message, functools.partial(_hook, message), name)


def timed(name: str, inner: _Method) -> _Method:
    return _hook(ON_COMM[name], inner)


def _parameters(message: Message) -> tuple[str, ...]:
    """mpi4py's, after `self`. Only a blocking receive has the last."""
    if message in _MATCHED.values():
        return "buf", "status"
    if message.is_two_way and message.is_copied:
        return "buf", "dest", "sendtag", "source", "recvtag", "status"
    if message.is_two_way:
        return "sendbuf", "dest", "sendtag", "recvbuf", "source", "recvtag", "status"
    peer = "source" if message.receives else "dest"
    return ("buf", "partitions", peer) if message in _PARTITIONED else ("buf", peer, "tag", "status")


def _hook(message: Message, inner: _Method) -> _Method:
    tallies, parameters, is_finalizing = tallies_of(message.label), _parameters(message), sys.is_finalizing
    sends, receives = not message.receives, message.receives or message.is_two_way
    has_status, counts_itself = (
        receives and message.form is BLOCKING,
        message not in (*_MATCHED.values(), *_PARTITIONED),
    )

    @functools.wraps(inner)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if is_finalizing():
            return inner(self, *arguments, **keywords)
        given = dict(zip(parameters, arguments, strict=False)) | keywords
        if has_status and given.get("status") is None and len(arguments) <= len(parameters):
            arguments = arguments[: len(parameters) - 1]
            given["status"] = keywords["status"] = MPI.Status()
        before, start = tallies.counts(), time.perf_counter()
        result = inner(self, *arguments, **keywords)
        seconds = time.perf_counter() - start
        first = given.get("buf", given.get("sendbuf"))
        send = first if sends and given["dest"] != MPI.PROC_NULL else None
        recv = given.get("recvbuf", given.get("buf")) if receives and given.get("source") != MPI.PROC_NULL else None
        is_counted = tallies.native in tallies.risen(before)
        if on_device(send) or on_device(recv) or (counts_itself and not is_counted):
            followed = requests.Followed(tallies, None, message.form is PERSISTENT)
        else:
            sent = 0 if send is None else point_to_point.counted_size(send)
            followed = _OnHost(tallies, message.form is PERSISTENT, sent, recv)
            if counts_itself:
                _take_back(tallies, point_to_point.counted_size(first))
            if message.form is not PERSISTENT:
                followed.start()
        if message.form is BLOCKING:
            share(seconds, followed.end(given.get("status", requests.NO_STATUS), None, before))
        else:
            followed.spend(seconds)
            requests.follow(result, followed)
        return result

    return method


def _take_back(tallies: Tallies, nbytes: int) -> None:
    tallies.native.count -= 1
    tallies.native.bytes = max(0, tallies.native.bytes - nbytes)


class _OnHost(requests.Followed):
    """A message of host arrays. A receive counts its buffer until its status tells the size of its message."""

    def __init__(self, tallies: Tallies, is_persistent: bool, sent: int, recvbuf: Any) -> None:
        super().__init__(tallies, [tallies.native], is_persistent)
        self._sent, self._room = sent, likely_size(recvbuf) or 0
        self.needs_status = recvbuf is not None

    def start(self) -> None:
        self.tallies.native.count += 1
        self.tallies.native.bytes += self._sent + self._room

    def end(self, status: MPI.Status, received: Any, before: list[int]) -> list[Tally]:
        native = self.tallies.native
        if self.needs_status:
            is_cancelled = status.Is_cancelled()
            nbytes = 0 if is_cancelled else max(0, status.Get_elements(MPI.BYTE))
            native.count -= is_cancelled
            native.bytes += nbytes - self._room
        return [native]
