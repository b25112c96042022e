"""Being a drop-in: buffer specs, refusals and statistics."""

import array
import json

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import places

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LARGE = 150_000


def test_comm_is_the_world_as_a_real_intracomm():
    assert isinstance(mpicache.comm, MPI.Intracomm)
    mpicache.comm.free()  # As in mpi4py, this spares a predefined communicator.
    assert mpicache.comm == WORLD
    assert mpicache.comm.allreduce(1) == SIZE


SPECS = {
    "typed": (lambda a: [a, MPI.INT], 0, 4000),
    "tuple": (lambda a: (a, MPI.INT32_T), 0, 4000),
    "code": (lambda a: [a, "i"], 0, 4000),
    "count": (lambda a: [a, 3000], 0, 3000),
    "count-type": (lambda a: [a, np.int64(3000), MPI.INT], 0, 3000),
    "no-count": (lambda a: [a, None, MPI.INT], 0, 4000),
    "pair": (lambda a: [a, (3000, 5)], 5, 3005),
    "pair-type": (lambda a: [a, [None, 5], MPI.INT], 5, 4000),
    "four": (lambda a: [a, 3000, 5, MPI.INT], 5, 3005),
}


def test_every_simple_spec(route, takes):
    values = np.arange(4000, dtype="i4")
    for name, (spec, start, stop) in SPECS.items():
        send, recv = route.place.put(values), route.place.put(-values)
        with takes(route.transport):
            route.comm.Allreduce(spec(send), spec(recv))
        expected = -values
        expected[start:stop] *= -SIZE
        assert_array_equal(route.place.get(recv), expected, name)


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("codes", ["lq", "ql", "LQ", "ll", "qq", "dd", "fi", "DD", "hh"])
def test_a_spec_means_its_datatype_whatever_mpi4py_would_infer(codes, offset):
    def spec(code, value):
        data = np.ndarray(4, code, bytearray(80), offset)
        data.view(codes[0])[:] = value
        return [data, MPI.Datatype.fromcode(codes[0])]

    total, at_root, copy = spec(codes[1], 0), spec(codes[1], 0), spec(codes[1], RANK + 1)
    mpicache.comm.Allreduce(spec(codes[0], 1), total)
    mpicache.comm.Reduce(spec(codes[0], 1), at_root)
    mpicache.comm.Bcast(copy)
    for (data, _), expected in (total, SIZE), (at_root, SIZE * (RANK == 0)), (copy, 1):
        assert_array_equal(data.view(codes[0]), expected)


@pytest.mark.parametrize("count", [2, 2000])
@pytest.mark.parametrize("method", ["Allreduce", "Scan", "Reduce_scatter_block", "Reduce_scatter"])
def test_an_inferred_type_meets_any_name_for_it(route, method, count):
    for datatype in MPI.LONG, MPI.LONG_LONG, MPI.INT64_T:
        send = route.place.put(np.ones(count * (SIZE if "scatter" in method else 1), "q"))
        recv = route.place.put(np.zeros(count, "q"))
        getattr(route.comm, method)(send, [recv, count, datatype])
        assert_array_equal(route.place.get(recv), RANK + 1 if method == "Scan" else SIZE)


@pytest.mark.parametrize("count", [4, LARGE])
@pytest.mark.parametrize(("code", "other", "datatype"), [("q", "l", MPI.LONG), ("B", "B", MPI.BYTE)], ids=["q", "B"])
def test_two_names_for_a_type_give_numpys_sum_at_any_size(make_comm, count, code, other, datatype):
    comm, bare, named = make_comm(), np.full(count, 200, code), np.full(count, 200, other)
    comm.Allreduce(bare.copy(), [named, datatype])
    comm.Allreduce([np.full(count, 200, other), datatype], bare)
    assert_array_equal([bare, named], np.array(200 * SIZE).astype(code))


@pytest.mark.parametrize("count", [4, LARGE])
def test_half_types_however_they_are_spelled(count):
    for datatype in ("e", "f2", getattr(MPI, "FLOAT16_T", None)):
        data = np.ones(count, "f2")
        mpicache.comm.Allreduce(data.copy(), [data, None, datatype])
        assert_array_equal(data, SIZE)


@pytest.mark.parametrize("count", [4, LARGE])
def test_the_same_array_twice_and_bare_pointers_at_any_size(make_comm, count):
    comm, data = make_comm(), np.ones(count)
    comm.Allreduce(data, data)
    comm.Allreduce(MPI.IN_PLACE, [MPI.buffer.fromaddress(data.ctypes.data, 0), count, MPI.DOUBLE])
    comm.Reduce(data, data)
    assert_array_equal(data, SIZE ** (2 if RANK else 3))


