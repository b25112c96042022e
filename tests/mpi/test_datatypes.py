"""Derived datatypes on device arrays: the right bytes, no others, and few copies."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import oracle
import places

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE


@st.composite
def derived(draw, inner):
    base, n = draw(inner), draw(st.integers(1, 3))
    lengths = draw(st.lists(st.integers(0, 3), min_size=n, max_size=n))
    starts = [3 * place for place in draw(st.permutations(range(n + 1)))[:n]]
    offsets = [start * base.extent for start in starts]
    order = draw(st.sampled_from([MPI.ORDER_C, MPI.ORDER_F]))
    makers = [
        base.Dup,
        lambda: base.Create_contiguous(n),
        lambda: base.Create_vector(n, lengths[0] or 1, 3),
        lambda: base.Create_hvector(n, 2, 3 * base.extent + 1),
        lambda: base.Create_indexed(lengths, starts),
        lambda: base.Create_hindexed(lengths, offsets),
        lambda: base.Create_indexed_block(2, starts),
        lambda: base.Create_hindexed_block(1, offsets),
        lambda: base.Create_resized(base.lb, base.extent + n),
        lambda: base.Create_subarray([3, 4], [n, 2], [3 - n, 1], order),
        lambda: base.Create_darray(2, 1, [5], [MPI.DISTRIBUTE_CYCLIC], [n], [2]),
        lambda: MPI.Datatype.Create_struct([n, 2], [8, 0], [base, MPI.SHORT]),
    ]
    return draw(st.sampled_from(makers))()


@pytest.mark.skipif(SIZE > 1, reason="involves no other rank")
@settings(max_examples=150)
@given(st.recursive(st.sampled_from([MPI.BYTE, MPI.INT, MPI.SHORT_INT, MPI.DOUBLE_INT]), derived, max_leaves=3))
def test_runs_and_layouts_are_what_the_library_packs(datatype):
    datatype.Commit()
    first, length = datatype.Get_true_extent()
    source, packed = oracle.values(0, max(0, first + length) + 1, "u1"), np.zeros(datatype.size, "u1")
    MPI.COMM_SELF.Sendrecv([source, 1, datatype], 0, 0, packed, 0, 0)
    pieces = [source[start : start + nbytes] for start, nbytes in internals.unit("datatype runs").of_datatype(datatype)]
    assert_array_equal(np.concatenate([packed[:0], *pieces]), packed)
    layouts = internals.unit("datatype layouts")
    if layout := layouts.of_datatype(datatype):
        assert_array_equal(np.concatenate([source[at : at + layout.run] for at in layouts.starts(layout)]), packed)


@pytest.fixture
def copies(gpu, monkeypatch):
    """Returns how many copies and copying kernels have been queued. Only the fake GPU sees the compiled module's."""
    watched = [(gpu.device.stream, name) for name in ("copy", "upload", "copy_runs", "copy_strided")]
    if not places.REAL_GPU:
        watched += [(stream, "queue") for stream in gpu.message_streams()]
    spies = [mock.Mock(wraps=getattr(stream, name)) for stream, name in watched]
    for (stream, name), spy in zip(watched, spies, strict=True):
        monkeypatch.setattr(stream, name, spy)
    return lambda: sum(spy.call_count for spy in spies)


def test_a_transpose_by_alltoallw_with_subarrays(make_comm, gpu, copies, direct_messages):
    n = 128 if places.REAL_GPU or SIZE == 2 else 24
    cuts = np.linspace(0, n, SIZE + 1).astype(int)
    counts, mine = np.diff(cuts), slice(cuts[RANK], cuts[RANK + 1])
    whole = oracle.values(0, n**3, "c8").reshape(n, n, n)
    send, recv = gpu.put(whole[mine]), gpu.put(np.zeros_like(whole[:, :, mine], order="C"))

    def slabs(shape, axis):
        along = np.eye(3, dtype=int)[axis]
        return [
            MPI.C_FLOAT_COMPLEX.Create_subarray(shape, np.where(along, count, shape), along * start).Commit()
            for count, start in zip(counts, cuts, strict=False)
        ]

    types = slabs(whole[mine].shape, 2), slabs(whole[:, :, mine].shape, 0)
    comm = make_comm(direct_messages=direct_messages)
    comm.Alltoallw([send, types[0]], [recv, types[1]])
    assert_array_equal(gpu.get(recv), whole[:, :, mine])
    # On a shared GPU one rank may copy every rank's blocks, each as it comes. A small upload is four rows.
    assert copies() <= (max(SIZE, 8) * SIZE if internals.has_channels(comm) else 6)


def column(rows, columns, index):
    return MPI.DOUBLE.Create_subarray([rows, columns], [rows, 1], [0, index]).Commit()


