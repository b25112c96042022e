"""MPI datatypes, and the ones on which we can do the arithmetic."""

import contextlib
import functools
import itertools
import weakref
from typing import Any

import numpy as np
from mpi4py import MPI

from .._device.reduction import OPS, Reduction, kind_of
from .._device.strides import Layout
from . import runs
from .strided import layouts

_NUMERIC = """
    C_BOOL CXX_BOOL SIGNED_CHAR SHORT INT LONG LONG_LONG
    UNSIGNED_CHAR UNSIGNED_SHORT UNSIGNED UNSIGNED_LONG UNSIGNED_LONG_LONG
    INT8_T INT16_T INT32_T INT64_T UINT8_T UINT16_T UINT32_T UINT64_T
    FLOAT16_T FLOAT32_T FLOAT64_T FLOAT DOUBLE LONG_DOUBLE
    C_FLOAT_COMPLEX C_DOUBLE_COMPLEX C_LONG_DOUBLE_COMPLEX CXX_FLOAT_COMPLEX CXX_DOUBLE_COMPLEX
""".split()  # noqa: SIM905
_MPI_HALVES = {"float16": getattr(MPI, "FLOAT16_T", None), "bfloat16": getattr(MPI, "BFLOAT16_T", None)}


class TypeInfo:
    """The type of a message's elements: its MPI datatype, its layout, and the reductions that we can do on it."""

    owned = False
    item: "TypeInfo | None" = None
    """If it describes a view, the type of that view's items."""

    def __init__(self, datatype: MPI.Datatype, dtype: np.dtype[Any] | None = None) -> None:
        self.datatype = datatype
        """What the MPI library is told."""
        self.dtype = dtype
        self.size: int = datatype.size
        self.extent: int = datatype.extent
        self.predefined: bool = dtype is not None or datatype.is_predefined
        self.name = str(dtype) if dtype is not None else datatype.name if self.predefined else "a derived datatype"
        """A name that is the same on all ranks, however each spelled the type."""
        self.plain: bool = self.size == self.extent and (self.predefined or runs.is_contiguous(datatype))
        """Whether any number of elements are known to be one run of bytes."""
        self.reductions: dict[int, Reduction] = {}
        """Our own reductions, by the op's handle. Other ops are left to the library, which runs or refuses them."""
        for op, (_, kinds) in OPS.items():
            # MPI allows only the bitwise ops on BYTE.
            if dtype is not None and kind_of(dtype) in kinds and (datatype != MPI.BYTE or kinds == "iu"):
                self.reductions[getattr(MPI, op).handle] = Reduction(op, dtype)

    @functools.cached_property
    def runs(self) -> runs.Runs:
        return runs.of_datatype(self.datatype)

    @functools.cached_property
    def layout(self) -> Layout | None:
        """That of one element, or None if the type is irregular."""
        return Layout(0, self.size) if self.plain else layouts.of_datatype(self.datatype)

    @property
    def packed(self) -> "TypeInfo":
        """A type of the same size with no gaps. Libraries cut a message by its element size, so that stays."""
        return self if self.plain else self._without_gaps

    @property
    def retained(self) -> "TypeInfo":
        """The same type, under a handle that the user cannot free."""
        return self if self.predefined or self.owned else self._duplicate

    @functools.cached_property
    def _without_gaps(self) -> "TypeInfo":
        return owning(MPI.BYTE.Create_contiguous(self.size).Commit())

    @functools.cached_property
    def _duplicate(self) -> "TypeInfo":
        return owning(self.datatype.Dup())


def owning(datatype: MPI.Datatype) -> TypeInfo:
    """The TypeInfo of a datatype that we made. It frees the datatype when it dies."""
    info = TypeInfo(datatype)
    info.owned = True
    # Unlike Free, this does nothing once MPI has been finalized.
    weakref.finalize(info, datatype.free).atexit = False
    return info