@pytest.mark.parametrize("dtype", ["f4", "f8", "u4", "u1", "i2"])
@pytest.mark.parametrize("first_seen", ["in an op's callback", "in a spec"])
def test_a_type_outlives_the_datatype_object_that_first_named_it(make_comm, gpu, monkeypatch, dtype, first_seen):
    internals.forget_datatypes(monkeypatch)
    comm, small = make_comm(), np.ones(8, dtype)
    if first_seen == "in a spec":
        datatype = MPI.Datatype(MPI.Datatype.fromcode(small.dtype.char))
        comm.Allreduce(MPI.IN_PLACE, [small, datatype])
        datatype.free()
    else:
        comm.Allreduce(MPI.IN_PLACE, small, MPI.SUM if dtype == "i2" else MPI.MAX)
    for place, count in (gpu, 8), (places.HOST, LARGE):
        data = place.put(np.ones(count, dtype))
        comm.Allreduce(MPI.IN_PLACE, data)
        assert_array_equal(place.get(data), SIZE)


def test_none_or_the_same_array_means_in_place(route):
    data = route.place.put(np.ones(3000))
    route.comm.Allreduce(None, data)
    route.comm.Allreduce(data, data)
    assert_array_equal(route.place.get(data), SIZE**2)


def test_reduce_needs_no_recvbuf_off_the_root(route):
    send, recv = (route.place.put(np.ones(3000)) for _ in range(2))
    route.comm.Reduce(send, None if RANK else recv)
    assert_array_equal(route.place.get(recv), 1 if RANK else SIZE)


class Interface:
    def __init__(self, host, readonly=False):
        self.host = host
        self.__cuda_array_interface__ = {**host.__array_interface__, "data": (host.ctypes.data, readonly)}


class DLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("count", [4, 300_000])
@pytest.mark.parametrize(
    "disguise",
    [memoryview, Interface, DLPack, lambda a: [MPI.buffer(a), MPI.DOUBLE], lambda a: a.view(np.matrix)],
    ids=["memoryview", "cuda-interface", "dlpack", "buffer", "subclass"],
)
def test_host_memory_in_other_forms(disguise, count):
    data = np.ones(count)
    mpicache.comm.Allreduce(MPI.IN_PLACE, disguise(data))
    assert_array_equal(data, SIZE)


def test_standard_library_buffers():
    numbers = array.array("d", [1.0] * 200_000)
    mpicache.comm.Allreduce(MPI.IN_PLACE, numbers)
    assert set(numbers) == {SIZE}
    text = bytearray(5) if RANK else b"hello"
    mpicache.comm.Bcast(text)
    assert text == b"hello"


def test_absolute_addresses_on_the_host():
    data = np.full(LARGE, RANK + 1.0)
    datatype = MPI.DOUBLE.Create_hindexed([LARGE], [MPI.Get_address(data)]).Commit()
    mpicache.comm.Bcast([MPI.BOTTOM, 1, datatype])
    datatype.Free()
    assert_array_equal(data, 1)


@pytest.mark.parametrize("count", [4, LARGE])
def test_a_raw_device_pointer(gpu, count):
    data = gpu.put(np.ones(count))
    mpicache.comm.Allreduce(MPI.IN_PLACE, [MPI.buffer.fromaddress(gpu.address(data), 8 * count), MPI.DOUBLE])
    assert_array_equal(gpu.get(data), SIZE)


@pytest.mark.skipif(not places.REAL_GPU, reason="needs CuPy")
def test_a_device_array_that_offers_only_dlpack(gpu):
    data = gpu.put(np.ones(LARGE))
    mpicache.comm.Allreduce(MPI.IN_PLACE, DLPack(data))
    assert_array_equal(gpu.get(data), SIZE)


def read_only(data):
    data.flags.writeable = False
    return data


