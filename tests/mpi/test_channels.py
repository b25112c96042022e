"""Messages that stay on the GPU, and the collectives and lowercase calls that are made of them."""

import functools
import gc
import itertools
import os
import pickle
import threading
import time

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import cases
import internals
import mpicache
import places

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
SMALL, LARGE = 50, 40_000  # The second is more than any library sends without its receive.

pytestmark = pytest.mark.skipif(not internals.agrees_through_slots(), reason="needs the compiled module")
one_node = pytest.mark.one_node
two_ranks = pytest.mark.mpi(min_size=2)
fake_gpus = pytest.mark.skipif(places.REAL_GPU, reason="needs two GPUs")


def values(rank, count, serial=0):
    return np.arange(count) + 1e6 * rank + 1e7 * serial


def goes_direct(step):
    """A rank that the system holds up has its messages staged, so there are several attempts."""
    for _ in range(6):
        WORLD.Barrier()
        with cases.counted() as seen:
            step()
        if all(WORLD.allgather(seen.transports <= {"direct", "native"} and not seen.fallbacks)):
            assert "direct" in seen.transports
            return
    pytest.fail(f"{seen}")


def reasons(seen):
    """Of all ranks, as one text."""
    return " ".join(reason for each in WORLD.allgather(seen.fallbacks) for _, _, reason in each)


@pytest.fixture(params=["one GPU", "own_gpu", pytest.param("a GPU each", marks=fake_gpus)])
def layout(request, make_comm):
    return make_comm(own_gpu=request.param == "own_gpu"), places.gpu(int(request.param == "a GPU each"))


@one_node
@pytest.mark.parametrize("form", ["receives first", "sends first", "persistent", "any source", "Waitany"])
def test_a_halo_goes_direct_with_new_tags_in_each_step(layout, form):
    (comm, gpu), serials = layout, itertools.count()

    def step():
        serial = next(serials)
        sent = [gpu.put(values(RANK, LARGE + face, serial)) for face in range(4)]
        received = [gpu.put(np.zeros(LARGE + face)) for face in range(4)]
        send, recv = (comm.Send_init, comm.Recv_init) if form == "persistent" else (comm.Isend, comm.Irecv)
        sides = [(LEFT, RIGHT), (RIGHT, LEFT)] * 2
        posts = [
            lambda: [
                recv(received[face], MPI.ANY_SOURCE if form == "any source" else sides[face][0], 4 * serial + face)
                for face in range(4)
            ],
            lambda: [send(sent[face], sides[face][1], 4 * serial + face) for face in range(4)],
        ]
        requests = [request for post in posts[:: -1 if form == "sends first" else 1] for request in post()]
        if form == "persistent":
            MPI.Prequest.Startall(requests)
        while form == "Waitany" and MPI.Request.Waitany(requests) != MPI.UNDEFINED:
            pass
        MPI.Request.Waitall(requests)
        for request in requests:
            request.free()
        for face in range(4):
            assert_array_equal(gpu.get(received[face]), values(sides[face][0], LARGE + face, serial))

    goes_direct(step)


@one_node
@pytest.mark.parametrize("count", [1, LARGE])
@pytest.mark.parametrize("mode", ["Send", "Ssend", "Rsend", "Isend", "Issend", "Irsend", "Ssend_init"])
def test_a_send_goes_direct_into_a_longer_receive_with_wildcards(make_comm, gpu, mode, count):
    comm, status = make_comm(), MPI.Status()

    def step():
        array, source = gpu.put(np.full(count + 2, -1.0)), gpu.put(values(RANK, count))
        receive = comm.Irecv(array)
        comm.Barrier()
        if request := getattr(comm, mode)(source, RIGHT, tag=70):
            mode.endswith("_init") and request.Start()
            request.Wait()
            request.free()
        receive.Wait(status)
        assert_array_equal(gpu.get(array), [*values(LEFT, count), -1, -1])
        assert (status.source, status.tag, status.Get_count(MPI.DOUBLE)) == (LEFT, 70, count)

    # Only a large or a synchronous send waits until a progress thread has matched it.
    goes_direct(step) if count == LARGE or "ssend" in mode.lower() else step()


