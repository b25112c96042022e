"""Measures the constants of the model in docs/scale.md, and prints its table. Run it on 4 or more ranks with GPUs."""

import math
import statistics
import time

import cupy
import cupyx
import numpy as np
from mpi4py import MPI

import mpicache
from mpicache._control.monitor import Monitor
from mpicache._control.mpi_plane import MpiControlPlane
from mpicache._params import Settings
from mpicache._transports.staged.gpu_reduce import MAX_RANKS

WORLD = MPI.COMM_WORLD
GPUS_PER_NODE = 8
# Nominal, in bytes a second each way: a GPU's NVLink 4, and one 400 Gbit/s adapter, of which a node has one per GPU.
NVLINK, ADAPTER = 450e9, 50e9
SEGMENT = Settings().gpu_combine_segment_size * 4 // 5


def seconds(call, times=200):
    samples = []
    for _ in range(times):
        WORLD.Barrier()
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return WORLD.bcast(statistics.median(samples))


def constants():
    mpicache.select_device()
    control, small = MpiControlPlane(WORLD, Monitor(WORLD)), cupy.ones(1024, "f4")
    on_gpu = cupy.ones(SEGMENT, "u1")
    pinned, other = (cupyx.zeros_like_pinned(on_gpu) for _ in range(2))
    terms, sums = np.ones((2, SEGMENT // 4), "f4")
    peer = {0: WORLD.size - 1, WORLD.size - 1: 0}.get(WORLD.rank, MPI.PROC_NULL)

    def swap(nbytes):
        return lambda: WORLD.Sendrecv(pinned[:nbytes], peer, recvbuf=other[:nbytes], source=peer)

    return {
        "step": seconds(control.first_error) / math.log2(WORLD.size),
        "call": seconds(lambda: mpicache.comm.Allreduce(MPI.IN_PLACE, small, MPI.MAX)),
        "message": seconds(swap(8)),
        "add": SEGMENT / seconds(lambda: WORLD.rank or MPI.SUM.Reduce_local(terms, sums)),
        "bus": SEGMENT / seconds(lambda: WORLD.rank or on_gpu.get(out=pinned)),
        "wire": SEGMENT / seconds(swap(SEGMENT)),
    }


def two_levels(gpus, nbytes, step, call, message, add, bus, wire):
    nodes = gpus // GPUS_PER_NODE
    if nodes == 1:
        return call + 2 * nbytes * (gpus - 1) / gpus / NVLINK
    control = step * (4 * math.log2(gpus) + 3 * math.log2(nodes)) + 3 * call
    within = 2 * nbytes * (2 - 2 / GPUS_PER_NODE) / NVLINK
    share = nbytes * (nodes - 1) / nodes
    moving = 2 * share / wire
    if nodes <= MAX_RANKS:
        moving += math.ceil(nbytes / SEGMENT) * 2 * (nodes - 1) * message
    else:
        moving += share / add + math.ceil(nbytes / Settings().host_segment_size) * 2 * math.log2(nodes) * message
    return control + within + max(moving, 3 * nbytes / bus)


def nccl(gpus, nbytes, step, call, **_):
    rate = NVLINK if gpus == GPUS_PER_NODE else min(NVLINK, GPUS_PER_NODE * ADAPTER)
    return call + 4 * step * math.log2(gpus) + 2 * nbytes * (gpus - 1) / gpus / rate


def main():
    measured = constants()
    if WORLD.rank:
        return
    for name, value in measured.items():
        print(f"{name}: {value / 1e9:.1f} GB/s" if value > 1 else f"{name}: {value * 1e6:.1f} us")
    counts = (8, 64, 512, 4096)
    print(f"\n| modelled Allreduce (ms) | {' | '.join(f'{count:,} GPUs' for count in counts)} |")
    print("| --- |" + " --: |" * len(counts))
    for mib in 16, 256:
        for name, model, more in (
            ("twolevel, at the measured wire", two_levels, {}),
            ("twolevel, at a nominal adapter", two_levels, {"wire": ADAPTER}),
            ("nccl, at best", nccl, {}),
        ):
            cells = (f"{model(count, mib << 20, **{**measured, **more}) * 1e3:.2f}" for count in counts)
            print(f"| {mib}M, {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
