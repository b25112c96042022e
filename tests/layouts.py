"""Random shapes and strides."""

import math

import numpy as np


def shape(random, most):
    """Of up to 4 axes, and now and then with no items."""
    dimensions = int(random.integers(0, 5))
    longest = math.ceil(random.choice([9, most]) ** (1 / max(dimensions, 1)))
    return tuple(random.integers(random.random() > 0.05, longest, dimensions, endpoint=True).tolist())


def carving(random, shape):
    """The shape of a larger array, and a function that cuts a view of the given shape from it."""
    plain = random.random() < 0.4
    order = list(range(len(shape))) if plain else random.permutation(len(shape)).tolist()
    steps = [1 if plain else int(random.choice([1, 1, 1, 2, -1])) for _ in shape]
    margins = [0 if plain and axis else int(random.integers(0, 3)) for axis in range(len(shape))]
    outer = [shape[axis] * abs(steps[axis]) + margins[axis] for axis in order]

    def cut(whole):
        view = whole.transpose(*np.argsort(order).tolist()) if shape else whole
        view = view[(*(slice(margin, None) for margin in margins), ...)]
        return view[(*(slice(None, None, step) for step in steps), ...)]

    return tuple(outer), cut


def scattered(random, shape, dtype):
    """An array of random bytes, and a view of it."""
    outer, cut = carving(random, shape)
    whole = np.frombuffer(bytearray(random.bytes(math.prod(outer) * np.dtype(dtype).itemsize)), dtype).reshape(outer)
    return whole, cut(whole)
