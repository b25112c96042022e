"""What captured calls hold for as long as their CUDA graph lives: mappings, scratch and flags."""

import threading
import time

from .. import _device
from .._device import Device, flags
from .._device.base import Event, Stream
from .._device.cuda.driver import beside_captures
from . import leases
from .cache import BucketCache
from .registration import RegistrationCache, before_closing_idle

_SWEEP_INTERVAL = 0.05

live: dict[int, "Graph"] = {}
"""By the number of its capture."""
_lock = threading.Lock()
_next_sweep = 0.0


class Graph:
    """A graph into which calls have been captured. Those run one after another, even on parallel branches, as the GPUs
    of two ranks could otherwise take them in different orders, and wait for each other."""

    def __init__(self, device: Device, stream: int) -> None:
        self._device, self.is_destroyed = device, device.watch_graph(stream)
        self._last: Event | None = None
        self._registrations: list[RegistrationCache] = []
        self._blocks: list[tuple[int, int, object]] = []
        self._words: list[int] = []

    def begin_call(self, stream: Stream) -> None:
        if self._last:
            stream.follow_event(self._last)

    def end_call(self, stream: Stream) -> None:
        self._last = stream.record()

    def keep(self, registrations: RegistrationCache) -> None:
        """Take a new registration cache over. Its lock keeps everyone else from closing its mappings."""
        registrations.lock.acquire()
        self._registrations.append(registrations)

    def scratch(self, cache: BucketCache, nbytes: int) -> int:
        """A block that the graph's calls share."""
        for address, size, _ in self._blocks:
            if size >= nbytes:
                return address
        # To the ranks that map it, it is an array of the program's, which may be freed at any time.
        lease = leases.block(cache, nbytes, None)
        self._blocks.append((lease[0], nbytes, _device.frontend().pointer(self._device, lease, nbytes)))
        return lease[0]

    def words(self, count: int) -> list[int]:
        self._words += (borrowed := flags.own().borrow(count))
        return borrowed

    def release(self) -> None:
        self._blocks.clear()
        if self._words:
            flags.own().give_back(self._words)
        for registrations in self._registrations:
            registrations.unmap_all()


def capturing(device: Device, stream: int) -> Graph | None:
    """The graph into which a stream of the program's is being captured, if any."""
    if not (number := device.capture_of(stream)):
        return None
    if number not in live:
        release_destroyed()
        live[number] = Graph(device, stream)
    return live[number]


def release_destroyed() -> None:
    # A thread that finds another one here has nothing to add.
    if live and _lock.acquire(blocking=False):
        try:
            for number in [number for number, graph in live.copy().items() if graph.is_destroyed()]:
                with beside_captures():
                    live.pop(number).release()
        finally:
            _lock.release()


def sweep() -> None:
    """`release_destroyed`, from time to time. CUDA tells of a graph's end on a thread that may not call it."""
    global _next_sweep
    if live and (now := time.monotonic()) >= _next_sweep:
        _next_sweep = now + _SWEEP_INTERVAL
        release_destroyed()


before_closing_idle.append(release_destroyed)
