"""What every wrapped communicator has."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from mpi4py import MPI

from .._calls.arrays import array_of
from .._calls.kinds import BLOCKING, NONBLOCKING, ON_STREAM, REQUESTS, Method
from .._diagnostics.flight_recorder import OUTCOME, note
from .._engine import temporaries
from .._engine.engine import Engine
from .._engine.entry import enter
from .._engine.polling import PolledTask
from .._engine.temporaries import any_view
from . import guards as guards
from . import requests
from .engines import engine_of


class Base(MPI.Comm):
    """A communicator with an engine, which all the Python objects for it share."""

    _spare_calls = 0
    """For its engine, which a communicator that is never used does not get."""

    @functools.cached_property
    def _engine(self) -> Engine:
        engine = engine_of(self)
        engine.spare_calls += self._spare_calls
        return engine

    def _open_engine(self) -> Engine:
        """The engine, looked up again if this object has outlived its communicator."""
        if self._engine.closed:
            self._engine = engine_of(self)
        return self._engine

    def _call(self, method: Method, arguments: tuple[Any, ...], keywords: dict[str, Any], extra: Any = None) -> Any:
        """Make a collective call on buffers, and return its request, if it has one."""
        engine = self._engine
        if engine.closed:
            engine = self._open_engine()
        if "stream" in keywords and method.form is BLOCKING and (extra := keywords.pop("stream")) is not None:
            method = ON_STREAM[method.kind]
        copies: Sequence[temporaries.Temporary] = ()
        if any_view(arguments, keywords):
            arguments, keywords, copies = temporaries.substitute(engine, method, arguments, keywords)
        if method.form not in REQUESTS:
            enter(engine, method, arguments, keywords, extra)
            if copies:
                temporaries.deliver(copies)
            return None
        # The arrays themselves, as the program may reuse a spec's list.
        keep, collective = [*map(array_of, (*arguments, *keywords.values()))], (method.label, engine.monitor)
        if method.form is not NONBLOCKING:
            source = enter(engine, method, arguments, keywords, extra)
            return requests.restartable(temporaries.Restarted(source, copies) if copies else source, keep, collective)
        work = enter(engine, method, arguments, keywords, keep)
        if copies:
            work = temporaries.delivering(work, copies, keep)
        return requests.started(work, keep, collective if isinstance(work, MPI.Request | PolledTask) else None)

    @contextlib.contextmanager
    def _recorded(self, label: str, transport: str = "native") -> Iterator[None]:
        """Keep a blocking call that the library makes by itself in the flight recorder."""
        note(entry := [label, None, self._engine.monitor, None])
        try:
            yield
        finally:
            entry[OUTCOME] = transport
