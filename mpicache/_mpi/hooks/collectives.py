"""Timing the collectives on buffers, and noting where their arrays are, which `direct` and `shared` do not show."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mpi4py import MPI
from numpy import ndarray

from ..._calls import likely_size, on_device
from ..._calls.kinds import KINDS, NONBLOCKING, PERSISTENT, Form
from ..._diagnostics.counters import Tally, clocks
from ..._diagnostics.traffic import places_of
from ..many import FUSED
from ..requests import Prequest
from . import requests
from .tallies import Tallies, share, tallies_of

_Method = Callable[..., Any]

BLOCKING = (*(kind.name for kind in KINDS), *FUSED, "Barrier", "barrier")
PLANNED = tuple(kind.label(form) for kind in KINDS for form in Form if kind.planned and form is not Form.STREAM_ORDERED)
INITS = tuple(kind.label(PERSISTENT) for kind in KINDS)
OF_MESSAGES = tuple(kind.label(NONBLOCKING) for kind in KINDS if not kind.planned)
_BUFFERS = ("buf", "sendbuf", "recvbuf")


def timed(name: str, inner: _Method) -> _Method:
    """The time goes to the transports whose counts rise. Where none does, the library had the call."""
    tallies = tallies_of(name)

    def collective(*arguments: Any, **keywords: Any) -> Any:
        before, start = tallies.counts(), time.perf_counter()
        result = inner(*arguments, **keywords)
        seconds = time.perf_counter() - start
        taken = tallies.risen(before)
        tallies.native.count += not taken
        share(seconds, taken or [tallies.native])
        clocks.collectives += seconds
        return result

    return collective


def located(name: str, inner: _Method) -> _Method:
    places = places_of(name)

    def collective(self: MPI.Comm, *arguments: Any, **keywords: Any) -> Any:
        result = inner(self, *arguments, **keywords)
        specs = _buffers(arguments, keywords)
        # A buffer that this rank ignores may be anything, and the call has succeeded.
        with contextlib.suppress(Exception):
            places.add(any(map(on_device, specs)), max(map(_size, specs), default=0))
        return result

    return collective


def located_in_lists(name: str, inner: _Method) -> _Method:
    """For a fused call. The first array of each list stands for all, as there may be hundreds."""
    places, names = places_of(name), ("sendbufs", "recvbufs") if name == "Bcast_sharded" else ("arrays",)

    def collective(self: MPI.Comm, *arguments: Any, **keywords: Any) -> Any:
        lists = [*map(_peeked, arguments[: len(names)])]
        named = {key: _peeked(keywords[key]) for key in names if key in keywords}
        result = inner(self, *lists, *arguments[len(names) :], **keywords | named)
        firsts = [*map(_first_of, (*lists, *named.values()))]
        places.add(any(map(on_device, firsts)), max(map(_size, firsts), default=0))
        return result

    return collective


def counted_at_starts(name: str, inner: _Method) -> _Method:
    """For a persistent collective. Ours count their runs by themselves, and the library's own do not."""
    tallies = tallies_of(name)

    def init(self: MPI.Comm, *arguments: Any, **keywords: Any) -> Any:
        request = inner(self, *arguments, **keywords)
        if not isinstance(request, Prequest):
            requests.follow(request, _InLibrary(tallies, max(map(_size, _buffers(arguments, keywords)), default=0)))
        return request

    return init


def timed_in_waits(name: str, inner: _Method) -> _Method:
    """For a nonblocking collective that is made of messages. The engine times the others."""
    tallies = tallies_of(name)

    def start(*arguments: Any, **keywords: Any) -> Any:
        before, begun = tallies.counts(), time.perf_counter()
        request = inner(*arguments, **keywords)
        followed = _OfMessages(tallies, tallies.risen(before) or None)
        followed.spend(time.perf_counter() - begun)
        requests.follow(request, followed)
        return request

    return start


class _OfMessages(requests.Followed):
    """A collective of messages. In a channel it is counted as it ends, on host arrays too."""

    def end(self, status: MPI.Status, received: Any, before: list[int]) -> list[Tally]:
        return self.taken or self.tallies.risen(before) or self.tallies.usual()


class _InLibrary(requests.Followed):
    """The library's own persistent collective."""

    def __init__(self, tallies: Tallies, nbytes: int) -> None:
        super().__init__(tallies, [tallies.native], is_persistent=True)
        self._nbytes = nbytes

    def start(self) -> None:
        self.tallies.native.count += 1
        self.tallies.native.bytes += self._nbytes


def _buffers(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    """The buffers among a collective's arguments. The second of Bcast is its root."""
    given = [each for each in arguments[:2] if not isinstance(each, int)]
    return given + [keywords[name] for name in _BUFFERS if name in keywords] if keywords else given


def _size(spec: Any) -> int:
    return spec.nbytes if type(spec) is ndarray else likely_size(spec) or 0


def _first_of(arrays: Any) -> Any:
    """The first array of a list or a dict that a call has taken, or None."""
    if isinstance(arrays, _Peeked):
        return arrays.first
    if hasattr(arrays, "keys") and hasattr(arrays, "values"):
        arrays = arrays.values()
    return next(iter(arrays), None) if isinstance(arrays, Iterable) else None


def _peeked(arrays: Any) -> Any:
    return _Peeked(arrays) if isinstance(arrays, Iterator) else arrays


class _Peeked:
    """An iterator of arrays that keeps its first. It is not touched until the call reads it."""

    def __init__(self, arrays: Iterator[Any]) -> None:
        self._arrays, self.first = arrays, None

    def __iter__(self) -> Iterator[Any]:
        for array in self._arrays:
            self.first = array if self.first is None else self.first
            yield array
