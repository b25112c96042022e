"""The plans that the ranks of one communicator remember between calls.

Every rank remembers a plan under the same key, which is all the ranks' fingerprints joined, or on several nodes a
hash of them, and forgets at the same moment. So all find it or none does, and a repeated call needs one small
exchange. A rank that needs the others to forget raises a flag in front of its fingerprint.
"""

import enum
import hashlib
import struct
from collections.abc import Callable
from typing import Any, TypeVar

from mpi4py import MPI

from .._diagnostics.counters import count_fallback
from .._memory.cache import BucketCache
from .._memory.registration import RegistrationCache
from .._runtime.threads import Recalled
from .plane import ControlPlane

_T = TypeVar("_T")
_MAX_PLANS = 4096
_FAILURES_BEFORE_RETRY = 200  # Plans remember failures, whose cause may have passed.
_FINGERPRINT = struct.Struct("? B 110s")
_TO_LIBRARY = 2  # In the place of the flag.


class Subject(enum.IntEnum):
    """What a plan is for. It is part of the fingerprint, so no look-up finds a plan of another type."""

    REFUSAL = 0
    """A rank's arguments were refused. No plan is remembered for that."""
    CALL = 1
    LIST = 2
    CALL_ON_SCRATCH = 3
    SCRATCH_LAYOUT = 4
    CAPTURE = 5
    """A call is being captured. Its plan belongs to the graph."""

    def fingerprint(self, data: bytes = b"", prefers_mpi: bool = False) -> bytes:
        """What a rank sends to start a call. All have one length, as ranks that make different calls must meet too."""
        return _FINGERPRINT.pack(prefers_mpi, self, data)


class PlanCache:
    """One communicator's plans. They point into its registration cache, so the two are reset together."""

    def __init__(self, control: ControlPlane, max_mapped_size: int) -> None:
        self.registrations = RegistrationCache(max_mapped_size)
        self.children: list[PlanCache] = []
        """Those of sub-communicators, which may not be called again. So they are reset with this one."""
        self._control = control
        self._plans: dict[bytes, Any] = {}
        self._weight = self.failures = 0
        self._anyone_lends = False

    def look_up(self, fingerprint: bytes) -> tuple[bytes, Any]:
        """Collective. The key for this call, and the plan remembered under it, if any."""
        control, registrations = self._control, self.registrations
        # `_must_reset`, without its calls where no scratch is lent.
        has_news = registrations.stale or self._weight >= _MAX_PLANS
        if self._anyone_lends or self.children:
            has_news = has_news or self.lends_evicted()
        for exports, seen in registrations.frees_seen.items():
            has_news |= exports.deaths() != seen
        try:
            if control.one_node:
                key = control.allgather((b"\1" if has_news else b"\0") + fingerprint)
            else:
                hashed = hashlib.blake2b(control.rank.to_bytes(4, "little") + fingerprint, digest_size=16).digest()
                *digest, news, for_mpi, gone = control.sum_words(
                    [*memoryview(hashed).cast("Q"), has_news, fingerprint[0], 0]
                )
                key = bytes([_TO_LIBRARY if gone else bool(news), for_mpi == control.size]) + b"%d %d" % (*digest,)
        except Recalled:
            # The others have been told that this rank's plans hold.
            registrations.promised = True
            raise
        control.monitor.may_be_recalled = registrations.promised = False
        return key, self._plans.get(key)

    def remember(self, key: bytes, plan: object, weight: int = 1) -> None:
        """Keep a plan, unless some rank had news. One that holds much has the `weight` of several."""
        if not any(self._column(key, 0)):
            self._plans[key] = plan
            self._weight += weight

    def get(self, fingerprint: bytes, make: Callable[[], _T]) -> _T:
        """Collective. `look_up`, and on a miss `remember` what `make` returns."""
        key, found = self.look_up(fingerprint)
        plan: _T = found
        if found is None:
            self.remember(key, plan := make())
        return plan

    def exchange(self, description: _T) -> dict[int, _T]:
        """Collective, after a miss. The ranks' descriptions, as `collect` gives them. It also acts on their news."""
        answers = self._control.collect((description, self._must_reset(), self.registrations.take_freed()))
        descriptions, must_reset, freed = zip(*answers.values(), strict=True)
        if any(must_reset):
            self.reset()
        elif any(freed):
            self._plans, self._weight = {}, 0
            self.registrations.unmap({(rank, each) for rank, allocations in enumerate(freed) for each in allocations})
        return dict(zip(answers, descriptions, strict=True))

    def send_to_library(self) -> MPI.Request:
        """This rank's part of a `look_up`, with a flag that tells the others to expect no more control messages."""
        flagged = bytes([_TO_LIBRARY]) + Subject.REFUSAL.fingerprint()
        return self._control.post(flagged if self._control.one_node else [0, 0, 0, 0, 1])

    def any_sent_to_library(self, key: bytes) -> bool:
        return _TO_LIBRARY in self._column(key, 0)

    def all_prefer_mpi(self, key: bytes) -> bool:
        """True if every rank set its use-MPI flag, so no plan is needed."""
        return all(self._column(key, 1))

    def count_fallback(self, label: str, transport: str, reason: str, trouble: bool) -> None:
        """Count a fallback that a plan repeats. All ranks count it together, so `tidy` retries on all at once."""
        count_fallback(label, transport, reason, trouble)
        self.failures += trouble

    def tidy(self) -> None:
        """Collective. Forget the plans if they have failed for long enough, and the mappings if they are too many."""
        if self.failures >= _FAILURES_BEFORE_RETRY:
            self.failures = 0
            self.reset()
        if self.registrations.overfull:
            self.registrations.unmap_all()

    def lend(self, cache: BucketCache, address: int | None) -> None:
        """Keep device scratch, which peers will map, until the next reset. Ranks with no block call it too."""
        self._anyone_lends = True
        if address is not None:
            self.registrations.hold(cache, address)

    def take_back_loans(self) -> None:
        """Collective. Reset only where scratch is lent, so that a later `reset` waits for nobody."""
        with self.registrations.lock:
            if self._anyone_lends:
                self.reset()
            for child in self.children:
                child.take_back_loans()

    def reset(self) -> None:
        """Forget everything. All ranks call it, but it waits for them only if scratch is lent."""
        self._plans, self._weight = {}, 0
        self.registrations.unmap_all()
        self.registrations.stale = False
        if self._anyone_lends:
            self._control.first_error()
            self._anyone_lends = False
            self.registrations.release_holds()
        for child in self.children:
            with child.registrations.lock:
                child.reset()

    def _column(self, key: bytes, index: int) -> bytes:
        """One byte of each rank's part of a key."""
        return key[index :: len(key) // self._control.size if self._control.one_node else len(key)]

    def _must_reset(self) -> bool:
        return self.registrations.stale or self._weight >= _MAX_PLANS or self.lends_evicted()

    def lends_evicted(self) -> bool:
        """Whether a cache waits to free scratch that peers have mapped, which takes a planned call."""
        if self._anyone_lends and self.registrations.holds_evicted():
            return True
        return bool(self.children) and any(child.lends_evicted() for child in self.children)
