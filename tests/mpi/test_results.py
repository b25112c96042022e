"""Right answers from each transport."""

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import oracle
import places

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


def inputs(count, dtype, seed=0):
    return [oracle.values(rank, count, dtype, seed) for rank in range(SIZE)]


def allreduce(route, values, op=MPI.SUM):
    result = route.place.put(np.zeros_like(values))
    route.comm.Allreduce(route.place.put(values), result, op)
    return route.place.get(result)


def in_float32(route, takes):
    """The library cannot be left alone with half types."""
    return takes("staged", "can carry") if route.transport == "native" else takes(route.transport)


def test_every_op_on_every_type(route, takes):
    for op, dtype in oracle.PAIRS:
        data = inputs(1031, dtype)
        with in_float32(route, takes) if dtype in oracle.HALVES else takes(route.transport):
            result = allreduce(route, data[RANK], getattr(MPI, op))
        assert_array_equal(result, oracle.combined(op, data), f"{op} {dtype}", strict=True)


@pytest.mark.parametrize("count", [1, 67])
def test_every_op_on_every_type_in_small_mixed_messages(make_comm, gpu, count):
    """Host ranks go straight to the library, and must meet the others there."""
    comm, place = make_comm(), gpu if RANK == 1 else places.HOST
    for op, dtype in oracle.PAIRS:
        data = inputs(count, dtype)
        result = place.put(data[RANK])
        comm.Allreduce(MPI.IN_PLACE, result, getattr(MPI, op))
        assert_array_equal(place.get(result), oracle.combined(op, data), f"{op} {dtype}", strict=True)


@pytest.mark.parametrize("in_place", [False, True])
def test_reductions_at_sizes_around_the_limits(route, takes, in_place):
    comm, place = route.comm, route.place
    for count in (1, 3, 256, 257, 2047, 2048, 2049, 3 * 2048, 7001):
        data, root = inputs(count, "f4", count), count % SIZE
        for method, keywords in (("Allreduce", {}), ("Reduce", {"root": root})):
            receives = method == "Allreduce" or root == RANK
            send, recv = place.put(data[RANK]), place.put(np.full(count, -99, "f4"))
            if in_place and receives:
                send, recv = MPI.IN_PLACE, send
            with takes(route.transport):
                getattr(comm, method)(sendbuf=send, recvbuf=recv, op=MPI.SUM, **keywords)
            assert_array_equal(place.get(recv), oracle.combined("SUM", data) if receives else -99)
            if send is not MPI.IN_PLACE:
                assert_array_equal(place.get(send), data[RANK])


def test_bcast_from_every_root(route, takes):
    for root in range(SIZE):
        for count in (1, 2, 5, 7, 13, 1024, 1025, 8191, 8192, 8193, 30001):
            data = inputs(count, "u1", count)
            array = route.place.put(data[RANK])
            with takes(route.transport):
                route.comm.Bcast(buf=array, root=root)
            assert_array_equal(route.place.get(array), data[root])


def test_bcast_of_every_type(route, takes):
    for dtype in [*oracle.INTEGERS, *oracle.FLOATS, *oracle.COMPLEX, "?"]:
        for count in (3, 5000):
            data = inputs(count, dtype)
            array = route.place.put(data[RANK])
            with takes(route.transport):
                route.comm.Bcast(array)
            assert_array_equal(route.place.get(array), data[0], strict=True)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "c8"])
@pytest.mark.parametrize("same_offset", [True, False])
def test_slices_leave_their_neighbours_alone(route, takes, dtype, same_offset):
    starts = [3 if same_offset else 3 + rank for rank in range(SIZE)]
    data, start = inputs(4096, dtype), starts[RANK]
    parts = [whole[first : first + 999] for whole, first in zip(data, starts, strict=True)]
    for method, arguments, part in (
        ("Allreduce", [MPI.IN_PLACE], oracle.combined("SUM", parts)),
        ("Bcast", [], parts[0]),
    ):
        array, expected = route.place.put(data[RANK]), data[RANK].copy()
        expected[start : start + 999] = part
        with in_float32(route, takes) if (dtype, method) == ("f2", "Allreduce") else takes(route.transport):
            getattr(route.comm, method)(*arguments, array[start : start + 999])
        assert_array_equal(route.place.get(array), expected)


def test_a_plan_is_not_reused_for_another_op_type_root_or_count(route):
    comm, place = route.comm, route.place
    data = inputs(3000, "i4")
    send, recv = place.put(data[RANK]), place.put(data[RANK])
    for _ in range(2):
        for op, datatype, dtype, count, root in (
            ("SUM", MPI.INT, "i4", 2000, 0),
            ("MAX", MPI.INT, "i4", 2000, 0),
            ("MAX", MPI.UNSIGNED, "u4", 2000, 0),
            ("MAX", MPI.UNSIGNED, "u4", 3000, 0),
            ("MAX", MPI.UNSIGNED, "u4", 3000, SIZE - 1),
        ):
            comm.Reduce([send, count, datatype], [recv, count, datatype], getattr(MPI, op), root)
            if root == RANK:
                expected = oracle.combined(op, [each.view(dtype)[:count] for each in data])
                assert_array_equal(place.get(recv).view(dtype)[:count], expected)


