"""What a rank holds, and whether that grows.

Samples are taken at rest, after the caches have been emptied: how full those are would hide a small leak.
"""

import ctypes
import functools
import gc
import os
import statistics
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import internals
import mpicache
import places

WORLD = MPI.COMM_WORLD
KIB, MIB = 1 << 10, 1 << 20
# How much a figure may grow after the warm-up: in all, and for each call.
ALLOWED = {
    "busy RSS": (128 * MIB, 0),
    "RSS": (6 * MIB, 40),
    "malloc": (768 * KIB, 20),
    "objects": (4000, 0.02),
    "pools": (0, 0),
    "GPU": (64 * MIB, 0),
    "maps": (24, 0),
    "peer maps": (0, 0),
    "files": (2, 0),
    "threads": (3, 0),
}
# More for a run so short that the MPI library's free lists and Python's caches are still filling.
# It also runs beside other tests, and the GPU's figure is the whole card's.
UNSETTLED = {"malloc": 6 * MIB, "objects": 8000, "GPU": 1 << 50}

libc = ctypes.CDLL(None)


class MallocInfo(ctypes.Structure):
    _fields_ = [("words", ctypes.c_size_t * 10)]


def malloc_bytes():
    if not hasattr(libc, "mallinfo2"):
        return 0
    libc.mallinfo2.restype = MallocInfo
    words = libc.mallinfo2().words
    return words[4] + words[7]  # hblkhd and uordblks.


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def resources(gpu, comms):
    """Collective. What this rank holds once it has given back all that it can."""
    figures = {"busy RSS": resident_bytes()}
    pools = [internals.cache_of(comm) for comm in comms]
    # A rank that has closed a mapping has all forget their plans in the next call, and release their scratch.
    for _ in range(2):
        for comm in comms:
            comm.Allreduce(MPI.IN_PLACE, np.zeros(2 * MIB, "u1"), MPI.BOR)
        gc.collect()
        mpicache.empty_cache()
        for each in pools:
            each.empty()
    for comm in comms:
        internals.forget_plans(comm)
    gc.collect()
    for each in gc.get_objects():
        if type(each) is type(opened_mappings) and each.cache_info().maxsize:
            each.cache_clear()
    on_the_card = gpu and places.REAL_GPU
    if gpu:
        gpu.device.wait(None)
        gpu.release_memory()
    if on_the_card:
        gpu.async_pool.free_all_blocks()
        gpu.cupy.get_default_pinned_memory_pool().free_all_blocks()
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    WORLD.Barrier()
    free, total = gpu.device.free_and_total() if on_the_card else (0, 0)
    WORLD.Barrier()
    tallies = [pool for each in set(pools) for pool in each.stats().values()]
    return figures | {
        "RSS": resident_bytes(),
        "malloc": malloc_bytes(),
        "objects": sys.getallocatedblocks(),
        "pools": sum(pool["live_bytes"] + pool["cached_bytes"] for pool in tallies),
        "GPU": total - free,
        "maps": len(Path("/proc/self/maps").read_bytes().splitlines()),
        "peer maps": len(opened_mappings(gpu)),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


@functools.cache
def opened_mappings(gpu):
    """From the first call on. They are counted at the back end, where one that its table has lost still shows."""
    opened = []

    def watch(device):
        open_, close = device.open, device.close

        def opening(handle):
            opened.append(base := open_(handle))
            return base

        def closing(base):
            close(base)
            opened.remove(base)

        device.open, device.close = opening, closing

    internals.close_idle_mappings()
    for place in filter(None, [places.HOST, gpu]):
        watch(place.device)
    return opened


def growth(samples):
    """A line for each figure that grew from the first third of the samples to the last. Each has its `calls`."""
    third = max(1, len(samples) // 3)

    def change(name):
        early, late = (statistics.median(each[name] for each in part) for part in (samples[:third], samples[-third:]))
        return late - early

    calls = change("calls")
    return [
        f"{name} grew by {change(name):,.0f} in {calls:,.0f} calls"
        for name, (in_all, each_call) in ALLOWED.items()
        if change(name) > in_all + each_call * calls + UNSETTLED.get(name, 0) * (samples[0]["calls"] < 1000)
    ]
