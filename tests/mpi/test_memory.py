"""Scratch and mappings over the life of a communicator."""

import contextlib
import itertools
import threading
import time
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import places

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
MIB = 1 << 20

pytestmark = pytest.mark.mpi(min_size=2)


def total(comm, figure):
    return sum(pool[figure] for pool in comm.pools.stats().values())


def sum_ones(comm, place, count):
    array = place.put(np.ones(count, "f4"))
    comm.Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(place.get(array), SIZE)
    return array


def test_nothing_is_allocated_after_warm_up(route):
    misses = []
    for _ in range(3):
        for count in (10, 1000, 10_000):
            sum_ones(route.comm, route.place, count)
        misses.append(total(route.comm, "misses"))
    assert misses[0] == misses[-1]
    assert total(route.comm, "live_bytes") == 0


@pytest.mark.one_node
def test_scratch_is_bounded_by_the_segment_size(route):
    send, recv = (route.place.put(np.ones(100_000, "f4")) for _ in range(2))
    route.comm.Allreduce(send, recv)
    segments = {"native": 0, "direct": 0, "shared": 1, "staged": 4}[route.transport]
    assert total(route.comm, "peak_bytes") <= segments * 8192


def test_communicators_share_one_cache(gpu):
    first, second = mpicache.comm.Dup(), mpicache.comm.Dup()
    first.Reduce(gpu.put(np.ones(100)), np.zeros(100))
    before = mpicache.stats()["pools"]["pinned"]
    second.Reduce(gpu.put(np.ones(100)), np.zeros(100))
    after = mpicache.stats()["pools"]["pinned"]
    assert (after["hits"], after["misses"]) == (before["hits"] + 1, before["misses"])
    first.Free()
    second.Free()


@pytest.mark.parametrize("setting", ["max_cache_size", "max_idle_size"])
@pytest.mark.parametrize("way", ["gpu-shared", "gpu-staged", "host-shared"])
def test_with_caching_off_nothing_outlives_a_call(make_comm, gpu, takes, way, setting):
    layout, transport = way.split("-")
    comm = make_comm(transport, **{setting: 0})
    for _ in range(3):
        with takes(transport):
            sum_ones(comm, gpu if layout == "gpu" else places.HOST, 100_000)
        assert total(comm, "live_bytes") == total(comm, "cached_bytes") == internals.open_mappings(comm) == 0


@pytest.mark.parametrize("emptier", {0, SIZE - 1})
def test_empty_cache_on_one_rank_between_calls(route, takes, emptier):
    array = route.place.put(np.ones(5000, "f4"))
    for _ in range(3):
        with takes(route.transport):
            route.comm.Allreduce(MPI.IN_PLACE, array)
        if emptier == RANK:
            mpicache.empty_cache()
            route.comm.pools.empty()
            assert internals.open_mappings(route.comm) == 0
    assert_array_equal(route.place.get(array), SIZE**3)


