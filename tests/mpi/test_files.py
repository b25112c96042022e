"""MPI.File on device arrays: the file, the array, the status and the pointer end as they do on the host."""

import contextlib
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import cases
import internals
import mpicache
import oracle
import places

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
WRITES = [name for name in vars(MPI.File) if name.startswith(("Write", "Iwrite")) and not name.endswith("_end")]
IS_OPEN_MPI = MPI.get_vendor()[0] == "Open MPI"
_numbers = itertools.count()

pytestmark = pytest.mark.usefixtures("staging")


@pytest.fixture(scope="module")
def folder():
    path = Path(WORLD.bcast(None if RANK else tempfile.mkdtemp()))
    yield path
    WORLD.Barrier()
    if not RANK:
        shutil.rmtree(path)


@pytest.fixture
def opened(folder):
    @contextlib.contextmanager
    def open_(content=b"", mode=MPI.MODE_RDWR):
        path = folder / str(next(_numbers))
        if not RANK:
            path.write_bytes(content)
        WORLD.Barrier()
        file = MPI.File.Open(WORLD, os.fspath(path), mode)
        yield file, path
        file.Close()
        WORLD.Barrier()

    return open_


def reading(name):
    return name.replace("Write", "Read").replace("write", "read")


def access(file, name, offset, spec):
    """Any form of read or write, to its end. Returns the count of bytes."""
    status, method = MPI.Status(), getattr(file, name)
    at = [offset] * ("_at" in name)
    if "_at" not in name and "shared" not in name and "ordered" not in name:
        file.Seek(offset)
    # One rank at a time, or the order would be open.
    for turn in range(SIZE) if "shared" in name else [RANK]:
        if turn != RANK:
            pass
        elif name.startswith("I"):
            MPI.Request.Waitall([method(*at, spec)], [status])
        elif name.endswith("_begin"):
            method(*at, spec)
            getattr(file, name.replace("begin", "end"))(spec, status)
        else:
            method(*at, spec, status)
        if "shared" in name:
            WORLD.Barrier()
    return status.Get_elements(MPI.BYTE)


def interleave(file):
    """Each rank sees 3 doubles in turn."""
    filetype = MPI.DOUBLE.Create_contiguous(3).Create_resized(0, 24 * SIZE).Commit()
    file.Set_view(16 + 24 * RANK, MPI.DOUBLE, filetype)
    filetype.Free()


