"""PyTorch, JAX and Numba arrays: on the GPU if there is one, and otherwise on the host."""

import contextlib
import os
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import mpicache
import places
from mpicache import _accelerator
from mpicache._accelerator.host import view

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
TOTAL = sum(range(1, SIZE + 1))
DEVICE = "cuda" if places.REAL_GPU else "cpu"
MESSAGE_FORMS = ["blocking", "nonblocking", "persistent", "matched", "replace", "ireplace"]

pytestmark = pytest.mark.skipif(SIZE != 2, reason="the imports take long, so they are made on two ranks only")
needs_gpu = pytest.mark.skipif(not places.REAL_GPU, reason="needs a GPU")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jnp():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return pytest.importorskip("jax.numpy")


@pytest.fixture(params=[4, 300])
def n(request):
    return request.param


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int64", "complex64"])
def test_torch_types(torch, takes, n, dtype):
    send = torch.full((n, n), RANK + 1, dtype=getattr(torch, dtype), device=DEVICE)
    recv, gathered = torch.zeros_like(send), send.repeat(SIZE, 1)
    with takes("direct") if places.REAL_GPU and n > 4 else contextlib.nullcontext():
        mpicache.comm.Allreduce(send, recv)
        mpicache.comm.Iallgather(send, gathered).Wait()
    assert recv.dtype == send.dtype and (recv == TOTAL).all()
    assert gathered[::n, 0].tolist() == [1, 2]
    mpicache.comm.Sendrecv(send, RIGHT, recvbuf=recv)
    assert (recv == LEFT + 1).all()


def pass_on(form, send, recv):
    """To the next rank. The forms that replace use `recv` alone."""
    comm = mpicache.comm
    if form == "blocking":
        for sender in range(SIZE):
            comm.Send(send, RIGHT) if sender == RANK else comm.Recv(recv, LEFT)
    elif form == "nonblocking":
        MPI.Request.Waitall([comm.Irecv(recv, LEFT), comm.Isend(send, RIGHT)])
    elif form == "persistent":
        requests = [comm.Recv_init(recv, LEFT), comm.Send_init(send, RIGHT)]
        for step in ("Start", "Wait", "Free"):
            for request in requests:
                getattr(request, step)()
    elif form == "matched":
        request = comm.Isend(send, RIGHT)
        comm.Mprobe(LEFT).Recv(recv)
        request.Wait()
    elif form == "replace":
        comm.Sendrecv_replace(recv, RIGHT, source=LEFT)
    else:
        try:
            comm.Isendrecv_replace(recv, RIGHT, source=LEFT).Wait()
        except NotImplementedError:
            pytest.skip("the library has no Isendrecv_replace")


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


@pytest.mark.parametrize("form", ["blocking", "nonblocking", "persistent"])
@pytest.mark.parametrize("dtype", ["int4", "uint4", "float8_e4m3fn", "bfloat16", "bool"])
def test_a_host_jax_array_of_any_type_can_be_sent_as_bytes(jnp, dtype, form):
    jax, values = sys.modules["jax"], np.ones(8, jnp.dtype(dtype))
    array = jax.device_put(values, jax.devices("cpu")[0])
    pass_on(form, [array, MPI.BYTE], received := bytearray(values.nbytes))
    assert received == values.tobytes()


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
        made.append(address := gpu.accelerator.staging.allocate(8 * n * n))
        array = view(address, 8 * n * n, np.dtype("f8")).reshape(n, n, order=order).view(Mapped)
        array[:], array.stream = -1, None
        gpu.stream.queue(lambda: array.fill(value))
        return array

    yield real if places.REAL_GPU else fake
    for address in () if places.REAL_GPU else made:
        gpu.accelerator.staging.free(address)


