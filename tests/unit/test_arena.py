import itertools
import sys
import weakref

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import mpicache
from mpicache._device import HOST
from mpicache._device.base import AddressRange, Memory
from mpicache._memory.arena import Arena
from mpicache._memory.cache import BucketCache
from mpicache._memory.growing import GrowingArena
from mpicache._params import Settings

MIB = 1 << 20


class Card(Memory):
    """Hands out addresses side by side, so that only the arena keeps its chunks apart."""

    pool = "test"

    def __init__(self, capacity=1 << 40, addresses=1 << 36):
        self.capacity, self.addresses = capacity, addresses
        self.held, self.ranges, self.next = {}, [], MIB

    def back(self, address, nbytes):
        if sum(self.held.values()) + nbytes > self.capacity:
            raise MemoryError("the card is full")
        self.held[address] = nbytes

    def allocate(self, nbytes):
        address = self.next
        self.back(address, nbytes)
        self.next += nbytes + -nbytes % 256
        return address

    def free(self, address):
        assert not any(each.holds(address) for each in self.ranges)
        del self.held[address]

    def reserve(self):
        if not self.addresses:
            raise RuntimeError("not supported")
        self.ranges.append(Range(self))
        return self.ranges[-1]

    def covers(self, address, nbytes):
        """With one block, or with mappings of one range."""
        spaces = [each for each in self.ranges if each.holds(address)]
        overlaps = [
            min(start + size, address + nbytes) - max(start, address)
            for start, size in self.held.items()
            if (spaces[0].holds(start) if spaces else start <= address)
        ]
        return sum(each for each in overlaps if each > 0) == nbytes


class Range(AddressRange):
    """Reserved addresses on the simulated card."""

    page = 2 * MIB

    def __init__(self, card):
        self.card, self.base, self.size = card, card.next, card.addresses
        card.next += self.size

    def map(self, address, nbytes):
        assert self in self.card.ranges, "closed"
        assert self.holds(address) and self.holds(address + nbytes - 1) and address not in self.card.held
        self.card.back(address, nbytes)

    def unmap(self, address, nbytes):
        if address not in self.card.held:
            raise RuntimeError("not mapped")
        assert self.card.held.pop(address) == nbytes

    def close(self):
        assert not any(map(self.holds, self.card.held))
        self.card.ranges.remove(self)


def make(kind, card=None, **changes):
    cache = BucketCache(card or Card(), Settings(**changes))
    return cache, kind(cache.ledger, HOST, 0)


