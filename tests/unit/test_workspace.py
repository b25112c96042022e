"""`workspace`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mpicache
from cached_arrays import MIB, POOLS, address, filled, held, values

pytestmark = pytest.mark.usefixtures("configure")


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


def test_each_stream_has_one_arena(gpu):
    streams = [gpu.new_stream() for _ in range(2)]
    first, second, again = (address(mpicache.workspace(streams[number]).empty(8)) for number in (0, 1, 0))
    with gpu.on(streams[1]):
        assert address(mpicache.workspace().empty(8)) == second != first == again
    with pytest.raises(TypeError, match="CUDA stream"):
        mpicache.workspace("stream")
    with pytest.raises(ValueError, match="no stream"):
        mpicache.workspace(streams[0], memory="host")
