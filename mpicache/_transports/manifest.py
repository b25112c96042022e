"""What ranks tell each other about their lists, and the items that follow if the lists match."""

from collections.abc import Iterator
from typing import NamedTuple

from .._calls.lists import ListCall, Listing
from .._calls.on_stream import words_for
from .._calls.views import View, c_strides
from .._device import HOST
from .._device.base import DRIVER_PAGE
from .._device.exports import IpcHandle
from .._errors import MismatchError, error_text
from .._memory import alignment
from .._memory.registration import MAX_COUNT
from . import exchange
from .context import Context
from .scratch import SMALLEST_SEGMENT


class End(NamedTuple):
    """One rank's array."""

    view: View
    ipc_handle: IpcHandle | None
    not_exported: str | None = None
    unreachable: tuple[bytes, ...] = ()
    """GPUs to which its own has no peer access."""


class _Side(NamedTuple):
    """The list that a rank sends, or the one that it receives."""

    argument: str
    ends: dict[str, End]
    twins: dict[str, str]


class Manifest(NamedTuple):
    """One rank's description of its side of a fused call."""

    summary: str
    sends: _Side | None
    recvs: _Side | None
    axes: dict[str, int | None]
    bucket: int
    shares: int
    """The size of the rank's group in Bcast_sharded."""


class Item(NamedTuple):
    """One array of the list, on all the ranks that have it. On several nodes, on this rank and one of each kind."""

    sources: dict[int, End]
    targets: dict[int, End]
    axis: int | None

    @property
    def whole(self) -> View:
        return next(iter(self.sources.values())).view

    @property
    def places(self) -> tuple[bytes, ...]:
        return tuple(end.view.place for ends in (self.sources, self.targets) for end in ends.values())


def gather(context: Context, call: ListCall) -> dict[int, Manifest]:
    """Collective, after a miss. The manifests, if all ranks made the same call."""
    mine = _make(context, call)
    if context.one_node:
        return exchange.same_call(context, mine)
    manifests = exchange.same_call(context, mine._replace(sends=_anonymous(mine.sends), recvs=_anonymous(mine.recvs)))
    return {**manifests, context.control.rank: mine}


def _anonymous(side: _Side | None) -> _Side | None:
    """A side without what tells one rank from another like it. Addresses and places say only which are equal."""
    if side is None:
        return None
    places = {HOST.uuid: HOST.uuid}
    views: dict[object, int] = {}
    ends = {}
    for name, (view, *_) in side.ends.items():
        place = places.setdefault(view.place, b"%d" % len(places))
        number = views.setdefault(view.items, len(views))
        ends[name] = End(view._replace(address=number, strides=c_strides(view.shape, view.itemsize), place=place), None)
    return side._replace(ends=ends)


def _make(context: Context, call: ListCall) -> Manifest:
    details = {"op": call.op_name, "root": call.root, "groups": call.groups, "memory level": call.level}
    summary = ", ".join([call.label, *(f"{name} {value}" for name, value in details.items() if value is not None)])
    summary += ", on a stream" * bool(call.on_stream) + words_for(call.on_stream)
    sends, recvs = (
        _Side(each.argument, _ends(context, call, each), each.twins()) if each else None
        for each in (call.sends, call.recvs)
    )
    shares = next((len(group) for group in call.groups or () if context.control.rank in group), 1)
    return Manifest(summary, sends, recvs, call.axes, _bucket(context, call.level), shares)


