"""Every collective in each form, and its corner cases. test_conformance.py has what each transport must do."""

import contextlib

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import cases
import internals
import mpicache
import oracle
import places
from cases import Case

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("layout", ["host", "gpu", "mixed"])
def test_every_method_and_form_with_the_default_choice(make_comm, gpu, layout, form):
    comm, place = make_comm(), gpu if layout == "gpu" or (layout == "mixed" and RANK % 2) else places.HOST
    for seed, method in enumerate(cases.METHODS):
        for count, dtype in (0, "f4"), (5, "bfloat16"), (1500, "i2"):
            in_place = (seed + count) % 3 == 0
            Case(method, count, dtype, root=seed % SIZE, in_place=in_place, seed=seed).prepare(comm, place).run(form)


@pytest.mark.parametrize("form", cases.FORMS)
def test_large_device_calls_go_direct_in_every_form(make_comm, gpu, takes, form):
    comm = make_comm()
    for method in cases.METHODS:
        with takes("direct"):
            Case(method, 3000).prepare(comm, gpu).run(form)


@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("method", ["Reduce_scatter", "Reduce_scatter_block"])
def test_reduce_scatter_in_place_keeps_the_rest_of_its_buffer(make_comm, method, form):
    Case(method, 5, op="MAX", in_place=True).prepare(make_comm(), places.HOST).run(form)


@pytest.mark.parametrize("count", [4, 3000])
def test_a_receive_count_that_is_too_large_is_tolerated_as_libraries_do(route, count):
    count = max(count, SIZE)
    recv = route.place.put(np.full(count, -1))
    route.comm.Scatterv([route.place.put(np.ones(count * SIZE, int)), [count - rank for rank in range(SIZE)]], recv)
    assert_array_equal(route.place.get(recv), [1] * (count - RANK) + [-1] * RANK)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("transport", ["shared", "staged"])
def test_one_rank_short_of_memory(make_comm, gpu, takes, transport):
    comm = make_comm(transport, limit=600 << 10 if RANK == 1 else None)
    for method in ("Alltoall", "Allgather", "Reduce_scatter_block"):
        with takes(transport, "segments shrink"):
            Case(method, 100_001, in_place=True).prepare(comm, gpu).run()


@pytest.mark.parametrize("seed", range(4))
def test_random_sequences(make_comm, gpu, seed):
    """Up to several requests are pending while further calls, blocking or not, are made."""
    comm = make_comm(eager_limit=512, shared_threshold=8192, host_shared_threshold=8192, segment_size=16384)
    random, pending = np.random.default_rng(seed), []
    for step in range(50):
        op, dtype = oracle.PAIRS[random.integers(len(oracle.PAIRS))]
        count, root = int(2 ** random.uniform(0, 13)) - 1, int(random.integers(SIZE))
        case = Case(str(random.choice(cases.METHODS)), count, dtype, op, root, random.random() < 0.4, step)
        on_gpu = random.random(SIZE)[RANK] < random.choice([0, 0.5, 1, 1])
        kind = random.choice(["plain"] * 5 + ["async"], SIZE)[RANK]
        case.prepare(comm, places.OfKind(gpu, kind) if on_gpu else places.HOST)
        form = random.choice(cases.FORMS, p=[0.4, 0.5, 0.1])
        if form == "nonblocking":
            pending.append((case, case.call(form)))
        else:
            case.run(form)
        if random.random() < 0.2 or step == 49:
            requests = [request for _, request in pending]
            # Each rank finishes them in a way of its own.
            if (step + RANK) % 2:
                MPI.Request.Waitall(requests)
            for (case, _), request in zip(pending[::-1], requests[::-1], strict=True):
                request.Wait()
                case.check()
            pending.clear()


V_SPECS = {
    "bare": (lambda a: a, 600, 600),
    "typed": (lambda a: [a, MPI.INT], 600, 600),
    "one count": (lambda a: [a, 500], 500, 500),
    "list of counts": (lambda a: [a, [500] * SIZE], 500, 500),
    "array of counts": (lambda a: (a, np.full(SIZE, 500), "i"), 500, 500),
    "pair": (lambda a: [a, (500, 600)], 500, 600),
    "pair with none": (lambda a: [a, ([500] * SIZE, None), MPI.INT], 500, 500),
    "four": (lambda a: [a, 500, range(0, 550 * SIZE, 550), MPI.INT], 500, 550),
}


