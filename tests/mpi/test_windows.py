"""MPI.Win with device arrays as origin and result buffers, over windows in host memory."""

import contextlib
import gc
import threading

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import cases
import internals
import mpicache
import oracle
import places

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
N = 600
PASSIVE = ["Unlock", "Unlock_all", "Flush", "Flush_all", "Flush_local", "Flush_local_all"]

pytestmark = pytest.mark.usefixtures("staging")


@pytest.fixture
def window():
    """With the values of its memory, which are 1000 times its rank and so on."""
    try:
        win = mpicache.wrap(MPI.Win.Allocate(8 * N, 8, comm=WORLD))
    except MPI.Exception:
        pytest.skip("the library makes no window at this thread level")
    memory = np.frombuffer(win.tomemory(), "i8")
    win.Lock(RANK)
    memory[:] = held_by(RANK)
    win.Unlock(RANK)
    WORLD.Barrier()
    yield win
    win.Free()


def held_by(rank):
    return 1000 * rank + np.arange(N)


def content(win):
    WORLD.Barrier()
    win.Lock(RANK)
    values = np.frombuffer(win.tomemory(), "i8").copy()
    win.Unlock(RANK)
    WORLD.Barrier()
    return values


@contextlib.contextmanager
def epoch(win, ending):
    """For access to the right neighbour. Gives the function that completes it, which the block must call."""
    if ending == "Fence":
        win.Fence()
        yield lambda: win.Fence(MPI.MODE_NOSUCCEED)
    elif ending == "Complete":
        left, right = (WORLD.group.Incl([rank]) for rank in (LEFT, RIGHT))
        win.Post(left), win.Start(right)
        yield win.Complete
        win.Wait()
    else:
        ranks = [] if ending.endswith("_all") else [RIGHT]
        win.Lock(RIGHT, MPI.LOCK_SHARED) if ranks else win.Lock_all()
        yield lambda: getattr(win, ending)(*ranks)
        if ending.startswith("Flush"):
            win.Unlock(RIGHT) if ranks else win.Unlock_all()


@pytest.mark.parametrize("ending", ["Fence", "Complete", *PASSIVE])
def test_each_synchronization_completes_puts_and_gets(window, gpu, staging, ending):
    source, target = gpu.put(np.zeros(200, "i8")), gpu.put(np.full(301, -1))
    with epoch(window, ending) as complete, cases.counted() as seen:
        gpu.fill_slowly(source, -held_by(RANK)[:200])
        window.Put(source, RIGHT, 400)
        window.Get([target, 300], target_rank=RIGHT, target=7)
        complete()
        assert_array_equal(gpu.get(target), [*held_by(RIGHT)[7:307], -1])
        assert not staging.stats()["pinned"]["live_bytes"]
    assert_array_equal(content(window), [*held_by(RANK)[:400], *-held_by(LEFT)[:200]])
    assert set(seen.calls) == {("Win.Put", "staged"), ("Win.Get", "staged")}


def atomics(win, place, results_place):
    def origin(*values):
        return place.put(np.array(values))

    results = [results_place.put(np.full(n, -1)) for n in (3, 3, 1, 1, 1, 3)]
    origins = [origin(1, 2, 3), origin(7), origin(1000 * RIGHT + 30), origin(-5), origin(1, 0, 2, 0, 3)]
    win.Lock(RIGHT)
    win.Accumulate(origins[0], RIGHT, 0)
    win.Accumulate(mpicache.strided(origins[4][::2]), RIGHT, (4, 3, MPI.LONG), op=MPI.PROD)
    win.Get_accumulate(origins[0], results[0], RIGHT, 10)
    win.Get_accumulate([None, 0, MPI.LONG], results[1], RIGHT, (14, 2, MPI.LONG), MPI.NO_OP)
    win.Fetch_and_op(origins[1], results[2], RIGHT, 20)
    win.Compare_and_swap(origins[1], origins[2], results[3], RIGHT, 30)
    win.Compare_and_swap(origins[1], origins[3], results[4], RIGHT, target_disp=31)
    MPI.Request.Waitall(
        [win.Raccumulate(origins[0], RIGHT, 40), win.Rget_accumulate(origins[0], results[5], RIGHT, 50)]
    )
    win.Unlock(RIGHT)
    return [results_place.get(each).tolist() for each in results]


@pytest.mark.parametrize("on_gpu", ["origins", "results", "both"])
def test_atomic_calls(window, gpu, on_gpu):
    results = atomics(window, *(gpu if on_gpu in (side, "both") else places.HOST for side in ("origins", "results")))
    theirs, expected = held_by(RIGHT).tolist(), held_by(RANK)
    assert results == [theirs[10:13], [*theirs[14:16], -1], [theirs[20]], [theirs[30]], [theirs[31]], theirs[50:53]]
    for at in 0, 10, 40, 50:
        expected[at : at + 3] += 1, 2, 3
    expected[4:7] *= 1, 2, 3
    expected[20] += 7
    expected[30] = 7
    assert_array_equal(content(window), expected)


