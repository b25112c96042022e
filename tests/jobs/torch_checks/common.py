import functools
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from mpi4py import MPI

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
RANKS, LAST = range(SIZE), SIZE - 1
TIMEOUT = timedelta(seconds=20)


def start():
    dist.init_process_group("mpicache", timeout=TIMEOUT)
    gloo.cache_clear()


@functools.cache
def gloo():
    """The reference. It finds its peers through our store."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    return dist.new_group(backend="gloo", timeout=TIMEOUT)


def values(shape, dtype=torch.float32, rank=RANK, seed=0):
    """A rank's input, on the CPU. The numbers are so small that sums and products are exact in every type."""
    generator = torch.Generator().manual_seed(100 * seed + rank)
    numbers = torch.randint(0, 2 if dtype is torch.bool else 4, shape, generator=generator)
    return (numbers + 1j * numbers.flip(0) if dtype.is_complex else numbers).to(dtype)


def equal(ours, expected, what=""):
    ours, expected = ([each] if isinstance(each, torch.Tensor) else each for each in (ours, expected))
    for got, wanted in zip(ours, expected, strict=True):
        got, wanted = got.detach().cpu(), wanted.detach().cpu()
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), what
        assert got.tolist() == wanted.tolist() if got.numel() < 1000 else torch.equal(got, wanted), (what, got, wanted)


def close(ours, expected):
    torch.testing.assert_close(ours.detach().cpu(), expected.detach().cpu(), rtol=1e-4, atol=1e-5)


def finish(work):
    if work is not None:
        work.wait()


def with_gaps(tensor):
    """The same values in a view that is not contiguous."""
    return tensor.new_zeros((*tensor.shape, 2))[..., 1].copy_(tensor)
