"""The lowercase methods, which pickle. Each first tries mpi4py's own, as programs make millions of small calls.

A device array stops that attempt before anything is sent. The second one waits for the GPU, has the array rebuilt on
the receiver's own, and sends an object that is too long as a parcel.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from gc import is_tracked
from sys import modules
from types import MethodType
from typing import Any, NamedTuple

from mpi4py import MPI

from .._calls import on_device, pickling
from .._calls.pickling import HoldsDeviceArray, wait_for_arrays_in, watched
from .._diagnostics.counters import count_call
from .._diagnostics.flight_recorder import note
from .._engine.tasks import Watched
from .._errors import UnsupportedError
from .._runtime import threads
from .._runtime.shutdown import outlive_python
from .._transports import library
from . import commctx, large_pickle
from .base import Base

COLLECTIVES = (
    *("bcast", "gather", "scatter", "allgather", "alltoall", "reduce", "allreduce", "scan", "exscan"),
    *("neighbor_allgather", "neighbor_alltoall"),
)

_ANY_SOURCE, _ANY_TAG, _SUM = MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.SUM
_ONE_ITEM_EACH = ("scatter", "alltoall", "neighbor_alltoall")
_modules_seen = 0
_unfinished: list[MPI.Request] = []
outlive_python(_unfinished)


def _look_for_libraries() -> None:
    global _modules_seen
    _modules_seen = pickling.watch_libraries()


def _destinations(comm: Any, name: str, peer: int) -> Sequence[int]:
    """The ranks that get this rank's object, or in turn its items. `peer` is the call's dest or root."""
    everyone = range(comm.remote_size if comm.is_inter else comm.size)
    if name.startswith("neighbor"):
        return list(comm.outedges)
    if name in ("bcast", "scatter", "allgather", "alltoall"):
        return everyone
    if name == "allreduce":
        return everyone if comm.is_inter else [0]
    if name.endswith("scan"):
        return everyone[comm.rank + (name == "exscan") :]
    return [peer]


def _parcel_if_long(comm: MPI.Comm, name: str, obj: Any, destinations: Sequence[int]) -> large_pickle.Parcel | None:
    nbytes = pickling.size_with_device_arrays(obj)
    if not nbytes:
        return None
    count_call(name, "staged", nbytes)
    # The library may have to count the pickles of all ranks as one.
    together = 1 if "send" in name or name == "bcast" else len(_destinations(comm, "allgather", 0)) + comm.size
    return large_pickle.pack(comm, obj, destinations) if nbytes * together > large_pickle.LIMIT else None


@pickling.converts
def _send_again(comm: MPI.Comm, name: str, obj: Any, dest: int, tag: int) -> Any:
    parcel = _parcel_if_long(comm, name, obj, [dest])
    result = library.method("isend" if name == "sendrecv" else name)(comm, parcel or obj, dest, tag)
    # After the claim, which a receive with any tag must get first. And the receiver may unpickle much later.
    if parcel and threads.possible():
        Watched(parcel.post()).watch(None).ignore()
    elif parcel:
        _unfinished[:] = [request for request in (*_unfinished, *parcel.post()) if not request.Test()]
    return result


@pickling.converts
def _collective_again(comm: Base, name: str, obj: Any, *root: int) -> Any:
    destinations = _destinations(comm, name, root[0] if root else 0)
    sends: list[MPI.Request] = []

    def posted(item: Any, ranks: Sequence[int]) -> Any:
        parcel = _parcel_if_long(comm, name, item, ranks)
        sends.extend(parcel.post() if parcel else ())
        return parcel or item

    if name in _ONE_ITEM_EACH:
        obj = [posted(item, [rank]) for item, rank in zip(obj, destinations, strict=True)]
    else:
        obj = posted(obj, destinations)
    with comm._noted(name) as entry:
        result = library.method(name)(comm, obj, *root)
        MPI.Request.Waitall(sends)
        entry[3] = "staged"
    return result


def _send(name: str) -> Callable[..., Any]:
    native = library.method(name)

    @functools.wraps(native)
    @pickling.stops
    def send(self: Base, obj: Any, dest: int, tag: int = 0) -> Any:
        if len(modules) != _modules_seen:
            _look_for_libraries()
        if watched and is_tracked(obj):
            wait_for_arrays_in(obj)
        try:
            return native(self, obj, dest, tag)
        except HoldsDeviceArray:
            pass
        return _send_again(self, name, obj, dest, tag)

    return send


def _collective(name: str) -> Callable[..., Any]:
    native = library.method(name)

    @pickling.stops
    def bcast(self: Base, obj: Any, root: int = 0) -> Any:
        if len(modules) != _modules_seen:
            _look_for_libraries()
        if watched and is_tracked(obj):
            wait_for_arrays_in(obj)
        note(entry := [name, None, self._monitor, None])
        try:
            return native(self, obj, root)
        except HoldsDeviceArray:
            pass
        finally:
            entry[3] = "native"
        return _collective_again(self, name, obj, root)

    @pickling.stops
    def rooted(self: Base, sendobj: Any, root: int = 0) -> Any:
        if len(modules) != _modules_seen:
            _look_for_libraries()
        if watched and is_tracked(sendobj):
            wait_for_arrays_in(sendobj)
        if items and type(sendobj) is not list and sendobj is not None:
            sendobj = _repeatable(sendobj)
        note(entry := [name, None, self._monitor, None])
        try:
            return native(self, sendobj, root)
        except HoldsDeviceArray:
            pass
        finally:
            entry[3] = "native"
        return _collective_again(self, name, sendobj, root)

    @pickling.stops
    def rootless(self: Base, sendobj: Any) -> Any:
        if len(modules) != _modules_seen:
            _look_for_libraries()
        if watched and is_tracked(sendobj):
            wait_for_arrays_in(sendobj)
        if items and type(sendobj) is not list:
            sendobj = _repeatable(sendobj)
        note(entry := [name, None, self._monitor, None])
        try:
            return native(self, sendobj)
        except HoldsDeviceArray:
            pass
        finally:
            entry[3] = "native"
        return _collective_again(self, name, sendobj)

    items = name in _ONE_ITEM_EACH
    return functools.wraps(native)({"bcast": bcast, "gather": rooted, "scatter": rooted}.get(name, rootless))


class _Recorded:
    """An iterator's items, kept for the second attempt. It is not touched unless mpi4py reads it."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._items: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        self._items += self._iterator
        return iter(self._items)


