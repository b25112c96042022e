"""The Work objects that calls return."""

import functools
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from mpi4py import MPI

from .. import _errors
from .._runtime import threads
from .._runtime.log import WARNING, log
from .._runtime.shutdown import outlive_python
from ._buffers import Buffers, Tensor
from ._job import poll

_NO_TIMEOUT = timedelta(0)


class Work(dist.Work):  # type: ignore[misc]
    """A call that has ended, or that is queued on the current stream. It is the base of the others."""

    def __init__(self, results: Sequence[Tensor]) -> None:
        super().__init__()
        self._results = list(results)
        self._error: Exception | None = None

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Any:
        return _future_of(self._results, [])

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        return self._results


DONE = Work([])
"""What every synchronous call returns. PyTorch only waits for it."""


class StreamWork(Work):
    """A call on CUDA tensors that has just been queued on a stream."""

    def __init__(self, results: Sequence[Tensor], stream: Any) -> None:
        super().__init__(results)
        self._stream, self._event = stream, stream.record_event()

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        """Make the current stream wait. All ranks have made the call, so there is nothing to time out."""
        torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def get_future(self) -> Any:
        # A future records an event on the stream that is current when it gets its value.
        with torch.cuda.stream(self._stream):
            return _future_of(self._results, [self._stream.device])


class RequestWork(Work):
    """A call that ends with its requests, and then delivers its results. Any thread may finish it."""

    def __init__(self, results: Sequence[Tensor], buffers: Buffers, requests: list[MPI.Request], pending: "Pending"):
        super().__init__(results)
        self._buffers, self._requests, self._pending = buffers, requests, pending
        self._lock, self._has_ended = threading.Lock(), False
        self._future: Any = None
        pending.add(self)

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        if timeout and not poll(self.is_completed, timeout):
            raise _errors.TimeoutError(f"the call has not ended in {timeout.total_seconds():g} s, and is still pending")
        self.finish()
        if self._error:
            raise self._error
        return True

    def finish(self) -> None:
        """Wait, and keep any error for `wait` to raise."""
        with self._lock:
            self._advance(self._wait)

    def is_completed(self) -> bool:
        if not self._has_ended and self._lock.acquire(blocking=False):
            try:
                self._advance(self._test)
            finally:
                self._lock.release()
        return self._has_ended

    def get_future(self) -> Any:
        if self._future is None:
            device = self._buffers.device
            ended = torch.futures.Future(devices=[device] if device.type == "cuda" else [])
            # An error that a callback raises reaches PyTorch's C++ code. One from set_exception does not.
            self._future = ended.then(lambda _: self.wait() and self._results)
            self._watch(functools.partial(ended.set_result, self._results))
        return self._future

    def _watch(self, then: Callable[[], None]) -> None:
        """In this thread. A future's callbacks may start collectives, whose order must be the same on all ranks."""
        self.finish()
        then()

    def _wait(self, request: MPI.Request) -> bool:
        return request.Wait()

    def _test(self, request: MPI.Request) -> bool:
        return request.Test()

    def _deliver(self) -> None:
        self._buffers.deliver()

    def _advance(self, has_ended: Callable[[MPI.Request], bool]) -> None:
        if self._has_ended:
            return
        while self._requests:
            try:
                if not has_ended(self._requests[0]):
                    return
            except threads.Recalled:
                raise
            except Exception as error:
                explain(error)
                self._error = self._error or error
            del self._requests[0]
        try:
            if not self._error:
                self._deliver()
        except Exception as error:
            self._error = error
        self._has_ended = True
        self._pending.discard(self)


