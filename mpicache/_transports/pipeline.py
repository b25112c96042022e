"""The segment pipeline, through which every transport passes a message that it does not move in one piece."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .._calls.call import Range
from .._control.plane import ControlPlane
from .._device.base import Event, Stream


class Piece(NamedTuple):
    """The part of one block that is in a segment."""

    offset: int
    """In the buffer."""
    packed: int
    """Its offset if the pieces of all blocks lie one after another."""
    nbytes: int


class Segment(NamedTuple):
    """The same range of bytes in every block of a message."""

    number: int
    position: int
    width: int

    def length(self, nbytes: int) -> int:
        """How much of a block of this size it covers."""
        return max(0, min(self.width, nbytes - self.position))

    def pieces(self, blocks: Sequence[Range]) -> list[Piece]:
        lengths = [self.length(nbytes) for _, nbytes in blocks]
        offsets = (offset + self.position for offset, _ in blocks)
        return list(map(Piece, offsets, itertools.accumulate(lengths, initial=0), lengths))


Step = Callable[[Segment], object]


class Pipeline:
    """Runs steps on one segment after another. A rank whose own work fails stays for the collective steps, and all
    ranks raise at the next barrier."""

    def __init__(self, control: ControlPlane, *streams: Stream) -> None:
        """The steps queue their work on the `streams`, which are idle when `run` ends, however it does."""
        self._control, self._streams = control, streams
        self._error: Exception | None = None

    def local(self, step: Step) -> Step:
        """Mark a step as this rank's own work. Any other is collective, and raises on all ranks or on none."""
        return functools.partial(self._attempt, step)

    def barrier(self, _: object = None) -> None:
        """A step that lets no rank go on before all have come this far."""
        self._control.barrier(self._error)

    def run(self, length: int, width: int, *stages: Sequence[Step]) -> None:
        """Collective. Each stage starts on a segment when the first stream has done the work that the stage before
        has queued for it. It runs one segment behind that stage, so that the stream is busy while the host is."""
        try:
            if 0 < length <= width:
                self._run_in_turn(Segment(0, 0, width), stages)
            else:
                self._overlap([Segment(at // width, at, width) for at in range(0, length, width)], stages)
        finally:
            for stream in self._streams:
                self._attempt(stream.synchronize)
        self._control.barrier(self._error)

    def _run_in_turn(self, segment: Segment, stages: Sequence[Sequence[Step]]) -> None:
        """A lone segment has nothing to overlap with, and so needs no events."""
        for steps in stages:
            if steps is not stages[0]:
                self._attempt(self._streams[0].synchronize)
            for step in steps:
                step(segment)

    def _overlap(self, segments: list[Segment], stages: Sequence[Sequence[Step]]) -> None:
        events: dict[int, Event | None] = {}
        for turn, (lag, steps) in itertools.product(range(len(segments) + len(stages) - 1), enumerate(stages)):
            if 0 <= (number := turn - lag) < len(segments):
                if (event := events.pop(number, None)) is not None:
                    self._attempt(event.synchronize)
                for step in steps:
                    step(segments[number])
                if steps is not stages[-1]:
                    events[number] = self._attempt(self._streams[0].record)

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            self._error = self._error or error


def perform(control: ControlPlane, steps: Iterable[Callable[[], object]], _: object = None) -> None:
    """Collective. This rank's part of a call in one piece, then the barrier. Bound to its steps, it is a `Run`."""
    try:
        for step in steps:
            step()
    except Exception as error:
        control.barrier(error)
    else:
        control.barrier()
