"""Work that all ranks do in step, under the watchdog, and whose faults all ranks hear of."""

import enum
import sys
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from mpi4py import MPI

from ..._diagnostics import counters, wording
from ..._diagnostics.methods import Family, family_of
from ..._errors import Error, error_text
from .watchdog import Watchdog

_T = TypeVar("_T")
_RANKS_THAT_LOG = 16
_MOST_REASONS = 2


class Severity(enum.IntEnum):
    """The kinds of fault, the mildest first."""

    DETOUR = 1
    """The result is right, but another transport carried the call."""
    WRONG = 2
    RAISED = 3


class Fault(Exception):
    """Something that fails a check."""

    def __init__(self, severity: Severity, text: str) -> None:
        super().__init__(text)
        self.severity = severity


class Steps:
    """Runs the steps. The ranks agree on a communicator that mpicache has no part in."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self.world = MPI.Intracomm(MPI.COMM_WORLD).Dup()

    def run(self, name: str, work: Callable[[], _T], is_start_up: bool = False) -> _T:
        """Collective. Returns what `work` does. All ranks raise the worst Fault that any has had."""
        self._watchdog.step(name, is_start_up)
        severity, text = 0, ""
        try:
            result = work()
        except Fault as fault:
            severity, text = fault.severity, str(fault)
        except Exception as error:
            severity, text = Severity.RAISED, error_text(error)
            # The others may be waiting for this rank inside the call, and then never hear of it.
            if self.world.rank < _RANKS_THAT_LOG or not isinstance(error, MPI.Exception | Error):
                print(f"rank {self.world.rank}, in {name}: {text}", file=sys.stderr, flush=True)
        self._watchdog.step(f"{name}, which rank 0 had finished", is_start_up)
        worst = np.array([severity], np.int32)
        self.world.Allreduce(MPI.IN_PLACE, worst, MPI.MAX)
        if worst[0]:
            texts = self.world.allgather(text if severity == worst[0] else None)
            ranks = [rank for rank, each in enumerate(texts) if each is not None]
            others = f" (also {wording.name_ranks(ranks[1:])})" * (len(ranks) > 1)
            raise Fault(Severity(worst[0]), wording.printable(f"{name}, on rank {ranks[0]}{others}: {texts[ranks[0]]}"))
        return result


class Counted:
    """What this rank's counters have gained since this was made."""

    def __init__(self) -> None:
        self._calls, self._fallbacks = _calls(), _fallbacks()

    def transports(self) -> set[str]:
        """Those of whole calls, and not of twolevel's stages."""
        return {transport for method, transport in _calls() - self._calls if family_of(method) is not Family.STAGE}

    def require(self, transport: str, *also: str) -> None:
        """Raises a Fault unless `transport`, or one of `also`, has carried all the calls."""
        taken = self.transports()
        if taken and taken <= {transport, *also}:
            return
        new = [reason for _, _, reason in _fallbacks() - self._fallbacks if reason != counters.NOT_ALLOWED]
        why = "; ".join(list(dict.fromkeys(new))[:_MOST_REASONS])
        instead = " and ".join(sorted(taken - {transport})) or "no transport"
        raise Fault(Severity.DETOUR, f"{instead} ran in place of {transport}" + f" ({why})" * bool(why))


def _calls() -> Counter[tuple[str, str]]:
    return Counter(
        {(method, name): each["count"] for method, taken in counters.calls().items() for name, each in taken.items()}
    )


def _fallbacks() -> Counter[tuple[str, str, str]]:
    return Counter(
        {(each["method"], each["transport"], each["reason"]): each["count"] for each in counters.fallbacks()}
    )
