"""Bcast_many, Allreduce_many and Bcast_sharded."""

import contextlib
import math
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import layouts
import mpicache
import oracle
import places

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LAST = SIZE - 1
KIB = 1024
several_ranks = pytest.mark.mpi(min_size=2)
GROUPINGS = {
    1: [[[0]]],
    2: [[[1, 0]], [[0], [1]], [[1]]],
    3: [[[1, 2]], [[2], [0, 1]]],
    4: [[[0, 1], [3, 2]], [[1, 2, 3]]],
}


class Carved:
    """A view with random strides, and the array around it, which must not change."""

    def __init__(self, place, values, random):
        outer, self.cut = layouts.carving(random, values.shape)
        self.place, self.background = place, np.ones(outer, values.dtype)
        self.cut(self.background)[...] = values
        self.whole = place.put(self.background)
        self.array = self.cut(self.whole)

    def check(self, expected):
        self.cut(self.background)[...] = expected
        assert_array_equal(self.place.get(self.whole), self.background)


def values(rank, shape, dtype):
    return oracle.values(rank, math.prod(shape), dtype).reshape(shape)


def random_list(seed, dtypes, most=6000):
    random = np.random.default_rng(seed)
    return [(layouts.shape(random, most), np.dtype(random.choice(dtypes))) for _ in range(12)]


@pytest.fixture(
    params=["host", "host-staged", "cache", "gpu", "gpu-shared", "gpu-staged", "mixed", "random", "nodes"]
    + ([] if places.REAL_GPU else ["gpus", "gpus-shared"])
)
def setting(request, make_comm):
    """A communicator with small buckets, and a function that says where the next array goes."""
    layout, _, transport = request.param.partition("-")
    gpu, random = places.gpu(), np.random.default_rng(RANK)
    choices = {
        "host": lambda: [places.HOST],
        "cache": lambda: [places.HOST_CACHE],
        "mixed": lambda: [gpu if RANK % 2 else places.HOST],
        "random": lambda: [places.HOST, places.HOST_CACHE, gpu, gpu, places.OfKind(gpu, "async")],
        "gpus": lambda: [places.gpu(0 if RANK in (1, 2) else 1)],
    }.get(layout, lambda: [gpu])()
    sizes = {"bucket_size": 16 * KIB, "segment_size": 64 * KIB, "shared_threshold": 4 * KIB}
    comm = make_comm(transport, node_size=2 * (layout == "nodes"), **sizes)
    return comm, lambda: choices[random.integers(len(choices))]


@pytest.mark.parametrize("level", [0, 1])
def test_bcast_of_any_types_shapes_and_strides(setting, level):
    comm, place = setting
    root, kinds = level * LAST, random_list(level, ["?", "u1", "f2", "f4", "i8", "c16"])
    # Strides are the same on all ranks for half of the arrays.
    randoms = [np.random.default_rng([number, RANK * (number % 2)]) for number in range(len(kinds))]
    carved = [Carved(place(), values(RANK, *kind), random) for kind, random in zip(kinds, randoms, strict=True)]
    for _ in range(2):
        comm.Bcast_many([each.array for each in carved], root, memory_level=level)
    for each, kind in zip(carved, kinds, strict=True):
        each.check(values(root, *kind))


@pytest.mark.parametrize(("level", "op"), [(0, "SUM"), (1, "MAX")])
def test_allreduce_of_any_types_shapes_and_strides(setting, level, op):
    comm, place = setting
    kinds = random_list(level + 2, ["i1", "f2", "f4", "u8"])
    randoms = [np.random.default_rng([number, RANK * (number % 2)]) for number in range(len(kinds))]
    carved = [Carved(place(), values(RANK, *kind), random) for kind, random in zip(kinds, randoms, strict=True)]
    # Dicts are matched by key, which may be NumPy's.
    arrays = dict(list(enumerate(each.array for each in carved))[:: -1 if RANK % 2 else 1])
    arrays = {np.int64(key) if RANK else key: array for key, array in arrays.items()}
    expected = [[values(rank, *kind) for rank in range(SIZE)] for kind in kinds]
    for _ in range(2):
        comm.Allreduce_many(arrays, getattr(MPI, op), memory_level=level)
        expected = [[oracle.combined(op, each)] * SIZE for each in expected]
    for each, result in zip(carved, expected, strict=True):
        each.check(result[0])


