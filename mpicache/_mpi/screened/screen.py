"""Screens: stand-ins for mpi4py's functions on buffers, which give host data to the original and the rest to us."""

import functools
import inspect
import sys
from collections.abc import Callable, Sized
from typing import Any

from ..._calls import likely_size, on_device
from ..._calls.buffer import ForLibrary
from ..._core import native as core
from ..._diagnostics.counters import Tally
from ..._errors import UnsupportedError
from ..._runtime.patching import patch
from ..finalizers import any_on_gpu, names_are_gone, restorers

Function = Callable[..., Any]
signature_of = functools.cache(inspect.signature)

_BUFFERS = frozenset("buf sendbuf recvbuf inbuf outbuf inoutbuf origin compare result memory flag data value".split())  # noqa: SIM905


def screen(owner: Any, name: str, serve: Function, counter: Tally | None = None, pending: Sized = ()) -> None:
    """Have `serve` called in place of one of mpi4py's functions if a buffer is a device array, or `pending` is not
    empty. It gets the original, then the arguments. `counter` counts the other calls."""

    def replace(native: Any) -> Any:
        if inspect.ismethod(native):
            return classmethod(_screened(native.__func__, serve, counter, pending))
        return _screened(native, serve, counter, pending)

    patch(owner, replace, name)


def _screened(native: Function, serve: Function, counter: Tally | None, pending: Sized) -> Any:
    places = [(at, name) for at, name in enumerate(signature_of(native).parameters) if name in _BUFFERS]
    # A finalizer may run when this module's names are gone.
    is_finalizing, is_gone, restore = sys.is_finalizing, names_are_gone, restorers
    on_gpu, refusal = any_on_gpu, UnsupportedError

    @functools.wraps(native)
    def function(*arguments: Any, **keywords: Any) -> Any:
        if is_finalizing() and is_gone():
            if on_gpu((*arguments, *keywords.values())):
                raise refusal("Python has shut down too far for a call on a device array: make it from atexit")
            return native(*arguments, **keywords)
        if is_finalizing() and restore:
            restore[0]()
        specs = [arguments[at] if at < len(arguments) else keywords.get(name) for at, name in places]
        if pending or any(type(spec) is not ForLibrary and on_device(spec) for spec in specs):
            return serve(native, *arguments, **keywords)
        result = native(*arguments, **keywords)
        if counter:
            counter.count += 1
            counter.bytes += likely_size(specs[0]) or 0
        return result

    if not core:
        return function
    return functools.wraps(native)(core.screen(core.Screen(native, function, places, counter, pending, ForLibrary)))
