import itertools
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import mpicache
import places
from fake_gpu import LateStream
from mpicache._device.base import Memory
from mpicache._memory.cache import BucketCache
from mpicache._params import Settings

KIB = 1024


class Card(Memory):
    """Addresses with no memory behind them, so the cache cannot be keeping anything in a block."""

    pool = "test"

    def __init__(self, capacity=1 << 40):
        self.capacity = capacity
        self.blocks = {}
        self.others_idle = 0
        self.busy = {}
        self._addresses = itertools.count(1 << 60, 1 << 40)

    def allocate(self, nbytes):
        if sum(self.blocks.values()) + self.others_idle + nbytes > self.capacity:
            raise MemoryError("the card is full")
        address = next(self._addresses)
        self.blocks[address] = nbytes
        return address

    def free(self, address):
        assert not self.busy.get(address), "freed while a stream uses it"
        del self.blocks[address]

    def reclaim(self):
        self.others_idle = 0


def make(capacity=1 << 40, **changes):
    return BucketCache(Card(capacity), Settings(**changes))


class CacheMachine(RuleBasedStateMachine):
    """Drives a cache at random, and checks its invariants after each step."""

    @initialize(
        idle=st.sampled_from([0, 20 * KIB, 1 << 30]),
        limit=st.sampled_from([None, 50 * KIB]),
        largest=st.sampled_from([0, 16 * KIB, 1 << 30]),
        divisions=st.sampled_from([1, 3, 4]),
    )
    def create(self, idle, limit, largest, divisions):
        self.cache = make(80 * KIB, max_idle_size=idle, limit=limit, max_cache_size=largest, divisions=divisions)
        self.card, self.idle, self.room = self.cache.memory, idle, limit or 80 * KIB
        self.streams = [None, LateStream(), LateStream()]
        self.live, self.freed, self.held = {}, [], []
        self.allocations = self.peak = 0

    @rule(nbytes=st.sampled_from([1, 4096, 4097, 5000, 16 * KIB, 30 * KIB]), stream=st.integers(0, 2))
    def allocate(self, nbytes, stream):
        try:
            address = self.cache.allocate(nbytes, self.streams[stream])
        except mpicache.OutOfMemoryError:
            kept = sum(self.card.blocks[address] for address in {*self.live, *self.held})
            assert kept + self.cache.size_class(nbytes) > self.room
            return
        assert address not in self.live
        assert self.card.blocks[address] >= nbytes
        assert set(self.card.busy.setdefault(address, [])) <= {stream}, "another stream still uses it"
        self.live[address] = stream
        self.allocations += 1

    @precondition(lambda self: self.live)
    @rule(data=st.data(), stream=st.integers(0, 2))
    def use_and_free(self, data, stream):
        address = data.draw(st.sampled_from(sorted(self.live)))
        del self.live[address]
        if stream:
            self.card.busy[address].append(stream)
            self.streams[stream].queue(lambda: self.card.busy[address].remove(stream))
        self.cache.free(address, self.streams[stream])
        self.freed.append(address)

    @rule(data=st.data())
    def free_wrongly(self, data):
        wrong = [0, *(address + 8 for address in self.live), *(each for each in self.freed if each not in self.live)]
        before = self.cache.stats()
        with pytest.raises(mpicache.Error, match=r"already freed|not a block"):
            self.cache.free(data.draw(st.sampled_from(wrong)))
        assert self.cache.stats() == before

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def hold(self, data):
        self.held.append(data.draw(st.sampled_from(sorted(self.live))))
        self.cache.hold(self.held[-1])

    @precondition(lambda self: self.held)
    @rule()
    def release(self):
        self.cache.release(self.held.pop(0))

    @rule()
    def empty(self):
        self.cache.empty()
        assert set(self.card.blocks) == {*self.live, *self.held}

    @invariant()
    def the_figures_match_the_card(self):
        stats, sizes = self.cache.stats(), self.card.blocks
        self.peak = max(self.peak, sum(sizes.values()))
        assert stats["live_bytes"] == sum(sizes[address] for address in self.live)
        assert stats["live_bytes"] + stats["cached_bytes"] == sum(sizes.values())
        assert stats["hits"] + stats["misses"] == self.allocations
        assert stats["peak_bytes"] == self.peak <= self.room
        assert set(self.held) <= set(sizes)
        assert sum(sizes[address] for address in set(sizes) - {*self.live, *self.held}) <= self.idle


