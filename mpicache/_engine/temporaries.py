"""Contiguous copies of strided views, for the collectives that cannot take a view by its datatype."""

import sys
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from mpi4py import MPI

from .. import _device
from .._calls import kinds
from .._calls.adapters import Extent, Wrapper
from .._calls.arguments import peer_count
from .._calls.arrays import array_of
from .._calls.kinds import PERSISTENT, STREAM_ORDERED, Kind, Method, Pattern
from .._calls.strided import layouts
from .._calls.strided.spec import Origin, Strided
from .._device import host
from .._device.strides import MAX_AXES, Layout, StridedCopy
from .._diagnostics.counters import count_fallback
from .._memory import leases
from .engine import Engine
from .persistent import Restartable
from .polling import PolledTask
from .task import Task

_SPECS = (list, tuple)
_NAMES = {"buf": 0, "sendbuf": 0, "recvbuf": 1}
_IN_BLOCKS = (
    (Pattern.SCATTER, Pattern.ALLTOALL, Pattern.REDUCE_SCATTER),
    (Pattern.GATHER, Pattern.ALLGATHER, Pattern.ALLTOALL),
)
"""The patterns whose send buffer has a block for each rank, and those whose receive buffer has."""
_BLOCKS = "the call waits for the GPU, to copy a strided view"


