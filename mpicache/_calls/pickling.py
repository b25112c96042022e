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
from typing import Any, NamedTuple, TypeVar

from mpi4py import MPI

from .arrays import is_instance, on_device, settled_home

_F = TypeVar("_F", bound=Callable[..., Any])
_CONTAINERS = frozenset({list, tuple, dict, set})
_PICKLERS = ("pickle", "dill", "cloudpickle")
_PARTS_LOOKED_AT = 1024
_FEW = 16  # They may all be one long list.


class HoldsDeviceArray(BaseException):
    """Not an Exception, so that no __reduce__ of the user's swallows it."""


class _Library(NamedTuple):
    module: str
    name: str
    reduce: Callable[[Any], Any]
    """To host data, from which an array is made on the receiver's current GPU."""
    takes: Callable[[Any], bool] = lambda _: True
    """Whether `reduce` is for this array. The library pickles the others itself."""


def _cupy(array: Any) -> Any:
    with array.device:
        return array.__reduce__()


def _is_dense_tensor(tensor: Any) -> bool:
    """A sparse one is pickled as dense ones."""
    torch = sys.modules["torch"]
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _torch(tensor: Any) -> Any:
    return _tensor_on_own_gpu, (tensor.detach().cpu(), tensor.requires_grad), vars(tensor) or None, None, None, _adopt


def _tensor_on_own_gpu(tensor: Any, requires_grad: bool) -> Any:
    """PyTorch's own pickle names the sender's GPU."""
    return tensor.cuda().requires_grad_(requires_grad)


def _adopt(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _numba_array(values: Any) -> Any:
    from numba import cuda

    return cuda.to_device(values)


LIBRARIES = [
    _Library("cupy", "ndarray", _cupy),
    _Library("torch", "Tensor", _torch, _is_dense_tensor),
    _Library("numba.cuda.cudadrv.devicearray", "DeviceNDArray", lambda array: (_numba_array, (array.copy_to_host(),))),
    _Library("jax._src.array", "ArrayImpl", lambda array: array.__reduce__()),
]
watched: set[type] = set()
_actions: dict[CodeType, Callable[[_Library, Any], Any]] = {}
_measuring = threading.local()


def watch_libraries() -> int:
    """Hook the types of those that have been imported. Returns len(sys.modules): call again when that changes."""
    count = len(sys.modules)
    for library in LIBRARIES:
        kind: Any = getattr(sys.modules.get(library.module), library.name, None)
        if isinstance(kind, type) and kind not in watched:
            watched.add(kind)
            kind.__reduce_ex__ = _hook(library, kind.__reduce_ex__)  # type: ignore[method-assign,assignment,arg-type]
    return count


def _hook(library: _Library, usual: Callable[[Any, int], Any]) -> Callable[[Any, int], Any]:
    @functools.wraps(usual)
    def reduce(array: Any, protocol: int) -> Any:
        frame: FrameType | None = sys._getframe().f_back
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PICKLERS:
            frame = frame.f_back
        if frame and frame.f_code in _actions and library.takes(array) and on_device(array):
            return _actions[frame.f_code](library, array)
        # Code of the user's is in between. It may be a pickler, or run after the object was sent, so we only wait.
        while frame and frame.f_code not in _actions:
            frame = frame.f_back
        if frame:
            _wait_for(array)
        return usual(array, protocol)

    return reduce


def _wait_for(array: Any) -> None:
    """For all work on its GPU, as an array does not record which stream fills it. JAX's do."""
    if is_instance(array, "cupy", "ndarray"):
        array.device.synchronize()
    elif is_instance(array, "torch", "Tensor"):
        if array.is_cuda:
            sys.modules["torch"].cuda.synchronize(array.device)
    elif not is_instance(array, "jax", "Array") and (interface := getattr(array, "__cuda_array_interface__", None)):
        settled_home(interface["data"][0] or 0, interface.get("stream"), pinned_too=True).wait(None)


def wait_for_arrays_in(obj: Any) -> None:
    """An object may copy its arrays to the host by itself, in __getstate__ for one, and no pickler then meets them.

    This looks at a thousand of its parts, level by level. The garbage collector tracks every device array, and
    whatever holds one, but no number, string or NumPy array.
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
        _wait_for(part)
    return False


def _acting(action: Callable[[_Library, Any], Any]) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        _actions[function.__code__] = action
        return function

    return register


@_acting
def stops(library: _Library, array: Any) -> Any:
    """Decorates a function whose pickling is to end in HoldsDeviceArray at the first device array."""
    raise HoldsDeviceArray


@_acting
def converts(library: _Library, array: Any) -> Any:
    """Decorates a function whose pickles are to hold the data of device arrays."""
    _wait_for(array)
    return library.reduce(array)


@_acting
def _counts(library: _Library, array: Any) -> Any:
    _measuring.nbytes += array.nbytes
    return int, ()


def may_hold_device_arrays(obj: Any) -> bool:
    """For an object that the garbage collector tracks."""
    return bool(watched) and (type(obj) not in _CONTAINERS or any(map(is_tracked, get_referents(obj))))


@_counts
def size_with_device_arrays(obj: Any) -> int:
    """About the length of the object's pickle, or 0 if it holds no device data. Copies none."""
    _measuring.nbytes = 0
    rest = len(MPI.pickle.dumps(obj))
    return int(_measuring.nbytes and _measuring.nbytes + rest)


@converts
def dumps(obj: Any) -> bytes:
    return MPI.pickle.dumps(obj)