@one_node
@pytest.mark.parametrize("name", ["Sendrecv", "Isendrecv", "Sendrecv_replace", "Isendrecv_replace", "one array"])
def test_the_two_way_calls_go_direct(layout, name):
    (comm, gpu), status = layout, MPI.Status()

    def step():
        source = target = gpu.put(values(RANK, LARGE))
        keywords = {"source": LEFT} | ({} if name[0] == "I" else {"status": status})
        if "replace" not in name:
            target = keywords["recvbuf"] = source if name == "one array" else gpu.put(np.zeros(LARGE))
        if request := getattr(comm, name.replace("one array", "Sendrecv"))(source, RIGHT, 3, **keywords):
            request.Wait(status)
        assert_array_equal(gpu.get(target), values(LEFT, LARGE))
        assert (status.source, status.tag, status.Get_count(MPI.DOUBLE)) == (LEFT, 3, LARGE)

    goes_direct(step)


@one_node
def test_a_shift_along_a_line_has_the_status_of_no_process_at_its_end(make_comm, gpu):
    comm, status, array = make_comm(), MPI.Status(), gpu.put(np.zeros(LARGE))
    before, after = RANK - 1 if RANK else MPI.PROC_NULL, RANK + 1 if RANK + 1 < SIZE else MPI.PROC_NULL
    for source in gpu.put(values(RANK, LARGE)), mpicache.strided(gpu.put(values(RANK, LARGE)[::-1].copy())[::-1]):
        comm.Sendrecv(source, after, 1, array, before, 1, status)
        assert_array_equal(gpu.get(array), values(before, LARGE) if RANK else 0)
        expected = (before, 1, LARGE) if RANK else (MPI.PROC_NULL, MPI.ANY_TAG, 0)
        assert (status.source, status.tag, status.Get_count(MPI.DOUBLE)) == expected


@one_node
def test_faces_of_one_array_go_direct_between_different_layouts(layout):
    comm, gpu = layout
    before = values(RANK, 6 * 300 * 200).reshape(6, 300, 200)
    face = MPI.DOUBLE.Create_subarray(before.shape, (1, 250, 180), (1, 2, 3)).Commit()

    def step():
        array, expected = gpu.put(before), before.copy()
        comm.Sendrecv([array, 1, face], RIGHT, 0, mpicache.strided(array[3:, ::-2, 10:110]), LEFT)
        expected[3:, ::-2, 10:110] = (
            values(LEFT, before.size).reshape(before.shape)[1, 2:252, 3:183].reshape(3, 150, -1)
        )
        assert_array_equal(gpu.get(array), expected)

    goes_direct(step)
    face.Free()


@one_node
@two_ranks
@pytest.mark.skipif(os.cpu_count() < SIZE, reason="a receiver that has no core is late, and its message is staged")
def test_a_header_on_the_host_does_not_stage_the_array_that_follows_it(make_comm, gpu):
    comm = make_comm()

    def step():
        array = gpu.put(values(RANK, 100 * LARGE) if RANK == 0 else np.zeros(100 * LARGE))
        for rank in range(1, SIZE) if RANK == 0 else ():
            comm.send("header", rank)
            comm.Send(array, rank)
        if RANK:
            assert comm.recv(source=0) == "header"
            comm.Recv(array, 0)
        assert gpu.get(array)[-1] == 100 * LARGE - 1

    goes_direct(step)


def _persistent(comm, array):
    (request := comm.Recv_init(array, LEFT, 5)).Start()
    return request


def _dropped_for_a_copy(comm, array):
    copy = MPI.Request(comm.Irecv(array, LEFT, 5))
    for _ in range(30):
        MPI.Request.Waitall([comm.Irecv(bytearray(), RANK, 6), comm.Isend(b"", RANK, 6)])
    return copy


HOST_RECEIVES = {
    "Irecv": lambda comm, array: comm.Irecv(array, LEFT, 5),
    "any tag": lambda comm, array: comm.Irecv(array, source=LEFT),
    "any source": lambda comm, array: comm.Irecv(tag=5, buf=array),
    "Recv_init": _persistent,
    "a copy of the request": _dropped_for_a_copy,
    "freed": lambda comm, array: comm.Irecv(array, LEFT, 5).Free() or MPI.Request(),
}


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize("name", HOST_RECEIVES)
def test_a_plain_receive_keeps_its_place_among_device_receives(make_comm, gpu, name, position):
    comm = make_comm()
    arrays = [np.zeros(LARGE) if at == position else gpu.put(np.zeros(LARGE)) for at in range(3)]
    requests = [
        HOST_RECEIVES[name](MPI.Intracomm(comm), array) if at == position else comm.Irecv(array, LEFT, 5)
        for at, array in enumerate(arrays)
    ]
    comm.Barrier()
    requests += [comm.Isend(gpu.put(values(RANK, LARGE, serial)), RIGHT, 5) for serial in range(3)]
    MPI.Request.Waitall(requests)
    requests[position].free()
    comm.Barrier()
    # Nothing tells when a freed receive is complete, and Intel MPI's can end after the barrier.
    deadline = time.monotonic() + 10
    while name == "freed" and (arrays[position] != values(LEFT, LARGE, position)).any() and time.monotonic() < deadline:
        WORLD.Iprobe()
    for serial, array in enumerate(arrays):
        assert_array_equal(array if serial == position else gpu.get(array), values(LEFT, LARGE, serial))


