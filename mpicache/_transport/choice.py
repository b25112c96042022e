"""Which transports to try for a call, in order. A pure function of what all ranks know alike."""

from .._params import Settings
from . import library, steps
from .call import UNEVEN, Call
from .context import Context
from .offer import Offer, executors_of

# No rank knows, before an exchange, whether the others' arrays are on GPUs. Up to this size the exchange would
# cost host arrays about as much as `direct` saves device arrays.
_EAGER_BESIDE_GPUS = 2 << 10


def may_leave_library(context: Context) -> bool:
    """Whether an exchange can find a better way than the library's for a call that only moves data."""
    return "native" not in context.settings.transport or (context.gpus_possible and context.one_node)


def eager_limit(context: Context) -> int:
    """Calls up to this size exchange nothing, and meet inside the library."""
    settings = context.settings
    if "native" not in settings.transport and "staged" not in settings.transport:
        return 0
    limit = settings.eager_limit
    if limit is None:
        limit = _EAGER_BESIDE_GPUS if may_leave_library(context) else max(0, settings.host_shared_threshold - 1)
    return min(limit, context.segment_size(on_host=True))


def preference(call: Call, offers: list[Offer], settings: Settings) -> tuple[list[str], str]:
    """Every transport that suits where the arrays are, the fastest first, and that place in words."""
    if all(offer.gpu for offer in offers):
        large = _largest(call, offers) >= settings.shared_threshold
        # Each rank's copies to scratch wait for its turn on a shared GPU; copies to the host do not.
        order = ["shared", "staged"] if large else ["staged", "shared"]
        return order if call.bucket else ["direct", *order], "on GPUs"
    if all(offer.on_host for offer in offers):
        if call.bucket:
            return ["shared", "staged"], "on the host"
        # The library moves data with a single copy, which scratch cannot beat.
        combines = call.method in ("Allreduce", "Reduce")
        faster = call.nbytes >= settings.host_shared_threshold and combines and len(offers) > 1
        cached = [bool(offer.send or offer.recv or offer.not_exported) for offer in offers]
        mappable = any(cached) and all(each or not offer.longest for each, offer in zip(cached, offers, strict=True))
        order = ["shared", "native", "staged"] if faster else ["native", "shared", "staged"]
        return ["direct", *order] if mappable else order, "on the host"
    return ["staged", "shared"], "on both the host and GPUs"


def obstacle(transport: str, call: Call, offers: list[Offer], one_node: bool) -> str | None:
    """Why a transport cannot carry this call, where that is plain without trying."""
    divisible = all(offer.divisible for offer in offers)
    if transport == "staged":
        return None
    if transport == "native":
        if library.widens(call.reduction):
            return "half types are accumulated in float32"
        return "the message is 2 GiB or more" if divisible and _largest(call, offers) > library.MAX_BYTES else None
    if not one_node:
        return "the ranks are on several nodes"
    if not divisible:
        return "a datatype is derived or has gaps, or a rank's buffers overlap"
    if call.op is not None and call.reduction is None:
        return f"only the MPI library can apply {library.op_name(call.op)} to {call.first.element.name}"
    split = any(not (offer.gpu or offer.on_host) for offer in offers)
    if split and (call.bucket or not any(offer.on_host for offer in offers)):
        return "a rank's two buffers are in different places"
    if transport == "direct" and steps.knotted(call, offers):
        return f"{call.method} in place overwrites what it has yet to send"
    for rank, offer in enumerate(offers):
        if transport == "direct" and offer.not_exported and executors_of(offers) != [rank]:
            return f"rank {rank} cannot export its array. {offer.not_exported}"
    return None


def _largest(call: Call, offers: list[Offer]) -> int:
    """The size of a call, as all ranks know it alike."""
    return max(offer.longest for offer in offers) * len(offers) if call.method in UNEVEN else call.nbytes