def test_every_v_spec(route):
    for name, (spec, count, stride) in V_SPECS.items():
        recv, expected = route.place.put(np.full(600 * SIZE, -1, "i4")), np.full(600 * SIZE, -1)
        route.comm.Allgatherv(route.place.put(np.full(count, RANK, "i4")), spec(recv))
        for rank in range(SIZE):
            expected[rank * stride : rank * stride + count] = rank
        assert_array_equal(route.place.get(recv), expected, name)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("transport", ["direct", "shared"])
@pytest.mark.parametrize("root", [0, 1])
def test_an_empty_host_array_does_not_take_a_call_off_the_gpu(make_comm, gpu, takes, transport, root):
    recv, counts = gpu.put(np.zeros(3000 * SIZE)), [0] + [3000] * (SIZE - 1)
    with takes(transport):
        make_comm(transport).Gatherv(gpu.put(np.ones(3000)) if RANK else np.empty(0), [recv, counts], root)
    assert gpu.get(recv).sum() == sum(counts) * (root == RANK)


def test_a_plan_is_not_reused_for_other_displacements(route):
    send, recv = route.place.put(np.full(1000, RANK + 1)), route.place.put(np.zeros(1000 * SIZE, int))
    for order in (1, -1, 1):
        route.comm.Allgatherv(send, [recv, (1000, list(range(0, 1000 * SIZE, 1000))[::order])])
        assert_array_equal(route.place.get(recv), np.repeat(np.arange(SIZE)[::order] + 1, 1000))


@pytest.mark.parametrize("count", [3, 3000])
def test_reduce_scatter_finds_the_counts_itself_every_time(make_comm, gpu, count):
    comm, send = make_comm(), gpu.put(np.ones(count * SIZE))
    recv = gpu.put(np.zeros(count))
    for _ in range(2):
        recv = gpu.put(np.zeros(count)) if RANK else recv
        comm.Reduce_scatter(send, recv)
        assert_array_equal(gpu.get(recv), SIZE)


@pytest.mark.parametrize("transport", ["direct", "shared", "staged"])
def test_a_send_buffer_inside_the_receive_buffer(make_comm, gpu, takes, transport):
    """NCCL's way to say in place. Any other overlap has to be read in full before it is written."""
    comm, count = make_comm(transport, segment_size=8192), 3000
    values = [oracle.values(rank, count * SIZE + 5, "i4") for rank in range(SIZE)]
    for shift in (0, 5):
        array, start = gpu.put(values[RANK]), [rank * count + shift for rank in range(SIZE)]
        with takes("staged", "overlap") if shift and transport != "staged" else takes(transport):
            comm.Allgather(array[start[RANK] :][:count], array[: count * SIZE])
        expected = np.concatenate([each[first:][:count] for each, first in zip(values, start, strict=True)])
        assert_array_equal(gpu.get(array)[: count * SIZE], expected)


@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("count", [2, 3000])
def test_a_user_op_and_maxloc_in_the_other_reductions(make_comm, gpu, count, form):
    def append_digit(left, right, datatype):
        left, right = np.frombuffer(left, "i8"), np.frombuffer(right, "i8")
        right += left * 10 ** np.char.str_len(right.astype(str))

    comm, op = make_comm(), MPI.Op.Create(append_digit, commute=False)
    digits, pairs = np.full(count, RANK % 4 + 1), np.tile(np.array([RANK % 2, RANK], "i4"), count * SIZE)
    for method, send, more, expected in (
        ("Scan", digits, [op], digits * 0 + int(("1234" * 4)[: RANK + 1])),
        ("Reduce_scatter_block", pairs, [MPI.MAXLOC], np.full(2 * count, SIZE > 1, "i4")),
    ):
        case, recv = Case(method, count), gpu.put(np.zeros_like(expected))
        typed = (lambda array: [array, MPI.TWOINT]) if send is pairs else (lambda array: array)
        case.comm, case.place, case.checks = comm, gpu, [(recv, expected)]
        case.arguments, case.keywords = [typed(gpu.put(send)), typed(recv), *more], {}
        case.run(form)
    op.Free()


