"""One run of the selftest. Every function is collective over COMM_WORLD, and gives all ranks the same result."""

import contextlib
import functools
import itertools
import time
from collections.abc import Iterator

from mpi4py import MPI

from ..._errors import Error
from ..._mpi.engines import engine_of
from ..._params import Settings
from .. import job
from ..bench.contenders import Mpicache
from . import arrays, checks, links, survey
from .collectives import Collective
from .messages import Ring
from .report import Report
from .results import CHOSEN, GPU, HOST, LINKS, MESSAGES, Check, Result, Status
from .steps import Counted, Fault, Severity, Steps
from .watchdog import Watchdog

_TRIES = 8  # For a direct message, which is staged whenever its receiver is held up.


def selftest(watchdog: Watchdog, report: Report) -> int:
    """Returns the exit status."""
    watchdog.set_reporting(MPI.COMM_WORLD.rank == 0)
    watchdog.expect(report.if_cut_short(None))
    watchdog.step("the first MPI calls", is_start_up=True)
    with job.ending_on_failure("the number of ranks", Error):
        steps = Steps(watchdog)
        report.settings = survey.parameters(steps.world)
        job.say(f"Starting the selftest on {steps.world.size} rank{'s' * (steps.world.size > 1)}")
        report.facts += survey.software(steps.world)
        watchdog.expect(report.if_cut_short(None))
        try:
            layout = survey.layout(steps, report.settings)
        except Fault as fault:
            report.start_up_failure = str(fault)
        else:
            report.layout = layout.in_words
            report.facts += survey.hardware(steps.world, layout)
            _Session(watchdog, steps, layout, report).run()
        watchdog.step("printing the verdict", is_start_up=True)
        watchdog.finish(report.text())
        # A launcher may end the job as soon as one rank has exited with a failure.
        steps.world.Barrier()
    return 0 if report.passed else 1


class _Session:
    """The checks of one job."""

    def __init__(self, watchdog: Watchdog, steps: Steps, layout: survey.Layout, report: Report) -> None:
        self._watchdog, self._steps, self._layout, self._report = watchdog, steps, layout, report
        self._world = steps.world
        self._node = MPI.Intracomm(self._world.Split(layout.node[0].node, self._world.rank))
        self._seeds = itertools.count()

    def run(self) -> None:
        report, start, everything = self._report, time.monotonic(), checks.in_order()
        mine = [checks.why_not(check, self._layout, report.settings) for check in everything]
        for check, reasons in zip(everything, zip(*self._world.allgather(mine), strict=True), strict=True):
            report.results[check] = (
                Result(Status.NOT_APPLICABLE, reasons[0]) if all(reasons) else Result(Status.NOT_RUN)
            )
        due = [check for check, result in report.results.items() if result.status is Status.NOT_RUN]
        job.say(f"{len(due)} checks apply on {report.layout}")
        for number, check in enumerate(due, start=1):
            if self._world.rank == 0:
                self._watchdog.expect(report.if_cut_short(check))
            can_go_on = True
            try:
                result = self._check(check)
            except Fault as fault:
                result = Result(Status.FAILED, str(fault))
                can_go_on = check.memory != GPU or self._gpus_work()
            report.results[check] = result
            job.say(f"[{number:2}/{len(due)}, {time.monotonic() - start:3.0f} s] {check!s:<42} {result.status.value}")
            if not can_go_on:
                break

    def _gpus_work(self) -> bool:
        """After some errors CUDA fails every call, and the later checks would be blamed for it."""
        try:
            self._steps.run("a copy to the GPU after a failure", arrays.try_gpu)
        except Fault:
            return False
        return True

    def _check(self, check: Check) -> Result:
        """Raises a Fault if it fails."""
        report = self._report
        # A check that uses several transports is not to fail for one that is known to be at fault.
        settings = report.advised_settings() if check.transport in (CHOSEN, "twolevel") else report.settings
        if check.transport == "twolevel" and checks.why_not(check, self._layout, settings):
            return Result(Status.NOT_APPLICABLE, "it needs what has failed in another check")
        plain = self._node if checks.is_per_node(check) else self._world
        reason = checks.why_not(check, self._layout, settings)
        with self._communicator(plain, None if reason else checks.forced(check, settings)) as ours:
            if ours:
                reason = checks.why_not_once_set_up(check, ours.planner, engine_of(ours.comm).channels)
            if all(reasons := self._world.allgather(reason)):
                return Result(Status.NOT_APPLICABLE, reasons[0])
            if ours and check.traffic == LINKS:
                members = self._layout.members
                pairs = links.pairs(members, settings.own_gpu, report.all_links)
                report.links, fault = links.measure(self._steps, ours.comm, members, pairs)
                if fault:
                    raise fault
            else:
                for call in checks.calls(check, self._layout, settings):
                    self._make(call, check, None if reason else ours, plain)
        return Result(Status.PASSED)

    @contextlib.contextmanager
    def _communicator(self, plain: MPI.Intracomm, settings: Settings | None) -> Iterator[Mpicache | None]:
        """A communicator with these parameters. Ranks that have none only keep in step."""
        ours = self._steps.run("set-up", lambda: Mpicache("mpicache", plain.Dup(), settings) if settings else None)
        free = functools.partial(self._steps.run, "Free", ours.close if ours else lambda: None)
        try:
            yield ours
        except Fault as fault:
            # After an error the ranks may be out of step on it.
            if fault.severity < Severity.RAISED:
                with contextlib.suppress(Fault):
                    free()
            raise
        free()

    def _make(self, call: Collective | Ring, check: Check, ours: Mpicache | None, plain: MPI.Intracomm) -> None:
        dtype = checks.dtype(call, self._report.settings)
        is_proven = check.transport == CHOSEN or (check.traffic, check.memory) == (MESSAGES, HOST)

        def work(pattern: arrays.Pattern) -> None:
            nonlocal is_proven
            if ours:
                counted = Counted()
                call.run(ours.comm, plain, checks.placing(check), pattern)
                if not is_proven:
                    counted.require(*checks.accepted(check, call, ours.planner))
                    is_proven = True

        for tries_left in reversed(range(_TRIES if (check.traffic, check.transport) == (MESSAGES, "direct") else 1)):
            try:
                return self._steps.run(str(call), functools.partial(work, arrays.Pattern(next(self._seeds), dtype)))
            except Fault as fault:
                if fault.severity > Severity.DETOUR or not tries_left:
                    raise