@pytest.mark.parametrize("level", [0, 1])
def test_each_member_gets_its_slice(setting, level):
    comm, place = setting
    for number, groups in enumerate(GROUPINGS.get(SIZE, [[range(rank, rank + 3) for rank in range(1, SIZE - 2, 3)]])):
        root, random = number * level * LAST // 2, np.random.default_rng([RANK, level])
        kinds = random_list(number + 4, ["u1", "f2", "f4", "c16"], 1000)[:8]
        axes = [
            None if not shape or index % 3 == 0 else -(index % len(shape)) for index, (shape, _) in enumerate(kinds)
        ]
        wholes = [values(1, shape, dtype) for shape, dtype in kinds]
        wholes = [
            a if axis is None else np.concatenate([a + i for i in range(6)], axis)
            for a, axis in zip(wholes, axes, strict=True)
        ]
        group = next((list(group) for group in groups if RANK in group), None)
        shards = [
            whole if axis is None else np.split(whole, len(group), axis)[group.index(RANK)]
            for whole, axis in zip(wholes, axes, strict=True)
            if group
        ]
        sends = [Carved(place(), whole, random) for whole in wholes if root == RANK]
        recvs = [Carved(place(), np.zeros_like(shard), random) for shard in shards]
        sendbufs, recvbufs = ([each.array for each in side] or None for side in (sends, recvs))
        comm.Bcast_sharded(sendbufs, recvbufs, groups, axes, root, memory_level=level)
        for each, expected in [*zip(sends, wholes, strict=False), *zip(recvs, shards, strict=True)]:
            each.check(expected)


def test_the_root_may_receive_its_slice_in_place_and_axes_may_be_a_dict(setting):
    comm, place = setting
    place, start = place(), np.arange(SIZE * 8000, dtype="f4").reshape(-1, SIZE * 4)
    weight, bias = place.put(start * (RANK == 0)), place.put(np.full(3, RANK))
    own = np.s_[:, RANK * 4 : RANK * 4 + 4]
    comm.Bcast_sharded({"w": weight, "b": bias}, {"b": bias, "w": weight[own]}, [range(SIZE)], {"w": 1})
    assert_array_equal(place.get(weight)[own], start[own])
    assert_array_equal(place.get(bias), 0)


@pytest.mark.parametrize("method", ["Bcast_many", "Allreduce_many"])
def test_tied_arrays_are_handled_once(setting, method):
    comm, place = setting
    place = place()
    tied, other = place.put(np.full(9000, RANK + 1)), place.put(np.full(9000, RANK + 1))
    getattr(comm, method)([tied, other, tied[:]])
    for array in (tied, other):
        assert_array_equal(place.get(array), 1 if method == "Bcast_many" else sum(range(SIZE + 1)))


@pytest.mark.one_node
@several_ranks
@pytest.mark.parametrize("method", ["Bcast_many", "Allreduce_many"])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_arrays_that_direct_can_reach_are_not_packed(make_comm, gpu, takes, method, on_gpu):
    comm, place = make_comm(), gpu if on_gpu else places.HOST_CACHE
    arrays = [place.put(np.ones((30, 20), dtype, order)) for dtype in ("f2", "i4") for order in "CF"]
    with takes("direct"):
        getattr(comm, method)(arrays)
    assert not any(pool["peak_bytes"] for pool in comm.pools.stats().values())


