"""Stream-ordered calls on one node: `direct`, on the program's own streams, which follow each other by flags.

Each rank queues a signal that its arrays are ready. An executor queues waits for those, its kernels, and a signal that
it is done, for which the others queue a wait. An exchange lies between a signal and its waits. So outside a graph every
wait is for work that has been queued already, and no cycle of waits can form. _core/streams.pxi does the same by the
records of a ring.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence

from ..._calls.on_stream import OnStream
from ..._control import abort
from ..._control.plane import Attempt, ControlPlane
from ..._device import Device, flags
from ..._device.base import Launch, MemoryOp
from ..._memory import graphs
from ..._runtime.shutdown import Step, at_exit
from ..base import Unavailable
from ..context import Context

Mark = int | dict[int, int]
"""What other ranks need in order to wait for a signal: a ticket, or in a graph a word for each of them."""


@functools.cache
def own_page(device: Device) -> int:
    """Where a GPU reaches this process's flags. Raises if its streams cannot use them."""
    page = flags.own().page_on(device, flags.own().handle)
    _set_ticket(OnStream(device, device.stream), page)
    at_exit(Step.STREAMS, functools.partial(_drain, device))
    return page


def signal(on: OnStream, waiters: Iterable[int]) -> Mark:
    """Queue a signal, for which each of these ranks may queue one wait."""
    page = own_page(on.device)
    if on.graph is None:
        return _set_ticket(on, page)
    ranks = list(waiters)
    words = on.graph.words(len(ranks))
    on.stream.operate([flags.set_word(page, word) for word in words])
    return dict(zip(ranks, words, strict=True))


def wait(on: OnStream, rank: int, signals: Iterable[tuple[int, Mark]]) -> None:
    """Queue this `rank`'s waits for the signals of others, each with the address of its sender's page."""
    ops: list[MemoryOp] = []
    for page, mark in signals:
        ops += [flags.await_ticket(page, mark)] if isinstance(mark, int) else flags.consume_word(page, mark[rank])
    on.stream.operate(ops)


def prepare(context: Context, device: Device | None, launches: Sequence[Launch]) -> Callable[[OnStream], None]:
    """Collective. The function that queues all ranks' `launches`. A rank that has no arrays gives no `device`."""
    control, handle = context.control, b""
    with Attempt() as attempt:
        handle = flags.own().handle
    handles, has_arrays, executes = zip(*control.allgather_objects((handle, bool(device), bool(launches))), strict=True)
    pages: list[int] = []
    with attempt:
        if device and all(handles):
            own_page(device)
            pages = context.flag_pages[device] = [flags.own().page_on(device, each) for each in handles]
    if problem := control.first_error(attempt.error):
        raise Unavailable(problem)
    others = [rank for rank in range(control.size) if rank != control.rank and device]
    clients, executors = ([rank for rank in others if column[rank]] for column in (has_arrays, executes))

    def run(on: OnStream) -> None:
        ready = _tell(control, lambda: device and signal(on, executors))

        def execute() -> Mark:
            wait(on, control.rank, [(pages[rank], ready[rank]) for rank in clients])
            for launch in launches:
                launch(on.stream)
            return signal(on, clients)

        done = _tell(control, execute if launches else bool)
        if executors:
            wait(on, control.rank, [(pages[rank], done[rank]) for rank in executors])

    return run


def _tell(control: ControlPlane, queue: Callable[[], object]) -> Sequence[Mark]:
    """Collective. The marks that the ranks' work gives. If any fails, all raise."""
    mark = None
    with Attempt() as attempt:
        mark = queue()
    marks, failures = zip(*control.allgather_objects((mark, attempt.error is not None)), strict=True)
    if any(failures):
        control.barrier(attempt.error)
    return marks


def _set_ticket(on: OnStream, page: int) -> int:
    ticket = flags.own().take()
    try:
        on.stream.operate([flags.set_ticket(page, ticket)])
    except BaseException:
        flags.own().cancel(ticket)
        raise
    return ticket


def _drain(device: Device) -> None:
    """Wait for the GPU at exit, as peers' kernels may still be using this process's memory."""
    # A replay may be waiting for a rank that waits for this one, and freeing any array would wait for that replay.
    if graphs.live:
        abort.now_if_failing()
    with contextlib.suppress(RuntimeError):
        device.wait(None)
