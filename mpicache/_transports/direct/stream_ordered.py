"""Stream-ordered calls on one node: `direct`, with the ranks' streams ordered by interprocess events.

A rank records `ready` before the exchange that starts a call. An executor queues a wait for every other rank's, then
its kernel, then records `done`. After a barrier every rank queues a wait for the executors'. So each wait is for work
that has been queued already, and no cycle of waits can form.

A process has one pair of events for each GPU. Both are recorded on its one stream, so a record by another thread's
call stands for the earlier ones too.
"""

import contextlib
import functools
from typing import NamedTuple

from ..._calls.call import Call
from ..._calls.peers import Peers
from ..._control.plane import Attempt
from ..._device import Device
from ..._device.base import IpcEvent
from ..._diagnostics.counters import count_fallback
from ..._errors import error_text
from ..._runtime.shutdown import Step, at_exit
from ..base import Run, Unavailable
from ..context import Context
from ..pipeline import perform
from . import kernels


class _Events(NamedTuple):
    """This process's interprocess events on one GPU."""

    ready: IpcEvent
    done: IpcEvent


_known: dict[Device, _Events | str] = {}


def _events(device: Device) -> _Events | str:
    """The events, or why there are none."""
    if device not in _known:
        try:
            made: _Events | str = _Events(device.ipc_event(), device.ipc_event())
        except Exception as error:
            made = error_text(error)
        _known.setdefault(device, made)
    return _known[device]


@functools.cache
def _drain_at_exit(device: Device) -> None:
    """Wait for the stream at exit, as peers' kernels may still be using this process's memory."""

    def drain() -> None:
        with contextlib.suppress(RuntimeError):
            device.stream.synchronize()

    at_exit(Step.STREAMS, drain)


def enter(context: Context, call: Call, device: Device, stream: int) -> None:
    """Make a call follow the work on the program's `stream`, which is on `device`."""
    if call.device is device:
        device.stream.follow(stream)
    else:
        device.wait(stream)
        for buffer in call.buffers:
            buffer.device.wait(None)
    if not call.device.is_host:
        announce(context, call.device)
        if call.device is not device:
            count_fallback(call.label, "stream", "the stream is on another GPU than the arrays", trouble=True)


def announce(context: Context, device: Device) -> None:
    """Record `ready`, before the exchange that starts a call."""
    _drain_at_exit(device)
    if context.one_node and not isinstance(events := _events(device), str):
        events.ready.record()


def prepare(context: Context, call: Call, peers: Peers) -> Run:
    """Collective."""
    control, stream, executors = context.control, call.device.stream, peers.executors
    events = _events(call.device)
    if problem := control.first_error(events if isinstance(events, str) else None):
        raise Unavailable(problem)
    assert not isinstance(events, str)
    handles = control.allgather_objects((events.ready.handle, events.done.handle))
    before, after = [], []
    with Attempt() as attempt:
        for rank, (ready, done) in enumerate(handles):
            if rank != control.rank and control.rank in executors:
                before.append(stream.follower(ready))
            if rank != control.rank and rank in executors:
                after.append(stream.follower(done))
    if problem := control.first_error(attempt.error):
        raise Unavailable(problem)
    launches = kernels.prepare(context, call, peers)
    work = [*before, *launches, events.done.record] if control.rank in executors else []

    def run(_: Call) -> None:
        # The second barrier keeps an executor's next call from recording `done` before all have queued this wait.
        perform(control, work)
        perform(control, after)

    return run