@several_ranks
@pytest.mark.parametrize("method", ["Bcast_many", "Allreduce_many", "Bcast_sharded"])
@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("bucket", [100 * KIB, 3 * KIB * KIB])
def test_at_level_1_scratch_stays_within_a_bucket(make_comm, gpu, method, on_gpu, bucket):
    comm = make_comm(bucket_size=bucket, shared_threshold=0, **({} if on_gpu else {"node_size": 0}))
    place = places.OfKind(gpu, "async") if on_gpu else places.HOST
    kinds = [(bucket // 2, "f4"), (bucket // 5, "f2"), (bucket // 30, "f8"), (SIZE, "i1")]
    arrays = [place.put(np.full(length, RANK + 1, dtype)) for length, dtype in kinds]
    more = (arrays, [range(SIZE - 1), [LAST]]) if method == "Bcast_sharded" else ()
    misses = []
    for _ in range(2):
        getattr(comm, method)(arrays, *more)
        pool = comm.pools.stats().get("device:0" if on_gpu else "host", {})
        misses.append(pool.get("misses") if RANK < LAST > 1 or not more else 0)
    assert misses[0] == misses[1]
    assert all(pool["peak_bytes"] <= bucket for name, pool in comm.pools.stats().items() if name != "pinned")
    assert_array_equal(place.get(arrays[0]), sum(range(SIZE + 1)) * SIZE if "reduce" in method else 1)


@pytest.mark.one_node
@several_ranks
@pytest.mark.parametrize("level", [0, 1])
def test_the_level_says_where_relayed_data_is_parked(make_comm, gpu, level):
    comm = make_comm(bucket_size=256 * KIB, segment_size=256 * KIB, shared_threshold=0, memory_level=level)
    array = gpu.put(np.full(KIB * KIB, RANK + 1, "u1"), "async")
    comm.Bcast_sharded([array], [array] if RANK == 1 else None, [[1]])
    if RANK == 1:
        device, pinned = (comm.pools.stats()[pool]["peak_bytes"] // (128 * KIB) for pool in ("device:0", "pinned"))
        assert (device, pinned) == (2, level)
    assert_array_equal(gpu.get(array), 1 if RANK < 2 else RANK + 1)


@pytest.mark.one_node
@several_ranks
@pytest.mark.parametrize(("level", "buckets"), [(1, 5), (0, 1)])
def test_a_bucket_is_packed_by_one_launch(make_comm, gpu, monkeypatch, takes, level, buckets):
    comm, stream, launches = make_comm(bucket_size=16 * KIB, shared_threshold=0), gpu.device.stream, []
    copy_boxes = stream.copy_boxes
    monkeypatch.setattr(stream, "copy_boxes", lambda *table: launches.append(copy_boxes(*table)))
    arrays = [gpu.put(np.ones(200, "f4"))[::2] for _ in range(200)]
    with takes("shared", "has gaps"):
        comm.Allreduce_many(arrays, memory_level=level)
    assert len(launches) == 2 * buckets
    assert_array_equal([gpu.get(array) for array in arrays[::50]], SIZE)


@pytest.mark.one_node
@several_ranks
@pytest.mark.parametrize("method", ["Bcast_many", "Allreduce_many", "Bcast_sharded"])
@pytest.mark.parametrize("trouble", ["open", "export", "staging", "memory", "stream", "crowded"])
def test_trouble_on_one_rank_moves_all_to_another_way(make_comm, gpu, monkeypatch, method, trouble):
    def fail(*_):
        raise MemoryError("injected") if trouble in ("staging", "memory") else RuntimeError("injected")

    comm = make_comm(shared_threshold=0, bucket_size=64 * KIB)
    whole = gpu.put(np.full((20, 500), RANK + 1))
    arrays = [gpu.put(np.full(3000, RANK + 1), "async" if trouble == "memory" else "plain"), whole[:, ::-1][:, :9]]
    if trouble == "crowded":
        internals.set_bound(monkeypatch, "mappings of a list", RANK)
    elif trouble == "stream":
        monkeypatch.setattr(gpu.device.stream, "copy_boxes", fail)
    elif RANK == 1 and trouble == "export":
        # CuPy's pool may hand out a block that an earlier test has exported.
        internals.hook(monkeypatch, "export an array", fail)
    elif RANK == 1 or trouble == "open":
        owner = getattr(gpu.device, trouble)
        monkeypatch.setattr(*((gpu.device, trouble) if callable(owner) else (owner, "allocate")), fail)
    more = (arrays, [[rank] for rank in range(SIZE)]) if method == "Bcast_sharded" else ()
    getattr(comm, method)(arrays, *more, memory_level=0)
    for array in arrays:
        assert_array_equal(gpu.get(array), sum(range(SIZE + 1)) if "reduce" in method else 1)
    reasons = [each["reason"] for each in mpicache.stats()["fallbacks"] if each["method"] == method]
    assert (
        any(comm.allgather(any("injected" in each or "too many" in each for each in reasons))) or trouble == "staging"
    )


@several_ranks
@pytest.mark.parametrize("idle", [0, 1 << 30])
def test_a_failure_in_one_lane_is_raised_on_all_ranks(make_comm, gpu, monkeypatch, idle):
    comm = make_comm(shared_threshold=0, max_idle_size=idle)
    if RANK == 1:
        internals.fail(monkeypatch, "unpack a bucket", ZeroDivisionError())
    with pytest.raises(mpicache.Error, match="rank 1: ZeroDivisionError"):
        comm.Bcast_many([gpu.put(np.ones(8), "async"), np.ones(8)])


@pytest.mark.one_node
@several_ranks
def test_one_bucket_serves_all_calls_and_goes_back_when_evicted(make_comm, gpu):
    comm = make_comm(bucket_size=KIB * KIB, host_segment_size=16 * KIB, shared_threshold=0)
    for length in (100, 300, 700, 2000):
        arrays = [gpu.put(np.ones((SIZE, length * 50)), "async")]
        comm.Bcast_many(arrays)
        comm.Allreduce_many(arrays)
        comm.Bcast_sharded(arrays, [arrays[0][RANK : RANK + 1]], [range(SIZE)], 0)
        comm.Bcast_sharded(arrays, arrays if RANK else None, [range(1, SIZE)])
    assert comm.pools.stats()["device:0"]["peak_bytes"] == KIB * KIB
    comm.pools.empty()
    comm.Bcast(np.ones(KIB * KIB))
    assert not comm.pools.stats()["device:0"]["cached_bytes"]


@pytest.mark.one_node
@several_ranks
@pytest.mark.parametrize("cause", ["card", "idle size"])
def test_a_short_list_does_without_a_whole_bucket(make_comm, gpu, monkeypatch, takes, cause):
    def nearly_full(nbytes):
        if nbytes > KIB * KIB:
            raise MemoryError
        return allocate(nbytes)

    comm = make_comm("shared", max_idle_size=1 << (30 if cause == "card" else 22))
    memory, array = gpu.device.memory, gpu.put(np.ones(1000))
    allocate = memory.allocate
    monkeypatch.setattr(memory, "allocate", nearly_full if cause == "card" else allocate)
    monkeypatch.setattr(memory, "reclaim", reclaim := mock.Mock())
    for _ in range(3):
        with takes("shared"):
            comm.Allreduce_many([array])
    assert not reclaim.called
    assert (comm.pools.stats()["device:0"]["misses"], gpu.get(array)[0]) == (1, SIZE**3)


@several_ranks
def test_host_memory_that_stands_in_for_pinned_is_given_back_after_each_segment(make_comm, gpu, monkeypatch):
    comm, nbytes = make_comm("staged", bucket_size=256 * KIB), 16 * KIB * KIB
    array = gpu.put(np.full(nbytes, RANK + 1, "u1"))
    gpu.get(array)
    monkeypatch.setattr(gpu.device.staging, "allocate", mock.Mock(side_effect=MemoryError))
    tracemalloc.start()
    comm.Bcast_sharded([array], [array] if RANK == 1 else None, [[1]])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < nbytes // 4 and (gpu.get(array) == (1 if RANK < 2 else RANK + 1)).all()


@several_ranks
def test_under_a_limit_the_relay_leaves_room_for_packing(make_comm, gpu, takes):
    comm, array = make_comm("staged", limit=KIB * KIB), gpu.put(np.full((600, 600), RANK + 1.0, "f4")).transpose()
    with takes("staged") if RANK < 2 else contextlib.nullcontext():
        comm.Bcast_sharded([array], [array] if RANK == 1 else None, [[1]])
    assert_array_equal(gpu.get(array), 1 if RANK < 2 else RANK + 1)


@pytest.mark.one_node
@several_ranks
def test_with_no_room_at_all_buckets_are_still_of_a_useful_size(make_comm, monkeypatch):
    array, rounds = np.ones(KIB * KIB, "u1"), internals.spy(monkeypatch, "pack a bucket")
    make_comm(limit=0).Allreduce_many([array])
    assert (len(rounds), array.min(), array.max()) == (16, SIZE, SIZE)


def test_it_follows_the_users_kernels_and_earlier_requests(make_comm, gpu):
    comm, array = make_comm(sync_device=False), gpu.put(np.zeros(1 << 16, "f4"))
    with gpu.fill_slowly(array, np.ones(1 << 16, "f4")):
        comm.Allreduce_many([array])
    request = comm.Iallreduce(MPI.IN_PLACE, array)
    comm.Allreduce_many([array])
    request.Wait()
    assert_array_equal(gpu.get(array), SIZE**3)


def test_a_users_op_may_be_freed_and_replaced(setting):
    comm, place = setting
    place = place()
    for ufunc in (np.add, np.maximum):

        def apply(left, right, _, ufunc=ufunc):
            ufunc(np.frombuffer(left, "i8"), np.frombuffer(right, "i8"), out=np.frombuffer(right, "i8"))

        op, array = MPI.Op.Create(apply, commute=True), place.put(np.full(5000, RANK + 1))
        comm.Allreduce_many([array], op)
        op.Free()
        assert_array_equal(place.get(array), ufunc.reduce(np.arange(SIZE) + 1))


def test_a_generator_may_be_all_that_holds_its_arrays(make_comm, gpu):
    received = [gpu.put(np.zeros(1 << 16)) for _ in range(3)]
    make_comm().Bcast_many(iter(received) if RANK else (gpu.put(np.full(1 << 16, i + 1.0)) for i in range(3)))
    assert_array_equal([gpu.get(array)[-1] for array in received], [1, 2, 3] if RANK else 0)


def test_empty_lists_and_more_layouts_than_are_kept(make_comm):
    comm = make_comm()
    comm.Bcast_many([])
    comm.Allreduce_many({})
    comm.Bcast_sharded([np.ones(2)], None, [])
    for seed in range(14):
        order, shard = np.random.default_rng(seed).permutation(SIZE), np.zeros(1, "i8")
        comm.Bcast_sharded([order], [shard], [order], 0, seed % SIZE)
        assert shard == RANK


def read_only(array):
    array.flags.writeable = False
    return array


A = np.zeros
SHARED = np.zeros(8)
DIFFERENCES = {
    "length": (lambda: [A(4)], r"arrays\[1\] on rank \d+ is absent"),
    "shape": (
        lambda: [A(4), A((3, 2))],
        r"arrays\[1\] on rank \d+ is float64 of shape \(3, 2\), .* float64 of shape \(2, 3\)",
    ),
    "type": (lambda: [A(4, "i8"), A((2, 3))], r"arrays\[0\] on rank \d+ is int64"),
    "keys": (lambda: {0: A(4), "x": A((2, 3))}, r"absent \(there is a \['x'\]"),
}
REFUSALS = {
    "one array": (lambda: A(4), TypeError, "list or a dict"),
    "no array": (lambda: {"a": A(4), "b": 3}, TypeError, r"arrays\['b'\]: it is no array, but of type int"),
    "objects": (lambda: [A(4), A((2, 3), object)], TypeError, "Python objects"),
    "read-only": (lambda: [A(4), read_only(A((2, 3)))], BufferError, r"arrays\[1\]: it is read-only"),
    "broadcast": (lambda: [np.ndarray(4, "f8", SHARED, 0, (0,)), A((2, 3))], BufferError, "share memory"),
    "overlap": (lambda: [SHARED[:4], SHARED[2:].reshape(2, 3)], ValueError, "overlap"),
}


@several_ranks
@pytest.mark.parametrize("method", ["Bcast_many", "Allreduce_many"])
@pytest.mark.parametrize("case", [*DIFFERENCES, *REFUSALS])
def test_one_bad_list_raises_on_all_ranks_and_changes_nothing(make_comm, method, case):
    call, good = getattr(make_comm(), method), [np.full(4, RANK + 1.0), np.full((2, 3), RANK + 1.0)]
    make, *error, words = {**DIFFERENCES, **REFUSALS}[case]
    with pytest.raises(error[0] if error and RANK == LAST else mpicache.MismatchError, match=words):
        call(make() if RANK == LAST else good)
    assert all((array == RANK + 1).all() for array in good)
    call(good)
    assert_array_equal(good[0], 1 if method == "Bcast_many" else sum(range(SIZE + 1)))


@several_ranks
def test_other_differences_between_ranks(make_comm):
    comm, odd, (a, b) = make_comm(eager_limit=0), RANK == LAST, np.ones((2, 4))
    for call, words in [
        (lambda: comm.Bcast_many([a], root=int(odd)), "root 1"),
        (lambda: comm.Bcast_many([a], memory_level=int(odd)), "memory level 0"),
        (lambda: comm.Allreduce_many([a], MPI.MAX if odd else MPI.SUM), "MAX"),
        (lambda: comm.Bcast(a) if odd else comm.Bcast_many([a]), "Bcast of 32 bytes"),
        (lambda: comm.Allreduce_many([a, b if odd else a]), "an array of its own"),
        (lambda: comm.Bcast_many([a, a if odd else b]), r"the same array as arrays\[0\]"),
        (lambda: comm.Bcast_sharded([a], [b], [range(SIZE)[:: -1 if odd else 1]]), "groups"),
        (lambda: comm.Bcast_sharded([np.ones(SIZE)], [b], [range(SIZE)], 0), r"must be float64 of shape \(1,\)"),
    ]:
        with pytest.raises(mpicache.MismatchError, match=words):
            call()
    comm.Bcast_many([a, b] if RANK else [read_only(b * 3)] * 2)
    assert_array_equal([a, b], 3 if RANK else 1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda comm, a: comm.Bcast_many(a, root=SIZE), MPI.Exception, None),
        (lambda comm, a: comm.Bcast_many(a, memory_level=2), ValueError, "memory_level must be 0 or 1"),
        (lambda comm, a: comm.Allreduce_many(a, "sum"), TypeError, "MPI.Op"),
        (lambda comm, a: comm.Allreduce_many([*a, A(2, "?")]), TypeError, r"SUM cannot combine arrays\[1\]"),
        (lambda comm, a: comm.Allreduce_many([A(2, np.dtype("i1,f8", align=True))]), TypeError, "cannot combine"),
        (lambda comm, a: comm.Allreduce_many(a, MPI.MAXLOC), TypeError, "MAXLOC"),
        (lambda comm, a: comm.Bcast_sharded(a, a, [0, 1]), TypeError, "lists of ranks"),
        (lambda comm, a: comm.Bcast_sharded(a, a, [[0], [0]]), ValueError, "rank 0 more than once"),
        (lambda comm, a: comm.Bcast_sharded(a, a, [[SIZE]]), ValueError, "the last is"),
        (lambda comm, a: comm.Bcast_sharded(a, a, [[0], []]), ValueError, "group 1 is empty"),
        (lambda comm, a: comm.Bcast_sharded(a, None, [range(SIZE)]), ValueError, "must not be None"),
        (lambda comm, a: comm.Bcast_many(enumerate(a)), TypeError, r"dict\(pairs\)"),
        (lambda comm, a: comm.Bcast_sharded(a, a, []), ValueError, "in no group"),
        (lambda comm, a: comm.Bcast_sharded(a, a, [range(SIZE)], 1), ValueError, "no axis 1"),
        (lambda comm, a: comm.Bcast_sharded(a, a, [range(SIZE)], [0, 0]), ValueError, r"no sendbufs\[1\]"),
        (lambda comm, a: comm.Bcast_sharded(a * 2, a * 2, [range(SIZE)], [None]), ValueError, "1 entries for 2"),
        pytest.param(
            lambda comm, a: comm.Bcast_sharded(a, a, [range(SIZE)], 0),
            ValueError,
            "does not divide",
            marks=several_ranks,
        ),
    ],
)
def test_bad_arguments(make_comm, call, error, words):
    array = np.full(SIZE + 1, RANK + 1.0)
    with pytest.raises(error, match=words):
        call(make_comm(), [array])
    assert_array_equal(array, RANK + 1)
