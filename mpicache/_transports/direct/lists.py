"""The direct transport for a list: executors map every array, and nothing is packed."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from mpi4py import MPI

from ..._calls import elements, steps
from ..._calls.lists import ListCall
from ..._calls.views import View
from ..._control.plane import Attempt
from ..._device import HOST, Device, boxes
from ..._device.base import Launch, ReduceCopy
from ..._device.reduction import Reduction
from .. import peer_access
from ..base import Unavailable
from ..context import Context
from ..manifest import End, Item
from ..packed_list import Copier
from ..pipeline import perform


class Reached(NamedTuple):
    """The part of a fused call that `direct` carries."""

    run: Callable[[], None] | None
    """Collective. None if no array can be reached."""
    nbytes: int
    fallbacks: list[tuple[str, bool]]
    """Why arrays are left to the buckets, and whether that is a failure."""
    launches: list[Launch] | None
    """This rank's share, if it can be queued on any stream."""


def prepare(context: Context, call: ListCall, items: list[Item]) -> tuple[Reached, list[Item]]:
    """Collective. What can be reached, and the items that are left."""
    reached: list[Item] = []
    left: list[Item] = []
    reasons = {}
    refusals: dict[object, Unavailable | None] = {}
    for item in items:
        reason = _obstacle(context, call, item)
        if reason is None and (refusal := _peer_refusal(context, call, item, refusals)):
            reasons[str(refusal)] = refusal.trouble
            reason = ""
        (reached if reason is None else left).append(item)
        if reason:
            reasons[reason] = False
    if reached:
        share = _Share(context, call)
        with Attempt() as attempt:
            share.take(reached)
        # No executor may write until all are able to.
        if not (problem := context.control.first_error(attempt.error)):
            nbytes = sum(item.whole.nbytes for item in reached)
            return Reached(share.run, nbytes, list(reasons.items()), share.launches), left
        reasons[str(problem)] = True
    return Reached(None, 0, list(reasons.items()), []), list(items)


def _obstacle(context: Context, call: ListCall, item: Item) -> str | None:
    """Why an item cannot be reached. It is empty where `direct` is not what such arrays normally take."""
    ends = [*item.sources.items(), *item.targets.items()]
    on_host = [end.view.place == HOST.uuid for _, end in ends]
    if "direct" not in context.settings.transport or not context.one_node:
        return ""
    if any(on_host) and not (all(on_host) and all(end.ipc_handle or end.not_exported for _, end in ends)):
        return ""
    if call.op_name and not hasattr(MPI, call.op_name):
        return "only the MPI library can apply a user-defined op"
    for rank, end in ends:
        if end.not_exported:
            return f"rank {rank} cannot export an array. {end.not_exported}"
        if end.unreachable and (other := next((r for r, peer in ends if peer.view.place in end.unreachable), -1)) >= 0:
            return f"the GPU of rank {rank} has no peer access to that of rank {other}"
    if call.op_name and not all(_alike(item.whole, end.view) for _, end in ends):
        return "an array has gaps, or its strides differ between ranks"
    return None


def _peer_refusal(
    context: Context, call: ListCall, item: Item, known: dict[object, Unavailable | None]
) -> Unavailable | None:
    """Collective. Prove peer access. A root may send from another GPU than it receives on, so there are two layouts."""
    for ends in {**item.sources, **item.targets}, {**item.targets, **item.sources}:
        places = {rank: end.view.place for rank, end in sorted(ends.items())}
        count = len(places if context.settings.own_gpu else set(places.values()))
        if (layout := tuple(places.items())) not in known and count > 1 and item.whole.place != HOST.uuid:
            try:
                known[layout] = None
                peer_access.require(context, call.devices.get(places.get(context.control.rank, b"")), layout)
            except Unavailable as error:
                known[layout] = error
        if known.get(layout):
            return known[layout]
    return None


