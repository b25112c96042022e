"""Messages of bfloat16 and float16 on the host, from NumPy and PyTorch."""

import weakref

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import mpicache
from libraries import LEFT, MESSAGE_FORMS, RANK, RIGHT, on_two_ranks, pass_on

pytestmark = on_two_ranks


class Subclass(np.ndarray):
    pass


@pytest.mark.parametrize("kind", ["tensor", "array", "subclass"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("form", MESSAGE_FORMS)
def test_half_types_on_the_host_in_each_form_of_message(request, kind, dtype, form):
    """Some MPI libraries have neither type. A count is of elements."""

    def full(length, value):
        if kind == "tensor":
            torch = request.getfixturevalue("torch")
            return torch.full((length,), value, dtype=getattr(torch, dtype))
        return np.full(length, value, dtype).view(Subclass if kind == "subclass" else np.ndarray)

    for n in 8, 1 << 20:
        for more, start, stop in (None, 0, n), ([n - 2], 0, n - 2), ([(n - 3, 1)], 1, n - 2), ([5, 2, None], 2, 7):
            send, recv = full(n, RANK + 1), full(n, RANK + 1)
            pass_on(form, *([each, *more] if more else each for each in (send, recv)))
            assert (recv[start:stop] == LEFT + 1).all()
            assert (recv[:start] == RANK + 1).all() and (recv[stop:] == RANK + 1).all()
    if kind == "tensor":
        assert len(recv.resize_(2 * n)) == 2 * n


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_types_on_the_host_go_to_mpi4py(torch, dtype):
    """So they need no thread."""
    array, tensor = np.ones(8, dtype), torch.ones(8, dtype=getattr(torch, dtype))
    specs = [[array, MPI.UINT16_T], [array, 16, MPI.BYTE], [tensor, 8, MPI.UINT16_T]]
    for spec in (*specs, array, [array, 8], tensor, [tensor, None], [tensor, 8]):
        request = mpicache.comm.Isend(spec, RANK)
        mpicache.comm.Recv(received := bytearray(16), RANK)
        request.Wait()
        assert type(request) is MPI.Request and received == array.tobytes()


@pytest.mark.parametrize("method", ["Isend", "Isendrecv_replace"])
def test_a_request_holds_a_half_type_array_on_the_host(torch, method):
    for array in [np.full(1 << 20, RANK + 1, "bfloat16")], [torch.full((1 << 20,), RANK + 1, dtype=torch.bfloat16)]:
        alive, received = weakref.ref(array[0]), np.zeros(1 << 20, "bfloat16")
        try:
            request = MPI.Request(getattr(mpicache.comm, method)([array.pop(), 1 << 20], RIGHT))
        except NotImplementedError:
            pytest.skip("the library has no Isendrecv_replace")
        assert alive() is not None
        if method == "Isend":
            mpicache.comm.Recv(received, LEFT)
            assert (received == LEFT + 1).all()
        request.Wait()


def test_a_partition_of_a_half_type_is_counted_in_elements(torch):
    send, recv = (torch.full((8,), value, dtype=torch.bfloat16) for value in (RANK + 1, 0))
    try:
        sending = mpicache.comm.Psend_init([send, 3], 2, RIGHT)
    except NotImplementedError:
        pytest.skip("the library has no partitioned messages")
    requests = [sending, mpicache.comm.Precv_init([recv, 3], 2, LEFT, 0)]
    MPI.Prequest.Startall(requests)
    sending.Pready_range(0, 1)
    MPI.Request.Waitall(requests)
    for request in requests:
        request.Free()
    assert recv.tolist() == [LEFT + 1] * 6 + [0] * 2


@pytest.mark.parametrize("form", MESSAGE_FORMS)
def test_a_count_of_all_the_bytes_of_a_bfloat16_tensor_means_the_tensor_as_in_mpi4py(torch, form):
    for count in [16], [(16, 0)], [16, 0, None]:
        send, recv = (torch.full((8,), RANK + 1, dtype=torch.bfloat16) for _ in range(2))
        pass_on(form, [send, *count], [recv, *count])
        assert (recv == LEFT + 1).all()


def test_any_other_count_beyond_a_half_type_is_refused(torch):
    tensor = torch.ones(8, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"do not fit .* name MPI\.BYTE"):
        mpicache.comm.Send([np.ones(8, "bfloat16"), 16], RIGHT)
    for count in 9, 17, (16, 1):
        with pytest.raises(ValueError, match="do not fit"):
            mpicache.comm.Send([tensor, count], RIGHT)
    for method in mpicache.comm.Psend_init, mpicache.comm.Precv_init:
        with pytest.raises(ValueError, match="do not fit"):
            method([tensor, 3], 4, RIGHT, 0)


def test_numpy_bfloat16_in_messages(n):
    array = np.full(10_000 * n, RANK + 1, ml_dtypes.bfloat16)
    mpicache.comm.Sendrecv_replace(array, RIGHT)
    request = mpicache.comm.Isend(array + array, RIGHT)
    mpicache.comm.Recv(array)
    request.Wait()
    assert_array_equal(array, 2 * (RANK + 1))