def _started(comm, array, tag, start):
    start(request := comm.Send_init(array, RIGHT, tag))
    return request


HOST_SENDS = {
    "Isend": lambda comm, array, tag: comm.Isend(array, tag=tag, dest=RIGHT),
    "Start": lambda comm, array, tag: _started(comm, array, tag, MPI.Prequest.Start),
    "Startall": lambda comm, array, tag: _started(comm, array, tag, lambda one: MPI.Prequest.Startall([one])),
}


@pytest.mark.parametrize("receives_first", [False, True])
@pytest.mark.parametrize("name", HOST_SENDS)
def test_a_plain_send_keeps_its_place_among_device_sends(make_comm, gpu, name, receives_first):
    comm, arrays = make_comm(), [gpu.put(np.zeros(LARGE)) for _ in range(5)]
    counts, statuses = [LARGE, SMALL, SMALL, LARGE, LARGE], [MPI.Status() for _ in arrays]
    receives = [comm.Irecv(array, LEFT) for array in arrays] if receives_first else []
    sends = [
        HOST_SENDS[name](MPI.Intracomm(comm), values(RANK, count, tag), tag)
        if tag % 2
        else comm.Isend(gpu.put(values(RANK, count, tag)), RIGHT, tag)
        for tag, count in enumerate(counts)
    ]
    MPI.Request.Waitall(receives or [comm.Irecv(array, LEFT) for array in arrays], statuses)
    MPI.Request.Waitall(sends)
    for tag, (count, array, status, send) in enumerate(zip(counts, arrays, statuses, sends, strict=True)):
        assert (status.tag, status.Get_count(MPI.DOUBLE)) == (tag, count)
        assert_array_equal(gpu.get(array)[:count], values(LEFT, count, tag))
        send.free()


@one_node
@pytest.mark.parametrize("probe", ["Probe", "Iprobe", "Mprobe", "Message.Iprobe"])
def test_a_probe_sees_the_real_message_and_stats_say_why_it_was_staged(make_comm, gpu, probe):
    comm, status, array = make_comm(), MPI.Status(), gpu.put(np.zeros(LARGE))
    look = (lambda **given: MPI.Message.Iprobe(comm, **given)) if "." in probe else getattr(comm, probe)
    with cases.counted() as seen:
        send = comm.Isend(gpu.put(values(RANK, LARGE)), RIGHT, 9)
        while not (found := look(status=status)):
            pass
        found.Recv(array) if isinstance(found, MPI.Message) else comm.Recv(array, status.source, status.tag)
        send.Wait()
    assert (status.source, status.tag, status.Get_count(MPI.DOUBLE)) == (LEFT, 9, LARGE)
    assert_array_equal(gpu.get(array), values(LEFT, LARGE))
    assert seen.transports == {"staged"} and any(word in reasons(seen) for word in ("a probe", "in time"))


@one_node
def test_probes_after_a_barrier_find_all_that_was_sent_before_it(make_comm, gpu):
    comm = make_comm()
    for _ in range(3):
        sends, found = [comm.Isend(gpu.put(values(RANK, SMALL)), RIGHT, tag) for tag in range(3)], 0
        comm.Barrier()
        # A library's own first probe may miss a message too.
        while any(comm.Iprobe(LEFT) for _ in range(3)):
            comm.Recv(np.zeros(SMALL), LEFT)
            found += 1
        assert found == 3
        MPI.Request.Waitall(sends)
        comm.Barrier()


