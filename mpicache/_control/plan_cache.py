"""What a team remembers between calls: mapped memory, lent scratch, and the plans that point into them.

Every rank remembers a plan under the same key, which is all the ranks' fingerprints joined, or on several nodes a
hash of them, and forgets at the same moment. So all find it or none does, and a repeated call needs one small
exchange. A rank that needs the others to forget raises a flag in its fingerprint.
"""

from typing import Any, TypeVar

from mpi4py import MPI

from .._device import Device
from .._device.exports import AllocationId, Exports, IpcHandle
from .._memory.cache import BucketCache
from .._memory.mappings import Mappings
from .._runtime.threads import Recalled
from .plane import Team

_T = TypeVar("_T")
_MAX_PLANS = 4096
_TO_LIBRARY = 2  # In the place of the flag.


class Links:
    def __init__(self, team: Team, max_mapped_size: int) -> None:
        self.mappings = Mappings(max_mapped_size)
        self.followers: list[Links] = []
        """Those of helper teams, which may not be called again. So they are reset with this one."""
        self.peer_access: dict[object, Any] = {}
        """What peers.py has found, for each layout of GPUs."""
        self._team = team
        self._plans: dict[bytes, Any] = {}
        self._weight = 0
        self._held: set[tuple[BucketCache, int]] = set()
        self.anyone_holds = False
        """The same on all ranks: `reset` will wait for them."""
        self._offered: dict[AllocationId, Exports] = {}
        # The counts of condemned blocks and of freed allocations that this rank last acted on.
        self._condemnations: dict[BucketCache, int] = {}
        self._deaths: dict[Exports, int] = {}

    def look_up(self, fingerprint: bytes) -> tuple[bytes, Any]:
        """Collective. The key for this call, and the plan remembered under it, if any."""
        # _must_reset, without its calls where no scratch is lent.
        has_news = self.mappings.stale or self._weight >= _MAX_PLANS
        if self._condemnations or self.followers:
            has_news = has_news or self._holds_condemned()
        for exports, seen in self._deaths.items():
            has_news |= exports.deaths() != seen
        try:
            if self._team.one_node:
                key = self._team.exchange((b"\1" if has_news else b"\0") + fingerprint)
            else:
                digest, (news, ones, gone) = self._team.digest(fingerprint, has_news, fingerprint[0], False)
                key = bytes([_TO_LIBRARY if gone else bool(news), ones == self._team.size]) + digest
        except Recalled:
            # The others have been told that this rank's plans hold.
            self.mappings.promised = True
            raise
        self._team.monitor.may_be_recalled = self.mappings.promised = False
        return key, self._plans.get(key)

    def send_to_library(self, fingerprint: bytes) -> MPI.Request:
        """This rank's part of a `look_up`, with a flag that tells the others to expect no more control messages."""
        if self._team.one_node:
            return self._team.post_exchange(bytes([_TO_LIBRARY]) + fingerprint)
        return self._team.post_digest(False, False, True)

    def any_sent_to_library(self, key: bytes) -> bool:
        return _TO_LIBRARY in key[:: self._width(key)]

    def all_start_with_one(self, key: bytes) -> bool:
        """Whether every fingerprint in a key does."""
        return all(key[1 :: self._width(key)])

    def introduce(self, offer: _T) -> dict[int, _T]:
        """Collective, after `look_up` found nothing. The offers, as Team.survey gives them."""
        answers = self._team.survey((offer, self._must_reset(), self._freed()))
        offers, must_reset, freed = zip(*answers.values(), strict=True)
        if any(must_reset):
            self.reset()
        elif any(freed):
            self._plans, self._weight = {}, 0
            self.mappings.retire({(rank, origin) for rank, origins in enumerate(freed) for origin in origins})
        return dict(zip(answers, offers, strict=True))

    def remember(self, key: bytes, plan: object, weight: int = 1) -> None:
        """A plan that holds much has the `weight` of several."""
        if not any(key[:: self._width(key)]):
            self._plans[key] = plan
            self._weight += weight

    def ipc_handle(self, device: Device, address: int) -> IpcHandle:
        """PeerInfo memory to the others, and have them close it once it has been freed."""
        exports = device.exports
        if exports not in self._deaths:
            self._deaths[exports] = exports.deaths()
        ipc_handle = exports.ipc_handle(address)
        self._offered[ipc_handle.allocation] = exports
        return ipc_handle

    def lend(self, cache: BucketCache, address: int | None) -> None:
        """All ranks call it before device scratch is mapped, those with no block too."""
        self.anyone_holds = True
        if address is not None and (cache, address) not in self._held:
            self._condemnations.setdefault(cache, cache.condemnations())
            self._held.add((cache, address))
            cache.hold(address)

    def give_back(self) -> None:
        """Collective. Reset only where scratch is held, so that a later `reset` waits for nobody."""
        with self.mappings.lock:
            if self.anyone_holds:
                self.reset()
            for follower in self.followers:
                follower.give_back()

    def reset(self) -> None:
        """Forget everything. All ranks call it, but it waits for them only if scratch is held."""
        self._plans, self._weight = {}, 0
        self._condemnations.clear()
        self.mappings.close()
        self.mappings.stale = False
        if self.anyone_holds:
            self._team.agree()
            self.anyone_holds = False
            while self._held:
                cache, address = self._held.pop()
                cache.release(address)
        for follower in self.followers:
            with follower.mappings.lock:
                follower.reset()

    def _width(self, key: bytes) -> int:
        return len(key) // self._team.size if self._team.one_node else len(key)

    def _freed(self) -> list[AllocationId]:
        """The allocations that this rank offered and has freed since it last said."""
        deaths = {exports: exports.deaths() for exports in self._deaths}
        if deaths == self._deaths:
            return []
        self._deaths = deaths
        freed = [origin for origin, exports in self._offered.items() if exports.is_dead(origin)]
        for origin in freed:
            del self._offered[origin]
        return freed

    def _must_reset(self) -> bool:
        return self.mappings.stale or self._weight >= _MAX_PLANS or self._holds_condemned()

    def _holds_condemned(self) -> bool:
        for cache, seen in self._condemnations.items():
            if cache.condemnations() != seen:
                return True
        return bool(self.followers) and any(follower._holds_condemned() for follower in self.followers)