@pytest.mark.parametrize("rows", [4, 500])
@pytest.mark.parametrize("limit", [None, 0], ids=["pinned", "no pinned memory"])
def test_pending_receives_into_one_array_keep_each_others_bytes(make_comm, gpu, rows, limit, direct_messages):
    """Their spans overlap. The types are freed at once, and the interior is rewritten in the meantime."""
    comm, values = make_comm(limit=limit, direct_messages=direct_messages), np.arange(rows * 6.0).reshape(rows, 6)
    grid, types = gpu.put(values + RANK), [column(rows, 6, index) for index in (0, 5, 4, 1)]
    requests = [comm.Irecv([grid, 1, types[0]], LEFT, 0), comm.Irecv([grid, 1, types[1]], RIGHT, 1)]
    comm.Sendrecv(np.array([-1.0]), RANK, 9, grid[1][2:3], RANK, 9)
    comm.Barrier()
    requests += [comm.Isend([grid, 1, types[2]], RIGHT, 0), comm.Isend([grid, 1, types[3]], LEFT, 1)]
    for datatype in types:
        datatype.Free()
    MPI.Request.Waitall(requests)
    expected = values + RANK
    expected[:, 0], expected[:, 5], expected[1, 2] = values[:, 4] + LEFT, values[:, 1] + RIGHT, -1
    assert_array_equal(gpu.get(grid), expected)


def test_a_sparse_type_needs_scratch_for_its_data_alone(make_comm, gpu):
    comm, grid, datatype = make_comm(), gpu.put(np.full((100, 5000), RANK + 1.0)), column(100, 5000, 7)
    comm.Bcast([grid, 1, datatype])
    assert gpu.get(grid).sum() == (RANK + 1) * 499_900 + 100
    assert comm.pools.stats()["pinned"]["peak_bytes"] <= 4096


@pytest.mark.parametrize("sent", [0, 3, 41, 20_000])
def test_a_short_message_fills_only_the_start_of_a_type(gpu, sent):
    datatype = MPI.INT.Create_vector(40, 3000, 3001).Commit()
    array, expected = gpu.put(np.zeros(40 * 3001, "i4")), np.zeros((40, 3001), "i4")
    mpicache.comm.Sendrecv(np.ones(sent, "i4"), RIGHT, 0, [array, 1, datatype], LEFT)
    expected[:, :3000].flat[:sent] = 1
    assert_array_equal(gpu.get(array), expected.ravel())


@pytest.mark.parametrize("count", [2, 2000])
@pytest.mark.parametrize("form", ["Allgather", "Iallgather", "Allgather_init"])
def test_columns_gathered_through_a_resized_type(make_comm, gpu, count, form):
    comm, place = make_comm(), gpu if RANK != 1 else places.HOST
    datatype = MPI.INT.Create_vector(count, 1, SIZE + 1).Create_resized(0, 4).Commit()
    recv = place.put(np.full((count, SIZE + 1), -1, "i4"))
    request = getattr(comm, form)(place.put(np.full(count, RANK, "i4")), [recv, 1, datatype])
    datatype.Free()
    if form.endswith("_init"):
        request.Start()
    if request is not None:
        request.Wait()
        request.free()
    assert_array_equal(place.get(recv), np.tile([*range(SIZE), -1], (count, 1)))


@pytest.mark.mpi(min_size=2)
def test_a_derived_type_goes_direct_unless_it_is_irregular(make_comm, gpu, takes):
    comm, values = make_comm(), np.arange(4000, dtype="i4")
    for datatype, expected, way in (
        (MPI.INT.Create_contiguous(2), values, ["direct"]),
        (MPI.INT.Create_indexed([1, 1], [1, 0]), values ^ 1, ["direct"]),
        (
            MPI.INT.Create_indexed([1, 3], [3, 0]),
            np.roll(values.reshape(-1, 4), -1, 1).ravel(),
            ["staged", None, "irregular"],
        ),
    ):
        array = gpu.put(values * (RANK == 0))
        with takes(*way):
            comm.Bcast([array, datatype.Commit()] if RANK else array)
        assert_array_equal(gpu.get(array), expected if RANK else values)
        datatype.Free()


@pytest.mark.parametrize("count", [3, 3000])
def test_a_users_op_sees_the_layout_of_its_type(make_comm, gpu, count):
    def add_firsts(left, right, datatype):
        np.frombuffer(right, "f8")[::2] += np.frombuffer(left, "f8")[::2]

    datatype, op = MPI.DOUBLE.Create_resized(0, 16).Commit(), MPI.Op.Create(add_firsts, commute=True)
    send, recv = gpu.put(np.ones(2 * count)), gpu.put(np.full(2 * count, -5.0))
    make_comm().Allreduce([send, datatype], [recv, datatype], op)
    assert_array_equal(gpu.get(recv), [SIZE, -5] * count)
    op.Free()


@pytest.mark.parametrize("count", [3, 3000])
def test_the_padding_of_a_pair_type_is_left_alone(make_comm, gpu, count):
    pairs = np.zeros(count, "f8,i4,i4")
    pairs["f0"], pairs["f1"], pairs["f2"] = RANK, RANK, 100 + RANK
    array = gpu.put(pairs.view("u1"))
    make_comm().Allreduce(MPI.IN_PLACE, [array, MPI.DOUBLE_INT], MPI.MAXLOC)
    assert gpu.get(array).view(pairs.dtype).tolist() == [(SIZE - 1, SIZE - 1, 100 + RANK)] * count


