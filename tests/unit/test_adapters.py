"""Which adapter an array gets, and CuPy's adapter against what the same array's interface says."""

import ctypes
import sys
import weakref

import numpy as np
import pytest

import fake_cupy
import mpicache
import places
from mpicache import _device


@pytest.fixture
def adapters(gpu):
    # This starts MPI, so it cannot be imported during collection: see fake_cupy.install.
    from mpicache._calls import adapters

    return adapters


@pytest.fixture
def cupy(gpu):
    return gpu.cupy if places.REAL_GPU else fake_cupy


@pytest.fixture
def cupy_adapter(adapters, cupy, monkeypatch):
    """The product's class with nothing overridden, which the fake GPU's own adapter is not."""
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        return adapters.CuPy(cupy.ndarray)


def test_only_memory_that_cannot_be_freed_under_an_array_is_fixed(adapters, cupy, gpu):
    pooled = gpu.put(np.ones(8))
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pooled.data.ptr, pooled.nbytes, None), 0)
    unowned = _device.frontend().array(pooled.shape, pooled.dtype, pointer, "C")
    for array, fixed in (pooled, True), (mpicache.empty(8), True), (unowned, False), (np.ones(8), False):
        assert adapters.adapter_of(array).is_fixed(array) == fixed
        assert adapters.adapter_of(array).is_fixed(array[1:]) == fixed


@pytest.mark.parametrize("order", "CF")
def test_a_cupy_arrays_attributes_agree_with_its_interface(adapters, cupy_adapter, gpu, order):
    array, by_interface = gpu.put(np.ones((4, 6), "f4", order)), adapters.Adapter(object)
    assert cupy_adapter.inspect(array, True)[:4] == by_interface.inspect(array, True)[:4]
    part = array[1:, ::2]
    assert cupy_adapter.sketch(part, True) == by_interface.sketch(part, True)
    with pytest.raises(BufferError, match="not contiguous"):
        cupy_adapter.inspect(part, True)


def test_a_cupy_array_names_the_current_stream(cupy_adapter, gpu):
    array, stream = gpu.put(np.ones(8)), gpu.new_stream()
    with gpu.on(stream):
        assert cupy_adapter.inspect(array, True)[4] == getattr(stream, "ptr", stream)


def test_proxies_of_one_type_get_the_adapters_of_what_they_stand_for(adapters, gpu):
    arrays = np.ones(8), gpu.put(np.ones(8))
    assert [adapters.adapter_of(weakref.proxy(array)).on_device(array) for array in arrays] == [False, True]


def test_the_table_of_types_is_bounded(adapters, monkeypatch):
    monkeypatch.setattr(adapters, "_MAX_TYPES", 8)
    for length in range(1, 30):
        array = (ctypes.c_char * length)()
        assert adapters.adapter_of(array).inspect(array, True)[:2] == (ctypes.addressof(array), length)
    assert len(adapters.by_type) <= 8
