"""Source text and arguments for the kernels in the .cu files. Nothing here needs a GPU."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from ..base import ReduceCopy
from ..reduction import Reduction
from ..strides import MAX_AXES, Layout, StridedCopy

BLOCK = 256

# Sizes of a job, in words. A kernel's arguments hold 4 KiB, and a launch copies all that it declares.
_CAPACITIES = (96, 504)
_FEW_BLOCKS = 1024
_VECTOR = 16
_WARP = 32
_STRIDED_ROWS = 16
_STRIDED_BLOCKS = 4096  # Threads loop beyond that, so a short copy beside a long one has few idle blocks.
# The qualifier saves a copy of the job, and is an error before compute capability 7.0.
_PRELUDE = """#if __CUDA_ARCH__ < 700
#undef __grid_constant__
#define __grid_constant__
#endif
"""
_C_TYPES = {
    "b1": "Bool",
    "i1": "signed char",
    "i2": "short",
    "i4": "int",
    "i8": "long long",
    "u1": "unsigned char",
    "u2": "unsigned short",
    "u4": "unsigned int",
    "u8": "unsigned long long",
    "f2": "Half",
    "V2": "BFloat",
    "f4": "float",
    "f8": "double",
    "c8": "Complex<float>",
    "c16": "Complex<double>",
}


class Variant(NamedTuple):
    """One compiled form of a kernel: its source file, its name and its macros."""

    file: str
    name: bytes
    defines: str = ""

    def source(self) -> str:
        return _PRELUDE + self.defines + resources.files(__package__).joinpath(self.file).read_text()


class Launch(NamedTuple):
    """One launch of a kernel: a grid of `blocks` by `rows`, and `job`, which is its packed argument."""

    variant: Variant
    blocks: int
    rows: int
    job: bytes


class _Shape(NamedTuple):
    """What the copies of one launch have in common."""

    reduction: Reduction
    sources: int
    targets: int


STRIDED = Variant("strided.cu", b"copy_strided", f"#define AXES {MAX_AXES + 1}\n#define ROWS {_STRIDED_ROWS}\n")


def copy_strided(copies: Sequence[StridedCopy]) -> Iterator[Launch]:
    rows = [_strided_row(copy) for copy in copies if copy.nbytes]
    for start in range(0, len(rows), _STRIDED_ROWS):
        some = rows[start : start + _STRIDED_ROWS]
        blocks = min(_STRIDED_BLOCKS, -(-max(row[0] for row in some) // BLOCK))
        job = b"".join(struct.pack(f"={len(row)}q", *row) for row in some)
        yield Launch(STRIDED, blocks, len(some), job.ljust(8 * len(some[0]) * _STRIDED_ROWS, b"\0"))


def _strided_row(copy: StridedCopy) -> list[int]:
    layouts, nbytes = (copy.target, copy.source), copy.nbytes
    steps = (step for address, run, axes in layouts for step in (address, run, *(stride for _, stride in axes)))
    word = math.gcd(_VECTOR, nbytes, *steps)
    return [nbytes // word, word, *(field for each in layouts for field in _in_words(each, word, nbytes // word))]


def _in_words(layout: Layout, word: int, count: int) -> list[int]:
    if len(layout.axes) > MAX_AXES:
        raise ValueError(f"a kernel takes layouts of at most {MAX_AXES} axes")
    axes = [(layout.run // word, word), *layout.axes]
    fields = [field for length, stride in axes for field in (min(length, count), stride)]
    return [layout.address, len(axes), *fields, *[0] * (2 * (MAX_AXES + 1) - len(fields))]


def copy_runs(table: int, count: int) -> Launch:
    return Launch(Variant("runs.cu", b"copy_runs"), -(-count * _WARP // BLOCK), 1, struct.pack("=QQ", table, count))


def copy_boxes(table: int, rows: int, axes: int) -> Launch:
    return Launch(Variant("boxes.cu", b"copy_boxes", f"#define AXES {axes}\n"), rows, 1, struct.pack("=Q", table))


def convert(target: int, source: int, count: int, half: np.dtype[Any], widen: bool) -> Launch:
    defines = f"#define ELEMENT {_C_TYPES[half.str[1:]]}\n#define OP SUM\n#define WORDS 4\n"
    job = struct.pack("=8x4Q", target, source, count, widen)
    return Launch(Variant("combine.cu", b"convert", defines), -(-count // BLOCK), 1, job)


def combiner(reduction: Reduction, words: int) -> Variant:
    """The kernel for a reduction, with a job of one of the `_CAPACITIES`."""
    code = reduction.dtype.str[1:]
    if reduction.op not in ("MAX", "MIN"):
        # The same bits as the signed type gives, and overflow is defined.
        code = code.replace("i", "u")
    defines = f"#define ELEMENT {_C_TYPES[code]}\n#define OP {reduction.op}\n#define WORDS {words}\n"
    return Variant("combine.cu", b"combine", defines)


def combine(copies: Sequence[ReduceCopy], reduction: Reduction | None) -> Iterator[Launch]:
    """Group the copies into few launches."""
    groups: dict[_Shape, list[tuple[int, list[int]]]] = defaultdict(list)
    for copy in copies:
        shape, blocks, words = _row(copy, reduction)
        groups[shape].append((blocks, words))
    for shape, rows in groups.items():
        rows.sort()
        while rows:
            blocks, words = rows.pop()
            count = 1
            # Every row gets the blocks of the longest, and idle ones take time too.
            while rows and len(words) + len(rows[-1][1]) <= _CAPACITIES[-1] and blocks < 4 * rows[-1][0] + _FEW_BLOCKS:
                words += rows.pop()[1]
                count += 1
            capacity = next(size for size in _CAPACITIES if len(words) <= size)
            job = struct.pack(f"=ii{len(words)}Q{8 * (capacity - len(words))}x", shape.sources, shape.targets, *words)
            yield Launch(combiner(shape.reduction, capacity), blocks, count, job)


def _row(copy: ReduceCopy, reduction: Reduction | None) -> tuple[_Shape, int, list[int]]:
    """A copy's shape, its number of blocks, and its words in the job."""
    sources, targets, nbytes = copy
    pointers = [*sources, *targets]
    if reduction is None or len(sources) == 1:
        # With one source the op is never applied. Take the widest word that every pointer allows.
        reduction = Reduction("BOR", np.dtype(f"u{math.gcd(8, nbytes, *pointers)}"))
    code, itemsize = reduction.dtype.str[1:], reduction.dtype.itemsize
    if code not in _C_TYPES:
        raise ValueError(f"the GPU has no arithmetic for {reduction.dtype}")
    if len(pointers) > _CAPACITIES[-1] - 3:
        raise ValueError(f"a kernel takes at most {_CAPACITIES[-1] - 3} buffers")
    if math.gcd(*pointers) % reduction.dtype.alignment:
        raise ValueError(f"a buffer is not aligned for {reduction.dtype}")

    count, lanes = nbytes // itemsize, _VECTOR // itemsize
    lead = -pointers[0] % _VECTOR
    aligned = lead % itemsize == 0 and all(-pointer % _VECTOR == lead for pointer in pointers)
    head = min(count, lead // itemsize) if aligned else count
    vectors = (count - head) // lanes
    threads = count - vectors * (lanes - 1)
    shape = _Shape(reduction, len(sources), len(targets))
    return shape, -(-threads // BLOCK), [count, head, vectors, *pointers]
