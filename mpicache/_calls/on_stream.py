"""Where a stream-ordered call is queued."""

from typing import NamedTuple

from .._device import Device
from .._device.base import Stream
from .._errors import UnsupportedError
from .._memory.graphs import Graph


class OnStream(NamedTuple):
    """A stream and its GPU, and the graph into which it is being captured, if any."""

    device: Device
    stream: Stream
    graph: Graph | None = None


def words_for(on_stream: OnStream | None) -> str:
    """What the summary of a call says of it."""
    return ", captured into a graph" if on_stream and on_stream.graph else ""


def not_captured(label: str, reason: object) -> UnsupportedError:
    return UnsupportedError(f"{label} cannot be captured into a CUDA graph: {reason}")