@pytest.mark.parametrize("count", [100, 9000])
def test_all_ranks_get_the_same_bits(route, count):
    random = np.random.default_rng(RANK)
    values = (random.normal(size=count) * 10.0 ** random.integers(-6, 6, count)).astype("f4")
    zeros = np.where(random.random(count) < 0.5, 0.0, -0.0).astype("f4")
    for data, op in ((values, MPI.SUM), (zeros, MPI.MAX), (zeros, MPI.MIN)):
        assert len(set(MPI.COMM_WORLD.allgather(allreduce(route, data, op).tobytes()))) == 1


@pytest.mark.parametrize("count", [4, 9000])
def test_half_types_accumulate_in_float32(route, count):
    """In float16, 2048 + 1 is 2048, and 60000 + 60000 is infinite."""
    terms = np.array([[2048, 60000], [1, 60000], [1, -60000], *[[2, 0]] * SIZE], "f2")[:SIZE]
    expected = oracle.combined("SUM", list(terms))
    assert_array_equal(allreduce(route, np.tile(terms[RANK], count)), np.tile(expected, count), strict=True)


@pytest.mark.parametrize("dtype", oracle.FLOATS)
def test_subnormal_numbers_survive(route, dtype):
    tiny = ml_dtypes.finfo(dtype).smallest_subnormal
    assert_array_equal(allreduce(route, np.full(3000, tiny, dtype)), tiny * SIZE)


@pytest.mark.parametrize("dtype", ["g", "G"])
def test_long_double_on_the_host(make_comm, takes, dtype):
    data = inputs(3000, dtype)
    array = data[RANK].copy()
    with takes("shared"):
        make_comm("shared").Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(array, oracle.combined("SUM", data))


@pytest.mark.parametrize("count", [2, 5000])
def test_a_user_op_goes_through_the_host_in_rank_order(route, count):
    def append_digit(left, right, datatype):
        left, right = np.frombuffer(left, "i8"), np.frombuffer(right, "i8")
        right += left * 10 ** np.char.str_len(right.astype(str))

    op = MPI.Op.Create(append_digit, commute=False)
    result = allreduce(route, np.full(count, RANK % 4 + 1, "i8"), op)
    op.Free()
    assert_array_equal(result, int(("1234" * 4)[:SIZE]))


@pytest.mark.parametrize("count", [2, 3000])
@pytest.mark.parametrize(("datatype", "value"), [(MPI.TWOINT, "i4"), (MPI.DOUBLE_INT, "f8")], ids=["2int", "double"])
def test_maxloc_and_minloc(route, count, datatype, value):
    table = np.array([oracle.values(rank, count, "f8") for rank in range(SIZE)])
    pairs = np.zeros(count, np.dtype([("value", value), ("rank", "i4")], align=True))
    pairs["value"], pairs["rank"] = table[RANK], RANK
    for op, best, where in ((MPI.MAXLOC, np.max, np.argmax), (MPI.MINLOC, np.min, np.argmin)):
        send, recv = route.place.put(pairs.view("u1")), route.place.put(np.zeros(pairs.nbytes, "u1"))
        route.comm.Allreduce([send, datatype], [recv, datatype], op)
        result = route.place.get(recv).view(pairs.dtype)
        assert_array_equal(result["value"], best(table, axis=0))
        assert_array_equal(result["rank"], where(table, axis=0))


@pytest.mark.parametrize("count", [5, 5000])
@pytest.mark.parametrize("root", {0, SIZE - 1})
def test_bcast_with_a_derived_type_on_one_rank_keeps_the_gaps(route, count, root):
    every_other = MPI.INT.Create_vector(count, 1, 2).Commit()
    data = inputs(2 * count, "i4")
    array, expected = route.place.put(data[RANK]), data[RANK].copy()
    where = [slice(0, None, 2), *[slice(count)] * SIZE]
    expected[where[RANK]] = data[root][where[root]]
    route.comm.Bcast([array, 1, every_other] if RANK == 0 else [array, count, MPI.INT], root)
    every_other.Free()
    assert_array_equal(route.place.get(array), expected)


@pytest.mark.parametrize("count", [10, 300_000])
@pytest.mark.parametrize("send_on_gpu", [True, False])
def test_a_rank_with_one_buffer_on_each_side(make_comm, gpu, takes, count, send_on_gpu):
    source, target = (gpu, places.HOST) if send_on_gpu else (places.HOST, gpu)
    data, result = inputs(count, "f8"), target.put(np.zeros(count))
    with takes("staged"):
        make_comm().Allreduce(source.put(data[RANK]), result)
    assert_array_equal(target.get(result), oracle.combined("SUM", data))


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_with_the_default_choice_of_transport(make_comm, gpu, seed):
    comm = make_comm(eager_limit=512, shared_threshold=8192, host_shared_threshold=8192, segment_size=16384)
    random = np.random.default_rng(seed)
    for step in range(40):
        op, dtype = oracle.PAIRS[random.integers(len(oracle.PAIRS))]
        method, root = random.choice(["Allreduce", "Reduce", "Bcast"]), int(random.integers(SIZE))
        data = inputs(int(2 ** random.uniform(0, 14)), dtype, step)
        place = gpu if random.random(SIZE)[RANK] < random.choice([0, 0.5, 1, 1]) else places.HOST
        send, recv = place.put(data[RANK]), place.put(data[RANK])
        expected = oracle.combined(op, data)
        if method == "Bcast":
            comm.Bcast(recv, root)
            expected = data[root]
        elif method == "Reduce":
            comm.Reduce(send, recv, getattr(MPI, op), root)
            expected = expected if root == RANK else data[RANK]
        else:
            comm.Allreduce(send, recv, getattr(MPI, op))
        assert_array_equal(place.get(recv), expected, f"step {step}: {method} {op} {dtype}")
