"""MPI.Win with device arrays as origin and result buffers. Their bounce buffers last until a call completes them."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from ... import _device
from ..._calls import Buffer, describe, elements, on_device
from ..._calls.arguments import checked_op
from ..._calls.arrays import array_of, inspect
from ..._diagnostics.counters import count_call, tally
from ..._engine import producers
from ..._engine.polling import PolledTask
from ..._errors import UnsupportedError
from ..._runtime import threads
from ..._transports import library
from ..._transports.aware import detection
from ..._transports.bounce import BounceBuffer
from ..._transports.context import process_defaults
from .. import requests
from .screen import Function, screen, signature_of

_COPIES = ("Put", "Get", "Rput", "Rget")
_ATOMICS = ("Accumulate", "Get_accumulate", "Raccumulate", "Rget_accumulate", "Fetch_and_op", "Compare_and_swap")
_COMPLETING = (
    "Fence",
    "Complete",
    "Unlock",
    "Unlock_all",
    "Flush",
    "Flush_all",
    "Flush_local",
    "Flush_local_all",
    "Free",
)


class Operation:
    """The bounce buffers of one call, which the library has until the call is complete at its origin."""

    def __init__(self, window: int, rank: int) -> None:
        self.window, self.rank = window, rank
        self.bounces: list[BounceBuffer] = []
        self.arrays: list[object] = []
        self.result: tuple[BounceBuffer, int] | None = None
        """With the number of bytes that arrive in it."""
        self.lock = threading.Lock()

    def close(self) -> None:
        """With the lock, or before any other thread knows of it."""
        _pending.pop(self, None)
        bounces, self.bounces, self.result = self.bounces, [], None
        for bounce in bounces:
            bounce.close()
        self.arrays = []


_pending: dict[Operation, None] = {}
"""In the order of their calls."""


def _finish(operations: Sequence[Operation]) -> None:
    """Deliver the results of complete operations, with one wait for each GPU. A request and a flush may both come
    here for one, and the second must neither write again nor return before the first has."""
    for operation in operations:
        operation.lock.acquire()
    uploading: dict[object, BounceBuffer] = {}
    try:
        for bounce, nbytes in filter(None, (operation.result for operation in operations)):
            uploading[bounce.device] = bounce
            bounce.upload(nbytes)
    finally:
        try:
            for bounce in uploading.values():
                bounce.synchronize()
            for operation in operations:
                operation.close()
        finally:
            for operation in operations:
                operation.lock.release()


def _drop(operation: Operation) -> None:
    with operation.lock:
        operation.close()


def _communicate(name: str, native: Function, /, *arguments: Any, **keywords: Any) -> Any:
    signature = signature_of(native)
    given, label, local = signature.bind(*arguments, **keywords).arguments, f"Win.{name}", process_defaults()
    window, rank, gives_request = given.pop("self"), given["target_rank"], name.startswith("R")
    if rank == MPI.PROC_NULL:
        return native(window, **given)
    written = "result" if "result" in given else "origin" if name in ("Get", "Rget") else None
    has_target = "target" in signature.parameters
    keys = [
        key for key in ("origin", "compare", "result") if key in given and (on_device(given[key]) or not has_target)
    ]
    buffers = {key: describe(given[key], key == written) for key in keys}
    for buffer in buffers.values():
        producers.wait_for(buffer, None, local.settings.sync_device)
    if name in _ATOMICS and name != "Compare_and_swap":
        for buffer in buffers.values():
            library.check_own_arithmetic(label, buffer, checked_op(given.get("op", MPI.SUM)))
    nbytes = max(buffer.nbytes for buffer in buffers.values())
    needs_thread = gives_request and not threads.possible()
    # A library that has made a window over device memory takes that in these calls too.
    if _is_device_memory(window.Get_attr(MPI.WIN_BASE) or 0) or (needs_thread and detection.reports_support()):
        count_call(label, "aware", nbytes)
        return native(window, **given)
    if needs_thread:
        raise UnsupportedError(threads.why_not(f"{label} on a device array"))
    if not has_target:
        _spell_types_alike(*buffers.values())
    elif "origin" in buffers:
        given["target"] = _whole_target(given.get("target"), buffers["origin"])
    operation = Operation(window.handle, rank)
    try:
        for key, buffer in buffers.items():
            operation.arrays.append(array_of(given[key]))
            if buffer.device.is_host or not buffer.nbytes:
                given[key] = buffer.spec()
                continue
            # An op needs the datatypes of the items.
            operation.bounces.append(bounce := BounceBuffer(local, label, buffer, keep_layout=name in _ATOMICS))
            given[key] = bounce.host.spec()
            if key != written:
                bounce.download()
                bounce.synchronize()
            elif arriving := min(buffer.nbytes, _target_size(given)) if has_target else buffer.nbytes:
                operation.result = bounce, arriving
        request = native(window, **given)
    except BaseException:
        operation.close()
        raise
    _pending[operation] = None
    count_call(label, "staged", nbytes)
    if not gives_request:
        return None
    task = PolledTask([request], lambda _: _finish([operation]), functools.partial(_drop, operation))
    return requests.started(task.watch(None), None)


def _whole_target(target: Any, origin: Buffer) -> Any:
    """mpi4py takes what a target leaves out from the origin, whose bounce buffer may have another datatype."""
    whole = 0, origin.count, origin.element.datatype
    parts = () if target is None else target if isinstance(target, list | tuple) else (target,)
    return (*parts, *whole[len(parts) :])


def _spell_types_alike(first: Buffer, *others: Buffer) -> None:
    """mpi4py takes long and int64_t for different types, and array libraries differ in which they name."""
    for buffer in others:
        if buffer.element.dtype is not None and buffer.element.name == first.element.name:
            buffer.element = first.element


def _target_size(given: dict[str, Any]) -> int:
    target = given.get("target")
    if not (isinstance(target, list | tuple) and len(target) >= 3):
        target = _whole_target(target, describe(given["origin"], False))
    return int(target[1] * elements.of_datatype(target[2]).size)


def _complete(native: Function, self: MPI.Win, /, *arguments: Any, **keywords: Any) -> None:
    rank = None
    if native.__name__ in ("Unlock", "Flush", "Flush_local"):
        rank = arguments[0] if arguments else keywords.get("rank")
    # Before the call, which does not complete what another thread starts meanwhile.
    window = self.handle
    due = [each for each in _pending.copy() if each.window == window and rank in (None, each.rank)]
    native(self, *arguments, **keywords)
    _finish(due)


def _is_device_memory(address: int) -> bool:
    """Whether the host cannot touch it, as it can managed and pinned memory."""
    device = _device.locate(address) if address else _device.HOST
    return not (device.is_host or device.is_managed(address))


def _expose(native: Function, owner: Any, memory: Any, *arguments: Any, **keywords: Any) -> Any:
    if _is_device_memory(inspect(memory, True)[0]) and not detection.reports_support():
        raise UnsupportedError(
            f"Win.{native.__name__} cannot take device memory, as the MPI library has no CUDA support. Make the window "
            "over host memory, such as Win.Allocate's: Put, Get and the other calls on it take device arrays."
        )
    return native(owner, memory, *arguments, **keywords)


def install() -> None:
    for name in *_COPIES, *_ATOMICS:
        screen(MPI.Win, name, functools.partial(_communicate, name), tally(f"Win.{name}", "native"))
    for name in _COMPLETING:
        screen(MPI.Win, name, _complete, pending=_pending)
    for name in "Create", "Attach":
        screen(MPI.Win, name, _expose)
