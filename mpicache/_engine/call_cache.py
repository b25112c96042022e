"""A loop passes the same arrays again and again. Describing them each time would cost a quarter of a small call."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from .._calls import Buffer, arrays
from .._calls.call import Call

_MAX_CALLS = 4096
_PLAIN = (int, type(None), type(MPI.IN_PLACE), MPI.Op)

sent: dict[int, tuple[Buffer, Any]] = {}
"""Arrays that a blocking send has described, by `id`. Entries go as those of Repeats do."""


def remember_sent(array: Any, buffer: Buffer) -> None:
    if arrays.is_fixed(array):
        sent[id(array)] = buffer, weakref.ref(array, functools.partial(sent.pop, id(array)))


def key_of(label: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[object, ...]:
    if keywords:
        return (label, *map(id, arguments), *keywords, *map(id, keywords.values()))
    if len(arguments) == 3:
        # Allreduce's, at a third of the cost.
        return label, id(arguments[0]), id(arguments[1]), id(arguments[2])
    return (label, *map(id, arguments))


class Repeats:
    """Calls by the `id` of their arguments. An entry keeps no array alive, and goes before an id can be reused."""

    def __init__(self) -> None:
        self._entries: dict[object, tuple[Call, list[Any]]] = {}

    def find(self, key: object) -> Call | None:
        entry = self._entries.get(key)
        return entry[0] if entry else None

    def remember(self, key: object, arguments: Sequence[Any], call: Call) -> None:
        """Does nothing unless these arguments will always mean this call."""
        # A user's op can be freed, and its object then names another or none.
        if call.device.is_host or (call.op is not None and call.reduction is None):
            return
        # These counts may have come from the other ranks.
        if call.counts is not None:
            return
        anchors = []
        for argument in arguments:
            if type(argument) in _PLAIN:
                anchors.append(argument)
            elif arrays.is_fixed(argument):
                # No Python code: a signal's handler could raise inside it, and the entry would outlive the array.
                anchors.append(weakref.ref(argument, functools.partial(self._entries.pop, key)))
            else:
                return
        if len(self._entries) >= _MAX_CALLS:
            self._entries.clear()
        self._entries[key] = call, anchors
