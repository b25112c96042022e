"""The lowercase methods, which pickle. Each first tries mpi4py's own, as programs make millions of small calls.

A device array stops that attempt before anything is sent. The second one waits for the GPU, has the array rebuilt on
the receiver's own, sends large arrays beside the pickle, and sends a pickle that is too long in pieces.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from gc import is_tracked
from sys import modules
from typing import Any

from mpi4py import MPI

from ..._calls import kinds, on_device, pickling
from ..._calls.arguments import peer_count
from ..._calls.kinds import Kind, Pattern
from ..._calls.pickling import HoldsDeviceArray, wait_for_arrays_in, watched
from ..._core import native as core
from ..._diagnostics.counters import count_fallback
from ..._diagnostics.flight_recorder import OUTCOME, note
from ..._engine.polling import PolledTask
from ..._errors import UnsupportedError
from ..._runtime import threads
from ..._runtime.shutdown import outlive_python
from ..._transports import library
from ..base import Base
from ..finalizers import names_are_gone
from . import commctx, counting, large_pickle, operands, parcels
from .large_pickle import LargePickle
from .operands import Undone
from .parcels import Parcels

_ANY_SOURCE, _ANY_TAG, _SUM = MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.SUM
_ONE_ITEM_EACH = (Pattern.SCATTER, Pattern.ALLTOALL)
_NO_ROOT: Any = object()
_modules_seen = 0
_unfinished: list[MPI.Request] = []
outlive_python(_unfinished)


def _look_for_libraries() -> None:
    global _modules_seen
    _modules_seen = pickling.watch_libraries()


def _destinations(comm: Any, kind: Kind, root: int) -> Sequence[int]:
    """The ranks that get this rank's object, or in turn its items."""
    everyone = range(peer_count(comm))
    match kind:
        case Kind(neighbors=True):
            return list(comm.outedges)
        case kinds.GATHER | kinds.REDUCE:
            return [root]
        case kinds.ALLREDUCE:
            return everyone if comm.is_inter else [0]
        case kinds.SCAN | kinds.EXSCAN:
            return everyone[comm.rank + (kind is kinds.EXSCAN) :]
    return everyone


def _stand_in(
    comm: MPI.Comm, name: str, obj: Any, destinations: Sequence[int], sent: dict[str, int], kind: Kind | None = None
) -> Parcels | LargePickle | None:
    """What to send in place of an object whose device arrays are large, or whose pickle is too long, if anything.

    If it holds device arrays, its size is added to its transport's in `sent`.
    """
    nbytes, large_nbytes = pickling.size_with_device_arrays(obj)
    if not nbytes:
        return None
    # Unless it goes alone, the library may count all ranks' pickles as one.
    limit = large_pickle.LIMIT // (1 if kind in (None, kinds.BCAST) else peer_count(comm) + comm.size)
    is_valid = all(rank < peer_count(comm) for rank in destinations)
    ranks = large_pickle.in_world(comm, destinations) if is_valid and (large_nbytes or nbytes > limit) else None
    stand_in: Parcels | LargePickle | None = None
    if ranks and large_nbytes and nbytes - large_nbytes <= limit:
        members = None if kind is None else large_pickle.in_world(comm, range(peer_count(comm))) or [MPI.UNDEFINED]
        if reason := parcels.why_not(members):
            count_fallback(name, "direct", reason, trouble=False)
        elif len((stand_in := Parcels(name, obj, ranks)).header.data) > limit:
            stand_in = None
    transport = stand_in.transport if isinstance(stand_in, Parcels) else "staged"
    sent[transport] = sent.get(transport, 0) + nbytes
    return stand_in or (LargePickle(pickling.dumps(obj), ranks) if ranks is not None and nbytes > limit else None)


@pickling.converts
def _send_again(comm: MPI.Comm, name: str, native: Callable[..., Any], obj: Any, dest: int, tag: int) -> Any:
    sent: dict[str, int] = {}
    large = _stand_in(comm, name, obj, [dest], sent)
    counting.count(name, sent)
    result = native(comm, large or obj, dest, tag)
    # After the header, which a receive with any tag must get first. And the receiver may unpickle much later.
    sends = large.post() if large else []
    if sends and threads.possible():
        PolledTask(sends).watch(None).ignore()
    elif sends:
        _unfinished[:] = [request for request in (*_unfinished, *sends) if not request.Test()]
    return result


@pickling.converts
def _collective_again(comm: Base, kind: Kind, obj: Any, root: int) -> Any:
    name, destinations = kind.name.lower(), _destinations(comm, kind, root)
    sends: list[MPI.Request] = []
    sent: dict[str, int] = {}

    def posted(item: Any, ranks: Sequence[int]) -> Any:
        large = _stand_in(comm, name, item, ranks, sent, kind)
        sends.extend(large.post() if large else ())
        return large or item

    if kind.pattern in _ONE_ITEM_EACH:
        obj = [posted(item, [rank]) for item, rank in zip(obj, destinations, strict=True)]
    else:
        obj = posted(obj, destinations)
    counting.count(name, sent)
    with comm._recorded(name, "staged"):
        result = library.method(name)(comm, obj, *[root] * kind.rooted)
        MPI.Request.Waitall(sends)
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
        return _send_again(self, name, native, obj, dest, tag)

    return send


