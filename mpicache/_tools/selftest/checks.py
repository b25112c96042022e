"""Which checks there are, where each applies, and the parameters and calls that it takes."""

import dataclasses
from collections.abc import Iterator

from ..._diagnostics.staging import TURNED_OFF
from ..._engine.channels import Channels
from ..._engine.planner import Planner
from ..._params import Settings
from ..._params.kinds import TRANSPORTS
from ..._transports import aware, nccl, twolevel
from . import arrays, collectives, messages
from .advice import WITHIN_A_NODE
from .collectives import LARGE, MEDIUM, SEGMENT, SMALL, Collective
from .messages import Ring
from .results import CHOSEN, COLLECTIVES, GPU, HOST, LINKS, MESSAGES, Check
from .survey import Layout, Member

_MAPPING = ("shared", "direct")
_MEMORIES = {"native": (HOST,), "nccl": (GPU,), "aware": (GPU,)}
_MESSAGES = {"native": (False,), "staged": (False, True), "direct": (True,), "aware": (False, True)}
"""The transports of messages, and whether each has a check without a channel and with one."""
_KINDS = {"twolevel": twolevel.KINDS, "nccl": nccl.KINDS, "aware": aware.KINDS}
_ABOVE_THRESHOLDS = 2_500_004
_MOST_TO_COMBINE = 16 << 20


def in_order() -> list[Check]:
    """Those that need least of the machine come first, as none can follow one that is stuck."""
    return sorted(_all(), key=lambda check: check.compiled or check.transport not in ("staged", "native"))


def _all() -> Iterator[Check]:
    for transport in sorted(TRANSPORTS, key=lambda name: (name != "staged", name == "nccl")):
        for compiled in (False, True):
            yield from (Check(transport, COLLECTIVES, each, compiled) for each in _MEMORIES.get(transport, (HOST, GPU)))
        memory = HOST if transport == "native" else GPU
        yield from (Check(transport, MESSAGES, memory, compiled) for compiled in _MESSAGES.get(transport, ()))
    yield from (Check(CHOSEN, COLLECTIVES, HOST), Check(CHOSEN, COLLECTIVES, GPU), Check(CHOSEN, LINKS, GPU))


def is_per_node(check: Check) -> bool:
    """Whether each node makes the check by itself."""
    in_slots = check.traffic == COLLECTIVES and check.compiled and check.transport in WITHIN_A_NODE
    return in_slots or check.transport in _MAPPING


def why_not(check: Check, layout: Layout, settings: Settings) -> str | None:
    """Why a check does not apply. For one that `is_per_node`, that is on this rank's node."""
    transport, members = check.transport, layout.node if is_per_node(check) else layout.members
    # Programs get staged as the last resort, and mpi4py's own messages, whatever is left out.
    is_certain = transport in ("staged", CHOSEN) or (check.traffic, check.memory) == (MESSAGES, HOST)
    if not (is_certain or transport in settings.transport):
        return "coll_mpicache_transport leaves it out"
    if check.memory == GPU and (reason := _lack(layout.members, "no_gpu")):
        return reason
    if is_per_node(check) and len(members) == 1 < len(layout.members):
        return "no node has several ranks"
    if check.traffic == LINKS:
        return None if len(members) > 1 else "there is only one rank"
    return _why_not_transport(check, layout, members, settings) or _why_not_compiled(check, layout, members, settings)


def _why_not_transport(check: Check, layout: Layout, members: list[Member], settings: Settings) -> str | None:
    match check.transport:
        case "shared" | "direct" if check.memory == HOST:
            return _lack(members, "no_host_sharing")
        case "shared" | "direct" if len({each.gpu for each in members}) > 1 or settings.own_gpu:
            gpus = {each.gpu for each in members}
            is_absent = any(gpus.intersection(each.unreachable) for each in members)
            return _lack(members, "no_peer_access") or ("some GPUs have no peer access" if is_absent else None)
        case "twolevel" if not layout.has_two_levels:
            return "it needs several nodes, one of them with several ranks"
        case "twolevel" if check.memory == HOST and 0 < len(inside := _inside(settings)) == len(inside - {*_MAPPING}):
            return "host arrays take two levels only by way of shared or direct, which are left out"
        case "nccl":
            # On one card NCCL takes the ranks only if NCCL_HOSTID makes each a host.
            gpus = {(each.gpu, settings.own_gpu and each.nccl_host) for each in members}  # type: ignore[misc]
            return (
                _lack(members, "no_nccl")
                if len(gpus) == len(members) > 1
                else "it needs two or more ranks, with a GPU each"
            )
        case "aware":
            return _lack(members, "no_aware")
    return None


