"""Timing patterns in free-running loops, as a program runs them: with no barrier between the passes."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from ..._diagnostics import counters
from ..._mpi import wrap
from ..._transports.aware import detection
from .. import job
from .by_hand import ByHand
from .patterns import PATTERNS, Pattern, Scene
from .results import Row

_world = MPI.Intracomm(MPI.COMM_WORLD)
_BLOCKS = 7
_MOST_PASSES = 2000


def measure(
    names: Sequence[str],
    sizes: Sequence[int] | None,
    modes: Sequence[str],
    contenders: Sequence[str],
    label: str,
    seconds: float,
    give_up: float,
    xp: Any,
) -> Iterator[Row]:
    """Collective. `xp` is CuPy, or NumPy where there is no GPU. `label` names the MPI library, which leaves a pattern
    after the size at which a pass takes it over `give_up` seconds."""
    # Lowercase calls need COMM_WORLD to be set up.
    plain, wrapped = _world.Dup(), wrap(_world).Dup()
    is_aware = xp is not np and "mpi" in contenders and not job.first_problem(detection.unsupported())
    if xp is not np and "floor" in contenders:
        yield Row("launch", "idle", 0, "floor", False, _launch_floor(xp, seconds), 0, 0)
    for name in names:
        pattern = PATTERNS[name]
        if reason := _why_not(pattern, xp):
            job.say(f"# {name} is left out: {reason}")
            continue
        comms = {"mpicache": wrapped} if "mpicache" in contenders else {}
        if "mpi" in contenders and (pattern.on_host or (is_aware and pattern.by_library)):
            comms[label] = plain
        for nbytes in sizes or pattern.sizes:
            by_hand = {"by-hand": ByHand(plain, xp)} if "by-hand" in contenders and pattern.by_hand else {}
            too_slow = False
            for mode in ["idle"] if pattern.on_host else modes:
                for row in _compare(name, mode, nbytes, comms | by_hand, label, seconds, np if pattern.on_host else xp):
                    too_slow |= row.peer and row.time_us > give_up * 1e6
                    yield row
            if too_slow:
                job.say(f"# {label} is left out of any further sizes of {name}: a pass took over {give_up:g} s")
                del comms[label]
    wrapped.Free()
    plain.Free()


def _why_not(pattern: Pattern, xp: Any) -> str | None:
    if xp is np and not pattern.on_host:
        return "it needs device memory"
    missing = pattern.library and not importlib.util.find_spec(pattern.library)
    return job.first_problem(f"{pattern.library} is not installed" if missing else None)


def _compare(
    name: str, mode: str, nbytes: int, comms: dict[str, Any], label: str, seconds: float, xp: Any
) -> Iterator[Row]:
    scenes = {contender: Scene(comm, xp, nbytes) for contender, comm in comms.items()}
    loops = {contender: PATTERNS[name].make(scene) for contender, scene in scenes.items()}
    settle = (lambda: None) if xp is np else xp.cuda.get_current_stream().synchronize
    runs = {contender: loop.run for contender, loop in loops.items()}
    if xp is not np:
        own = xp.ones(32, "f4")
        for contender, run in runs.items():
            # Only mpicache waits for the program's kernels by itself.
            run = _after(settle, run) if contender == label else run
            runs[contender] = _after(lambda: xp.negative(own, out=own), run) if mode == "busy" else run
    before = counters.calls()
    times = _in_turns(runs, settle, seconds)
    taken = {
        transport
        for method, tallies in counters.calls().items()
        for transport, tally in tallies.items()
        if tally != before.get(method, {}).get(transport)
    }
    for contender, (microseconds, passes) in times.items():
        wrong, rate = _world.allreduce(int(not loops[contender].is_right())), round(nbytes / microseconds / 1e3, 4)
        transport = "+".join(sorted(taken)) if contender == "mpicache" else None
        yield Row(name, mode, nbytes, contender, contender == label, microseconds, rate, rate, wrong, passes, transport)
        for each in scenes[contender].owned:
            each.Free()


def _after(first: Callable[[], object], second: Callable[[], object]) -> Callable[[], object]:
    return lambda: (first(), second())


def _in_turns(
    runs: dict[str, Callable[[], object]], settle: Callable[[], None], seconds: float
) -> dict[str, tuple[float, int]]:
    """The slowest rank's median time for a pass, and the passes made. Blocks take turns, so noise hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    passes, made = dict.fromkeys(runs, 1), dict.fromkeys(runs, 0)
    # The first block warms up, and the second finds the number of passes.
    for _ in range(_BLOCKS + 2):
        for name, run in runs.items():
            if len(times[name]) > 2 and sum(times[name][1:]) > seconds:
                continue
            settle()
            _world.Barrier()
            start = time.perf_counter()
            for _ in range(passes[name]):
                run()
            settle()
            times[name].append(_world.allreduce(time.perf_counter() - start, MPI.MAX) / passes[name])
            made[name] += passes[name]
            passes[name] = max(1, min(_MOST_PASSES, int(seconds / _BLOCKS / times[name][-1])))
    return {name: (round(statistics.median(each[2:]) * 1e6, 4), made[name]) for name, each in times.items()}


def _launch_floor(cupy: Any, seconds: float) -> float:
    """The microseconds in which rank 0 launches an empty kernel from Python and waits for it."""
    kernel, stream = (
        cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing"),
        cupy.cuda.get_current_stream(),
    )

    def launch() -> None:
        if not _world.rank:
            kernel((1,), (1,), ())
            stream.synchronize()

    return _in_turns({"floor": launch}, stream.synchronize, seconds)["floor"][0]
