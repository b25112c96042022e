"""The program's messages on its channel, where the compiled module has not read their arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mpi4py import MPI

from ..._calls.buffer import Buffer
from ..._calls.kinds import Message
from ..._core import native
from ..._diagnostics import staging
from ..._diagnostics.counters import count_fallback
from ..._errors import error_text
from ..._transports import aware
from ..._transports.context import Local
from .. import messages, producers
from ..task import Task
from . import counted
from .transfers import Snapshot, Transfer, exchange_of, is_regular, may_be_donated

_BYTES_BEFORE_WARNING = 64 << 20
_COPIED_BY_STAGING = 64 << 10  # A snapshot needs this rank's turn on a shared GPU, and staging does not.
_early_bytes = 0


class End(NamedTuple):
    """A buffer to send or to receive into, and its envelope."""

    buffer: Buffer
    peer: int
    tag: int


def mode_of(message: Message) -> int:
    name = message.label.lower()
    modes = {"ssend": native.SYNCHRONOUS, "bsend": native.BUFFERED}
    return int(native.RECEIVE if message.receives else modes.get(name.removeprefix("i")[:5], native.STANDARD))


def prepare(
    comm: MPI.Comm, local: Local, is_set_up: bool, message: Message, send: End | None, recv: End | None, keep: object
) -> Any:
    """The exchange for a call, or None, with the reason counted, if it is to be one ordinary message of MPI's."""
    ends = [end for end in (send, recv) if end]
    on_gpus = [end for end in ends if end.buffer.nbytes and not end.buffer.device.is_host]
    if not on_gpus:
        return None
    if (channel := native and native.channel_of(comm)) is None:
        _note_missing(comm, local, is_set_up, message.label, on_gpus[0].buffer.nbytes)
        return None
    if not all(_is_valid(channel, end, end is recv) for end in ends):
        return None
    if any(not channel.is_local(end.peer) and aware.suits_message(local.settings, end.buffer) for end in on_gpus):
        return None
    if not all(is_regular(end.buffer) for end in on_gpus):
        count_fallback(message.label, "direct", staging.IRREGULAR, trouble=False)
        return None
    exchange = _exchange(channel, message, send, recv, keep)
    arrays = keep if isinstance(keep, tuple) else [keep]
    if not send or send.buffer.device.is_host or not (exchange.overlaps() or may_be_donated(message.form, arrays)):
        return exchange
    if not channel.is_local(send.peer) or send.buffer.nbytes <= _COPIED_BY_STAGING:
        count_fallback(
            message.label, "direct", "its array may change meanwhile, and it is small or leaves the node", False
        )
        return None
    try:
        producers.wait_for(send.buffer, None, local.settings.sync_device)
        snapshot = Snapshot.of(local, send.buffer)
    except MemoryError as error:
        count_fallback(message.label, "direct", f"there is no scratch: {error_text(error)}", trouble=True)
        return None
    return _exchange(channel, message, send._replace(buffer=snapshot.as_bytes()), recv, (keep, snapshot))


def run(exchange: Any, local: Local, send: End | None, recv: End | None, status: MPI.Status | None) -> None:
    producers.wait_for(send and send.buffer, recv and recv.buffer, local.settings.sync_device)
    exchange.run(status)


def start(exchange: Any, local: Local, send: End | None, recv: End | None) -> Task:
    """A send waits for its producers now, and a receive follows them."""
    producers.wait_for(send and send.buffer, None, local.settings.sync_device)
    for event in producers.mark(None, recv and recv.buffer, local.settings.sync_device):
        exchange.follow(event)
    exchange.request = MPI.Request()
    exchange.start(exchange.request)
    task: Task = exchange
    return task


class Persistent:
    """A persistent send or receive on a channel. When that closes it becomes the library's own."""

    runs_tasks = is_recorded = False

    def __init__(self, comm: MPI.Comm, exchange: Any, end: End, in_library: Callable[[], messages.Persistent]) -> None:
        self._exchange, self._in_library = exchange, in_library
        self.device = end.buffer.device
        self.is_in_channel = True
        native.channel_of(comm).policy.persistent.add(self)

    def start_as(self, request: MPI.Prequest, is_idle: bool) -> Task:
        """Start it in its channel, and give `request` the handle. `is_idle` spares the wait for the device."""
        task: Task = self._exchange.start_copy(request, is_idle)
        return task

    def leave_channel(self) -> None:
        self._successor, self.is_in_channel = self._in_library(), False

    def start(self, keep: object) -> Task:
        return self._successor.start(keep)

    def free(self) -> None:
        """A message may be freed while it is under way, so all goes with the last reference."""


def _exchange(channel: Any, message: Message, send: End | None, recv: End | None, keep: object) -> Any:
    modes = (native.RECEIVE, recv), (native.STANDARD if recv else mode_of(message), send)
    transfers = [Transfer(mode, end.peer, end.tag, end.buffer, end.buffer.parts()[0]) for mode, end in modes if end]
    exchange = exchange_of(channel, counted(message.label), transfers, keep)
    if message.is_two_way and not recv:
        exchange.receives_nothing()
    return exchange


def _is_valid(channel: Any, end: End, receives: bool) -> bool:
    """If not, mpi4py raises the error."""
    try:
        return bool(channel.is_valid(end.peer, end.tag, receives))
    except (TypeError, OverflowError):
        return False


def _note_missing(comm: MPI.Comm, local: Local, is_set_up: bool, label: str, nbytes: int) -> None:
    global _early_bytes
    reason, persists = why_no_channel(comm.is_inter, local, is_set_up), False
    if reason is staging.NOT_SET_UP:
        _early_bytes += nbytes
        persists = _early_bytes >= _BYTES_BEFORE_WARNING
    count_fallback(label, "direct", staging.STILL_NOT_SET_UP if persists else reason, trouble=persists)


def why_no_channel(is_inter: bool, local: Local, is_set_up: bool) -> str:
    if not local.settings.direct_messages:
        return staging.TURNED_OFF
    if is_inter:
        return staging.INTERCOMMUNICATOR
    return staging.LACKING if is_set_up or not native else staging.NOT_SET_UP
