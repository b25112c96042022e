"""Several nodes: two-level collectives, and what the ranks tell each other there."""

import contextlib
import time
from unittest import mock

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
SMALL = {"eager_limit": 256, "twolevel_threshold": 0, "gpu_combine_threshold": 0, "segment_size": 16384}

pytestmark = pytest.mark.mpi(min_size=2)
two_levels = pytest.mark.mpi(min_size=3)


def stages(method):
    """How often each stage of two-level calls has taken each transport."""
    calls = mpicache.stats()["calls"]
    return [
        {name: tally["count"] for name, tally in calls.get(f"{method} {where}", {}).items()}
        for where in ("within a node", "between nodes")
    ]


@two_levels
@pytest.mark.parametrize("machines", ["AABB", "ABAB", "ABBB", "ABAC"])
@pytest.mark.parametrize("layout", ["host", "gpu", "mixed"])
def test_two_levels_in_any_placement(make_comm, place_ranks, gpu, takes, machines, layout):
    place_ranks(machines)
    comm = make_comm("twolevel", node_size=0, **SMALL)
    place = gpu if layout == "gpu" or (layout == "mixed" and RANK % 3) else places.HOST
    for seed, method in enumerate(cases.CARRIED["twolevel"]):
        for number, (op, dtype) in enumerate([("SUM", "f4"), ("MAX", "bfloat16")]):
            case = Case(method, 2500 + seed, dtype, op, (seed + number) % SIZE, (seed + number) % 2, seed)
            with takes("twolevel"):
                case.prepare(comm, place).run()


@two_levels
@pytest.mark.parametrize("method", ["Reduce", "Bcast"])
def test_two_levels_from_any_root(make_comm, gpu, takes, method):
    comm = make_comm(node_size=2, **SMALL)
    for root in range(SIZE):
        with takes("twolevel"):
            Case(method, 3000, root=root, seed=root).prepare(comm, gpu).run()


@two_levels
@pytest.mark.parametrize("form", cases.FORMS)
def test_a_large_call_combines_on_the_gpu_and_crosses_once_by_default(make_comm, gpu, takes, form):
    comm, before = make_comm(node_size=2), stages("Allreduce")
    with takes("twolevel"):
        Case("Allreduce", 1 << 19).prepare(comm, gpu).run(form)
    if form == "blocking":
        within, between = stages("Allreduce")
        assert within.get("direct", 0) - before[0].get("direct", 0) == 1 + (RANK ^ 1 < SIZE)
        assert between.get("staged", 0) - before[1].get("staged", 0) == (RANK % 2 == 0)


@two_levels
@pytest.mark.parametrize("dtype", oracle.HALVES)
@pytest.mark.parametrize("method", ["Allreduce", "Allreduce_many"])
def test_half_types_are_rounded_once_over_both_levels(make_comm, gpu, takes, dtype, method):
    inputs = [np.full(3000, 2048 if rank == 0 else 0.75 if dtype == "f2" else 6, dtype) for rank in range(SIZE)]
    comm, array = make_comm(node_size=2, **SMALL), gpu.put(inputs[RANK])
    with takes("twolevel"):
        comm.Allreduce(MPI.IN_PLACE, array) if method == "Allreduce" else comm.Allreduce_many([array])
    assert_array_equal(gpu.get(array), oracle.combined("SUM", inputs))


@two_levels
def test_fused_calls_take_two_levels_within_their_bucket(make_comm, gpu, takes):
    comm = make_comm(node_size=2, bucket_size=2 << 20)
    arrays = [gpu.put(np.full(count, RANK + 1.0)) for count in (400_000, 7, 90_000)]
    with takes("twolevel"):
        comm.Bcast_many(arrays, SIZE - 1)
        comm.Allreduce_many(arrays)
    for array in arrays:
        assert_array_equal(gpu.get(array), SIZE * SIZE)
    assert comm.pools.stats()["device:0"]["peak_bytes"] == 2 << 20


@two_levels
def test_no_scratch_on_one_rank_moves_all_to_one_level(make_comm, gpu, takes):
    comm = make_comm(node_size=2, limit=0 if RANK == 1 else None, **SMALL)
    with takes("staged", "rank 1: OutOfMemoryError"):
        Case("Allgather", 3000).prepare(comm, gpu).run()


