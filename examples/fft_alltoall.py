"""A three-dimensional FFT of an array that is split into slabs, with one Alltoall to transpose it.

    mpirun -n 4 python examples/fft_alltoall.py

It takes CuPy if there is a GPU, and NumPy otherwise.
"""

import argparse
from typing import Any

import numpy as np

import mpicache
from mpicache import comm

try:
    import cupy as xp

    xp.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError):
    xp = np


def fft(slab: Any) -> Any:
    """From this rank's slab along axis 0, to its slab of the transform along axis 1."""
    thickness, n, _ = slab.shape
    planes = xp.fft.fftn(slab, axes=(1, 2))
    blocks = xp.ascontiguousarray(planes.reshape(thickness, comm.size, thickness, n).swapaxes(0, 1))
    pencils = xp.empty((n, thickness, n), blocks.dtype)
    comm.Alltoall(blocks, pencils)
    return xp.fft.fft(pencils, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--thickness", type=int, default=32, help="planes per rank")
    thickness = parser.parse_args().thickness
    if thickness < 1:
        parser.error("--thickness must be at least 1")
    n, mine = thickness * comm.size, slice(thickness * comm.rank, thickness * (comm.rank + 1))

    whole = np.random.default_rng(0).standard_normal((n, n, 2 * n), np.float32).view(np.complex64)
    result = fft(xp.asarray(whole[mine]))

    expected = xp.asarray(np.fft.fftn(whole)[:, mine])
    error = max(comm.allgather(float(xp.abs(result - expected).max() / xp.abs(expected).max())))
    if comm.rank == 0:
        transports = ", ".join(mpicache.stats()["calls"]["Alltoall"])
        print(f"{n}^3 on {comm.size} ranks on {xp.__name__}, Alltoall by {transports}: relative error {error:.1e}")
    if not error < 1e-5:
        raise SystemExit("the result is wrong")


if __name__ == "__main__":
    main()