def memory_layout(kind, n):
    """The length of an array of doubles, and a function that makes a spec for `n` of them."""
    if kind == "plain":
        return n + 2, lambda array: [array, (n, 2), MPI.DOUBLE]
    if kind == "view":
        return 2 * n, lambda array: mpicache.strided(array[::-2])
    if kind == "subarray":
        datatype = MPI.DOUBLE.Create_subarray([n // 15 + 2, 5, 7], [n // 15, 3, 5], [1, 1, 1]).Commit()
        return (n // 15 + 2) * 35, lambda array: [array, 1, datatype]
    lengths = [1, 2, 12] * (n // 15)
    datatype = MPI.DOUBLE.Create_indexed(lengths, [at * 14 + at % 2 for at in range(len(lengths))]).Commit()
    return 14 * len(lengths), lambda array: [array, 1, datatype]


def round_trip(opened, name, place, kind, n, has_view):
    length, spec_of = memory_layout(kind, n)
    source, target = place.put(oracle.values(RANK, length, "f8")), place.put(np.full(length, -1.0))
    # Behind the end of a file, MPICH fills the gaps of a view with whatever its buffer holds.
    with opened(b"M" * 40_000 * SIZE) as (file, path):
        shares = "shared" in name or "ordered" in name
        if has_view and not shares:
            interleave(file)
        offset = 5 if has_view else 8 * RANK * 4000 + 3
        seen = [access(file, name, offset, spec_of(source)), file.Get_position()]
        WORLD.Barrier()
        if shares:
            file.Seek_shared(0)
        seen += access(file, reading(name), offset, spec_of(target)), file.Get_position()
    return path.read_bytes(), place.get(target).tobytes(), seen


@pytest.mark.parametrize("name", WRITES)
def test_every_form_gives_what_it_gives_on_the_host(opened, gpu, name):
    for kind, n, has_view in [
        *(("plain", n, False) for n in (0, 15, 1500)),
        *((kind, 1500 + 15 * RANK, True) for kind in ("plain", "view", "subarray", "irregular")),
        ("subarray", 30, False),
    ]:
        expected = round_trip(opened, name, places.HOST, kind, n, has_view)
        with cases.counted() as seen:
            content, values, figures = round_trip(opened, name, gpu, kind, n, has_view)
        assert (content, values) == expected[:2], (kind, n)
        # Libraries leave the count of some nonblocking calls at 0.
        is_uncounted = n and name.startswith("I") and not all(expected[2][::2])
        assert figures[1::2] == expected[2][1::2] if is_uncounted else figures == expected[2], (kind, n)
        assert not n or {(f"File.{name}", "staged"), (f"File.{reading(name)}", "staged")} <= set(seen.calls)


@pytest.mark.parametrize("name", ["Write_at_all", "Iwrite_at_all", "Write_all_begin"])
def test_a_collective_meets_ranks_with_host_arrays_and_other_sizes(opened, gpu, name):
    place, n = (places.HOST, 15) if RANK % 2 else (gpu, 1500 * (RANK + 1))
    assert (
        round_trip(opened, name, place, "view", n, True)[:2]
        == round_trip(opened, name, places.HOST, "view", n, True)[:2]
    )


# Open MPI's split reads never end there, and collective ones may fill the rest.
@pytest.mark.parametrize("name", ["Read_at", "Read", "Iread_at", "Iread_all"])
@pytest.mark.parametrize("nbytes", [0, 1000, 5001, 15000])
def test_a_read_past_the_end_leaves_the_rest_of_the_array_alone(opened, gpu, name, nbytes):
    content = oracle.values(0, nbytes, "u1").tobytes()
    with opened(content) as (file, _):
        count = access(file, name, 0, array := gpu.put(np.full(16000, 77, "u1")))
    assert gpu.get(array).tobytes() == content + b"M" * (16000 - nbytes)
    assert count == nbytes


@pytest.mark.parametrize("name", ["Write_at", "Write_at_all", "Iwrite_at"])
@pytest.mark.parametrize("kind", ["plain", "subarray"])
def test_scratch_is_bounded_whatever_the_size(opened, gpu, staging, name, kind):
    round_trip(opened, name, gpu, kind, 3990, False)
    assert 0 < staging.stats()["pinned"]["peak_bytes"] <= 3 * 4096


def test_a_write_waits_for_the_kernel_that_fills_its_array(opened, gpu):
    array = gpu.put(np.zeros(2000))
    with opened() as (file, path):
        gpu.fill_slowly(array, np.full(2000, 7.0))
        mpicache.wrap(file).Write_at_all(offset=16000 * RANK, buf=array)
    assert_array_equal(np.fromfile(path), np.full(2000 * SIZE, 7.0))


# MPICH crashes on a derived type there.
@pytest.mark.parametrize("kind", ["plain", *["view", "subarray"] * IS_OPEN_MPI])
def test_a_portable_representation_converts_the_items(opened, gpu, kind):
    length, spec_of = memory_layout(kind, 1500)
    results = []
    for place in places.HOST, gpu:
        source, target = place.put(oracle.values(RANK, length, "f8")), place.put(np.zeros(length))
        with opened() as (file, path):
            try:
                file.Set_view(0, MPI.DOUBLE, MPI.DOUBLE, "external32")
            except MPI.Exception:
                pytest.skip("the library has no external32")
            file.Write_at(1500 * RANK, spec_of(source))
            file.Read_at(1500 * RANK, spec_of(target))
        results.append((path.read_bytes(), place.get(target).tobytes()))
    assert results[0] == results[1]


def test_a_request_has_its_count_after_a_blocking_call(opened, gpu):
    with opened() as (file, _):
        for name in ["Iwrite_at", "Iread_at"] * 3:
            file.Write_at(8000 * RANK, np.ones(1000))
            assert access(file, name, 8000 * RANK, gpu.put(np.ones(100))) == 800


@pytest.mark.parametrize("name", ["Iwrite_at", "Iwrite_shared", *["Iwrite_at_all"] * IS_OPEN_MPI])
def test_no_request_of_open_mpis_is_left_for_a_thread_to_test(opened, gpu, monkeypatch, name):
    watched = internals.spy(monkeypatch, "watch a request")
    arrays = [gpu.put(np.ones(2000)) for _ in range(8)]
    with opened() as (file, _):
        MPI.Request.Waitall([getattr(file, name)(*[16000 * RANK] * ("_at" in name), array) for array in arrays])
    assert not watched


def test_an_atomic_write_is_not_cut(opened, gpu):
    with opened() as (file, path), cases.counted() as seen:
        file.Set_atomicity(True)
        file.Write_at(16000 * RANK, gpu.put(np.full(2000, 7.0)))
    assert any("atomic mode" in reason for _, _, reason in seen.fallbacks)
    assert_array_equal(np.fromfile(path), np.full(2000 * SIZE, 7.0))


@pytest.mark.parametrize("name", ["Write_at_all", "Write_at_all_begin", "Iwrite_at_all"])
def test_a_rank_whose_copy_fails_leaves_no_other_in_the_collective(opened, gpu, monkeypatch, name):
    def fail(*_):
        raise RuntimeError("the copy failed")

    array = gpu.put(np.ones(2000))
    if not RANK:
        monkeypatch.setattr(gpu.device.stream, "copy", fail)
    with opened() as (file, _), contextlib.nullcontext() if RANK else pytest.raises(RuntimeError, match="copy failed"):
        access(file, name, 16000 * RANK, array)


def test_bad_calls_raise_as_on_the_host(opened, gpu):
    array = gpu.put(np.ones(2000))
    with opened(b"kept", MPI.MODE_RDONLY) as (file, path):
        for error, arguments in [
            (MPI.Exception, (0, array)),
            (MPI.Exception, (0, array[:2])),
            (BufferError, (0, array[::2])),
            (ValueError, (0, [array, 2001, MPI.DOUBLE])),
            (TypeError, (0, array, "status")),
            (TypeError, ("offset", array)),
            (TypeError, (0, array, None, None)),
        ]:
            with pytest.raises(error):
                file.Write_at(*arguments)
    with pytest.raises(MPI.Exception):
        MPI.FILE_NULL.Write_at(0, array)
    assert path.read_bytes() == b"kept"


def test_host_calls_are_counted_with_their_bytes(opened):
    def counted():
        return mpicache.stats()["calls"].get("File.Write_at", {}).get("native", {"count": 0, "bytes": 0})

    before = counted()
    with opened() as (file, _):
        for spec in np.ones(3), b"abc", [np.ones(9), 2, MPI.DOUBLE], [bytearray(8), MPI.BYTE], MPI.buffer(b"12345"):
            file.Write_at(100 * RANK, spec)
    assert counted() == {"count": before["count"] + 5, "bytes": before["bytes"] + 24 + 3 + 16 + 8 + 5}


@pytest.mark.skipif(SIZE > 1, reason="involves no other rank")
def test_with_the_default_parameters_a_large_array_takes_under_64_mib(opened, gpu, monkeypatch):
    pools = internals.set_up_files(monkeypatch)
    source, target = gpu.put(np.arange(12 << 20, dtype="f8")), gpu.put(np.zeros(12 << 20))
    with opened() as (file, _):
        file.Write_at_all(0, source)
        file.Read_at(0, target)
    assert_array_equal(gpu.get(target), gpu.get(source))
    assert pools.stats()["pinned"]["peak_bytes"] <= 64 << 20
    pools.empty()