@one_node
def test_a_pending_host_receive_is_still_heard_of_after_another_has_ended(make_comm, gpu):
    comm, array = make_comm(), np.zeros(LARGE)
    receive = comm.Irecv(array, LEFT, 1)
    comm.sendrecv(None, RIGHT, 2, source=LEFT)
    comm.Barrier()
    with cases.counted() as seen:
        comm.Send(gpu.put(values(RANK, LARGE)), RIGHT, 1)
    receive.Wait()
    assert_array_equal(array, values(LEFT, LARGE))
    assert "with a host array" in reasons(seen)


def test_a_probe_does_not_see_the_message_of_an_earlier_device_receive(make_comm, gpu):
    comm, status, array = make_comm(), MPI.Status(), gpu.put(np.zeros(SMALL))
    receive = comm.Irecv(array, LEFT, 1)
    comm.Barrier()
    sends = [comm.Isend(values(RANK, count), RIGHT, 1) for count in (SMALL, 3)]
    comm.Probe(LEFT, 1, status)
    assert status.Get_count(MPI.DOUBLE) == 3
    comm.Recv(np.zeros(3), LEFT, 1)
    MPI.Request.Waitall([receive, *sends])
    assert_array_equal(gpu.get(array), values(LEFT, SMALL))


@pytest.mark.parametrize("how", ["Send", "Wait", "Test", "Waitany", "Bsend"])
def test_a_small_send_completes_before_its_receive_is_posted(make_comm, gpu, how):
    comm, array = make_comm(), gpu.put(values(RANK, SMALL))
    MPI.Attach_buffer(bytearray(1 << 12))
    if request := getattr(comm, how if "end" in how else "Isend")(array, RIGHT):
        while not (MPI.Request.Waitany([request]) == 0 if how == "Waitany" else getattr(request, how)()):
            pass
    gpu.fill(array, -1)
    comm.Barrier()
    comm.Recv(array, LEFT)
    MPI.Detach_buffer()
    assert_array_equal(gpu.get(array), values(LEFT, SMALL))


def test_a_synchronous_send_does_not(make_comm, gpu):
    comm, array = make_comm(), gpu.put(np.zeros(SMALL))
    send = comm.Issend(gpu.put(values(RANK, SMALL)), RIGHT)
    time.sleep(0.15)
    assert not send.Test()
    comm.Barrier()
    comm.Recv(array, LEFT)
    send.Wait()
    assert_array_equal(gpu.get(array), values(LEFT, SMALL))


@pytest.mark.parametrize("through", ["itself", "a copy"])
def test_a_cancelled_receive_leaves_its_message_to_the_next(make_comm, gpu, through):
    comm, status, (first, second) = make_comm(), MPI.Status(), (gpu.put(np.zeros(LARGE)) for _ in range(2))
    request = comm.Irecv(first, LEFT)
    handle = request if through == "itself" else MPI.Request(request)
    handle.Cancel()
    handle.Wait(status)
    assert status.Is_cancelled()
    comm.Barrier()
    comm.Sendrecv(gpu.put(values(RANK, LARGE)), RIGHT, 0, second, LEFT)
    assert_array_equal(gpu.get(second), values(LEFT, LARGE))
    assert not gpu.get(first).any()


def test_a_device_message_that_is_too_long_raises_and_writes_nothing_beyond(make_comm, gpu):
    comm, array = make_comm(), gpu.put(np.zeros(20))
    send = comm.Isend(gpu.put(np.ones(20)), RIGHT)
    with pytest.raises(MPI.Exception) as caught:
        comm.Recv(array[:10], LEFT)
    send.Wait()
    assert caught.value.error_class == MPI.ERR_TRUNCATE and not gpu.get(array)[10:].any()


def test_more_messages_than_offers_in_any_order_of_receives(make_comm, gpu):
    comm, tags = make_comm(), range(150)
    sent, received = gpu.put(values(RANK, len(tags))), gpu.put(np.zeros(len(tags)))
    sends = [comm.Issend(sent[tag : tag + 1], RIGHT, tag) for tag in tags]
    for tag in reversed(tags):
        comm.Recv(received[tag : tag + 1], LEFT, tag)
    MPI.Request.Waitall(sends)
    assert_array_equal(gpu.get(received), values(LEFT, len(tags)))


