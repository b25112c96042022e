"""The cache of calls, for those that the slots do not carry. A loop passes the same arrays again and again.

Keys start with the owner, which is an engine's serial number.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from mpi4py import MPI

from .._calls import arrays
from .._calls.call import Call
from .._calls.kinds import BLOCKING

Key = tuple[Any, ...]

_MAX_CALLS = 4096
_MAX_LISTED_ARRAYS = 1 << 16
_PLAIN = (int, type(None), type(MPI.IN_PLACE), MPI.Op)

_entries: dict[Key, tuple[Any, list[Any]]] = {}
_listed_arrays = 0


def key_of(owner: int | None, method: object, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Key:
    """A key by the `id` of the arguments. `remember` must be given them too."""
    if keywords:
        return (owner, method, *map(id, arguments), *keywords, *map(id, keywords.values()))
    if len(arguments) == 3:
        # Allreduce's, at a third of the cost.
        return owner, method, id(arguments[0]), id(arguments[1]), id(arguments[2])
    return (owner, method, *map(id, arguments))


def may_repeat(call: Call, sync_device: bool) -> bool:
    """Whether the same device array objects will always make this call."""
    # A user's op can be freed, and Reduce_scatter's counts may have come from the other ranks.
    if call.device.is_host or (call.op is not None and call.reduction is None) or call.counts is not None:
        return False
    # A call records the current stream, which matters only if it does not wait for them all.
    return call.kind.planned and (call.stream_ordered or (sync_device and call.form is BLOCKING))


def find(key: Key) -> Any:
    """The description that is remembered under a key, or None."""
    entry = _entries.get(key)
    return entry and entry[0]


def remember(key: Key, description: object, by_id: Iterable[Any] = (), listed_arrays: int = 0) -> None:
    """Keep a description, unless one of the arguments that the key names `by_id` could come to mean something else.

    The entry keeps no array alive, and goes before an id can be reused.
    """
    global _listed_arrays
    anchors = []
    for argument in by_id:
        if type(argument) in _PLAIN:
            anchors.append(argument)
        elif arrays.is_fixed(argument):
            # No Python code: a signal's handler could raise inside it, and the entry would outlive the array.
            anchors.append(weakref.ref(argument, functools.partial(_entries.pop, key)))
        else:
            return
    if len(_entries) >= _MAX_CALLS or _listed_arrays >= _MAX_LISTED_ARRAYS:
        _entries.clear()
        _listed_arrays = 0
    _listed_arrays += listed_arrays
    _entries[key] = description, anchors


def forget(owner: int) -> None:
    for key in list(_entries):
        if key[0] == owner:
            _entries.pop(key, None)