def _alike(source: View, target: View) -> bool:
    """Whether both are one run of bytes, with their items in the same order."""
    return source.strides == target.strides and source.dense


class _Share:
    """What this rank executes. A copy falls to the executor of the GPU that it goes to."""

    def __init__(self, context: Context, call: ListCall) -> None:
        self._context, self._call = context, call
        self._executors: dict[bytes, int] = {}
        self._works: dict[tuple[Device, Reduction | None], list[ReduceCopy]] = defaultdict(list)
        self._boxes: dict[Device, list[boxes.Box]] = defaultdict(list)
        self._queues: dict[Device, list[Callable[[], None]]] = defaultdict(list)
        self._positions = {rank: (at, len(group)) for group in call.groups or () for at, rank in enumerate(group)}

    def take(self, items: list[Item]) -> None:
        for item in items:
            for rank, end in item.targets.items():
                self._executors.setdefault(end.view.place, rank)
        for item in items:
            if self._call.op_name:
                dtype = elements.of_name(item.whole.type).dtype
                assert dtype is not None
                sources = [(rank, end, 0) for rank, end in item.sources.items()]
                self._add_work(sources, item.targets, Reduction(self._call.op_name, dtype))
            else:
                self._add_copies(item)
        for (device, reduction), works in self._works.items():
            self._queues[device].append(device.prepare(works, reduction))
        for device, strided in self._boxes.items():
            self._queues[device].append(Copier(self._context, self._call.label, device, strided).queue)

    @property
    def launches(self) -> list[Launch] | None:
        """None if a copy has gaps, as its table is a block of the cache that goes back on our own stream."""
        return None if self._boxes else [launch for queues in self._queues.values() for launch in queues]

    def run(self) -> None:
        perform(
            self._context.control,
            (step for device, queues in self._queues.items() for step in (*queues, device.stream.synchronize)),
        )

    def _add_copies(self, item: Item) -> None:
        ((root, source),) = item.sources.items()
        # The targets of one run of bytes share its reading.
        runs: dict[tuple[int, int], dict[int, End]] = defaultdict(dict)
        for rank, target in item.targets.items():
            view, shard = target.view, source.view.shard(item.axis, *self._positions.get(rank, (0, 1)))
            offset = shard.address - source.view.address
            if _alike(shard, view):
                runs[offset, shard.nbytes][rank] = target
            elif self._executor(rank, view) == self._context.control.rank:
                device = self._call.devices[view.place]
                to, from_ = self._address(device, rank, target), self._address(device, root, source) + offset
                box = boxes.between(to, from_, (*view.shape, view.itemsize), (*view.strides, 1), (*shard.strides, 1))
                self._boxes[device].append(box)
        for (offset, _), targets in runs.items():
            self._add_work([(root, source, offset)], targets, None)

    def _add_work(
        self, sources: list[tuple[int, End, int]], targets: dict[int, End], reduction: Reduction | None
    ) -> None:
        me = self._context.control.rank
        views = [end.view for end in targets.values()]
        places = {self._executor(rank, end.view): end.view.place for rank, end in targets.items()}
        start, stop = steps.share_of(views[0].nbytes, list(places), me)
        if start < stop:
            device = self._call.devices[places[me]]
            reads = [self._address(device, rank, end) + offset + start for rank, end, offset in sources]
            writes = [self._address(device, rank, end) + start for rank, end in targets.items()]
            self._works[device, reduction].append(ReduceCopy(reads, writes, stop - start))

    def _executor(self, rank: int, view: View) -> int:
        return rank if view.place == HOST.uuid or self._context.settings.own_gpu else self._executors[view.place]

    def _address(self, device: Device, rank: int, end: End) -> int:
        if rank != self._context.control.rank:
            assert end.ipc_handle
            return self._context.plans.registrations.map(device, rank, end.ipc_handle, end.view.nbytes)
        if end.view.place != device.uuid:
            raise RuntimeError("a kernel would need this rank's arrays on two GPUs")
        return end.view.address
