"""Timing one contender at one size. Every timed call writes to an array of its own, which is then checked."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from ..._diagnostics import counters
from .contenders import Contender
from .methods import METHODS, STREAM_ORDERED
from .results import Row

_RESULTS_BYTES = 1 << 30  # Past this, the calls run in rounds that reuse the result arrays.
_LEAST_CALLS = 3
_SLOW_CALL = 0.02  # Seconds. A slower call gains nothing from more warm-up.
_world = MPI.COMM_WORLD
_TEN_MILLISECONDS = """
__device__ unsigned long long now() {
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}
extern "C" __global__ void linger() { for (unsigned long long start = now(); now() - start < 10000000;); }
"""


class Point(NamedTuple):
    """One point of the sweep: a method, idle or busy, at one size."""

    method: str
    mode: str
    nbytes: int

    def row(self, contender: str, peer: bool, seconds: float, **more: Any) -> Row:
        algbw = self.nbytes / seconds / 1e9
        busbw = algbw * METHODS[self.method].bus_factor(_world.size)
        return Row(*self, contender, peer, round(seconds * 1e6, 4), round(algbw, 4), round(busbw, 4), **more)


class Bench:
    """The timer of calls on arrays of `xp`, which is NumPy or CuPy. Its methods are collective."""

    def __init__(self, xp: Any, iterations: int, seconds: float) -> None:
        self._xp = xp
        self._iterations = iterations
        self._seconds = seconds
        self._settle: Callable[[], None] = xp.cuda.runtime.deviceSynchronize if xp is not np else lambda: None
        self._own_work = xp.zeros(256, "f4")

    def measure(self, contender: Contender, point: Point) -> Row:
        xp, method = self._xp, METHODS[point.method]
        in_blocks = method.sends_block or method.receives_block or point.method == "Alltoall"
        rows = _world.size if in_blocks else 1
        width = max(1, point.nbytes // 4 // rows)
        # Small whole numbers, so that a sum is exact in any order.
        pattern = (xp.arange(rows * width, dtype="u4") * xp.uint32(2654435761) >> 22).astype("f4").reshape(rows, -1) + 1
        send = (pattern[0] if method.sends_block else pattern.ravel()) + _world.rank
        expected = method.expected(pattern, _world.rank, _world.size)
        count = width if method.receives_block else pattern.size
        # The last array is for the calls that are not timed.
        results = xp.empty((min(self._iterations, max(_LEAST_CALLS, _RESULTS_BYTES // point.nbytes)) + 1, count), "f4")
        *calls, untimed = (contender.bind(point.method, send, recv) for recv in results)

        def reset() -> None:
            results[:] = send if point.method in contender.in_place else -1
            self._settle()

        if contender.pools:
            contender.pools.empty()
        reset()
        untimed()
        estimate = float(_slowest([self._time(untimed, contender, point)])[0])
        total = min(self._iterations, max(_LEAST_CALLS, int(self._seconds / estimate)))
        if estimate < _SLOW_CALL:
            for call in calls[:total]:
                call()

        before = _Counters.now(contender, point.method)
        times: list[float] = []
        wrong = 0
        while batch := calls[: total - len(times)]:
            reset()
            if estimate < _SLOW_CALL:
                # Undo what the reset did to the question of whose turn it is on a shared GPU.
                _world.Barrier()
                untimed()
            times += [self._time(call, contender, point) for call in batch]
            if expected is not None:
                wrong += int(xp.count_nonzero(results[: len(batch)] != expected.ravel()))
        more = _Counters.now(contender, point.method).since(before) if contender.pools else {}
        seconds = float(np.median(_slowest(times))) / (2 if point.method == "Send" else 1)
        return point.row(contender.name, contender.peer, seconds, wrong=_world.allreduce(wrong), calls=total, **more)

    def _time(self, call: Callable[[], object], contender: Contender, point: Point) -> float:
        busy, stream_ordered = point.mode == "busy", point.method == STREAM_ORDERED
        # Only mpicache waits for the user's kernels by itself.
        must_settle = busy and contender.pools is None
        if stream_ordered:
            self._settle()
        _world.Barrier()
        if busy:
            self._long_kernel((1,), (1,), ()) if stream_ordered else self._own_work.fill(1)
        start = time.perf_counter()
        if must_settle:
            self._settle()
        call()
        return time.perf_counter() - start

    @functools.cached_property
    def _long_kernel(self) -> Any:
        return self._xp.RawKernel(_TEN_MILLISECONDS, "linger")

    def copy_rate(self, nbytes: int) -> float:
        """Bytes read plus bytes written per second: by rank 0 on its GPU, or by all ranks on the host."""
        rate = 0.0
        if self._xp is np or _world.rank == 0:
            source = self._xp.arange(nbytes // 4, dtype="u4")
            target = source.copy()
            for _ in range(3):
                self._settle()
                if self._xp is np:
                    _world.Barrier()
                start = time.perf_counter()
                for _ in range(4):
                    self._xp.copyto(target, source)
                self._settle()
                rate = max(rate, 8 * nbytes / (time.perf_counter() - start))
        return float(_world.allreduce(rate))


def floor(point: Point, copy_rate: float) -> Row:
    """The time to read every input once and write every result once."""
    return point.row("floor", False, METHODS[point.method].passes(_world.size) * point.nbytes / copy_rate)


def _slowest(times: list[float]) -> Any:
    return np.max(_world.allgather(times), axis=0)


class _Counters(NamedTuple):
    """A snapshot of mpicache's counters: one method's calls by transport, cache misses, and bytes held."""

    calls: dict[str, dict[str, int]]
    misses: int
    held: int

    @classmethod
    def now(cls, contender: Contender, method: str) -> "_Counters":
        pools = contender.pools.stats().values() if contender.pools else ()
        held = sum(pool["live_bytes"] + pool["cached_bytes"] for pool in pools)
        return cls(counters.calls().get(method.partition("+")[0], {}), sum(pool["misses"] for pool in pools), held)

    def since(self, before: "_Counters") -> dict[str, Any]:
        return {
            "transport": "+".join(name for name, tally in self.calls.items() if tally != before.calls.get(name)),
            "allocations": _world.allreduce(self.misses - before.misses),
            "scratch_bytes": _world.allreduce(self.held, MPI.MAX),
        }
