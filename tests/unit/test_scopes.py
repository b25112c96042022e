"""`cached` and `uncached`."""

import contextlib
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mpicache
from cached_arrays import MIB, address, figure, filled, held, needs_cupy, values
from mpicache import _core
from mpicache._memory import pools

pytestmark = pytest.mark.usefixtures("configure")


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


def test_a_signal_handler_may_interrupt_an_allocation(monkeypatch, gpu):
    def interrupted(nbytes):
        seen.extend([figure("misses"), gpu.empty(8).nbytes])
        with pytest.raises(mpicache.Error, match="signal handler"):
            mpicache.empty(8)
        other.close()
        return allocate(nbytes)

    with mpicache.cached() as other:
        gpu.empty(4 * MIB)
    seen, allocate = [], gpu.device.memory.allocate
    monkeypatch.setattr(gpu.device.memory, "allocate", interrupted)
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


@pytest.mark.skipif(not _core.native, reason="needs the compiled module")
def test_a_small_temporary_like_an_earlier_one_takes_no_lock(monkeypatch, gpu):
    with mpicache.cached():
        first = address(gpu.empty(4000))
        with monkeypatch.context() as patch:
            patch.setattr(pools.default().of(gpu.device.memory).ledger.guard, "run", pytest.fail)
            assert [address(gpu.empty(size)) for size in (4000, 3000, 4000)] == [first] * 3


@pytest.mark.parametrize("part", ["view", "pointer", "memory"])
def test_a_small_array_is_not_reused_while_any_part_of_it_lives(gpu, part):
    with mpicache.cached():
        array = gpu.empty(4000)
        first, kept = address(array), {"view": array[1:], "pointer": array.data, "memory": array.data.mem}[part]
        del array
        assert address(gpu.empty(4000)) != first and kept is not None
