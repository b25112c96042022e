"""Alltoallw and the neighbour collectives, as messages on the private channel.

No rank needs to know what kind of array the others have, and each waits only for those that it deals with.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from ..._calls.buffer import Buffer
from ..._calls.call import Call
from ..._calls.kinds import PERSISTENT
from ..._core import native
from ..._device.cuda.driver import beside_captures
from ..._diagnostics.counters import count_fallback
from ..._diagnostics.flight_recorder import note
from ..._diagnostics.staging import IRREGULAR
from ..._errors import error_text
from ..._transports.bounce import Staging
from .. import producers
from ..slots.stand_ins import copy_parts
from ..task import Task
from . import COLLECTIVE_TAG, Channels, counted, edges
from .transfers import Followed, Snapshot, Transfer, exchange_of, is_regular, may_be_donated


def run(channels: Channels, call: Call, keep: Sequence[object]) -> str:
    """Collective. Returns the transport."""
    prepared = _Prepared(channels, call, keep)
    exchange = prepared.exchange
    # Not as a follower: another thread may be the one that settles the exchange.
    try:
        exchange.run()
    except BaseException as error:
        if exchange.done:
            prepared.end(error)
        else:
            exchange.follower = prepared
        raise
    prepared.end(None)
    return str(exchange.entry[3])


def start(channels: Channels, call: Call, keep: Sequence[object]) -> Task:
    prepared = _Prepared(channels, call, keep)
    exchange = prepared.exchange
    if call.form is PERSISTENT or prepared.staging:
        return Followed(exchange, prepared.end)
    exchange.follower, exchange.request = prepared, MPI.Request()
    exchange.start(exchange.request)
    task: Task = exchange
    return task


class _Prepared:
    """A call's exchange, with copies in place of the buffers that it cannot take as they are."""

    def __init__(self, channels: Channels, call: Call, keep: Sequence[object]) -> None:
        assert call.send and call.recv
        context, send, recv = channels.context, call.send, call.recv
        channels.monitor.check()
        self._channels, self._call, self._keep = channels, call, [*keep]
        self.staging: Staging | None = None
        producers.wait_for(send, recv, context.settings.sync_device)
        with contextlib.ExitStack() as self._cleanup:
            if irregular := [buffer for buffer in (send, recv) if not is_regular(buffer)]:
                send, recv = self._staged(send, recv, irregular)
            self.exchange = self._exchange(send, recv)
            if send is recv or self.exchange.overlaps() or may_be_donated(call.form, keep):
                self.exchange = self._exchange(self._copy_of(send), recv)
            self._cleanup = self._cleanup.pop_all()
        self.exchange.nbytes, self.exchange.entry = call.nbytes, [call.label, call, channels.monitor, None]
        note(self.exchange.entry)

    def end(self, error: BaseException | None) -> None:
        with beside_captures(), self._cleanup:
            self._keep.clear()
            if self.staging and error is None:
                self.staging.flush(self._call.receives)

    def _staged(self, send: Buffer, recv: Buffer, which: list[Buffer]) -> tuple[Buffer, Buffer]:
        count_fallback(self._call.label, "direct", IRREGULAR, trouble=False)
        others = [buffer for buffer in (send, recv) if buffer not in which]
        staging = self.staging = Staging(self._channels.context, self._call.label, send, recv, as_they_are=others)
        self._cleanup.callback(staging.close)
        # A block from MPI.PROC_NULL, or one with too large a count, is not written in full.
        staging.fill(recv_too=True)
        assert staging.send and staging.recv
        return staging.send, staging.recv

    def _copy_of(self, send: Buffer) -> Buffer:
        context = self._channels.context
        if not send.nbytes:
            return send
        if send.device.is_host:
            self._keep.append(memory := MPI.buffer.allocate(send.nbytes))
            copy_parts(context.control.comm, packed := send.packed_at(memory.address), send)
            return packed
        try:
            snapshot = Snapshot.of(context, send)
        except MemoryError as error:
            count_fallback(self._call.label, "direct", f"there is no scratch: {error_text(error)}", trouble=True)
            staging = Staging(context, self._call.label, send, None)
            self._cleanup.callback(staging.close)
            staging.fill()
            assert staging.send
            return staging.send
        self._keep.append(snapshot)
        return snapshot.in_place_of(send)

    def _exchange(self, send: Buffer, recv: Buffer) -> Any:
        kind, channels = self._call.kind, self._channels
        sources, destinations = channels.neighbors if kind.neighbors else channels.everyone
        transfers = [
            Transfer(mode, peer, COLLECTIVE_TAG, buffer, part)
            for mode, buffer, ends in ((native.RECEIVE, recv, sources), (native.STANDARD, send, destinations))
            for peer, part in edges.parts_along(self._call, buffer.parts(), ends, mode == native.STANDARD)
        ]
        on_host = "native" if self._call.device.is_host else "staged"
        return exchange_of(channels.private, counted(self._call.label, on_host), transfers, self._keep)
