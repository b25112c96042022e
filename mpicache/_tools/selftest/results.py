"""What a check is, and how it ended. Nothing here starts MPI."""

import enum
from typing import NamedTuple

from ..._errors import Error

HOST, GPU = "host", "GPU"
COLLECTIVES, MESSAGES, LINKS = "collectives", "messages", "links"
CHOSEN = "as chosen"
"""In place of a transport: none is forced."""
SLOTS, CHANNELS = "slots", "channels"
"""With the transports, these are the features that a setting can turn off."""


class SelftestError(Error):
    """The selftest cannot start."""


class Check(NamedTuple):
    """Some traffic, forced onto one transport."""

    transport: str
    traffic: str
    memory: str
    compiled: bool = False
    """Collectives agree through the slots, and messages take a channel. If not, MPI does both."""

    def __str__(self) -> str:
        if self.traffic == LINKS:
            return "links between GPUs"
        if self.transport == CHOSEN:
            return f"{self.memory} {self.traffic}, {CHOSEN}"
        ways = ("by MPI", "slots") if self.traffic == COLLECTIVES else ("no channel", "channel")
        return f"{self.transport}: {self.memory} {self.traffic}, {ways[self.compiled]}"


class Status(enum.Enum):
    """How a check ended."""

    PASSED = "ok"
    FAILED = "FAILED"
    NOT_APPLICABLE = "n/a"
    NOT_RUN = "not run"


class Result(NamedTuple):
    """The end of a check, which is the same on all ranks."""

    status: Status
    detail: str = ""


class Link(NamedTuple):
    """How messages went between the GPUs of two ranks."""

    ranks: tuple[int, int]
    kind: str
    rate: float
    """Bytes a second, one way."""
    nbytes: int
    """The size of the messages that were timed."""
