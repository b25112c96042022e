"""One run of the tuner. Every function is collective over COMM_WORLD, and gives all ranks the same result."""

import dataclasses
import importlib
import shlex
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mpi4py import MPI

from ... import _device, _params
from ..._control import layout, topology
from ..._engine import choice
from ..._mpi import select_device
from ..._params import Settings
from ..._params.kinds import show_size
from ..._params.registry import BY_KEY
from ..._transports import aware
from .. import job
from ..bench.contenders import Mpicache
from ..bench.measure import Bench, Point
from ..bench.results import Row
from . import knobs, output
from .knobs import NEVER, Knob

_world = MPI.COMM_WORLD
_SMALLEST = 1 << 10
# Shares of the whole time: for one figure past its first few calls, and for a call of the largest size.
_FIGURE, _CALL = 1 / 2000, 1 / 600
_UNCONFIRMED = "A second measurement did not bear this out."


def tune(path: Path, seconds: float, max_size: int) -> None:
    if _world.size == 1:
        raise output.TuneError("there is nothing to tune on one rank: start it as the job is, with mpirun or srun")
    job.check(output.problem_with(path) if _world.rank == 0 else None, output.TuneError)
    with job.ending_on_failure("--max-size", output.TuneError):
        session = _Session(seconds, max_size)
        text = output.text(session.layout, list(session.run()))
    job.check(output.write(path, text) if _world.rank == 0 else None, output.TuneError)
    job.say(
        f"\nWrote {path}. To use it:\n  export MPICACHE_MCA_mpicache_param_files={shlex.quote(str(path.resolve()))}"
    )


