"""Holding a signal's Python handler back until the call that it interrupts has returned, as happens with mpi4py.

A handler that raised in the middle of a call would leave the ranks out of step, or a message half delivered. Calls pay
nothing for this: the handlers are wrapped, and once one is held, a profile function looks out for the call's end.
Another signal may interrupt this module at any call or loop, so its state changes only in lines that have neither.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import ctypes
import functools
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._control.monitor import Monitor
from .._core import native
from .._engine.channels import Channels
from .._engine.polling import PolledTask
from .._engine.progress import QueuedTask
from .._engine.task import CALLBACKS
from .._runtime.frames import is_in_package, is_ours
from .._runtime.shutdown import Step, at_exit
from .lowercase import objects

_PATIENCE = 3.0  # Seconds. After that a handler runs all the same, so that Ctrl-C ends a call that is stuck.
_WAITS = (Monitor._wait_long.__code__, QueuedTask.wait.__code__, PolledTask.wait.__code__, Channels.wait.__code__)
"""Where it may. A call that has come back from the library is about to end, however late that is."""
_SIGACTION_SIZE = 256  # At least that of the C library's struct.

_Function = Callable[[int, FrameType | None], object]
_set_handler, _get_handler = _signal.signal, _signal.getsignal
_in_compiled_call: Callable[[], bool] = native.in_call if native else bool
_held: dict[int, _Function] = {}
_deadline = 0.0
_delivered = _thread.allocate_lock()
_reminders: dict[int, bool] = {}


class _Handler:
    """A signal handler that stands in for one of the program's, which never sees it."""

    def __init__(self, function: _Function) -> None:
        self.function = function

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not _reminders.pop(number, False):
            # A profiler of the program's could not be put back afterwards.
            if sys.getprofile() in (None, _look) and (_held or _interrupts_us(frame)):
                _hold(number, self.function)
            else:
                self.function(number, frame)
        if _held and time.monotonic() >= _deadline and frame and (frame.f_code in _WAITS or not is_ours(frame)):
            _deliver(frame)


def _hold(number: int, function: _Function) -> None:
    global _deadline, _delivered
    deadline, delivered = time.monotonic() + _PATIENCE, _thread.allocate_lock()
    delivered.acquire()
    first, _held[number] = not _held, function
    if first:
        _deadline, _delivered = deadline, delivered
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(_remind, (delivered, _thread.get_ident(), number))
    sys.setprofile(_look)
    if _in_compiled_call():
        native.deliver_on_return(_deliver)


def _remind(delivered: _thread.LockType, main_thread: int, number: int) -> None:
    """A call that is blocked gives the profile function nothing to see, so the signal is sent again."""
    if not delivered.acquire(timeout=_PATIENCE):
        _reminders[number] = True
        _signal.pthread_kill(main_thread, number)


def _interrupts_us(frame: FrameType | None) -> bool:
    """Whether a signal came in a call of ours. A handler, and a __getstate__ under a lowercase call, do not count."""
    if _in_compiled_call():
        return True
    inner = frame
    while frame and not is_ours(frame):
        frame = frame.f_back
    if frame is None or frame.f_globals is globals():
        # A second signal may come while this module is at work on one that has interrupted a call.
        return frame is inner and _outermost_call(frame) is not None
    return frame.f_globals is not vars(objects) or (inner is not None and is_in_package(inner))


def _outermost_call(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame:
        if is_ours(frame) and frame.f_globals is not globals():
            found = frame
        frame = frame.f_back
    return found


def _look(frame: FrameType, event: str, _: object) -> None:
    call = _outermost_call(frame)
    # One of the library's callbacks returns to the library, which would make an error code of the exception.
    ended = (call is None and frame.f_globals is not globals()) or (
        call is frame and event == "return" and frame.f_code not in CALLBACKS
    )
    if (ended and not _in_compiled_call()) or (frame.f_code in _WAITS and time.monotonic() >= _deadline):
        _deliver(frame)


def _deliver(frame: FrameType | None = None) -> None:
    global _held
    sys.setprofile(None)
    held, delivered, _held = _held, _delivered, {}
    if held:
        delivered.release()
    # All run, even if one raises.
    with contextlib.ExitStack() as stack:
        for number in sorted(held, reverse=True):
            stack.callback(held[number], number, frame or sys._getframe(1))


def _unwrapped(handler: object) -> object:
    return handler.function if type(handler) is _Handler else handler


@functools.wraps(_set_handler)
def _set(number: int, handler: Any, /) -> object:
    return _unwrapped(_set_handler(number, _Handler(handler) if callable(handler) else handler))


@functools.wraps(_get_handler)
def _get(number: int, /) -> object:
    return _unwrapped(_get_handler(number))


def install() -> None:
    _signal.signal, _signal.getsignal = _set, _get
    # A finalizer may ask when this module's names are gone.
    at_exit(Step.FINALIZERS, functools.partial(vars(_signal).update, signal=_set_handler, getsignal=_get_handler))
    sigaction, saved = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_SIZE)
    for number in _signal.valid_signals():
        # Only the main thread may set a handler. And C code may have put its own before Python's, which stays.
        if callable(handler := _get_handler(number)) and not sigaction(number, None, saved):
            with contextlib.suppress(ValueError):
                _set(number, handler)
                sigaction(number, saved, None)
