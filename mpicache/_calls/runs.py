"""The bytes that a datatype selects, as runs: rows of offset and length, in the order in which MPI sends them."""

from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray

from .._device.boxes import positions
from .._runtime import world

Runs = NDArray[np.int64]


def of_datatype(datatype: MPI.Datatype) -> Runs:
    """The runs of one element."""
    if not datatype.size:
        return np.empty((0, 2), np.int64)
    if datatype.is_predefined:
        return np.array([[0, datatype.size]]) if datatype.size == datatype.true_extent else _by_packing(datatype)
    base, combiner, details = datatype.decode()
    try:
        return _decoded(datatype, base, combiner, details)
    finally:
        for inner in details.get("datatypes", [base]):
            inner.free()


def is_contiguous(datatype: MPI.Datatype) -> bool:
    """Whether a type merely repeats a predefined one. Finding any other's runs could take as long as the call."""
    if datatype.size != datatype.extent or datatype.is_predefined:
        return datatype.size == datatype.extent
    if datatype.combiner not in (MPI.COMBINER_DUP, MPI.COMBINER_CONTIGUOUS):
        return False
    base = datatype.decode()[0]
    try:
        return is_contiguous(base)
    finally:
        base.free()


def repeated(runs: Runs, count: int, stride: int) -> Runs:
    """`count` copies of the runs, `stride` bytes apart."""
    if len(runs) == 1 and runs[0, 1] == stride and count:
        return np.array([[runs[0, 0], count * stride]])
    return runs if count == 1 else _placed(runs, np.arange(count) * stride)


def _decoded(datatype: MPI.Datatype, base: MPI.Datatype, combiner: str, details: dict[str, Any]) -> Runs:
    if combiner == "STRUCT":
        fields = zip(details["datatypes"], details["blocklengths"], details["displacements"], strict=True)
        return joined([_placed(repeated(of_datatype(each), count, each.extent), [at]) for each, count, at in fields])
    runs, extent = of_datatype(base), base.extent
    unit = 1 if combiner.startswith("H") else extent
    match combiner:
        case "DUP" | "RESIZED":
            return runs
        case "CONTIGUOUS":
            return repeated(runs, details["count"], extent)
        case "VECTOR" | "HVECTOR":
            return repeated(repeated(runs, details["blocklength"], extent), details["count"], details["stride"] * unit)
        case "INDEXED_BLOCK" | "HINDEXED_BLOCK":
            return _placed(repeated(runs, details["blocklength"], extent), np.array(details["displacements"]) * unit)
        case "INDEXED" | "HINDEXED":
            counts, starts = np.array(details["blocklengths"]), np.array(details["displacements"]) * unit
            if len(runs) == 1 and runs[0, 1] == extent:
                return joined([np.stack([starts + runs[0, 0], counts * extent], axis=1)])
            return _placed(runs, np.repeat(starts, counts) + positions(counts) * extent)
        case "SUBARRAY":
            axes = list(zip(details["sizes"], details["subsizes"], details["starts"], strict=True))
            for size, count, start in axes[::-1] if details["order"] == MPI.ORDER_C else axes:
                runs = _placed(repeated(runs, count, extent), [start * extent])
                extent *= size
            return runs
    return _by_packing(datatype)


def _placed(runs: Runs, offsets: ArrayLike) -> Runs:
    """A copy of the runs at each offset."""
    starts = np.add.outer(offsets, runs[:, 0])
    return joined([np.stack([starts, np.broadcast_to(runs[:, 1], starts.shape)], axis=-1).reshape(-1, 2)])


def joined(pieces: list[Runs]) -> Runs:
    """The runs of all pieces end to end, with empty runs dropped and touching ones merged."""
    runs = np.concatenate(pieces)
    starts, lengths = runs[runs[:, 1] > 0].T
    if not len(starts):
        return runs[:0]
    firsts = np.flatnonzero(np.concatenate([[True], starts[1:] != starts[:-1] + lengths[:-1]]))
    return np.stack([starts[firsts], np.add.reduceat(lengths, firsts)], axis=1)


def _by_packing(datatype: MPI.Datatype) -> Runs:
    """Find any type's runs, slowly: the library packs memory in which each byte is a digit of its own offset."""
    first, length = datatype.Get_true_extent()
    shifted = datatype.Create_hindexed([1], [-first])
    probe = shifted.Create_resized(0, length).Commit()
    offsets, packed = np.zeros(datatype.size, np.int64), np.empty(datatype.size, np.uint8)
    for shift in range(0, length.bit_length(), 8):
        probe.Pack((np.arange(length) >> shift).astype(np.uint8), packed, 0, world.comm_self())
        offsets |= packed.astype(np.int64) << shift
    probe.Free()
    shifted.Free()
    return joined([np.stack([offsets + first, np.ones_like(offsets)], axis=1)])
