"""Bounce buffers: host stand-ins for device buffers, in cached pinned memory."""

from collections.abc import Collection

from mpi4py import MPI

from .._calls import Buffer, elements
from .._device import Device
from .._diagnostics.counters import count_fallback
from .._errors import OutOfMemoryError, UnsupportedError, error_text
from . import selections
from .context import Local

_WORD = 8


class BounceBuffer:
    """A host copy of one device buffer. It is packed, unless `keep_layout`, which a user's op relies on.

    Only the bytes that the datatypes select are copied, in either direction: the gaps may belong to a running
    kernel or to another request.
    """

    __slots__ = ("_block", "_buffer", "_cache", "_heap", "_selection", "_table", "host")

    def __init__(
        self, local: Local, label: str, buffer: Buffer, keep_layout: bool, selection: selections.Selection | None = None
    ) -> None:
        """With a `selection` the buffer gives only its origin and the number of its bytes."""
        self._buffer, self._selection = buffer, selection
        self._table = self._block = address = 0
        size, lead, table_size = buffer.nbytes, 0, selection.table_size if selection else 0
        if size and not (type(buffer) is Buffer and buffer.element.plain):
            if keep_layout and not buffer.address:
                raise UnsupportedError("a reduction cannot take device memory at MPI.BOTTOM: pass the array itself")
            self._selection = selections.of(buffer, keep_layout)
            table_size = self._selection.table_size
            if keep_layout:
                lead = -min(0, self._selection.lowest)
                size = lead + buffer.span
        size += -size % _WORD
        if size:
            self._cache = local.pools.of(buffer.device.staging)
            try:
                self._block = address = self._cache.allocate(size + table_size)
                self._table = address + size
            except Exception as error:
                count_fallback(
                    label, "staged", f"ordinary host memory stands in after {error_text(error)}", trouble=True
                )
                try:
                    self._heap = MPI.buffer.allocate(size)
                except MemoryError:
                    raise OutOfMemoryError(f"no host memory for {size} bytes of scratch") from None
                address = self._heap.address
        self.host = (
            Buffer(address + lead, buffer.count, buffer.span, buffer.element, blocks=buffer.blocks)
            if keep_layout
            else buffer.packed_at(address)
        )

    @property
    def device(self) -> Device:
        return self._buffer.device

    def download(self) -> None:
        """Queue the copy from the device."""
        buffer = self._buffer
        if self._selection:
            self._selection.copy(buffer, self.host.address, self._table, buffer.nbytes, upload=False)
        elif buffer.nbytes:
            buffer.device.stream.copy(self.host.address, buffer.address, buffer.nbytes)

    def upload(self, nbytes: int) -> None:
        """Queue the first `nbytes` of the data."""
        buffer = self._buffer
        if self._selection:
            self._selection.copy(buffer, self.host.address, self._table, nbytes, upload=True)
        else:
            buffer.device.stream.upload(buffer.address, self.host.address, nbytes)

    def synchronize(self) -> None:
        self._buffer.device.stream.synchronize()

    def close(self) -> None:
        if self._block:
            self._cache.free_or_drop(self._block)
            self._block = 0


class Piece(BounceBuffer):
    """A packed host copy of some of a buffer's bytes, from number `start` on."""

    __slots__ = ("start",)
    start: int


class Pieces:
    """A device buffer that passes through the host a piece at a time. It may be cut inside an element."""

    def __init__(self, local: Local, label: str, buffer: Buffer) -> None:
        self._local, self._label, self._buffer = local, label, buffer
        self._selection = None if buffer.plain else selections.of(buffer, keep_layout=False)

    def cut(self, start: int, stop: int) -> Piece:
        whole, selection = self._buffer, self._selection and self._selection.cut(start, stop)
        address = whole.address if selection else whole.address + start
        part = Buffer(address, stop - start, stop - start, elements.of_datatype(MPI.BYTE), whole.device)
        piece = Piece(self._local, self._label, part, False, selection)
        piece.start = start
        return piece


def received_bytes(status: MPI.Status, buffer: Buffer) -> int:
    nbytes = status.Get_elements(MPI.BYTE)
    # MPICH over UCX can give the full length of a message that did not fit, and no error.
    if nbytes > buffer.nbytes:
        raise MPI.Exception(MPI.ERR_TRUNCATE)
    return nbytes


class Staging:
    """A send and a receive buffer as the library can take them. One that is on the host stands for itself."""

    __slots__ = ("_incoming", "_outgoing", "_pending", "recv", "send")

    def __init__(
        self,
        local: Local,
        label: str,
        send: Buffer | None,
        recv: Buffer | None,
        keep_layout: bool = False,
        as_they_are: Collection[Buffer] = (),
    ) -> None:
        self._outgoing: BounceBuffer | None = None
        self._incoming: BounceBuffer | None = None
        self._pending = False
        self.send, self.recv = send, recv
        if send and not (send.device.is_host or send in as_they_are):
            self._outgoing = BounceBuffer(local, label, send, keep_layout)
            self.send = self._outgoing.host
        if recv is send:
            self._incoming, self.recv = self._outgoing, self.send
        elif recv and not (recv.device.is_host or recv in as_they_are):
            try:
                self._incoming = BounceBuffer(local, label, recv, keep_layout)
            except BaseException:
                self.close()
                raise
            self.recv = self._incoming.host

    def fill(self, recv_too: bool = False) -> None:
        """Copy the data to send to the host. `recv_too` is for a call that may not write all of its destination."""
        outgoing, incoming = self._outgoing, self._incoming
        self._pending = True
        if outgoing:
            outgoing.download()
        if recv_too and incoming and incoming is not outgoing:
            incoming.download()
            incoming.synchronize()
        if outgoing:
            outgoing.synchronize()
        self._pending = False

    def flush(self, nbytes: int) -> None:
        """Deliver the first `nbytes` that were received."""
        if nbytes and (incoming := self._incoming):
            self._pending = True
            incoming.upload(nbytes)
            incoming.synchronize()
            self._pending = False

    def close(self) -> None:
        for bounce in (self._outgoing, self._incoming):
            if bounce:
                # After an exception, copies may still be queued on memory that is about to be given up.
                if self._pending:
                    bounce.synchronize()
                bounce.close()
