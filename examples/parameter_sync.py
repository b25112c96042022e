"""Synchronizing the 148 parameters of GPT-2 small: a call for each array, against one fused call.

    mpirun -n 4 python examples/parameter_sync.py
    mpirun -n 4 python examples/parameter_sync.py --peer    # a CUDA-aware MPI's own loops, and nothing else

It takes the GPU if there is one. Every call is measured on arrays that other ranks can map, which need no packing, and
on arrays that they cannot. For Bcast_sharded rank 0 is the trainer, and all ranks form groups of two.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from mpi4py import MPI

import mpicache

try:
    import cupy

    xp: Any = cupy if cupy.cuda.is_available() else np
except ImportError:
    xp = np

WORLD = MPI.COMM_WORLD
SHARDS = 2 - WORLD.size % 2
GROUPS = [range(first, first + SHARDS) for first in range(0, WORLD.size, SHARDS)]


def parameters(width: int) -> Iterator[tuple[str, tuple[int, ...], int | None]]:
    """Name, shape, and the axis along which tensor parallelism cuts it."""
    yield "wte", (50257 * width // 768, width), 1
    yield "wpe", (1024, width), None
    for layer in range(12):
        for name, inputs, outputs, axis in ("qkv", 1, 3, 1), ("out", 1, 1, 0), ("up", 1, 4, 1), ("down", 4, 1, 0):
            yield f"{layer}.{name}.weight", (inputs * width, outputs * width), axis
            yield f"{layer}.{name}.bias", (outputs * width,), 0 if axis else None
        yield from ((f"{layer}.ln{n}.{kind}", (width,), None) for n in (1, 2) for kind in ("weight", "bias"))
    yield from ((f"ln.{kind}", (width,), None) for kind in ("weight", "bias"))


def settle() -> None:
    if xp is not np:
        xp.cuda.Device().synchronize()
    WORLD.Barrier()


def free_bytes() -> int:
    settle()
    return int(WORLD.bcast(0 if xp is np else xp.cuda.runtime.memGetInfo()[0]))


class Model:
    def __init__(self, width: int, empty: Callable[[tuple[int, ...]], Any]) -> None:
        self.axes = {name: axis for name, _, axis in parameters(width)}
        self.arrays = {name: empty(shape) for name, shape, _ in parameters(width)}
        self.shards = {name: empty(self.shard(name).shape) for name in self.arrays}

    def shard(self, name: str) -> Any:
        array, axis = self.arrays[name], self.axes[name]
        return array if axis is None else xp.split(array, SHARDS, axis)[WORLD.rank % SHARDS]

    @staticmethod
    def values(number: int, array: Any) -> Any:
        """They vary along every axis."""
        return sum(xp.ix_(*(xp.arange(length, dtype="f4") % 251 for length in array.shape))) + number

    def check(self, call: Callable[[], object], method: str) -> None:
        for number, (name, array) in enumerate(self.arrays.items()):
            array[...] = self.values(number, array) + WORLD.rank
            self.shards[name].fill(-1)
        settle()
        call()
        for number, (name, array) in enumerate(self.arrays.items()):
            if method == "Bcast_sharded":
                right = xp.array_equal(self.shards[name], self.shard(name) - WORLD.rank)
            else:
                ranks = range(WORLD.size if "Allreduce" in method else 1)
                right = xp.array_equal(array, self.values(number, array) * len(ranks) + sum(ranks))
            if not right:
                print(f"{method} gave a wrong {name}", flush=True)
                WORLD.Abort(1)

    def bind(self, comm: Any, method: str, level: int | None) -> Callable[[], object]:
        arrays = self.arrays
        if method == "Bcast":
            return lambda: [comm.Bcast(array) for array in arrays.values()]
        if method == "Allreduce":
            return lambda: [comm.Allreduce(MPI.IN_PLACE, array) for array in arrays.values()]
        more = (self.shards, GROUPS, self.axes) if method == "Bcast_sharded" else ()
        return functools.partial(getattr(comm, method), arrays, *more, memory_level=level)


def measure(model: Model, method: str, level: int | None, calls: int, peer: bool = False) -> str:
    """On a new communicator, with an empty cache, which then keeps the most that it needed."""
    comm = WORLD.Dup() if peer else mpicache.comm.Dup()
    call = model.bind(comm, method, level)
    mpicache.empty_cache()
    free, before = free_bytes(), mpicache.stats()["calls"].get(method, {})
    seconds = []
    for _ in range(1 + calls):
        settle()
        start = time.perf_counter()
        call()
        seconds.append(WORLD.allreduce(time.perf_counter() - start, MPI.MAX))
    taken, stats = (free - free_bytes()) / WORLD.size, mpicache.stats()
    model.check(call, method)
    comm.Free()
    transports = [name for name, tally in stats["calls"].get(method, {}).items() if tally != before.get(name)]
    on_device, on_host = (
        WORLD.allreduce(
            sum(each["cached_bytes"] for name, each in stats["pools"].items() if (":" in name) == gpu), MPI.MAX
        )
        for gpu in (True, False)
    )
    name = f"a loop of {method}" if level is None else f"{method}, level {level}"
    figures = "".join(f"{nbytes / 2**20:9.1f}" for nbytes in (taken, on_device, on_host))
    return f"{name:26}{statistics.median(seconds[1:]) * 1e3:9.2f}{figures}  {'+'.join(transports)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=96 if xp is np else 768, help="768 is the real one")
    parser.add_argument("--calls", type=int, default=9)
    parser.add_argument("--peer", action="store_true")
    arguments = parser.parse_args()
    if arguments.width < 2 or arguments.width % 2 or arguments.calls < 1:
        parser.error("--width must be even and at least 2, and --calls at least 1")

    def say(line: str) -> None:
        if WORLD.rank == 0:
            print(line, flush=True)

    def from_async_pool(shape: tuple[int, ...]) -> Any:
        with xp.cuda.using_allocator(xp.cuda.malloc_async):
            return xp.empty(shape, "f4")

    plain = functools.partial(xp.empty, dtype="f4")
    kinds: dict[str, Callable[[tuple[int, ...]], Any]] = {
        "can": functools.partial(mpicache.empty, dtype="f4", memory="host") if xp is np else plain,
        "cannot": plain if xp is np else from_async_pool,
    }
    say("Extra MiB: from the driver's free memory, for each rank; in the cache on the device and on the host, at most.")
    for kind, empty in kinds.items():
        model = Model(arguments.width, empty)
        size = sum(array.nbytes for array in model.arrays.values()) / 1e6
        say(f"\n{WORLD.size} ranks, {size:.0f} MB in {len(model.arrays)} {xp.__name__} arrays that {kind} be mapped")
        say(f"{'':26}{'ms':>9}{'driver':>9}{'device':>9}{'host':>9}  transport")
        for method in ("Bcast", "Allreduce"):
            say(measure(model, method, None, arguments.calls, arguments.peer))
        if arguments.peer:
            return
        for method in ("Bcast_many", "Allreduce_many", "Bcast_sharded"):
            # Loads the kernels, which the driver counts too.
            measure(model, method, 0, 1)
            for level in (0, 1):
                say(measure(model, method, level, arguments.calls))


if __name__ == "__main__":
    main()
