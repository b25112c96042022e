"""Numba's mapped and managed arrays, which are NumPy arrays that a kernel may still be writing."""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import places
from libraries import LEFT, MESSAGE_FORMS, RANK, RIGHT, SIZE, TOTAL, on_two_ranks, pass_on

pytestmark = on_two_ranks


class Mapped(np.ndarray):
    """For the fake GPU. As with Numba's, a view has no interface, and T is a copy."""

    @property
    def __cuda_array_interface__(self):
        return {**self.__array_interface__, "stream": self.stream}

    @property
    def T(self):
        return np.asarray(self).T.copy()


@pytest.fixture(params=["mapped_array", "managed_array"] if places.REAL_GPU else ["fake"])
def filled_late(request, gpu):
    """Makes square NumPy arrays. A kernel has yet to fill the latest one."""
    made = []

    def real(n, value, order="C"):
        array = getattr(pytest.importorskip("numba.cuda"), request.param)((n, n), "f8", order=order)
        np.asarray(array)[:] = -1
        made.append((array, gpu.fill_slowly(gpu.cupy.asarray(array), np.full((n, n), value))))
        return array

    def fake(n, value, order="C"):
        made.append(address := gpu.device.staging.allocate(8 * n * n))
        array = internals.host_view(address, 8 * n * n, np.dtype("f8")).reshape(n, n, order=order).view(Mapped)
        array[:], array.stream = -1, None
        gpu.stream.queue(lambda: array.fill(value))
        return array

    yield real if places.REAL_GPU else fake
    for address in () if places.REAL_GPU else made:
        gpu.device.staging.free(address)


@pytest.mark.parametrize("latest", ["send", "recv"])
@pytest.mark.parametrize("form", MESSAGE_FORMS)
def test_numbas_numpy_arrays_wait_for_kernels_in_messages(gpu, filled_late, form, latest):
    first, second = filled_late(512, RANK + 1.0), filled_late(512, RANK + 1.0)
    send, recv = (second, first) if latest == "send" else (first, second)
    pass_on(form, send, recv)
    gpu.device.wait(None)
    assert_array_equal(np.asarray(recv), LEFT + 1)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("method", ["Allreduce", "Iallreduce", "Allreduce_many"])
def test_numbas_numpy_arrays_wait_for_kernels_in_collectives(make_comm, filled_late, n, method, order):
    comm = make_comm()
    array = filled_late(n, RANK + 1.0, order)
    if request := comm.Allreduce_many([array]) if "many" in method else getattr(comm, method)(MPI.IN_PLACE, array):
        request.Wait()
    assert_array_equal(np.asarray(array), TOTAL)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("node_size", [0, 1])
def test_a_view_of_all_of_numbas_numpy_array_is_the_same_array(make_comm, gpu, filled_late, n, order, node_size):
    comm = make_comm(node_size=node_size)
    for call, expected in (comm.Allreduce_many, TOTAL), (comm.Bcast_many, 1):
        array = filled_late(n, RANK + 1.0)
        call([array, array[:]][::order])
        assert_array_equal(np.asarray(array), expected)
    array, rows = filled_late(n, RANK + 1.0), n // SIZE
    gpu.device.wait(None)
    comm.Bcast_sharded([array], [own := array[RANK * rows : (RANK + 1) * rows]], [range(SIZE)], [0])
    assert_array_equal(np.asarray(own), 1)


def test_a_datatype_may_reach_past_a_view_of_numbas_numpy_array(gpu, filled_late):
    grid, column = filled_late(4, RANK + 1.0), MPI.DOUBLE.Create_vector(4, 1, 4).Commit()
    gpu.device.wait(None)
    mpicache.comm.Sendrecv([grid[0, 1:], 1, column], RIGHT, recvbuf=[grid[0], 1, column], source=LEFT)
    column.Free()
    assert np.asarray(grid).tolist() == [[LEFT + 1] + [RANK + 1] * 3] * 4


def test_numbas_numpy_arrays_are_host_arrays_without_cupy(monkeypatch, gpu, filled_late):
    array = filled_late(512, RANK + 1.0)
    gpu.device.wait(None)
    internals.pretend_cupy(monkeypatch, installed=False)
    lookups = internals.gpu_lookups(monkeypatch)
    pass_on("replace", array, array)
    monkeypatch.undo()
    assert not lookups
    assert_array_equal(np.asarray(array), LEFT + 1)
