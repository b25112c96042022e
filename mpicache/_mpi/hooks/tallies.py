"""Finding the transport of a timed call, which is the one whose count rose during it."""

import functools

from ..._diagnostics.counters import Tally, tally
from ..._params.kinds import TRANSPORTS


class Tallies:
    """The counters of one method: `native`, and those of the other transports."""

    def __init__(self, method: str) -> None:
        self.method, self.native = method, tally(method, "native")
        self._all = [tally(method, each) for each in TRANSPORTS]

    def counts(self) -> list[int]:
        return [each.count for each in self._all]

    def risen(self, before: list[int]) -> list[Tally]:
        return [each for each, count in zip(self._all, before, strict=True) if each.count != count]

    def of_device_message(self, before: list[int]) -> list[Tally]:
        """Those of a message that has just ended. If a thread has counted it earlier, the method's usual one."""
        return [each for each in self.risen(before) if each is not self.native] or self.usual(but=self.native)

    def usual(self, but: Tally | None = None) -> list[Tally]:
        """That of the transport with the most calls, if any has some."""
        most = max((each for each in self._all if each is not but), key=lambda each: each.count)
        return [most] if most.count else []


tallies_of = functools.cache(Tallies)


def share(seconds: float, among: list[Tally]) -> None:
    for each in among:
        each.seconds += seconds / len(among)