class ArenaMachine(RuleBasedStateMachine):
    """Arenas of both kinds and the buckets, on one card and under one limit."""

    @initialize(
        limit=st.sampled_from([None, 5 * MIB // 2, 90 * MIB]), addresses=st.sampled_from([0, 80 * MIB, 1 << 36])
    )
    def create(self, limit, addresses):
        self.card, self.room = Card(150 * MIB, addresses), limit or 150 * MIB
        self.cache, growing = make(GrowingArena, self.card, limit=limit)
        self.arenas = [growing, *(Arena(self.cache.ledger, HOST, stream) for stream in (1, 2))]
        self.arenas[1].siblings = self.arenas[2].siblings = self.arenas[1:]
        self.live, self.requests = [], 0

    @rule(arena=st.integers(0, 2), nbytes=st.sampled_from([1, 257, MIB, 2 * MIB, 3 * MIB + 1, 40 * MIB]))
    def allocate(self, arena, nbytes):
        try:
            self.live.append((self.arenas[arena].allocate(nbytes), nbytes + -nbytes % 256))
            self.requests += 1
        except mpicache.OutOfMemoryError:
            assert self.live or nbytes > self.room, "idle memory stood in the way"

    @rule()
    def use_a_bucket(self):
        try:
            self.cache.free(self.cache.allocate(MIB))
            self.requests += 1
        except mpicache.OutOfMemoryError:
            assert self.live

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def drop(self, data):
        del self.live[data.draw(st.integers(0, len(self.live) - 1))]

    @rule(everything=st.booleans())
    def empty(self, everything):
        if everything:
            self.live.clear()
        self.cache.empty()
        for start, size in self.card.held.items():
            assert any(-length < piece[0] - start < size for piece, length in self.live)
        assert self.live or not self.card.ranges

    @invariant()
    def pieces_are_aligned_apart_and_backed(self):
        spans = sorted((piece[0], size) for piece, size in self.live)
        assert all(address % 256 == 0 and self.card.covers(address, size) for address, size in spans)
        assert all(address + size <= following for (address, size), (following, _) in itertools.pairwise(spans))

    @invariant()
    def the_figures_match_the_card(self):
        stats = self.cache.stats()
        assert stats["live_bytes"] == sum(size for _, size in self.live)
        assert stats["live_bytes"] + stats["cached_bytes"] == sum(self.card.held.values()) <= stats["peak_bytes"]
        assert stats["peak_bytes"] <= self.room
        assert stats["hits"] + stats["misses"] == self.requests


TestArena = ArenaMachine.TestCase
TestArena.settings = settings(max_examples=150, stateful_step_count=40)


@pytest.mark.parametrize("kind", [Arena, GrowingArena])
def test_the_best_fit_is_taken_and_neighbours_merge(kind):
    cache, arena = make(kind)
    pieces = [arena.allocate(size * 256) for size in (8, 1, 3, 1, 5, 2, 4, 1)]
    addresses = [piece[0] for piece in pieces]
    pieces[0] = pieces[2] = pieces[4] = None
    assert [arena.allocate(size * 256)[0] for size in (2, 4, 6)] == [addresses[2], addresses[4], addresses[0]]
    pieces[6] = None
    pieces[5] = None
    assert arena.allocate(11 * 256)[0] == addresses[4]
    assert cache.stats()["misses"] == 1


def test_growing_maps_only_what_the_last_gap_lacks():
    cache, arena = make(GrowingArena)
    first = arena.allocate(MIB)
    for size in range(2, 100, 7):
        assert arena.allocate(size * MIB)[0] == first[0] + MIB
    assert cache.stats()["peak_bytes"] == 94 * MIB


def test_a_small_survivor_does_not_keep_a_large_arena():
    cache, arena = make(GrowingArena)
    arena.allocate(1000 * MIB)
    survivor = arena.allocate(1)
    cache.empty()
    assert cache.memory.held == {survivor[0]: 32 * MIB}


def test_without_reserved_addresses_it_adds_blocks_and_says_so():
    cache, arena = make(GrowingArena, Card(addresses=0))
    pieces = [arena.allocate(3 * MIB) for _ in range(2)]
    assert cache.memory.held == {piece[0]: 4 * MIB for piece in pieces}
    assert any("not supported" in each["reason"] for each in mpicache.stats()["fallbacks"])


def test_a_piece_may_die_while_its_own_thread_holds_the_lock():
    cache, arena = make(Arena)
    pieces = [arena.allocate(MIB)]
    allocate = cache.memory.allocate
    cache.memory.allocate = lambda nbytes: pieces.clear() or allocate(nbytes)
    kept = arena.allocate(8 * MIB)
    assert kept[0] and cache.stats()["live_bytes"] == 8 * MIB


def test_a_block_that_ends_where_the_reserved_addresses_start_is_no_part_of_them():
    cache, arena = make(GrowingArena, Card(addresses=0))
    first = arena.allocate(MIB)
    cache.memory.addresses = 1 << 30
    assert arena.allocate(5 * MIB // 2)[0] == first[0] + 2 * MIB
    assert cache.stats()["misses"] == 2


@pytest.mark.parametrize("kind", [Arena, GrowingArena])
def test_a_block_is_not_rounded_up_past_the_limit(kind):
    cache, arena = make(kind, limit=7 * MIB // 2)
    kept = [Arena(cache.ledger, HOST, 1).allocate(8), arena.allocate(MIB)]
    assert cache.stats()["peak_bytes"] == 3 * MIB and kept


@pytest.mark.parametrize("kind", [Arena, GrowingArena])
def test_a_ctrl_c_at_any_call_is_raised_and_leaves_the_arena_whole(kind):
    def interrupt(frame, event, _):
        if event in ("call", "c_return") and "_memory" in frame.f_code.co_filename and next(calls) == when:
            raise KeyboardInterrupt

    def churn():
        for size in (300, MIB, MIB, 3 * MIB, 300):
            live.append((arena.allocate(size), size))
            del live[: len(live) // 2]
        live.clear()
        cache.empty()

    for when in itertools.count():  # noqa: B007
        (cache, arena), live, calls = make(kind), [], itertools.count()
        try:
            sys.setprofile(interrupt)
            churn()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        churn()
        live += [(arena.allocate(size), size) for size in (256, MIB, 2 * MIB, 256)]
        spans = sorted((lease[0], size) for lease, size in live)
        assert all(address + size <= following for (address, size), (following, _) in itertools.pairwise(spans))
        assert all(cache.memory.covers(*span) for span in spans)
        live.clear()
        assert cache.stats()["live_bytes"] <= 3 * MIB, "more than the one piece in hand was lost"
    assert next(calls) == when > 100


def test_a_piece_is_freed_once_though_something_holds_an_old_claim():
    _, arena = make(Arena)
    lease = arena.allocate(256)
    held = weakref.getweakrefs(lease[1])
    arena.limit_idle(1 << 40)
    del lease
    first, second = arena.allocate(256), arena.allocate(256)
    assert held and first[0] != second[0]
