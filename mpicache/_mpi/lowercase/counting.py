"""Counting a lowercase call that sends device arrays, and what it tells the hook that times it."""

import contextlib
import threading
from collections.abc import Iterator

from ..._diagnostics.counters import count_call


class _Thread(threading.local):
    """What a thread's latest lowercase call has done."""

    is_relaying = False
    """The call is a part of another, which has been counted."""
    sent: dict[str, int] | None = None
    """The bytes that it has sent on each transport."""
    arrived_by: str | None = None
    """The transport of the arrays that it has received beside a pickle."""


thread = _Thread()


def begin() -> dict[str, int]:
    """Before a timed call. Returns its `sent`."""
    thread.sent, thread.arrived_by = {}, None
    return thread.sent


def count(method: str, sent: dict[str, int]) -> None:
    """Count a call once on each transport in `sent`, however many objects it has."""
    if thread.is_relaying:
        return
    for transport, nbytes in sent.items():
        count_call(method, transport, nbytes)
    if thread.sent is not None:
        thread.sent.update(sent)


@contextlib.contextmanager
def relaying() -> Iterator[None]:
    thread.is_relaying = True
    try:
        yield
    finally:
        thread.is_relaying = False
