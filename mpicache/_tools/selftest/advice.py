"""The least change of parameters under which some checks no longer apply."""

import dataclasses
import itertools
from collections.abc import Iterable

from ..._params import Settings
from ..._params.kinds import TRANSPORTS
from ..._params.registry import BY_KEY
from .results import CHANNELS, CHOSEN, COLLECTIVES, GPU, LINKS, SLOTS, Check

Features = frozenset[str]
WITHIN_A_NODE = ("native", "staged", "shared", "direct")

# What a job loses without each. staged is the last resort, so nothing turns it off.
_COSTS = {CHANNELS: 1, **{name: 2 for name in TRANSPORTS if name != "staged"}, SLOTS: 3}


def remedies(check: Check, in_use: Features) -> list[Features]:
    """The sets of features, any of which avoids a check if it is turned off. `in_use` has those that could run."""
    if check.transport == CHOSEN:
        # Nothing tells which of them is at fault.
        suspects = in_use & {CHANNELS, "aware"} if check.traffic == LINKS else in_use - {CHANNELS, "staged"}
        return [suspects] if suspects else []
    return [frozenset([name]) for name in features_of(check) if name in _COSTS]


def features_of(check: Check) -> Features:
    """The features that a check cannot run without."""
    if check.traffic == COLLECTIVES:
        return frozenset([check.transport, *[SLOTS] * check.compiled])
    if check.memory != GPU:
        return frozenset()
    return frozenset([check.transport, *[CHANNELS] * check.compiled, *[SLOTS] * (check.transport == "direct")])


def cheapest(needs: Iterable[list[Features]]) -> Features:
    """The features to turn off, so that each list which has any remedy gets one."""
    lists = [each for each in needs if each]
    names = [name for name in _COSTS if any(name in remedy for each in lists for remedy in each)]
    choices = (frozenset(some) for count in range(len(names) + 1) for some in itertools.combinations(names, count))
    enough = (off for off in choices if all(any(remedy <= off for remedy in each) for each in lists))
    return min(enough, key=lambda off: sum(_COSTS[name] for name in off))


def without(settings: Settings, off: Features) -> Settings:
    transports = tuple(name for name in settings.transport if name not in off)
    # With none of these, twolevel would use them all.
    if transports != settings.transport and not set(transports) & set(WITHIN_A_NODE):
        transports = ("staged", *transports)
    return dataclasses.replace(
        settings,
        transport=transports,
        control_plane="mpi" if SLOTS in off else settings.control_plane,
        direct_messages=settings.direct_messages and CHANNELS not in off,
    )


def assignments(settings: Settings, off: Features) -> str:
    """The variables that turn these features off, and keep off what the user has turned off."""
    advised, words = without(settings, off), []
    for key in ("transport", "control_plane", "direct_messages"):
        value = BY_KEY[key].show(advised)
        if key == "transport" and "staged" in advised.transport:
            # The quotes are for the shells in which ^ is a pattern.
            value = f"'^{','.join(name for name in TRANSPORTS if name not in advised.transport)}'"
        if getattr(advised, key) != getattr(settings, key):
            words.append(f"MPICACHE_MCA_{BY_KEY[key].name}={value}")
    return " ".join(words)
