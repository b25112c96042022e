"""coll_mpicache_reproducible: the bits of combining the ranks in order, wherever and however a call runs."""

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


@pytest.fixture(
    params=[
        *("host", "host-native", "host-shared", "gpu", "gpu-staged", "gpu-shared", "gpu-own", "gpu-lone", "mixed"),
        *("host-1", "gpu-1", "host-2", "gpu-2", "mixed-2"),
    ]
)
def setting(request, make_comm, gpu):
    layout, _, way = request.param.partition("-")
    changes = {"reproducible": True, "segment_size": 1 << 15, "own_gpu": way == "own", "twolevel_threshold": 1024}
    changes |= {"node_size": int(way)} if way.isdigit() else {"nccl_threshold": 0}
    if way == "lone":
        request.getfixturevalue("lone_gpu")
    comm = make_comm(way if way in ("native", "shared", "staged") else None, **changes)
    return comm, gpu if layout == "gpu" or (layout == "mixed" and RANK % 2) else places.HOST


@pytest.mark.mpi(min_size=3)
def test_sums_do_not_change_with_chunking(setting, make_comm):
    comm, place = setting
    value = [1e8, 1, -1e8, 0][min(RANK, 3)]
    for count in 1, 1000, 30_000:
        comm.Allreduce(MPI.IN_PLACE, array := place.put(np.full(count, value, "f4")))
        assert_array_equal(place.get(array), 0)


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize(("transport", "node_size"), [(None, 0), ("shared", 0), ("staged", 0), (None, 1), (None, 2)])
def test_nor_at_a_million(make_comm, gpu, transport, node_size):
    comm = make_comm(transport, node_size=node_size, reproducible=True)
    for place in gpu, places.HOST:
        comm.Allreduce(MPI.IN_PLACE, array := place.put(np.full(10**6, [1e8, 1, -1e8, 0][min(RANK, 3)], "f4")))
        assert_array_equal(place.get(array), 0)


def test_every_reduction_gives_the_bits_of_numpy(setting, monkeypatch):
    monkeypatch.setattr(oracle, "values", oracle.inexact)
    comm, place = setting
    pairs = [("SUM", "f4"), ("PROD", "c8"), ("SUM", "f2"), ("MAX", "f8"), ("SUM", "bfloat16"), ("PROD", "c16")]
    for seed, method in enumerate(cases.REDUCTIONS):
        for number, count in enumerate([1, 40, 6001]):
            op, dtype = pairs[(seed + 2 * number) % len(pairs)]
            case = Case(method, count, dtype, op, seed % SIZE, (seed + number) % 2, seed).prepare(comm, place)
            case.run(cases.FORMS[(seed // 2 + number) % 3])
            for array, expected in case.checks:
                assert place.get(array)[: len(expected)].tobytes() == expected.tobytes(), case


def test_fused_calls(setting):
    comm, place = setting
    inputs = [[oracle.inexact(rank, count, "f4") for rank in range(SIZE)] for count in (3, 20_003)]
    comm.Allreduce_many(arrays := [place.put(each[RANK]) for each in inputs])
    for array, each in zip(arrays, inputs, strict=True):
        assert place.get(array).tobytes() == oracle.combined("SUM", each).tobytes()


@pytest.mark.mpi(min_size=2)
def test_an_intercommunicator(make_comm, gpu, monkeypatch):
    groups = [list(range(1, SIZE)), [0]]
    side = MPI.COMM_WORLD.Split(RANK == 0, RANK)
    inter = mpicache.wrap(side.Create_intercomm(0, MPI.COMM_WORLD, groups[RANK != 0][0]))
    internals.give_settings(monkeypatch, inter, make_comm(reproducible=True))
    inter.Allreduce(gpu.put(oracle.inexact(RANK, 999, "f4")), result := gpu.put(np.zeros(999, "f4")))
    expected = oracle.combined("SUM", [oracle.inexact(rank, 999, "f4") for rank in groups[RANK != 0]])
    assert gpu.get(result).tobytes() == expected.tobytes()
    inter.Free()
    side.Free()


def test_integers_still_go_to_the_library(planned_comm, takes):
    with takes("native"):
        Case("Allreduce", 3000, "i4").prepare(planned_comm(node_size=0, reproducible=True), places.HOST).run()


@pytest.mark.skipif(not MPI.REAL, reason="the library has no Fortran types")
def test_a_type_that_only_the_library_can_add_is_reported(make_comm, takes):
    with takes("native", "the MPI library chooses the order"):
        make_comm(node_size=0, reproducible=True).Allreduce(MPI.IN_PLACE, [np.ones(4, "f4"), MPI.REAL])
