"""The order of preference among the transports, and the size up to which a call needs no choice."""

from collections.abc import Callable, Iterator

from .._calls import kinds
from .._calls.call import Call
from .._calls.peers import Peers
from .._params import Settings
from .._params.kinds import TRANSPORTS
from .._transports import aware, nccl, twolevel
from .._transports.context import Context

# No rank knows, before an exchange, whether the others' arrays are on GPUs. Up to this size the exchange would
# cost host arrays about as much as `direct` saves device arrays.
_EAGER_BESIDE_GPUS = 2 << 10
# Between nodes an exchange costs more, and gains less.
_EAGER_BETWEEN_NODES = (1 << 20) - 1
_HOST_SHARED_THRESHOLD = 2 << 20

_Condition = Callable[[Context, Call, Peers], bool]


def host_shared_threshold(settings: Settings) -> int:
    return _HOST_SHARED_THRESHOLD if settings.host_shared_threshold is None else settings.host_shared_threshold


def _nccl_first(context: Context, call: Call, peers: Peers) -> bool:
    large = peers.size >= context.settings.nccl_threshold or (call.stream_ordered and not context.one_node)
    return large and peers.gpus_apart and call.kind in nccl.KINDS


def _twolevel_first(context: Context, call: Call, peers: Peers) -> bool:
    large = call.nbytes >= context.settings.twolevel_threshold
    return large and context.topology.has_two_levels and call.kind in twolevel.KINDS and not peers.on_host


def _aware_first(context: Context, call: Call, peers: Peers) -> bool:
    suited = peers.on_gpus and not context.one_node and call.kind in aware.KINDS and not call.bucket
    return suited and peers.size >= aware.threshold(context.settings) and not aware.objection_in(peers)


def _direct_first(context: Context, call: Call, peers: Peers) -> bool:
    """`direct` is preferred on one node, for arrays on GPUs or for host arrays that are all from the cache."""
    if not context.one_node or call.bucket or not peers.on_host:
        return context.one_node and not call.bucket and peers.on_gpus
    cached = [bool(peer.send or peer.recv or peer.not_exported) for peer in peers]
    return any(cached) and all(each or not peer.longest for each, peer in zip(cached, peers, strict=True))


def _shared_first(context: Context, call: Call, peers: Peers) -> bool:
    if peers.on_gpus:
        # Each rank's copies to scratch wait for its turn on a shared GPU; copies to the host do not.
        return context.one_node and (peers.size >= context.settings.shared_threshold or call.stream_ordered)
    # The library moves data with a single copy, which scratch cannot beat.
    combines = call.kind in (kinds.ALLREDUCE, kinds.REDUCE) and context.control.size > 1
    return context.one_node and peers.on_host and combines and call.nbytes >= host_shared_threshold(context.settings)


ORDER: tuple[tuple[str, _Condition], ...] = (
    ("nccl", _nccl_first),
    ("twolevel", _twolevel_first),
    ("aware", _aware_first),
    ("direct", _direct_first),
    ("shared", _shared_first),
    ("nccl", lambda context, call, peers: call.stream_ordered and peers.gpus_apart and call.kind in nccl.KINDS),
    ("native", lambda context, call, peers: peers.on_host and not call.bucket),
    ("shared", lambda context, call, peers: peers.on_host and context.one_node),
    ("staged", lambda context, call, peers: True),
    # The rest get a call only where staged is not allowed.
    ("shared", lambda context, call, peers: context.one_node),
    ("nccl", lambda context, call, peers: peers.on_gpus),
    ("aware", lambda context, call, peers: peers.on_gpus),
    ("twolevel", lambda context, call, peers: True),
    ("shared", lambda context, call, peers: True),
    ("direct", lambda context, call, peers: not context.one_node),
)
"""A transport stands at the first of its rows whose condition holds. One that has no row comes last."""
_UNLISTED = [name for name in TRANSPORTS if name not in dict(ORDER)]


def preference(context: Context, call: Call, peers: Peers) -> Iterator[str]:
    """The allowed transports that suit a call, the fastest first. All ranks get the same answer."""
    left = set(context.settings.transport)
    for name, suits in ORDER:
        if name in left and suits(context, call, peers):
            left.remove(name)
            yield name
    yield from (name for name in _UNLISTED if name in left)


def may_leave_library(context: Context) -> bool:
    """Whether an exchange can find a better way than the library's for a small call that only moves data."""
    return "native" not in context.settings.transport or (context.gpus_possible and context.one_node)


def eager_limit(context: Context) -> int:
    """The size up to which calls exchange nothing, and meet inside the library."""
    settings = context.settings
    if "native" not in settings.transport and "staged" not in settings.transport:
        return 0
    limit = settings.eager_limit
    if limit is None and may_leave_library(context):
        limit = _EAGER_BESIDE_GPUS
    elif limit is None:
        limit = _EAGER_BETWEEN_NODES if context.gpus_possible else max(0, host_shared_threshold(settings) - 1)
    # A small reproducible reduction brings every rank's values to each.
    return min(limit, context.segment_size(on_host=True) // (context.control.size if settings.reproducible else 1))