def test_the_runs_of_a_type_on_the_host_are_never_worked_out(make_comm, monkeypatch):
    searches = internals.spy(monkeypatch, "find a datatype's runs")
    transposed = MPI.INT.Create_vector(50, 1, 50).Create_resized(0, 4).Create_contiguous(50).Create_resized(0, 10_000)
    values = np.arange(2500, dtype="i4").reshape(50, 50)
    array = values * (RANK == 0)
    make_comm().Bcast([array, transposed.Commit()] if RANK else array)
    assert_array_equal(array, values.T if RANK else values)
    assert not searches


@pytest.mark.parametrize("count", [2, 2000])
def test_absolute_addresses(make_comm, gpu, count):
    comm, arrays, host = make_comm(), [gpu.put(np.full(count, RANK + value)) for value in (1.0, 5.0)], np.ones(count)
    both, mixed = (
        MPI.DOUBLE.Create_hindexed_block(count, [gpu.address(arrays[0]), address]).Commit()
        for address in (gpu.address(arrays[1]), host.ctypes.data)
    )
    comm.Bcast([MPI.BOTTOM, 1, both])
    assert [set(gpu.get(array)) for array in arrays] == [{1}, {5}]
    with pytest.raises(mpicache.Error, match="on the host or on one GPU"):
        comm.Send([MPI.BOTTOM, 1, mixed], RIGHT)
    with pytest.raises(NotImplementedError, match="a reduction cannot"):
        comm.Allreduce(MPI.IN_PLACE, [MPI.BOTTOM, 1, both])


def test_a_freed_types_handle_names_a_new_one(gpu):
    for stride in (2, 3, 4):
        array, datatype = gpu.put(np.zeros(8, "i4")), MPI.INT.Create_vector(2, 1, stride).Commit()
        mpicache.comm.Sendrecv(np.ones(2, "i4"), RANK, 0, [array, 1, datatype], RANK)
        datatype.Free()
        assert np.flatnonzero(gpu.get(array)).tolist() == [0, stride]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("where", ["below the base", "at absolute addresses", "with no extent"])
def test_a_request_for_alltoall_in_place_reads_what_its_types_select(make_comm, where, persistent):
    comm, rows = make_comm(node_size=1), np.zeros((SIZE, 4), "i8")
    base, offsets = MPI.buffer.fromaddress(rows[-1].ctypes.data, 0), [32 * (peer + 1 - SIZE) for peer in range(SIZE)]
    if where == "below the base":
        selected, types, counts = slice(0, 2), [MPI.INT64_T.Dup() for _ in rows], [2] * SIZE
    elif where == "at absolute addresses":
        selected, base, offsets, counts = slice(0, 4, 2), MPI.BOTTOM, [0] * SIZE, [1] * SIZE
        types = [MPI.INT64_T.Create_hindexed_block(1, [row.ctypes.data, row.ctypes.data + 16]).Commit() for row in rows]
    else:
        selected, offsets, counts = slice(1, 4, 2), [offset + 8 for offset in offsets], [1] * SIZE
        gapped = MPI.INT64_T.Create_vector(2, 1, 2)
        types = [gapped.Create_resized(0, 0).Commit() for _ in rows]
        gapped.Free()
    start = comm.Alltoallw_init if persistent else comm.Ialltoallw

    def values(ranks, peers):
        return np.reshape(1000 * ranks + 10 * peers, (-1, 1)) + np.arange(4)

    expected = values(RANK, np.arange(SIZE))
    rows[:] = 0 if persistent else expected
    request = start(MPI.IN_PLACE, [base, counts, offsets, types])
    for datatype in types:
        datatype.Free()
    if persistent:
        rows[:] = expected
        request.Start()
    request.Wait()
    if persistent:
        request.Free()
    expected[:, selected] = values(np.arange(SIZE), RANK)[:, selected]
    assert_array_equal(rows, expected)


@pytest.mark.parametrize("length", [0, 64])
def test_a_raw_device_pointer_is_bounded_by_its_allocation(make_comm, gpu, length):
    comm, array, gathered = make_comm(), gpu.put(np.arange(16.0)), gpu.put(np.zeros(8 * SIZE))
    spaced, pointer = MPI.DOUBLE.Create_resized(0, 16).Commit(), MPI.buffer.fromaddress(gpu.address(array), length)
    comm.Allgatherv([pointer, 8, spaced], [gathered, [8] * SIZE, MPI.DOUBLE])
    assert_array_equal(gpu.get(gathered), list(range(0, 16, 2)) * SIZE)
    comm.Allreduce(MPI.IN_PLACE, [pointer, 16, MPI.DOUBLE])
    assert_array_equal(gpu.get(array), SIZE * np.arange(16))
    with pytest.raises(ValueError, match="do not fit"):
        comm.Send([pointer, 1 << 36, spaced], RIGHT)
    spaced.Free()
