"""Streams that are being captured into a CUDA graph. The caller makes their GPU current."""

import ctypes

from cuda.bindings import driver

from .context import checked

_NO_CAPTURE = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
_INVALIDATED = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_INVALIDATED
_NO_DESTRUCTOR_SYNC = _MOVE = 1
_SEMAPHORE_SIZE = 64  # At least that of sem_t.

_libc = ctypes.PyDLL(None)
_libc.calloc.restype = ctypes.c_void_p


def number_of(stream: int) -> int:
    """The number of the stream's capture, which no other has. 0 if there is none."""
    result, status, number, *_ = driver.cuStreamGetCaptureInfo(stream)
    checked((result,))
    if status == _INVALIDATED:
        raise RuntimeError("an earlier error has invalidated the stream's capture")
    return 0 if status == _NO_CAPTURE else int(number) + 1


class GraphEnd:
    """Tells whether a graph has been destroyed, with all that was instantiated from it, and its last replay is over.

    CUDA calls the destructor of the graph's user object on a thread of its own, even while Python shuts down. So that
    is the C library's sem_post, on memory that is freed only once it has been called.
    """

    def __init__(self, stream: int) -> None:
        result, _, _, graph, *_ = driver.cuStreamGetCaptureInfo(stream)
        checked((result,))
        self._semaphore: ctypes.c_void_p | None = ctypes.c_void_p(_libc.calloc(1, _SEMAPHORE_SIZE))
        _libc.sem_init(self._semaphore, 0, 0)
        post = driver.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
        owned = checked(driver.cuUserObjectCreate(self._semaphore.value, post, 1, _NO_DESTRUCTOR_SYNC))
        checked(driver.cuGraphRetainUserObject(graph, owned, 1, _MOVE))

    def __call__(self) -> bool:
        if self._semaphore and not _libc.sem_trywait(self._semaphore):
            semaphore, self._semaphore = self._semaphore, None
            _libc.free(semaphore)
        return self._semaphore is None
