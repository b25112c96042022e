"""The kernel's own source, compiled for the CPU and run a thread at a time, so its logic is tested with no GPU."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__
from numpy.testing import assert_array_equal

import layouts
import oracle
from mpicache._device import boxes
from mpicache._device.base import ReduceCopy
from mpicache._device.cuda import kernels
from mpicache._device.reduction import Reduction
from mpicache._device.strides import Layout, StridedCopy

PRELUDE = """
#include <math.h>
#define __device__ inline
#define __global__
#define __grid_constant__
#define __align__(n) alignas(n)
static struct { unsigned x, y; } blockIdx, blockDim, gridDim, threadIdx;
"""
DRIVER = """
extern "C" void run_%d(const Job* job, unsigned blocks, unsigned rows, unsigned threads) {
    blockDim.x = threads, gridDim.x = blocks;
    for (blockIdx.y = 0; blockIdx.y < rows; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) %s(*job);
}
#undef ELEMENT
#undef OP
#undef WORDS
#undef AXES
#undef ROWS
"""
# float16 converts with GPU instructions, so only a GPU can test it.
PAIRS = [(op, np.dtype(dtype)) for op, dtype in oracle.PAIRS if dtype != "f2"]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    jobs = [
        *(([ReduceCopy([0, 0], [0], 64)], Reduction(*pair)) for pair in PAIRS),
        ([ReduceCopy([0], [0], 1)] * 99, None),
    ]
    launches = [kernels.copy_runs(0, 1), *(each for job in jobs for each in kernels.combine(*job))]
    launches += [kernels.copy_boxes(0, 1, axes) for axes in (1, 2, 4, 8)]
    launches += [kernels.convert(0, 0, 1, np.dtype("bfloat16"), True)]
    variants = sorted({kernels.STRIDED, *(each.variant for each in launches)})
    source = PRELUDE
    for number, variant in enumerate(variants):
        body = re.sub(r"asm\(.*\);", "", variant.source()).replace('extern "C" ', "")
        source += f"namespace variant_{number} {{\n{body}{DRIVER % (number, variant.name.decode())}}}\n"
    path = tmp_path_factory.mktemp("kernel") / "kernel.so"
    subprocess.run(
        [compiler, "-xc++", "-std=c++17", "-w", "-shared", "-fPIC", "-o", path, "-"], input=source.encode(), check=True
    )
    library = ctypes.CDLL(str(path))
    return lambda each: library[f"run_{variants.index(each.variant)}"](each.job, each.blocks, each.rows, kernels.BLOCK)


@pytest.fixture
def run(launch):
    def combine(sources, targets, reduction):
        addresses = ([array.ctypes.data for array in side] for side in (sources, targets))
        launch(*kernels.combine([ReduceCopy(*addresses, sources[0].nbytes)], reduction))

    return combine


def test_bfloat16_converts_both_ways(launch):
    wide = np.random.default_rng(0).normal(size=1000).astype("f4")
    narrow, back = np.zeros(1001, "bfloat16"), np.zeros(1001, "f4")
    launch(kernels.convert(narrow.ctypes.data, wide.ctypes.data, 1000, narrow.dtype, False))
    launch(kernels.convert(back.ctypes.data, narrow.ctypes.data, 1000, narrow.dtype, True))
    assert_array_equal(back, [*wide.astype("bfloat16").astype("f4"), 0])


@pytest.mark.skipif(not __cpu_features__.get("FMA3"), reason="NumPy's bits are those of x86 with fused multiply-add")
@pytest.mark.parametrize(("op", "dtype"), [("PROD", "c8"), ("PROD", "c16"), ("MAX", "f4"), ("MIN", "f8")])
def test_the_bits_are_numpys(run, op, dtype):
    inputs = [oracle.inexact(rank, 999, dtype) for rank in range(3)]
    run(inputs, [result := np.zeros_like(inputs[0])], Reduction(op, np.dtype(dtype)))
    assert result.tobytes() == oracle.combined(op, inputs).tobytes()


def test_bfloat16_rounds_as_numpy_does(run):
    values = np.arange(1 << 16, dtype="u2").view("bfloat16")
    inputs = [values, np.random.default_rng(0).permutation(values)]
    result = np.zeros_like(values)
    run(inputs, [result], Reduction("SUM", values.dtype))
    assert_array_equal(result.astype("f4"), oracle.combined("SUM", inputs).astype("f4"))


@pytest.mark.parametrize(("count", "launches"), [(16, 1), (150, 2)])
def test_many_copies_of_any_length_share_a_launch(launch, count, launches):
    lengths = np.random.default_rng(0).integers(0, 3000, count) * 2 + 1
    source = oracle.values(0, count * 6000, "u1").reshape(count, -1)
    target = np.zeros_like(source)
    copies = [
        ReduceCopy([a.ctypes.data], [b.ctypes.data], int(n)) for a, b, n in zip(source, target, lengths, strict=True)
    ]
    assert len(list(map(launch, kernels.combine(copies, None)))) == launches
    assert_array_equal(target, source * (np.arange(6000) < lengths[:, None]))


def test_a_long_work_does_not_lend_its_blocks_to_short_ones():
    copies = [ReduceCopy([0], [0], nbytes) for nbytes in (64, 1 << 28, 64, 1 << 28)]
    assert [each.rows for each in kernels.combine(copies, None)] == [2, 2]


@pytest.mark.parametrize("unit", [1, 4, 8])
def test_runs_are_copied_and_nothing_else(launch, unit):
    source, random = oracle.values(0, 50 * 1024, "u1"), np.random.default_rng(0)
    target, expected = np.zeros_like(source), np.zeros_like(source)
    rows = np.stack(
        [np.arange(50) * 1024 + unit, random.integers(0, 999, 50) * unit, random.integers(1, 99, 50) * unit]
    )
    for to, start, length in rows.T:
        expected[to : to + length] = source[start : start + length]
    table = np.add(rows.T, [target.ctypes.data, source.ctypes.data, 0], order="C")
    launch(kernels.copy_runs(table.ctypes.data, len(table)))
    assert_array_equal(target, expected)


@pytest.mark.parametrize("by_kernel", [True, False])
def test_boxes_copy_between_any_two_layouts_and_nothing_else(launch, by_kernel):
    random = np.random.default_rng(0)
    for _ in range(40):
        copies, results = [], []
        for dtype in ("u1", "i2", "f4", "f8", "c16", "V3"):
            shape = layouts.shape(random, 30_000)
            (_, source), (whole, target) = (layouts.scattered(random, shape, dtype) for _ in range(2))
            if source.size:
                old = target.copy()
                target[...] = source
                results.append((whole, whole.tobytes(), source))
                target[...] = old
                sides = [array.ctypes.data for array in (target, source)], [(*a.strides, 1) for a in (target, source)]
                copies.append(boxes.between(*sides[0], (*shape, source.itemsize), *sides[1]))
        if by_kernel:
            table = boxes.table(copies)
            launch(kernels.copy_boxes(table.ctypes.data, len(table), boxes.axes_in(table)))
        else:
            for box in copies:
                box.on_host()()
        assert all(whole.tobytes() == expected for whole, expected, _ in results)


def layout_of(array):
    layout = Layout(array.ctypes.data, array.itemsize)
    for length, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
        layout = layout.repeated(length, stride)
    return layout


@pytest.mark.parametrize("blocks", [None, 1], ids=["a word a thread", "threads loop"])
def test_strided_copies_join_layouts_of_different_shapes_and_write_nothing_else(launch, blocks):
    random = np.random.default_rng(0)
    for _ in range(10):
        copies, results = [], []
        # More than one launch takes.
        for dtype in ("u1", "i2", "f4", "f8", "c16", "V3") * 4:
            (_, source), (whole, target) = (
                layouts.scattered(random, layouts.shape(random, 10_000), dtype) for _ in range(2)
            )
            count, old = min(source.size, target.size), target.copy()
            target.flat[:count] = source.ravel()[:count]
            results.append((whole, whole.tobytes(), source))
            target[...] = old
            copies.append(StridedCopy(layout_of(target), layout_of(source), count * source.itemsize))
        for each in kernels.copy_strided(copies):
            launch(each._replace(blocks=blocks or each.blocks))
        assert all(whole.tobytes() == expected for whole, expected, _ in results)


@pytest.mark.parametrize("offsets", [(0, 0, 0), (3, 3, 3), (1, 2, 5)])
@pytest.mark.parametrize("count", [1, 15, 4100])
def test_every_op_and_copies_at_any_alignment(run, offsets, count):
    for op, dtype in [*PAIRS, (None, np.dtype("u1")), (None, np.dtype("f8"))]:
        wholes = [oracle.values(rank, count + 8, dtype) for rank in range(3)]
        if op in ("MAX", "MIN") and dtype.kind in "fV":
            for rank, whole in enumerate(wholes):
                whole[rank::7] = np.nan
        expected = [whole.copy() for whole in wholes]
        parts = [whole[offset : offset + count] for whole, offset in zip(wholes, offsets, strict=True)]
        for whole, offset in zip(expected, offsets, strict=True):
            whole[offset : offset + count] = oracle.combined(op, parts) if op else parts[0]
        run(parts if op else parts[:1], parts, op and Reduction(op, dtype))
        assert_array_equal(*(np.array(each).view("u1") for each in (wholes, expected)), f"{op} {dtype}")