def _why_not_compiled(check: Check, layout: Layout, members: list[Member], settings: Settings) -> str | None:
    if not check.compiled:
        return None
    if check.traffic == MESSAGES:
        if not settings.direct_messages:
            return TURNED_OFF
        if not layout.channels:
            return _lack(layout.members, "no_slots") or "a rank cannot have channels"
        if check.transport != "direct":
            return None
    if settings.control_plane != "auto":
        return f"coll_mpicache_control_plane is {settings.control_plane}"
    if check.transport in ("nccl", "aware") and not layout.one_node:
        return "between nodes the ranks agree by MPI messages"
    return _lack(members, "no_slots")


def why_not_once_set_up(check: Check, planner: Planner, channels: Channels | None) -> str | None:
    """What only set-up can find out."""
    control = planner.context.control
    if check.traffic == MESSAGES:
        is_apart = check.transport == "direct" and not (channels and channels.program.is_local(control.rank))
        return "the ranks cannot share memory" if is_apart else None
    if not (check.compiled and control.one_node):
        return None
    if planner.slots is None:
        return "the ranks cannot share memory"
    return planner.slots.why_no_single_copy if (check.transport, check.memory) == ("direct", HOST) else None


def _lack(members: list[Member], field: str) -> str | None:
    reasons: list[str] = [reason for member in members if (reason := getattr(member, field))]
    return "on some ranks " * (len(reasons) < len(members)) + reasons[0] if reasons else None


def _inside(settings: Settings) -> set[str]:
    return set(settings.transport).intersection(WITHIN_A_NODE)


def forced(check: Check, settings: Settings) -> Settings:
    """The user's parameters, with those changed that make the check's transport carry its calls."""
    if check.transport == CHOSEN:
        return settings
    has_slots = check.compiled and (check.traffic == COLLECTIVES or check.transport == "direct")
    result = dataclasses.replace(
        settings,
        transport=(check.transport,),
        control_plane="auto" if has_slots else "mpi",
        direct_messages=check.compiled and check.traffic == MESSAGES,
        segment_size=min(settings.segment_size, SEGMENT),
    )
    if check.transport != "twolevel":
        return result
    # Its stages in a node take what the user allows. Host arrays would prefer native and staged to twolevel itself.
    inside = _inside(settings) & {*_MAPPING} if check.memory == HOST else _inside(settings)
    transports = tuple(name for name in TRANSPORTS if name in {*inside, "twolevel"})
    return dataclasses.replace(result, transport=transports, eager_limit=0, twolevel_threshold=0)


def placing(check: Check) -> arrays.Put:
    if check.memory == GPU:
        return arrays.on_gpu
    # A plan's direct maps the arrays, and that of the slots copies from any.
    return arrays.in_host_cache if check.transport == "direct" and not check.compiled else arrays.on_host


def calls(check: Check, layout: Layout, settings: Settings) -> list[Collective] | list[Ring]:
    """The same list on all ranks."""
    # Below MPI.THREAD_MULTIPLE a request goes to the MPI library, or is refused.
    if check.traffic == MESSAGES:
        return [each for each in messages.rings(check.transport != "aware") if each.blocking or layout.threads]
    found = list(collectives.at_sizes(SMALL, MEDIUM, _ABOVE_THRESHOLDS if check.transport == CHOSEN else LARGE))
    if (check.transport, check.memory) == ("staged", GPU) and settings.gpu_combine_threshold <= _MOST_TO_COMBINE:
        found.append(Collective("Allreduce", settings.gpu_combine_threshold + MEDIUM))
    if check.transport in _KINDS:
        found = [each for each in found if each.method in {kind.name for kind in _KINDS[check.transport]}]
    return [each for each in found if each.blocking or layout.threads]


def accepted(check: Check, call: Collective | Ring, planner: Planner) -> tuple[str, ...]:
    """The transports that may carry a call in this check, its own first."""
    # Up to the eager limit there is nothing to stage in a request on host arrays.
    is_eager = check.memory == HOST and not call.blocking and call.nbytes <= planner.eager_limit
    return ("staged", "native") if check.transport == "staged" and is_eager else (check.transport,)


def dtype(call: Collective | Ring, settings: Settings) -> str:
    # nccl has MAX only for integers, and several transports leave a reproducible sum of floats to others.
    return "int32" if settings.reproducible or (isinstance(call, Collective) and call.in_place) else "float32"