@pytest.mark.one_node
def test_device_scratch_is_freed_only_after_peers_have_closed_it(make_comm, gpu):
    comm = make_comm("shared")
    sum_ones(comm, gpu, MIB // 4)
    comm.pools.empty()
    assert total(comm, "cached_bytes") == (MIB if RANK else 0)
    sum_ones(comm, gpu, 1024)
    assert total(comm, "cached_bytes") == (4096 if RANK else 0)


@pytest.mark.one_node
def test_a_later_call_unmaps_a_freed_array_and_no_other(make_comm, gpu, takes, monkeypatch):
    comm = make_comm("direct")
    gpu.release_memory()
    kept, dropped = sum_ones(comm, gpu, MIB), sum_ones(comm, gpu, 2 * MIB)
    assert internals.open_mappings(comm) == (0 if RANK else 2 * (SIZE - 1))
    del dropped
    gpu.release_memory()
    time.sleep(0.2)
    monkeypatch.setattr(gpu.device, "open", opened := mock.Mock(wraps=gpu.device.open))
    with takes("direct"):
        comm.Allreduce(MPI.IN_PLACE, kept)
    assert not opened.called
    assert internals.open_mappings(comm) == (0 if RANK else SIZE - 1)
    assert_array_equal(gpu.get(kept), SIZE**2)


@pytest.mark.parametrize("fused", [False, True])
def test_a_new_array_at_an_old_address(make_comm, gpu, takes, monkeypatch, fused):
    """Only the allocation's identity tells its call from the last, whose plan points into freed memory."""
    internals.never_sweep_by_the_clock(monkeypatch)
    # The fake GPU's addresses are the kernel's, which is slower to reuse ranges of a huge page or more.
    comm, count, addresses = make_comm("direct"), MIB if places.REAL_GPU else 5000, []
    for turn in range(1, 9):
        gpu.release_memory()
        array = gpu.put(np.full(count, turn, "f4"))
        addresses.append(gpu.address(array))
        # The first call may bring news of the freed array, and no plan is kept from such a call.
        for calls in 1, 2, 3:
            with takes("direct"):
                comm.Allreduce_many([array]) if fused else comm.Allreduce(MPI.IN_PLACE, array)
            assert_array_equal(gpu.get(array), turn * SIZE**calls)
        del array
    everyones = zip(*MPI.COMM_WORLD.allgather(addresses), strict=True)
    assert any(old == new for old, new in itertools.pairwise(everyones)), "no turn had every rank's old address"


def test_mappings_are_bounded(make_comm, gpu, takes):
    comm = make_comm("direct", max_mapped_size=0)
    array = gpu.put(np.ones(1000, "f4"))
    for _ in range(3):
        with takes("direct"):
            comm.Allreduce(MPI.IN_PLACE, array)
        assert internals.open_mappings(comm) == 0
    assert_array_equal(gpu.get(array), SIZE**3)


@pytest.mark.skipif(MPI.Query_thread() < MPI.THREAD_MULTIPLE, reason="the MPI library is not thread-safe")
def test_threads_on_different_communicators(gpu):
    """The fake GPU's streams are for one thread."""
    place = gpu if places.REAL_GPU else places.HOST
    comms, finished = [mpicache.comm.Dup() for _ in range(2)], []

    def work(comm):
        for count in (10, 300_000, 700_000) * 3:
            sum_ones(comm, place, count)
            mpicache.empty_cache()
        finished.append(comm)

    threads = [threading.Thread(target=work, args=[comm]) for comm in comms]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(finished) == 2
    for comm in comms:
        comm.Free()


@pytest.mark.one_node
@pytest.mark.parametrize("memory", ["device", "host"])
def test_arrays_from_the_cache_are_mapped_once_and_leave_no_stale_mapping(make_comm, gpu, takes, monkeypatch, memory):
    comm, place, opened = make_comm(), gpu if memory == "device" else places.HOST, []
    device, open_ = place.device, place.device.open
    monkeypatch.setattr(device, "open", lambda handle: opened.append(handle) or open_(handle))
    mpicache.empty_cache()
    for step in range(5):
        array = mpicache.empty(MIB - step, "f4", memory)
        gpu.fill(array, step) if memory == "device" else array.fill(step)
        with takes("direct"):
            comm.Allreduce(MPI.IN_PLACE, array)
        assert_array_equal(place.get(array), step * SIZE)
        del array
    assert len(opened) == (SIZE - 1) * (RANK == 0 or memory == "host")
    # Not empty_cache(), which would close this rank's mappings itself.
    internals.default_cache().empty()
    comm.Bcast(np.ones(MIB))
    assert not internals.open_mappings(comm)


def test_a_host_array_from_the_cache_may_meet_an_ordinary_one(planned_comm, takes):
    comm = planned_comm()
    for cached_on in (range(SIZE), [0], [], range(SIZE)):
        array = (places.HOST_CACHE if RANK in cached_on else places.HOST).put(np.ones(MIB, "f4"))
        with takes("direct" if len(cached_on) == SIZE else "shared"):
            comm.Allreduce(MPI.IN_PLACE, array[7:])
        assert_array_equal(array[6:8], [1, SIZE])


@pytest.mark.parametrize("kind", ["cached", "workspace", "managed", "spilled"])
@pytest.mark.parametrize("count", [8, 20_000, 3 * MIB // 2])
def test_collectives_take_every_kind_of_array(make_comm, gpu, monkeypatch, kind, count):
    comm = make_comm()
    if kind == "spilled":
        internals.set_default_cache(monkeypatch, internals.new_cache(limit=0, spill="pinned"))
    make = {"workspace": mpicache.workspace().empty, "managed": lambda *a: mpicache.empty(*a, "managed")}
    with contextlib.closing(mpicache.cached()) as scope, scope:
        # The first leaves the others across two of a workspace's mappings.
        _, array, gathered = (make.get(kind, gpu.empty)(n, "f4") for n in (MIB // 2 - 64, count, count * SIZE))
    gpu.fill(array, RANK + 1)
    comm.Allgather(array, gathered)
    comm.Iallreduce(MPI.IN_PLACE, array).Wait()
    comm.Allreduce_many([array[::2]])
    comm.Sendrecv_replace(array, (RANK + 1) % SIZE)
    assert_array_equal(gpu.get(gathered)[::count], np.arange(SIZE) + 1)
    assert_array_equal(gpu.get(array)[-2:], np.array([SIZE, 1]) * sum(range(SIZE + 1)))
    del _, array, gathered
    mpicache.empty_cache()


def test_arrays_of_a_scope_take_direct(make_comm, gpu, takes):
    with contextlib.closing(mpicache.cached()) as scope, scope:
        array = gpu.empty(MIB, "f4")
    gpu.fill(array, 1)
    with takes("direct"):
        make_comm().Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(gpu.get(array), SIZE)
