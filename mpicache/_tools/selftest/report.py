"""The results so far, and the text that ends a selftest. Nothing here starts MPI."""

import platform
import statistics
import textwrap
from collections.abc import Iterator

from ... import __version__
from ..._diagnostics import wording
from ..._params import Settings
from ..._params.kinds import TRANSPORTS
from . import advice, sentinel
from .results import CHOSEN, COLLECTIVES, GPU, HOST, LINKS, MESSAGES, Check, Link, Result, Status

_MOST_LINKS_LISTED = 36  # Eight GPUs that have two ranks each.
_COLUMNS = {
    "host, MPI": (COLLECTIVES, HOST, False),
    "host, slots": (COLLECTIVES, HOST, True),
    "GPU, MPI": (COLLECTIVES, GPU, False),
    "GPU, slots": (COLLECTIVES, GPU, True),
    "no channel": (MESSAGES, None, False),
    "channel": (MESSAGES, None, True),
}
_WIDTH = 13

Results = dict[Check, Result]


class Report:
    """What the ranks have found."""

    def __init__(self, all_links: bool) -> None:
        self.all_links = all_links
        self.facts = [("mpicache", f"{__version__}, on Python {platform.python_version()}, {platform.platform()}")]
        self.settings = Settings()
        self.layout = ""
        self.results: Results = {}
        self.links: list[Link] = []
        self.start_up_failure: str | None = None

    @property
    def passed(self) -> bool:
        return not self.start_up_failure and not _having(self.results, Status.FAILED)

    def advised_settings(self) -> Settings:
        """The user's parameters, less what has failed so far."""
        return advice.without(self.settings, _to_turn_off(self.results, Status.FAILED))

    def text(self) -> str:
        return "\n".join([*self._body(self.results), *self._verdict(self.results, self.start_up_failure)])

    def if_cut_short(self, check: Check | None) -> str:
        """The text for a job that gets no further than this check, or than start-up. The sentinel fills its gaps."""
        results = self.results | ({check: Result(Status.FAILED, sentinel.ENDING)} if check else {})
        verdict = self._verdict(results, None if check else sentinel.ENDING)
        return "\n".join([*self._body(results, sentinel.STACK), *verdict])

    def _body(self, results: Results, last_lines: str = "") -> Iterator[str]:
        yield "\n---- For a bug report, paste from here to the end ----"
        for topic, text in self.facts:
            yield f"{topic:<12} {wording.printable(text)}"
        if results:
            yield from _table(results)
        if self.links:
            yield from _links(self.links, self.all_links)
        yield last_lines

    def _verdict(self, results: Results, start_up_failure: str | None) -> Iterator[str]:
        if start_up_failure:
            yield f"FAILED before any check: {start_up_failure}"
            yield "No setting of mpicache's avoids this."
            return
        passed, failed = _having(results, Status.PASSED), _having(results, Status.FAILED)
        if not failed:
            on_gpus = any(check.memory == GPU for check in passed)
            yield f"PASSED: all {len(passed)} checks that apply, on {self.layout}." + " No GPU was used." * (
                not on_gpus
            )
            return
        for check in failed:
            yield f"{check}: {results[check].detail}"
        not_run = _having(results, Status.NOT_RUN)
        rest = f", and {len(not_run)} could not be run after that" * bool(not_run)
        made = wording.counted(len(passed) + len(failed), "check")
        yield f"\nFAILED: {len(failed)} of {made}{rest}, on {self.layout}."
        yield from self._advice(results, failed)

    def _advice(self, results: Results, failed: list[Check]) -> Iterator[str]:
        if hopeless := [str(check) for check in failed if not advice.remedies(check, _in_use(results))]:
            yield f"No setting avoids this, as there is nothing to fall back on: {'; '.join(hopeless)}."
            return
        # What could not be checked may have the same fault.
        safe, least = _to_turn_off(results, Status.FAILED, Status.NOT_RUN), _to_turn_off(results, Status.FAILED)
        if safe != least:
            yield f"To check the rest, run the selftest again with {advice.assignments(self.settings, least)}"
        if any("corrupts data" in results[check].detail for check in failed):
            yield "NCCL_P2P_DISABLE=1 also avoids a link that corrupts data, and keeps nccl and the host's transports."
        yield f"To avoid what failed{' or was not checked' * (safe != least)}, give every rank this setting:"
        yield f"  export {advice.assignments(self.settings, safe)}"


def _having(results: Results, *statuses: Status) -> list[Check]:
    return [check for check, result in results.items() if result.status in statuses]


def _in_use(results: Results) -> advice.Features:
    ran = _having(results, Status.PASSED, Status.FAILED)
    return frozenset(name for check in ran if check.transport != CHOSEN for name in advice.features_of(check))


def _to_turn_off(results: Results, *statuses: Status) -> advice.Features:
    # The checks that force nothing use only what the others have tried.
    checks = [each for each in _having(results, *statuses) if each.transport != CHOSEN]
    checks += [each for each in _having(results, Status.FAILED) if each.transport == CHOSEN]
    in_use = _in_use(results)
    return advice.cheapest(advice.remedies(check, in_use) for check in checks)


def _table(results: Results) -> Iterator[str]:
    reasons: dict[str, int] = {}

    def cell(result: Result | None) -> str:
        if result and result.status is Status.NOT_APPLICABLE:
            return f"n/a ({reasons.setdefault(result.detail, len(reasons) + 1)})"
        return result.status.value if result else "-"

    def row(first: str, *cells: str) -> str:
        return "".join(f"{each:<{_WIDTH}}" for each in (first, *cells)).rstrip()

    by_place = {
        (check.transport, check.traffic, check.memory if check.traffic == COLLECTIVES else None, check.compiled): result
        for check, result in results.items()
    }
    yield "\n" + row("", COLLECTIVES, "", "", "", MESSAGES)
    yield row("", *_COLUMNS)
    for transport in TRANSPORTS:
        yield row(transport, *(cell(by_place.get((transport, *column))) for column in _COLUMNS.values()))
    chosen = {check: cell(result) for check, result in results.items() if check.transport == CHOSEN}
    yield row(CHOSEN, ", ".join(f"{LINKS if c.traffic == LINKS else c.memory} {text}" for c, text in chosen.items()))
    for reason, number in reasons.items():
        yield textwrap.fill(f"({number}) {wording.printable(reason)}", 110, subsequent_indent="    ")


def _links(links: list[Link], in_full: bool) -> Iterator[str]:
    def pair(link: Link) -> str:
        return f"ranks {link.ranks[0]} and {link.ranks[1]}"

    def rate(value: float) -> str:
        return f"{wording.size(value)}/s"

    yield ""
    if in_full or len(links) <= _MOST_LINKS_LISTED:
        for link in links:
            yield f"{pair(link):<19} {link.kind:<34} {rate(link.rate):>11}, in messages of {wording.size(link.nbytes)}"
        return
    for kind in dict.fromkeys(link.kind for link in links):
        alike = sorted((link for link in links if link.kind == kind), key=lambda link: link.rate)
        yield (
            f"{kind}: {wording.counted(len(alike), 'pair')}, from {rate(alike[0].rate)} ({pair(alike[0])}) "
            f"to {rate(alike[-1].rate)}, median {rate(statistics.median(link.rate for link in alike))}"
        )
    yield "--all-links measures and lists every pair."
