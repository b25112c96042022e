"""Timing the lowercase methods, and counting those that send no device array, which otherwise are not counted."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from ..._calls.kinds import KINDS, OBJECT_SENDS
from ..._diagnostics.counters import Tally, add_pickling, clocks, tally
from ..._runtime.patching import patch
from ..lowercase import counting
from ..lowercase.weights import NOTHING, Weight, weigh
from . import requests
from .tallies import share, tallies_of

_Method = Callable[..., Any]

COLLECTIVES = {kind.name.lower(): kind for kind in KINDS if kind.on_objects}
MESSAGES = (*OBJECT_SENDS, "recv", "irecv", "sendrecv")
_STARTS = ("isend", "issend", "ibsend")
_RECEIVES = ("recv", "irecv", "mrecv", "imrecv")
# A call also waits for other ranks, as one on buffers would. So no more than this is put down to pickling.
_SECONDS_A_CALL, _SECONDS_AN_OBJECT, _SECONDS_A_BYTE = 5e-6, 1e-7, 2e-9


def install() -> None:
    patch(MPI.Message, lambda inner: functools.wraps(inner)(timed("mrecv", inner)), "recv")
    patch(MPI.Message, lambda inner: functools.wraps(inner)(timed("imrecv", inner)), "irecv")


def timed(name: str, inner: _Method) -> _Method:
    is_collective, is_finalizing = name in COLLECTIVES, sys.is_finalizing

    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if is_finalizing() or counting.thread.is_relaying:
            return inner(self, *arguments, **keywords)
        counted, start = counting.begin(), time.perf_counter()
        result = inner(self, *arguments, **keywords)
        seconds = time.perf_counter() - start
        if name in ("irecv", "imrecv"):
            followed: requests.Followed = _Receive(tallies_of(name), None)
        else:
            sent = Weight(sum(counted.values()), 0, True) if counted else _outgoing(name, arguments, keywords)
            received = NOTHING if name in OBJECT_SENDS else weigh(result, is_received=True)
            taken = _count(name, counted, sent, received, seconds)
            if name not in _STARTS:
                share(seconds, taken)
                clocks.collectives += seconds * is_collective
                return result
            followed = requests.Followed(tallies_of(name), taken)
        followed.spend(seconds)
        requests.follow(result, followed)
        return result

    return method


class _Receive(requests.Followed):
    """A lowercase receive that returns a request. Only its object shows which way it came."""

    needs_status = True

    def end(self, status: MPI.Status, received: Any, before: list[int]) -> list[Tally]:
        if status.Is_cancelled():
            return []
        return _count(self.tallies.method, {}, NOTHING, weigh(received, is_received=True), self.seconds)


def _outgoing(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Weight:
    """What a call has sent. Only the root of a bcast sends, and it gets the same back."""
    if name in _RECEIVES or name == "bcast":
        return NOTHING
    if name in MESSAGES and (arguments[1] if len(arguments) > 1 else keywords["dest"]) == MPI.PROC_NULL:
        return NOTHING
    return weigh(arguments[0] if arguments else keywords.get("obj", keywords.get("sendobj")), is_received=False)


def _count(name: str, counted: dict[str, int], sent: Weight, received: Weight, seconds: float) -> list[Tally]:
    """Count a call, and return its counters. `counted` has the bytes of its device arrays, if it has sent any."""
    transports = [*counted] or [(counting.thread.arrived_by or "staged") if received.has_device_array else "native"]
    taken = [tally(name, each) for each in transports]
    # As for buffers, a message counts all that it moves, and a collective its larger side.
    nbytes = max(sent.nbytes, received.nbytes) if name in COLLECTIVES else sent.nbytes + received.nbytes
    uncounted = nbytes - sum(counted.values())
    taken[0].count += not counted
    taken[0].bytes += uncounted
    # On `direct` the arrays travel beside the pickle.
    copied = 0 if transports == ["direct"] else nbytes
    likely = _SECONDS_A_CALL + (sent.objects + received.objects) * _SECONDS_AN_OBJECT + copied * _SECONDS_A_BYTE
    add_pickling(name, min(seconds, likely))
    return taken
