"""Sendrecv, Alltoallw and the neighbour collectives on a stream."""

from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import cases
import internals
import mpicache
import places
from libraries import LEFT, RANK, RIGHT, SIZE

pytestmark = pytest.mark.mpi(min_size=2)
on_the_fake = pytest.mark.skipif(places.REAL_GPU, reason="needs two GPUs")


@pytest.fixture
def stream(gpu):
    with gpu.on(stream := gpu.new_stream()):
        yield stream


@pytest.fixture(params=[{}, {"own_gpu": True}, {"control_plane": "mpi"}], ids=str)
def comm(request, make_comm):
    return make_comm(node_size=0, **request.param)


@pytest.fixture
def cart():
    """Makes a ring or a line with a communicator's parameters."""
    made = []

    def make(periodic=True, **changes):
        made.append(internals.set_up(MPI.COMM_WORLD.Create_cart([SIZE], [periodic]), **{"node_size": 0} | changes))
        return made[-1]

    yield make
    for each in made:
        each.Free()


def zeros(gpu, *shapes, kind="plain"):
    arrays = [gpu.put(np.zeros(shape), kind) for shape in shapes]
    gpu.device.wait(None)
    return arrays


def fill_late(gpu, array, value, slow_rank):
    if slow_rank == RANK:
        gpu.pause()
    gpu.fill(array, value)


def why_it_blocked(seen):
    return " ".join(reason for _, transport, reason in seen.fallbacks if transport == "stream")


@pytest.mark.parametrize("kind", ["plain", "virtual"])
def test_values_go_round_a_ring_while_one_stream_is_held_up(comm, gpu, stream, takes, kind):
    first, second = zeros(gpu, 70_000, 70_000, kind=kind)

    def steps():
        gpu.fill(first, RANK)
        for _ in range(2):
            comm.Sendrecv(first, RIGHT, 0, second, LEFT, stream=stream)
            gpu.fill(first, -1)
            comm.Sendrecv(second, RIGHT, 0, first, LEFT, stream=stream)
            gpu.add(first, 10)

    steps()
    gpu.finish(stream)
    for slow_rank in 0, 1:
        with gpu.held(stream if slow_rank == RANK else None) as is_held, takes("direct"):
            steps()
            comm.Barrier()
            assert is_held()
        gpu.finish(stream)
        assert_array_equal(gpu.peek(first), (RANK - 4) % SIZE + 20)


def test_faces_of_one_array_wildcards_open_ends_and_the_status(comm, gpu, stream, takes):
    (u,), status = zeros(gpu, (9, 6)), MPI.Status()
    fill_late(gpu, u, RANK + 1, 0)
    dest, source = RIGHT if RIGHT else MPI.PROC_NULL, MPI.ANY_SOURCE if RANK else MPI.PROC_NULL
    with takes("direct"):
        comm.Sendrecv(
            mpicache.strided(u[2:, 4]), dest, 7, mpicache.strided(u[:, 0]), source, status=status, stream=stream
        )
    gpu.finish(stream)
    expected = np.full((9, 6), RANK + 1)
    expected[:7, 0] = RANK or 1
    assert_array_equal(gpu.peek(u), expected)
    told = status.source, status.tag, status.Get_count(MPI.DOUBLE)
    assert told == (LEFT, 7, 7) if RANK else status.source == MPI.PROC_NULL


