"""NCCL's nonblocking communicator. CuPy's binding can make only blocking ones, which cannot be aborted safely."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import POINTER, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

TYPES = {
    np.dtype(code): number
    for code, number in {"i1": 0, "u1": 1, "i4": 2, "u4": 3, "i8": 4, "u8": 5, "f4": 7, "f8": 8}.items()
}
"""ncclDataType_t"""
OPS = {"SUM": 0, "PROD": 1, "MAX": 2, "MIN": 3}
"""ncclRedOp_t"""

_OLDEST = 21400  # 2.14 brought nonblocking communicators.
_IN_PROGRESS = 7
_CONFIG_MAGIC = 0xCAFEBEEF
_UNDEFINED = -(1 << 31)
_BYTE = TYPES[np.dtype("u1")]


class _UniqueId(ctypes.Structure):
    """NCCL's ncclUniqueId."""

    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """ncclConfig_t as in 2.14. Later versions go by its size and version, and give their own fields defaults."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", c_int),
        ("padding", c_int),  # Where later versions have their next field.
    )


_BUFFERS = (c_void_p, c_void_p, c_size_t, c_int)  # Send, receive, count, type.
_WHERE = (c_void_p, c_void_p)  # Communicator, stream.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclGetUniqueId": (POINTER(_UniqueId),),
    "ncclCommInitRankConfig": (POINTER(c_void_p), c_int, _UniqueId, c_int, POINTER(_Config)),
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclCommCount": (c_void_p, POINTER(c_int)),
    "ncclCommFinalize": (c_void_p,),
    "ncclCommDestroy": (c_void_p,),
    "ncclCommAbort": (c_void_p,),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclAllReduce": (*_BUFFERS, c_int, *_WHERE),
    "ncclReduce": (*_BUFFERS, c_int, c_int, *_WHERE),
    "ncclReduceScatter": (*_BUFFERS, c_int, *_WHERE),
    "ncclBroadcast": (*_BUFFERS, c_int, *_WHERE),
    "ncclAllGather": (*_BUFFERS, *_WHERE),
    "ncclSend": (*_BUFFERS[1:], c_int, *_WHERE),
    "ncclRecv": (*_BUFFERS[1:], c_int, *_WHERE),
}


class Library:
    """A loaded libnccl. Raises ImportError if it is too old."""

    def __init__(self, symbols: Any) -> None:
        symbols.ncclGetVersion(ctypes.pointer(version := c_int()))
        if version.value < _OLDEST:
            raise ImportError(f"NCCL 2.14 or later is needed, and this one's version code is {version.value}")
        for name, types in _SIGNATURES.items():
            getattr(symbols, name).argtypes = types
        symbols.ncclGetErrorString.restype = ctypes.c_char_p
        self._symbols = symbols

    def unique_id(self) -> bytes:
        self.call("ncclGetUniqueId", ctypes.pointer(identity := _UniqueId()))
        return bytes(identity)

    def call(self, name: str, *arguments: Any) -> None:
        self.check(getattr(self._symbols, name)(*arguments))

    def check(self, status: int) -> None:
        if status not in (0, _IN_PROGRESS):
            raise RuntimeError(self._symbols.ncclGetErrorString(status).decode(errors="replace"))


class Communicator:
    """A nonblocking NCCL communicator, for one thread at a time, with its GPU current.

    `start`, `group` and `finalize` return at once, and a thread of NCCL's does the work. Until `ready` returns True a
    kernel may not be on its stream yet, and only `abort` is allowed. Counts are in bytes where no type is given.
    """

    def __init__(self, library: Library) -> None:
        self._library, self._call = library, library.call
        self._handle = c_void_p()

    def start(self, size: int, identity: bytes, rank: int) -> None:
        """Begin to join the communicator. Needs an `abort` even if it raises."""
        config = _Config(ctypes.sizeof(_Config), _CONFIG_MAGIC, _OLDEST, 0, _UNDEFINED)
        unique = _UniqueId.from_buffer_copy(identity)
        self._call("ncclCommInitRankConfig", ctypes.pointer(self._handle), size, unique, rank, ctypes.pointer(config))

    def ready(self) -> bool:
        """Whether the last call has taken effect. Raises if it, or any kernel, has failed."""
        self._call("ncclCommGetAsyncError", self._handle, ctypes.pointer(status := c_int()))
        self._library.check(status.value)
        if status.value == _IN_PROGRESS:
            return False
        # Older versions keep the call in this thread's state, where it would be taken for part of another
        # communicator's next one, until this communicator is used again.
        self._call("ncclCommCount", self._handle, ctypes.pointer(c_int()))
        return True

    @contextlib.contextmanager
    def group(self) -> Iterator[None]:
        """Launches the calls inside as one. If NCCL raises an error here, it has launched nothing."""
        self._call("ncclGroupStart")
        try:
            yield
        finally:
            self._call("ncclGroupEnd")

    def all_reduce(self, send: int, recv: int, count: int, kind: int, op: int, stream: int) -> None:
        self._call("ncclAllReduce", send, recv, count, kind, op, self._handle, stream)

    def reduce(self, send: int, recv: int, count: int, kind: int, op: int, root: int, stream: int) -> None:
        self._call("ncclReduce", send, recv, count, kind, op, root, self._handle, stream)

    def reduce_scatter(self, send: int, recv: int, count: int, kind: int, op: int, stream: int) -> None:
        self._call("ncclReduceScatter", send, recv, count, kind, op, self._handle, stream)

    def broadcast(self, send: int, recv: int, nbytes: int, root: int, stream: int) -> None:
        self._call("ncclBroadcast", send, recv, nbytes, _BYTE, root, self._handle, stream)

    def all_gather(self, send: int, recv: int, nbytes: int, stream: int) -> None:
        self._call("ncclAllGather", send, recv, nbytes, _BYTE, self._handle, stream)

    def send(self, address: int, nbytes: int, peer: int, stream: int) -> None:
        self._call("ncclSend", address, nbytes, _BYTE, peer, self._handle, stream)

    def recv(self, address: int, nbytes: int, peer: int, stream: int) -> None:
        self._call("ncclRecv", address, nbytes, _BYTE, peer, self._handle, stream)

    def finalize(self) -> None:
        self._call("ncclCommFinalize", self._handle)

    def destroy(self) -> None:
        """Free the communicator. Once `finalize` has taken effect, this waits for no peer."""
        self._call("ncclCommDestroy", self._handle)

    def abort(self) -> None:
        """Stops the kernels and waits for them. It can also wait for the node's other ranks to abort."""
        self._call("ncclCommAbort", self._handle)