REFUSED = {
    "counts differ": lambda comm, n: comm.Allreduce(np.ones(n), np.ones(n + 1)),
    "types differ": lambda comm, n: comm.Allreduce(np.ones(n), np.ones(n, "i8")),
    "strided": lambda comm, n: comm.Allreduce(np.ones(2 * n)[::2], np.ones(n)),
    "read-only": lambda comm, n: comm.Allreduce(np.ones(n), read_only(np.ones(n))),
    "read-only interface": lambda comm, n: comm.Allreduce(np.ones(n), Interface(np.ones(n), readonly=True)),
    "bytes": lambda comm, n: comm.Allreduce(bytes(n), bytes(n), MPI.BOR),
    "no buffer": lambda comm, n: comm.Allreduce(3.0, np.ones(n)),
    "no recvbuf": lambda comm, n: comm.Allreduce(np.ones(n), None),
    "in-place recvbuf": lambda comm, n: comm.Allreduce(np.ones(n), MPI.IN_PLACE),
    "short spec": lambda comm, n: comm.Bcast([np.ones(n)]),
    "list of numbers": lambda comm, n: comm.Bcast([1.0, 2.0]),
    "negative count": lambda comm, n: comm.Bcast([np.ones(n), -1, MPI.DOUBLE]),
    "float count": lambda comm, n: comm.Bcast([np.ones(n), 1.5, MPI.DOUBLE]),
    "far displacement": lambda comm, n: comm.Bcast([np.ones(n), 1, n + 1, MPI.DOUBLE]),
    "ragged": lambda comm, n: comm.Bcast([np.ones(8 * n + 1, "u1"), MPI.DOUBLE]),
    "unknown code": lambda comm, n: comm.Bcast([np.ones(n), "nonsense"]),
    "objects": lambda comm, n: comm.Bcast(np.zeros(n, object)),
    "records": lambda comm, n: comm.Bcast(np.zeros(n, "i4,f8")),
    "dates": lambda comm, n: comm.Bcast(np.zeros(n, "M8[s]")),
    "byte order": lambda comm, n: comm.Bcast(np.ones(n, np.dtype("f8").newbyteorder())),
    "root too high": lambda comm, n: comm.Bcast(np.ones(n), SIZE),
    "root is text": lambda comm, n: comm.Reduce(np.ones(n), np.ones(n), root="0"),
    "op is text": lambda comm, n: comm.Allreduce(np.ones(n), np.ones(n), "sum"),
    "null op": lambda comm, n: comm.Allreduce(np.ones(n), np.ones(n), MPI.OP_NULL),
    "replace": lambda comm, n: comm.Allreduce(np.ones(n), np.ones(n), MPI.REPLACE),
    "bitwise floats": lambda comm, n: comm.Allreduce(np.ones(n), np.ones(n), MPI.BOR),
    "uneven blocks": lambda comm, n: comm.Alltoall([np.ones(n * SIZE), "i4", 1], np.ones(n * SIZE)),
    "too few counts": lambda comm, n: comm.Allgatherv(np.ones(n), [np.ones(n * SIZE), [n] * (SIZE + 1)]),
    "counts are floats": lambda comm, n: comm.Allgatherv(np.ones(n), [np.ones(n * SIZE), [n + 0.5] * SIZE]),
    "long v spec": lambda comm, n: comm.Alltoallv([np.ones(n), 1, 1, 1, 1], np.ones(n)),
    "w types": lambda comm, n: comm.Alltoallw([np.ones(n), ["d"] * SIZE], [np.ones(n), ["d"] * SIZE]),
    "counts do not add up": lambda comm, n: comm.Reduce_scatter(np.ones(n * SIZE + 1), np.ones(n), [n] * SIZE),
    "in place with no counts": lambda comm, n: comm.Reduce_scatter(MPI.IN_PLACE, np.ones(n * SIZE)),
    "block too long": lambda comm, n: comm.Reduce_scatter_block(np.ones(n * SIZE), np.ones(n + 1)),
    "gather root": lambda comm, n: comm.Gather(np.ones(n), np.ones(n * SIZE), root=-9),
    "no such keyword": lambda comm, n: comm.Scan(np.ones(n), np.ones(n), root=0),
    "nonblocking": lambda comm, n: comm.Iallreduce(np.ones(n), np.ones(n + 1)),
    "sum of bools": lambda comm, n: comm.Allreduce(np.ones(n, "?"), np.ones(n, "?")),
}


@pytest.mark.parametrize("count", [4, LARGE])
@pytest.mark.parametrize("name", REFUSED)
def test_what_mpi4py_refuses_is_refused_with_the_same_type(name, count):
    with pytest.raises(Exception) as theirs:
        REFUSED[name](WORLD, count)
    with pytest.raises(theirs.type):
        REFUSED[name](mpicache.comm, count)
    data = np.ones(LARGE)
    mpicache.comm.Allreduce(MPI.IN_PLACE, data)
    assert_array_equal(data, SIZE)