class _Session:
    """One tuning: the layout, the time allowed, and the best settings so far."""

    def __init__(self, seconds: float, max_size: int) -> None:
        self._start, self._seconds = time.monotonic(), seconds
        gpus = not job.why_no_gpu()
        if gpus:
            select_device()
        self._benches = {
            memory: Bench(importlib.import_module(module), 30, seconds * _FIGURE)
            for memory, module in ([("device", "cupy")] * gpus + [("host", "numpy")])
        }
        probe = Mpicache("mpicache", _world.Dup())
        context = probe.planner.context
        self._settings, slots = context.settings, probe.planner.slots
        # What each threshold's auto stands for here.
        self._auto = {
            "eager_limit": 0 if slots and slots.all_have_records else probe.planner.eager_limit,
            "host_shared_threshold": 0 if slots else choice.host_shared_threshold(self._settings),
        }
        self._layout = knobs.Layout(
            context.one_node,
            context.topology.has_two_levels,
            gpus,
            gpus and topology.gpus_apart(context.control, context.topology, _device.frontend().current()[0].uuid),
            gpus and not job.first_problem(aware.detection.unsupported()),
        )
        self.layout = layout.in_words(context.topology)
        probe.close()
        self._sizes = sorted({min(max_size, _SMALLEST << shift) for shift in range(0, 32, 2)})

    def run(self) -> Iterator[output.Line]:
        if not (found := list(knobs.knobs(self._layout, self._settings))):
            raise output.TuneError(f"there is nothing to tune on {self.layout}: the MPI library gets these calls")
        job.say(f"Tuning for {self.layout}")
        before = self._survey(trim=True)
        # The last survey takes as long as the first.
        deadline = self._seconds - (slowest := self._elapsed())
        for number, knob in enumerate(found, start=1):
            parameter, begun = BY_KEY[knob.key], self._elapsed()
            progress = f"[{number}/{len(found)}, {begun:3.0f} s] {parameter.name}"
            source, old = _params.current().sources[parameter.name].group, parameter.show(self._settings)
            if _world.allreduce(source == "enviro", MPI.LOR):
                job.say(f"{progress} is left as the environment has it, which outranks a file")
            elif obstacle := self._obstacle(knob, in_time=begun + slowest <= deadline):
                job.say(f"{progress} is left as it is: {obstacle}")
                # The file that gave it may be the one that is about to be replaced.
                if source == "file":
                    yield output.Line(parameter, old, old, ["Not measured: it is as an earlier file had it."])
            else:
                value, evidence = (self._choose if knob.candidates else self._find_threshold)(knob)
                self._settings = dataclasses.replace(self._settings, **{knob.key: value})
                job.say(f"{progress}: {old} -> {parameter.show(self._settings)}")
                yield output.Line(parameter, parameter.show(self._settings), old, evidence)
                slowest = max(slowest, self._elapsed() - begun)
        after = self._survey(trim=False)
        job.say(f"\n{'Allreduce':<16} {'before (us)':>12} {'':<9} {'after (us)':>12}")
        for memory, rows in before.items():
            for old_row, new_row in zip(rows, after[memory], strict=True):
                cells = " ".join(f"{row.time_us:12,.1f} {row.transport:<9}" for row in (old_row, new_row))
                job.say(f"{memory:<9} {show_size(old_row.bytes):>6} {cells}".rstrip())

    def _obstacle(self, knob: Knob, in_time: bool) -> str | None:
        if not in_time:
            return "there is no time. Give more --seconds"
        if knob.key.endswith("segment_size") and self._sizes[-1] < knob.candidates[-2]:
            return f"messages up to {show_size(self._sizes[-1])} cannot show it"
        return None

    def _survey(self, trim: bool) -> dict[str, list[Row]]:
        """Time Allreduce at every size, by memory. With `trim`, sizes that take too long are dropped for good."""
        contender = Mpicache("mpicache", _world.Dup(), self._settings)
        rows: dict[str, list[Row]] = {memory: [] for memory in self._benches}
        for number, size in enumerate(self._sizes, start=1):
            for memory in rows:
                rows[memory].append(self._row(contender, "Allreduce", memory, size))
            if trim and max(each[-1].time_us for each in rows.values()) > 1e6 * self._seconds * _CALL / 4:
                self._sizes = self._sizes[:number]
                break
        contender.close()
        return rows

    def _choose(self, knob: Knob) -> tuple[Any, list[str]]:
        """The fastest of the knob's candidates, and the evidence."""
        current, show = getattr(self._settings, knob.key), BY_KEY[knob.key].kind.show
        sizes = self._sizes if knob.key == "transport" else self._sizes[-1:]

        def compare(candidates: Sequence[Any]) -> tuple[Any, list[str]]:
            times = {value: self._times(knob, value, sizes) for value in dict.fromkeys([current, *candidates])}
            costs = {value: statistics.geometric_mean(each.values()) for value, each in times.items()}
            return knobs.best(costs, current), [_figures(knob, show(value), each) for value, each in times.items()]

        value, evidence = compare(knob.candidates)
        if value != current and compare([value])[0] != value:
            return current, [*evidence, _UNCONFIRMED]
        return value, evidence

    def _find_threshold(self, knob: Knob) -> tuple[Any, list[str]]:
        """The size at which the knob's other way starts to win, and the evidence."""
        # The eager limit is the last size on its lower side, and has a bound.
        eager = knob.key == "eager_limit"
        sizes = [size for size in self._sizes if not eager or size <= self._settings.host_segment_size]
        # An unchanged auto stays: it means other things on other communicators.
        value = now = getattr(self._settings, knob.key)
        if now is None:
            now = self._auto[knob.key] if knob.key in self._auto else int(min(NEVER, aware.threshold(self._settings)))
        now += eager

        def compare() -> tuple[int, list[str]]:
            below, above = (self._times(knob, value, sizes) for value in (NEVER, 0))
            evidence = [_figures(knob, "below it", below), _figures(knob, "above it", above)]
            return knobs.threshold(below, above, now), evidence

        cut, evidence = compare()
        if cut == now:
            return value, evidence
        # It moves only as far as both measurements take it.
        if (cut := statistics.median_low([now, cut, compare()[0]])) == now:
            return value, [*evidence, _UNCONFIRMED]
        return (max((size for size in sizes if size < cut), default=0) if eager else cut), evidence

    def _times(self, knob: Knob, value: Any, sizes: Sequence[int]) -> dict[int, float]:
        """Microseconds by size with the knob at `value`. Over several kinds of memory, it is the geometric mean."""
        settings: Settings = dataclasses.replace(self._settings, **{**knob.held, knob.key: value})
        contender = Mpicache("mpicache", _world.Dup(), settings)
        rows = {size: [self._row(contender, knob.method, memory, size) for memory in knob.memories] for size in sizes}
        contender.close()
        return {size: statistics.geometric_mean(row.time_us for row in each) for size, each in rows.items()}

    def _row(self, contender: Mpicache, method: str, memory: str, size: int) -> Row:
        row = self._benches[memory].measure(contender, Point(method, "idle", size))
        if row.wrong:
            raise output.TuneError(f"{method} of {size} bytes in {memory} memory by {row.transport} gave wrong results")
        return row

    def _elapsed(self) -> float:
        return float(_world.allreduce(time.monotonic() - self._start, MPI.MAX))


def _figures(knob: Knob, case: str, times: dict[int, float]) -> str:
    cells = ", ".join(f"{show_size(size)} {time_us:.0f}" for size, time_us in times.items())
    return f"{knob.method} in {' and '.join(knob.memories)} memory, {case}: {cells}"
