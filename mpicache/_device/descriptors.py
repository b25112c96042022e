"""Handing file descriptors to other processes of the same user, with SCM_RIGHTS.

The socket is in the abstract namespace, so nothing is left behind. Such a socket has no permissions: each end checks
the other's user.
"""

import contextlib
import functools
import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator

from .._errors import error_text

Source = Callable[[], Iterator[tuple[int, int]]]
"""Yields descriptors, each with a number that travels beside it. They are closed once they have been sent."""

_NAME_SIZE = 16
_NUMBER, _CREDENTIALS = struct.Struct("<Q"), struct.Struct("iII")
_PATIENCE = 10.0  # Seconds. The owner's thread needs the GIL.
_sources: dict[int, Source] = {}
_lock = threading.Lock()


def offer(key: int, source: Source) -> bytes:
    """Returns the handle with which another process can `fetch`. Raises OSError or RuntimeError if none could."""
    with _lock:
        name = _server()
    _sources[key] = source
    return name + _NUMBER.pack(key)


def withdraw(key: int) -> None:
    _sources.pop(key, None)


def fetch(handle: bytes) -> Iterator[tuple[int, int]]:
    """The descriptors behind a handle, with their numbers. Each is closed when the next is asked for."""
    with _socket() as link:
        link.settimeout(_PATIENCE)
        link.connect(_address(handle[:_NAME_SIZE]))
        _require_same_user(link)
        link.send(handle[_NAME_SIZE:])
        while True:
            data, received, flags, _ = socket.recv_fds(link, 1024, 1)
            if not received:
                if data != b"." or flags & socket.MSG_CTRUNC:
                    why = "there is no room for them (see ulimit -n)" if flags & socket.MSG_CTRUNC else data.decode()
                    raise OSError(f"the owner's descriptors did not arrive: {why or 'it has closed the connection'}")
                return
            try:
                yield received[0], _NUMBER.unpack(data)[0]
            finally:
                os.close(received[0])


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _address(name: bytes) -> str:
    return f"\0mpicache-{name.hex()}"


def _require_same_user(link: socket.socket) -> None:
    _, user, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user != os.geteuid():
        raise PermissionError("the other process is another user's")


@functools.cache
def _server() -> bytes:
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_socket())
        listener.bind(_address(name := secrets.token_bytes(_NAME_SIZE)))
        listener.listen()
        threading.Thread(target=_serve, args=(listener,), name="mpicache descriptors", daemon=True).start()
        stack.pop_all()
    return name


def _serve(listener: socket.socket) -> None:
    while True:
        try:
            link, _ = listener.accept()
        except OSError:
            # As when the process has no descriptor left. The peer gives up in the end, and its call goes another way.
            time.sleep(0.1)
            continue
        with contextlib.suppress(OSError), link:
            _require_same_user(link)
            link.settimeout(_PATIENCE)
            try:
                for descriptor, number in _sources[_NUMBER.unpack(link.recv(_NUMBER.size))[0]]():
                    try:
                        socket.send_fds(link, [_NUMBER.pack(number)], [descriptor])
                    finally:
                        os.close(descriptor)
                link.send(b".")
            except Exception as error:
                link.send(error_text(error).encode(errors="replace")[:512])
