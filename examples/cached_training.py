"""A training loop with varying batch sizes on three allocators: CuPy's pool, mpicache.cached(), and no pool.

    python examples/cached_training.py

It needs a GPU. The first epoch is the warm-up. All three must end with the same loss.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import mpicache

try:
    import cupy

    HAS_GPU = cupy.cuda.is_available()
except ImportError:
    HAS_GPU = False


def step(weights: list[Any], inputs: Any, targets: Any) -> Any:
    """One update of a residual network. The activations live until the backward pass has used them."""
    tape, hidden = [], inputs
    for weight in weights:
        activation = cupy.tanh(hidden @ weight)
        tape.append((hidden, activation))
        hidden = hidden + activation
    gradient = hidden - targets
    loss = (gradient * gradient).mean()
    for weight in reversed(weights):
        hidden, activation = tape.pop()
        inner = gradient * (1 - activation * activation)
        gradient = gradient + inner @ weight.T
        weight -= (hidden.T @ inner) * (0.01 / len(inputs))
    return loss


class Run:
    """One allocator's copy of the model. `figures` gives its allocations from the driver and its peak in bytes."""

    def __init__(self, weights: list[Any], scope: Callable[[], Any], figures: Callable[[], tuple[int, int]]) -> None:
        self.weights, self.scope, self.figures = [weight.copy() for weight in weights], scope, figures
        self.seconds: list[float] = []
        self.allocations: list[int] = []
        self.loss = 0.0

    def epoch(self, inputs: Any, targets: Any, batches: list[int]) -> None:
        start = time.perf_counter()
        for batch in batches:
            with self.scope():
                self.loss = float(step(self.weights, inputs[:batch], targets[:batch]))
        self.seconds.append((time.perf_counter() - start) / len(batches))
        self.allocations.append(self.figures()[0])


class Driver:
    """cudaMalloc, counted."""

    def __init__(self) -> None:
        self.calls = 0

    def __call__(self, nbytes: int) -> Any:
        self.calls += 1
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(nbytes), 0)


def device_pool() -> dict[str, int]:
    figures: dict[str, int] = mpicache.stats()["pools"][f"device:{cupy.cuda.Device().id}"]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=8192, help="the largest; the smallest is an eighth of it")
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()
    if arguments.width < 1 or arguments.batch < 8 or arguments.epochs < 2:
        parser.error("--width must be at least 1, --batch at least 8 and --epochs at least 2")
    if not HAS_GPU:
        raise SystemExit("this example needs CuPy and a GPU")
    random, width = np.random.default_rng(0), arguments.width
    weights = [cupy.asarray(random.normal(0, 0.3 / width**0.5, (width, width)), "f4") for _ in range(8)]
    inputs = cupy.asarray(random.normal(size=(arguments.batch, width)), "f4")
    targets = cupy.sin(inputs)
    batches = random.integers(arguments.batch // 8, arguments.batch, 24, endpoint=True)

    pooled, bare = Driver(), Driver()
    pool, scope = cupy.cuda.MemoryPool(pooled), mpicache.cached()
    runs = {
        "CuPy's pool": Run(
            weights, lambda: cupy.cuda.using_allocator(pool.malloc), lambda: (pooled.calls, pool.total_bytes())
        ),
        "mpicache.cached()": Run(
            weights, lambda: scope, lambda: (device_pool()["misses"], device_pool()["peak_bytes"])
        ),
        "no pool": Run(weights, lambda: cupy.cuda.using_allocator(bare), lambda: (bare.calls, 0)),
    }
    with contextlib.closing(scope):
        # They take turns, so that the machine's moods reach all alike.
        for _ in range(arguments.epochs):
            order = random.permutation(batches).tolist()
            for run in runs.values():
                run.epoch(inputs, targets, order)

    print(f"width {width}, batches of {batches.min()} to {batches.max()}")
    print(f"{'':20}{'ms a step':>10}{'peak MiB':>10}  driver allocations in the warm-up, and after it")
    for name, run in runs.items():
        peak, first = run.figures()[1], run.allocations[0]
        times = f"{statistics.median(run.seconds[1:]) * 1e3:10.3f}{f'{peak / 2**20:.0f}' if peak else '':>10}"
        print(f"{name:20}{times}  {first}, {run.allocations[-1] - first}")
    held = device_pool()["live_bytes"] + device_pool()["cached_bytes"]
    print(f"held after close: {held} bytes")
    losses = [run.loss for run in runs.values()]
    if held or not np.allclose(losses, losses[0], rtol=1e-5):
        raise SystemExit(f"the result is wrong: losses {losses}")


if __name__ == "__main__":
    main()
