"""Waiting for the program's own GPU work on a call's arrays. A destination may still be in use too."""

import time
from collections.abc import Sequence

from .._calls.buffer import Buffer
from .._calls.call import Call
from .._calls.lists import ListCall
from .._control.monitor import Monitor
from .._device.base import Event
from .._diagnostics.counters import clocks

Ready = Sequence[Event] | None
"""Stands for the work that a call follows. None means all that has been queued by now."""


def wait_for(send: Buffer | None, recv: Buffer | None, whole_device: bool) -> None:
    if recv:
        recv.device.wait(None if whole_device else recv.stream)
    if send and not (recv and send.device is recv.device and (whole_device or send.stream == recv.stream)):
        send.device.wait(None if whole_device else send.stream)


def mark(send: Buffer | None, recv: Buffer | None, whole_device: bool) -> list[Event]:
    """For a call that runs later: events for the work that is not finished yet."""
    places = {(buffer.device, buffer.stream) for buffer in (send, recv) if buffer}
    return [event for device, stream in places if (event := device.mark(stream, whole_device))]


def wait(call: Call | ListCall, ready: Ready, whole_device: bool, monitor: Monitor) -> None:
    """The wait at the start of a collective, which the watchdog and the statistics tell from one for other ranks."""
    begun = clocks.running and time.perf_counter()
    monitor.on_gpu = True
    try:
        if ready is not None:
            for event in ready:
                event.synchronize()
        elif isinstance(call, Call):
            wait_for(call.send, call.recv, whole_device)
        else:
            for device in call.devices.values():
                device.wait(None)
    finally:
        monitor.on_gpu = False
    if begun:
        clocks.own_kernels += time.perf_counter() - begun
