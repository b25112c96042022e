"""The collectives on buffers. Most are generated: they differ only in how arguments.py reads them."""

import functools
import re
from collections.abc import Callable
from typing import Any

from mpi4py import MPI
from numpy import empty, may_share_memory, ndarray

from .._calls.arguments import BUILDERS
from .._calls.call import UNEVEN
from .._device.reduction import OPS, Reduction
from .._diagnostics.counters import tally
from .._diagnostics.flight_recorder import note
from .._engine import persistent
from .._transports import library
from .._transports.library import encodings
from . import requests
from .base import Base, owners

# A small call on plain NumPy arrays goes straight to the library, and may cost only a microsecond more than
# it. Hence the tables, the unbound methods and the checks written out in each method.
_PLAIN_TYPES = library.PLAIN_TYPES
_SPECS = frozenset({list, tuple})
_NONE: dict[Any, Any] = {}
_IN_PLACE, _SUM = MPI.IN_PLACE, MPI.SUM
_from_code = functools.cache(MPI.Datatype.fromcode)
_allreduce, _reduce, _bcast, _barrier = MPI.Comm.Allreduce, MPI.Comm.Reduce, MPI.Comm.Bcast, MPI.Comm.Barrier
_allreduces, _reduces, _bcasts = (tally(method, "native") for method in ("Allreduce", "Reduce", "Bcast"))
_REDUCTIONS = {
    id(getattr(MPI, op)): {dtype: encodings.of(Reduction(op, dtype)) for dtype in _PLAIN_TYPES if dtype.kind in kinds}
    for op, (_, kinds) in OPS.items()
}
_AS_THEY_ARE = {op: {dtype for dtype in types if not types[dtype]} for op, types in _REDUCTIONS.items()}
"""By the `id` of a predefined op, the types of the arrays that the library can take."""
_SUMS = _AS_THEY_ARE[id(_SUM)]


def _encoding(op: MPI.Op, send: Any, recv: Any) -> encodings.Encoding | None:
    """For two NumPy arrays that have nothing to be refused for, and need no more describing."""
    alike = send.dtype == recv.dtype and send.shape == recv.shape and send.flags.c_contiguous and recv.flags.carray
    small = send.nbytes <= encodings.ALWAYS_UP_TO
    return _REDUCTIONS.get(id(op), _NONE).get(recv.dtype) if alike and small else None


def _bare(spec: Any) -> Any:
    """The NumPy array alone, if a spec adds only the datatype that mpi4py would infer.

    It infers none for an unaligned array, and tells long from long long, which NumPy calls equal.
    """
    if type(spec) in _SPECS and len(spec) == 2:
        array, datatype = spec
        plain = type(array) is ndarray and array.dtype in _PLAIN_TYPES and array.flags.aligned
        if plain and datatype is _from_code(array.dtype.char):
            return array
    return spec


def _both_bare(sendbuf: Any, recvbuf: Any) -> tuple[Any, Any] | None:
    """None if a spec would remain, or if the arrays differ in type or overlap, and so have to be read in full."""
    send, recv = _bare(sendbuf), _bare(recvbuf)
    if type(send) is ndarray and type(recv) is ndarray:
        return None if send.dtype.char != recv.dtype.char or may_share_memory(send, recv) else (send, recv)
    alone = (send is _IN_PLACE and type(recv) is ndarray) or (recv is None and type(send) is ndarray)
    return (send, recv) if alone else None


