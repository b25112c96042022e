"""MPI.File on device arrays, through bounce buffers.

The other ranks of a collective make the library's call once, and may be plain mpi4py. So all of a large array but its
last piece goes first, in segments, by blocking independent calls.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from mpi4py import MPI

from ..._calls import describe, on_device
from ..._calls.arrays import array_of
from ..._diagnostics.counters import count_call, count_fallback, tally
from ..._engine import producers
from ..._engine.polling import PolledTask
from ..._errors import UnsupportedError
from ..._runtime import threads
from ..._transports.bounce import BounceBuffer, Piece, Pieces
from ..._transports.context import process_defaults
from .. import requests
from .screen import Function, screen, signature_of

_SEGMENTS_IN_BUFFER = 4
_LONGEST_PIECE = 1 << 30  # It is counted in bytes, and MPI 3 counts in 32 bits.
_NOTHING = [None, 0, MPI.BYTE]
_INDEPENDENT = {
    name: getattr(MPI.File, name) for verb in ("Read", "Write") for name in (verb, f"{verb}_at", f"{verb}_shared")
}


class Method(NamedTuple):
    """One of MPI.File's methods that read or write."""

    name: str

    @property
    def label(self) -> str:
        return f"File.{self.name}"

    @property
    def reads(self) -> bool:
        return "read" in self.name.lower()

    @property
    def is_collective(self) -> bool:
        return "_all" in self.name or "_ordered" in self.name

    @property
    def shares_pointer(self) -> bool:
        return "_shared" in self.name or "_ordered" in self.name

    @property
    def gives_request(self) -> bool:
        return self.name.startswith("I")

    @property
    def blocks(self) -> bool:
        return not (self.gives_request or self.name.endswith("_begin"))


_ENDS = [name for name in vars(MPI.File) if name.endswith("_end")]
METHODS = [
    Method(name)
    for name in vars(MPI.File)
    if name.startswith(("Read", "Write", "Iread", "Iwrite")) and name not in _ENDS
]


class _View(NamedTuple):
    """What cutting an access needs to know of a file's view."""

    unit: int
    """The bytes in an etype, in which offsets count."""
    etype: MPI.Datatype | None
    """If it is predefined."""
    is_native: bool
    has_gaps: bool

    @classmethod
    def of(cls, file: MPI.File) -> "_View":
        _, etype, filetype, representation = file.Get_view()
        is_native, has_gaps = representation.lower() == "native", filetype.size != filetype.extent
        view = cls(etype.size, etype if etype.is_predefined else None, is_native, has_gaps)
        for datatype in etype, filetype:
            if not datatype.is_predefined:
                datatype.Free()
        return view