@pytest.mark.parametrize("latest", ["send", "recv"])
@pytest.mark.parametrize("form", MESSAGE_FORMS)
def test_numbas_numpy_arrays_wait_for_kernels_in_messages(gpu, filled_late, form, latest):
    first, second = filled_late(512, RANK + 1.0), filled_late(512, RANK + 1.0)
    send, recv = (second, first) if latest == "send" else (first, second)
    pass_on(form, send, recv)
    gpu.accelerator.wait(None)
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
    gpu.accelerator.wait(None)
    comm.Bcast_sharded([array], [own := array[RANK * rows : (RANK + 1) * rows]], [range(SIZE)], [0])
    assert_array_equal(np.asarray(own), 1)


def test_a_datatype_may_reach_past_a_view_of_numbas_numpy_array(gpu, filled_late):
    grid, column = filled_late(4, RANK + 1.0), MPI.DOUBLE.Create_vector(4, 1, 4).Commit()
    gpu.accelerator.wait(None)
    mpicache.comm.Sendrecv([grid[0, 1:], 1, column], RIGHT, recvbuf=[grid[0], 1, column], source=LEFT)
    column.Free()
    assert np.asarray(grid).tolist() == [[LEFT + 1] + [RANK + 1] * 3] * 4


def test_numbas_numpy_arrays_are_host_arrays_without_cupy(monkeypatch, gpu, filled_late):
    array = filled_late(512, RANK + 1.0)
    gpu.accelerator.wait(None)
    monkeypatch.setattr(_accelerator, "gpus_possible", lambda: False)
    monkeypatch.setattr(_accelerator, "gpu", None)
    pass_on("replace", array, array)
    monkeypatch.undo()
    assert_array_equal(np.asarray(array), LEFT + 1)


@needs_gpu
@pytest.mark.parametrize("sync_device", [True, False])
@pytest.mark.parametrize("method", ["Allreduce", "Iallreduce"])
def test_bfloat16_made_on_a_side_stream(make_comm, torch, n, sync_device, method):
    comm, tensor = make_comm(sync_device=sync_device), torch.zeros(n, n, dtype=torch.bfloat16, device=DEVICE)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        tensor.fill_(RANK + 1)
        request = getattr(comm, method)(MPI.IN_PLACE, tensor)
    if request:
        request.Wait()
    assert tensor.dtype == torch.bfloat16 and (tensor == TOTAL).all()


def test_length_1_axes_with_odd_strides_and_fortran_order(torch):
    odd = torch.ones(1, 2, 2, device=DEVICE).as_strided((1, 2, 2), (7, 2, 1))
    for tensor in (torch.ones(1, 2, 2, device=DEVICE), odd, torch.ones(3, 2, device=DEVICE).T):
        tensor *= RANK + 1
        mpicache.comm.Bcast(tensor)
        assert (tensor == 1).all()


def test_tensors_whose_memory_is_not_their_value_are_refused(torch):
    ones = torch.ones(8, dtype=torch.complex64, device=DEVICE)
    for tensor in (ones[::2], ones.conj(), ones[:1].conj().imag, ones.clone().requires_grad_(), ones.to_sparse()):
        with pytest.raises(BufferError):
            mpicache.comm.Allreduce(MPI.IN_PLACE, tensor)
        for method in ("Send", "Isend", "Recv_init", "Sendrecv_replace") if tensor.is_neg() else ():
            with pytest.raises(BufferError, match="negated"):
                getattr(mpicache.comm, method)(tensor, RIGHT)


def test_a_tensor_with_no_memory_is_refused(torch):
    with pytest.raises((BufferError, ValueError)):
        mpicache.comm.Allreduce(MPI.IN_PLACE, torch.ones(3, device="meta"))


def test_a_type_that_mpi_lacks_is_moved_but_not_summed(torch, n):
    tensor = torch.full((n, n), RANK + 1.0, device=DEVICE).to(torch.float8_e4m3fn)
    with pytest.raises(MPI.Exception):
        mpicache.comm.Allreduce(MPI.IN_PLACE, tensor)
    mpicache.comm.Bcast(tensor)
    assert (tensor.float() == 1).all()


