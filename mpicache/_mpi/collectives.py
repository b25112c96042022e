"""The collectives on buffers. Each goes to the engine, unless it is a small call on plain NumPy arrays."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpi4py import MPI
from numpy import empty, may_share_memory, ndarray

from .._calls import kinds
from .._calls.arrays import array_of, inspect
from .._calls.kinds import BLOCKING, NONBLOCKING, ON_STREAM, PERSISTENT, Kind, Method
from .._control import consistency
from .._device.reduction import OPS, Reduction
from .._diagnostics.counters import tally
from .._diagnostics.flight_recorder import OUTCOME, note
from .._engine import persistent
from .._engine.engine import Engine
from .._runtime import threads
from .._transports import library
from .._transports.library import PLAIN_TYPES, encodings
from . import requests
from .base import Base

# A call that bypasses the engine may cost only a microsecond more than the library's. Hence the tables, the unbound
# methods and the conditions written out in each method.
_SPECS = frozenset({list, tuple})
_NONE: dict[Any, Any] = {}
_IN_PLACE, _SUM = MPI.IN_PLACE, MPI.SUM
_from_code = functools.cache(MPI.Datatype.fromcode)
_barrier = MPI.Comm.Barrier
_ENCODINGS = {
    id(getattr(MPI, op)): {dtype: encodings.of(Reduction(op, dtype)) for dtype in PLAIN_TYPES if dtype.kind in codes}
    for op, (_, codes) in OPS.items()
}
_AS_THEY_ARE = {op: {dtype for dtype in types if not types[dtype]} for op, types in _ENCODINGS.items()}
"""By the `id` of a predefined op, the types of the arrays that the library can take."""
_SUMS = _AS_THEY_ARE[id(_SUM)]
_ALLREDUCE, _REDUCE, _BCAST = map(Method, (kinds.ALLREDUCE, kinds.REDUCE, kinds.BCAST))


def _bypass(label: str) -> Callable[[Engine, int, tuple[Any, ...]], Any]:
    """The way past the engine: mpi4py's own method, recorded and counted. It takes that one's arguments."""
    native, counter = library.method(label), tally(label, "native")

    def bypass(engine: Engine, nbytes: int, arguments: tuple[Any, ...]) -> Any:
        note(entry := [label, nbytes, engine.monitor, None])
        try:
            result = native(*arguments)
        except BufferError:
            # Our error for a strided view names the remedy.
            for array in map(array_of, arguments):
                if type(array) is ndarray:
                    inspect(array, False)
            raise
        finally:
            entry[OUTCOME] = "native"
        counter.count += 1
        counter.bytes += nbytes
        return result

    return bypass


_allreduce, _reduce, _bcast = map(_bypass, ("Allreduce", "Reduce", "Bcast"))


def _encoding(op: MPI.Op, send: Any, recv: Any) -> encodings.Encoding | None:
    """The encoding for two NumPy arrays, if they have nothing to be refused for and need no more describing."""
    alike = send.dtype == recv.dtype and send.shape == recv.shape and send.flags.c_contiguous and recv.flags.carray
    small = send.nbytes <= encodings.ALWAYS_UP_TO
    return _ENCODINGS.get(id(op), _NONE).get(recv.dtype) if alike and small else None


def _bare(spec: Any) -> Any:
    """The NumPy array alone, if a spec adds only the datatype that mpi4py would infer.

    It infers none for an unaligned array, and tells long from long long, which NumPy calls equal.
    """
    if type(spec) in _SPECS and len(spec) == 2:
        array, datatype = spec
        plain = type(array) is ndarray and array.dtype in PLAIN_TYPES and array.flags.aligned
        if plain and datatype is _from_code(array.dtype.char):
            return array
    return spec


def _both_bare(sendbuf: Any, recvbuf: Any) -> tuple[Any, Any] | None:
    """Both arrays alone. None if a spec would remain, or if they differ in type or overlap."""
    send, recv = _bare(sendbuf), _bare(recvbuf)
    if type(send) is ndarray and type(recv) is ndarray:
        return None if send.dtype.char != recv.dtype.char or may_share_memory(send, recv) else (send, recv)
    alone = (send is _IN_PLACE and type(recv) is ndarray) or (recv is None and type(send) is ndarray)
    return (send, recv) if alone else None


def _plain_size(spec: Any) -> int | None:
    """The most data that a spec can hold, if it names a NumPy array of a type that every library has, or none."""
    if type(spec) is list and spec:
        if type(spec[-1]) is MPI.Datatype and not spec[-1].is_predefined:
            return None
        spec = spec[0]
    if type(spec) is ndarray:
        return spec.nbytes if spec.dtype in PLAIN_TYPES else None
    return 0 if spec is None or spec is _IN_PLACE else None


if TYPE_CHECKING:

    def _any_arguments(*arguments: Any, **keywords: Any) -> None: ...


class Collectives(Base):
    """The collectives whose arguments differ from mpi4py's, or that are worth a shortcut. The rest are generated."""

    if TYPE_CHECKING:
        # mpi4py's stubs lack the keyword `stream`.
        Gather = Gatherv = Scatter = Scatterv = Allgather = Allgatherv = Alltoall = Alltoallv = _any_arguments
        Alltoallw = Reduce_scatter = Reduce_scatter_block = Scan = Exscan = _any_arguments
        Neighbor_allgather = Neighbor_allgatherv = _any_arguments
        Neighbor_alltoall = Neighbor_alltoallv = Neighbor_alltoallw = _any_arguments

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, *, stream: Any = None) -> None:
        """Combine the ranks' `sendbuf` with `op`, and leave the result in every `recvbuf`.

        With a CUDA `stream`, which all ranks give or none, the call is queued on it and does not wait for the GPU.
        """
        if stream is not None:
            self._call(ON_STREAM[kinds.ALLREDUCE], (sendbuf, recvbuf, op), _NONE, stream)
            return
        if (
            type(recvbuf) is ndarray
            and (nbytes := recvbuf.nbytes) <= (engine := self._engine).reduce_limit
            and (type(sendbuf) is ndarray or sendbuf is _IN_PLACE)
            and sendbuf is not recvbuf
        ):
            if recvbuf.dtype in (_SUMS if op is _SUM else _AS_THEY_ARE.get(id(op), _NONE)):
                _allreduce(engine, nbytes, (self, sendbuf, recvbuf, op))
                return
            if encoding := _encoding(op, values := sendbuf if type(sendbuf) is ndarray else recvbuf, recvbuf):
                encoding.encode(values, carried := empty(values.shape, encoding.carrier))
                _allreduce(engine, nbytes, (self, _IN_PLACE, carried, op))
                encoding.decode(carried, recvbuf)
                return
        if type(recvbuf) in _SPECS and (bare := _both_bare(sendbuf, recvbuf)):
            Collectives.Allreduce(self, *bare, op)
        else:
            self._call(_ALLREDUCE, (sendbuf, recvbuf, op), _NONE)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, root: int = 0, *, stream: Any = None) -> None:
        """As Allreduce, but only the root's `recvbuf` gets the result."""
        if stream is not None:
            self._call(ON_STREAM[kinds.REDUCE], (sendbuf, recvbuf, op, root), _NONE, stream)
            return
        if (
            type(sendbuf) is ndarray
            and (nbytes := sendbuf.nbytes) <= (engine := self._engine).reduce_limit
            and (type(recvbuf) is ndarray or recvbuf is None)
            and sendbuf is not recvbuf
        ):
            if sendbuf.dtype in (_SUMS if op is _SUM else _AS_THEY_ARE.get(id(op), _NONE)):
                _reduce(engine, nbytes, (self, sendbuf, recvbuf, op, root))
                return
            target = recvbuf if root == self.rank else None
            if encoding := _encoding(op, sendbuf, sendbuf if target is None else target):
                encoding.encode(sendbuf, carried := empty(sendbuf.shape, encoding.carrier))
                result: Any = None if target is None else empty(carried.shape, carried.dtype)
                _reduce(engine, nbytes, (self, carried, result, op, root))
                if target is not None:
                    encoding.decode(result, target)
                return
        if type(sendbuf) in _SPECS and (bare := _both_bare(sendbuf, recvbuf)):
            Collectives.Reduce(self, *bare, op, root)
        else:
            self._call(_REDUCE, (sendbuf, recvbuf, op, root), _NONE)

    def Bcast(self, buf: Any, root: int = 0, *, stream: Any = None) -> None:
        """Copy the root's `buf` to every other rank's. `stream` is as in Allreduce."""
        if stream is not None:
            self._call(ON_STREAM[kinds.BCAST], (buf, root), _NONE, stream)
        elif (
            type(buf) is ndarray
            and (nbytes := buf.nbytes) <= (engine := self._engine).native_limit
            and buf.dtype in PLAIN_TYPES
        ):
            _bcast(engine, nbytes, (self, buf, root))
        elif type(buf) in _SPECS and (bare := _bare(buf)) is not buf:
            Collectives.Bcast(self, bare, root)
        else:
            self._call(_BCAST, (buf, root), _NONE)

    def Barrier(self) -> None:
        """Barrier synchronization."""
        # Nonblocking calls have had to do without set-up, and all ranks are here.
        if (engine := self._engine).early_calls:
            self._open_engine().set_up("Barrier")
        note(entry := ["Barrier", None, engine.monitor, None])
        try:
            _barrier(self)
        finally:
            entry[OUTCOME] = "native"

    barrier = Barrier

    def Ibarrier(self) -> MPI.Request:
        """Nonblocking Barrier."""
        engine = self._open_engine()
        if engine.checks and engine.planner and engine.planner.context.threads:
            return requests.started(engine.verify_later(consistency.signature("Ibarrier")), None)
        return requests.started(MPI.Comm.Ibarrier(self), None, ("Ibarrier", engine.monitor))

    def Barrier_init(self, info: MPI.Info = MPI.INFO_NULL) -> MPI.Prequest:
        """Persistent Barrier. Like the other persistent collectives, it works on a library that has none."""
        engine = self._open_engine()
        return requests.restartable(persistent.barrier(engine, info), [], ("Barrier_init", engine.monitor))


