"""Large device arrays of lowercase calls, which travel beside the pickle, on the private channel of COMM_WORLD.

The pickle has a ticket for each, and unpickling that receives the array. So every way of receiving an object works
unchanged. The sender sends a snapshot, and does not wait: the receiver may unpickle much later.
"""

import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from ..._calls import describe, pickling, views
from ..._calls.adapters import Adapter
from ..._core import native
from ..._device.strides import MAX_AXES, Layout
from ..._diagnostics.counters import count_fallback
from ..._diagnostics.staging import FEW_THREADS, TOO_FAR_AHEAD
from ..._engine import producers
from ..._engine.channels import FIRST_PARCEL_TAG
from ..._engine.channels.messages import why_no_channel
from ..._engine.channels.transfers import Snapshot, Transfer, exchange_of
from ..._errors import UnsupportedError, error_text
from ..._runtime import world
from ..._transports.context import process_defaults
from .. import engines
from . import counting

_TAGS = 4096
_MOST_PENDING = 256 << 20
_PICKLING_RATE = 1e9  # Bytes a second, through the host.
_serials = itertools.count()
_pending: "weakref.WeakValueDictionary[int, Snapshot]" = weakref.WeakValueDictionary()
"""By their tags."""
_loaded: dict[tuple[int, int], tuple[int, int]] = {}
"""By source and tag, the serial number of the latest ticket, and how often it was loaded."""


class Shipment(NamedTuple):
    """A pickle with tickets. Every destination must load it once."""

    data: bytes

    def collect(self) -> Any:
        return MPI.pickle.loads(self.data)


class _Ticket(NamedTuple):
    """What unpickles as an array of the sender's."""

    label: str
    source: int
    destinations: Sequence[int]
    serial: int
    make: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, tuple(self)


class Parcels:
    """A stand-in that unpickles as the object."""

    def __init__(self, label: str, obj: Any, ranks: Sequence[int]) -> None:
        """`ranks` are of COMM_WORLD."""
        self._label, self._ranks, self._channel = label, ranks, _channel()
        self._snapshots: dict[int, Snapshot] = {}
        self.header = Shipment(pickling.dumps(obj, self._ticket_for))
        self.transport = "direct" if self._snapshots and all(map(self._channel.is_local, ranks)) else "staged"

    def post(self) -> list[MPI.Request]:
        """Nothing remains to be waited for."""
        for tag, snapshot in self._snapshots.items():
            buffer = snapshot.as_bytes()
            # Synchronous, so that a tag is not used again before its receives have been posted.
            sends = [Transfer(native.SYNCHRONOUS, rank, tag, buffer, *buffer.parts()) for rank in self._ranks]
            exchange_of(self._channel, _uncounted(self._label), sends, snapshot).start(None)
        return []

    def __reduce__(self) -> tuple[Any, ...]:
        return Shipment.collect, (self.header,)

    def _ticket_for(self, adapter: Adapter, array: Any) -> _Ticket | None:
        sketch, blank = views.sketch(array, False), adapter.blank(array)
        view, tag = views.view_of(sketch), _tag_of(serial := next(_serials))
        layout = Layout(view.address, view.itemsize)
        for length, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
            layout = layout.repeated(length, stride)
        reason = "an array has too many axes" if len(layout.axes) > MAX_AXES else None
        if not reason and (tag in _pending or not self._has_room(view.nbytes)):
            reason = TOO_FAR_AHEAD
        try:
            if blank and not reason:
                _pending[tag] = self._snapshots[tag] = Snapshot(self._channel.policy.context, sketch[-1], [layout])
                return _Ticket(self._label, MPI.COMM_WORLD.rank, self._ranks, serial, *blank)
        except Exception as error:
            reason = f"an array cannot be copied on its GPU: {error_text(error)}"
        count_fallback(self._label, "direct", str(reason), trouble=False)
        return None

    def _has_room(self, nbytes: int) -> bool:
        """A sender that is ahead waits, but no longer than going through the host would take."""
        deadline = time.monotonic() + nbytes / _PICKLING_RATE
        while True:
            native.advance_all()
            earlier = sum(each.nbytes for tag, each in list(_pending.items()) if tag not in self._snapshots)
            if earlier < _MOST_PENDING or time.monotonic() >= deadline:
                return earlier < _MOST_PENDING


def are_possible() -> bool:
    """Whether any rank of COMM_WORLD may send some. They all get the same answer."""
    return _channel() is not None


def why_not(members: Sequence[int] | None) -> str | None:
    """`members` are the ranks, in COMM_WORLD, of a collective. Its trees are better than this between nodes."""
    if (channel := _channel()) is None:
        engine = engines.find(MPI.COMM_WORLD) if world.exists() else None
        local = engine.local if engine else process_defaults()
        return f"for COMM_WORLD, {why_no_channel(False, local, bool(engine and engine.planner))}"
    if not channel.policy.takes_requests:
        return FEW_THREADS
    return None if members is None or all(map(channel.is_local, members)) else "the ranks are on several nodes"


def _tag_of(serial: int) -> int:
    return FIRST_PARCEL_TAG + serial % _TAGS


def _channel() -> Any:
    program = native and native.channel_of(MPI.COMM_WORLD)
    return program.private if program else None


def _uncounted(label: str) -> Any:
    """The call is counted when it is made."""
    return native.Counted(label, *[native.Tally()] * 3)


def _receive(
    label: str, source: int, ranks: Sequence[int], serial: int, make: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    key = source, _tag_of(serial)
    times = _loaded[key][1] + 1 if _loaded.get(key, (None,))[0] == serial else 1
    _loaded[key] = serial, times
    if (channel := _channel()) is None or times > ranks.count(MPI.COMM_WORLD.rank):
        raise UnsupportedError(
            f"this pickle from {label} has a ticket for a device array, which only the ranks that it was sent to can "
            "load, and only once. Send the object itself on, or set coll_mpicache_direct_messages=0."
        )
    buffer = describe([array := make(*arguments), MPI.BYTE], True)
    # A pool may have given out memory that earlier work still uses.
    producers.wait_for(None, buffer, channel.policy.sync_device)
    receive = Transfer(native.RECEIVE, *key, buffer, *buffer.parts())
    exchange_of(channel, _uncounted(label), [receive], array).run()
    counting.thread.arrived_by = "direct" if channel.is_local(source) else "staged"
    return array