class Collectives(Base):
    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, *, stream: Any = None) -> None:
        """Combine the ranks' `sendbuf` with `op`, and leave the result in every `recvbuf`.

        With a CUDA `stream`, which all ranks give or none, the call is queued on it and does not wait for the GPU.
        """
        if stream is not None:
            self._queue("Allreduce", (sendbuf, recvbuf, op), _NONE, stream)
        elif (
            type(recvbuf) is ndarray
            and (nbytes := recvbuf.nbytes) <= self._reduce_limit
            and (type(sendbuf) is ndarray or sendbuf is _IN_PLACE)
            and sendbuf is not recvbuf
            and (
                (as_it_is := recvbuf.dtype in (_SUMS if op is _SUM else _AS_THEY_ARE.get(id(op), _NONE)))
                or (encoding := _encoding(op, values := sendbuf if type(sendbuf) is ndarray else recvbuf, recvbuf))
            )
        ):
            note(entry := ["Allreduce", nbytes, self._monitor, None])
            try:
                if as_it_is:
                    _allreduce(self, sendbuf, recvbuf, op)
                elif encoding:
                    encoding.encode(values, carried := empty(values.shape, encoding.carrier))
                    _allreduce(self, _IN_PLACE, carried, op)
                    encoding.decode(carried, recvbuf)
            finally:
                entry[3] = "native"
            _allreduces.count += 1
            _allreduces.bytes += nbytes
        elif type(recvbuf) in _SPECS and (bare := _both_bare(sendbuf, recvbuf)):
            Collectives.Allreduce(self, *bare, op)
        else:
            self._run("Allreduce", (sendbuf, recvbuf, op), _NONE)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, root: int = 0) -> None:
        """Combine the ranks' `sendbuf` with `op`, and leave the result in the root's `recvbuf`."""
        if (
            type(sendbuf) is ndarray
            and (nbytes := sendbuf.nbytes) <= self._reduce_limit
            and (type(recvbuf) is ndarray or recvbuf is None)
            and sendbuf is not recvbuf
            and (
                (as_it_is := sendbuf.dtype in (_SUMS if op is _SUM else _AS_THEY_ARE.get(id(op), _NONE)))
                or (
                    encoding := _encoding(
                        op, sendbuf, recvbuf if root == self.rank and recvbuf is not None else sendbuf
                    )
                )
            )
        ):
            note(entry := ["Reduce", nbytes, self._monitor, None])
            try:
                if as_it_is:
                    _reduce(self, sendbuf, recvbuf, op, root)
                elif encoding:
                    encoding.encode(sendbuf, carried := empty(sendbuf.shape, encoding.carrier))
                    if root == self.rank and recvbuf is not None:
                        _reduce(self, carried, result := empty(carried.shape, carried.dtype), op, root)
                        encoding.decode(result, recvbuf)
                    else:
                        _reduce(self, carried, None, op, root)
            finally:
                entry[3] = "native"
            _reduces.count += 1
            _reduces.bytes += nbytes
        elif type(sendbuf) in _SPECS and (bare := _both_bare(sendbuf, recvbuf)):
            Collectives.Reduce(self, *bare, op, root)
        else:
            self._run("Reduce", (sendbuf, recvbuf, op, root), _NONE)

    def Bcast(self, buf: Any, root: int = 0, *, stream: Any = None) -> None:
        """Copy the root's `buf` to every other rank's. `stream` is as in Allreduce."""
        if stream is not None:
            self._queue("Bcast", (buf, root), _NONE, stream)
        elif type(buf) is ndarray and (nbytes := buf.nbytes) <= self._native_limit and buf.dtype in _PLAIN_TYPES:
            note(entry := ["Bcast", nbytes, self._monitor, None])
            try:
                _bcast(self, buf, root)
            finally:
                entry[3] = "native"
            _bcasts.count += 1
            _bcasts.bytes += nbytes
        elif type(buf) in _SPECS and (bare := _bare(buf)) is not buf:
            Collectives.Bcast(self, bare, root)
        else:
            self._run("Bcast", (buf, root), _NONE)

    def Allgather(self, sendbuf: Any, recvbuf: Any, *, stream: Any = None) -> None:
        """Join the ranks' `sendbuf` in every `recvbuf`. `stream` is as in Allreduce."""
        if stream is None:
            _allgather(self, sendbuf, recvbuf)
        else:
            self._queue("Allgather", (sendbuf, recvbuf), _NONE, stream)

    def Reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, *, stream: Any = None) -> None:
        """Combine the ranks' `sendbuf` with `op`, and give each rank one block. `stream` is as in Allreduce."""
        if stream is None:
            self._run("Reduce_scatter_block", (sendbuf, recvbuf, op), _NONE)
        else:
            self._queue("Reduce_scatter_block", (sendbuf, recvbuf, op), _NONE, stream)

    def Barrier(self) -> None:
        """Barrier synchronization."""
        # Nonblocking calls have had to do without set-up, and all ranks are here.
        if self._state.early_calls:
            self._set_up("Barrier")
        note(entry := ["Barrier", None, self._monitor, None])
        try:
            _barrier(self)
        finally:
            entry[3] = "native"

    barrier = Barrier

    def Ibarrier(self) -> MPI.Request:
        """Nonblocking Barrier."""
        return requests.started(MPI.Comm.Ibarrier(self), None, ("Ibarrier", self._monitor))

    def Barrier_init(self, info: MPI.Info = MPI.INFO_NULL) -> MPI.Prequest:
        """Persistent Barrier. Like the other persistent collectives, it works on a library that has none."""
        return requests.restartable(persistent.barrier(self, self._monitor, info), [], ("Barrier_init", self._monitor))


