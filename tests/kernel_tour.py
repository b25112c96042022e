"""Calls that reach every GPU kernel, for compute-sanitizer and to warm a soak up."""

import functools
import itertools

from mpi4py import MPI

import internals
from cases import METHODS, Case
from workload import PAIRS, SMALL, Arrays, communicator, fused_call, strided_exchange, strided_message

WORLD = MPI.COMM_WORLD


def tour_of_kernels(gpu, pairs):
    """Launch each kernel on odd lengths and misaligned slices. Returns the names of those that no rank launched."""
    launched, stream = set(), type(gpu.device.stream)
    ways = {"combine": (type(gpu.device), "prepare")}
    ways |= {name: (stream, name) for name in ("convert", "copy_runs", "copy_boxes", "prepare_strided")}
    originals = {kernel: getattr(*way) for kernel, way in ways.items()}

    def spy(kernel):
        return lambda *arguments: launched.add(kernel) or originals[kernel](*arguments)

    for kernel, way in ways.items():
        setattr(*way, spy(kernel))
    direct, shared, staged = (communicator(**SMALL, transport=(name,)) for name in ("direct", "shared", "staged"))
    # Only a call that is combined twice widens its halves.
    nodes = communicator(**SMALL, node_size=2, transport=("twolevel", "direct", "staged"))
    aligned, shifted, askew = (functools.partial(Arrays, gpu, "plain", offset) for offset in (0, 1, WORLD.rank))
    for seed, (op, dtype) in enumerate(pairs):
        for place, count in (aligned, 4099), (shifted, 1031), (askew, 517):
            Case("Allreduce", count, dtype, op, in_place=count < 1000, seed=seed).prepare(direct, place()).run()
    for method, (op, dtype) in zip(METHODS, itertools.cycle(PAIRS), strict=False):
        for comm in direct, shared:
            Case(method, 1003, dtype, op).prepare(comm, askew()).run()
    Case("Allreduce", 9001).prepare(staged, shifted()).run()
    for op, dtype in ("SUM", "bfloat16"), ("MAX", "f2"):
        Case("Allreduce", 3001, dtype, op).prepare(nodes, askew()).run()
    for dtype in "u1", "i2", "f4", "f8", "c16":
        strided_message(direct, shifted(), 101, 37, dtype, 0)
        strided_message(direct, shifted(), 101, 37, dtype, 0, regular=False)
        strided_exchange(direct, askew(), 67, 19, dtype)
        for comm in direct, shared:
            fused_call(comm, askew(), [(33, 47), (1, 5), (129, 3)], None, dtype, 0, step=2)
    fused_call(shared, askew(), [(33, 47), (129, 3)], "SUM", "f4", 0, step=3)
    # So many arrays take the kernel with the longest list of arguments.
    fused_call(direct, aligned(), [(3, 5 + n) for n in range(40)], "SUM", "f4", 0)
    for comm in direct, shared, staged, nodes:
        cache = internals.cache_of(comm)
        comm.Free()
        cache.empty()
    for kernel, way in ways.items():
        setattr(*way, originals[kernel])
    return set(ways).difference(*WORLD.allgather(launched))