class Access:
    """One read or write of a device array. `start` makes the last call, and `finish` follows its end."""

    def __init__(self, method: Method, file: MPI.File, offset: int | None, spec: Any) -> None:
        self._method, self._file, self._offset, self._local = method, file, offset, process_defaults()
        self._array, self._buffer = array_of(spec), describe(spec, method.reads)
        self.nbytes = self._buffer.nbytes
        self._moved = 0
        """By the calls before the last."""
        self._last: BounceBuffer | None = None
        self.spec: Any = _NOTHING
        """What the last call was given."""

    def run(self, native: Function, status: MPI.Status) -> int:
        """A blocking call. Returns the bytes that it moved."""
        self.start(native, status)
        with contextlib.closing(self):
            self.finish(status)
        count_call(self._method.label, "staged", nbytes := max(0, status.Get_elements(MPI.BYTE)))
        return nbytes

    def start(self, native: Function, *rest: Any) -> Any:
        method, buffer = self._method, self._buffer
        producers.wait_for(buffer, None, self._local.settings.sync_device)
        offset = self._offset
        try:
            offset = self._prepare()
        except Exception:
            self.close()
            # The other ranks are waiting for this one.
            if method.is_collective and not method.gives_request:
                with contextlib.suppress(MPI.Exception):
                    native(self._file, *_position(offset), _NOTHING)
                    if not method.blocks:
                        getattr(MPI.File, method.name.replace("_begin", "_end"))(self._file, _NOTHING)
            raise
        try:
            return native(self._file, *_position(offset), self.spec, *rest)
        except BaseException:
            self.close()
            raise

    def finish(self, status: MPI.Status | None) -> None:
        if self._last and self._method.reads:
            self._last.upload(self._last.host.nbytes)
            self._last.synchronize()
        if status is not None and self._moved:
            status.Set_elements(MPI.BYTE, self._moved + status.Get_elements(MPI.BYTE))

    def close(self) -> None:
        if last := self._last:
            self._last = None
            _release(last)

    def _prepare(self) -> int | None:
        """Move all but the last piece, and stage that. Returns its offset."""
        method, buffer, room = self._method, self._buffer, self._local.settings.file_buffer_size
        if buffer.device.is_host:
            self.spec = buffer.spec()
            return self._offset
        segment = room // _SEGMENTS_IN_BUFFER
        last = room if method.is_collective and not method.gives_request else segment
        view = None if buffer.plain and buffer.nbytes <= last else _View.of(self._file)
        if view and buffer.nbytes > last and not self._stays_whole(view):
            segment, last = (max(1, min(size, _LONGEST_PIECE) // view.unit) * view.unit for size in (segment, last))
            head = max(0, buffer.nbytes - last)
            pieces = Pieces(self._local, method.label, buffer)
            (self._read if method.reads else self._write)(pieces, view, range(0, head, segment))
            self._last = pieces.cut(head, buffer.nbytes)
            self.spec, offset = _spec(self._last, view), self._offset_of(head, view)
        else:
            # A representation other than the native one converts by the datatype.
            self._last = BounceBuffer(self._local, method.label, buffer, bool(view and not view.is_native))
            self.spec, offset = self._last.host.spec(), self._offset
        # A read too: past the end of the file it leaves bytes alone, and not every library counts those rightly.
        self._last.download()
        self._last.synchronize()
        return offset

    def _stays_whole(self, view: _View) -> bool:
        buffer = self._buffer
        if self._method.shares_pointer:
            reason = "another rank could move the shared file pointer between two pieces"
        elif self._file.Get_atomicity():
            reason = "the file is in atomic mode"
        elif not (view.is_native or view.etype == (buffer.element.item or buffer.element).datatype):
            reason = "the file's representation is not native, and the array's datatype is not the etype"
        else:
            return buffer.nbytes % view.unit != 0
        count_fallback(self._method.label, "staged", f"the whole array is copied at once, as {reason}", trouble=False)
        return True

    def _write(self, pieces: Pieces, view: _View, starts: range) -> None:
        """Each segment is downloaded while the one before it is written."""
        with _two_at_a_time(pieces, starts) as segments:
            for before, segment in segments:
                if before:
                    before.synchronize()
                if segment:
                    segment.download()
                if before:
                    self._move(before, view)

    def _read(self, pieces: Pieces, view: _View, starts: range) -> None:
        """Each segment is uploaded while the next is read."""
        with _two_at_a_time(pieces, starts) as segments:
            for before, segment in segments:
                if segment and view.has_gaps:
                    segment.download()
                    segment.synchronize()
                arrived = self._move(segment, view) if segment else 0
                if before:
                    before.synchronize()
                if segment and (nbytes := segment.host.nbytes if view.has_gaps else arrived):
                    segment.upload(nbytes)

    def _move(self, segment: Piece, view: _View) -> int:
        offset = self._offset_of(segment.start, view)
        name = ("Read" if self._method.reads else "Write") + "_at" * (offset is not None)
        _INDEPENDENT[name](self._file, *_position(offset), _spec(segment, view), status := MPI.Status())
        self._moved += (moved := status.Get_elements(MPI.BYTE))
        return moved

    def _offset_of(self, start: int, view: _View) -> int | None:
        return None if self._offset is None else self._offset + start // view.unit


_Pair = tuple[Piece | None, Piece | None]


@contextlib.contextmanager
def _two_at_a_time(pieces: Pieces, starts: range) -> Iterator[Iterator[_Pair]]:
    """Gives each segment with the one before it, and at last the final one with None. The earlier is then freed."""
    live: list[Piece] = []

    def pairs() -> Iterator[_Pair]:
        for start in starts:
            live.append(pieces.cut(start, min(start + starts.step, starts.stop)))
            yield live[0] if len(live) > 1 else None, live[-1]
            if len(live) > 1:
                live.pop(0).close()
        if live:
            yield live[0], None

    try:
        yield pairs()
    finally:
        for segment in live:
            _release(segment)


def _release(bounce: BounceBuffer) -> None:
    """After an exception a copy may still be queued."""
    try:
        bounce.synchronize()
    finally:
        bounce.close()


def _position(offset: int | None) -> tuple[int, ...]:
    return () if offset is None else (offset,)


def _spec(piece: BounceBuffer, view: _View) -> list[Any]:
    spec = piece.host.spec()
    if view.etype and not view.is_native:
        spec[1:] = piece.host.nbytes // view.unit, view.etype
    return spec


_begun: dict[int, Access] = {}
"""The split collectives on device arrays, by the handle of their file."""


def _serve(method: Method, native: Function, /, *arguments: Any, **keywords: Any) -> Any:
    given = signature_of(native).bind(*arguments, **keywords).arguments
    file, status = given["self"], given.get("status")
    if not (status is None or isinstance(status, MPI.Status)):
        raise TypeError(f"status must be an MPI.Status or None, not {type(status).__name__}")
    offset, spec = given.get("offset"), given["buf"]
    if method.gives_request:
        return _request(method, native, file, offset, spec)
    access = Access(method, file, offset, spec)
    if method.blocks:
        access.run(native, MPI.Status() if status is None else status)
    else:
        access.start(native)
        _begun[file.handle] = access
        count_call(method.label, "staged", access.nbytes)
    return None


def _request(method: Method, native: Function, file: MPI.File, offset: int | None, spec: Any) -> MPI.Request:
    """The data moves now, by independent calls: Open MPI crashes if a thread tests a file's request while another
    starts one. A collective then joins the other ranks with nothing left to move, which Open MPI completes at once."""
    if method.is_collective and not threads.possible():
        raise UnsupportedError(threads.why_not(f"{method.label} on a device array"))
    access = Access(method, file, offset, spec)

    def report(status: MPI.Status) -> None:
        # Open MPI leaves this field of a file's request unset, and a cancelled request would lose its count.
        status.Set_cancelled(False)
        status.Set_elements(MPI.BYTE, nbytes)

    def join_others() -> list[MPI.Request]:
        return [native(file, *_position(offset), _NOTHING)] if method.is_collective else []

    try:
        nbytes = access.run(_INDEPENDENT[method.name[1:].capitalize().removesuffix("_all")], MPI.Status())
    except Exception:
        with contextlib.suppress(MPI.Exception):
            # The program has no request to wait for before it closes the file.
            MPI.Request.Waitall(join_others())
        raise
    return requests.started(PolledTask(join_others(), report).watch(None), None)


def _end(native: Function, self: MPI.File, buf: Any, status: MPI.Status | None = None) -> None:
    if (access := _begun.get(self.handle)) is None:
        native(self, _NOTHING if on_device(buf) else buf, status)
        return
    native(self, access.spec, status)
    with contextlib.closing(_begun.pop(self.handle)):
        access.finish(status)


def _close(native: Function, self: MPI.File) -> None:
    handle = self.handle
    native(self)
    # The handle may come back as another file's.
    if access := _begun.pop(handle, None):
        access.close()


def install() -> None:
    for method in METHODS:
        screen(MPI.File, method.name, functools.partial(_serve, method), tally(method.label, "native"))
    for name in _ENDS:
        screen(MPI.File, name, _end, pending=_begun)
    screen(MPI.File, "Close", _close, pending=_begun)