@two_levels
@pytest.mark.parametrize("form", ["nonblocking", "persistent"])
def test_a_first_request_beside_the_making_of_a_communicator(make_comm, gpu, form):
    case = Case("Allreduce", 3000).prepare(make_comm(node_size=2, **SMALL), gpu)
    request = case.call(form)
    if form == "persistent":
        request.Start()
    if RANK:
        request.Wait()
    MPI.COMM_WORLD.Dup().Free()
    request.Wait()
    case.check()
    request.free()


@two_levels
def test_first_requests_on_two_communicators_in_either_order(make_comm, gpu, monkeypatch):
    pending = [Case("Allgather", 3000).prepare(make_comm(node_size=2, **SMALL), gpu) for _ in range(2)]
    internals.after_control_allreduce(monkeypatch, pending[RANK % 2].comm, lambda: time.sleep(0.02))
    MPI.Request.Waitall([case.call("nonblocking") for case in pending])
    for case in pending:
        case.check()


@two_levels
def test_a_persistent_request_plans_once(make_comm, gpu, takes, monkeypatch):
    plans, made = internals.spy(monkeypatch, "plan a call"), []
    case = Case("Allreduce", 3000).prepare(make_comm(node_size=2, **SMALL), gpu)
    request = case.call("persistent")
    for _ in range(2):
        gpu.fill(case.arguments[1], cases.UNTOUCHED)
        with takes("twolevel"):
            request.Start()
            request.Wait()
        case.check()
        made.append(len(plans))
    request.Free()
    assert 0 < made[0] == made[1]


@two_levels
@pytest.mark.parametrize("cause", [{"max_cache_size": 0}, {"limit": 600 << 10}], ids=["no caching", "limit"])
def test_scratch_that_the_cache_cannot_keep_is_not_held(make_comm, gpu, cause):
    comm = make_comm(node_size=2, twolevel_threshold=0, **cause)
    Case("Allgather", 1 << 17).prepare(comm, gpu).run()
    comm.pools.empty()
    assert comm.pools.stats()["device:0"]["peak_bytes"]
    assert not any(pool["cached_bytes"] or pool["live_bytes"] for pool in comm.pools.stats().values())


@two_levels
def test_past_the_bound_on_communicators_calls_are_staged(make_comm, gpu, takes, monkeypatch):
    bound = internals.communicators_with_two_levels() + (RANK != 1)
    internals.set_bound(monkeypatch, "communicators with two levels", bound)
    with takes("staged", "had two levels already"):
        Case("Allreduce", 3000).prepare(make_comm(node_size=2, **SMALL), gpu).run()


@two_levels
def test_a_failure_inside_one_node_raises_on_all(launching_comm, gpu, monkeypatch):
    comm = launching_comm(node_size=2, **SMALL)
    if RANK == 0:
        monkeypatch.setattr(gpu.device, "prepare", lambda *_: mock.Mock(side_effect=RuntimeError("made to fail")))
    with pytest.raises(mpicache.CollectiveError, match="made to fail"):
        Case("Allreduce", 3000).prepare(comm, gpu).run()


@pytest.mark.parametrize("in_place", [False, True])
def test_every_method_with_each_rank_alone(make_comm, gpu, takes, in_place):
    comm = make_comm(node_size=1, gpu_combine_segment_size=8192, **SMALL)
    for seed, method in enumerate(cases.METHODS):
        # Without an exchange, a rank that has no data counts its part as native.
        with contextlib.nullcontext() if method in ("Gatherv", "Scatterv", "Alltoallv") else takes("staged"):
            Case(method, 9000, "f2", root=seed % SIZE, in_place=in_place, seed=seed).prepare(comm, gpu).run()


@pytest.mark.parametrize("form", cases.FORMS)
def test_alltoallv_in_place_with_empty_blocks(make_comm, gpu, form):
    """Open MPI's own requests get some of these wrong on four ranks and more, if the others are large."""
    comm = make_comm(node_size=1)
    for seed in range(20):
        place = gpu if (seed + RANK) % 2 else places.HOST
        Case("Alltoallv", 9000, in_place=True, seed=seed).prepare(comm, place).run(form)


