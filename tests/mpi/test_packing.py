"""Datatype.Pack and its kin, and Op.Reduce_local, on device arrays."""

import itertools

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

import cases
import mpicache
import oracle
import places

SELF = MPI.COMM_SELF
TYPES = {
    "plain": lambda: MPI.INT.Dup(),
    "regular": lambda: MPI.INT.Create_vector(30, 2, 3),
    "irregular": lambda: MPI.INT.Create_indexed([1, 4, 2], [7, 0, 10]).Create_resized(0, 48),
}

pytestmark = [pytest.mark.usefixtures("staging"), pytest.mark.one_node]


def packed_and_unpacked(datatype, external, typed_place, packed_place):
    n = 3 * datatype.extent // 4 + 1
    source, target = typed_place.put(oracle.values(0, n, "i4")), typed_place.put(np.full(n, -1, "i4"))
    packed = packed_place.put(np.full(4 * n + 20, 77, "u1"))
    if external:
        ends = (
            datatype.Pack_external("external32", source, packed, 5),
            datatype.Unpack_external("external32", packed, 5, target),
        )
    else:
        ends = datatype.Pack(source, packed, 5, SELF), datatype.Unpack(packed, position=5, outbuf=target, comm=SELF)
    return ends, packed_place.get(packed).tolist(), typed_place.get(target).tolist()


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("kind", TYPES)
def test_packing_gives_what_it_gives_on_the_host(gpu, kind, external):
    datatype = TYPES[kind]().Commit()
    expected = packed_and_unpacked(datatype, external, places.HOST, places.HOST)
    for ends in (gpu, places.HOST), (places.HOST, gpu), (gpu, gpu):
        with cases.counted() as seen:
            assert packed_and_unpacked(datatype, external, *ends) == expected
        assert seen.transports == {
            "direct" if ends == (gpu, gpu) and kind != "irregular" and not external else "staged"
        }
    datatype.Free()


def test_packing_past_the_end_raises_and_writes_nothing(gpu):
    source, packed = gpu.put(np.ones(4)), gpu.put(np.zeros(40, "u1"))
    for call in (
        lambda: MPI.DOUBLE.Pack(source, packed[:32], 1, SELF),
        lambda: MPI.DOUBLE.Unpack(packed, 9, source, SELF),
    ):
        with pytest.raises(MPI.Exception) as caught:
            call()
        assert caught.value.error_class == MPI.ERR_TRUNCATE
    assert not gpu.get(packed).any() and gpu.get(source).all()


@pytest.mark.parametrize(("op", "dtype"), [("SUM", "f4"), ("MAX", "i8"), ("PROD", "c16"), ("BXOR", "u4")])
def test_reduce_local_waits_for_its_arrays_and_combines_them(gpu, op, dtype):
    values = [oracle.values(rank, 1000, dtype) for rank in range(2)]
    for first, second in itertools.product((gpu, places.HOST), repeat=2):
        source, target = first.put(np.zeros_like(values[0])), second.put(values[1])
        gpu.fill_slowly(source, values[0]) if first is gpu else np.copyto(source, values[0])
        with cases.counted() as seen:
            getattr(MPI, op).Reduce_local(source, [target, 1000])
        assert_array_equal(second.get(target), oracle.combined(op, values))
        assert seen.transports == (
            {"direct"} if first is second is gpu else {"staged"} if gpu in (first, second) else set()
        )


def test_a_users_op_gets_host_memory_in_the_order_of_its_operands(gpu):
    def subtract(source, target, _):
        np.frombuffer(target)[::2] = np.frombuffer(source)[::2] - np.frombuffer(target)[::2]

    op, datatype = MPI.Op.Create(subtract), MPI.DOUBLE.Create_resized(0, 16).Commit()
    target = gpu.put(np.arange(6.0))
    op.Reduce_local([gpu.put(np.full(6, 10.0)), 3, datatype], [target, 3, datatype])
    op.Free(), datatype.Free()
    assert_array_equal(gpu.get(target), [10, 1, 8, 3, 6, 5])


def test_reduce_local_refuses_what_mpi4py_does(gpu):
    array = gpu.put(np.ones(4))
    for error, source in (TypeError, MPI.IN_PLACE), (ValueError, gpu.put(np.ones(3))), (ValueError, np.ones(4, "f4")):
        with pytest.raises(error):
            MPI.SUM.Reduce_local(source, array)
    with pytest.raises(MPI.Exception):
        MPI.BAND.Reduce_local(gpu.put(np.ones(4)), array)
    assert_array_equal(gpu.get(array), 1)


def test_a_device_array_may_be_assigned_to_a_buffer(gpu):
    memory = MPI.buffer(values := np.zeros(4))
    memory[8:24] = gpu.put(np.ones(2))
    memory[:8], memory[31] = np.full(1, 3.0).tobytes(), 64
    assert_array_equal(values, [3, 1, 1, 2])


def test_wrap_names_what_it_takes():
    with pytest.raises(TypeError, match="communicator, file or window, not Datatype"):
        mpicache.wrap(MPI.INT)