def _ends(context: Context, call: ListCall, listing: Listing) -> dict[str, End]:
    ends = {name: End(view, None) for name, view in listing.views.items()}
    if not context.one_node or "direct" not in context.settings.transport:
        return ends
    # An executor maps the arrays of all other ranks. Past its bounds it would do so anew in every call.
    peers = context.control.size - 1
    crowded = call.allocation_count * peers > MAX_COUNT
    mappable = {
        name: view
        for name, view in listing.views.items()
        if view.nbytes and (view.place != HOST.uuid or HOST.identify(view.address))
    }
    for name, view in () if crowded else mappable.items():
        try:
            place = call.devices[view.place]
            # A chunk of virtual memory may be replaced under a plan, but not under a graph.
            in_chunks = bool(call.on_stream and call.on_stream.graph) and view.in_c_order
            handle = context.plans.registrations.export(place, view.address, view.nbytes * in_chunks)
            ends[name] = End(view, handle, None, exchange.unreachable_from(place))
        except Exception as error:
            ends[name] = End(view, None, error_text(error))
    nbytes = sum(end.view.nbytes for end in ends.values() if end.ipc_handle)
    if crowded or nbytes * peers > context.settings.max_mapped_size:
        reason = "its list is in too many allocations, or is more than coll_mpicache_max_mapped_size can keep mapped"
        ends.update({name: End(view, None, reason) for name, view in mappable.items()})
    return ends


def _bucket(context: Context, level: int) -> int:
    """The most that can be asked of the cache without getting more than the level allows."""
    settings, size_class = context.settings, context.pools.of(HOST.memory).size_class
    bound = min(settings.bucket_size, settings.segment_size) if level else settings.segment_size
    # Relays, tables and the user's own arrays need room under the limit too.
    bound = bound if settings.limit is None else min(bound, max(settings.limit // 2, 4 * SMALLEST_SEGMENT))
    size = bound = bound - bound % DRIVER_PAGE or bound
    while size > alignment.ALIGNMENT and size_class(size) > bound:
        size -= size // 64
    return max(alignment.ALIGNMENT, alignment.round_down(min(bound, size_class(size))))


def items(call: ListCall, manifests: dict[int, Manifest]) -> list[Item]:
    """The items that have bytes to move. Raises MismatchError, on all ranks alike, if the lists do not match."""
    receivers = {rank: each.recvs for rank, each in manifests.items() if each.recvs}
    root = call.root or 0
    model, axes = manifests[root].sends or receivers[root], manifests[root].axes
    for rank, side in receivers.items():
        for name, there, here in _differences(model, side, axes, manifests[rank].shares, bool(call.op_name)):
            raise MismatchError(
                f"the lists of {call.label} differ: {side.argument}{name} on rank {rank} is {here}, "
                f"but to match rank {root} it must be {there}"
            )
    result = []
    for name, end in model.ends.items():
        # A twin is served with its original.
        if end.view.nbytes and not all(name in side.twins for side in receivers.values()):
            targets = {rank: side.ends[name] for rank, side in receivers.items()}
            result.append(Item(targets if call.op_name else {root: end}, targets, axes.get(name)))
    return result


def _differences(
    model: _Side, side: _Side, axes: dict[str, int | None], shares: int, combines: bool
) -> Iterator[tuple[str, str, str]]:
    """A name, what the model makes of it, and what the side has."""

    def text(view: View | None) -> str:
        return f"{view.type} of shape {view.shape}" if view else "absent"

    def tie(original: str | None) -> str:
        return f"the same array as {side.argument}{original}" if original else "an array of its own"

    for name in {**model.ends, **side.ends}:
        wanted = model.ends[name].view.shard(axes.get(name), 0, shares) if name in model.ends else None
        found = side.ends[name].view if name in side.ends else None
        if text(wanted) != text(found):
            cut = f", one of {shares} slices along axis {axes[name]}" if axes.get(name) is not None else ""
            extra = "" if found else next((f" (there is a {each})" for each in side.ends if each not in model.ends), "")
            yield name, text(wanted) + cut, text(found) + extra
    for name in model.ends:
        theirs, ours = model.twins.get(name), side.twins.get(name)
        if combines and theirs != ours:
            yield name, tie(theirs), tie(ours)
        # One array cannot receive two that differ.
        elif ours and (model.ends[name].view.items != model.ends[ours].view.items or axes.get(name) != axes.get(ours)):
            yield name, tie(None), tie(ours)