@pytest.mark.parametrize("nothing", ["device array", "host array", "None"])
def test_alltoallv_in_place_where_a_rank_has_nothing(make_comm, gpu, nothing):
    """MPICH hangs if only some ranks pass MPI.IN_PLACE."""
    counts = [0 if SIZE - 1 in (RANK, peer) else 3 for peer in range(SIZE)]
    place = gpu if nothing == "device array" else places.HOST
    array = place.put(np.repeat(100 * RANK + np.arange(SIZE), counts))
    given = None if nothing == "None" and not any(counts) else array
    make_comm(node_size=1).Ialltoallv(MPI.IN_PLACE, [given, counts, MPI.INT64_T]).Wait()
    assert_array_equal(place.get(array), np.repeat(100 * np.arange(SIZE) + RANK, counts))


@pytest.mark.parametrize(("count", "launches"), [(1 << 19, False), (1 << 21, True)])
def test_the_gpu_combines_large_staged_reductions(make_comm, gpu, takes, monkeypatch, count, launches):
    monkeypatch.setattr(gpu.device, "prepare", prepare := mock.Mock(wraps=gpu.device.prepare))
    with takes("staged"):
        Case("Allreduce", count).prepare(make_comm(node_size=1), gpu).run()
    assert prepare.called == launches


def test_a_rank_whose_gpu_cannot_combine_uses_its_host(make_comm, gpu, takes, monkeypatch):
    if RANK == 1:
        monkeypatch.setattr(gpu.device, "prepare", mock.Mock(side_effect=RuntimeError("made to fail")))
    with takes("staged", "the host combines after RuntimeError" if RANK == 1 else None):
        Case("Allreduce", 9000).prepare(make_comm(node_size=1, **SMALL), gpu).run()


@pytest.mark.parametrize("step", ["copy", "upload", "record"])
def test_a_gpu_that_fails_while_it_combines_raises_on_all_ranks(make_comm, gpu, monkeypatch, step):
    comm = make_comm(node_size=1, **SMALL)
    case = Case("Allreduce", 30_000).prepare(comm, gpu)
    with monkeypatch.context() as patch, pytest.raises(mpicache.CollectiveError, match=r"rank 1.*made to fail"):
        if RANK == 1:
            patch.setattr(gpu.device.stream, step, mock.Mock(side_effect=RuntimeError("made to fail")))
        case.call()
    case.run()


@pytest.mark.parametrize("kind", ["size", "counts", "own block", "refusal", "list"])
def test_calls_that_do_not_match_raise_on_all_nodes(make_comm, gpu, kind):
    comm, odd = make_comm(node_size=1, **SMALL), RANK == SIZE - 1
    ones, counts = gpu.put(np.ones(1000 * SIZE)), [900, 1100, *[1000] * (SIZE - 2)]
    counts[:2] = counts[1::-1] if odd else counts[:2]
    with pytest.raises((mpicache.MismatchError, TypeError), match=r"rank|MPI\.Op"):
        match kind:
            case "size":
                comm.Allreduce(MPI.IN_PLACE, ones[odd:])
            case "counts":
                comm.Allgatherv(MPI.IN_PLACE, [ones, counts])
            case "own block":
                comm.Allgather(gpu.put(np.ones(1000)), [ones, 1000 - odd, MPI.DOUBLE])
            case "refusal":
                comm.Allreduce(MPI.IN_PLACE, ones, "sum" if odd else MPI.SUM)
            case "list":
                comm.Allreduce_many([ones[odd:]])
    assert_array_equal(gpu.get(ones), 1)
    Case("Allreduce", 3000).prepare(comm, gpu).run()


def test_no_rank_hears_from_every_other(make_comm, gpu, monkeypatch):
    """In set-up, planning and repeats, messages go only along a tree, and ranks that are alike count as one."""
    traffic = internals.control_traffic(monkeypatch)
    comm = make_comm("staged,direct,shared,twolevel", node_size=min(2, SIZE - 1), **SMALL)
    for method in ("Allreduce", "Bcast", "Reduce") * 2:
        Case(method, 3000, root=1).prepare(comm, gpu).run()
    comm.Allreduce_many([gpu.put(np.ones(3000)), gpu.put(np.ones(5))])
    assert 0 < len({rank for size, rank in traffic.senders if size == SIZE}) <= (SIZE - 1).bit_length()
    assert max(traffic.surveys) <= 2
    assert not traffic.allgathers


def test_control_values_are_joined_in_rank_order(make_comm):
    comm = make_comm(node_size=1)
    assert internals.control_allreduce(comm, [RANK], list.__add__) == list(range(SIZE))
    assert internals.control_survey(comm, RANK % 2) == {0: 0, 1: 1}
    assert internals.control_first_problem(comm, "late" if RANK else None) == "rank 1: late"
