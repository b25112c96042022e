"""Estimating the data in an object without pickling it, which would double the cost and run the program's code."""

import itertools
import sys
from collections import deque
from collections.abc import Collection
from gc import get_referents
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from mpi4py import MPI
from numpy import generic, ndarray

from ..._calls import on_device
from ..._calls.adapters import ADAPTERS

_NUMBERS = frozenset({int, float, bool, complex, type(None)})
_NUMBER_SIZE = 8
_STRINGS = (bytes, bytearray, str)
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_BY_NAME = (type, ModuleType, FunctionType, MPI.Comm)
_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")
_MOST_PARTS = 1024
_MOST_ITEMS = 256
_SAMPLE = 32
_LARGEST = 1 << 40  # Samples of nested lists multiply.


class Weight(NamedTuple):
    """About how many bytes an object's pickle has, in how many objects, and whether a device array is among them."""

    nbytes: int
    objects: int
    has_device_array: bool


NOTHING = Weight(0, 0, False)


def weigh(obj: Any, is_received: bool) -> Weight:
    """Arrays and strings count in full, and a number as 8 bytes. A long container is judged by a sample.

    An object that pickles itself may leave parts out, so it is looked into only where it has been received.
    """
    try:
        return _weigh(obj, is_received)
    except Exception:
        # An estimate must not fail a call that has succeeded.
        return NOTHING


def _weigh(obj: Any, is_received: bool) -> Weight:
    if type(obj) in _NUMBERS:
        return NOTHING if obj is None else Weight(_NUMBER_SIZE, 1, False)
    total, objects, has_device_array = 0.0, 0.0, False
    # Each part stands for so many like it. Pickle writes a part once, however often it is met.
    parts, seen = deque([(obj, 1.0)]), set[int]()
    while parts and len(seen) < _MOST_PARTS:
        part, times = parts.popleft()
        kind, objects = type(part), objects + times
        if kind in _NUMBERS:
            total += times * _NUMBER_SIZE
        elif id(part) in seen or issubclass(kind, _BY_NAME):
            continue
        elif kind in _STRINGS:
            total += times * len(part)
        elif issubclass(kind, ndarray):
            total += times * ndarray.nbytes.__get__(part)
        elif issubclass(kind, generic):
            total += times * part.nbytes
        elif kind not in _CONTAINERS and issubclass(kind, _array_types()):
            nbytes, _, is_on_device = _weigh_array(part)
            total, has_device_array = total + times * nbytes, has_device_array or is_on_device
        elif is_received or issubclass(kind, _CONTAINERS) or not _pickles_itself(kind):
            items, each = _sample(part if kind in (list, tuple) else get_referents(part))
            if _NUMBERS.issuperset(map(type, items)):
                numbers = times * each * len(items)
                total, objects = total + numbers * _NUMBER_SIZE, objects + numbers
            else:
                parts += zip(items, itertools.repeat(times * each))
        seen.add(id(part))
    return Weight(int(min(total, _LARGEST)), int(min(objects, _LARGEST)), has_device_array)


def _sample(items: Any) -> tuple[Collection[Any], float]:
    """Some of a list's items, and how many each stands for."""
    if len(items) <= _MOST_ITEMS:
        return items, 1.0
    # An odd step meets both the keys and the values of a dict.
    chosen = items[:: len(items) // _SAMPLE | 1]
    return chosen, len(items) / len(chosen)


def _array_types() -> tuple[type, ...]:
    names = (adapter.pickled_type for adapter in ADAPTERS if adapter.pickled_type)
    return tuple(kind for module, name in names if isinstance(kind := getattr(sys.modules.get(module), name, 0), type))


def _weigh_array(array: Any) -> Weight:
    try:
        return Weight(int(array.nbytes), 1, on_device(array))
    except Exception:
        # A sparse tensor has no size of its own.
        return NOTHING


def _pickles_itself(kind: type) -> bool:
    return any(getattr(kind, name) is not getattr(object, name) for name in _PICKLING)