@pytest.mark.one_node
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("transport", ["direct", "shared", "staged"])
def test_counts_that_differ_raise_on_all_ranks_and_change_nothing(make_comm, gpu, transport):
    comm, recv = make_comm(transport), gpu.put(np.zeros(1000 * SIZE))
    with pytest.raises(
        mpicache.MismatchError, match="8008 bytes on rank 1, which sends it, and room for 8000 on rank 0"
    ):
        comm.Gatherv(gpu.put(np.ones(1000 + (RANK == 1))), [recv, 1000])
    assert_array_equal(gpu.get(recv), 0)
    Case("Gatherv", 1000).prepare(comm, gpu).run()


@pytest.mark.one_node
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("sent", [0, 1, 999])
@pytest.mark.parametrize("method", ["Gatherv", "Scatterv", "Alltoallv"])
def test_a_block_may_be_short_of_its_place_but_not_empty(route, method, sent):
    """Rank 1 sends `sent` elements to rank 0, which has room for 1000."""
    place, counts = route.place, [sent if RANK == 1 else 1000] + [1000] * (SIZE - 1)
    send, recv = place.put(np.ones(1000 * SIZE)), place.put(np.zeros(1000 * SIZE))
    arguments, start = {
        "Gatherv": (([send, counts[0]], [recv, 1000], 0), 1000),
        "Scatterv": (([send, counts], [recv, 1000], 1), 0),
        "Alltoallv": (([send, counts], [recv, 1000]), 1000),
    }[method]
    if route.transport == "native" and not sent:
        pytest.skip("the library gets the call unseen")
    with contextlib.nullcontext() if sent else pytest.raises(mpicache.MismatchError, match="0 bytes on rank 1"):
        getattr(route.comm, method)(*arguments)
    assert RANK or place.get(recv)[start : start + 1000].tolist() == [1] * sent + [0] * (1000 - sent)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("method", cases.METHODS)
def test_bad_input_on_one_rank_leaves_none_waiting(make_comm, gpu, method, form):
    comm = make_comm()
    if not internals.starts_with_exchange(comm, method, 2400):
        pytest.skip("on several nodes the library gets this call unseen")
    case = Case(method, 600, root=1).prepare(comm, gpu)
    if RANK == 1:
        spec = case.arguments[-1]
        good = spec[0] if isinstance(spec, list) else spec
        strided = gpu.put(np.zeros(2 * max(2, good.nbytes // 4), "f4"))[::2]
        case.arguments[-1] = [strided, *spec[1:]] if isinstance(spec, list) else strided
    with pytest.raises(BufferError if RANK == 1 else mpicache.MismatchError, match="not contiguous"):
        case.run(form)
    Case(method, 600).prepare(comm, gpu).run(form)


def test_displacements_outside_a_device_array_are_refused(gpu):
    send, recv = gpu.put(np.ones(4)), gpu.put(np.zeros(4 * SIZE))
    for displacement in (-1, 4 * SIZE - 3):
        with pytest.raises(ValueError, match="do not fit"):
            mpicache.comm.Allgatherv(send, [recv, (4, [displacement] * SIZE)])


def test_v_forms_that_are_small_or_on_the_host_make_no_plan(planned_comm, gpu, takes, monkeypatch):
    comm, plans = planned_comm(), internals.spy(monkeypatch, "plan a call")
    for place, count, transport in (gpu, 5, "staged"), (places.HOST, 5000, "native"):
        recv = place.put(np.zeros(count * SIZE))
        with takes(transport):
            comm.Alltoallv(place.put(np.full(count * SIZE, RANK + 1.0)), recv)
        assert_array_equal(place.get(recv), np.repeat(np.arange(SIZE) + 1, count))
    assert not plans
    Case("Allreduce", 5000).prepare(comm, gpu).run()
    assert plans


def test_small_numpy_copies_bypass_the_engine(make_comm, takes, monkeypatch):
    comm = make_comm(node_size=1 if SIZE > 1 else 0, eager_limit=4096 * SIZE)
    described = internals.spy(monkeypatch, "describe a collective")
    for method in cases.COPIES[1 :: 1 if SIZE > 1 else 2]:
        for form in ("blocking", "nonblocking"):
            with takes("native"):
                Case(method, 8).prepare(comm, places.HOST).run(form)
    assert not described
    Case("Allgather", 8).prepare(comm, places.gpu()).run()
    assert described
