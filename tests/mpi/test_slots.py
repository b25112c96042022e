"""Calls that the ranks of a node carry through their slots in shared memory, with no plan."""

import ctypes
import errno
import inspect
import logging
import sys
import time
import weakref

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
from test_mismatch import DIFFERENCES, refused

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST = SIZE - 1
TOTAL = SIZE * (SIZE + 1) // 2
KIB = 1 << 10

pytestmark = [
    pytest.mark.one_node,
    pytest.mark.mpi(min_size=2),
    pytest.mark.skipif(not internals.agrees_through_slots(), reason="needs the shared-memory control plane"),
]


@pytest.fixture(params=["with GPUs", "without"])
def host_comm(request, make_comm, monkeypatch):
    internals.pretend_cupy(monkeypatch, installed=request.param == "with GPUs")
    return make_comm()


@pytest.fixture(params=["host", "gpu", "own gpu"])
def place_and_comm(request, make_comm, gpu):
    return places.HOST if request.param == "host" else gpu, make_comm(own_gpu=request.param == "own gpu")


def hold_the_gil_until_all_come(comm):
    handle = ctypes.c_int if MPI._sizeof(MPI.Comm) == 4 else ctypes.c_void_p
    ctypes.PyDLL(MPI.__file__).MPI_Barrier(handle(comm.handle))


# Around the first cache line, the slot, a payload, and a chunk of the single copy.
@pytest.mark.parametrize("count", [0, 1, 8, 57, 2049, 16_385, 150_001])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("form", ["blocking", "nonblocking"])
def test_every_host_collective_of_any_size_needs_no_plan_and_no_library(host_comm, monkeypatch, count, in_place, form):
    plans = internals.spy(monkeypatch, "plan a call")
    for seed, method in enumerate(cases.METHODS):
        with cases.counted() as seen:
            Case(method, count, in_place=in_place, root=seed % SIZE, seed=seed).prepare(host_comm, places.HOST).run(
                form
            )
        assert seen.transports <= {"shared", "direct"} and not seen.fallbacks, (method, seen)
    assert not plans


@pytest.mark.parametrize("count", [3, 1500, 70_001])
def test_every_op_on_every_type_has_the_bits_of_numpy(make_comm, count):
    comm = make_comm()
    for op, dtype in oracle.PAIRS:
        Case("Allreduce", count, dtype, op).prepare(comm, places.HOST).run()


@pytest.mark.parametrize("dtype", ["f2", "bfloat16"])
@pytest.mark.parametrize("op", ["SUM", "PROD", "MAX"])
def test_every_half_value_is_widened_and_rounded_as_numpy_does(make_comm, dtype, op):
    halves = [np.roll(np.arange(1 << 16, dtype="u2"), 12_345 * rank).view(dtype) for rank in range(SIZE)]
    result = np.empty_like(halves[0])
    make_comm().Allreduce(halves[RANK], result, getattr(MPI, op))
    with np.errstate(all="ignore"):
        ufunc = {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum}[op]
        expected = ufunc.accumulate(np.array(halves).astype("f4"))[-1].astype(dtype)
        assert_array_equal(result.astype("f4"), expected.astype("f4"))


