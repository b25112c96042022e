"""Small inputs for the kinds of fault that users of other MPI and GPU libraries have reported.

The large ones are in test_large.py, and those about a job's end in tests/jobs.
"""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import mpicache
import places

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
TOTAL = sum(range(1, SIZE + 1))


@pytest.fixture(params=["default", "staged", "shared", "direct"])
def comm(request, make_comm):
    return mpicache.comm if request.param == "default" else make_comm(request.param)


@pytest.fixture
def reduced(comm, gpu):
    def run(values, op=MPI.SUM):
        result = gpu.put(np.zeros_like(values))
        comm.Allreduce(gpu.put(values), result, op)
        return gpu.get(result)

    return run


def test_mpi_without_cuda_support(reduced):
    assert_array_equal(reduced(np.arange(10, dtype="i4")), np.arange(10) * SIZE)


@pytest.mark.parametrize("count", [16, 1 << 20])
@pytest.mark.parametrize("stream_is_current", [True, False])
def test_producer_still_running(comm, gpu, count, stream_is_current):
    array = gpu.put(np.zeros(count, "f4"))
    stream = gpu.fill_slowly(array, np.full(count, RANK + 1, "f4"))
    if stream_is_current:
        with stream:
            comm.Allreduce(MPI.IN_PLACE, array)
    else:
        comm.Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(gpu.get(array), TOTAL)


@pytest.mark.parametrize("count", [16, 1 << 20])
def test_producer_still_running_when_only_its_stream_is_waited_for(make_comm, gpu, count):
    comm = make_comm(sync_device=False)
    array = gpu.put(np.zeros(count, "f4"))
    stream = gpu.fill_slowly(array, np.full(count, RANK + 1, "f4"))
    with stream:
        comm.Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(gpu.get(array), TOTAL)


def test_earlier_work_on_the_destination_does_not_overwrite_the_result(comm, gpu):
    array = gpu.put(np.zeros(1 << 18, "f4"))
    stream = gpu.fill_slowly(array, np.full(1 << 18, RANK + 1, "f4"))
    with stream:
        comm.Bcast(array)
        assert_array_equal(gpu.get(array), 1)


def test_shared_gpu(reduced):
    assert_array_equal(reduced(np.full(1000, RANK + 1)), TOTAL)


def test_half_types(reduced):
    assert_array_equal(reduced(np.full((4, 4), RANK + 1, "f2")), np.full((4, 4), TOTAL, "f2"), strict=True)


def test_bool(reduced, comm, gpu):
    assert reduced(np.array([RANK == 1, False]), MPI.LOR).tolist() == [SIZE > 1, False]
    flag = gpu.put(np.array(RANK == 0))
    comm.Bcast(flag)
    assert gpu.get(flag).item() is True


def test_complex(reduced):
    values = np.array([1j], "c8")
    assert reduced(values) == 1j * SIZE
    assert reduced(values, MPI.PROD) == 1j**SIZE
    with pytest.raises(MPI.Exception):
        reduced(values, MPI.MAX)


@pytest.mark.parametrize("count", [1, 8, 1 << 20])
def test_overflow_wraps(reduced, count):
    assert_array_equal(reduced(np.full(count, 16384, "i2")), [0, 16384, -32768, -16384][SIZE % 4])


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("tiles", [1, 50_000])
@pytest.mark.parametrize("op", [MPI.MAX, MPI.MIN], ids=["MAX", "MIN"])
def test_nan_wins(reduced, tiles, op):
    for dtype in ("f2", "f4", "f8"):
        values = np.array([1, np.nan] if RANK % 2 else [np.nan, 1], dtype)
        assert np.isnan(reduced(np.tile(values, tiles), op)).all()


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_empty(reduced, comm, gpu, dtype):
    assert reduced(np.zeros((0, 3), dtype)).shape == (0, 3)
    comm.Bcast((gpu if RANK else places.HOST).put(np.zeros((0, 3), dtype)))
    assert reduced(np.ones(1, dtype)) == SIZE


def test_slice_of_a_pooled_block(comm, gpu):
    expected = np.arange(4096, dtype="f4")
    array = gpu.put(expected)
    comm.Allreduce(MPI.IN_PLACE, array[3:1002])
    expected[3:1002] *= SIZE
    assert_array_equal(gpu.get(array), expected)


def test_strided_view(comm, gpu):
    array = gpu.put(np.ones(8))
    with pytest.raises(BufferError, match="not contiguous"):
        comm.Allreduce(MPI.IN_PLACE, array[::2])
    assert_array_equal(gpu.get(array), 1)


def test_fortran_order(reduced):
    values = np.asfortranarray(np.arange(6).reshape(2, 3))
    assert_array_equal(reduced(values), values * SIZE)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("kind", ["async", "managed"])
def test_memory_that_cannot_be_exported(gpu, takes, kind):
    array = gpu.put(np.ones(1 << 20, "f4"), kind)
    with takes("shared", node_fallback="cannot export"):
        mpicache.comm.Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(gpu.get(array), SIZE)


@pytest.mark.mpi(min_size=2)
def test_a_nonblocking_call_does_not_block(comm, gpu):
    array, token = gpu.put(np.ones(1 << 12)), gpu.put(np.zeros(1 << 16))
    if RANK == 1:
        comm.Recv(token, 0)
    request = comm.Iallreduce(MPI.IN_PLACE, array)
    if RANK == 0:
        comm.Send(token, 1)
    request.Wait()
    assert_array_equal(gpu.get(array), SIZE)


def test_halo_exchange(gpu):
    comm, left, right = mpicache.comm, (RANK - 1) % SIZE, (RANK + 1) % SIZE
    send, recv = gpu.put(np.full(1 << 20, RANK + 1.0)), gpu.put(np.zeros(1 << 20))
    MPI.Request.Waitall([comm.Irecv(recv, left, 7), comm.Isend(send, right, 7)], statuses := [])
    assert_array_equal(gpu.get(recv), left + 1)
    assert (statuses[0].source, statuses[0].tag, statuses[0].Get_count(MPI.DOUBLE)) == (left, 7, 1 << 20)


@pytest.mark.skipif(SIZE != 2, reason="written for two ranks")
def test_a_rank_sends_nothing(comm, gpu):
    recv = gpu.put(np.zeros(3))
    comm.Allgatherv(gpu.put(np.array([4.0, 5, 6])[: 3 * RANK]), [recv, [0, 3]])
    assert_array_equal(gpu.get(recv), [4, 5, 6])


def test_gaps(comm, gpu):
    recv = gpu.put(np.full(3 * SIZE, -1))
    comm.Gatherv(gpu.put(np.full(2, RANK)), [recv, (2, 3)])
    assert_array_equal(gpu.get(recv), -1 if RANK else [value for rank in range(SIZE) for value in (rank, rank, -1)])


def test_reduce_scatter_block_in_place(comm, gpu):
    array = gpu.put(np.arange(4.0 * SIZE))
    comm.Reduce_scatter_block(MPI.IN_PLACE, array)
    assert_array_equal(gpu.get(array)[:4], SIZE * np.arange(4 * RANK, 4 * RANK + 4))
