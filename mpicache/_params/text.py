"""Reading and writing the text files of parameters and statistics, which a person may have edited."""

import contextlib
import json
import os
import stat
import threading
from pathlib import Path

UNDECODED = "\ufffd"
"""Stands for bytes that are not valid in the file's encoding."""


class Unreadable(Exception):
    """A file cannot be read, or is not what it should be. The message is the cause, without the path."""


def read(path: Path, max_mib: int) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with any line endings turned into line feeds."""
    try:
        found = path.stat()
        # Opening a pipe, or reading a terminal, could wait for ever.
        if not (stat.S_ISREG(found.st_mode) or os.path.samestat(found, os.stat(os.devnull))):
            raise Unreadable("it is a folder" if stat.S_ISDIR(found.st_mode) else "it is not a regular file")
        with path.open("rb") as file:
            data = file.read((max_mib << 20) + 1)
    except OSError as error:
        raise Unreadable(error.strerror) from None
    if len(data) > max_mib << 20:
        raise Unreadable(f"it is too large, at over {max_mib} MiB")
    return data.decode(json.detect_encoding(data), errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, content: str) -> None:
    """Replace a file in one step, so that no reader sees half of it."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        draft.write_text(content)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
