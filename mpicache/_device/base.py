"""What the rest of mpicache asks of a back end. Addresses are plain integers.

The stream contract: work queued on one stream runs in order, at some time before `synchronize` returns or
an event recorded after it has been waited for. Nothing else orders a stream and the host, and two streams are
ordered only by the methods that say so.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from .exports import Allocation, Chunk, Exports
from .reduction import Reduction
from .strides import StridedCopy

_T = TypeVar("_T")

Launch = Callable[..., None]
"""Queues prepared work. On a GPU it may be given another Stream of that GPU than the one that it was prepared for."""

DRIVER_PAGE = 2 << 20
"""The driver rounds device memory up to this, so a smaller block would hold as much."""


class Event(Protocol):
    """A point in a stream's work, which the host can test or wait for."""

    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class ReduceCopy(NamedTuple):
    """One job of a kernel: combine the sources in order, and write the result to every target.

    A target may equal a source, but not overlap it.
    """

    sources: Sequence[int]
    targets: Sequence[int]
    nbytes: int


class DriverTable(NamedTuple):
    """What the compiled module needs to use a GPU, as addresses."""

    context: int
    stream: int
    """That of collectives."""
    functions: Sequence[int]
    """Those that DRIVER_FUNCTIONS names."""
    describe_error: Callable[[int], str]


DRIVER_FUNCTIONS = (
    *("cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuThreadExchangeStreamCaptureMode"),
    *("cuCtxSynchronize", "cuStreamSynchronize", "cuStreamQuery", "cuEventQuery", "cuPointerGetAttribute"),
    *("cuLaunchKernel", "cuMemcpyAsync", "cuMemcpy2DAsync_v2", "cuStreamBatchMemOp_v2", "cuStreamIsCapturing"),
)
"""In the order of Driver in _core/records.pxi."""


WAIT, WRITE = 1, 2  # As CUDA numbers them.


class MemoryOp(NamedTuple):
    """A stream memory operation on a 32-bit word. A WAIT lasts until the word has reached the value, as it wraps.

    Work before a WRITE is visible to work after the WAIT that it ends, on any GPU.
    """

    kind: int
    address: int
    value: int


class Stream(ABC):
    """An ordered queue of copies and kernels on one device."""

    handle: int
    """On a GPU, what a library takes to queue work on it."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queue a copy. Either end may be in host memory."""

    def upload(self, target: int, source: int, nbytes: int) -> None:
        """Queue a copy from the host to this stream's device."""
        self.copy(target, source, nbytes)

    @abstractmethod
    def copy_runs(self, table: int, count: int) -> None:
        """Queue many copies as one. `table` has `count` rows of three 64-bit words: target, source and length.

        The table, and whichever end is on the host, must be in the back end's `staging` memory.
        """

    def copy_boxes(self, table: int, rows: int, axes: int, /) -> None:
        """On a GPU, queue strided copies as one. The table is boxes.table's, in `staging` memory."""
        raise NotImplementedError

    def copy_strided(self, copies: Sequence[StridedCopy], /) -> None:
        """On a GPU, queue these copies, in no particular order. An end on the host must be in `staging` memory."""
        self.prepare_strided(copies)()

    def prepare_strided(self, copies: Sequence[StridedCopy], /) -> Launch:
        """On a GPU, return a function that does `copy_strided`. Raises now if the kernel cannot be loaded."""
        raise NotImplementedError

    @abstractmethod
    def convert(self, target: int, source: int, count: int, half: np.dtype[Any], widen: bool, /) -> None:
        """Queue a conversion from a half type to float32, or back."""

    def follow(self, stream: int, /) -> None:
        """On a GPU, make later work follow all that has been queued on the stream with this handle."""
        raise NotImplementedError

    def precede(self, stream: int, /) -> None:
        """On a GPU, make later work on the stream with this handle follow all that has been queued on this one."""
        raise NotImplementedError

    def follow_event(self, event: Event, /) -> None:
        """On a GPU, make later work follow an event of another stream."""
        raise NotImplementedError

    def operate(self, ops: Sequence[MemoryOp], /) -> None:
        """On a GPU, queue memory operations, in this order. Their addresses come from `Device.register`."""
        raise NotImplementedError

    @abstractmethod
    def record(self) -> Event:
        """An event that stands for all the work queued so far."""

    @abstractmethod
    def synchronize(self) -> None: ...


class AddressRange(ABC):
    """Addresses that have memory behind them only where it has been mapped, in whole pages."""

    base: int
    size: int
    page: int

    def holds(self, address: int) -> bool:
        return 0 <= address - self.base < self.size

    @abstractmethod
    def map(self, address: int, nbytes: int) -> None:
        """Put memory behind these addresses, or raise MemoryError. After any error the caller must try to `unmap`."""

    @abstractmethod
    def unmap(self, address: int, nbytes: int) -> None:
        """Undo one whole `map`. No work may still use it."""

    @abstractmethod
    def close(self) -> None: ...


