"""One contract for every back end, and the kernel's compilation and geometry, which need no GPU."""

import ctypes
import errno
import os
import shutil
import stat
import struct
import subprocess
import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import oracle
import places
from mpicache._device.base import ReduceCopy
from mpicache._device.cuda import kernels, nvrtc
from mpicache._device.host import shared_memory
from mpicache._device.host.shared_memory import SharedMemory
from mpicache._device.reduction import Reduction


def launch_of(sources, targets, nbytes, reduction):
    (launch,) = kernels.combine([ReduceCopy(sources, targets, nbytes)], reduction)
    return launch


KNOWN = nvrtc.nvrtc.nvrtcGetSupportedArchs()[1]


@pytest.mark.parametrize("capability", [pytest.param(min(KNOWN), marks=pytest.mark.slow), 60, 90])
def test_every_kernel_compiles(capability):
    if capability not in KNOWN:
        pytest.skip("needs NVRTC 12")
    reductions = [None, *(Reduction(op, np.dtype(dtype)) for op, dtype in oracle.PAIRS)]
    variants = {launch_of([0, 0], [0], 64, reduction).variant for reduction in reductions}
    variants |= {launch_of([0] * 128, [0] * 128, 64, reductions[1]).variant, kernels.copy_runs(0, 1).variant}
    variants |= {kernels.copy_boxes(0, 1, axes).variant for axes in (1, 4, 32)} | {kernels.STRIDED}
    for variant in variants:
        assert nvrtc.compile_cubin(variant.source(), capability).startswith(b"\x7fELF"), variant


@pytest.mark.parametrize("architecture", [500, 600, 620, 700, 900])
def test_only_gpus_that_have_grid_constants_are_given_them(architecture):
    """NVRTC 13 cannot show this."""
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    command = [compiler, "-xc++", "-E", f"-D__CUDA_ARCH__={architecture}", "-D__grid_constant__=QUALIFIER", "-"]
    for launch in launch_of([0], [0], 1, None), kernels.copy_runs(0, 1), kernels.copy_boxes(0, 1, 1):
        source = subprocess.check_output(command, input=launch.variant.source(), text=True)
        assert ("QUALIFIER" in source) == (architecture >= 700)


@pytest.mark.parametrize(("capability", "advice"), [(35, "at least 5.0"), (60, "cuda12 extra"), (990, "a later NVRTC")])
def test_an_architecture_that_nvrtc_does_not_know(monkeypatch, capability, advice):
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 90]))
    with pytest.raises(RuntimeError, match=rf"capability {capability / 10}: the lowest .* is 7\.5.*{advice}"):
        nvrtc.compile_cubin(kernels.copy_runs(0, 1).variant.source(), capability)


@given(st.sampled_from(oracle.PAIRS), st.integers(1, 5000), st.lists(st.integers(0, 40), min_size=3, max_size=3))
def test_a_launch_covers_every_element_with_aligned_vectors(pair, count, offsets):
    dtype = np.dtype(pair[1])
    pointers = [4096 + offset * dtype.alignment for offset in offsets]
    launch = launch_of(pointers[:2], pointers[2:], count * dtype.itemsize, Reduction(pair[0], dtype))
    total, head, vectors = struct.unpack_from("QQQ", launch.job, 8)
    loose = total - vectors * (16 // dtype.itemsize)
    assert total == count
    assert head <= loose
    assert 0 <= launch.blocks * kernels.BLOCK - (vectors + loose) < kernels.BLOCK
    assert not vectors or all((pointer + head * dtype.itemsize) % 16 == 0 for pointer in pointers)
    assert any(offsets) or loose * dtype.itemsize < 16


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("ranks", "count"), [(2, 600_001), (5, 600_001), (20, 1001)])
@pytest.mark.parametrize("dtype", ["f2", "bfloat16", "f4"])
def test_sources_combine_in_rank_order_even_in_place(gpu, on_gpu, ranks, count, dtype):
    place = gpu if on_gpu else places.HOST
    data = np.random.default_rng(0).normal(size=(ranks, count)).astype(dtype)
    arrays = [place.put(row) for row in data]
    addresses = [gpu.address(array) if on_gpu else array.ctypes.data for array in arrays]
    place.device.wait(None)
    place.device.prepare([ReduceCopy(addresses, addresses[::-1], data[0].nbytes)], Reduction("SUM", data.dtype))()
    place.device.stream.synchronize()
    for array in arrays:
        assert_array_equal(place.get(array), oracle.combined("SUM", list(data)))


def test_an_upload_of_any_small_size_writes_exactly_its_bytes(gpu):
    source = np.arange(1, 70_001).astype("u1") | 1
    for nbytes in (*range(1, 40), 4097, 32767, 32768, 65537):
        array = gpu.put(np.zeros(nbytes + 2, "u1"))
        gpu.device.wait(None)
        gpu.device.stream.upload(gpu.address(array) + 1, source.ctypes.data, nbytes)
        gpu.device.stream.synchronize()
        assert_array_equal(gpu.get(array), [0, *source[:nbytes], 0])


def test_shared_memory_is_private_nameless_and_checked_when_opened():
    memory, descriptors, names = SharedMemory(), set(os.listdir("/proc/self/fd")), os.listdir("/dev/shm")
    address = memory.allocate(4096)
    handle = memory.export(address).handle
    status = os.fstat(struct.unpack_from("QQ", handle)[1])
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    assert not [name for name in os.listdir("/dev/shm") if name not in names and "mpicache" in name]
    memory.free(address)
    other = memory.allocate(4096)
    with pytest.raises(OSError, match="not the peer's block"):
        memory.open(handle)
    memory.free(other)
    assert set(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize("in_libc", [True, False])
def test_memory_is_shared_where_python_lacks_memfd_create(monkeypatch, in_libc):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if not in_libc:
        others = {name: getattr(shared_memory._libc, name) for name in ("syscall", "mmap", "munmap", "madvise")}
        monkeypatch.setattr(shared_memory, "_libc", types.SimpleNamespace(**others))
    assert shared_memory.unavailable() is None
    memory = SharedMemory()
    handle = memory.export(address := memory.allocate(4096)).handle
    assert not os.get_inheritable(struct.unpack_from("QQ", handle)[1])
    ctypes.memset(mapped := memory.open(handle), 7, 1)
    assert ctypes.string_at(address, 1) == b"\7"
    memory.close(mapped)
    memory.free(address)


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOSYS, errno.EMFILE])
def test_a_private_block_gives_the_true_reason(monkeypatch, code):
    monkeypatch.setattr(shared_memory._libc, "memfd_create", lambda *_: (ctypes.set_errno(code), -1)[1], raising=False)
    memory = SharedMemory()
    with pytest.raises(RuntimeError, match=f"memfd_create failed: {os.strerror(code)}"):
        memory.export(address := memory.allocate(4096))
    memory.free(address)


def test_a_peers_block_is_mapped_without_a_file_descriptor():
    memory = SharedMemory()
    address = memory.allocate(4096)
    descriptors = len(os.listdir("/proc/self/fd"))
    mapped = [memory.open(memory.export(address).handle) for _ in range(20)]
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    ctypes.memset(mapped[0], 7, 4096)
    assert {ctypes.string_at(each + 4095, 1) for each in (address, *mapped)} == {b"\7"}
    for each in mapped:
        memory.close(each)
    maps = Path("/proc/self/maps").read_text().splitlines()
    assert not {int(line.split("-")[0], 16) for line in maps if "mpicache" in line} & set(mapped)
    memory.free(address)