def test_torch_in_lowercase_calls(torch):
    sent = {"weight": torch.nn.Parameter(torch.full((3,), RANK + 1.0, device=DEVICE))}
    sent["half"] = torch.arange(6, dtype=torch.bfloat16, device=DEVICE)[::2]
    got = mpicache.comm.bcast(sent)
    assert type(got["weight"]) is torch.nn.Parameter and got["weight"].requires_grad
    assert [(each.device.type, each.dtype, each.tolist()) for each in got.values()] == [
        (DEVICE, torch.float32, [1, 1, 1]),
        (DEVICE, torch.bfloat16, [0, 2, 4]),
    ]
    assert mpicache.comm.allreduce(sent["half"]).tolist() == [0, 4, 8]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_jax_array_is_a_source(jnp, gpu, n, dtype):
    place = gpu if places.REAL_GPU else places.HOST
    # A product that is still being worked out when the call is made.
    send = (jnp.ones((n, 20_000)) @ jnp.full((20_000, n), RANK + 1.0) / 20_000).astype(dtype)
    recv = np.zeros((n, n), dtype) if dtype == "bfloat16" else place.put(np.zeros((n, n), dtype))
    mpicache.comm.Allreduce(send, recv)
    np.testing.assert_allclose((recv if dtype == "bfloat16" else place.get(recv)).astype("f4"), TOTAL, rtol=1e-6)
    received = mpicache.comm.sendrecv({"x": send[:2]}, RIGHT)["x"]
    assert (type(received), received.devices(), round(float(received[0, 0]))) == (type(send), send.devices(), LEFT + 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "uint8"])
def test_a_jax_array_is_a_source_of_messages_and_scans(jnp, n, dtype):
    comm, send = mpicache.comm, jnp.full((n, n), RANK + 1, dtype)
    recv = np.zeros((7, n, n), dtype)
    receives = [comm.Irecv(each, LEFT) for each in recv[:5]]
    comm.Send(send, RIGHT)
    comm.Sendrecv_replace(send, RIGHT, source=MPI.PROC_NULL)
    comm.Isendrecv_replace(send, RIGHT, source=MPI.PROC_NULL).Wait()
    comm.Isend(send, RIGHT).Wait()
    persistent = comm.Send_init(send, RIGHT)
    persistent.Start()
    MPI.Request.Waitall([persistent, *receives])
    persistent.Free()
    comm.Sendrecv(send, RIGHT, recvbuf=recv[5], source=LEFT)
    assert_array_equal(recv[:6], LEFT + 1)
    comm.Scan(send, recv[6])
    assert_array_equal(recv[6], sum(range(RANK + 2)))


@pytest.mark.parametrize("spec", [lambda array: array, lambda array: [array, array.size]], ids=["bare", "counted"])
def test_jax_may_reuse_an_array_that_is_being_sent(jnp, spec):
    array, recv = jnp.ones(1 << 20), np.zeros(1 << 20, "f4")
    request = mpicache.comm.Isend(spec(array), RIGHT)
    sys.modules["jax"].jit(lambda x: x + 1, donate_argnums=0)(array).block_until_ready()
    mpicache.comm.Barrier()
    mpicache.comm.Recv(recv, LEFT)
    request.Wait()
    assert_array_equal(recv, 1)


def test_a_jax_array_is_no_destination(jnp, n):
    array = jnp.ones((n, n))
    for call in (lambda: mpicache.comm.Allreduce(MPI.IN_PLACE, array), lambda: mpicache.comm.Ialltoall(array, array)):
        with pytest.raises(BufferError, match="JAX array cannot be written"):
            call()
    with pytest.raises(BufferError):
        mpicache.comm.Recv(array)


def test_numpy_bfloat16_in_messages(n):
    array = np.full(10_000 * n, RANK + 1, ml_dtypes.bfloat16)
    mpicache.comm.Sendrecv_replace(array, RIGHT)
    request = mpicache.comm.Isend(array + array, RIGHT)
    mpicache.comm.Recv(array)
    request.Wait()
    assert_array_equal(array, 2 * (RANK + 1))