def _collective(kind: Kind) -> Callable[..., Any]:
    name, items = kind.name.lower(), kind.pattern in _ONE_ITEM_EACH
    native = library.method(name)

    def collective(self: Base, sendobj: Any, root: int = 0 if kind.rooted else _NO_ROOT) -> Any:
        if len(modules) != _modules_seen:
            _look_for_libraries()
        if watched and is_tracked(sendobj):
            wait_for_arrays_in(sendobj)
        if items and type(sendobj) is not list and sendobj is not None and isinstance(sendobj, Iterator):
            sendobj = _Recorded(sendobj)
        note(entry := [name, None, self._engine.monitor, None])
        try:
            return native(self, sendobj) if root is _NO_ROOT else native(self, sendobj, root)
        except HoldsDeviceArray:
            pass
        finally:
            entry[OUTCOME] = "native"
        return _collective_again(self, kind, sendobj, root)

    if kind is kinds.BCAST:
        # mpi4py calls this one's parameter `obj`.
        code = collective.__code__
        collective.__code__ = code.replace(co_varnames=("self", "obj", *code.co_varnames[2:]))
    return functools.wraps(native)(pickling.stops(collective))


class _Recorded:
    """An iterator's items, kept for the second attempt. It is not touched unless mpi4py reads it."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._items: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        self._items += self._iterator
        return iter(self._items)


def _reduction(kind: Kind) -> Callable[..., Any]:
    """mpi4py cannot be asked to try one of these again, so the object is looked through first."""
    native = commctx.REDUCTIONS[name := kind.name.lower()]

    @functools.wraps(native)
    @pickling.converts
    def reduction(self: Base, sendobj: Any, op: Any = _SUM, root: int = 0 if kind.rooted else _NO_ROOT) -> Any:
        if len(modules) != _modules_seen:
            _look_for_libraries()
        sends = None
        if is_tracked(sendobj) and pickling.may_hold_device_arrays(sendobj):
            sendobj, sends = _operand(self, kind, sendobj, root)
        guarded = operands.GUARDED_SUM if op is _SUM else operands.guarded(op)
        note(entry := [name, None, self._engine.monitor, None])
        try:
            if threads.busy or threads.rings:
                commctx.prepare(self)
            result = native(self, sendobj, guarded) if root is _NO_ROOT else native(self, sendobj, guarded, root)
        finally:
            entry[OUTCOME] = "native"
        if sends or type(result) is Undone:
            return operands.finish(self, kind is kinds.ALLREDUCE, result, op, sends or [])
        return result

    return reduction


def _operand(comm: MPI.Comm, kind: Kind, obj: Any, root: int) -> tuple[Any, list[MPI.Request]]:
    wait_for_arrays_in(obj)
    sent: dict[str, int] = {}
    large = _stand_in(comm, name := kind.name.lower(), obj, _destinations(comm, kind, root), sent, kind)
    counting.count(name, sent)
    return (Undone((large.header,)), large.post()) if large else (obj, [])


def waiting(native: Callable[..., Any]) -> Callable[..., Any]:
    """A method of mpi4py's that pickles its first argument, with a wait for the kernels of any device array in that."""
    is_gone = names_are_gone

    @functools.wraps(native)
    @pickling.waits
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if not is_gone():
            if len(modules) != _modules_seen:
                _look_for_libraries()
            for obj in (arguments[:1] or keywords.values()) if watched else ():
                if is_tracked(obj):
                    wait_for_arrays_in(obj)
        return native(self, *arguments, **keywords)

    if not core:
        return method
    return functools.wraps(native)(core.shortcut("object_message", core.Shortcut(native.__name__, native, method)))


def _refuse_device_buffer(name: str, buf: Any) -> None:
    if on_device(buf):
        raise device_buffer_error(name)


def device_buffer_error(name: str) -> UnsupportedError:
    """The error for a device array as the buffer of a lowercase receive."""
    return UnsupportedError(
        f"the buffer of {name} is for the pickle, so it cannot be a device array. "
        "Leave it out, or use the method whose name starts with a capital."
    )


class Objects(Base):
    """The lowercase methods that every kind of communicator has."""

    send, ssend, bsend, isend, issend, ibsend = map(_send, ("send", "ssend", "bsend", "isend", "issend", "ibsend"))
    bcast, gather, scatter = map(_collective, (kinds.BCAST, kinds.GATHER, kinds.SCATTER))
    allgather, alltoall = map(_collective, (kinds.ALLGATHER, kinds.ALLTOALL))
    reduce, allreduce = map(_reduction, (kinds.REDUCE, kinds.ALLREDUCE))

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
        request = _send_again(self, "sendrecv", _isend, sendobj, dest, sendtag)
        received = _recv(self, recvbuf, source, recvtag, status)
        request.Wait()
        return received


_recv, _irecv, _isend, _sendrecv = MPI.Comm.recv, MPI.Comm.irecv, MPI.Comm.isend, MPI.Comm.sendrecv
scan, exscan = map(_reduction, (kinds.SCAN, kinds.EXSCAN))
neighbor_allgather, neighbor_alltoall = map(_collective, (kinds.NEIGHBOR_ALLGATHER, kinds.NEIGHBOR_ALLTOALL))