TestCache = CacheMachine.TestCase
TestCache.settings = settings(max_examples=150, stateful_step_count=40)


@given(st.integers(1, 1 << 30), st.integers(1, 64))
def test_size_classes_are_stable_and_waste_little(nbytes, divisions):
    cache = make(divisions=divisions)
    size = cache.size_class(nbytes)
    assert nbytes <= size <= max(4096, nbytes * (1 + 1 / divisions) + 1)
    assert cache.size_class(size) == size
    assert divisions > 1 or size.bit_count() == 1


def test_4k_to_1g_is_cached_by_default():
    cache = make()
    for nbytes, kept in ((1, 4096), (4097, 5120), (1 << 30, 1 << 30), ((1 << 30) + 1, 0)):
        cache.free(cache.allocate(nbytes))
        assert cache.stats()["cached_bytes"] == kept
        cache.empty()


def test_the_least_recently_used_block_goes_first():
    cache = make(max_idle_size=24 * KIB)
    first, second, third = (cache.allocate(size * KIB) for size in (8, 4, 16))
    for address in (second, first, third):
        cache.free(address)
    assert set(cache.memory.blocks) == {first, third}
    assert cache.stats()["evictions"] == 1


def test_a_stream_gets_its_own_block_back_without_waiting():
    cache, stream = make(), LateStream()
    address = cache.allocate(KIB, stream)
    stream.queue(lambda: None)
    cache.free(address, stream)
    assert cache.allocate(KIB, stream) == address
    assert stream.pending


def test_out_of_memory_frees_our_idle_blocks_then_those_of_others():
    cache = make(64 * KIB)
    card = cache.memory
    card.others_idle = 32 * KIB
    cache.free(cache.allocate(16 * KIB))
    cache.allocate(32 * KIB)
    assert (cache.stats()["cached_bytes"], card.others_idle) == (0, 32 * KIB)
    cache.allocate(32 * KIB)
    assert card.others_idle == 0
    with pytest.raises(MemoryError, match="pool test cannot allocate 4096 bytes: the card is full"):
        cache.allocate(1)


def test_threads_never_share_a_block():
    cache, owners, finished = make(max_idle_size=16 * KIB), {}, []

    def work(name):
        for step in range(3000):
            address = cache.allocate(KIB << step % 5)
            assert owners.setdefault(address, name) == name
            del owners[address]
            cache.free(address)
        finished.append(name)

    threads = [threading.Thread(target=work, args=[name]) for name in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    stats = cache.stats()
    assert (len(finished), stats["live_bytes"], stats["hits"] + stats["misses"]) == (4, 0, 12000)


@pytest.mark.parametrize("kind", ["host", "pinned", "device"])
def test_each_real_pool_reuses_its_blocks(gpu, kind):
    memory = {
        "host": places.HOST.device.memory,
        "pinned": gpu.device.staging,
        "device": gpu.device.memory,
    }
    cache = BucketCache(memory[kind], Settings())
    address = cache.allocate(5000)
    cache.free(address, gpu.device.stream)
    assert cache.allocate(5100) == address
    cache.free(address)
    cache.empty()
    assert cache.stats() == {
        "hits": 1,
        "misses": 1,
        "evictions": 1,
        "spills": 0,
        "live_bytes": 0,
        "cached_bytes": 0,
        "peak_bytes": 5120,
    }


@pytest.mark.skipif(not places.REAL_GPU, reason="needs a GPU")
def test_a_real_gpu_that_is_out_of_memory_takes_back_cupys_idle_blocks(gpu):
    cache = BucketCache(gpu.device.memory, Settings())
    gpu.cupy.empty(1 << 26, "u1")
    with pytest.raises(mpicache.OutOfMemoryError):
        cache.allocate(1 << 45)
    assert gpu.cupy.get_default_memory_pool().free_bytes() < 1 << 26
    assert gpu.get(gpu.cupy.ones(1)) == 1