def test_only_the_two_ends_take_part_and_a_rank_may_be_both(comm, gpu, stream):
    sent, received = zeros(gpu, 10, 10)
    gpu.fill(sent, RANK + 1)
    other = 1 - RANK if RANK < 2 else RANK
    for peer in other, RANK:
        comm.Sendrecv(sent, peer, 0, received, peer, stream=stream)
        gpu.finish(stream)
        assert_array_equal(gpu.peek(received), peer + 1)


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("host source", "not on the stream's GPU"),
        ("host target", "not on the stream's GPU"),
        ("async", "cannot export"),
        ("irregular", "irregular"),
        ("mapping", "injected"),
        ("nodes", "another node"),
        ("not set up", "not set up"),
    ],
)
def test_a_message_that_cannot_be_queued_waits_and_says_so(make_comm, gpu, stream, monkeypatch, cause, words):
    comm, odd = make_comm(node_size=int(cause == "nodes")), RANK == 1
    if cause == "not set up":
        comm = comm.Create_group(comm.group)
    filled, received = zeros(gpu, 100, 100, kind="async" if odd and cause == "async" else "plain")
    fill_late(gpu, filled, RANK + 1, 0)
    sent = np.full(100, 2.0) if odd and cause == "host source" else filled
    received = np.zeros(100) if odd and cause == "host target" else received
    shuffled = MPI.DOUBLE.Create_indexed([1, 2, 97], [99, 0, 2]).Commit()
    if odd and cause == "mapping":
        monkeypatch.setattr(gpu.device, "open", mock.Mock(side_effect=RuntimeError("injected")))
    with cases.counted() as seen:
        spec = [sent, 1, shuffled] if odd and cause == "irregular" else sent
        comm.Sendrecv(spec, RIGHT, 0, received, LEFT, status=(status := MPI.Status()), stream=stream)
    shuffled.Free()
    gpu.finish(stream)
    assert_array_equal(received if isinstance(received, np.ndarray) else gpu.peek(received), LEFT + 1)
    assert (status.source, status.Get_count(MPI.DOUBLE)) == (LEFT, 100)
    assert words in why_it_blocked(seen) or not odd
    if cause == "not set up":
        comm.Free()


@pytest.mark.parametrize("first", ["send", "receive"])
@pytest.mark.parametrize("staged", ["neither", "both", "from 0", "from 1"])
def test_the_other_end_may_make_the_two_halves_one_after_the_other(make_comm, gpu, stream, staged, first):
    comm = make_comm(node_size=int(staged == "both"))
    sent, received = zeros(gpu, 70_000, 70_000, kind="async" if staged == f"from {RANK}" else "plain")
    gpu.fill(sent, RANK + 1)
    halves = [(sent, 0, 0, None, MPI.PROC_NULL), (None, MPI.PROC_NULL, 0, received, 0)][:: 1 if first == "send" else -1]
    for arguments in [[(sent, 1, 0, received, 1)], halves, []][min(RANK, 2)]:
        comm.Sendrecv(*arguments, stream=stream)
    gpu.finish(stream)
    assert_array_equal(gpu.peek(received), max(0, 2 - RANK))


def test_bad_messages_raise_what_mpi_raises_or_a_mismatch(comm, gpu, stream):
    sent, received = zeros(gpu, 10, 10)
    for arguments in (SIZE, 0, received, LEFT), (RIGHT, -5, received, LEFT), (RIGHT, 0, received[:5], LEFT):
        with pytest.raises(MPI.Exception):
            comm.Sendrecv(sent, *arguments, stream=stream)
    with pytest.raises(ValueError, match="overlap"):
        comm.Sendrecv(sent[:6], RIGHT, 0, sent[4:], LEFT, stream=stream)
    with pytest.raises(mpicache.MismatchError, match="has tag 1"):
        comm.Sendrecv(sent, RIGHT, 1, received, LEFT, 2, stream=stream)
    for array in sent, np.ones(3):
        comm.Sendrecv(array, RIGHT, 0, array[::-1].copy() if array is not sent else received, LEFT, stream=None)


def test_the_mappings_of_freed_arrays_are_closed(make_comm, gpu, stream):
    comm, (received,) = make_comm(node_size=0), zeros(gpu, 10)
    with internals.counting_mappings(gpu.device) as opened:
        for value in range(6):
            (sent,) = zeros(gpu, 10, kind="unpooled")
            gpu.fill(sent, value)
            comm.Sendrecv(sent, RIGHT, 0, received, LEFT, stream=stream)
            gpu.finish(stream)
            assert_array_equal(gpu.peek(received), value)
    assert len(opened) <= 2


