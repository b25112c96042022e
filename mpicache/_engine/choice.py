"""Which transports to try for a call, in order. A pure function of what all ranks know alike."""

from .._calls import steps
from .._calls.call import UNEVEN, Call, op_name
from .._transports import aware, library, nccl, twolevel
from .._transports.context import Context
from .._transports.peer_info import PeerInfo, executors_of
from .._transports.staged import gpu_reduce

# No rank knows, before an exchange, whether the others' arrays are on GPUs. Up to this size the exchange would
# cost host arrays about as much as `direct` saves device arrays.
_EAGER_BESIDE_GPUS = 2 << 10
# Between nodes an exchange costs more, and gains less.
_EAGER_BETWEEN_NODES = (1 << 20) - 1


def may_leave_library(context: Context) -> bool:
    """Whether an exchange can find a better way than the library's for a small call that only moves data."""
    return "native" not in context.settings.transport or (context.gpus_possible and context.one_node)


def eager_limit(context: Context) -> int:
    """Calls up to this size exchange nothing, and meet inside the library."""
    settings = context.settings
    if "native" not in settings.transport and "staged" not in settings.transport:
        return 0
    limit = settings.eager_limit
    if limit is None and may_leave_library(context):
        limit = _EAGER_BESIDE_GPUS
    elif limit is None:
        limit = _EAGER_BETWEEN_NODES if context.gpus_possible else max(0, settings.host_shared_threshold - 1)
    # A small reproducible reduction brings every rank's values to each.
    return min(limit, context.segment_size(on_host=True) // (context.team.size if settings.reproducible else 1))


def combines_by_itself(context: Context, call: Call, offers: list[PeerInfo]) -> bool:
    """Whether, in a staged call that can be cut, the library only moves bytes."""
    if call.reduction is None or call.method not in gpu_reduce.METHODS:
        return False
    if context.settings.reproducible and call.order_matters:
        return True
    # It takes no account of nodes, as the library may, and each rank sends to every other.
    flat = 1 < context.team.size <= gpu_reduce.MAX_RANKS and not context.topology.has_two_levels
    return flat and call.nbytes >= context.settings.gpu_combine_threshold and all(offer.gpu for offer in offers)


def preference(context: Context, call: Call, offers: list[PeerInfo], gpus_apart: bool) -> tuple[list[str], str]:
    """Every transport that suits where the arrays are, the fastest first, and that place in words.

    Those after `staged` get a call only if it is not allowed.
    """
    if all(offer.gpu for offer in offers):
        order, place = _on_gpus(context, call, offers, gpus_apart), "on GPUs"
        order += [name for name in ("nccl", "aware") if name not in order]
    elif all(offer.on_host for offer in offers):
        order, place = _on_host(context, call, offers), "on the host"
    else:
        order, place = [*_two_levels(context, call), "staged", "shared"], "on both the host and GPUs"
    if not context.one_node:
        order = [name for name in order if name not in ("direct", "shared")]
    last = ("twolevel",) if context.one_node else ("twolevel", "shared", "direct")
    order += [name for name in last if name not in order]
    return order, f"{place}, on {context.topology}"


def _on_gpus(context: Context, call: Call, offers: list[PeerInfo], gpus_apart: bool) -> list[str]:
    settings, size = context.settings, _largest(context, call, offers)
    order = ["nccl"] * (gpus_apart and call.method in nccl.METHODS and (size >= settings.nccl_threshold or call.queued))
    if not context.one_node:
        suited = call.method in aware.METHODS and size >= aware.threshold(settings) and not call.bucket
        able = suited and not any(offer.not_aware for offer in offers)
        return [*order, *_two_levels(context, call), *["aware"] * able, "staged"]
    if call.queued and size < settings.nccl_threshold:
        return ["direct", "shared", *order, "staged"]
    # Each rank's copies to scratch wait for its turn on a shared GPU; copies to the host do not.
    large = size >= settings.shared_threshold or call.queued
    return [*order, *["direct"] * (not call.bucket), *(["shared", "staged"] if large else ["staged", "shared"])]


def _on_host(context: Context, call: Call, offers: list[PeerInfo]) -> list[str]:
    if call.bucket:
        return ["shared", "staged"]
    # The library moves data with a single copy, which scratch cannot beat.
    combines = call.method in ("Allreduce", "Reduce")
    faster = call.nbytes >= context.settings.host_shared_threshold and combines and context.team.size > 1
    cached = [bool(offer.send or offer.recv or offer.not_exported) for offer in offers]
    mappable = any(cached) and all(each or not offer.longest for each, offer in zip(cached, offers, strict=True))
    order = ["shared", "native", "staged"] if faster else ["native", "shared", "staged"]
    return ["direct", *order] if mappable else order


def _two_levels(context: Context, call: Call) -> list[str]:
    large = call.nbytes >= context.settings.twolevel_threshold
    return ["twolevel"] * (large and context.topology.has_two_levels and call.method in twolevel.METHODS)


def obstacle(transport: str, context: Context, call: Call, offers: list[PeerInfo], gpus_apart: bool) -> str | None:
    """Why a transport cannot carry this call, where that is plain without trying."""
    divisible = all(offer.divisible for offer in offers)
    if transport == "staged":
        return None
    if context.settings.reproducible and call.order_matters and transport not in ("direct", "shared"):
        return "it does not combine the ranks in order, as coll_mpicache_reproducible asks"
    if transport in ("native", "aware") and divisible and _largest(context, call, offers) > library.MAX_BYTES:
        return "the message is 2 GiB or more"
    if transport == "native":
        return "half types are accumulated in float32" if library.widens(call.reduction) else None
    if transport in ("direct", "shared") and not context.one_node:
        return "the ranks are on several nodes"
    if not divisible:
        return "a datatype is derived or has gaps, or a rank's buffers overlap"
    if call.op is not None and call.reduction is None:
        return f"only the MPI library can apply {op_name(call.op)} to {call.first.element.name}"
    split = any(not (offer.gpu or offer.on_host) for offer in offers)
    if split and (call.bucket or transport == "twolevel" or not any(offer.on_host for offer in offers)):
        return "a rank's two buffers are in different places"
    if transport == "twolevel":
        if not context.topology.has_two_levels:
            return f"the ranks are on {context.topology}"
        return None if call.method in twolevel.METHODS else f"it does not carry {call.method}"
    if transport in ("nccl", "aware") and call.method == "Alltoall" and steps.tangled(call, offers):
        return "it does not carry Alltoall in place"
    if transport == "nccl":
        shares = not (gpus_apart or context.settings.own_gpu)
        return "two ranks share a GPU" if shares else nccl.lacks(call)
    if transport == "aware":
        if call.method not in aware.METHODS or call.bucket:
            return f"it does not carry {call.label}"
        return next((offer.not_aware for offer in offers if offer.not_aware), None)
    return _obstacle_to_mapping(transport, call, offers)


def _obstacle_to_mapping(transport: str, call: Call, offers: list[PeerInfo]) -> str | None:
    for rank, offer in enumerate(offers) if all(offer.gpu for offer in offers) else ():
        for other, peer in enumerate(offers) if offer.unreachable else ():
            if peer.gpu in offer.unreachable:
                return f"the GPU of rank {rank} has no peer access to that of rank {other}"
    if transport == "direct" and steps.knotted(call, offers):
        return f"{call.method} in place overwrites what it has yet to send"
    for rank, offer in enumerate(offers):
        if transport == "direct" and offer.not_exported and executors_of(offers) != [rank]:
            return f"rank {rank} cannot export its array. {offer.not_exported}"
    return None


def _largest(context: Context, call: Call, offers: list[PeerInfo]) -> int:
    """The size of a call, as all ranks know it alike."""
    return max(offer.longest for offer in offers) * context.team.size if call.method in UNEVEN else call.nbytes
