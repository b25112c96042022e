"""Device arrays inside pickled objects.

Looking through an object for them would cost more than sending a small one does. So their types are entered in
copyreg's table, and pickle comes here when it meets one. What happens then depends on the function that asked for
the pickle; for any that is not ours, it is what would have happened anyway.
"""

import copyreg
import functools
import gc
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from mpi4py import MPI

from .. import _accelerator
from .arrays import on_device

_F = TypeVar("_F", bound=Callable[..., Any])
_CONTAINERS = frozenset({list, tuple, dict, set})
_PICKLERS = ("pickle", "dill", "cloudpickle")


class HoldsDeviceArray(BaseException):
    """Not an Exception, so that no __reduce__ of the user's swallows it."""


class _Library(NamedTuple):
    module: str
    name: str
    reduce: Callable[[Any], Any]
    """To host data, from which an array is made on the receiver's current GPU."""


def _cupy(array: Any) -> Any:
    # A CuPy array does not record which stream fills it.
    with array.device:
        array.device.synchronize()
        return array.__reduce__()


def _torch(tensor: Any) -> Any:
    sys.modules["torch"].cuda.synchronize(tensor.device)
    return _tensor_on_own_gpu, (tensor.detach().cpu(), tensor.requires_grad)


def _tensor_on_own_gpu(tensor: Any, requires_grad: bool) -> Any:
    """PyTorch's own pickle names the sender's GPU."""
    return tensor.cuda().requires_grad_(requires_grad)


def _numba(array: Any) -> Any:
    _accelerator.locate(array.__cuda_array_interface__["data"][0], pinned_too=True).wait(None)
    return _numba_array, (array.copy_to_host(),)


def _numba_array(values: Any) -> Any:
    from numba import cuda

    return cuda.to_device(values)


LIBRARIES = [
    _Library("cupy", "ndarray", _cupy),
    _Library("torch", "Tensor", _torch),
    _Library("numba.cuda.cudadrv.devicearray", "DeviceNDArray", _numba),
    _Library("jax._src.array", "ArrayImpl", lambda array: array.__reduce__()),
]
_watched: set[type] = set()
_actions: dict[CodeType, Callable[[_Library, Any], Any]] = {}
_measuring = threading.local()


def watch_libraries() -> int:
    """Enter the types of those that have been imported. Returns len(sys.modules): call again when that changes."""
    count = len(sys.modules)
    for library in LIBRARIES:
        kind = getattr(sys.modules.get(library.module), library.name, None)
        if isinstance(kind, type) and kind not in _watched:
            usual = copyreg.dispatch_table.get(kind, lambda array: array.__reduce_ex__(4))
            copyreg.pickle(kind, functools.partial(_reduce, library, usual))
            _watched.add(kind)
    return count


def _reduce(library: _Library, usual: Callable[[Any], Any], array: Any) -> Any:
    frame: FrameType | None = sys._getframe().f_back
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PICKLERS:
        frame = frame.f_back
    action = _actions.get(frame.f_code) if frame else None
    return action(library, array) if action and on_device(array) else usual(array)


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
    return library.reduce(array)


@_acting
def _counts(library: _Library, array: Any) -> Any:
    _measuring.nbytes += array.nbytes
    return int, ()


def may_hold_device_arrays(obj: Any) -> bool:
    """For an object that the garbage collector tracks. It tracks every device array, but no number or NumPy array."""
    return bool(_watched) and (type(obj) not in _CONTAINERS or any(map(gc.is_tracked, gc.get_referents(obj))))


@_counts
def size_with_device_arrays(obj: Any) -> int:
    """About the length of the object's pickle, or 0 if it holds no device data. Copies none."""
    _measuring.nbytes = 0
    rest = len(MPI.pickle.dumps(obj))
    return int(_measuring.nbytes and _measuring.nbytes + rest)


@converts
def dumps(obj: Any) -> bytes:
    return MPI.pickle.dumps(obj)
