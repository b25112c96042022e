"""Six stages of signal processing that each need temporaries: allocated beforehand, or from mpicache.workspace().

    python examples/workspace_pipeline.py

It takes the GPU if there is one. Both ways must give the same result.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import mpicache

try:
    import cupy

    xp: Any = cupy if cupy.cuda.is_available() else np
except ImportError:
    xp = np

Empty = Callable[[int, str], Any]


def smooth(signal: Any, empty: Empty) -> None:
    padded, total = empty(len(signal) + 4, "f4"), empty(len(signal), "f4")
    padded.fill(0)
    padded[2:-2] = signal
    xp.add(padded[:-4], padded[4:], out=total)
    for shift in (1, 2, 3):
        total += padded[shift : shift - 4]
    xp.multiply(total, 0.2, out=signal)


def add_echo(signal: Any, empty: Empty) -> None:
    half = len(signal) // 2
    echo = empty(half, "f4")
    xp.multiply(signal[:half], 0.5, out=echo)
    signal[-half:] += echo


def compress(signal: Any, empty: Empty) -> None:
    magnitude, sign = empty(len(signal), "f8"), empty(len(signal), "f4")
    xp.sign(signal, out=sign)
    xp.abs(signal, out=magnitude)
    xp.log1p(magnitude, out=magnitude)
    xp.multiply(magnitude, sign, out=signal)


def rotate(signal: Any, empty: Empty) -> None:
    wave = empty(len(signal), "c8")
    xp.multiply(signal, 1j, out=wave)
    xp.exp(wave, out=wave)
    xp.add(wave.real, wave.imag, out=signal)


def gate(signal: Any, empty: Empty) -> None:
    energy, loud = empty(len(signal), "f4"), empty(len(signal), "?")
    xp.square(signal, out=energy)
    xp.greater(energy, 0.5, out=loud)
    signal *= loud


def sharpen(signal: Any, empty: Empty) -> None:
    slope, curve = empty(len(signal) - 1, "f4"), empty(len(signal) - 2, "f4")
    xp.subtract(signal[1:], signal[:-1], out=slope)
    xp.subtract(slope[1:], slope[:-1], out=curve)
    signal[1:-1] -= curve


STAGES = (smooth, add_echo, compress, rotate, gate, sharpen)


def with_workspace(signal: Any) -> None:
    for stage in STAGES:
        with mpicache.workspace() as workspace:
            stage(signal, workspace.empty)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=1 << 20 if xp is np else 1 << 25)
    parser.add_argument("--passes", type=int, default=20)
    arguments = parser.parse_args()
    if arguments.samples < 8 or arguments.passes < 1:
        parser.error("--samples must be at least 8 and --passes at least 1")
    source = xp.asarray(np.random.default_rng(0).standard_normal(arguments.samples, "f4"))
    kept: dict[tuple[object, int, str], Any] = {}

    def keep(stage: object, length: int, dtype: str) -> Any:
        if (stage, length, dtype) not in kept:
            kept[stage, length, dtype] = xp.empty(length, dtype)
        return kept[stage, length, dtype]

    def preallocated(signal: Any) -> None:
        for stage in STAGES:
            stage(signal, functools.partial(keep, stage))

    signals = {preallocated: source.copy(), with_workspace: source.copy()}
    seconds: dict[object, list[float]] = {way: [] for way in signals}
    for _ in range(arguments.passes):
        for way, signal in signals.items():
            signal[:] = source
            float(signal[0])
            start = time.perf_counter()
            way(signal)
            float(signal[0])  # Waits for the GPU.
            seconds[way].append(time.perf_counter() - start)

    def pools(figure: str) -> int:
        return sum(pool[figure] for pool in mpicache.stats()["pools"].values())

    peaks = sum(array.nbytes for array in kept.values()), pools("peak_bytes")
    print(f"{arguments.samples} samples with {xp.__name__}")
    for name, times, peak in zip(("preallocated", "workspace"), seconds.values(), peaks, strict=True):
        print(f"{name:14}{statistics.median(times) * 1e3:9.3f} ms{peak / 2**20:9.1f} MiB of temporaries")
    mpicache.empty_cache()
    print(f"held after empty_cache: {pools('cached_bytes') + pools('live_bytes')} bytes")
    if not xp.array_equal(*signals.values()):
        raise SystemExit("the result is wrong")


if __name__ == "__main__":
    main()
