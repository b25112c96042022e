"""The flight recorder: the last collectives that this process called."""

import itertools
import sys
from collections import deque
from typing import Any, TextIO

from .._runtime.log import launch_rank

Entry = list[Any]
"""The method, what is known of its arguments, the communicator's monitor, and the outcome, which is None until the call
ends. It is a bare list because a small call has time for no more. The arguments are a size, None, or anything whose
`str` describes the whole call."""
OUTCOME = 3
VERIFIED = "verified"
"""The outcome of a check that the call itself follows. A check has a fifth item, the file and line."""

_SHOWN = 16
ring: deque[Entry] = deque(maxlen=64)
note = ring.append


def text_of(entry: Entry) -> str:
    label, arguments, _, _, *origin = entry
    what = f"{label} of {arguments} bytes" if isinstance(arguments, int) else str(arguments or label)
    return " at ".join([what, *origin])


def last_calls() -> list[str]:
    """A line for each recorded call, the oldest first. Repeats share a line."""
    lines, checks = [], {}
    for entry in ring.copy():
        _, _, monitor, outcome, *_ = entry
        if outcome == VERIFIED:
            checks[monitor] = entry
        else:
            lines.append(f"{text_of(checks.pop(monitor, entry))} on {monitor.name}: {outcome or 'not ended'}")
    runs = [(line, len(list(repeats))) for line, repeats in itertools.groupby(lines)]
    return [line + f" ({count} times)" * (count > 1) for line, count in runs[-_SHOWN:]]


def listing() -> str:
    return "\n  ".join(["The last collectives here, the oldest first:", *(last_calls() or ["none"])])


def print_last_calls(file: TextIO | None = None) -> None:
    """Print this rank's last collectives, with how each ended, to `file` or to standard error."""
    print(f"mpicache[{launch_rank()}]: {listing()}\n", end="", file=file or sys.stderr, flush=True)
