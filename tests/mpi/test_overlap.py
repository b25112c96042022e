"""The fused calls on many views of one array: an overlap is always found, with about linear work."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI

import internals
from slicings import SLICINGS, work_of

overlap, views = internals.unit("overlap"), internals.unit("views")

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


def named(arrays, prefix=""):
    return {f"{prefix}{at}": views.view_of(views.sketch(array, False)) for at, array in enumerate(arrays)}


@pytest.mark.parametrize("slicing", SLICINGS)
@pytest.mark.parametrize("sources", [False, True])
def test_the_check_is_about_linear(slicing, sources):
    def work_for_each(n):
        arrays = SLICINGS[slicing](n)
        # Sources may overlap each other.
        sides = (named(arrays[::2]), named(2 * arrays[1::2], "s")) if sources else (named(arrays), {})
        assert views.first_overlap(*sides) is None
        return work_of(views.first_overlap, *sides) / len(arrays)

    assert work_for_each(512) < 2.5 * work_for_each(64)


@pytest.mark.parametrize("slicing", SLICINGS)
def test_one_item_that_overlaps_is_found(slicing):
    arrays = SLICINGS[slicing](64)
    for at in range(0, len(arrays), 5):
        item = named([arrays[at][(slice(-1, None),) * arrays[at].ndim]], "item")
        for sides in (named(arrays), item), (item, named(arrays)), ({**named(arrays), **item}, {}):
            assert set(views.first_overlap(*sides)) == {str(at), "item0"}


AXIS = st.tuples(st.integers(2, 4), st.sampled_from([0, 1, 3, 4, 12, 24, 25, 48, 96, 100]))
ARRAY = st.tuples(st.booleans(), st.integers(0, 400), st.sampled_from([1, 2, 4]), st.lists(AXIS, max_size=3))


@settings(max_examples=200)
@given(st.lists(ARRAY, min_size=4, max_size=20))
def test_no_pair_that_shares_a_byte_is_passed_over(arrays):
    def bytes_of(_, low, itemsize, axes):
        steps = ([index * stride for index in range(length)] for length, stride in [(itemsize, 1), *axes])
        return {low + sum(each) for each in itertools.product(*steps)}

    suspects = set(map(frozenset, overlap.suspects([overlap.footprint(at, *each) for at, each in enumerate(arrays)])))
    for one, other in itertools.combinations(range(len(arrays)), 2):
        if not (arrays[one][0] or arrays[other][0]):
            assert {one, other} not in suspects
        elif bytes_of(*arrays[one]) & bytes_of(*arrays[other]):
            assert {one, other} in suspects


@pytest.mark.slow
@pytest.mark.parametrize("slicing", ["columns", "tiles", "interleaved"])
@pytest.mark.parametrize("method", ["Allreduce_many", "Bcast_many", "Bcast_sharded"])
def test_a_whole_call_is_about_linear(make_comm, monkeypatch, method, slicing):
    comm = make_comm()
    # How often a rank polls depends on the others, so that is counted apart.
    internals.hook(monkeypatch, "wait long for peers", work_of)

    def work_for_each(n):
        arrays, sends = SLICINGS[slicing](n), SLICINGS[slicing](n)
        for at, (array, send) in enumerate(zip(arrays, sends, strict=True)):
            array[...], send[...] = at * (RANK == 0 and method != "Bcast_sharded"), at
        arguments = (sends, arrays, [range(SIZE)], None) if method == "Bcast_sharded" else (arrays,)
        work = work_of(getattr(comm, method), *arguments)
        assert all(np.all(array == at) for at, array in enumerate(arrays))
        return work / len(arrays)

    assert work_for_each(1024) < 1.5 * work_for_each(128)
