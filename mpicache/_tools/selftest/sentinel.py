"""The process beside rank 0 that prints the verdict. It does so even if that rank is stuck with the GIL, or has died.

It runs as a script, with the standard library alone. Each line of its input is a JSON list:

    ["expect", text]         what to print if the job is cut short from now on
    ["step", name, seconds]  what the job is doing, and how soon the next line is due
    ["finish", text]         what to print now, before it exits with status 0
"""

import contextlib
import json
import os
import select
import signal
import sys
import time

ENDING, STACK = "<how it ended>", "<where rank 0 was>"
"""The gaps in an expected text."""
STACK_SIGNAL = signal.SIGUSR2
"""On this, rank 0 writes its Python stack to the file that it shares with the sentinel."""
GRACE = 2.0
"""The seconds that the sentinel has to print, before rank 0 ends itself."""

_FRAMES = 8


def _watch(parent: int, stack_file: int) -> int:
    text, step, seconds, unread = "", "start-up", None, b""
    while select.select([0], [], [], seconds)[0]:
        if not (data := os.read(0, 1 << 16)):
            _print(text.replace(STACK, "").replace(ENDING, f"a rank crashed or was killed, in {step}"))
            return 1
        *lines, unread = (unread + data).split(b"\n")
        for line in lines:
            verb, *words = json.loads(line)
            if verb == "finish":
                _print(words[0])
                return 0
            if verb == "expect":
                (text,) = words
            else:
                step, seconds = words
    # A rank that comes back late now fails to write, and so cannot go on to a second verdict.
    os.close(0)
    _print(text.replace(STACK, _stack(parent, stack_file)).replace(ENDING, f"stuck for {seconds:g} s in {step}"))
    deadline = time.monotonic() + 2 * GRACE
    while os.getppid() == parent and time.monotonic() < deadline:
        time.sleep(0.05)
    _signal(parent, signal.SIGKILL)
    return 1


def _stack(parent: int, stack_file: int) -> str:
    _signal(parent, STACK_SIGNAL)
    time.sleep(GRACE / 8)
    frames = os.pread(stack_file, 1 << 16, 0).decode(errors="replace").splitlines()[1 : 1 + _FRAMES]
    return "\n".join(["\nRank 0 was here, innermost call first:", *frames, ""]) if frames else ""


def _signal(parent: int, number: int) -> None:
    # Once it has gone, its number may be another process's.
    if os.getppid() == parent:
        with contextlib.suppress(ProcessLookupError):
            os.kill(parent, number)


def _print(text: str) -> None:
    with contextlib.suppress(BrokenPipeError), open(1, "w", errors="backslashreplace", closefd=False) as output:
        output.write(text and f"{text}\n")


if __name__ == "__main__":
    # A launcher that ends the job may signal all of its processes.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(_watch(*map(int, sys.argv[1:])))