@on_the_fake
@pytest.mark.parametrize("loses", [(), ("reads",)])
def test_a_link_between_two_gpus_is_tested_first(make_comm, monkeypatch, loses):
    comm, gpu = make_comm(node_size=0), places.gpu(1)
    monkeypatch.setattr(gpu.device, "loses", loses)
    sent, received = gpu.put(np.full(100, RANK + 1.0)), gpu.put(np.zeros(100))
    gpu.device.wait(None)
    with cases.counted() as seen:
        comm.Sendrecv(sent, RIGHT, 0, received, LEFT, stream=gpu.new_stream())
    assert_array_equal(gpu.get(received), LEFT + 1)
    assert ("corrupts data" in why_it_blocked(seen)) == bool(loses)


def neighbour_call(comm, method, sent, received, stream):
    """Each block has 3 of the 4 places that it could take, unless the method has no counts."""
    blocks, words = ([3, 3], [0, 4]), ([3, 3], [0, 32], [MPI.DOUBLE] * 2)
    arguments = {
        "Neighbor_allgather": (sent[:4], received),
        "Neighbor_allgatherv": (sent[:3], [received, blocks]),
        "Neighbor_alltoall": (sent, received),
        "Neighbor_alltoallv": ([sent, blocks], [received, blocks]),
        "Neighbor_alltoallw": ([sent, *words], [received, *words]),
    }[method]
    getattr(comm, method)(*arguments, stream=stream)


@pytest.mark.parametrize("layout", ["ring", "line", "own gpus", "nodes"])
@pytest.mark.parametrize("method", ["allgather", "allgatherv", "alltoall", "alltoallv", "alltoallw"])
def test_neighbour_collectives_give_what_the_library_does(cart, gpu, stream, layout, method):
    comm = cart(layout != "line", own_gpu=layout == "own gpus", node_size=int(layout == "nodes"))
    values, expected = np.arange(8.0) + 10 * RANK + 1, np.zeros(8)
    neighbour_call(comm, f"Neighbor_{method}", values, expected, None)
    source, (sent, received) = gpu.put(values), zeros(gpu, 8, 8)
    if RANK == 1:
        gpu.pause()
    gpu.copy(sent, source)
    with cases.counted() as seen:
        neighbour_call(comm, f"Neighbor_{method}", sent, received, stream)
    gpu.fill(sent, -1)
    gpu.finish(stream)
    assert_array_equal(gpu.peek(received), expected)
    assert "several nodes" in why_it_blocked(seen) if layout == "nodes" else not seen.fallbacks


@pytest.mark.parametrize("obstacle", [None, "in place", "async"])
def test_a_transpose_by_alltoallw(comm, gpu, stream, obstacle):
    shape = 3, 2 * SIZE
    types = [MPI.DOUBLE.Create_subarray(shape, (3, 2), (0, 2 * rank)).Commit() for rank in range(SIZE)]
    sent, received = zeros(gpu, shape, shape, kind="async" if obstacle == "async" and RANK == 1 else "plain")
    specs = [[array, [1] * SIZE, [0] * SIZE, types] for array in (sent, received)]
    fill_late(gpu, received if obstacle == "in place" else sent, RANK + 1, 0)
    with cases.counted() as seen:
        comm.Alltoallw(MPI.IN_PLACE if obstacle == "in place" else specs[0], specs[1], stream=stream)
    for each in types:
        each.Free()
    gpu.finish(stream)
    assert_array_equal(gpu.peek(received), np.broadcast_to(np.repeat(range(1, SIZE + 1), 2), shape))
    assert bool(why_it_blocked(seen)) == bool(obstacle)


@pytest.mark.parametrize("fault", ["method", "stream", "buffer"])
def test_all_ranks_hear_of_a_neighbour_collective_that_differs_on_one(cart, gpu, stream, fault):
    comm, (sent, received) = cart(), zeros(gpu, 8, 8)
    fault = fault if RANK == 1 else None
    with pytest.raises(TypeError if fault in ("stream", "buffer") else mpicache.MismatchError):
        method = comm.Neighbor_allgather if fault == "method" else comm.Neighbor_alltoall
        method("text" if fault == "buffer" else sent[:4], received, stream="default" if fault == "stream" else stream)
    comm.Neighbor_alltoall(sent, received, stream=stream)
    gpu.finish(stream)
