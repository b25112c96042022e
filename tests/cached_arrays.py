"""Reading and writing arrays from the cache, on the host or a GPU alike, and the cache's figures."""

import numpy as np
import pytest

import mpicache
import places

MIB = 1 << 20
POOLS = {"device": "device:0", "managed": "managed:0", "pinned": "pinned", "host": "host"}
needs_cupy = pytest.mark.skipif(not places.REAL_GPU, reason="needs a GPU")


def figure(name, pool="device:0"):
    return mpicache.stats()["pools"].get(pool, {}).get(name, 0)


def held(pool="device:0"):
    return figure("live_bytes", pool) + figure("cached_bytes", pool)


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else places.gpu().address(array)


def filled(array, value):
    if isinstance(array, np.ndarray):
        array[...] = value
    else:
        places.gpu().fill(array, value)
    return array


def values(array):
    return array if isinstance(array, np.ndarray) else places.gpu().get(array)
