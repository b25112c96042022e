"""`empty`, and what holds for every source of arrays: reuse, streams, the limit and spilling."""

import contextlib
import gc
import logging

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mpicache
import places
from cached_arrays import MIB, POOLS, address, figure, filled, held, needs_cupy, values

pytestmark = pytest.mark.usefixtures("configure")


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
        monkeypatch.setattr(gpu.device.memory, "allocate", full)
        monkeypatch.setattr(type(space := gpu.device.memory.reserve()), "map", full)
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


def test_an_array_in_a_dead_cycle_outlasts_the_finalizers_that_use_it(source):
    class Saver:
        """Notes how much memory is live when it is finalized."""

        def __del__(self):
            seen.append(figure("live_bytes"))

    seen, array = [], source(MIB)
    saver = Saver()
    saver.array, saver.cycle = array, saver
    del array, saver
    gc.collect()
    assert (seen, figure("live_bytes")) == ([MIB], 0)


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