def test_a_count_past_the_end_and_overlapping_buffers_are_refused(gpu):
    data = gpu.put(np.ones(LARGE))
    with pytest.raises(ValueError, match="do not fit"):
        mpicache.comm.Bcast([data, LARGE + 1, MPI.DOUBLE])
    with pytest.raises(ValueError, match="overlap"):
        mpicache.comm.Allreduce(data[1:], data[:-1])
    assert_array_equal(gpu.get(data), 1)


@pytest.mark.parametrize("count", [4, LARGE])
def test_host_specs_that_overlap_are_refused_at_any_size(make_comm, count):
    comm, data = make_comm(), np.ones(count + 1)
    for method in (comm.Allreduce, mpicache.wrap(MPI.COMM_SELF).Reduce):
        with pytest.raises(ValueError, match="overlap"):
            method([data[1:], MPI.DOUBLE], [data[:-1], MPI.DOUBLE])
    assert_array_equal(data, 1)


@pytest.mark.mpi(min_size=2)
def test_bad_input_on_one_rank_leaves_none_waiting(route):
    data = route.place.put(np.ones(6000))
    with pytest.raises((BufferError, ValueError), match="contiguous") as caught:
        route.comm.Allreduce(MPI.IN_PLACE, data[::2] if RANK == 1 else data[:3000])
    assert RANK == 1 or (caught.type is mpicache.MismatchError and "rank 1" in str(caught.value))
    route.comm.Allreduce(MPI.IN_PLACE, data)
    assert_array_equal(route.place.get(data), SIZE)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("unused", [None, np.empty(0), np.empty(LARGE)], ids=["none", "empty", "full"])
def test_a_refused_reduce_reaches_all_ranks_whatever_they_pass_as_recvbuf(unused):
    comm, data = mpicache.comm, np.ones(LARGE)
    with pytest.raises(MPI.Exception):
        comm.Reduce(data, unused if RANK else np.empty(LARGE), root=SIZE)
    with pytest.raises(ValueError, match="mismatch in send count"):
        comm.Reduce(data, unused if RANK else np.empty(3), root=np.int64(0))


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("difference", ["count", "type", "op", "root", "method"])
def test_different_calls_raise_on_all_ranks_and_change_nothing(gpu, difference):
    comm, data = mpicache.comm, gpu.put(np.ones(LARGE))
    odd = {
        "count": lambda: comm.Reduce(data[1:], data[1:]),
        "type": lambda: comm.Reduce([data, MPI.LONG], [data, MPI.LONG]),
        "op": lambda: comm.Reduce(data, data, MPI.MAX),
        "root": lambda: comm.Reduce(data, data, root=1),
        "method": lambda: comm.Bcast(data),
    }[difference]
    with pytest.raises(mpicache.MismatchError, match="rank 1: "):
        odd() if RANK == 1 else comm.Reduce(data, data)
    assert_array_equal(gpu.get(data), 1)


@pytest.mark.mpi(min_size=2)
def test_the_users_messages_progress_and_never_meet_ours(route):
    """Rank 1 joins the collective only after a large send, which rank 0 must take in while it waits."""
    comm, message, data = route.comm, np.full(1 << 19, RANK), route.place.put(np.ones(5000))
    if RANK == 0:
        request = comm.Irecv(message, MPI.ANY_SOURCE, MPI.ANY_TAG)
    if RANK == 1:
        comm.Ssend(message, 0, tag=5)
    comm.Allreduce(MPI.IN_PLACE, data)
    if RANK == 0:
        request.Wait()
        assert_array_equal(message, 1)
    assert not comm.Iprobe()


def test_a_host_pointer_behind_the_cuda_interface():
    gathered = np.zeros(SIZE)
    mpicache.comm.Allgather(Interface(np.array([RANK], "f8")), recvbuf=[gathered, MPI.DOUBLE])
    assert_array_equal(gathered, range(SIZE))


def test_stats_count_calls_and_bytes_and_are_plain_json():
    def counted():
        tallies = json.loads(json.dumps(mpicache.stats()))["calls"]["Bcast"].values()
        return {key: sum(tally[key] for tally in tallies) for key in ("count", "bytes")}

    mpicache.comm.Bcast(np.ones(1))
    before = counted()
    mpicache.comm.Bcast(np.ones(3))
    mpicache.comm.Bcast([np.ones(2), MPI.DOUBLE])
    assert counted() == {"count": before["count"] + 2, "bytes": before["bytes"] + 40}
    figures = {"hits", "misses", "evictions", "spills", "live_bytes", "cached_bytes", "peak_bytes"}
    assert set(mpicache.stats()["pools"]["host"]) == figures
