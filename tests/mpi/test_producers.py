"""Work that a wait for the array's GPU does not cover, and a graph capture that no wait of ours may disturb."""

import contextlib
import ctypes
import time
import types

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import internals
import mpicache
import places
from libraries import LEFT, MESSAGE_FORMS, RANK, RIGHT, SIZE, pass_on

COUNT = 4096
P = ctypes.c_void_p
needs_gpu = pytest.mark.skipif(not places.REAL_GPU, reason="needs a GPU")


def cu(name, *arguments):
    assert not getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments), name


def hold(stream, seconds):
    cu("cuLaunchHostFunc", P(stream), ctypes.cast(ctypes.CDLL(None).usleep, P), P(int(seconds * 1e6)))


class Foreign:
    def __init__(self, address, stream):
        interface = {"version": 3, "shape": (COUNT,), "typestr": "<i4", "data": (address, False), "stream": stream}
        self.__cuda_array_interface__ = interface


@contextlib.contextmanager
def in_system_memory(gpu, monkeypatch):
    values = np.zeros(COUNT, "i4")
    if not places.REAL_GPU:
        pending = []
        internals.hook(monkeypatch, "wait for a foreign stream", lambda _: pending and values.fill(pending.pop()))
        yield Foreign(values.ctypes.data, 77), pending.append
        return
    stream, callbacks = gpu.new_stream(), []

    def fill(value):
        hold(stream.ptr, 0.05)
        callbacks.append(ctypes.CFUNCTYPE(None, P)(lambda _: values.fill(value)))
        cu("cuLaunchHostFunc", P(stream.ptr), callbacks[-1], None)

    yield Foreign(values.ctypes.data, stream.ptr), fill
    stream.synchronize()


@contextlib.contextmanager
def in_another_context(gpu, monkeypatch, names_stream=True):
    context, stream, address = P(), P(), ctypes.c_uint64()
    cu("cuCtxCreate_v2", ctypes.byref(context), 0, 0)
    cu("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(4 * COUNT))
    cu("cuStreamCreate", ctypes.byref(stream), 1)
    cu("cuCtxPopCurrent_v2", None)

    def fill(value):
        cu("cuCtxPushCurrent_v2", context)
        hold(stream.value, 0.05)
        cu("cuMemsetD32Async", address, value, ctypes.c_size_t(COUNT), stream)
        cu("cuCtxPopCurrent_v2", None)

    yield Foreign(address.value, stream.value if names_stream else None), fill
    mpicache.empty_cache()
    MPI.COMM_WORLD.Barrier()
    cu("cuCtxDestroy_v2", context)


@pytest.fixture(params=["system memory", *["another context", "no stream named"] * places.REAL_GPU])
def produced(request, gpu, monkeypatch):
    """An array, and a function that has its producer fill it some time later."""
    gpu.get(gpu.put(np.zeros(1)))
    make = in_system_memory if request.param == "system memory" else in_another_context
    with make(gpu, monkeypatch, *[False] * (request.param == "no stream named")) as (array, fill):
        yield types.SimpleNamespace(array=array, fill=fill)


@pytest.mark.mpi(min_size=2)
def test_every_call_follows_the_producer(make_comm, gpu, produced, direct_messages):
    comm = make_comm(direct_messages=direct_messages)
    array, received, total = produced.array, np.zeros(COUNT, "i4"), gpu.put(np.zeros(COUNT, "i4"))
    for value, form in enumerate(MESSAGE_FORMS[1:4], 1):
        produced.fill(value)
        pass_on(form, array, received)
        assert_array_equal(received, value)
    every_other, short = MPI.INT.Create_vector(COUNT // 2, 1, 2).Commit(), [[array, 1], [received, 1]]
    persistent = [comm.Allreduce_init(array, total), comm.Allreduce_init(*short), comm.Send_init(array, RIGHT)]
    for value, (call, result, terms) in enumerate(
        [
            (lambda: comm.Sendrecv([array, 1, every_other], RIGHT, recvbuf=received), received, 1),
            (lambda: comm.Allreduce(*short), received, SIZE),
            (lambda: comm.Allreduce(array, total), total, SIZE),
            (lambda: comm.Iallreduce(array, total).Wait(), total, SIZE),
            (lambda: persistent[0].Start() or persistent[0].Wait(), total, SIZE),
            (lambda: MPI.Prequest.Startall(persistent[1:2]) or persistent[1].Wait(), received, SIZE),
            (lambda: persistent[2].Start() or comm.Recv(received, LEFT) or persistent[2].Wait(), received, 1),
            (lambda: comm.Allreduce_many([array]) or comm.Sendrecv(array, RIGHT, recvbuf=received), received, SIZE),
        ],
        10,
    ):
        produced.fill(value)
        call()
        assert (result if result is received else gpu.get(result))[0] == value * terms, value
    for each in *persistent, every_other:
        each.Free()


@needs_gpu
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("who_finishes", ["our thread", "the capturing thread"])
@pytest.mark.parametrize("transport", ["direct", "shared", "staged"])
def test_requests_end_while_the_program_captures_a_graph(make_comm, gpu, transport, who_finishes):
    """The collective is the first of its kind, so it also compiles, allocates and maps."""
    comm, stream = make_comm(transport, own_gpu=True), gpu.new_stream()
    dtype = {"direct": "u2", "shared": "i2", "staged": "u4"}[transport]
    op = MPI.BOR if who_finishes == "our thread" else MPI.BAND
    inbox, total, other = gpu.put(np.zeros(9)), gpu.put(np.full(1 << 20, 3, dtype)), gpu.put(np.zeros(9))
    other += 1
    gpu.device.wait(None)
    if RANK:
        comm.Barrier()
        comm.Iallreduce(MPI.IN_PLACE, total, op).Wait()
        comm.Send(np.ones(9), 0)
        return
    requests = [comm.Iallreduce(MPI.IN_PLACE, total, op), *(comm.Irecv(inbox, rank) for rank in range(1, SIZE))]
    with stream:
        stream.begin_capture(gpu.cupy.cuda.runtime.streamCaptureModeGlobal)
        other += 1
        comm.Barrier()
        for request in requests:
            while who_finishes == "our thread" and not request.Get_status():
                time.sleep(0.01)
            request.Wait()
        graph = stream.end_capture()
        graph.launch()
    stream.synchronize()
    assert [gpu.get(each)[-1] for each in (inbox, total, other)] == [1, 3, 2]