class Temporary(Wrapper):
    """A view's items as a contiguous array. Its memory is allocated and filled when a call first inspects it, so a
    buffer that this rank ignores costs nothing, and the other ranks hear of a failure as of any bad argument."""

    def __init__(self, engine: Engine, method: Method, origin: Origin, why: str, fills: bool) -> None:
        self._local, self._method, self._origin, self._why, self._fills = engine.local, method, origin, why, fills
        self._items, self._device = origin.items, origin.place
        self._address, self._is_written = 0, False
        self._memory: object = None
        self.view, self.nbytes, self.dtype = origin.view, origin.nbytes, np.dtype(f"V{origin.items.item.size}")

    def inspect(self, writable: bool) -> Extent:
        address, _, code, device, stream = self._origin.inspect(writable)
        if self._items.is_contiguous:
            return address, self.nbytes, code, device, stream
        self._is_written |= writable
        if not self._address:
            self._allocate()
            if self._fills:
                whole_device = self._local.settings.sync_device or self._method.form is STREAM_ORDERED
                self.fill(None if whole_device else stream)
        return self._address, self.nbytes, code, device, stream

    def fill(self, stream: int | None = None) -> None:
        """Copy the view, after the work on the program's `stream`, or on all of them."""
        if self._address:
            self._device.wait(stream)
            self._copy(to_view=False)

    def deliver(self) -> None:
        """After a call that has ended well, copy what it received to the view."""
        if not self._address:
            return
        count_fallback(self._method.label, "strided", f"a view is copied, as {self._why}", trouble=False)
        if self._method.form is STREAM_ORDERED and not self._device.is_host:
            count_fallback(self._method.label, "stream", _BLOCKS, trouble=False)
            self._device.wait(None)
        if self._is_written:
            self._copy(to_view=True)

    def _allocate(self) -> None:
        device = self._device
        if device.is_host:
            self._memory = memory = np.empty(self.nbytes, np.uint8)
            self._address = memory.ctypes.data
        else:
            # To the ranks that map it, it is an array of the program's, which may be freed at any time.
            lease = leases.block(self._local.pools.of(device.memory), self.nbytes, None)
            self._memory, self._address = _device.frontend().pointer(device, lease, self.nbytes), lease[0]

    def _copy(self, to_view: bool) -> None:
        address, run, axes = self._items.layout.moved(self._origin.address)
        if self._device.is_host:
            # NumPy is quickest with whole words.
            word = np.dtype(f"u{run}" if run in (1, 2, 4, 8) else f"V{self._items.item.size}")
            shape, strides = zip(*axes[::-1], (run // word.itemsize, word.itemsize), strict=True)
            packed = host.view(self._address, self.nbytes, word).reshape(shape)
            arrays = packed, host.strided(address, shape, strides, word)
            arrays[to_view][...] = arrays[not to_view]
            return
        inner, copies = Layout(0, run, axes[:MAX_AXES]), []
        for number, start in enumerate(layouts.starts(Layout(address, run, axes[MAX_AXES:]))):
            ends = Layout(self._address + number * inner.nbytes, inner.nbytes), inner.moved(start)
            copies.append(StridedCopy(ends[to_view], ends[not to_view], inner.nbytes))
        self._device.stream.copy_strided(copies)
        self._device.stream.synchronize()


def any_view(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether a collective's arguments have a spec from `strided`."""
    for each in (*arguments, *keywords.values()) if keywords else arguments:
        if type(each) is Strided or (type(each) in _SPECS and each and type(each[0]) is Strided):
            return True
    return False


def why_copied(specs: Sequence[Any]) -> str | None:
    """Why a view among a call's substituted arguments is copied, if one is."""
    arrays = (each for each in map(array_of, specs) if isinstance(each, Temporary))
    return next((each._why for each in arrays if not each._items.is_contiguous), None)


def substitute(
    engine: Engine, method: Method, arguments: tuple[Any, ...], keywords: dict[str, Any], fills: bool = True
) -> tuple[tuple[Any, ...], dict[str, Any], list[Temporary]]:
    """A collective's arguments with temporaries for the views that need one, and those temporaries."""
    kind, made = method.kind, []
    sendbuf = arguments[0] if arguments else keywords.get("sendbuf")
    # Other calls may leave some of a receive buffer as it is, and all of the temporary goes back to the view.
    overwrites = kind.reduces and kind is not kinds.EXSCAN and not (sendbuf is None or sendbuf is MPI.IN_PLACE)

    def replaced(spec: Any, side: int) -> Any:
        is_bare = type(spec) is Strided
        if side > 1 or not (is_bare or (type(spec) in _SPECS and spec and type(spec[0]) is Strided)):
            return spec
        origin = (spec if is_bare else spec[0]).origin
        if not (why := _why_copied(engine, kind, origin, side) if is_bare else "it has counts or a datatype"):
            return spec
        is_read = not (side and is_bare and overwrites)
        made.append(Temporary(engine, method, origin, why, fills and is_read and method.form is not PERSISTENT))
        return made[-1] if is_bare else [made[-1], *spec[1:]]

    return (
        tuple(replaced(spec, side) for side, spec in enumerate(arguments)),
        {name: replaced(spec, _NAMES.get(name, 2)) for name, spec in keywords.items()},
        made,
    )


def _why_copied(engine: Engine, kind: Kind, origin: Origin, side: int) -> str | None:
    """Why a view that is a whole send buffer (`side` 0) or receive buffer (1) needs a temporary, if it does."""
    items, in_blocks = origin.items, kind.pattern in _IN_BLOCKS[side]
    if in_blocks and kind.counted and not kind.reduces:
        return "it has counts or a datatype"
    if items.is_contiguous:
        return None
    if kind.reduces:
        return "reductions work on contiguous arrays"
    if origin.place.is_host or (engine.planner and not engine.planner.context.one_node):
        return "only the GPUs of one node copy from stride to stride"
    blocks = _block_count(engine.comm, kind, side) if in_blocks else 1
    if len(items.layout.axes) + (blocks > 1) > MAX_AXES:
        return "it has too many axes for the kernel"
    return None if items.block(blocks) else "its blocks do not lie at one positive stride"


def _block_count(comm: MPI.Comm, kind: Kind, side: int) -> int:
    return len(cast(MPI.Topocomm, comm).inoutedges[not side]) if kind.neighbors else peer_count(comm)


def deliver(temporaries: Sequence[Temporary]) -> None:
    for temporary in temporaries:
        temporary.deliver()


def delivering(work: MPI.Request | Task, temporaries: Sequence[Temporary], keep: object) -> Task:
    """A task that ends when a nonblocking call has, and its result is in the views."""
    requests, ready = ([work], []) if isinstance(work, MPI.Request) else ([], [_End(work)])
    return PolledTask(requests, lambda _: deliver(temporaries), ready=ready).watch(keep)


class _End:
    """The end of a task that nobody else waits for, as an event. It raises the task's error."""

    def __init__(self, task: Task) -> None:
        self._task = task

    @property
    def done(self) -> bool:
        if is_done := self._task.done or self._task.test():
            self.synchronize()
        return is_done

    def synchronize(self) -> None:
        task = self._task
        task.wait()
        error, task.error = task.error, None
        # At shutdown the library's last callback would fail.
        if not sys.is_finalizing():
            MPI.Request(task.request).Free()
        if error is not None:
            raise error


class Restarted:
    """A persistent collective on temporaries, which each run fills and delivers."""

    runs_tasks = True

    def __init__(self, source: MPI.Prequest | Restartable, temporaries: Sequence[Temporary]) -> None:
        self._source, self._temporaries = source, temporaries
        self.is_recorded = not isinstance(source, MPI.Prequest) and source.is_recorded

    def start(self, keep: Sequence[object]) -> Task:
        for temporary in self._temporaries:
            temporary.fill()
        if isinstance(source := self._source, MPI.Prequest):
            source.Start()
            return delivering(source, self._temporaries, keep)
        return delivering(source.start(keep), self._temporaries, keep)

    def free(self) -> None:
        self._source.free()
