"""Regular derived datatypes and exchanges in place on GPUs: what the library would give, by `direct`."""

import tracemalloc

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import cases
import internals
import oracle
import places
from cases import Case

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
SHARINGS = ["one GPU", "own_gpu", *([] if places.REAL_GPU else ["several GPUs"])]


def regular(random, factors):
    """A committed type of so many bytes as the product of the factors, and the memory that it spans."""
    datatype = MPI.BYTE.Create_contiguous(factors[0])
    for n in factors[1:]:
        low, size = datatype.Get_true_extent()
        base = datatype.Create_hindexed([1], [-low]).Create_resized(0, size)
        # Open MPI misreads a stride of -1 byte.
        stride = int(random.choice([1, 2, 3, -2, -3]))
        start, order = int(random.integers(3)), random.choice([MPI.ORDER_C, MPI.ORDER_F])
        match random.integers(7):
            case 0:
                datatype = base.Create_vector(n, 1, stride)
            case 1:
                datatype = base.Create_hvector(n, 1, stride * size + np.sign(stride) * start)
            case 2:
                datatype = base.Create_subarray([n + 2, 3], [n, 1], [start, 1], order)
            case 3:
                datatype = base.Create_resized(0, size + start).Create_contiguous(n).Dup()
            case 4:
                datatype = base.Create_indexed_block(1, [start + stride * each for each in range(n)])
            case 5:
                datatype = base.Create_indexed([0, n, 0], [9, start, 5])
            case 6:
                datatype = MPI.Datatype.Create_struct([1] * n, [stride * size * each for each in range(n)], [base] * n)
    low, size = datatype.Get_true_extent()
    return datatype.Create_hindexed([1], [-low]).Create_resized(0, size).Commit(), size


