"""mpi4py's buffer specs for the v and w forms: an array with a count and a displacement for each block."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from . import elements, specs
from .buffer import Blocks, Buffer, Part


def describe_v(spec: Any, writable: bool, blocks: int) -> Blocks:
    """Describe the buffer spec of a v form, such as Alltoallv's."""
    array, counts, displacements, datatype = _split(spec)
    whole = specs.whole_array(array, datatype, writable, infers=counts is None)
    element = whole.element
    if counts is None:
        each, more = divmod(specs.inferred_count(whole.span, element), blocks or 1)
        counts = [each + (block < more) for block in range(blocks)]
    counts = integers([counts] * blocks if _is_integer(counts) else counts, blocks)
    if displacements is None:
        displacements = list(itertools.accumulate(counts, initial=0))[:-1]
    elif _is_integer(displacements):
        displacements = [displacements * block for block in range(blocks)]
    offsets = [displacement * element.extent for displacement in integers(displacements, blocks)]
    return _checked(array, whole, list(map(Part, offsets, counts, itertools.repeat(element))), typed=False)


def describe_w(spec: Any, writable: bool, blocks: int) -> Blocks:
    """Describe the buffer spec of a w form, in which each block has its own datatype."""
    if not 2 <= len(spec) <= 4:
        raise ValueError("message: expecting 2 to 4 items")
    array, datatypes = spec[0], spec[-1]
    counts, offsets = (None, None) if len(spec) == 2 else spec[1] if len(spec) == 3 else spec[1:3]
    if array is MPI.BOTTOM and (counts is None or offsets is None):
        raise ValueError("message: BOTTOM requires counts and displacements")
    whole = specs.whole_array(array, MPI.BYTE, writable)
    if counts is None and offsets is None:
        counts, offsets = [1] * blocks, [0] * blocks
    if len(datatypes) != blocks:
        raise ValueError(f"expecting {blocks} datatypes, got {len(datatypes)}")
    if not all(isinstance(datatype, MPI.Datatype) for datatype in datatypes):
        raise TypeError("the datatypes of a w form must be MPI.Datatype objects")
    parts = list(map(Part, integers(offsets, blocks), integers(counts, blocks), map(elements.of_datatype, datatypes)))
    return _checked(array, whole, parts, typed=True)


def integers(values: Any, length: int) -> list[int]:
    """A list of exactly `length` integers, from a sequence or an array."""
    if len(values) != length:
        raise ValueError(f"expecting {length} items, got {len(values)}")
    # Counts that are in a device array come over in one copy.
    return list(map(operator.index, values.tolist() if hasattr(values, "tolist") else values))


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _split(spec: Any) -> Sequence[Any]:
    # A tuple is the counts and the displacements, and a list the counts alone.
    return specs.split(spec, pair=tuple) if isinstance(spec, list | tuple) else (spec, None, None, None)


def _checked(array: Any, whole: Buffer, parts: list[Part], typed: bool) -> Blocks:
    if any(part.length < 0 for part in parts):
        raise MPI.Exception(MPI.ERR_COUNT)
    specs.check_bounds(array, whole, parts)
    return Blocks(whole, parts, typed)
