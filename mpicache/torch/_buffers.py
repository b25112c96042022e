"""Tensors as the buffers that a communicator takes: detached, contiguous, and of a type that it knows."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from mpi4py import MPI

from .._calls.adapters import torch_codes

Tensor = Any
_KNOWN = frozenset(torch_codes())
_OVERRUNS, _SPARE_BYTE = MPI.get_vendor()[0] == "Open MPI", MPI.buffer.allocate(1)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's memory holds its values in C order."""
    return bool(tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()))


def for_copy(buffer: Tensor) -> Tensor:
    """A contiguous tensor as it is, or as bytes if the communicator does not know its type."""
    return buffer if buffer.dtype in _KNOWN else buffer.as_strided([buffer.numel()], [1]).view(torch.uint8)


def counted(buffer: Tensor, counts: Sequence[int]) -> list[Any]:
    """The spec of a v form, for blocks of these numbers of elements."""
    width = 1 if buffer.dtype in _KNOWN else buffer.itemsize
    return [for_copy(buffer), [count * width for count in counts]]


@contextlib.contextmanager
def bounded(buffer: Tensor) -> Iterator[Any]:
    """A spec for a receive, past which no message is written. The caller keeps the tensor alive.

    Open MPI's single copy writes all of a message that is too long. It does not take a datatype with a gap.
    """
    if not (_OVERRUNS and buffer.is_cpu and 0 < buffer.nbytes < 1 << 31):
        yield buffer
        return
    datatype = MPI.BYTE.Create_hindexed([buffer.nbytes, 1], [buffer.data_ptr(), _SPARE_BYTE.address]).Commit()
    try:
        yield [MPI.BOTTOM, 1, datatype]
    finally:
        datatype.Free()


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two contiguous tensors share memory."""
    return bool(-second.nbytes < second.data_ptr() - first.data_ptr() < first.nbytes)


class Buffers:
    """The buffers for the tensors of one call, and the steps that then bring its results into those tensors."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        """All of the program's that the call uses."""
        self.steps: list[Callable[[], object]] = []
        self.details: list[str] = []
        """What the ranks have to agree on, and the communicator's calls do not show."""

    def source(self, tensor: Tensor) -> Tensor:
        data = self._data(tensor)
        return data if is_plain(data) else data.resolve_conj().resolve_neg().contiguous()

    def target(self, tensor: Tensor) -> Tensor:
        data = self._data(tensor)
        if is_plain(data):
            return data
        buffer = data.new_empty(data.shape)
        self.steps.append(lambda: data.copy_(buffer))
        return buffer

    def in_place(self, tensor: Tensor) -> Tensor:
        buffer = self.target(tensor)
        return buffer if is_plain(data := self.tensors[-1]) else buffer.copy_(data)

    def joined(self, tensors: Sequence[Tensor], *, read: bool = False, written: bool = False) -> Tensor:
        """One buffer that stands for all these tensors, one after another."""
        parts = [self._data(tensor) for tensor in tensors]
        check_types(*parts)
        sizes = [part.numel() for part in parts]
        buffer = parts[0].new_empty(sum(sizes))
        pairs = [(part, piece.view(part.shape)) for part, piece in zip(parts, buffer.split(sizes), strict=True)]
        for part, piece in pairs if read else ():
            piece.copy_(part)
        if written:
            self.steps.append(lambda: [part.copy_(piece) for part, piece in pairs])
        return buffer

    def deliver(self) -> None:
        """Run the steps, the last one added first."""
        if self.steps:
            # The tensors may have been made in that mode, and this may be another thread.
            with torch.inference_mode():
                while self.steps:
                    self.steps.pop()()

    def _data(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not torch.Tensor:
            tensor = _unwrapped(tensor)
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise TypeError("the mpicache back end takes dense tensors, and this one is sparse, nested or quantized")
        if not (tensor.is_cuda or tensor.is_cpu):
            raise ValueError(f"the mpicache back end takes CPU and CUDA tensors, and this one is on {tensor.device}")
        if tensor.device != self.device:
            raise ValueError(f"the tensors of a call must be on one device, not on {self.device} and {tensor.device}")
        # Unlike detach, it hides our writes from autograd's version check, as those of the other back ends are hidden.
        self.tensors.append(data := tensor.data)
        return data


def check_types(*tensors: Tensor) -> None:
    if len(types := {tensor.dtype for tensor in tensors}) > 1:
        raise TypeError(f"the tensors of a call must have one type, not {' and '.join(sorted(map(str, types)))}")


def _unwrapped(tensor: Tensor) -> Tensor:
    """PyTorch's dispatcher, which would do this, is not on the way to a process group that is written in Python."""
    if hasattr(tensor, "trigger_wait"):
        return tensor.trigger_wait()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own to communicate: pass its local tensor")
    return tensor
