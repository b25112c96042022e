"""PyTorch, JAX and Numba arrays: on the GPU if there is one, and otherwise on the host."""

import contextlib
import sys

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import mpicache
import places
from libraries import LEFT, RANK, RIGHT, SIZE, TOTAL, on_two_ranks, pass_on

DEVICE = "cuda" if places.REAL_GPU else "cpu"

pytestmark = on_two_ranks
needs_gpu = pytest.mark.skipif(not places.REAL_GPU, reason="needs a GPU")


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


@pytest.mark.parametrize("form", ["blocking", "nonblocking", "persistent"])
@pytest.mark.parametrize("dtype", ["int4", "uint4", "float8_e4m3fn", "bfloat16", "bool"])
def test_a_host_jax_array_of_any_type_can_be_sent_as_bytes(jnp, dtype, form):
    jax, values = sys.modules["jax"], np.ones(8, jnp.dtype(dtype))
    array = jax.device_put(values, jax.devices("cpu")[0])
    pass_on(form, [array, MPI.BYTE], received := bytearray(values.nbytes))
    assert received == values.tobytes()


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


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["to_sparse_coo", "to_sparse_csr"])
def test_a_sparse_tensor_is_summed_by_allreduce_and_refused_as_a_buffer(torch, layout):
    dense = torch.eye(3, device=DEVICE)
    sparse = getattr(dense, layout)()
    total = mpicache.comm.allreduce(sparse)
    assert total.layout == sparse.layout and total.device == dense.device and (total.to_dense() == SIZE * dense).all()
    with pytest.raises(BufferError):
        mpicache.comm.Allreduce(MPI.IN_PLACE, sparse)


@pytest.mark.parametrize("kind", ["tensor", "parameter"])
def test_a_tensor_keeps_its_attributes_and_class_in_a_lowercase_call(torch, kind):
    tensor = torch.ones(3, device=DEVICE)
    tensor = torch.nn.Parameter(tensor) if kind == "parameter" else tensor
    tensor.scale, tensor.zero = 0.25, torch.zeros(1, device=DEVICE)
    received = mpicache.comm.bcast(tensor)
    assert (type(received), received.scale, received.zero.device) == (type(tensor), 0.25, tensor.device)
    assert received.requires_grad == tensor.requires_grad and (received == 1).all()