class Memory(ABC):
    """One kind of memory, straight from the driver or the operating system."""

    pool: str
    """The pool's name in ``stats()``."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Return a new block's address. Raises MemoryError when there is no room."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    def reclaim(self) -> None:  # noqa: B027
        """Make other libraries give back their idle memory of this kind."""

    def crowded(self) -> bool:
        """Whether there are so many blocks that the next would be inferior, such as one that peers cannot map."""
        return False

    def worth_keeping(self, address: int) -> bool:
        """Whether to cache this block: False if it is inferior because the memory was `crowded`."""
        return True

    def reserve(self) -> AddressRange:
        """Reserve more addresses than there is memory of this kind. Raises RuntimeError or OSError if it cannot."""
        raise NotImplementedError(f"pool {self.pool} cannot reserve addresses")


class Device(ABC):
    """A place where arrays live and are combined: one GPU, or the host."""

    is_host = False
    ordinal = -1
    """The GPU's number in this process."""
    uuid: bytes
    """Equal in the processes that share the device."""
    memory: Memory
    """The device's own memory, which can be exported."""
    staging: Memory
    """Host memory that the device copies to and from quickly."""
    managed: Memory
    """On a GPU, memory whose pages move between the GPU and the host."""
    stream: Stream
    """The stream that collectives use."""
    is_shared = False
    """A stream-ordered call has shown that another rank uses this GPU too."""

    def __init__(self) -> None:
        self.exports = Exports(self)

    @abstractmethod
    def wait(self, stream: int | None) -> None:
        """Block until the user's stream with this handle is idle. None means every stream of this process."""

    @abstractmethod
    def mark(self, stream: int | None, whole_device: bool, /) -> Event | None:
        """Like `wait`, but may return an event for the unfinished work instead of blocking.

        The work is that of the user's stream with this handle, and with `whole_device` of all others too.
        """

    def wait_for_outsiders(self, address: int, stream: int | None, /) -> None:  # noqa: B027
        """Block for an array's work in other CUDA contexts, which `wait(None)` does not cover.

        That is the stream which the array names, and the context which allocated it.
        """

    def follow_all(self, stream: int, /) -> bool:
        """Make later work on the user's stream with this key follow all the work queued so far. May block instead.

        Returns False, and does nothing, while the stream is being captured into a graph.
        """
        self.wait(None)
        return True

    def free_and_total(self) -> tuple[int, int]:
        """A GPU's free and total memory in bytes, as the driver sees it."""
        raise NotImplementedError

    def advise(self, address: int, nbytes: int, read_mostly: bool, /) -> None:
        """Tell the driver whether managed memory is mostly read."""
        raise NotImplementedError

    def prefetch(self, address: int, nbytes: int, /) -> None:
        """Move managed memory, which no work may be using, to this GPU."""
        raise NotImplementedError

    @abstractmethod
    def prepare(self, copies: Sequence[ReduceCopy], reduction: Reduction | None) -> Launch:
        """Return a function that queues the copies on `stream`, in no particular order.

        With no reduction each has one source. Raises if this back end cannot do it; nothing has been written then.
        """

    def driver_table(self) -> DriverTable:
        """On a GPU, the compiled module's way to it. That also takes the `handle` of an event from `mark`."""
        raise NotImplementedError

    def combine_kernel(self, reduction: Reduction, words: int, /) -> int:
        """On a GPU, the handle of the kernel that `prepare` launches, for a job of this many words."""
        raise NotImplementedError

    def strided_kernel(self) -> int:
        """On a GPU, the handle of the kernel that `copy_strided` launches. That cannot fail to load afterwards."""
        raise NotImplementedError

    def message_streams(self) -> tuple[int, int]:
        """On a GPU, the handles of the streams for messages: to the host or a GPU, and from the host."""
        raise NotImplementedError

    def current_stream(self) -> int | None:
        """The handle of the stream that this thread's CuPy calls go to."""
        return None

    def new_stream(self) -> Stream:
        """On a GPU, create another stream like `stream`."""
        raise NotImplementedError

    def stream_at(self, handle: int, /) -> Stream:
        """On a GPU, one of the program's streams."""
        raise NotImplementedError

    def capture_of(self, stream: int, /) -> int:
        """On a GPU, a number for the graph into which a stream is being captured, or 0."""
        raise NotImplementedError

    def watch_graph(self, stream: int, /) -> Callable[[], bool]:
        """On a GPU, a test of whether the graph into which a stream is being captured has since been destroyed."""
        raise NotImplementedError

    def register(self, address: int, nbytes: int, /) -> int:
        """On a GPU, pin mapped host memory for good, and return the address under which streams reach it."""
        raise NotImplementedError

    def unreachable(self) -> tuple[bytes, ...]:
        """The UUIDs of the GPUs that this process can see, and whose memory this one's kernels cannot use."""
        return ()

    def is_current(self) -> bool:
        """Whether a library that this thread calls would work on this GPU."""
        return True

    def within(self, function: Callable[..., _T], /, *arguments: Any) -> _T:
        """Call a function with this GPU current."""
        return function(*arguments)

    def adopt_thread(self) -> None:  # noqa: B027
        """Make this the default device of the calling thread, which must be one of mpicache's own."""

    @abstractmethod
    def identify(self, address: int) -> int:
        """A number for the allocation that holds `address`, never used again in this process; 0 if none does."""

    def reaches(self, address: int) -> bool:
        """Whether a kernel can use this address."""
        return bool(self.identify(address))

    def is_managed(self, address: int, /) -> bool:
        """Whether this is managed memory, which the host can touch too."""
        return False

    def exportable(self, address: int, /) -> bool:
        """On a GPU, whether this is memory of the kind that `export` takes."""
        raise NotImplementedError

    @abstractmethod
    def export(self, address: int) -> Allocation:
        """The allocation that holds `address`. Raises RuntimeError if memory of its kind cannot be shared."""

    def chunk_at(self, address: int, /) -> Chunk:
        """On a GPU, the chunk that holds `address`. Raises RuntimeError if there is none that can be shared."""
        raise NotImplementedError

    def descriptor_of(self, chunk: Chunk, /) -> int:
        """On a GPU, a new file descriptor for a chunk. `open` takes a handle from `descriptors.offer` of these."""
        raise NotImplementedError

    @abstractmethod
    def open(self, handle: bytes) -> int:
        """Map another process's allocation and return its base here."""

    @abstractmethod
    def close(self, base: int) -> None:
        """Undo one `open`."""