def _repeatable(items: Any) -> Any:
    return _Recorded(items) if isinstance(items, Iterator) else items


class _Operands(NamedTuple):
    """A reduction that mpi4py has left undone, because some operands are parcels' claims."""

    operands: list[Any]


def _apply(op: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if type(left) is not _Operands and type(right) is not _Operands:
        return op(left, right)
    return _Operands(
        [item for side in (left, right) for item in (side.operands if type(side) is _Operands else [side])]
    )


# A bound method is made and called faster than a partial.
_guarded_sum = MethodType(_apply, _SUM)


def _reduction(name: str) -> Callable[..., Any]:
    """mpi4py cannot be asked to try one of these again, so the object is looked through first."""
    native = commctx.REDUCTIONS[name]

    @pickling.converts
    def rooted(self: Base, sendobj: Any, op: Any = _SUM, root: int = 0) -> Any:
        if len(modules) != _modules_seen:
            _look_for_libraries()
        sends = None
        if is_tracked(sendobj) and pickling.may_hold_device_arrays(sendobj):
            sendobj, sends = _operand(self, name, sendobj, root)
        note(entry := [name, None, self._monitor, None])
        try:
            if threads.busy:
                commctx.prepare(self)
            result = native(self, sendobj, _guarded_sum if op is _SUM else MethodType(_apply, op), root)
        finally:
            entry[3] = "native"
        return _finish(self, name, result, op, sends or []) if sends or type(result) is _Operands else result

    @pickling.converts
    def rootless(self: Base, sendobj: Any, op: Any = _SUM) -> Any:
        if len(modules) != _modules_seen:
            _look_for_libraries()
        sends = None
        if is_tracked(sendobj) and pickling.may_hold_device_arrays(sendobj):
            sendobj, sends = _operand(self, name, sendobj, 0)
        note(entry := [name, None, self._monitor, None])
        try:
            if threads.busy:
                commctx.prepare(self)
            result = native(self, sendobj, _guarded_sum if op is _SUM else MethodType(_apply, op))
        finally:
            entry[3] = "native"
        return _finish(self, name, result, op, sends or []) if sends or type(result) is _Operands else result

    return functools.wraps(native)(rooted if name == "reduce" else rootless)


def _operand(comm: MPI.Comm, name: str, obj: Any, root: int) -> tuple[Any, list[MPI.Request]]:
    wait_for_arrays_in(obj)
    parcel = _parcel_if_long(comm, name, obj, _destinations(comm, name, root))
    return (_Operands([parcel.claim]), parcel.post()) if parcel else (obj, [])


def _finish(comm: MPI.Comm, name: str, result: Any, op: Any, sends: list[MPI.Request]) -> Any:
    # Every rank of an allreduce finds it undone. Only one collects the parcels.
    relayed = name == "allreduce" and not comm.is_inter
    if type(result) is _Operands and not (relayed and comm.rank):
        operands = (
            large_pickle.collect(item) if type(item) is large_pickle.Claim else item for item in result.operands
        )
        result = functools.reduce(op, operands)
    MPI.Request.Waitall(sends)
    return comm.bcast(result) if relayed else result


def _refuse_device_buffer(name: str, buf: Any) -> None:
    if on_device(buf):
        raise UnsupportedError(
            f"the buffer of {name} is for the pickle, so it cannot be a device array. "
            "Leave it out, or use the method whose name starts with a capital."
        )


class Objects(Base):
    send, ssend, bsend, isend, issend, ibsend = map(_send, ("send", "ssend", "bsend", "isend", "issend", "ibsend"))
    bcast, gather, scatter = map(_collective, ("bcast", "gather", "scatter"))
    allgather, alltoall = map(_collective, ("allgather", "alltoall"))
    reduce, allreduce = map(_reduction, ("reduce", "allreduce"))

    def recv(
        self, buf: Any = None, source: int = _ANY_SOURCE, tag: int = _ANY_TAG, status: MPI.Status | None = None
    ) -> Any:
        """Receive."""
        if buf is not None:
            _refuse_device_buffer("recv", buf)
        return _recv(self, buf, source, tag, status)

    def irecv(self, buf: Any = None, source: int = _ANY_SOURCE, tag: int = _ANY_TAG) -> MPI.Request:
        """Nonblocking receive."""
        if buf is not None:
            _refuse_device_buffer("irecv", buf)
        return _irecv(self, buf, source, tag)

    @pickling.stops
    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = _ANY_SOURCE,
        recvtag: int = _ANY_TAG,
        status: MPI.Status | None = None,
    ) -> Any:
        """Send and receive."""
        if len(modules) != _modules_seen:
            _look_for_libraries()
        if watched and is_tracked(sendobj):
            wait_for_arrays_in(sendobj)
        if recvbuf is not None:
            _refuse_device_buffer("sendrecv", recvbuf)
        try:
            return _sendrecv(self, sendobj, dest, sendtag, recvbuf, source, recvtag, status)
        except HoldsDeviceArray:
            pass
        request = _send_again(self, "sendrecv", sendobj, dest, sendtag)
        received = _recv(self, recvbuf, source, recvtag, status)
        request.Wait()
        return received


_recv, _irecv, _sendrecv = MPI.Comm.recv, MPI.Comm.irecv, MPI.Comm.sendrecv
scan, exscan = map(_reduction, ("scan", "exscan"))
neighbor_allgather, neighbor_alltoall = map(_collective, ("neighbor_allgather", "neighbor_alltoall"))
