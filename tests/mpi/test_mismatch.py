"""Ranks that make different calls all raise, no buffer changes, and the communicator goes on."""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import places
from cases import FORMS, METHODS, Case

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LAST = RANK == SIZE - 1
pytestmark = pytest.mark.skipif(SIZE == 1, reason="needs two ranks")

# What the others call, what the last rank calls, and words of each. `new` makes an array of so many times n items.
DIFFERENCES = {
    "method": ("Allreduce(new(), new())", "Scan(new(), new())", "Allreduce of", "Scan of"),
    "count": ("Allreduce(new(), new())", "Allreduce(new(2), new(2))", "of {n4} bytes", "of {n8} bytes"),
    "type": ("Allreduce(new(), new())", "Allreduce(new(1, 'i4'), new(1, 'i4'))", "float32", "int32"),
    "op": ("Allreduce(new(), new())", "Allreduce(new(), new(), MPI.MAX)", "SUM", "MAX"),
    "root": ("Bcast(new(), 0)", "Bcast(new(), root=1)", "root 0", "root 1"),
    "type of a copy": ("Bcast(new())", "Bcast(new(1, 'i4'))", "float32", "int32"),
    "type of blocks": ("Alltoall(new(S), new(S))", "Alltoall(new(S, 'i4'), new(S, 'i4'))", "float32", "int32"),
    "room": ("Allgather(new(), new(S))", "Allgather(new(), new(2 * S))", "counts of Allgather", "room for {n8}"),
}
ONLY_WITH_THE_CHECK = {
    "small and large": ("Bcast(new())", "Bcast(new(1 << 17))", "of {n4} bytes", "Bcast of"),
    "barrier": ("Barrier()", "Bcast(new())", "Barrier", "Bcast of"),
    "lowercase": ("allgather(1)", "allreduce(1)", "allgather", "allreduce, SUM"),
    "lowercase root": ("bcast(1)", "bcast(1, root=1)", "root 0", "root 1"),
    "lowercase op": ("reduce(1, MPI.MAX)", "reduce(1, min)", "MAX", "a function"),
    "form": ("Bcast(new())", "Ibcast(new()).Wait()", ": Bcast", "Ibcast"),
    "requests": ("Ibarrier().Wait()", "Iallgather(new(), new(S)).Wait()", "Ibarrier", "Iallgather"),
    "persistent": ("Bcast_init(new())", "Bcast_init(new(2))", "of {n4} bytes", "of {n8} bytes"),
    "constructor": ("Dup()", "Split()", "Dup", "Split"),
    "fused": ("Bcast_many([new()])", "Bcast(new())", "Bcast_many", "Bcast of"),
    "v form": ("Gatherv(new(), new(S))", "Gatherv(new(2), None)", "counts of Gatherv", "room for {n4} on rank 0"),
}


@pytest.fixture
def checked_comm(make_comm, monkeypatch):
    internals.install_check(monkeypatch)
    return make_comm(check=True)


def refused(comm, place, n, others, last, *words):
    arrays = []

    def new(times=1, dtype="f4"):
        arrays.append(place.put(np.full(n * times, RANK + 1, dtype)))
        return arrays[-1]

    with pytest.raises(mpicache.MismatchError) as caught:
        eval(compile(f"\ncomm.{last if LAST else others}", "job.py", "eval"), {**locals(), "MPI": MPI, "S": SIZE})
    for each in words:
        assert each.format(n4=4 * n, n8=8 * n) in str(caught.value)
    for array in arrays:
        assert_array_equal(place.get(array), RANK + 1)
    Case("Allreduce", n).prepare(comm, place).run()
    return str(caught.value)


@pytest.mark.parametrize("difference", DIFFERENCES)
@pytest.mark.parametrize("place", [lambda: places.HOST, places.gpu], ids=["host", "gpu"])
def test_calls_that_exchange_are_always_compared(make_comm, place, difference):
    message = refused(make_comm(eager_limit=1024), place(), 1000, *DIFFERENCES[difference])
    assert difference == "room" or f"; rank {SIZE - 1}: " in message


@pytest.mark.parametrize("other", ["new(2)", "new(1, 'i4')"])
def test_a_mismatch_names_the_form_that_each_rank_called(make_comm, other):
    words = ": Bcast of {n4} bytes", f"rank {SIZE - 1}: Ibcast of"
    refused(make_comm(eager_limit=1024), places.HOST, 1000, "Bcast(new())", f"Ibcast({other}).Wait()", *words)