def _through_engine(method: Method) -> Callable[..., Any]:
    def collective(self: Base, *arguments: Any, **keywords: Any) -> Any:
        return self._call(method, arguments, keywords)

    def init(self: Base, *arguments: Any, info: MPI.Info = MPI.INFO_NULL, **keywords: Any) -> Any:
        if arguments and isinstance(arguments[-1], MPI.Info):
            arguments, info = arguments[:-1], arguments[-1]
        return self._call(method, arguments, keywords, info)

    return _starting(method) if method.form is NONBLOCKING else init if method.form is PERSISTENT else collective


def _starting(method: Method) -> Callable[..., Any]:
    """Below THREAD_MULTIPLE the library gets every request, so plain NumPy arrays bypass the engine at any size."""
    kind, bypass, buffers = method.kind, _bypass(method.label), 1 if method.kind is kinds.BCAST else 2
    unsafe = library.is_unsafe_in_place(kind, NONBLOCKING)

    def start(self: Base, *arguments: Any, **keywords: Any) -> Any:
        if threads.possible() or keywords or len(arguments) < buffers:
            return self._call(method, arguments, keywords)
        engine, specs = self._open_engine(), arguments[:buffers]
        sizes = [size for size in map(_plain_size, specs) if size is not None]
        plain = len(sizes) == buffers and not (unsafe and not sizes[0])
        if plain and kind.reduces:
            op = next((each for each in arguments if type(each) is MPI.Op), _SUM)
            arrays = [_bare(spec) for spec in specs if spec is not None and spec is not _IN_PLACE]
            types = _NONE if engine.local.settings.reproducible else _AS_THEY_ARE.get(id(op), _NONE)
            plain = all(type(array) is ndarray and array.dtype in types for array in arrays)
        if not plain:
            return self._call(method, arguments, keywords)
        engine.note_if_early(kind, method.label, False)
        request = bypass(engine, max(sizes), (self, *arguments))
        return requests.started(request, [*map(array_of, specs)], (method.label, engine.monitor))

    return start


