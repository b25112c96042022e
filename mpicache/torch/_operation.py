"""Running one of PyTorch's collectives on a communicator, by PyTorch's rules for streams."""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from mpi4py import MPI

from .. import _device
from .._errors import Error
from .._mpi.classes import Intracomm
from .._runtime.shutdown import Step, at_exit
from ._buffers import Buffers, Tensor
from ._comparisons import Blocks, Detail
from ._work import DONE, Pending, RequestWork, StreamWork, Work, explain

_CPU = torch.device("cpu")
_lanes: "weakref.WeakSet[Lane]" = weakref.WeakSet()


def _leave_all() -> None:
    for lane in list(_lanes):
        lane.leave("it has ended")


at_exit(Step.FAREWELL, _leave_all)


def current_stream(index: int) -> Any:
    """As torch.cuda.current_stream, which takes several microseconds to make a new object."""
    return _stream(torch._C._cuda_getCurrentStream(index))


@functools.cache
def _stream(numbers: tuple[int, int, int]) -> Any:
    return torch.cuda.Stream(stream_id=numbers[0], device_index=numbers[1], device_type=numbers[2])


def _is_captured(stream: Any) -> bool:
    return bool(_device.gpu(stream.device_index).capture_of(stream.cuda_stream))


class Lane:
    """A group's communicator, and the side streams and requests of its asynchronous calls."""

    def __init__(self, comm: Intracomm) -> None:
        self.comm, self.pending = comm, Pending()
        self.side_streams: dict[int, Any] = {}
        self._last_stream: Any = None
        self.batch: list[Work] | None = None
        """The calls of the coalescing block that is open."""
        self.is_closed = False
        self.needs_one_form = comm._open_engine().checks
        """The consistency check tells a blocking call from a nonblocking one. PyTorch lets the ranks mix them."""
        _lanes.add(self)

    def check(self) -> None:
        if self.is_closed:
            raise ValueError("the process group has been destroyed")

    def leave(self, why: str) -> None:
        """Answer the other ranks' next collective, if they make one. Only the slots can do that with no wait."""
        engine = self.comm._engine
        if engine.ring and not (self.is_closed or engine.checks or engine.monitor.failure or MPI.Is_finalized()):
            engine.refuse("a collective", Error(why), later=True)

    def side_stream(self, index: int) -> Any:
        if index not in self.side_streams:
            self.side_streams[index] = torch.cuda.Stream(index)
        return self.side_streams[index]

    def in_order(self, stream: Any) -> Any:
        """Have a call's stream follow the group's earlier calls, as with NCCL. A graph orders its own."""
        last = self._last_stream
        if stream is not last and not _is_captured(stream):
            if last is not None and last != stream and not _is_captured(last):
                # On a shared GPU a stream that waits wastes whole turns: FSDP2 takes twice as long that way.
                if _device.gpu(stream.device_index).is_shared:
                    last.synchronize()
                else:
                    stream.wait_stream(last)
            self._last_stream = stream
        return stream

    def started(self, work: Work) -> Work:
        if self.batch is not None:
            self.batch.append(work)
        return work

    def wait_for_gpu(self) -> None:
        """Wait for the group's calls, and for the current stream unless that would start CUDA on a GPU."""
        if self._last_stream is not None:
            self._last_stream.synchronize()
        if torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(torch.cuda.current_device()):
            torch.cuda.current_stream().synchronize()


class Operation(Buffers):
    """A collective. Its `with` block makes the buffers and lists the communicator's calls, which run when it ends.

    If the block raises, the other ranks' call raises MismatchError with that text.
    """

    def __init__(
        self, lane: Lane, label: str, is_async: bool, results: Sequence[Tensor], inputs: Sequence[Tensor] = ()
    ) -> None:
        super().__init__((results or inputs)[0].device if results or inputs else _CPU)
        self._lane, self._label, self._is_async, self._results = lane, label, is_async, results
        self._calls: list[tuple[str, tuple[Any, ...], bool]] = []
        self._blocks: list[Blocks] = []
        self._stream: Any = None
        self._current: Any = None
        self._on_side_stream = contextlib.ExitStack()
        self.work = DONE

    def call(self, method: str, *arguments: Any) -> None:
        self._calls.append((method, arguments, self._stream is not None))

    def call_unless_empty(self, block: Tensor, method: str, *arguments: Any) -> None:
        """For the regular collectives. An empty one would go to the MPI library, and not be compared."""
        self.call(method, *arguments) if block.numel() else self.meet(MPI.LAND)

    def call_uneven(self, blocks: Blocks, method: str, *arguments: Any) -> None:
        """For the v forms, before which the ranks wait for each other to compare their blocks."""
        self._blocks.append(blocks)
        self.call(method, *arguments)

    def meet(self, op: MPI.Op) -> None:
        """A call with no data, as a reduction that no tensors can make. Barrier is not compared with other calls."""
        self._calls.append(("Allreduce", (MPI.IN_PLACE, np.zeros(1, np.uint16), op), False))

    def __enter__(self) -> Self:
        self._lane.check()
        if self.device.type == "cuda":
            self._stream = self._current = current_stream(self.device.index)
            # Ranks that share a GPU take turns, and a side stream that waits for another rank wastes whole turns.
            if self._is_async and not _device.gpu(self.device.index).is_shared:
                self._stream = self._lane.side_stream(self.device.index)
                self._stream.wait_stream(self._current)
                self._on_side_stream.enter_context(torch.cuda.stream(self._stream))
            self._lane.in_order(self._stream)
        return self

    def _data(self, tensor: Tensor) -> Tensor:
        if self._stream is not self._current and hasattr(tensor, "trigger_wait"):
            # It waits only once, and the program's stream may use it next.
            with torch.cuda.stream(self._current):
                tensor = tensor.trigger_wait()
            self._stream.wait_stream(self._current)
        return super()._data(tensor)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._on_side_stream:
            if error is None:
                try:
                    self._perform()
                except Exception as failure:
                    explain(failure)
                    raise
            elif isinstance(error, Exception):
                self._lane.comm._open_engine().refuse(self._label, error, later=True)

    def _perform(self) -> None:
        # As one blocking call, so that a mismatch leaves no request behind to meet a later call.
        if self.details:
            Detail(", ".join(self.details)).compare(self._lane.comm)
        for blocks in self._blocks:
            blocks.compare(self._lane.comm)
        if self._stream is not None or not (self._is_async or self._lane.needs_one_form):
            self._run()
        elif self._is_async:
            self.work = self._lane.started(self._start())
        else:
            self._start().wait()

    def _start(self) -> Work:
        comm = self._lane.comm
        requests = [getattr(comm, f"I{method.lower()}")(*arguments) for method, arguments, _ in self._calls]
        # Not this object, which holds the Work: a cycle would keep the tensors until a garbage collection.
        rest = Buffers(self.device)
        rest.steps = self.steps
        return RequestWork(self._results, rest, requests, self._lane.pending)

    def _run(self) -> None:
        for tensor in self.tensors if self._is_async else ():
            tensor.record_stream(self._stream)
        for method, arguments, on_stream in self._calls:
            getattr(self._lane.comm, method)(*arguments, **({"stream": self._stream} if on_stream else {}))
        self.deliver()
        if self._is_async:
            self.work = self._lane.started(StreamWork(self._results, self._stream))
