"""Device arrays inside pickled objects.

Looking all through an object for them would cost more than sending it does. So their types get a __reduce_ex__ of ours,
and any pickler comes here when it meets one. What happens then depends on the function that asked for the pickle;
outside our calls, it is what would have happened anyway.
"""

import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Callable
from gc import get_referents, is_tracked
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

from mpi4py import MPI

from .adapters import ADAPTERS, Adapter, adapter_of

_F = TypeVar("_F", bound=Callable[..., Any])
_CONTAINERS = frozenset({list, tuple, dict, set})
_PICKLERS = ("pickle", "dill", "cloudpickle")
_PARTS_LOOKED_AT = 1024
_FEW = 16  # They may all be one long list.
_LARGE = 256 << 10
TicketFor = Callable[[Adapter, Any], Any]
"""Gives an object that unpickles as a device array with this one's values, or None."""


class HoldsDeviceArray(BaseException):
    """Ends a pickling at a device array. Not an Exception, so that no __reduce__ of the user's swallows it."""


watched: set[type] = set()
_actions: dict[CodeType, Callable[[Adapter, Any], Any]] = {}


class _Local(threading.local):
    """What a thread's pickling is for."""

    nbytes = large_nbytes = 0
    ticket_for: TicketFor | None = None


_local = _Local()


def watch_libraries() -> int:
    """Hook the array types that have been imported. Returns len(sys.modules): call again when that changes."""
    count = len(sys.modules)
    for library in ADAPTERS:
        module, name = library.pickled_type or ("", "")
        kind: Any = getattr(sys.modules.get(module), name, None)
        if isinstance(kind, type) and kind not in watched:
            watched.add(kind)
            kind.__reduce_ex__ = _hook(kind.__reduce_ex__)  # type: ignore[method-assign,assignment,arg-type]
    return count


def _hook(usual: Callable[[Any, int], Any]) -> Callable[[Any, int], Any]:
    @functools.wraps(usual)
    def reduce(array: Any, protocol: int) -> Any:
        adapter = adapter_of(array)
        frame: FrameType | None = sys._getframe().f_back
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PICKLERS:
            frame = frame.f_back
        if frame and frame.f_code in _actions and adapter.reduces(array) and adapter.on_device(array):
            return _actions[frame.f_code](adapter, array) or usual(array, protocol)
        # Code of the user's is in between. It may be a pickler, or run after the object was sent, so we only wait.
        while frame and frame.f_code not in _actions:
            frame = frame.f_back
        if frame:
            adapter.synchronize(array)
        return usual(array, protocol)

    return reduce


def wait_for_arrays_in(obj: Any) -> None:
    """Wait for the GPUs of the device arrays among an object's first thousand parts, level by level.

    An object may copy its arrays to the host by itself, in __getstate__ for one, and no pickler then meets them.
    The garbage collector tracks every device array, and whatever holds one, but no number, string or NumPy array.
    """
    # Plain data ends within three levels. An instance of a class does not, as it refers to the class.
    parts = get_referents(obj)
    if len(parts) < _FEW and len(parts := get_referents(*parts)) < _FEW and not get_referents(*parts):
        return
    level, budget = [obj], _PARTS_LOOKED_AT
    seen: set[int] = set()
    while level:
        if _CONTAINERS.issuperset(map(type, level)) and sum(map(len, level)) <= budget:
            parts = get_referents(*level)
        else:
            holders = [part for part in level if _leads_further(part, seen)]
            parts = [*itertools.islice(itertools.chain.from_iterable(map(get_referents, holders)), budget)]
        budget = max(0, budget - len(parts))
        level = [*filter(is_tracked, parts)]


def _leads_further(part: Any, seen: set[int]) -> bool:
    kind = type(part)
    if id(part) in seen or issubclass(kind, (type, ModuleType, FunctionType)):
        return False
    seen.add(id(part))
    if kind in _CONTAINERS or not hasattr(kind, "__cuda_array_interface__"):
        return True
    # A class may offer the interface for only some of its objects. And without CuPy we could not wait.
    with contextlib.suppress(Exception):
        adapter_of(part).synchronize(part)
    return False


def _acting(action: Callable[[Adapter, Any], Any]) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        _actions[function.__code__] = action
        return function

    return register


@_acting
def stops(adapter: Adapter, array: Any) -> Any:
    """Decorates a function whose pickling is to end in HoldsDeviceArray at the first device array."""
    raise HoldsDeviceArray


@_acting
def converts(adapter: Adapter, array: Any) -> Any:
    """Decorates a function whose pickles are to hold the data of device arrays."""
    adapter.synchronize(array)
    ticket = _is_large(adapter, array) and _local.ticket_for and _local.ticket_for(adapter, array)
    return adapter.reduce_to(array, ticket) if ticket else adapter.reduce(array)


@_acting
def waits(adapter: Adapter, array: Any) -> None:
    """Decorates a function whose pickles are to be mpi4py's own, made once the GPU has filled their arrays."""
    adapter.synchronize(array)


def _is_large(adapter: Adapter, array: Any) -> bool:
    return array.nbytes >= _LARGE and adapter.blank(array) is not None


@_acting
def _counts(adapter: Adapter, array: Any) -> Any:
    _local.nbytes += array.nbytes
    _local.large_nbytes += array.nbytes * _is_large(adapter, array)
    return int, ()


def may_hold_device_arrays(obj: Any) -> bool:
    """False if an object that the garbage collector tracks surely holds no device array."""
    return bool(watched) and (type(obj) not in _CONTAINERS or any(map(is_tracked, get_referents(obj))))


@_counts
def size_with_device_arrays(obj: Any) -> tuple[int, int]:
    """About the length of the object's pickle, or 0 if it holds no device data, and how much of that is in arrays that
    a ticket could stand for. Copies none."""
    _local.nbytes = _local.large_nbytes = 0
    rest = len(MPI.pickle.dumps(obj))
    return _local.nbytes and _local.nbytes + rest, _local.large_nbytes


@converts
def dumps(obj: Any, ticket_for: TicketFor | None = None) -> bytes:
    """The object's pickle, with the data of its device arrays, or for a large one with its ticket, if it gets one."""
    before, _local.ticket_for = _local.ticket_for, ticket_for
    try:
        return MPI.pickle.dumps(obj)
    finally:
        _local.ticket_for = before