def _moving(method: Method) -> Callable[..., Any]:
    """For two buffers and no op. NumPy arrays that are sure to end up in the library bypass the engine."""
    kind, label, blocks = method.kind, method.label, method.form is BLOCKING
    bypass, unsafe = _bypass(label), library.is_unsafe_in_place(kind, method.form)
    start, planned, uneven, rooted = None if blocks else _starting(method), kind.planned, kind.uneven, kind.rooted

    def move(self: Base, sendbuf: Any, recvbuf: Any, *arguments: Any, **keywords: Any) -> Any:
        if rooted and not arguments and "root" in keywords:
            arguments = (keywords.pop("root"),)
        sent, received = _plain_size(sendbuf), _plain_size(recvbuf)
        if not (sent is None or received is None or keywords or (unsafe and (sendbuf is _IN_PLACE or sendbuf is None))):
            engine, nbytes = self._engine, sent if sent > received else received
            small = engine.uneven_is_native if uneven else nbytes * self.size <= engine.native_limit
            # The check of a request is in the engine's queue.
            by_library = small and (blocks or not engine.checks) if planned else _leaves_unplanned(engine, blocks)
            if by_library or not engine.is_intra:
                request = bypass(engine, nbytes, (self, sendbuf, recvbuf, *arguments))
                if blocks:
                    return None
                return requests.started(request, (array_of(sendbuf), array_of(recvbuf)), (label, engine.monitor))
        if start:
            return start(self, sendbuf, recvbuf, *arguments, **keywords)
        return self._call(method, (sendbuf, recvbuf, *arguments), keywords)

    return move


def _leaves_unplanned(engine: Engine, blocks: bool) -> bool:
    return engine.library_runs_unplanned or not (blocks or engine.planner)


def add_collectives(cls: type[Base], theirs: type[MPI.Comm]) -> None:
    """Give `cls` all three forms of each collective that mpi4py's class `theirs` defines."""
    for method in (Method(kind, form) for kind in kinds.KINDS for form in (BLOCKING, NONBLOCKING, PERSISTENT)):
        if method.label in vars(theirs) and method.label not in vars(cls):
            make = _moving if _moves_blocks(method.kind) and method.form is not PERSISTENT else _through_engine
            setattr(cls, method.label, functools.wraps(getattr(theirs, method.label))(make(method)))


def _moves_blocks(kind: Kind) -> bool:
    return not (kind.reduces or kind.elementwise)


add_collectives(Collectives, MPI.Comm)