def test_a_call_never_seen_before_is_neither_described_nor_planned(make_comm, gpu, takes, monkeypatch):
    comm, send, recv = make_comm(), gpu.put(np.full(9000, RANK + 1, "f4")), gpu.put(np.zeros(9000, "f4"))
    comm.Allreduce(send, recv)
    steps = "describe a collective", "plan a call", "export an array", "exchange peer info"
    spies = [internals.spy(monkeypatch, step) for step in steps]
    with takes("direct"):
        for n in 7, 700, 8000:
            gpu.fill(recv, 0)
            comm.Allreduce(send[:n], recv[5 : 5 + n])
            comm.Allreduce([send, n, MPI.FLOAT], (recv, (n, 3), MPI.FLOAT), op=MPI.MAX)
            assert_array_equal(gpu.get(recv)[3 : 5 + n], [SIZE] * n + [TOTAL] * 2)
            comm.Iallreduce(send[1 : 1 + n], recv[:n]).Wait()
            comm.Alltoallv([send, [n // SIZE] * SIZE], [recv[: n // SIZE * SIZE], np.full(SIZE, n // SIZE)])
    assert not any(spies[:2]) and not spies[3] and len(spies[2]) <= 2


@pytest.mark.parametrize("difference", [name for name in DIFFERENCES if name in ("count", "type", "op")])
@pytest.mark.parametrize("count", [1, 100_000])
def test_calls_of_any_size_are_compared(place_and_comm, difference, count):
    place, comm = place_and_comm
    assert f"; rank {LAST}: " in refused(comm, place, count, *DIFFERENCES[difference])


def test_sizes_on_both_sides_of_every_limit_are_compared(place_and_comm):
    place, comm = place_and_comm
    refused(comm, place, 1, "Allreduce(new(), new())", "Allreduce(new(1 << 20), new(1 << 20))", "of 4 bytes")


def test_a_small_rooted_mismatch_raises_on_the_rank_that_comes_later(host_comm):
    RANK == LAST and WORLD.Barrier()
    if RANK == LAST:
        with pytest.raises(mpicache.MismatchError, match=f"root 0; rank {LAST}: .* root {LAST}"):
            host_comm.Bcast(np.ones(2), LAST)
    else:
        host_comm.Bcast(np.ones(2), 0)
        WORLD.Barrier()
    Case("Allreduce", 5).prepare(host_comm, places.HOST).run()


@pytest.mark.parametrize("on_gpu", [False, True])
def test_small_sloppy_calls_go_on_working_with_one_warning(make_comm, gpu, monkeypatch, caplog, on_gpu):
    comm, place = make_comm(), gpu if on_gpu else places.HOST
    internals.forget_sloppy_calls(monkeypatch)
    for _ in range(2):
        array = place.put(np.full(9 if RANK else 4, RANK + 1, "i4"))
        comm.Bcast(array)
        assert place.get(array).tolist() == [1] * 4 + [RANK + 1] * 5 * bool(RANK)
        comm.Bcast(other := place.put(np.full(3, RANK + 1, "u4" if RANK else "i4")))
        assert_array_equal(place.get(other), 1)
        comm.Allgather(place.put(np.full(1, RANK + 1)), joined := place.put(np.zeros(2 * SIZE, int)))
        assert place.get(joined).tolist() == [each for rank in range(SIZE) for each in (rank + 1, 0)]
    assert sum("does not match the other ranks" in message for message in caplog.messages) == 1


def test_other_small_calls_that_libraries_let_pass(host_comm):
    host_comm.Allgather(np.full(2, RANK + 1.0), room := np.zeros((SIZE, 1 << 19)))
    assert room[:, 1].tolist() == [*range(1, SIZE + 1)] and room.sum() == 2 * TOTAL
    host_comm.Allreduce(MPI.IN_PLACE, np.empty(0, "f8" if RANK else "i8"))
    host_comm.Allreduce(MPI.IN_PLACE, counts := np.ones(2, "u8" if RANK else "i8"))
    assert_array_equal(counts, SIZE)


def test_a_receive_buffer_that_is_too_short_is_never_overrun(host_comm):
    array = np.full(9, RANK + 1.0)
    if RANK == LAST:
        with pytest.raises(mpicache.MismatchError, match="64 bytes"):
            host_comm.Bcast(array[:4])
    else:
        host_comm.Bcast(array[:8])
    assert_array_equal(array[4:], SIZE if RANK == LAST else [1] * 4 + [RANK + 1])


@pytest.mark.parametrize("method", ["Bcast", "Scatter", "Gather", "Reduce", "Scan"])
@pytest.mark.parametrize("layout", ["host", "gpu", "gpu at the root", "gpu elsewhere"])
def test_a_rank_that_only_sends_a_little_does_not_wait_for_the_others(make_comm, gpu, method, layout):
    """MPI does not promise that, but programs rely on it."""
    comm, first = make_comm(), LAST if method in ("Gather", "Reduce") else 0
    on_gpu = {"host": False, "gpu": True, "gpu at the root": RANK == 0, "gpu elsewhere": RANK > 0}[layout]
    case = Case(method, 5).prepare(comm, gpu if on_gpu else places.HOST)
    first != RANK and WORLD.Barrier()
    for _ in range(40):
        case.call()
    first == RANK and WORLD.Barrier()
    case.check()


@pytest.mark.parametrize("count", [2, 30_000])
def test_datatypes_with_gaps_meet_plain_buffers(host_comm, count):
    every_other = MPI.INT.Create_resized(0, 8).Commit()
    for odd_rank in 0, LAST:
        step = 2 if RANK == odd_rank else 1  # noqa: SIM300
        datatype, own, joined = [MPI.INT, every_other][step - 1], np.zeros(count * step, "i4"), None
        own[::step] = RANK + 1
        if RANK == 0:
            joined = np.zeros(count * SIZE * step, "i4")
        host_comm.Gatherv([own, count, datatype], [joined, [count * (not RANK)] * SIZE, datatype])
        assert RANK or (joined[::step].tolist(), joined.sum()) == (
            [*np.repeat(range(1, SIZE + 1), count)],
            count * TOTAL,
        )
        host_comm.Ibcast([own, count, datatype], LAST).Wait()
        assert (own[::step] == SIZE).all() and own.sum() == count * SIZE
    every_other.Free()


def test_requests_on_stand_ins_that_two_threads_pack_and_unpack_keep_their_own_data(host_comm):
    gapped, before = MPI.INT.Create_vector(50, 1, 2).Commit(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    for _ in range(10):
        arrays = np.repeat(np.arange(200, dtype="i4") * (not RANK), 100).reshape(200, 100)
        MPI.Request.Waitall([host_comm.Ibcast([array, 1, gapped]) for array in arrays])
        assert (np.arange(200) == arrays[:, ::2].T).all()
    sys.setswitchinterval(before)
    gapped.Free()


@pytest.mark.parametrize("wait", ["Test", "test", "Get_status", "Wait"])
def test_asking_for_a_request_keeps_the_programs_messages_moving(make_comm, wait):
    comm, message = make_comm(), np.zeros(1 << 20)
    incoming = comm.Irecv(message, LAST) if RANK == 0 else RANK == LAST and comm.Send(message, 0)
    request = comm.Iallreduce(MPI.IN_PLACE, total := np.ones(3))
    while getattr(request, wait)() in (False, (False, None)):
        pass
    request.Wait(), incoming and incoming.Wait()
    assert_array_equal(total, SIZE)


def test_a_compiled_method_is_as_good_as_a_function():
    method = weakref.WeakMethod(mpicache.comm.Allreduce)()
    assert (method.__name__, [*inspect.signature(method).parameters][:2]) == ("Allreduce", ["sendbuf", "recvbuf"])


def test_more_requests_than_slots_beside_blocking_calls(place_and_comm):
    (place, comm), lengths = place_and_comm, [1, 5000, 70, 9000, 20_000] * 30
    arrays = [place.put(np.full(length, RANK + 1 + number, "f4")) for number, length in enumerate(lengths)]
    RANK and WORLD.recv(source=RANK - 1)
    requests = [comm.Iallreduce(MPI.IN_PLACE, array) for array in arrays]
    RANK < LAST and WORLD.send(None, RANK + 1)
    Case("Allgather", 3).prepare(comm, place).run()
    MPI.Request.Waitall(requests[::-1])
    assert [set(place.get(array)) for array in arrays] == [{TOTAL + SIZE * number} for number in range(len(arrays))]


@pytest.mark.parametrize("length", [3, 5000, 70_000])
def test_pending_calls_that_share_an_array_run_in_order(place_and_comm, length):
    """MPI forbids that, but programs do it. The chain has a read after a write, and writes after either."""
    place, comm = place_and_comm
    first, second, third, last = (place.put(np.full(length, RANK + 1.0)) for _ in range(4))
    RANK and WORLD.recv(source=RANK - 1)
    requests = [
        comm.Iallreduce(MPI.IN_PLACE, first),
        comm.Iallreduce(MPI.IN_PLACE, first),
        comm.Iallreduce(first, second),
        comm.Iallreduce(third, first[:length], MPI.MAX),
        comm.Iallreduce(last, third),
    ]
    RANK < LAST and WORLD.send(None, RANK + 1)
    comm.Allreduce(third, last)
    MPI.Request.Waitall(requests)
    expected = [{SIZE}, {TOTAL * SIZE**2}, {TOTAL}, {TOTAL * SIZE}]
    assert [set(place.get(array)) for array in (first, second, third, last)] == expected


@pytest.mark.parametrize("blocking", [False, True])
def test_a_call_does_not_overtake_a_request_on_its_array_that_has_taken_a_plan(place_and_comm, monkeypatch, blocking):
    internals.set_bound(monkeypatch, "nanoseconds before a thread takes a request", 50_000_000)
    (place, comm), evens = place_and_comm, MPI.DOUBLE.Create_vector(5000, 1, 2).Commit()
    array = place.put(np.full(10_000, RANK + 1.0))
    planned = comm.Ibcast([array, 1, evens])
    comm.Allreduce(MPI.IN_PLACE, array) if blocking else comm.Iallreduce(MPI.IN_PLACE, array).Wait()
    planned.Wait()
    evens.Free()
    assert_array_equal(place.get(array), [SIZE, TOTAL] * 5000)


def test_the_counts_of_a_pending_request_may_be_changed(make_comm, gpu):
    """Arrays in different places take a plan, for which the call is read again."""
    comm, place, counts = make_comm(), gpu if RANK else places.HOST, [1000] * SIZE
    spec = [recv := place.put(np.zeros(1000 * SIZE)), counts]
    RANK and WORLD.recv(source=RANK - 1)
    request = comm.Iallgatherv(place.put(np.full(1000, RANK + 1.0)), spec)
    counts.clear(), spec.clear()
    RANK < LAST and WORLD.send(None, RANK + 1)
    request.Wait()
    assert_array_equal(place.get(recv), np.repeat(np.arange(SIZE) + 1, 1000))


@pytest.mark.parametrize(("form", "count"), [("nonblocking", 3), ("nonblocking", 400_000), ("persistent", 400_000)])
@pytest.mark.parametrize("absent", [0, LAST])
def test_a_request_ends_while_a_rank_sits_in_c_code_with_the_gil(place_and_comm, count, absent, form):
    place, comm = place_and_comm
    if form == "persistent" and not (place is places.HOST or places.REAL_GPU):
        pytest.skip("the fake GPU's events need the GIL")
    array, other = place.put(np.full(count, RANK + 1.0)), WORLD.Dup()
    persistent = comm.Allreduce_init(MPI.IN_PLACE, array, MPI.MAX) if form == "persistent" else None

    def start():
        return persistent.Start() or persistent if persistent else comm.Iallreduce(MPI.IN_PLACE, array, MPI.MAX)

    # The first call between GPUs tests their peer access, for which all ranks are needed.
    start().Wait()
    array.fill(RANK + 2) if place is places.HOST else place.fill(array, RANK + 2)
    places.gpu().device.wait(None)
    time.sleep(0.02 * (absent != RANK))
    request = start()
    absent != RANK and request.Wait()
    hold_the_gil_until_all_come(other)
    request.Wait()
    assert_array_equal(place.get(array), SIZE + 1)
    persistent and persistent.Free()
    other.Free()


@pytest.mark.parametrize("count", [3, 400_000])
def test_c_code_that_holds_the_gil_can_wait_for_a_host_request(make_comm, count):
    request = make_comm().Iallreduce(MPI.IN_PLACE, array := np.full(count, RANK + 1.0))
    status = MPI.Status()
    wait = ctypes.PyDLL(MPI.__file__).MPI_Wait
    assert not wait(ctypes.c_void_p(MPI._addressof(request)), ctypes.c_void_p(MPI._addressof(status)))
    assert_array_equal(array, TOTAL)


@pytest.mark.skipif(places.REAL_GPU, reason="counts the fake GPU's launches")
def test_ready_requests_share_one_launch(make_comm, gpu, monkeypatch):
    comm, launches, prepare = make_comm(), [], gpu.device.prepare
    arrays = [gpu.put(np.full(4000, RANK + 1, "f4")) for _ in range(8)]
    gpu.device.wait(None)
    monkeypatch.setattr(gpu.device, "prepare", lambda copies, op: launches.append(len(copies)) or prepare(copies, op))
    with internals.progress_threads_held(comm):
        requests = [comm.Iallreduce(MPI.IN_PLACE, array) for array in arrays]
        WORLD.Barrier()
        RANK and WORLD.Barrier()
    MPI.Request.Waitall(requests)
    RANK or WORLD.Barrier()
    assert WORLD.allreduce(launches) == [8]
    assert all((gpu.get(array) == TOTAL).all() for array in arrays)


@pytest.mark.parametrize("victim", [0, LAST])
@pytest.mark.parametrize("step", ["map a segment", "find the compiled module"])
def test_where_one_rank_cannot_share_memory_all_agree_by_messages(make_comm, gpu, monkeypatch, victim, step):
    if victim == RANK:
        internals.hook(monkeypatch, step, lambda _: "it is missing" if "module" in step else ctypes.CDLL("/refused"))
    comm = make_comm()
    assert not internals.agrees_through_slots(comm)
    assert any(
        f"rank {victim}" in each["reason"] for each in mpicache.stats()["fallbacks"] if each["method"] == "set-up"
    )
    for place in places.HOST, gpu:
        Case("Allreduce", 5000).prepare(comm, place).run("nonblocking")


@pytest.mark.parametrize("step", ["read another process", "write to another process"])
def test_where_one_rank_is_refused_the_single_copy_all_do_without(make_comm, takes, monkeypatch, step):
    if RANK == LAST:
        internals.fail(monkeypatch, step, PermissionError(errno.EPERM, "Operation not permitted"))
    comm = make_comm()
    with takes("native", fallback=f"rank {LAST}: process_vm_readv"):
        Case("Allreduce", 100_000).prepare(comm, places.HOST).run()
    with takes("shared"):
        for count in 5, 1 << 20:
            Case("Allreduce", count).prepare(comm, places.HOST).run()
    for method in cases.METHODS:
        Case(method, 30_000).prepare(comm, places.HOST).run("nonblocking")


def test_virtual_memory_goes_direct_and_its_mappings_are_retired(make_comm, gpu, takes):
    comm = make_comm()
    for value in 1, 2:
        # On a real GPU it lies in several chunks.
        array = gpu.put(np.full(3 << 18, value * (RANK + 1.0)), "virtual")
        with takes("direct"):
            comm.Allreduce(MPI.IN_PLACE, array[5:])
            comm.Iallreduce(MPI.IN_PLACE, array[:5]).Wait()
        assert_array_equal(gpu.get(array), value * TOTAL)
        del array
        gpu.release_memory()
    time.sleep(0.06)
    comm.Allreduce(MPI.IN_PLACE, np.ones(5000))
    assert not internals.open_mappings(comm)


@pytest.mark.parametrize(("victim", "step"), [(0, "fetch descriptors"), (LAST, "offer descriptors")])
def test_where_one_rank_cannot_pass_descriptors_all_go_through_scratch(
    make_comm, gpu, takes, monkeypatch, victim, step
):
    if victim == RANK:
        internals.fail(monkeypatch, step, PermissionError("made to fail"))
    array = gpu.put(np.full(1 << 18, RANK + 1.0), "virtual")
    with takes("shared", fallback="cannot export"):
        make_comm().Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(gpu.get(array), TOTAL)


def test_more_frees_than_a_mailbox_holds_leave_no_mapping(make_comm, gpu):
    comm = make_comm()
    arrays = [gpu.put(np.ones(600), "unpooled") for _ in range(70)]
    for array in arrays:
        comm.Allreduce(MPI.IN_PLACE, array)
    del arrays, array
    time.sleep(0.06)
    comm.Allreduce(MPI.IN_PLACE, np.ones(5000))
    assert not internals.open_mappings(comm)


@pytest.mark.parametrize(
    ("changes", "nbytes", "transport"),
    [
        ({"eager_limit": 4 * KIB}, 4 * KIB, "native"),
        ({"eager_limit": 4 * KIB}, 8 * KIB, "shared"),
        ({"host_shared_threshold": 512 * KIB}, 256 * KIB, "native"),
        ({"host_shared_threshold": 512 * KIB}, 512 * KIB, "direct"),
        ({"transport": "native,staged"}, 32, "native"),
        ({"transport": "native,staged"}, 4096 * KIB, "native"),
        ({"transport": "shared,native"}, 4096 * KIB, "shared"),
    ],
)
def test_a_parameter_that_is_set_keeps_its_meaning(make_comm, takes, changes, nbytes, transport):
    with takes(transport):
        Case("Allreduce", nbytes // 4).prepare(make_comm(**changes), places.HOST).run()


def test_barriers_messages_and_lowercase_calls_meet_a_plain_communicator(make_comm):
    comm = make_comm()
    used = MPI.Intracomm(comm) if RANK % 2 else comm
    used.Barrier(), used.Ibarrier().Wait()
    used.Sendrecv_replace(array := np.full(2, RANK), (RANK + 1) % SIZE)
    assert (used.allgather(RANK), used.allreduce(1), array[0]) == ([*range(SIZE)], SIZE, (RANK - 1) % SIZE)
    Case("Allreduce", 5).prepare(comm, places.HOST).run()


def test_the_log_says_once_what_ran_and_why(make_comm, gpu, caplog):
    with caplog.at_level(logging.INFO, "mpicache"):
        comm = make_comm()
        for place in (places.HOST, gpu) * 2:
            comm.Allreduce(MPI.IN_PLACE, place.put(np.ones(2)))
    assert [message.split(": ")[1] for message in caplog.messages] == [
        f"Allreduce of 16 bytes of float64, SUM takes {transport}" for transport in ("shared", "direct")
    ]