def test_threads_each_with_a_tag_of_their_own(make_comm, gpu):
    comm, wrong = make_comm(), []
    pairs = [
        [(gpu.put(values(RANK, 900, 5 * tag + at)), gpu.put(np.zeros(900))) for at in range(5)] for tag in range(3)
    ]

    def work(tag):
        for at, (source, target) in enumerate(pairs[tag]):
            comm.Sendrecv(source, RIGHT, tag, target, LEFT, tag)
            wrong.append((gpu.get(target) != values(LEFT, 900, 5 * tag + at)).any())

    threads = [threading.Thread(target=work, args=[tag]) for tag in range(3)]
    for each in threading.Thread.start, threading.Thread.join:
        list(map(each, threads))
    assert wrong == [False] * 15


@one_node
def test_a_receive_follows_the_earlier_work_on_its_array(make_comm, gpu):
    comm, array = make_comm(), gpu.put(np.zeros(LARGE))
    with gpu.fill_slowly(array, np.full(LARGE, 9.0)):
        receive = comm.Irecv(array, LEFT)
    comm.Send(values(RANK, LARGE) if RANK % 2 else gpu.put(values(RANK, LARGE)), RIGHT)
    receive.Wait()
    assert_array_equal(gpu.get(array), values(LEFT, LARGE))


def test_requests_outlive_their_communicator(make_comm, gpu):
    comm, (first, second) = make_comm(), (gpu.put(np.zeros(LARGE)) for _ in range(2))
    requests = [comm.Irecv(first, LEFT, 1), comm.Isend(gpu.put(values(RANK, LARGE)), RIGHT, 1)]
    persistent = [comm.Recv_init(second, LEFT, 2), comm.Send_init(gpu.put(values(RANK, LARGE, 1)), RIGHT, 2)]
    comm.Free()
    MPI.Prequest.Startall(persistent)
    MPI.Request.Waitall(requests + persistent)
    assert_array_equal(gpu.get(first), values(LEFT, LARGE))
    assert_array_equal(gpu.get(second), values(LEFT, LARGE, 1))
    for request in persistent:
        request.Free()


@one_node
@two_ranks
@pytest.mark.parametrize("own_gpu", [False, True])
@pytest.mark.parametrize("who", ["first", "last", "all"])
@pytest.mark.parametrize("step", ["export an array", "open", "strided_kernel"])
def test_a_failure_at_either_end_stages_the_message(make_comm, gpu, monkeypatch, step, who, own_gpu):
    def fail(*_):
        raise RuntimeError("injected")

    comm = make_comm(own_gpu=own_gpu)
    if who == "all" or (0 if who == "first" else SIZE - 1) == RANK:
        if " " in step:
            internals.fail(monkeypatch, step, RuntimeError("injected"))
        else:
            monkeypatch.setattr(gpu.device, step, fail)
    with cases.counted() as seen:
        for serial in range(3):
            whole, status = gpu.put(np.zeros((40, 2))), MPI.Status()
            send = comm.Issend(gpu.put(values(RANK, 40, serial)), RIGHT, 7)
            comm.Recv(mpicache.strided(whole[:, 1]), status=status)
            send.Wait()
            assert_array_equal(gpu.get(whole).T, [np.zeros(40), values(LEFT, 40, serial)])
            assert (status.source, status.tag, status.Get_count(MPI.DOUBLE)) == (LEFT, 7, 40)
    # On a shared GPU the other end may be the one that maps.
    if step != "open" or own_gpu or who == "all":
        assert ("cannot be shared" if " " in step else "injected") in reasons(seen)


@one_node
@two_ranks
@fake_gpus
@pytest.mark.parametrize("fault", ["corrupts data", "NCCL_P2P_DISABLE"])
def test_a_link_that_may_not_be_trusted_is_not_used(make_comm, monkeypatch, fault):
    comm, gpu = make_comm(), places.gpu(1)
    monkeypatch.setenv(fault, "1") if fault.isupper() else monkeypatch.setattr(gpu.device, "loses", ("reads",))
    with cases.counted() as seen:
        comm.Sendrecv(gpu.put(values(RANK, LARGE)), RIGHT, 0, array := gpu.put(np.zeros(LARGE)), LEFT)
    assert_array_equal(gpu.get(array), values(LEFT, LARGE))
    assert seen.transports == {"staged"} and any(word in reasons(seen) for word in (fault, "in time"))


@one_node
@two_ranks
@fake_gpus
def test_between_two_gpus_the_bytes_cross_once(make_comm):
    comm, gpu, crossed = make_comm(), places.gpu(1), []

    def step():
        before = gpu.device.link_bytes
        comm.Sendrecv(gpu.put(values(RANK, LARGE)), RIGHT, 0, gpu.put(np.zeros(LARGE)), LEFT)
        crossed.append(gpu.device.link_bytes - before)

    # The first tests the link.
    for _ in range(2):
        goes_direct(step)
    assert crossed[-1] == 8 * LARGE


