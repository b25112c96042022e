"""empty, cached, workspace, to_managed and spilling, through their public names."""

import contextlib
import gc
import logging
import threading

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import mpicache
import places
from mpicache._memory import pools, scopes
from mpicache._params import Settings

MIB = 1 << 20
POOLS = {"device": "device:0", "managed": "managed:0", "pinned": "pinned", "host": "host"}
needs_cupy = pytest.mark.skipif(not places.REAL_GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def configure(monkeypatch, gpu):
    """A cache for this test alone, in which nothing may be left."""
    monkeypatch.setattr(scopes, "_unowned", [])

    def use(**changes):
        monkeypatch.setattr(pools, "_default", pools.Pools(Settings(**changes)))

    use()
    yield use
    gc.collect()
    mpicache.empty_cache()
    assert not any(map(held, mpicache.stats()["pools"]))


def figure(name, pool="device:0"):
    return mpicache.stats()["pools"].get(pool, {}).get(name, 0)


def held(pool="device:0"):
    return figure("live_bytes", pool) + figure("cached_bytes", pool)


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else places.gpu().address(array)


def filled(array, value):
    if isinstance(array, np.ndarray):
        array[...] = value
    else:
        places.gpu().fill(array, value)
    return array


def values(array):
    return array if isinstance(array, np.ndarray) else places.gpu().get(array)


@pytest.fixture(params=["empty", "cached", "workspace"])
def source(request, gpu):
    """Each way to get device bytes from the cache, for the current stream."""
    with contextlib.closing(mpicache.cached()) as scope:

        def from_scope(nbytes):
            with scope:
                return gpu.empty(nbytes)

        yield {
            "empty": lambda nbytes: mpicache.empty(nbytes, "u1"),
            "cached": from_scope,
            "workspace": lambda nbytes: mpicache.workspace().empty(nbytes, "u1"),
        }[request.param]


@pytest.mark.parametrize("memory", POOLS)
def test_an_array_goes_back_when_its_last_view_is_dropped(memory):
    array = filled(mpicache.empty((64, 32), "i4", memory), 5)
    assert (array.shape, array.dtype, isinstance(array, np.ndarray)) == ((64, 32), "i4", memory in ("pinned", "host"))
    first, view = address(array), array[3:5]
    del array
    other = filled(mpicache.empty(2048, "i4", memory), 6)
    assert_array_equal(values(view), 5)
    del view
    assert (figure("live_bytes", POOLS[memory]), figure("cached_bytes", POOLS[memory])) == (8192, 8192)
    assert address(mpicache.empty(1000, "f8", memory)) == first != address(other)


@pytest.mark.parametrize("memory", POOLS)
@pytest.mark.parametrize("shape", [(), 0, (3, 0), [2, np.int8(3)], np.array([4])])
def test_any_shape_that_numpy_takes(memory, shape):
    array = mpicache.empty(shape, "?", memory=memory)
    assert array.shape == np.empty(shape).shape
    assert figure("misses", POOLS[memory]) == bool(array.nbytes)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((4, "f4", "gpu"), ValueError, "'pinned', 'managed', 'host', not 'gpu'"),
        ((4, "f4", ["host"]), ValueError, "memory must be"),
        (((-2, -2), "f4"), ValueError, "negative"),
        ((2.5, "f4"), TypeError, "shape"),
        (((1 << 40, 1 << 40), "f4"), ValueError, "no array can have"),
        ((4, object, "host"), TypeError, "object"),
        ((4, "nonsense"), TypeError, "nonsense"),
        ((4, "M8[s]"), ValueError, "dtype"),
        ((1 << 50, "u1", "host"), MemoryError, "more than the machine has"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(arguments, error, words):
    with pytest.raises(error, match=words):
        mpicache.empty(*arguments)
    if len(arguments) == 2:
        with pytest.raises(error, match=words):
            mpicache.workspace().empty(*arguments)
    assert not any(pool["peak_bytes"] for pool in mpicache.stats()["pools"].values())


def test_memory_is_reusable_as_soon_as_an_array_dies_and_never_before(source):
    kept = filled(source(3 * MIB), 1)
    seen = {address(filled(source(3 * MIB), step)) for step in range(2, 12)}
    assert len(seen) == 1
    assert (figure("misses"), figure("hits"), figure("live_bytes")) == (2, 9, 3 * MIB)
    assert_array_equal(values(kept), 1)


def test_another_stream_never_meets_the_work_of_the_last(source, gpu):
    streams = [gpu.new_stream() for _ in range(2)]
    for turn in range(3):
        with gpu.on(streams[turn % 2]):
            gpu.fill(source(4 * MIB), 1, slowly=True)
        with gpu.on(streams[1 - turn % 2]):
            array = filled(source(4 * MIB), 2)
            gpu.finish(streams[1 - turn % 2])
        assert_array_equal(values(array), 2)
        del array
    assert figure("misses") == (2 if "workspace" in source.__code__.co_names else 1)


def test_memory_is_not_given_back_under_a_kernel(source, gpu):
    with gpu.on(stream := gpu.new_stream()):
        gpu.fill(source(4 * MIB), 1, slowly=True)
    mpicache.empty_cache()
    gpu.finish(stream)
    assert not held()


def test_a_pinned_array_is_not_reused_under_a_copy(gpu):
    with gpu.on(stream := gpu.new_stream()):
        target, pinned = gpu.empty(MIB), filled(mpicache.empty(MIB, "u1", "pinned"), 1)
        gpu.fill(target, 0, slowly=True)
        if places.REAL_GPU:
            target.data.copy_from_host_async(address(pinned), MIB, stream)
        else:
            gpu.fill(target, np.ctypeslib.as_array((np.ctypeslib.ctypes.c_uint8 * MIB).from_address(address(pinned))))
        del pinned
        filled(mpicache.empty(MIB, "u1", "pinned"), 2)
    assert_array_equal(values(target), 1)


def test_all_sources_share_one_limit_and_give_way_to_each_other(configure, gpu):
    configure(limit=20 * MIB)
    scope = mpicache.cached()
    for _ in range(2):
        mpicache.empty(16 * MIB, "u1")
        mpicache.workspace().empty(16 * MIB, "u1")
        with scope:
            gpu.empty(16 * MIB)
    kept = mpicache.empty(16 * MIB, "u1")
    with scope, pytest.raises(mpicache.OutOfMemoryError, match="allocator_devicebucket_limit is 20971520"):
        gpu.empty(5 * MIB)
    assert figure("peak_bytes") == kept.nbytes


@pytest.mark.parametrize("way", ["empty", "cached", "workspace"])
@pytest.mark.parametrize("spill", ["managed", "pinned"])
@pytest.mark.parametrize("cause", ["limit", "driver"])
def test_spilling_warns_once_and_counts(configure, monkeypatch, caplog, gpu, way, spill, cause):
    def full(*_):
        raise MemoryError("the card is full")

    configure(spill=spill, limit=MIB if cause == "limit" else None)
    if cause == "driver":
        monkeypatch.setattr(gpu.accelerator.memory, "allocate", full)
        monkeypatch.setattr(type(space := gpu.accelerator.memory.reserve()), "map", full)
        space.close()
    make = {"empty": mpicache.empty, "cached": gpu.empty, "workspace": mpicache.workspace().empty}[way]
    with mpicache.cached():
        arrays = [filled(make(2 * MIB, "u1"), number) for number in range(3)]
    for number, array in enumerate(arrays):
        assert_array_equal(values(array), number)
    assert (figure("spills"), held(), figure("live_bytes", POOLS[spill])) == (3, 0, 6 * MIB)
    (warning,) = (record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)
    assert f"spill to {spill}" in warning and ("limit" if cause == "limit" else "the card is full") in warning


def test_dead_cycles_are_collected_before_memory_is_refused(configure):
    configure(limit=MIB)
    cycle = [mpicache.empty(MIB, "u1")]
    cycle.append(cycle)
    del cycle
    assert mpicache.empty(MIB, "u1").nbytes == figure("peak_bytes")


def test_managed_memory_stays_within_the_card_unless_allowed(configure, monkeypatch, gpu):
    """The card only claims to be nearly full."""
    monkeypatch.setattr(gpu.accelerator, "free_and_total", lambda: (7 * MIB - sum(resident), 64 * MIB))
    resident = []
    monkeypatch.setattr(gpu.accelerator, "prefetch", lambda _, nbytes: resident.append(nbytes))
    configure(spill="managed", limit=0)
    first = mpicache.empty(2 * MIB, "u1", "managed")
    with pytest.raises(mpicache.OutOfMemoryError, match="oversubscribe"):
        mpicache.to_managed(np.zeros(2 * MIB, "u1"))
    assert mpicache.empty(2 * MIB, "u1").nbytes == figure("peak_bytes", "pinned") == first.nbytes
    del first
    mpicache.empty_cache()
    configure(oversubscribe=True)
    assert mpicache.empty(8 * MIB, "u1", "managed").nbytes == figure("peak_bytes", "managed:0")


def test_managed_memory_is_given_up_if_other_ranks_fill_the_card_meanwhile(monkeypatch, gpu):
    free = iter([20 * MIB, 20 * MIB, 4 * MIB])
    monkeypatch.setattr(gpu.accelerator, "free_and_total", lambda: (next(free, 0), 64 * MIB))
    monkeypatch.setattr(pools, "_STEP", MIB)
    with pytest.raises(mpicache.OutOfMemoryError, match="has room for 0"):
        mpicache.empty(2 * MIB, "u1", "managed")
    assert not figure("peak_bytes", "managed:0")


@pytest.mark.parametrize("prefetch", [False, True])
def test_prefetch_is_optional_where_oversubscribing_is_allowed(configure, monkeypatch, gpu, prefetch):
    configure(oversubscribe=True)
    moved, move = [], gpu.accelerator.prefetch
    monkeypatch.setattr(gpu.accelerator, "prefetch", lambda *span: moved.append(span) or move(*span))
    array = mpicache.to_managed(np.zeros(MIB, "u1"), prefetch=prefetch)
    assert moved == [(address(array), MIB)] * prefetch


def step(gpu, batch):
    tape = [gpu.empty((batch, width)) for width in (4096, 1024, 16, 8192)]
    while tape:
        gpu.empty(tape.pop().shape)


@pytest.mark.parametrize("made_once", [True, False])
def test_a_loop_with_varying_batches_settles_near_what_it_needs(gpu, made_once):
    scope, random = mpicache.cached(), np.random.default_rng(0)
    for epoch in range(3):
        misses = figure("misses")
        for batch in [1024, *random.integers(100, 1024, 30).tolist()]:
            with scope if made_once else mpicache.cached():
                step(gpu, batch)
        assert not epoch or figure("misses") == misses
    assert figure("peak_bytes") <= 1.25 * 1024 * (4096 + 1024 + 16 + 8192)


@pytest.mark.parametrize("fails", [False, True])
def test_closing_returns_the_memory_and_survivors_follow(gpu, fails):
    with contextlib.suppress(ZeroDivisionError), contextlib.closing(mpicache.cached()) as scope, scope:
        gpu.empty(64 * MIB)
        survivor = filled(gpu.empty(8), 3)
        assert 1 / (not fails)
    assert held() == 2 * MIB
    with mpicache.cached():
        filled(gpu.empty(8), 4)
    assert_array_equal(values(survivor), 3)
    before = held()
    del survivor
    assert held() == before - 2 * MIB
    scope.close()
    with pytest.raises(mpicache.Error, match="closed"), scope:
        pass


def test_an_exception_that_leaves_a_scope_returns_its_idle_memory(gpu):
    scope = mpicache.cached()
    with pytest.raises(ZeroDivisionError), scope:
        divmod(gpu.empty(4 * MIB).nbytes, 0)
    assert (figure("peak_bytes"), held()) == (4 * MIB, 0)


def test_a_scope_that_is_dropped_keeps_no_more_than_the_idle_size(configure, gpu):
    configure(max_idle_size=8 * MIB)
    with mpicache.cached():
        late = gpu.empty(16 * MIB)
        gpu.empty(16 * MIB)
        [gpu.empty(4 * MIB) for _ in range(6)]
    assert held() == late.nbytes + 8 * MIB
    del late
    assert held() <= 8 * MIB


def test_scopes_nest_and_uncached_steps_outside_all_of_them(gpu):
    outer, inner = mpicache.cached(), mpicache.cached()
    with outer:
        gpu.empty(2 * MIB)
        with inner:
            gpu.empty(4 * MIB)
            with mpicache.uncached():
                gpu.empty(32 * MIB)
                with inner:
                    gpu.empty(4 * MIB)
            assert gpu.empty(0).nbytes == 0
            inner.close()
            gpu.empty(32 * MIB)
        gpu.empty(2 * MIB)
    gpu.empty(32 * MIB)
    assert (figure("misses"), figure("hits"), held()) == (2, 2, 2 * MIB)


def test_scopes_are_per_thread_and_can_be_shared(gpu):
    def in_threads(work):
        threads = [threading.Thread(target=lambda: done.append(work())) for _ in range(4)]
        done = []
        for method in ("start", "join"):
            for thread in threads:
                getattr(thread, method)()
        assert len(done) == 4

    def churn():
        for number in range(300):
            with scope:
                array = gpu.empty(256 << number % 5)
            assert owners.setdefault(address(array), array) is array
            del owners[address(array)]

    scope, owners = mpicache.cached(), {}
    with scope:
        in_threads(lambda: gpu.empty(8))
    assert not held()
    in_threads(churn)
    assert (figure("hits") + figure("misses"), figure("live_bytes")) == (1200, 0)


@pytest.mark.parametrize("memory", ["device", "host"])
def test_a_workspace_grows_under_its_arrays_which_outlive_it(memory):
    with mpicache.workspace(memory=memory) as workspace:
        arrays = [filled(workspace.empty(size, "u1"), size % 7) for size in (1, 300, 3 * MIB + 5, 40 * MIB, 2)]
    assert np.diff([address(array) for array in arrays]).tolist() == [256, 512, 3 * MIB + 256, 40 * MIB]
    with pytest.raises(ValueError, match="closed"):
        workspace.empty(1)
    del arrays[3]
    mpicache.empty_cache()
    assert held(POOLS[memory]) <= 12 * MIB
    filled(mpicache.workspace(memory=memory).empty(50 * MIB, "u1"), 9)
    for array in arrays:
        assert_array_equal(values(array), array.nbytes % 7)


def test_a_workspace_without_a_stream_follows_the_current_one(gpu):
    with gpu.on(first := gpu.new_stream()), mpicache.workspace() as workspace:
        gpu.fill(workspace.empty(MIB, "u1"), 1, slowly=True)
        with gpu.on(second := gpu.new_stream()):
            array = filled(workspace.empty(MIB, "u1"), 2)
    gpu.finish(second)
    gpu.finish(first)
    assert_array_equal(values(array), 2)


def test_an_array_in_a_dead_cycle_outlasts_the_finalizers_that_use_it(source):
    class Saver:
        def __del__(self):
            seen.append(figure("live_bytes"))

    seen, array = [], source(MIB)
    saver = Saver()
    saver.array, saver.cycle = array, saver
    del array, saver
    gc.collect()
    assert (seen, figure("live_bytes")) == ([MIB], 0)


def test_a_signal_handler_may_interrupt_an_allocation(monkeypatch, gpu):
    def interrupted(nbytes):
        seen.extend([figure("misses"), gpu.empty(8).nbytes])
        with pytest.raises(mpicache.Error, match="signal handler"):
            mpicache.empty(8)
        other.close()
        return allocate(nbytes)

    with mpicache.cached() as other:
        gpu.empty(4 * MIB)
    seen, allocate = [], gpu.accelerator.memory.allocate
    monkeypatch.setattr(gpu.accelerator.memory, "allocate", interrupted)
    with mpicache.cached():
        gpu.empty(8)
    assert (seen, held()) == ([1, 8], 2 * MIB)


@needs_cupy
def test_a_scope_can_be_captured_into_a_graph_and_raises_cupys_error(configure, gpu):
    configure(limit=32 * MIB)
    x, stream = gpu.cupy.ones(MIB, "f4"), gpu.new_stream()
    with mpicache.cached():
        assert (x * 2 + 1).sum() == 3 * MIB
        with stream:
            stream.begin_capture()
            y = x * 2 + 1
            stream.end_capture().launch()
            assert_array_equal(y.get(), 3)
        with pytest.raises(gpu.cupy.cuda.memory.OutOfMemoryError, match="limit"):
            gpu.empty(64 * MIB)


def test_each_stream_has_one_arena(gpu):
    streams = [gpu.new_stream() for _ in range(2)]
    first, second, again = (address(mpicache.workspace(streams[number]).empty(8)) for number in (0, 1, 0))
    with gpu.on(streams[1]):
        assert address(mpicache.workspace().empty(8)) == second != first == again
    with pytest.raises(TypeError, match="CUDA stream"):
        mpicache.workspace("stream")
    with pytest.raises(ValueError, match="no stream"):
        mpicache.workspace(streams[0], memory="host")


def reads_mostly(gpu, array):
    if not places.REAL_GPU:
        return gpu.accelerator.read_mostly[address(array)]
    from cuda.bindings import driver

    advice = driver.CUmem_range_attribute.CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY
    return bool(driver.cuMemRangeGetAttribute(4, advice, address(array), array.nbytes)[1])


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("cut", [np.s_[:], np.s_[::2, ::-3], np.s_[:0], "T"], ids=str)
def test_a_dense_array_moves_to_managed_memory(gpu, on_gpu, cut):
    original = np.arange(6000, dtype="i2").reshape(60, 100)
    source, expected = (
        each.transpose() if cut == "T" else each[cut] for each in (gpu.put(original) if on_gpu else original, original)
    )
    array = mpicache.to_managed(source, prefetch=True)
    assert_array_equal(values(array), expected, strict=True)
    assert array.flags.f_contiguous or cut != "T"
    assert figure("live_bytes", "managed:0") >= expected.nbytes


def test_advice_does_not_pass_to_the_next_array(gpu):
    assert reads_mostly(gpu, mpicache.to_managed(np.zeros(MIB, "u1")))
    assert not reads_mostly(gpu, mpicache.empty(MIB, "u1", "managed"))
    assert not reads_mostly(gpu, mpicache.to_managed(np.zeros(MIB, "u1"), read_mostly=False))
    assert figure("misses", "managed:0") == 1


@pytest.mark.parametrize("name", ["csr_matrix", "coo_matrix", "csr_array", "coo_array"])
@pytest.mark.parametrize("origin", ["scipy", "wide indices", pytest.param("cupy", marks=needs_cupy)])
def test_a_sparse_matrix_moves_to_managed_memory(gpu, name, origin):
    rows, columns = np.random.default_rng(0).integers(0, 50, (2, 400), "i8" if origin == "wide indices" else "i4")
    original = source = getattr(scipy.sparse, name)((np.ones(400, "f4"), (rows, columns)), shape=(50, 60))
    if origin == "cupy":
        import cupyx.scipy.sparse

        source = getattr(cupyx.scipy.sparse, name)(original)
    matrix = mpicache.to_managed(source)
    for part in ("data", *(("indices", "indptr") if "csr" in name else ("row", "col"))):
        assert_array_equal(values(getattr(matrix, part)), getattr(original, part))
        assert reads_mostly(gpu, getattr(matrix, part))
    assert (matrix.format, matrix.shape, held()) == (original.format, original.shape, 0)
    if places.REAL_GPU:
        assert type(matrix).__name__ == name
        assert_array_equal((matrix @ gpu.cupy.arange(60, dtype="f4")).get(), original @ np.arange(60))


@pytest.mark.parametrize("data", [[1, 2], None, scipy.sparse.lil_matrix((2, 2)), np.array([None])], ids=type)
def test_to_managed_names_what_it_cannot_take(data):
    with pytest.raises(TypeError, match=r"list|NoneType|lil|object"):
        mpicache.to_managed(data)
    assert not held("managed:0")


@needs_cupy
def test_cupy_and_its_libraries_work_on_every_kind_of_memory(configure, gpu):
    cupy, expected = gpu.cupy, np.random.default_rng(0).random((64, 64))
    for spill in ("raise", "managed", "pinned"):
        configure(spill=spill, limit=None if spill == "raise" else 0)
        with contextlib.closing(mpicache.cached()) as scope, scope:
            array = cupy.asarray(expected)
            result = cupy.from_dlpack(cupy.sort(array @ array, axis=0)).cumsum(1)
        np.testing.assert_allclose(result.get(), np.sort(expected @ expected, axis=0).cumsum(1))
        del array, result
        mpicache.empty_cache()