def packed(memory, datatype):
    data = np.empty(len(memory) // datatype.extent * datatype.size, "u1")
    datatype.Pack(memory, data, 0, MPI.COMM_SELF)
    return data


def unpacked(data, memory, datatype):
    datatype.Unpack(data, 0, memory := memory.copy(), MPI.COMM_SELF)
    return memory


def sharing_of(name, make_comm, **changes):
    # Two ranks share a GPU, and the others have one each.
    place = places.gpu(int(name == "several GPUs" and RANK not in (1, 2)))
    return make_comm(own_gpu=name == "own_gpu", eager_limit=0, nccl_threshold=1 << 40, **changes), place


@pytest.mark.parametrize("way", ["collective", "message"])
def test_copies_between_any_two_regular_types_are_what_the_library_packs(make_comm, gpu, monkeypatch, way):
    comm, searches = make_comm(eager_limit=0), internals.spy(monkeypatch, "find a datatype's runs")
    for seed in range(40):
        common, own = np.random.default_rng(seed), np.random.default_rng([seed, RANK])
        factors = common.choice([1, 2, 3, 4, 8, 16], common.integers(2, 5)).tolist()
        (ours, span), (theirs, room) = (regular(own, own.permutation(factors).tolist()) for _ in range(2))
        blocks = SIZE if way == "collective" else 1
        source, target = oracle.values(RANK, blocks * span, "u1", seed), oracle.values(RANK, blocks * room, "u1", 99)
        send, recv, data = gpu.put(source), gpu.put(target), packed(source, ours)
        if way == "collective":
            comm.Alltoall([send, 1, ours], [recv, 1, theirs])
            WORLD.Alltoall(data.copy(), data)
        else:
            comm.Sendrecv([send, 1, ours], RIGHT, 0, [recv, 1, theirs], LEFT)
            WORLD.Sendrecv_replace(data, RIGHT, 0, LEFT)
        assert_array_equal(gpu.get(recv), unpacked(data, target, theirs), f"seed {seed}")
    assert not searches


def test_a_vector_of_a_billion_runs_is_described_in_little_memory():
    datatype = MPI.BYTE.Create_vector(10**9, 1, 2).Commit()
    tracemalloc.start()
    layout = internals.unit("datatype layouts").of_datatype(datatype)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    datatype.Free()
    assert layout == (0, 1, ((10**9, 2),))
    assert peak < 10_000


@pytest.mark.one_node
def test_short_blocks_arrive_in_a_billion_runs_with_no_list_of_them(make_comm, gpu, takes):
    """The runs lie on top of each other, a thousand at a time, so that the array is small."""
    datatype = MPI.BYTE.Create_vector(1000, 1, 2).Create_hvector(10**6, 1, 0).Create_resized(0, 2000).Commit()
    comm, send, recv = make_comm(), gpu.put(np.ones(700, "u1")), gpu.put(np.zeros((SIZE, 1000, 2), "u1"))
    with takes("direct"):
        tracemalloc.start()
        comm.Alltoallv([send, [700] * SIZE, [0] * SIZE, MPI.BYTE], [recv, [1] * SIZE, datatype])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    datatype.Free()
    assert_array_equal(gpu.get(recv), [[[1, 0]] * 700 + [[0, 0]] * 300] * SIZE)
    assert peak < 50 << 20


class Spaced:
    """For a Case: a place whose arrays have an item every `step`, with fences between."""

    FENCE = 55

    def __init__(self, place, step):
        self.place, self.step = place, step
        self.datatype = MPI.FLOAT.Create_resized(0, 4 * step).Commit() if step > 1 else MPI.FLOAT

    def put(self, values):
        wide = np.full((len(values), self.step), self.FENCE, "f4")
        wide[:, 0] = values
        return self.place.put(wide.ravel())

    def get(self, array):
        wide = self.place.get(array).reshape(-1, self.step)
        assert (wide[:, 1:] == self.FENCE).all()
        return wide[:, 0]

    def spec(self, spec):
        if spec is None or spec is MPI.IN_PLACE:
            return spec
        return [*spec, self.datatype] if isinstance(spec, list) else [spec, self.datatype]


@pytest.mark.one_node
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("sharing", SHARINGS)
def test_copies_of_regular_types_go_direct_however_the_ranks_spell_them(make_comm, takes, sharing, in_place):
    comm, gpu = sharing_of(sharing, make_comm, segment_size=4096)
    for seed, method in enumerate(cases.COPIES):
        place = Spaced(gpu, 1 + (RANK + seed) % 3)
        case = Case(method, 700 + seed, root=seed % SIZE, in_place=in_place, seed=seed).prepare(comm, place)
        case.arguments = list(map(place.spec, case.arguments))
        with takes("direct"):
            case.run(cases.FORMS[(seed + SHARINGS.index(sharing)) % 3])


@pytest.mark.one_node
@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("sharing", SHARINGS)
def test_exchanges_in_place_go_direct_in_bounded_scratch(make_comm, takes, monkeypatch, sharing, form):
    comm, gpu = sharing_of(sharing, make_comm, segment_size=8192)
    sizes = internals.watch_scratch(monkeypatch)
    for seed, method in enumerate(["Alltoall", "Alltoallv", "Reduce_scatter"] * 2):
        with takes("direct"):
            Case(method, 3001 if seed < 3 else 5, "i8", "MAX", in_place=True, seed=seed).prepare(comm, gpu).run(form)
    assert max(sizes, default=0) <= 8192
    assert sharing != "one GPU" or any(sizes) == (RANK == 0 and SIZE > 1)


@pytest.mark.one_node
@pytest.mark.parametrize("sharing", SHARINGS)
def test_a_transpose_in_place_is_cut_inside_its_rows(make_comm, takes, sharing):
    comm, gpu = sharing_of(sharing, make_comm, segment_size=2048)
    shape = 7, 11, SIZE, 3
    whole = np.stack([oracle.values(rank, np.prod(shape), "f8").reshape(shape) for rank in range(SIZE)])
    datatype = MPI.DOUBLE.Create_subarray(shape, (5, 9, 1, 3), (1, 2, 0, 0)).Create_resized(0, 24).Commit()
    array, expected = gpu.put(whole[RANK]), whole[RANK].copy()
    with takes("direct"):
        comm.Alltoall(MPI.IN_PLACE, [array, 1, datatype])
    expected[1:6, 2:] = whole[:, 1:6, 2:, RANK].transpose(1, 2, 0, 3)
    assert_array_equal(gpu.get(array), expected)


@pytest.mark.one_node
@pytest.mark.mpi(min_size=2)
def test_with_no_room_for_scratch_all_ranks_leave_direct_before_anything_is_written(make_comm, gpu):
    comm = make_comm("direct,staged", limit=0 if RANK == 0 else None)
    with cases.counted() as seen:
        Case("Alltoall", 3000, in_place=True).prepare(comm, gpu).run()
    assert seen.transports == {"staged"}
    assert any(name == "direct" and "rank 0" in why for _, name, why in seen.fallbacks)


@pytest.mark.one_node
@pytest.mark.mpi(min_size=2)
def test_if_the_kernel_cannot_be_loaded_all_ranks_leave_direct(make_comm, gpu, takes, monkeypatch):
    def fail(copies):
        raise RuntimeError("no such kernel")

    comm, place = make_comm(eager_limit=0), Spaced(gpu, 2)
    monkeypatch.setattr(gpu.device.stream, "prepare_strided", fail)
    case = Case("Allgather", 2).prepare(comm, place)
    case.arguments = list(map(place.spec, case.arguments))
    with takes("staged", "no such kernel"):
        case.run()


@pytest.mark.one_node
@pytest.mark.mpi(min_size=2)
def test_a_plan_is_not_reused_for_another_type_with_the_same_handle(make_comm, gpu, takes):
    comm, array = make_comm(), gpu.put(np.zeros(4000))
    for stride in (2, 3, 4, 2):
        gpu.fill(array, stride * (RANK == 0))
        datatype = MPI.DOUBLE.Create_vector(1000, 1, stride).Commit()
        with takes("direct"):
            comm.Bcast([array, 1, datatype])
        datatype.Free()
        assert RANK == 0 or np.flatnonzero(gpu.get(array)).tolist() == list(range(0, 1000 * stride, stride))


@pytest.mark.one_node
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(("sent", "way"), [(SIZE, ["direct"]), (RANK, ["direct"]), (RIGHT, ["staged", "overlap"])])
def test_columns_of_one_array_go_direct_unless_one_is_sent_and_overwritten(make_comm, gpu, takes, sent, way):
    rows, columns = 400, SIZE + 1
    values = np.stack([oracle.values(rank, rows * columns, "f8").reshape(rows, columns) for rank in range(SIZE)])
    column = MPI.DOUBLE.Create_vector(rows, 1, columns).Create_resized(0, 8).Commit()
    array, expected = gpu.put(values[RANK]), values[RANK].copy()
    with takes(*way):
        make_comm().Allgather([array, (1, sent), column], [array, 1, column])
    for rank, index in enumerate(WORLD.allgather(sent)):
        expected[:, rank] = values[rank, :, index]
    assert_array_equal(gpu.get(array), expected)


@pytest.mark.one_node
def test_a_stream_ordered_copy_of_a_regular_type_stays_on_the_stream(make_comm, gpu, takes):
    stream, place = gpu.new_stream(), Spaced(gpu, 2 + RANK % 2)
    case = Case("Allgather", 500).prepare(make_comm(), place)
    case.arguments, case.keywords = list(map(place.spec, case.arguments)), {"stream": stream}
    gpu.device.wait(None)
    with takes("direct"):
        case.call()
    gpu.finish(stream)
    case.check()