@one_node
@two_ranks
@pytest.mark.parametrize("later", ["messages", "collectives"])
def test_the_mappings_of_freed_arrays_are_closed(make_comm, gpu, later):
    comm, other = make_comm(own_gpu=True), make_comm()
    kept = [gpu.put(np.zeros(LARGE), "unpooled") for _ in range(2)]
    goes_direct(lambda: comm.Sendrecv(kept[0], RIGHT, 0, kept[1], LEFT))
    before = internals.open_mappings(comm)
    arrays = [gpu.put(np.zeros(LARGE), "unpooled") for _ in range(5)]
    goes_direct(lambda: [comm.Sendrecv(array, RIGHT, 0, kept[1], LEFT) for array in arrays])
    assert internals.open_mappings(comm) == before + 5
    comm.Barrier()
    gpu.get(kept[1])
    arrays.clear()
    gc.collect()
    for _ in range(100):
        time.sleep(0.03)
        comm.Sendrecv(kept[0], RIGHT, 0, kept[1], LEFT) if later == "messages" else other.Allreduce(*kept)
        if all(WORLD.allgather(internals.open_mappings(comm) == before)):
            return
    pytest.fail("they stay open")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"direct_messages": False}, "coll_mpicache_direct_messages is off"),
        ({"transport": "staged"}, "rules it out"),
        pytest.param({"node_size": 1}, "on another node", marks=two_ranks),
        (None, "not set up"),
    ],
)
def test_stats_say_what_keeps_all_messages_staged(make_comm, gpu, changes, reason):
    comm, array = mpicache.comm.Idup() if changes is None else make_comm(**changes), gpu.put(np.zeros(SMALL))
    if changes is None:
        comm[1].Wait()
        comm = comm[0]
    with cases.counted() as seen:
        MPI.Request.Waitall([comm.Irecv(array, LEFT), comm.Isend(gpu.put(values(RANK, SMALL)), RIGHT)])
    comm.Free()
    assert_array_equal(gpu.get(array), values(LEFT, SMALL))
    assert seen.transports == {"staged"} and [reason in each[2] for each in seen.fallbacks] == [True, True]


def _in_form(comm, name, form, *buffers):
    label = {"blocking": name, "nonblocking": f"I{name.lower()}", "persistent": f"{name}_init"}[form]
    request = getattr(comm, label)(*buffers)
    if form == "persistent":
        request.Start()
    if request is not None:
        request.Wait()
        request.free()


FORMS = pytest.mark.parametrize("form", ["blocking", "nonblocking", "persistent"])


@FORMS
@pytest.mark.parametrize("arrays", ["device", "own_gpu", "in place", "mixed", "mixed in place", "irregular", "nodes"])
def test_a_transpose_by_alltoallw(make_comm, gpu, form, arrays):
    comm = make_comm(own_gpu=arrays == "own_gpu", **({"node_size": 2} if arrays == "nodes" else {}))
    place, shape = places.HOST if "mixed" in arrays and RANK % 2 else gpu, (30, 4 * SIZE)
    rows = [0, 1, 5, 29] if arrays == "irregular" else range(30)
    types = [MPI.DOUBLE.Create_indexed_block(4, [4 * (SIZE * row + to) for row in rows]).Commit() for to in range(SIZE)]
    theirs = [values(rank, 120 * SIZE).reshape(shape) for rank in range(SIZE)]
    expected = theirs[RANK].copy()
    expected[rows] = np.hstack([each[rows, 4 * RANK : 4 * RANK + 4] for each in theirs])
    source, target = place.put(theirs[RANK]), place.put(theirs[RANK])
    with cases.counted() as seen:
        _in_form(comm, "Alltoallw", form, MPI.IN_PLACE if "in place" in arrays else [source, types], [target, types])
    assert_array_equal(place.get(target), expected)
    for each in types:
        each.Free()
    apart = SIZE > 2 if arrays == "nodes" else 0 < internals.parameter("node_size") < SIZE
    staged = apart or arrays == "irregular" or ("mixed" in arrays and SIZE > 1)
    assert seen.transports == {"native" if place is places.HOST else "staged" if staged else "direct"}
    assert bool(seen.fallbacks) == (staged and place is gpu)


