"""What every wrapped communicator has, and how a collective in each of its three forms is run."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from mpi4py import MPI

from .. import _device
from .._calls import describe as describe_buffer
from .._calls.arguments import BUILDERS, likely_nbytes
from .._calls.arrays import array_of, on_device
from .._calls.call import Call, op_name, wait_for_producers
from .._control.monitor import Monitor
from .._diagnostics.counters import count_call, count_fallback
from .._diagnostics.flight_recorder import OUTCOME, note
from .._engine import persistent
from .._engine.call_cache import key_of
from .._engine.engine import Engine
from .._errors import MismatchError, UnsupportedError, error_text
from .._runtime import threads
from .._transports import library
from .._transports.context import Local, process_defaults
from .._transports.staged import single_shot
from . import requests
from .state import State, engine_of, existing_engine, set_up_in_plain_barriers, state_of

PLANNED = frozenset(method for method in BUILDERS if not method.startswith(("Neighbor", "Alltoallw")))
"""The collectives that an engine takes. The others are always staged whole."""

_EARLY = (
    "the communicator is not set up, and a nonblocking call may not wait for that. "
    "Any blocking collective on it, or mpicache.wrap(comm), sets it up"
)
_EARLY_CALLS_BEFORE_WARNING = 20


class Base(MPI.Comm):
    # Class defaults, because Dup makes an instance without __init__.
    _engine: Engine | None = None
    _native_limit = -1
    """Plain NumPy arrays up to this size go straight to the library."""
    _reduce_limit = -1
    """The same for reductions."""
    _uneven_native = False
    """They do so at any size in the forms whose size no rank knows."""
    _planned: frozenset[str] = frozenset()

    @functools.cached_property
    def _state(self) -> State:
        return state_of(self)

    @functools.cached_property
    def _monitor(self) -> Monitor:
        return self._state.monitor

    def _attach(self, label: str = "wrap") -> Engine:
        """Collective, unless the communicator is set up."""
        engine = self._engine = engine_of(self, label=label)
        self._native_limit = engine.eager_limit if "native" in engine.context.settings.transport else -1
        self._reduce_limit = -1 if engine.context.settings.reproducible else self._native_limit
        self._uneven_native = not engine.exchanges("Alltoallv", 0)
        return engine

    def _find_engine(self) -> Engine | None:
        if self._engine is None or self._engine.closed:
            return self._attach() if existing_engine(self) else None
        return self._engine

    def _set_up(self, label: str) -> Engine:
        return self._find_engine() or self._attach(label)

    @contextlib.contextmanager
    def _noted(self, label: str, arguments: object = None) -> Iterator[list[Any]]:
        """For a blocking call that the library makes by itself."""
        note(entry := [label, arguments, self._monitor, None])
        try:
            yield entry
        finally:
            entry[OUTCOME] = entry[OUTCOME] or "native"

    def _local(self) -> Local:
        return process_defaults() if self._engine is None else self._engine.context

    def _run(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if method not in self._planned:
            call, local = self._build(None, method, method, arguments, keywords), self._local()
            with self._noted(method, call) as entry:
                wait_for_producers(call.send, call.recv, local.settings.sync_device)
                single_shot.run(local, self, call)
                entry[OUTCOME] = single_shot.transport(call)
            count_call(method, entry[OUTCOME], call.nbytes)
            return
        engine = self._engine
        if engine is None or engine.closed:
            engine = self._attach(method)
        engine.run(self._described(engine, method, method, arguments, keywords))

    def _queue(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any], stream: Any) -> None:
        """`_run`, in the order of a stream."""
        engine = self._set_up(method) if method in self._planned else None
        try:
            if not _device.has_gpu():
                raise UnsupportedError(f"{method} was given a stream, but this rank has no GPU: pass stream=None")
            device, handle = _device.frontend().queue_of(stream)
            key = key_of(f"queued {method}", arguments, keywords)
            if (call := engine.repeats.find(key) if engine else None) is None:
                call = self._build(None, method, method, arguments, keywords)
                call.queued = True
                if engine:
                    engine.repeats.remember(key, (*arguments, *keywords.values()), call)
        except Exception as error:
            if engine:
                engine.refuse(method, error, later=False)
            raise
        if engine:
            engine.queue(call, device, handle)
        else:
            count_fallback(method, "stream", "an intercommunicator's calls wait for the GPU", trouble=False)
            device.wait(handle)
            self._run(method, arguments, keywords)

    def _start(self, method: str, label: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> MPI.Request:
        if not threads.possible():
            _refuse_device_arrays(label, arguments, keywords)
            if not self._encodes(label, arguments, keywords):
                if method in self._planned and not self._find_engine():
                    self._note_early(None)
                return self._without_threads(label, arguments, keywords)
        engine = self._find_engine() if method in self._planned else None
        if engine and engine.context.threads:
            call = self._described(engine, method, label, arguments, keywords)
        else:
            call = self._build(None, method, label, arguments, keywords)
        keep = owners(arguments, keywords)
        if engine and engine.defers(call):
            call.retain()
            return requests.started(engine.start(call, keep), keep)
        if engine is None and method in self._planned:
            self._note_early(call)
        return requests.started(single_shot.start(self._local(), self, call, keep), keep, (label, self._monitor))

    def _init(self, method: str, label: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> MPI.Prequest:
        engine = self._attach(label) if method in self._planned else None
        given, info = (arguments, keywords.copy()), keywords.pop("info", MPI.INFO_NULL)
        if arguments and isinstance(arguments[-1], MPI.Info):
            arguments, info = arguments[:-1], arguments[-1]
        call = None
        with _all_or_none(engine, label):
            if not threads.possible():
                _refuse_device_arrays(label, *given)
            if threads.possible() or self._encodes(label, *given) or not library.has_persistent_collectives():
                call = self._build(None, method, label, arguments, keywords)
        if call is None:
            return self._without_threads(label, *given)  # type: ignore[return-value]
        call.retain()
        keep = owners(arguments, keywords)
        source = persistent.create(self._local(), self, self._monitor, engine, call, info)
        return requests.restartable(source, keep, None if persistent.has_engine(source) else (label, self._monitor))

    def _described(
        self, engine: Engine, method: str, label: str, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Call:
        key = key_of(label, arguments, keywords)
        call = engine.repeats.find(key)
        if call is None:
            call = self._build(engine, method, label, arguments, keywords)
            # A call records the current stream, which matters only if it does not wait for them all.
            if engine.context.settings.sync_device:
                engine.repeats.remember(key, (*arguments, *keywords.values()), call)
        elif label != method:
            # A request asks whether that stream is busy, and the recorded one may be gone.
            for buffer in filter(None, (call.send, call.recv)):
                buffer.stream = buffer.device.current_stream()
        return call

    def _build(
        self, engine: Engine | None, method: str, label: str, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Call:
        """With an `engine`, the other ranks hear of a refusal, if they will be listening."""
        try:
            call = BUILDERS[method](self, *arguments, **keywords)
            if call.reduction is None and label != method:
                library.check_op(call)
        except Exception as error:
            later, nbytes = label != method, likely_nbytes(method, self.size, arguments, keywords) if engine else 0
            if engine and ((later and engine.checks) or engine.exchanges(method, nbytes)):
                engine.refuse(label, error, later)
            raise
        call.label = label
        if call.op is not None and call.reduction is None and self._local().settings.reproducible:
            what = f"{op_name(call.op)} on {call.first.element.name}"
            count_fallback(label, "reproducible", f"the MPI library chooses the order of {what}", trouble=True)
        return call

    def _encodes(self, label: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """For a rank below THREAD_MULTIPLE. Others may be at that level, and all must give the library the same."""
        if not re.search("reduce|scan", label.lower()):
            return False
        if self._local().settings.reproducible:
            raise UnsupportedError(threads.why_not(f"with coll_mpicache_reproducible, {label}"))
        op = next((each for each in (*arguments, *keywords.values()) if isinstance(each, MPI.Op)), MPI.SUM)
        specs = (*arguments[:2], keywords.get("sendbuf"), keywords.get("recvbuf"))
        for spec in (each for each in specs if each is not None and each is not MPI.IN_PLACE):
            # mpi4py says what is wrong with one that counts. One that does not may be anything.
            with contextlib.suppress(Exception):
                return library.converts(describe_buffer(spec, False).element.reductions.get(op.handle))
        return False

    def _without_threads(self, label: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> MPI.Request:
        request = library.method(label)(self, *arguments, **keywords)
        hold = requests.restartable if isinstance(request, MPI.Prequest) else requests.started
        return hold(request, owners(arguments, keywords), (label, self._monitor))

    def _note_early(self, call: Call | None) -> None:
        """Set-up cannot be started in the background: Open MPI mismatches an Idup with later nonblocking calls."""
        set_up_in_plain_barriers()
        self._state.early_calls += 1
        if call and not call.device.is_host:
            persists = self._state.early_calls >= _EARLY_CALLS_BEFORE_WARNING
            count_fallback(call.label, "direct", f"{'again and again ' * persists}{_EARLY}", trouble=persists)


@contextlib.contextmanager
def _all_or_none(engine: Engine | None, label: str) -> Iterator[None]:
    """Collective, given an engine. If the block raises on one rank, the others raise too."""
    try:
        yield
    except Exception as error:
        if engine:
            engine.agree(label, error_text(error))
        raise
    if engine and (problem := engine.agree(label, None)):
        raise MismatchError(f"{label} was refused on {problem}")


def _refuse_device_arrays(label: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if any(map(on_device, (*arguments, *keywords.values()))):
        raise UnsupportedError(threads.why_not(f"{label} on a device array"))


def owners(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    """The arrays themselves, as the user may reuse a spec's list."""
    return [array_of(each) for each in (*arguments, *keywords.values())]
