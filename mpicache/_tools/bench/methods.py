"""The calls that the benchmark knows: their arrays, their right results and their least memory traffic."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Method(NamedTuple):
    """A call that can be timed. Rank r sends `pattern + r`, or its first block. Its size is its larger array's."""

    expected: Callable[[Any, int, int], Any]
    """A rank's right result or None, given the pattern as one row per rank, the rank and the number of ranks."""
    passes: Callable[[int], float]
    """The least memory traffic of all ranks together, in multiples of the call's size."""
    bus_factor: Callable[[int], float] = lambda size: 1
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines it."""
    sends_block: bool = False
    receives_block: bool = False


def _sum(pattern: Any, size: int) -> Any:
    return pattern * size + sum(range(size))


def _from_each(row: Any, pattern: Any) -> Any:
    """The row as each rank sends it."""
    result = pattern.copy()
    for rank in range(len(pattern)):
        result[rank] = row + rank
    return result


def _others(size: int) -> float:
    return (size - 1) / size


_ALLREDUCE = Method(lambda p, rank, size: _sum(p, size), lambda size: 2 * size, lambda size: 2 * _others(size))

STREAM_ORDERED = "Allreduce+stream"
"""The stream-ordered Allreduce, timed until it returns. In busy mode the kernel before it runs for 10 ms."""

METHODS = {
    "Allreduce": _ALLREDUCE,
    "Reduce": Method(lambda p, rank, size: None if rank else _sum(p, size), lambda size: size + 1),
    "Bcast": Method(lambda p, rank, size: p if rank else None, lambda size: size),
    "Allgather": Method(lambda p, rank, size: _from_each(p[0], p), lambda size: size + 1, _others, sends_block=True),
    "Alltoall": Method(lambda p, rank, size: _from_each(p[rank], p), lambda size: 2 * size, _others),
    "Reduce_scatter_block": Method(
        lambda p, rank, size: _sum(p[rank], size), lambda size: size + 1, _others, receives_block=True
    ),
    # Finished by the request's own Wait, and by MPI.Request.Waitall.
    "Iallreduce": _ALLREDUCE,
    "Iallreduce+Waitall": _ALLREDUCE,
    STREAM_ORDERED: _ALLREDUCE,
    # Pairs of ranks send there and back. The time is half of that.
    "Send": Method(
        lambda p, rank, size: p + (rank ^ 1) if rank ^ 1 < size else None, lambda size: 2 * (size // 2 or 1)
    ),
}
OBJECTS = "objects"
"""Stands for the lowercase calls on small host objects, which objects.py times."""

_ON_DEVICE = (
    "same spec views varying torch jax broadcast iallreduce8 stream step step_stream step_graph "
    "lower lower_bcast lower_send sendrecv pingpong "
    "halo6 halo6_sends_first halo6_persistent neighbour alltoall_2x alltoall alltoallw alltoallv"
)
_ON_HOST = (
    "spec max iallreduce bcast reduce scan gather scatter allgather alltoall alltoallv reduce_scatter sendrecv halo6"
)
PATTERN_GROUPS = {
    "all_device": _ON_DEVICE.split(),
    "all_host": ["host", *(f"host_{name}" for name in _ON_HOST.split())],
}
PATTERN_NAMES = PATTERN_GROUPS["all"] = [*PATTERN_GROUPS["all_device"], *PATTERN_GROUPS["all_host"]]
"""The keys of patterns.PATTERNS, which cannot be imported without starting MPI."""
