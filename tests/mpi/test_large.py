"""Gigabytes, on two ranks. One of these watches the GPU's free memory, so nothing else may be using it."""

import numpy as np
import pytest
from mpi4py import MPI

import mpicache
import places

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
MIB = 1 << 20

pytestmark = pytest.mark.skipif(SIZE != 2, reason="sized for two ranks")


@pytest.fixture(autouse=True)
def _release(gpu):
    yield
    gpu.release_memory()


def peak(comm):
    return max(pool["peak_bytes"] for pool in comm.pools.stats().values())


@pytest.mark.slow
@pytest.mark.parametrize("way", ["gpu-direct", "gpu-shared", "gpu-staged", "host-shared", "host-native"])
def test_past_32_bit_counts(make_comm, gpu, takes, way):
    layout, transport = way.split("-")
    place, comm = gpu if layout == "gpu" else places.HOST, make_comm(transport, segment_size=16 * MIB)
    for run, expected in (
        (lambda array: comm.Bcast(array, root=1), [2, 2, 9, 0, 2]),
        (lambda array: comm.Allreduce(MPI.IN_PLACE, array, MPI.MAX), [2, 2, 9, 9, 2]),
    ):
        values = np.zeros((1 << 31) + 8, "u1")
        values[[0, 1 << 30, -1]] = RANK + 1
        values[-2 - RANK] = 9
        array = place.put(values) if layout == "gpu" else values
        with takes("staged", "2 GiB") if transport == "native" else takes(transport):
            run(array)
        assert [*place.get(array[:1]), *place.get(array[1 << 30 :][:1]), *place.get(array[-3:])] == expected
        del array
    assert peak(comm) <= 40 * MIB


@pytest.mark.slow
def test_pinned_memory_stays_under_the_limit(make_comm, gpu, takes):
    comm = make_comm("staged", limit=64 * MIB)
    for nbytes in (MIB, 5 * MIB, 64 * MIB + 4, 1024 * MIB + 4):
        array = gpu.put(np.full(nbytes // 4, RANK + 1, "f4"))
        with takes("staged"):
            comm.Allreduce(MPI.IN_PLACE, array)
        assert (gpu.get(array) == 3).all()
    assert 0 < peak(comm) <= 64 * MIB


def test_mappings_do_not_drain_the_gpu(make_comm, gpu, takes):
    """On the fake GPU the mappings are counted, so small arrays will do."""
    comm, readings = make_comm(), []
    for _ in range(200):
        if places.REAL_GPU:
            with gpu.cupy.cuda.using_allocator(None):
                array = gpu.cupy.full(80 * MIB, RANK + 1, "u1")
        else:
            array = gpu.put(np.full(MIB, RANK + 1, "u1"))
        with takes("direct"):
            comm.Bcast(array)
        assert gpu.get(array[-1:]) == 1
        del array
        comm.Barrier()
        readings.append(-gpu.cupy.cuda.Device().mem_info[0] / (80 * MIB) if places.REAL_GPU else len(gpu.device.mapped))
        comm.Barrier()
    assert max(readings[10:]) - min(readings[10:]) < 0.5


@pytest.mark.skipif(not places.REAL_GPU, reason="test_objects.py reaches the same code with a lower limit")
@pytest.mark.parametrize("name", ["bcast", "gather", "allreduce"])
def test_lowercase_calls_past_2_gib(gpu, name):
    array = gpu.cupy.full(900_000_000, RANK + 1, "f4")
    result = getattr(mpicache.comm, name)(array if name == "allreduce" else {"x": array})
    arrays = {"bcast": lambda: [result["x"]], "gather": lambda: [each["x"] for each in result or []]}
    found = [(type(each), each.size, int(each.min()), int(each.max())) for each in arrays.get(name, lambda: [result])()]
    values = {"bcast": [1], "gather": [] if RANK else [1, 2], "allreduce": [3]}[name]
    assert found == [(type(array), array.size, value, value) for value in values]
