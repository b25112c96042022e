"""The ops and types that MPI libraries get wrong, on their extreme values, in every form that the library runs."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import oracle
import places

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
PAIRS = [(op, dtype) for op in ("MAX", "MIN") for dtype in ("u1", "u2", "u4", "u8", *oracle.FLOATS, "g")]
PAIRS += [("SUM", dtype) for dtype in ("i1", "u1", "i2", "u2")]


def extremes(rank, dtype):
    """Any two meet on ranks 0 and 1. The count divides by the number of ranks."""
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        values = np.array([limits.min, 0, 1, limits.max // 2, limits.max // 2 + 1, limits.max], dtype)
    else:
        limits = ml_dtypes.finfo(dtype)
        values = np.array([0, limits.smallest_subnormal, 1, limits.max, np.inf, np.nan], dtype)
        values = np.concatenate([values, -values])
    each = np.repeat(values, len(values)) if rank % 2 else np.tile(values, len(values))
    return np.tile(np.roll(each, rank // 2), SIZE)


def as_numpy(array):
    return array.astype("f4") if array.dtype.name == "bfloat16" else array


@pytest.mark.parametrize("form", ["blocking", "nonblocking", "persistent"])
@pytest.mark.parametrize("way", ["small", "mixed", "native", "staged"])
def test_extreme_values(make_comm, gpu, way, form):
    large = {"transport": way, "eager_limit": 0, "segment_size": 4096}
    comm = make_comm(**{"eager_limit": 1 << 16} if way in ("small", "mixed") else large)
    for number, (op, dtype) in enumerate(PAIRS):
        place = gpu if way == "mixed" and RANK == 1 and dtype != "g" else places.HOST
        inputs = [extremes(rank, dtype) for rank in range(SIZE)]
        total, share = oracle.combined(op, inputs), len(inputs[0]) // SIZE
        for method, more, expected in (
            ("Allreduce", [], total),
            ("Reduce", [SIZE - 1], total if RANK == SIZE - 1 else inputs[RANK]),
            ("Scan", [], oracle.combined(op, inputs[: RANK + 1])),
            ("Reduce_scatter_block", [], total[RANK * share :][:share]),
        ):
            in_place = number % 2 and method != "Reduce"
            send, recv = place.put(inputs[RANK]), place.put(inputs[RANK][: None if in_place else len(expected)])
            name = {"blocking": method, "nonblocking": f"I{method.lower()}", "persistent": f"{method}_init"}[form]
            if request := getattr(comm, name)(MPI.IN_PLACE if in_place else send, recv, getattr(MPI, op), *more):
                if form == "persistent":
                    request.Start()
                MPI.Request.Waitall([request])
                request.free()
            found = place.get(recv)[: len(expected)]
            assert_array_equal(as_numpy(found), as_numpy(expected), f"{name} {op} {dtype}", strict=True)
            assert place.get(send).tobytes() == inputs[RANK].tobytes() or dtype == "g"


@pytest.mark.parametrize("way", ["native", "staged", "mixed"])
def test_a_large_array_with_one_extreme_value_on_one_rank(make_comm, gpu, way):
    """Large ones are encoded only if some rank finds that its values need it."""
    comm = make_comm(eager_limit=1 << 20) if way == "mixed" else make_comm(way, eager_limit=0, segment_size=1 << 16)
    place = gpu if way == "mixed" and RANK == 0 else places.HOST
    for op, dtype, extreme in [
        *(("MAX", "f4", value) for value in (np.nan, -np.nan, -0.0, 5)),
        *(("MIN", "f8", value) for value in (np.nan, -0.0, -5)),
        *(("MAX", "u4", value) for value in (1 << 31, 5)),
        *(("SUM", "i1", value) for value in (127, -128, 5)),
        ("SUM", "u2", 65535),
    ]:
        inputs = [np.full(40_000 * SIZE, (op == "SUM") * (-1 if extreme < 0 else 1), dtype) for _ in range(SIZE)]
        inputs[-1][-100] = extreme
        comm.Allreduce(MPI.IN_PLACE, array := place.put(inputs[RANK]), getattr(MPI, op))
        assert_array_equal(place.get(array), expected := oracle.combined(op, inputs))
        assert len(set(comm.allgather(place.get(array)[-100].tobytes()))) == 1
        comm.Reduce_scatter_block(MPI.IN_PLACE, array := place.put(inputs[RANK]), getattr(MPI, op))
        assert_array_equal(place.get(array)[:40_000], expected.reshape(SIZE, -1)[RANK])


@pytest.mark.one_node
@pytest.mark.parametrize(("op", "dtype"), [("MAX", "f4"), ("MIN", "u4"), ("SUM", "i1")])
def test_a_large_array_of_ordinary_values_is_not_copied_for_encoding(make_comm, op, dtype):
    comm, array = make_comm("native", eager_limit=0), np.ones(1 << 20, dtype)
    comm.Allreduce(MPI.IN_PLACE, np.ones(1))
    tracemalloc.start()
    try:
        comm.Allreduce(MPI.IN_PLACE, array, getattr(MPI, op))
        assert tracemalloc.get_traced_memory()[1] < array.nbytes // 2
    finally:
        tracemalloc.stop()
    assert_array_equal(array, SIZE if op == "SUM" else 1)


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.parametrize("op", ["MAX", "MIN"])
def test_a_single_float_meets_the_same_fate_as_many(make_comm, op, dtype):
    comm, values = make_comm(), extremes(RANK, dtype)
    comm.Allreduce(values, together := np.empty_like(values), getattr(MPI, op))
    for index in range(len(values) // SIZE):
        comm.Allreduce(MPI.IN_PLACE, one := values[index : index + 1], getattr(MPI, op))
        assert one.tobytes() == together[index].tobytes()


@pytest.mark.parametrize("method", ["Allreduce", "Reduce"])
def test_small_arrays_that_mpi4py_refuses_are_refused_with_an_op_that_encodes(make_comm, method):
    call = getattr(make_comm().Split(RANK), method)
    fixed = np.ones(4)
    fixed.flags.writeable = False
    for send, recv in (np.ones(4), np.ones(5)), (np.ones(4), np.ones(4, "f4")), (np.ones(4), fixed):
        with pytest.raises((ValueError, BufferError)):
            call(send, recv, MPI.MAX)
    with pytest.raises((ValueError, BufferError)):
        call(np.ones(8)[::2], np.ones(4), MPI.MAX)
    call(np.array(-2.0), scalar := np.array(0.0), MPI.MAX)
    call(np.asfortranarray(np.arange(6.0).reshape(2, 3)), flat := np.zeros((2, 3)), MPI.MAX)
    assert scalar == -2 and flat.ravel().tolist() == [0, 3, 1, 4, 2, 5]
    call.__self__.Free()