def _blocking(method: str) -> Callable[..., None]:
    def run(self: Base, *arguments: Any, **keywords: Any) -> None:
        self._run(method, arguments, keywords)

    return run


def _nonblocking(method: str, label: str) -> Callable[..., MPI.Request]:
    def start(self: Base, *arguments: Any, **keywords: Any) -> MPI.Request:
        return self._start(method, label, arguments, keywords)

    return start


def _moving(method: str, label: str) -> Callable[..., Any]:
    """For two buffers and no op. NumPy arrays that are sure to end up in the library are not described."""
    native, counter = library.method(label), tally(label, "native")
    uneven, unsafe = method in UNEVEN, label in library.UNSAFE_IN_PLACE

    def move(self: Base, sendbuf: Any, recvbuf: Any, *arguments: Any, **keywords: Any) -> Any:
        sent, received = _plain_size(sendbuf), _plain_size(recvbuf)
        if sent is not None and received is not None and not (unsafe and (sendbuf is _IN_PLACE or sendbuf is None)):
            nbytes = sent if sent > received else received
            if method not in self._planned or (
                self._uneven_native if uneven else nbytes * self.size <= self._native_limit
            ):
                note(entry := [label, nbytes, self._monitor, None])
                try:
                    result = native(self, sendbuf, recvbuf, *arguments, **keywords)
                finally:
                    entry[3] = "native"
                counter.count += 1
                counter.bytes += nbytes
                if result is None:
                    return None
                return requests.started(result, owners((sendbuf, recvbuf), {}), (label, self._monitor))
        if label == method:
            return self._run(method, (sendbuf, recvbuf, *arguments), keywords)
        return self._start(method, label, (sendbuf, recvbuf, *arguments), keywords)

    return move


def _plain_size(spec: Any) -> int | None:
    """The most data that a spec can hold, if it names a NumPy array of a type that every library has, or none."""
    if type(spec) is list and spec:
        if type(spec[-1]) is MPI.Datatype and not spec[-1].is_predefined:
            return None
        spec = spec[0]
    if type(spec) is ndarray:
        return spec.nbytes if spec.dtype in _PLAIN_TYPES else None
    return 0 if spec is None or spec is _IN_PLACE else None


def _persistent(method: str, label: str) -> Callable[..., MPI.Prequest]:
    def init(self: Base, *arguments: Any, **keywords: Any) -> MPI.Prequest:
        return self._init(method, label, arguments, keywords)

    return init


def add_collectives(cls: type[Base], theirs: type[MPI.Comm]) -> None:
    """Give `cls` all three forms of each collective that mpi4py's class `theirs` defines."""
    for method in BUILDERS.keys() & vars(theirs).keys():
        nonblocking, init = library.nonblocking_name(method), library.persistent_name(method)
        moves = re.search("gather|^scatter|alltoall", method.lower())
        for name, override in {
            method: _moving(method, method) if moves else _blocking(method),
            nonblocking: (_moving if moves else _nonblocking)(method, nonblocking),
            init: _persistent(method, init),
        }.items():
            if name not in vars(cls):
                setattr(cls, name, functools.wraps(getattr(theirs, name))(override))


_allgather = _moving("Allgather", "Allgather")
add_collectives(Collectives, MPI.Comm)
