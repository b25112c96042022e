"""Times files and windows: what a host call pays for its screen, and on a GPU a large array against staging by hand.

python ci/file_speed.py [FOLDER [MIB]]
"""

import functools
import sys
import tempfile
import time

import numpy as np
from mpi4py import MPI

import mpicache

TURNS = 5


def fastest(calls, repeats, turns):
    """The seconds of each call in its best turn. They take turns, so that they meet the same disturbances."""
    best = [float("inf")] * len(calls)
    for _ in range(turns):
        for at, call in enumerate(calls):
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            best[at] = min(best[at], (time.perf_counter() - start) / repeats)
    return best


def host_calls(file):
    array, window = np.ones(4), MPI.Win.Allocate(64)
    window.Lock(0)
    print("| µs, on 32 bytes of host memory | mpi4py | mpicache |\n| --- | --: | --: |")
    for label, owner, *arguments in [
        ("File.Write_at", file, 0, array),
        ("File.Read_at, a bytearray in a spec", file, 0, [bytearray(32), 32, MPI.BYTE]),
        ("Win.Put", window, array, 0),
        ("Win.Flush", window, 0),
        ("Datatype.Pack", MPI.DOUBLE, array, bytearray(32), 0, MPI.COMM_SELF),
    ]:
        ours = getattr(type(owner), label.split(",")[0].split(".")[1])
        calls = [functools.partial(function, owner, *arguments) for function in (ours.__wrapped__, ours)]
        print(f"| {label} |", *(f"{seconds * 1e6:.2f} |" for seconds in fastest(calls, 300, 200)))
    window.Unlock(0)
    window.Free()


def device_calls(file, nbytes):
    import cupy

    array = cupy.arange(nbytes // 8)

    def read_by_hand():
        file.Read_at(0, host := np.empty(array.shape, array.dtype))
        array.set(host)
        cupy.cuda.Device().synchronize()

    print(f"\n| ms, on {nbytes >> 20} MiB of device memory | by hand | mpicache |\n| --- | --: | --: |")
    for label, *calls in [
        ("Write_at", lambda: file.Write_at(0, array.get()), lambda: file.Write_at(0, array)),
        ("Write_at_all", lambda: file.Write_at_all(0, array.get()), lambda: file.Write_at_all(0, array)),
        ("Read_at", read_by_hand, lambda: file.Read_at(0, array)),
    ]:
        print(f"| {label} |", *(f"{seconds * 1e3:.0f} |" for seconds in fastest(calls, 1, TURNS)))
    assert (array == cupy.arange(len(array))).all()
    print(f"\nThe most scratch: {mpicache.stats()['pools']['pinned']['peak_bytes'] / (1 << 20):.0f} MiB")


has_gpu = mpicache.select_device() is not None
with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
    opened = MPI.File.Open(MPI.COMM_SELF, f"{folder}/data", MPI.MODE_CREATE | MPI.MODE_RDWR)
    host_calls(opened)
    if has_gpu:
        device_calls(opened, int(sys.argv[2] if sys.argv[2:] else 1024) << 20)
    opened.Close()