@FORMS
@pytest.mark.parametrize("name", ["Alltoallw", "Neighbor_alltoallw"])
def test_the_w_forms_find_device_memory_at_bottom(gpu, form, name):
    ranks, (source, target) = range(SIZE), (gpu.put(np.full(SIZE, value)) for value in (RANK + 1.0, 0.0))
    comm = mpicache.wrap(WORLD.Create_dist_graph_adjacent(ranks, ranks))
    gpu.get(target)
    types = [MPI.DOUBLE.Create_hindexed([1], [gpu.address(array)]).Commit() for array in (source, target)]
    _in_form(comm, name, form, *([MPI.BOTTOM, [1] * SIZE, range(0, 8 * SIZE, 8), [each] * SIZE] for each in types))
    assert_array_equal(gpu.get(target), range(1, SIZE + 1))
    for each in (*types, comm):
        each.Free()


@FORMS
@pytest.mark.parametrize(("periodic", "on_host"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("kind", ["allgather", "allgatherv", "alltoall", "alltoallv", "alltoallw"])
def test_a_neighbour_collective_fills_each_block_from_its_own_side(gpu, form, periodic, on_host, kind):
    """On up to two ranks both neighbours along the first axis are one rank, and along the second they always are."""
    grid = internals.set_up(WORLD.Create_cart([SIZE, 1], [periodic, True]), node_size=0)
    gathers, place = "gather" in kind, places.HOST if on_host else gpu
    source, target = place.put(values(RANK, 3 if gathers else 12)), place.put(np.full(12, -1.0))
    blocks = {"v": ([3] * 4, [0, 3, 6, 9]), "w": ([3] * 4, [0, 24, 48, 72], [MPI.DOUBLE] * 4)}.get(kind[-1])

    def spec(array):
        return array if blocks is None else [array, *blocks] if kind[-1] == "w" else [array, blocks]

    with cases.counted() as seen:
        _in_form(grid, f"Neighbor_{kind}", form, source if gathers else spec(source), spec(target))
    for block, (rank, got) in enumerate(zip(grid.inedges, place.get(target).reshape(4, 3), strict=True)):
        assert_array_equal(got, -1 if rank < 0 else values(rank, 12).reshape(4, 3)[0 if gathers else block ^ 1])
    grid.Free()
    assert seen.transports == {"native" if on_host else "direct"} and not seen.fallbacks


@one_node
def test_neighbour_requests_on_a_graph_with_repeated_edges_keep_their_order(make_comm, gpu):
    graph = make_comm().Create_dist_graph_adjacent([LEFT, LEFT], [RIGHT, RIGHT])
    mpicache.wrap(graph)
    where = [gpu, places.HOST if RANK % 2 else gpu, gpu]
    pairs = [(each.put(values(RANK, 2 * LARGE, at)), each.put(np.zeros(2 * LARGE))) for at, each in enumerate(where)]
    for request in reversed([graph.Ineighbor_alltoall(*pair) for pair in pairs]):
        request.Wait()
    graph.Free()
    for at, (place, (_, target)) in enumerate(zip(where, pairs, strict=True)):
        assert_array_equal(place.get(target), values(LEFT, 2 * LARGE, at))


@pytest.fixture
def world(monkeypatch):
    """Its ranks are in reverse order, and every device array counts as large."""
    internals.set_bound(monkeypatch, "bytes in a large array of a pickle", 8)
    comm = mpicache.wrap(mpicache.comm).Split(0, -RANK)
    yield comm
    comm.Free()


@one_node
@pytest.mark.parametrize("plain", [None, "first", "last"])
@pytest.mark.parametrize("name", ["bcast", "gather", "allgather", "alltoall", "allreduce", "reduce", "scan", "exscan"])
def test_arrays_in_lowercase_collectives_go_direct_and_may_meet_a_plain_rank(world, gpu, name, plain):
    me, ranks = world.rank, range(SIZE)
    is_plain = me == {None: -1, "first": 0, "last": SIZE - 1}[plain]
    array = gpu.put(np.stack([values(me, 9)] * 2, axis=1))[::-1, 1]
    gpu.get(array)
    mine = [{"x": array, "rank": me}]
    with cases.counted() as seen:
        result = getattr(MPI.Intracomm(world) if is_plain else world, name)([mine] * SIZE if "to" in name else mine)
    boxes = [box for each in result or [] for box in (each if isinstance(each, list) else [each])]
    expected = {"bcast": [0], "scan": ranks[: me + 1], "exscan": ranks[:me]}.get(name, ranks)
    assert [box["rank"] for box in boxes] == [*expected] * (me == 0 or name not in ("gather", "reduce"))
    for box in boxes:
        assert_array_equal(gpu.get(box["x"]), values(box["rank"], 9)[::-1])
    if plain is None and me == 0 and not (name == "exscan" and SIZE == 1):
        assert "direct" in seen.transports


@one_node
def test_a_lowercase_sum_has_the_bits_of_mpi4py(world, gpu):
    mine = np.random.default_rng(RANK).standard_normal(99).astype("f4")
    assert_array_equal(gpu.get(world.allreduce(gpu.put(mine))), MPI.Intracomm(world).allreduce(mine))


def test_a_lowercase_send_takes_the_values_of_its_moment_and_may_be_loaded_in_any_order(world, gpu):
    right, left, array = (world.rank + 1) % SIZE, (world.rank - 1) % SIZE, gpu.put(np.zeros(LARGE))
    receives = [MPI.Intracomm(world).irecv(source=left, tag=tag) for tag in range(3)]
    for tag in range(3):
        gpu.fill(array, tag)
        world.send((array, array), right, tag)
    gpu.fill(array, -1)
    world.Barrier()
    for tag in reversed(range(3)):
        first, second = receives[tag].wait()
        assert first is second
        assert_array_equal(gpu.get(first), np.full(LARGE, tag))


@one_node
@two_ranks
def test_arrays_of_pickles_do_not_disturb_a_collective_that_is_pending(world, gpu):
    """Their tags take every value modulo 64."""
    place, types = places.HOST if RANK else gpu, [MPI.DOUBLE] * SIZE
    spec = [1] * SIZE, range(0, 8 * SIZE, 8), types
    source, target = place.put(np.full(SIZE, RANK + 0.0)), place.put(np.zeros(SIZE))
    start = functools.partial(mpicache.comm.Ialltoallw, [source, *spec], [target, *spec])
    request = start() if RANK else None
    for _ in range(64):
        mpicache.comm.bcast(gpu.put(np.ones(2)))
    (request or start()).Wait()
    assert_array_equal(place.get(target), range(SIZE))


def test_a_pickle_with_a_ticket_is_refused_the_second_time(world, gpu):
    status, send = MPI.Status(), world.isend(gpu.put(np.ones(9)), world.rank)
    world.Probe(world.rank, status=status)
    world.Recv(data := bytearray(status.Get_count()), world.rank)
    send.wait()
    assert_array_equal(gpu.get(pickle.loads(data)), np.ones(9))
    with pytest.raises(mpicache.UnsupportedError, match="only once"):
        pickle.loads(data)


def test_a_blocking_call_has_delivered_although_another_thread_is_waiting(make_comm, gpu):
    comm, offsets = make_comm(), np.array([0, 1, 5, 7])
    types = [MPI.DOUBLE.Create_indexed_block(1, 8 * rank + offsets).Commit() for rank in range(SIZE)]
    (waiter := threading.Thread(target=comm.Irecv(gpu.put(np.zeros(1)), RANK).Wait)).start()
    for serial in range(10):
        target = gpu.put(np.zeros(8 * SIZE))
        comm.Alltoallw([gpu.put(np.full(8 * SIZE, serial + 1.0)), types], [target, types])
        assert gpu.get(target).sum() == 4 * SIZE * (serial + 1)
    comm.Send(np.zeros(1), RANK)
    waiter.join()
    for each in types:
        each.Free()


@pytest.mark.parametrize("trouble", ["too many", "injected"])
def test_an_array_that_cannot_wait_on_the_gpu_is_pickled(world, gpu, monkeypatch, trouble):
    internals.set_bound(monkeypatch, "bytes of arrays that may await their receivers", 1)
    if trouble == "injected":
        internals.fail(monkeypatch, "copy an array to send", MemoryError(trouble))
    with cases.counted() as seen:
        sends = [world.isend(gpu.put(values(serial, 9)), world.rank) for serial in range(2)]
    for serial, send in enumerate(sends):
        assert_array_equal(gpu.get(world.recv(source=world.rank)), values(serial, 9))
        send.wait()
    assert "staged" in seen.transports and trouble in reasons(seen)