@pytest.mark.parametrize("target", [None, 5, (5,), (5, 1), "items"])
def test_a_datatype_with_gaps_is_also_the_default_of_the_target(window, gpu, target):
    vector = MPI.LONG.Create_vector(40, 2, 5).Commit()
    target = (5, 80, MPI.LONG) if target == "items" else target
    results = []
    for place in places.HOST, gpu:
        fetched, source = place.put(np.full(200, -1)), place.put(oracle.values(RANK, 200, "i8"))
        for call, array in (window.Put, source), (window.Get, fetched):
            window.Fence()
            call([array, 1, vector], RIGHT, target)
        window.Fence(MPI.MODE_NOSUCCEED)
        results.append((place.get(fetched).tolist(), content(window).tolist()))
        window.Lock(RANK)
        window.tomemory()[:] = held_by(RANK).tobytes()
        window.Unlock(RANK)
    vector.Free()
    assert results[0] == results[1]


def test_a_request_or_a_flush_completes_a_get_once(window, gpu, staging):
    first, second = gpu.put(np.zeros(N, "i8")), gpu.put(np.zeros(N, "i8"))
    window.Lock_all()
    window.Rget(first, RIGHT).Wait()
    assert_array_equal(gpu.get(first), held_by(RIGHT))
    request = window.Rget(second, LEFT)
    window.Flush(LEFT)
    assert_array_equal(gpu.get(second), held_by(LEFT))
    for array in first, second:
        gpu.fill_slowly(array, np.full(N, 7))
        gpu.device.wait(None)
    request.Wait()
    window.Unlock_all()
    assert (gpu.get(first) == 7).all() and (gpu.get(second) == 7).all()


@pytest.mark.skipif(SIZE < 2, reason="needs two targets")
def test_a_flush_leaves_the_calls_to_other_ranks_pending(window, gpu, staging):
    own, theirs = gpu.put(np.zeros(N, "i8")), gpu.put(np.zeros(N, "i8"))
    window.Lock_all()
    window.Get(own, RANK), window.Get(theirs, RIGHT)
    window.Flush(rank=RANK)
    assert staging.stats()["pinned"]["live_bytes"]
    window.Unlock_all()
    assert_array_equal([gpu.get(own), gpu.get(theirs)], [held_by(RANK), held_by(RIGHT)])


def test_a_dropped_result_is_not_written_to_freed_memory(window, gpu):
    window.Fence()
    window.Get(gpu.put(np.zeros(N, "i8")), RIGHT)
    gc.collect()
    other = gpu.put(np.full(N, 7))
    window.Fence(MPI.MODE_NOSUCCEED)
    assert (gpu.get(other) == 7).all()


def test_threads_flush_their_own_gets(window, gpu):
    arrays, wrong = [[gpu.put(np.zeros(5, "i8")) for _ in range(10)] for _ in range(3)], []

    def work(own):
        for at, array in enumerate(own):
            window.Get(array, RIGHT, at)
            window.Flush(RIGHT)
            wrong.append((gpu.get(array) != held_by(RIGHT)[at : at + 5]).any())

    threads = [threading.Thread(target=work, args=[own]) for own in arrays]
    window.Lock_all()
    for each in threading.Thread.start, threading.Thread.join:
        list(map(each, threads))
    window.Unlock_all()
    assert wrong == [False] * 30


def test_no_process_and_bad_arguments(window, gpu):
    array = gpu.put(np.full(4, 7))
    window.Fence()
    window.Get(array, MPI.PROC_NULL)
    window.Get(array[:0], RIGHT)
    for error, call in [
        (BufferError, lambda: window.Put(array[::2], RIGHT)),
        (ValueError, lambda: window.Get([array, 5, MPI.LONG], RIGHT)),
        (ValueError, lambda: window.Fetch_and_op(array, array, RIGHT)),
        (MPI.Exception, lambda: window.Get(array, SIZE)),
        (TypeError, lambda: window.Put(array)),
    ]:
        with pytest.raises(error):
            call()
    window.Fence(MPI.MODE_NOSUCCEED)
    assert (gpu.get(array) == 7).all()


@pytest.mark.skipif(bool(getattr(MPI, "BFLOAT16_T", None)), reason="the library has the type")
def test_a_half_type_that_the_library_lacks_is_not_summed_as_bytes(window, gpu):
    array = gpu.put(np.ones(4, ml_dtypes.bfloat16))
    window.Fence()
    for call in window.Accumulate, window.Raccumulate, lambda *rest: window.Get_accumulate(array, *rest):
        with pytest.raises(mpicache.UnsupportedError, match="no bfloat16: convert to float32"):
            call(array, RIGHT)
    window.Fence(MPI.MODE_NOSUCCEED)
    assert_array_equal(content(window), held_by(RANK))


def test_a_window_over_device_memory_is_refused_with_the_fix(gpu, monkeypatch):
    internals.pretend_cuda_support(monkeypatch, False)
    with pytest.raises(mpicache.UnsupportedError, match=r"Win\.Create cannot take device memory.*Win\.Allocate"):
        MPI.Win.Create(memory=gpu.put(np.zeros(4)), comm=WORLD)


@pytest.mark.parametrize("memory", ["pinned", *["managed"] * places.REAL_GPU])
def test_a_window_may_be_over_memory_that_the_host_can_touch(window, gpu, memory):
    exposed, fetched = mpicache.empty(4, "i8", memory), gpu.put(np.zeros(4, "i8"))
    try:
        win = MPI.Win.Create(exposed, 8, comm=WORLD)
    except MPI.Exception:
        pytest.skip("the library makes no window over given memory here")
    for call, array in (win.Put, gpu.put(np.full(4, RANK))), (win.Get, fetched):
        win.Fence()
        call(array, RIGHT)
    win.Fence()
    win.Free()
    assert_array_equal(gpu.get(fetched), [RANK] * 4)