def test_on_several_nodes_a_mismatch_tells_counts_of_one_sum_apart(make_comm):
    usual = "Allgatherv(MPI.IN_PLACE, [new(S), [1000] * S])"
    odd = "Allgatherv(MPI.IN_PLACE, [new(S), [1000] * (S - 2) + [999, 1001]])"
    message = refused(make_comm(eager_limit=1024, node_size=1), places.gpu(), 1000, usual, odd)
    assert message.count("counts #") == 2


@pytest.mark.parametrize("difference", DIFFERENCES | ONLY_WITH_THE_CHECK)
def test_the_check_compares_every_call_and_gives_its_line(checked_comm, difference):
    assert "at job.py:2" in refused(checked_comm, places.HOST, 4, *(DIFFERENCES | ONLY_WITH_THE_CHECK)[difference])


@pytest.mark.parametrize("form", ["Allreduce", "Iallreduce", "Allreduce_init"])
def test_with_the_check_a_small_call_that_one_rank_cannot_make_leaves_nobody_waiting(checked_comm, form):
    data = np.ones(8)
    with pytest.raises(ValueError, match="mismatch in send count 8 and receive count 4") as caught:
        getattr(checked_comm, form)(data, np.zeros(4 if LAST else 8)).Wait()
    assert isinstance(caught.value, mpicache.MismatchError) != LAST
    assert checked_comm.allreduce(1) == SIZE


@pytest.mark.parametrize("place", [lambda: places.HOST, places.gpu], ids=["host", "gpu"])
def test_the_check_sees_an_overlap_in_a_call_like_one_that_it_has_passed(checked_comm, place):
    data = place().put(np.ones(16, "f2"))
    checked_comm.Allreduce(data[:8], data[8:])
    with pytest.raises(ValueError, match="overlap"):
        checked_comm.Allreduce(data[:8], data[4:12] if LAST else data[8:])


@pytest.mark.parametrize("form", FORMS)
def test_the_check_passes_valid_calls(checked_comm, gpu, form):
    for seed, method in enumerate(METHODS * 2):
        place, count = (gpu, 700) if seed % 3 == 0 else (places.HOST, 5)
        case = Case(method, count, root=seed % SIZE, in_place=seed >= len(METHODS), seed=seed)
        case.prepare(checked_comm, place).run(form)


def test_the_check_passes_what_mpi_lets_ranks_spell_differently(checked_comm):
    comm, data = checked_comm, np.arange(4.0) * (RANK == 0)
    comm.barrier() if LAST else comm.Barrier()
    comm.Bcast([data, MPI.BYTE] if LAST else data)
    assert_array_equal(data, np.arange(4.0))
    comm.Reduce_scatter(np.ones(SIZE), block := np.zeros(1))
    assert block == SIZE
    # A nonblocking call must not wait for the gate.
    if LAST:
        comm.recv(source=0)
    request = comm.Iallreduce(MPI.IN_PLACE, block)
    if RANK == 0:
        comm.ssend(None, SIZE - 1)
    request.Wait()
    ring = comm.Create_cart([SIZE], [True])
    assert ring.neighbor_allgather(RANK) == [(RANK - 1) % SIZE, (RANK + 1) % SIZE]
    ring.Free()


@pytest.mark.parametrize("spelling", [MPI.BYTE, MPI.UNSIGNED_CHAR, MPI.SIGNED_CHAR])
def test_bytes_match_any_type_in_a_large_copy(make_comm, gpu, spelling):
    data = gpu.put(np.arange(1000.0) * (RANK == 0))
    make_comm(eager_limit=1024).Bcast([data, spelling] if LAST else data)
    assert_array_equal(gpu.get(data), np.arange(1000.0))


@pytest.mark.parametrize("method", ["Allreduce", "Bcast", "Allgather", "Alltoallv"])
def test_a_count_past_one_ranks_buffer_is_refused_before_any_peer_is_touched(route, method):
    n, comm = 1000, route.comm
    if method == "Alltoallv" and not internals.starts_with_exchange(comm, method, 0):
        pytest.skip("such calls are compared only with the check")
    sizes = {"Allreduce": (n, n), "Bcast": (n,), "Allgather": (n, n * SIZE), "Alltoallv": (n * SIZE,) * 2}[method]
    arrays = [route.place.put(np.full(size - LAST, RANK + 1.0)) for size in sizes]
    with pytest.raises(ValueError) as caught:
        getattr(comm, method)(*([array, n, MPI.DOUBLE] for array in arrays))
    assert isinstance(caught.value, mpicache.MismatchError) != LAST
    for array in arrays:
        assert_array_equal(route.place.get(array), RANK + 1)
