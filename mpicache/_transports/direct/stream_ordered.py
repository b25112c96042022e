"""Stream-ordered calls on one node: `direct`, with the ranks' streams ordered by interprocess events.

A rank records `ready` before the exchange that starts a call. An executor queues a wait for every other rank's, then
its kernel, then records `done`. After a barrier every rank queues a wait for the executors'. So each wait is for work
that has been queued already, and no cycle of waits can form.

A process has one pair of events for each GPU. Both are recorded on its one stream, so a record by another thread's
call stands for the earlier ones too.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

from ..._calls.call import Call
from ..._control.plane import Attempt
from ..._device import Device
from ..._device.base import IpcEvent
from ..._errors import error_text
from ..._runtime.shutdown import Step, at_exit
from .. import direct, pack, peer_info
from ..context import Context, Unavailable
from ..peer_info import PeerInfo, executors_of


class _Signals(NamedTuple):
    ready: IpcEvent
    done: IpcEvent


_known: dict[Device, _Signals | str] = {}


def _signals(device: Device) -> _Signals | str:
    """Or why there are none."""
    if device not in _known:
        try:
            made: _Signals | str = _Signals(device.ipc_event(), device.ipc_event())
        except Exception as error:
            made = error_text(error)
        _known.setdefault(device, made)
    return _known[device]


@functools.cache
def _drain_at_exit(device: Device) -> None:
    """Peers' kernels may still be using this process's memory."""

    def drain() -> None:
        with contextlib.suppress(RuntimeError):
            device.stream.synchronize()

    at_exit(Step.STREAMS, drain)


def announce(context: Context, device: Device) -> None:
    """Before the exchange."""
    _drain_at_exit(device)
    if context.one_node and not isinstance(signals := _signals(device), str):
        signals.ready.record()


def prepare_direct(context: Context, call: Call, offers: list[PeerInfo]) -> Callable[[Call], None]:
    """Collective."""
    team, stream, executors = context.team, call.device.stream, executors_of(offers)
    signals = _signals(call.device)
    if problem := team.agree(signals if isinstance(signals, str) else None):
        raise Unavailable(problem)
    assert not isinstance(signals, str)
    handles = team.share((signals.ready.handle, signals.done.handle))
    before, after = [], []
    with Attempt() as attempt:
        for rank, (ready, done) in enumerate(handles):
            if rank != team.rank and team.rank in executors:
                before.append(stream.follower(ready))
            if rank != team.rank and rank in executors:
                after.append(stream.follower(done))
    if problem := team.agree(attempt.problem):
        raise Unavailable(problem)
    kernels = direct.kernels_for(context, call, offers)
    work = [*before, *kernels, signals.done.record] if team.rank in executors else []

    def run(_: Call) -> None:
        # The second barrier keeps an executor's next call from recording `done` before all have queued this wait.
        team.perform(work)
        team.perform(after)

    return run


def prepare_shared(context: Context) -> Callable[[Call], None]:
    """For arrays that cannot be exported: the same, on scratch."""
    links = context.links

    def inner(call: Call) -> None:
        announce(context, call.device)
        # Marked, as the block may come to be a user's array, whose call has a plan of another kind.
        key, run = links.look_up(b"\2" + peer_info.fingerprint(call, context.team.rank, for_library=False)[1:])
        if run is None:
            offers = peer_info.gather(context, call, export=True)
            if reason := next((each.not_exported for each in offers if each.not_exported), None):
                raise Unavailable(reason)
            links.remember(key, run := prepare_direct(context, call, offers))
        run(call)

    return functools.partial(pack.run, context, pack.Needs("shared", widen=False, mapper=links), inner)
