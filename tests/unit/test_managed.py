"""`to_managed`, and the bound on managed memory."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import mpicache
import places
from cached_arrays import MIB, address, figure, held, needs_cupy, values
from mpicache._memory import pools

pytestmark = pytest.mark.usefixtures("configure")


def test_managed_memory_stays_within_the_card_unless_allowed(configure, monkeypatch, gpu):
    """The card only claims to be nearly full."""
    monkeypatch.setattr(gpu.device, "free_and_total", lambda: (7 * MIB - sum(resident), 64 * MIB))
    resident = []
    monkeypatch.setattr(gpu.device, "prefetch", lambda _, nbytes: resident.append(nbytes))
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
    monkeypatch.setattr(gpu.device, "free_and_total", lambda: (next(free, 0), 64 * MIB))
    monkeypatch.setattr(pools, "_STEP", MIB)
    with pytest.raises(mpicache.OutOfMemoryError, match="has room for 0"):
        mpicache.empty(2 * MIB, "u1", "managed")
    assert not figure("peak_bytes", "managed:0")


@pytest.mark.parametrize("prefetch", [False, True])
def test_prefetch_is_optional_where_oversubscribing_is_allowed(configure, monkeypatch, gpu, prefetch):
    configure(oversubscribe=True)
    moved, move = [], gpu.device.prefetch
    monkeypatch.setattr(gpu.device, "prefetch", lambda *span: moved.append(span) or move(*span))
    array = mpicache.to_managed(np.zeros(MIB, "u1"), prefetch=prefetch)
    assert moved == [(address(array), MIB)] * prefetch


def reads_mostly(gpu, array):
    if not places.REAL_GPU:
        return gpu.device.read_mostly[address(array)]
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


def test_the_copy_follows_work_on_another_stream(gpu):
    source = gpu.put(np.zeros(1000))
    gpu.fill_slowly(source, np.ones(1000))
    assert_array_equal(values(mpicache.to_managed(source)), 1)
