"""mpicache.strided: a view with any strides is a buffer in every method, and nothing around it is written."""

import gc
import math
import weakref

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import cases
import internals
import layouts
import mpicache
import oracle
import places
from cases import Case
from libraries import LEFT, MESSAGE_FORMS, RANK, RIGHT, SIZE, TOTAL, on_two_ranks, pass_on
from mpicache import strided

WORLD = MPI.COMM_WORLD
SETTINGS = [{"node_size": 1}, {"node_size": 2}, {"own_gpu": True}, {"control_plane": "mpi"}]


@pytest.fixture(params=["host", "gpu"])
def place(request):
    return places.HOST if request.param == "host" else places.gpu()


class Carved:
    """For a Case: a place whose arrays are views of a matrix, with fences around them."""

    FENCE = 55
    CUTS = (np.s_[:, 1], np.s_[::-1, 2], np.s_[:, 2:0:-1])

    def __init__(self, place, cut):
        self.place, self.cut, self.wholes = place, self.CUTS[cut % len(self.CUTS)], {}

    def put(self, values):
        cut = self.CUTS[0] if len(values) % 2 and self.cut is self.CUTS[2] else self.cut
        whole = np.full((len(values) // (2 if cut is self.CUTS[2] else 1), 3), self.FENCE, values.dtype)
        whole[cut].flat = values
        array = self.place.put(whole)
        spec = strided(array[cut])
        self.wholes[id(spec)] = array, cut, spec
        return spec

    def get(self, spec):
        array, cut, _ = self.wholes[id(spec)]
        whole = self.place.get(array).copy()
        values, whole[cut] = whole[cut].flatten(), self.FENCE
        assert (whole == self.FENCE).all()
        return values


@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("count", [6, 1500])
def test_every_collective_takes_views_beside_contiguous_arrays(make_comm, place, form, count):
    comm = make_comm()
    for seed, method in enumerate(cases.METHODS):
        where = place if (RANK + seed) % 3 == 2 else Carved(place, seed + RANK)
        in_place = bool((seed + cases.FORMS.index(form)) % 2)
        Case(method, count + seed % 4, root=seed % SIZE, in_place=in_place, seed=seed).prepare(comm, where).run(form)


@pytest.mark.parametrize("changes", SETTINGS, ids=str)
def test_views_on_the_host_and_on_gpus_meet_in_any_layout_of_ranks(make_comm, gpu, changes):
    comm = make_comm(**changes)
    for seed, method in enumerate(cases.METHODS):
        where = Carved(places.HOST if RANK == 1 and seed % 2 else gpu, seed)
        Case(method, 1200, root=seed % SIZE, seed=seed).prepare(comm, where).run(cases.FORMS[seed % 3])


def test_views_pass_the_consistency_check(make_comm, place, monkeypatch):
    internals.install_check(monkeypatch)
    comm = make_comm(check=True)
    for seed, method in enumerate(cases.METHODS):
        where = place if RANK == 1 else Carved(place, seed)
        Case(method, 40, seed=seed).prepare(comm, where).run(cases.FORMS[seed % 3])


@pytest.mark.one_node
@pytest.mark.parametrize("method", ["Bcast", "Gather", "Scatter", "Allgather", "Alltoall"])
def test_on_gpus_a_copy_goes_from_view_to_view(make_comm, gpu, takes, method):
    comm = make_comm()
    with takes("direct"):
        Case(method, 1000).prepare(comm, Carved(gpu, 2 * (RANK % 2))).run()
    assert not any(pool["peak_bytes"] for pool in comm.pools.stats().values())


def test_statistics_say_when_a_view_is_copied(make_comm, gpu):
    with cases.counted() as seen:
        Case("Allreduce", 1000).prepare(make_comm(), Carved(gpu, 0)).run()
    assert ("Allreduce", "strided", "a view is copied, as reductions work on contiguous arrays") in seen.fallbacks


def test_a_persistent_collective_reads_and_writes_the_view_at_each_start(make_comm, place):
    array = place.put(np.ones((500, 2)))
    request = make_comm().Allreduce_init(MPI.IN_PLACE, strided(array[:, 1]))
    for turn in 1, 2, 3:
        MPI.Prequest.Startall([request])
        MPI.Request.Waitall([request])
        assert_array_equal(place.get(array), [[1, SIZE**turn]] * 500)
    request.Free()


def test_a_plain_copy_of_a_request_ends_only_when_the_view_is_written(make_comm, place):
    array = place.put(np.ones((5000, 2)))
    request = make_comm().Iallreduce(sendbuf=strided(array[:, 0]), recvbuf=strided(array[:, 1]))
    MPI.Request(request).Wait()
    assert_array_equal(place.get(array), [[1, SIZE]] * 5000)


def test_a_stream_ordered_call_takes_views(make_comm, gpu):
    comm, stream, array = make_comm(), gpu.new_stream(), gpu.put(np.zeros((900, 3)))
    gpu.device.wait(None)
    with gpu.on(stream):
        gpu.fill(array, RANK + 1, slowly=True)
    comm.Allreduce(MPI.IN_PLACE, strided(array[:, 0]), stream=stream)
    comm.Bcast(strided(array[:, 2]), stream=stream)
    gpu.finish(stream)
    assert_array_equal(gpu.get(array), [[TOTAL, RANK + 1, 1]] * 900)


def test_neighbors_and_w_forms_take_views(place):
    ring, array = mpicache.comm.Create_cart([SIZE], [False]), place.put(np.full((2 * SIZE, 4), RANK + 1.0))
    ring.Neighbor_allgather(strided(array[:1, 0]), strided(array[:2, 1]))
    layout = [2] * SIZE, list(range(0, 16 * SIZE, 16)), [MPI.DOUBLE] * SIZE
    ring.Alltoallw([strided(array[:, 0]), *layout], [strided(array[::-1, 3]), *layout])
    ring.Free()
    expected = np.full((2 * SIZE, 4), RANK + 1.0)
    expected[:2, 1], expected[::-1, 3] = (max(RANK, 1), min(RANK + 2, SIZE)), np.repeat(range(1, SIZE + 1), 2)
    assert_array_equal(place.get(array), expected)


def test_fused_calls_take_the_specs_too(make_comm, place):
    array = place.put(np.full((300, 3), RANK + 1.0))
    make_comm().Allreduce_many([strided(array[:, 0]), array[::-1, 2]])
    assert_array_equal(place.get(array), [[TOTAL, RANK + 1, TOTAL]] * 300)


@pytest.mark.parametrize("form", MESSAGE_FORMS)
@pytest.mark.skipif(SIZE != 2, reason="pass_on is for two ranks")
def test_every_form_of_message_takes_views(place, form):
    array, replaces = place.put(np.arange(300.0).reshape(100, 3) + RANK), form.endswith("replace")
    pass_on(form, strided(array[:, 0]), strided(array[::-1, 2]))
    expected = np.arange(300.0).reshape(100, 3) + RANK
    expected[:, 2] = (expected[:, 2] if replaces else expected[::-1, 0]) - RANK + LEFT
    assert_array_equal(place.get(array), expected)


def test_any_view_is_its_items_in_c_order(place):
    """Among them are empty ones, contiguous ones and those with no axes."""
    random, comm = np.random.default_rng(0), mpicache.comm
    for seed, dtype in enumerate(["u1", "i2", "f4", "c16", "f2", "bfloat16"] * 8):
        shape = layouts.shape(random, 2000)
        (outer, cut), (other, other_cut) = layouts.carving(random, shape), layouts.carving(random, shape[::-1])
        mine, lefts = (oracle.values(rank, math.prod(outer), dtype, seed).reshape(outer) for rank in (RANK, LEFT))
        expected = oracle.values(RANK, math.prod(other), dtype).reshape(other)
        send, recv, flat = place.put(mine), place.put(expected), place.put(np.zeros(math.prod(shape), dtype))
        comm.Sendrecv(strided(cut(send)), RIGHT, 0, strided(other_cut(recv)), LEFT)
        other_cut(expected).flat = cut(lefts).ravel()
        assert_array_equal(place.get(recv), expected, f"seed {seed}")
        comm.Allreduce(strided(cut(send)), flat)
        inputs = [cut(oracle.values(rank, mine.size, dtype, seed).reshape(outer)).ravel() for rank in range(SIZE)]
        assert_array_equal(place.get(flat), oracle.combined("SUM", inputs), f"seed {seed}")


def test_a_view_may_have_more_axes_than_the_kernel(make_comm, place):
    comm, values, cut = make_comm(), np.arange(3.0**7).reshape([3] * 7), (np.s_[::2],) * 7
    array, flat = place.put(values + RANK), np.zeros(2**7)
    comm.Sendrecv(strided(array[cut]), RIGHT, 0, flat, LEFT)
    assert_array_equal(flat, values[cut].ravel() + LEFT)
    comm.Bcast(strided(array[cut]))
    expected = values + RANK
    expected[cut] = values[cut]
    assert_array_equal(place.get(array), expected)


def test_records_and_reversed_bytes_can_be_sent(place):
    records, flat = np.zeros(6, "i2,u1"), np.zeros(9, "u1")
    records["f0"] = range(6)
    mpicache.comm.Sendrecv(strided(records[::2]), RIGHT, 0, flat, LEFT)
    assert flat.view(records.dtype)["f0"].tolist() == [0, 2, 4]
    mpicache.comm.Sendrecv(strided(place.put(np.arange(9, dtype="u1"))[::-1]), RIGHT, 0, flat, LEFT)
    assert flat.tolist() == list(range(8, -1, -1))


def test_mpi4py_itself_takes_the_spec_of_a_host_view():
    array, status = np.arange(12.0).reshape(4, 3), MPI.Status()
    WORLD.Sendrecv(strided(array[::-1, 0]), RIGHT, 0, strided(array[:, 1]), LEFT, status=status)
    assert array[:, 1].tolist() == [9, 6, 3, 0]
    assert status.Get_count(MPI.DOUBLE) == 4


def test_the_parts_of_a_spec_serve_as_any_others(place):
    array, flat = place.put(np.arange(12.0)), np.zeros(6)
    mpicache.comm.Sendrecv(list(strided(array[::-2])), RIGHT, 0, flat, LEFT)
    mpicache.comm.Sendrecv(strided(array[::2]), MPI.PROC_NULL, 0, strided(array[1::2]), MPI.PROC_NULL)
    assert flat.tolist() == [11, 9, 7, 5, 3, 1]
    with pytest.raises(TypeError, match="takes no count"):
        mpicache.comm.Send([strided(array[::2]), 3], RIGHT)
    with pytest.raises(mpicache.UnsupportedError, match="partition"):
        mpicache.comm.Psend_init(strided(array[::2]), 2, RIGHT)


def test_a_request_keeps_the_view_alive_and_then_lets_go(place):
    view, flat = place.put(np.arange(9000.0))[::3], np.zeros(3000)
    alive, request = weakref.ref(view), mpicache.comm.Isend(strided(view), RIGHT)
    del view
    mpicache.comm.Recv(flat, LEFT)
    request.Wait()
    del request
    gc.collect()
    assert alive() is None
    assert_array_equal(flat, range(0, 9000, 3))


@pytest.mark.parametrize("words", ["read-only", "share memory"])
def test_such_a_view_is_only_a_source(make_comm, words):
    comm, array, flat = make_comm(), np.ones(6000), np.zeros(3000)
    view = np.lib.stride_tricks.as_strided(array, [3000], [16 * (words == "read-only")], writeable=words != "read-only")
    comm.Sendrecv(strided(view), RIGHT, 0, flat, LEFT)
    assert_array_equal(flat, 1)
    comm.Allreduce(strided(view), flat)
    assert_array_equal(flat, SIZE)
    with pytest.raises(BufferError, match=words):
        comm.Recv(strided(view), LEFT)
    with pytest.raises((BufferError, ValueError)):
        WORLD.Recv(strided(view), LEFT)
    with pytest.raises(BufferError if RANK == 0 else mpicache.MismatchError, match=words):
        make_comm(eager_limit=0).Allreduce(flat, strided(view) if RANK == 0 else flat.copy())
    assert_array_equal(array, 1)


@pytest.mark.one_node
def test_with_no_room_for_a_copy_no_rank_is_left_waiting(make_comm, gpu):
    comm, array = make_comm(limit=0 if RANK == 0 else None), gpu.put(np.ones((3000, 2)))
    with pytest.raises(mpicache.OutOfMemoryError if RANK == 0 else mpicache.MismatchError):
        comm.Allreduce(MPI.IN_PLACE, strided(array[:, 0]))
    assert_array_equal(gpu.get(array), 1)


@pytest.mark.one_node
def test_a_request_raises_its_calls_error_and_leaves_the_view(make_comm, place):
    array = place.put(np.ones((3000, 2)))
    request = make_comm().Iallreduce(MPI.IN_PLACE, strided(array[:, 0]), MPI.MAX if RANK else MPI.SUM)
    if SIZE > 1:
        with pytest.raises(mpicache.MismatchError, match="different calls"):
            request.Wait()
    request.Wait()
    assert_array_equal(place.get(array), 1)
    # The error's traceback holds the copy.
    del request
    gc.collect()


def test_a_bare_view_is_refused_with_the_remedy(make_comm, place):
    comm, view = make_comm(eager_limit=0), place.put(np.ones((4, 4)))[:, 1]
    for call in lambda: comm.Bcast(view), lambda: comm.Send([view, MPI.DOUBLE], RIGHT):
        with pytest.raises(BufferError, match=r"mpicache\.strided"):
            call()
    with pytest.raises(TypeError, match="it is no array"):
        strided([1, 2])


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_an_array_that_has_only_dlpack():
    array = np.full((50, 2), RANK + 1.0)
    mpicache.comm.Allreduce(MPI.IN_PLACE, strided(OnlyDLPack(array[::-1, 1])))
    assert_array_equal(array, [[RANK + 1, TOTAL]] * 50)


@on_two_ranks
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_views(torch, dtype):
    tensor = torch.full((40, 3), RANK + 1, dtype=getattr(torch, dtype), device="cuda" if places.REAL_GPU else "cpu")
    mpicache.comm.Sendrecv(strided(tensor[:, 0]), RIGHT, 0, strided(tensor[:, 1]), LEFT)
    mpicache.comm.Allreduce(strided(tensor[:, 0]), strided(tensor.T[2]))
    assert tensor.tolist() == [[RANK + 1, LEFT + 1, TOTAL]] * 40
    with pytest.raises(BufferError, match=r"mpicache\.strided"):
        mpicache.comm.Send(tensor[:, 0], RIGHT)


@on_two_ranks
def test_a_jax_array_is_only_a_source(jnp):
    array, flat = jnp.arange(12.0).reshape(4, 3)[:, 1], np.zeros(4, "f4")
    mpicache.comm.Sendrecv(strided(array), RIGHT, 0, flat, LEFT)
    assert flat.tolist() == [1, 4, 7, 10]
    with pytest.raises(BufferError, match="read-only"):
        mpicache.comm.Recv(strided(array), LEFT)


def test_a_lowercase_method_refuses_a_spec_and_says_what_to_pass(gpu):
    for array in np.zeros((4, 4)), gpu.put(np.zeros((4, 4))):
        with pytest.raises(TypeError, match="takes the view itself"):
            mpicache.comm.isend(mpicache.strided(array[:, 1]), mpicache.comm.rank)