_by_handle: dict[int, TypeInfo] = {}
_by_code: dict[object, TypeInfo] = {}
_by_serial: dict[int, TypeInfo] = {}
_serials = itertools.count(1)
_MAX_DERIVED = 256


def of_datatype(datatype: object) -> TypeInfo:
    """The TypeInfo of the datatype in a buffer spec: an MPI.Datatype, or a type code such as "f"."""
    if not isinstance(datatype, MPI.Datatype):
        return of_code(datatype)
    info = _by_handle.get(datatype.handle)
    if info is not None:
        return info
    for name, half in _MPI_HALVES.items():
        if datatype is half:
            return _half(name)
    if not datatype:
        raise MPI.Exception(MPI.ERR_TYPE)
    if not datatype.is_predefined:
        return _derived(datatype)
    numeric = datatype == MPI.BYTE or any(datatype == getattr(MPI, name, None) for name in _NUMERIC)
    # A copy, because it is kept: mpi4py nulls the object that it gives to an op's callback.
    info = TypeInfo(MPI.Datatype(datatype), np.dtype(datatype.typestr) if numeric else None)
    _by_handle[datatype.handle] = info
    return info


def _derived(datatype: MPI.Datatype) -> TypeInfo:
    """A derived type's TypeInfo, kept as its runs take long to find. A handle is reused; an attribute is not."""
    info = _by_serial.get(datatype.Get_attr(keyval()) or 0)
    if info is None:
        if len(_by_serial) >= _MAX_DERIVED:
            _by_serial.clear()
        info, serial = TypeInfo(MPI.Datatype(datatype)), next(_serials)
        _by_serial[serial] = info
        datatype.Set_attr(keyval(), serial)
    return info


@functools.cache
def keyval() -> int:
    return MPI.Datatype.Create_keyval(nopython=True)


def of_name(name: str) -> TypeInfo:
    """The TypeInfo of a View's `type`."""
    return of_code(name if name == "bfloat16" else np.dtype(name))


def of_code(code: object) -> TypeInfo:
    """The TypeInfo of a NumPy dtype or its name, a buffer format or an interface's typestr. Fails as mpi4py does."""
    info = _by_code.get(code)
    if info is None:
        if isinstance(code, TypeInfo):
            # A wrapper's, which knows its type already.
            return code
        info = _by_code[code] = _look_up(code)
    return info


def _look_up(code: object) -> TypeInfo:
    if str(code) == "bfloat16":
        return _half("bfloat16")
    if isinstance(code, np.dtype):
        if code.kind in "mM":
            raise BufferError(f"MPI has no datatype for {code}")
        code = memoryview(np.empty(0, code)).format  # type: ignore[arg-type]
    if not isinstance(code, str):
        raise KeyError(f"cannot map {code!r} to MPI datatype")
    if code.startswith(">" if np.little_endian else "<"):
        raise BufferError(f"format string {code!r} with non-native byte order")
    bare = code.lstrip("@<>|")
    if bare == "V":
        # A type that only its own library knows, such as an 8-bit float. Libraries would sum plain bytes.
        return TypeInfo(MPI.BYTE.Create_contiguous(1).Commit())
    if bare in ("e", "f2"):
        return _half("float16")
    try:
        datatype = MPI.Datatype.fromcode(bare)
    except (KeyError, ValueError):
        raise KeyError(f"cannot map {code!r} to MPI datatype") from None
    return of_datatype(datatype)


@functools.cache
def _half(name: str) -> TypeInfo:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (Gives NumPy the type.)
    # Where the library has no such type, mpi4py may still hold a handle for it that is neither null nor valid.
    with contextlib.suppress(MPI.Exception):
        if datatype := _MPI_HALVES[name]:
            return TypeInfo(datatype, np.dtype(name))
    # The library only ever moves these bytes: sums are made in float32.
    return TypeInfo(MPI.CHAR.Create_contiguous(2).Commit(), np.dtype(name))