@needs_gpu
@pytest.mark.parametrize("sync_device", [True, False])
def test_numba_on_a_stream_of_its_own(make_comm, gpu, n, sync_device):
    cuda = pytest.importorskip("numba.cuda")
    comm, stream = make_comm(sync_device=sync_device), cuda.stream()
    array = cuda.to_device(np.zeros(n * n), stream=stream)
    with gpu.cupy.cuda.ExternalStream(array.__cuda_array_interface__["stream"]):
        view = gpu.cupy.asarray(array)
        gpu.spin((1,), (1,), (np.int64(100_000_000),))
        view.fill(RANK + 1)
    comm.Allreduce(MPI.IN_PLACE, array)
    assert_array_equal(array.copy_to_host(), TOTAL)
    assert_array_equal(comm.bcast([array])[0].copy_to_host(), TOTAL)


@pytest.mark.parametrize("transport", [None, "shared", "staged"])
def test_a_state_dict_with_tied_strided_and_host_entries(make_comm, torch, transport):
    def model(seed):
        torch.manual_seed(seed)
        layers = (
            torch.nn.Conv2d(3, 8, 3),
            torch.nn.BatchNorm2d(8),
            torch.nn.Embedding(700, 40),
            torch.nn.Linear(40, 700),
        )
        result = torch.nn.Sequential(*layers, torch.nn.Linear(9, 9, dtype=torch.bfloat16)).to(DEVICE)
        result[0].to(memory_format=torch.channels_last if seed else torch.contiguous_format)
        result[1].num_batches_tracked = torch.tensor(seed + 5)
        result[3].weight = result[2].weight
        return result

    comm, ours, states = make_comm(transport), model(RANK), [model(rank).state_dict() for rank in range(SIZE)]
    comm.Allreduce_many(ours.state_dict())
    assert all(torch.equal(value, states[0][name] + states[1][name]) for name, value in ours.state_dict().items())
    ours = model(RANK)
    comm.Bcast_many(ours.parameters(), root=1)
    assert all(torch.equal(value, states[1][name]) for name, value in ours.named_parameters())


def test_a_list_may_mix_libraries_and_jax_may_send(make_comm, torch, jnp):
    comm, expected = make_comm(), np.arange(600, dtype="f4").reshape(20, 30)
    received = [torch.zeros(30, 20, device=DEVICE).T, np.zeros((20, 30), "bfloat16"), places.gpu().put(expected * 0)]
    sent = [jnp.asarray(expected), torch.ones(20, 30, dtype=torch.bfloat16), jnp.asarray(expected)]
    with pytest.raises(BufferError if RANK else mpicache.MismatchError, match="read-only"):
        comm.Bcast_many(sent)
    for tensor in torch.ones(2, dtype=torch.cfloat).conj(), torch.ones(2).to_sparse(), torch.ones(2, device="meta"):
        with pytest.raises(TypeError, match=r"arrays\[0\]: it is sparse"):
            comm.Bcast_many([tensor])
    freed = torch.ones(100, device=DEVICE)[10:20]
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no memory"):
        comm.Bcast_many([freed])
    comm.Bcast_many(received if RANK else sent)
    if RANK:
        assert_array_equal([received[0].cpu(), places.gpu().get(received[2])], [expected] * 2)
        assert_array_equal(received[1].astype("f4"), 1)


@needs_gpu
def test_a_workspace_on_a_torch_stream_and_numba_arrays_in_a_list(make_comm, torch):
    cuda, cupy, stream = pytest.importorskip("numba.cuda"), places.gpu().cupy, torch.cuda.Stream()
    with mpicache.workspace(stream) as workspace, cupy.cuda.Stream.from_external(stream):
        temporary = workspace.empty(5000, "f4")
        temporary.fill(RANK + 1)
    strided = cuda.to_device(np.full((40, 30), RANK + 1.0))[::2]
    make_comm().Allreduce_many([temporary, strided])
    assert_array_equal(temporary.get(), TOTAL)
    assert_array_equal(cupy.asarray(strided).get(), TOTAL)