class MessageWork(RequestWork):
    """A send or a receive. `nbytes` is what a receive expects."""

    def __init__(
        self,
        label: str,
        tensors: Sequence[Tensor],
        buffers: Buffers,
        request: MPI.Request,
        pending: "Pending",
        timeout: timedelta,
        nbytes: int | None,
    ) -> None:
        self._label, self._timeout, self._nbytes, self._status = label, timeout, nbytes, MPI.Status()
        self._stream = torch.cuda.current_stream(buffers.device) if tensors[0].is_cuda and buffers.steps else None
        super().__init__(tensors, buffers, [request], pending)

    def source_rank(self) -> int:
        return self._status.source

    _source_rank = source_rank

    def _watch(self, then: Callable[[], None]) -> None:
        """Messages end in any order, so each has a thread."""

        def finish() -> None:
            self.finish()
            then()

        if not threads.spawn(finish):
            finish()

    def _wait(self, request: MPI.Request) -> bool:
        # Nothing could end a wait inside the MPI library.
        if poll(lambda: self._test(request), self._timeout):
            return True
        if self._nbytes is not None:
            # It would take the next message. One that has just begun to arrive gets as long again.
            request.Cancel()
            if poll(lambda: self._test(request), self._timeout) and not self._status.Is_cancelled():
                return True
        outlive_python((request, self))
        raise _errors.TimeoutError(f"{self._label} has waited {self._timeout.total_seconds():g} s")

    def _test(self, request: MPI.Request) -> bool:
        try:
            return request.Test(self._status)
        except MPI.Exception as error:
            if error.Get_error_class() != MPI.ERR_TRUNCATE:
                raise
            raise _errors.MismatchError(f"{self._label} expects {self._nbytes} bytes, and more were sent") from None

    def _deliver(self) -> None:
        if self._nbytes is not None and (sent := self._status.Get_count(MPI.BYTE)) != self._nbytes:
            raise _errors.MismatchError(f"{self._label} expects {self._nbytes} bytes, and {sent} were sent")
        if self._stream is None:
            self._buffers.deliver()
            return
        with torch.cuda.stream(self._stream):
            self._buffers.deliver()
        # The program may go on with any stream, as it may after a message that needs no copy.
        self._stream.synchronize()


class Batch(Work):
    """The calls of a coalescing block."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__([tensor for work in works for tensor in work.result()])
        self._works = works

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> Any:
        self.wait()
        return _future_of(self._results, list({tensor.device for tensor in self._results if tensor.is_cuda}))


class Pending:
    """A group's requests that have not ended. A program may drop a Work, whose buffers are then still in use."""

    def __init__(self) -> None:
        self._works: dict[RequestWork, None] = {}
        self._lock = threading.Lock()

    def add(self, work: RequestWork) -> None:
        with self._lock:
            # Testing two in turn for each new one keeps the dropped ones from piling up.
            oldest = [each for each, _ in zip(self._works, range(2), strict=False)]
            for each in oldest:
                self._works[each] = self._works.pop(each)
            self._works[work] = None
        for each in oldest:
            each.is_completed()

    def discard(self, work: RequestWork) -> None:
        with self._lock:
            del self._works[work]

    def collectives(self) -> list[RequestWork]:
        with self._lock:
            return [work for work in self._works if not isinstance(work, MessageWork)]

    def abandon(self) -> None:
        """Keep the tensors of the pending calls for good, as MPI may still use them."""
        with self._lock:
            if self._works:
                outlive_python(list(self._works))


def finish_all(works: Sequence[RequestWork]) -> None:
    """Finish calls that the program may never wait for."""
    for work in works:
        work.finish()
        if error := work.exception():
            log(WARNING, f"an asynchronous call of torch.distributed has failed: {error}")


def explain(error: Exception) -> None:
    """Add a note to an error that names a reduction of our own."""
    if isinstance(error, _errors.Error) and "of uint16, L" in str(error):
        error.add_note("An Allreduce of uint16 stands for a barrier with LXOR, and for empty tensors with LAND.")
    if isinstance(error, _errors.Error) and "of uint64, SUM" in str(error):
        error.add_note("An Allreduce of uint64 stands for AVG, PREMUL_SUM, a coalesced call, or one with uneven sizes.")


def _future_of(results: list[Tensor], devices: list[Any]) -> Any:
    future = torch.futures.Future(devices=devices)
    future.set_result(results)
    return future
