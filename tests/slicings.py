"""Ways to cut one array into about n views that share no byte, and a measure of work that needs no clock."""

import itertools
import math
import sys

import numpy as np


def _tiles(n, dimensions):
    side = math.ceil(n ** (1 / dimensions))
    whole = np.zeros((2 * side,) * dimensions)
    cuts = [slice(start, start + 2) for start in range(0, 2 * side, 2)]
    return [whole[index] for index in itertools.product(cuts, repeat=dimensions)]


def _cut(shape, n, *indexers):
    whole = np.zeros(shape)
    return [whole[index(i)] for index in indexers for i in range(n // len(indexers))]


SLICINGS = {
    "rows": lambda n: _cut((n, 4), n, lambda i: i),
    "columns": lambda n: _cut((4, n), n, lambda i: np.s_[:, i]),
    "reversed columns": lambda n: _cut((4, n), n, lambda i: np.s_[::-1, n - 1 - i]),
    "blocks of columns": lambda n: _cut((4, 3 * n), n, lambda i: np.s_[:, 3 * i : 3 * i + 3]),
    "transposed blocks": lambda n: [view.T for view in SLICINGS["blocks of columns"](n)],
    "columns with many steps": lambda n: _cut((n, n), n, lambda i: np.s_[:: i // 2 + 1, i]),
    "tiles": lambda n: _tiles(n, 2),
    "cubes": lambda n: _tiles(n, 3),
    "interleaved": lambda n: _cut(4 * n + 1, n, lambda i: np.s_[i::n]),
    "interleaved columns": lambda n: _cut((3, 2 * n + 1), n, lambda i: np.s_[:, i::n]),
    "even and odd rows": lambda n: _cut((6, n), n, lambda i: np.s_[::2, i], lambda i: np.s_[1::2, i]),
    "channels": lambda n: _cut((3, 5, n), n, lambda i: np.s_[:, ::2, i]),
    "rows beside columns": lambda n: _cut((n, n), n, lambda i: np.s_[i, : n // 2], lambda i: np.s_[:, n // 2 + i]),
    "two triangles": lambda n: _cut((n // 2 + 1,) * 2, n, lambda i: np.s_[i, i:], lambda i: np.s_[i + 1 :, i]),
    "diagonals": lambda n: _cut(n * 8, n, lambda i: np.s_[i :: n + 1]),
    "columns of many matrices": lambda n: [view for i in range(8) for view in SLICINGS["columns"](n // 8 + i)],
}


def work_of(function, *arguments):
    """How many lines of Python it runs."""
    lines = itertools.count()

    def trace(*_):
        next(lines)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(before)
    return next(lines)
