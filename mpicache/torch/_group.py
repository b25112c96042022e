"""The process group: each of torch.distributed's calls as calls of a wrapped communicator."""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from mpi4py import MPI

from .._errors import UnsupportedError
from .._mpi.classes import Intracomm
from . import _compiled_ops, _reductions
from ._backend import NAME
from ._buffers import Buffers, Tensor, bounded, check_types, counted, for_copy, is_plain, overlap
from ._comparisons import Blocks
from ._job import WORLD
from ._operation import Lane, Operation, current_stream
from ._reductions import PLAIN_OPS
from ._work import DONE, Batch, MessageWork, Work, explain, finish_all

Tensors = Sequence[Tensor]
_c10d = torch._C._distributed_c10d
_IN_PLACE, _TENSOR, _STRIDED = MPI.IN_PLACE, torch.Tensor, torch.strided
_LARGEST_TAG: Any = WORLD.Get_attr(MPI.TAG_UB)
# What a caller gets who leaves the options out: an asynchronous call, with SUM and root 0.
_DEFAULTS = _c10d.ReduceOptions()


class Group(dist.ProcessGroup):  # type: ignore[misc]
    """A process group that is its own back end. PyTorch names the methods, and differently in each version."""

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, store: Any, comm: Intracomm, timeout: timedelta) -> None:
        super().__init__(comm.rank, comm.size)
        self._comm, self._lane, self._rank, self._size = comm, Lane(comm), comm.rank, comm.size
        self._store, self._monitor = store, comm._open_engine().monitor
        self._name = self._description = ""
        self.set_timeout(timeout)
        _compiled_ops.serve(Group)
        # Checkpoints and object collectives choose a device from these.
        for device in "cpu", "cuda":
            self._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM)

    def allreduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        if type(tensors) is not list or type(opts) is not _c10d.AllreduceOptions:
            tensors, opts = _listed(tensors), _options(opts)
        # The general way below takes as long as the call itself.
        if len(tensors) == 1 and not (opts.asyncOp or self._lane.is_closed or self._lane.needs_one_form):
            tensor = tensors[0]
            is_dense = type(tensor) is _TENSOR and tensor.layout is _STRIDED and not tensor.requires_grad
            # A ReduceOp's hash is its number, and is the quickest way to that.
            op = is_dense and PLAIN_OPS.get((hash(opts.reduceOp), tensor.dtype))
            if op and is_plain(tensor) and tensor.numel() and (tensor.is_cuda or tensor.is_cpu):
                try:
                    stream = self._lane.in_order(current_stream(tensor.get_device())) if tensor.is_cuda else None
                    self._comm.Allreduce(_IN_PLACE, tensor, op, stream=stream)
                except Exception as error:
                    explain(error)
                    raise
                return DONE
        with Operation(self._lane, "all_reduce", opts.asyncOp, tensors) as operation:
            self._allreduce(operation, operation.in_place(_only(tensors)), opts)
        return operation.work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        with Operation(self._lane, "all_reduce_coalesced", opts.asyncOp, tensors) as operation:
            operation.details.append(f"{len(tensors)} tensors of {len({each.dtype for each in tensors})} types")
            for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
                alike = [tensor for tensor in tensors if tensor.dtype is dtype]
                buffer = operation.joined(alike, read=True, written=True) if alike[1:] else operation.in_place(alike[0])
                self._allreduce(operation, buffer, opts)
        return operation.work

    def reduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        with Operation(self._lane, "reduce", opts.asyncOp, tensors) as operation:
            recv = operation.in_place(_only(tensors)) if self._is_root(opts) else None
            send = operation.source(_only(tensors)) if recv is None else recv
            send, op = _reductions.prepare(operation, opts.reduceOp, self._size, send, recv)
            operation.call_unless_empty(send, "Reduce", _IN_PLACE if send is recv else send, recv, op, opts.rootRank)
        return operation.work

    def broadcast(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        tensors, opts = _listed(tensors), _options(opts)
        with Operation(self._lane, "broadcast", opts.asyncOp, tensors) as operation:
            buffer = (operation.source if self._is_root(opts) else operation.target)(_only(tensors))
            operation.call_unless_empty(buffer, "Bcast", for_copy(buffer), opts.rootRank)
        return operation.work

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        if isinstance(inputs, _TENSOR):
            outputs, inputs = [outputs], [inputs]
        with Operation(self._lane, "all_gather", opts.asyncOp, _flat(outputs), inputs) as operation:
            self._allgather_list(operation, _only(outputs), _only(inputs))
        return operation.work

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        """`outputs` has a list for each rank."""
        with Operation(self._lane, "all_gather_coalesced", opts.asyncOp, _flat(outputs), inputs) as operation:
            if any(len(of_rank) != len(inputs) for of_rank in outputs):
                raise ValueError(f"each list of outputs must have {len(inputs)} tensors, as the list of inputs has")
            operation.details.append(f"{len(inputs)} tensors")
            for index, tensor in enumerate(inputs):
                self._allgather_list(operation, [of_rank[index] for of_rank in outputs], tensor)
        return operation.work

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        with Operation(self._lane, "all_gather_into_tensor", opts.asyncOp, [output], [input]) as operation:
            self._all_gather(operation, output, input)
        return operation.work

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        with Operation(self._lane, "all_gather_into_tensor", opts.asyncOp, outputs, inputs) as operation:
            operation.details.append(f"{len(inputs)} tensors")
            for output, input in zip(outputs, inputs, strict=True):
                self._all_gather(operation, output, input)
        return operation.work

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        with Operation(self._lane, "gather", opts.asyncOp, _flat(outputs), inputs) as operation:
            send, recv = operation.source(_only(inputs)), None
            if self._is_root(opts):
                self._check_blocks("gather_list", _only(outputs), send, even=True)
                recv = for_copy(operation.joined(outputs[0], written=True))
            operation.call_unless_empty(send, "Gather", for_copy(send), recv, opts.rootRank)
        return operation.work

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        with Operation(self._lane, "gather_single", opts.asyncOp, [output], [input]) as operation:
            send, recv = operation.source(input), None
            if self._is_root(opts):
                self._check_whole("output", recv := operation.target(output), send)
                send, recv = _apart(send, recv), for_copy(recv)
            operation.call_unless_empty(send, "Gather", for_copy(send), recv, opts.rootRank)
        return operation.work

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = _DEFAULTS) -> Work:
        with Operation(self._lane, "scatter", opts.asyncOp, outputs) as operation:
            send, recv = None, operation.target(_only(outputs))
            if self._is_root(opts):
                self._check_blocks("scatter_list", _only(inputs), recv, even=True)
                send = for_copy(operation.joined(inputs[0], read=True))
            operation.call_unless_empty(recv, "Scatter", send, for_copy(recv), opts.rootRank)
        return operation.work

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = _DEFAULTS) -> Work:
        with Operation(self._lane, "reduce_scatter", opts.asyncOp, outputs) as operation:
            recv = operation.target(_only(outputs))
            counts = self._check_blocks("input_list", _only(inputs), recv)
            send = operation.joined(inputs[0], read=True)
            send, op = _reductions.prepare(operation, opts.reduceOp, self._size, send, recv)
            if len(set(counts)) == 1:
                operation.call_unless_empty(recv, "Reduce_scatter_block", send, recv, op)
            else:
                blocks = Blocks(recv.dtype, counts, [recv.numel()] * self._size)
                operation.call_uneven(blocks, "Reduce_scatter", send, recv, counts, op)
        return operation.work

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        with Operation(self._lane, "reduce_scatter_tensor", opts.asyncOp, [output], [input]) as operation:
            self._reduce_scatter(operation, output, input, opts)
        return operation.work

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        with Operation(self._lane, "reduce_scatter_tensor", opts.asyncOp, outputs, inputs) as operation:
            operation.details.append(f"{len(inputs)} tensors")
            for output, input in zip(outputs, inputs, strict=True):
                self._reduce_scatter(operation, output, input, opts)
        return operation.work

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        with Operation(self._lane, "all_to_all", opts.asyncOp, outputs, inputs) as operation:
            sent = self._check_blocks("input_tensor_list", inputs, None)
            received = self._check_blocks("output_tensor_list", outputs, inputs[self._rank])
            send, recv = operation.joined(inputs, read=True), operation.joined(outputs, written=True)
            _alltoallv(operation, send, sent, recv, received)
        return operation.work

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = _DEFAULTS
    ) -> Work:
        with Operation(self._lane, "all_to_all_single", opts.asyncOp, [output]) as operation:
            send, recv = operation.source(input), operation.target(output)
            check_types(send, recv)
            send = _apart(send, recv)
            sent, received = self._split("input", send, input_rows), self._split("output", recv, output_rows)
            if sent[self._rank] != received[self._rank]:
                raise ValueError(
                    f"this rank sends itself {sent[self._rank]} elements, but expects {received[self._rank]}"
                )
            if len(input_rows) or len(output_rows):
                _alltoallv(operation, send, sent, recv, received)
            else:
                operation.call_unless_empty(send, "Alltoall", for_copy(send), for_copy(recv))
        return operation.work

    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = _DEFAULTS) -> Work:
        """It also waits for this rank's earlier collectives, as Gloo's does, and for its stream, as NCCL's does."""
        self._lane.wait_for_gpu()
        usual = self._monitor.timeout
        if opts.timeout > timedelta(0):
            self._monitor.timeout = opts.timeout.total_seconds()
        try:
            with Operation(self._lane, "barrier", opts.asyncOp, []) as operation:
                operation.steps.append(functools.partial(finish_all, self._lane.pending.collectives()))
                operation.meet(MPI.LXOR)
        finally:
            self._monitor.timeout = usual
        return operation.work

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """The error of any call that times out names all the missing ranks."""
        opts = _c10d.BarrierOptions()
        opts.timeout, opts.asyncOp = timeout, False
        self.barrier(opts)

    def send(self, tensors: Tensors, dst: int, tag: int) -> Work:
        buffers = self._for_message(tensors, dst, tag)
        request = self._comm.Isend(for_copy(buffers.source(tensors[0])), dst, tag)
        label = f"a send to rank {dst} of {self._monitor.name}"
        return self._lane.started(
            MessageWork(label, tensors, buffers, request, self._lane.pending, self._timeout, None)
        )

    def recv(self, tensors: Tensors, src: int | None, tag: int) -> Work:
        buffers = self._for_message(tensors, src, tag)
        buffer = for_copy(buffers.target(tensors[0]))
        with bounded(buffer) as spec:
            request = self._comm.Irecv(spec, MPI.ANY_SOURCE if src is None else src, tag)
        label = f"a receive from {'any rank' if src is None else f'rank {src}'} of {self._monitor.name}"
        work = MessageWork(label, tensors, buffers, request, self._lane.pending, self._timeout, buffer.nbytes)
        return self._lane.started(work)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    recvAnysource = recv_anysource

    def _start_coalescing(self, device: Any) -> None:
        self._lane.batch = []

    def _end_coalescing(self, device: Any) -> Work:
        works, self._lane.batch = self._lane.batch, None
        return Batch(works or [])

    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        limits = timeout.total_seconds(), self._comm._open_engine().local.settings.timeout
        self._monitor.timeout = min(filter(None, limits), default=None)

    def shutdown(self) -> None:
        """Finish this rank's collectives, and free the communicator."""
        if self._lane.is_closed or MPI.Is_finalized():
            self.abort()
            return
        finish_all(self._lane.pending.collectives())
        self._lane.wait_for_gpu()
        self._lane.leave("it has destroyed the process group")
        self.abort()
        # A late rank may still use one that has failed.
        if not self._monitor.failure:
            self._comm.Free()

    def abort(self) -> None:
        """Stop using the communicator. Freeing it could wait for the other ranks."""
        self._lane.is_closed = True
        self._lane.pending.abandon()

    def _get_backend(self, device: Any) -> Self:
        return self

    get_backend = _get_backend

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _allreduce(self, operation: Operation, buffer: Tensor, opts: Any) -> None:
        send, op = _reductions.prepare(operation, opts.reduceOp, self._size, buffer, buffer)
        operation.call_unless_empty(buffer, "Allreduce", _IN_PLACE if send is buffer else send, buffer, op)

    def _all_gather(self, operation: Operation, output: Tensor, input: Tensor) -> None:
        send, recv = operation.source(input), operation.target(output)
        self._check_whole("output", recv, send)
        in_place = send.data_ptr() == recv.data_ptr() + self._rank * send.nbytes
        spec = _IN_PLACE if in_place else for_copy(_apart(send, recv))
        operation.call_unless_empty(send, "Allgather", spec, for_copy(recv))

    def _reduce_scatter(self, operation: Operation, output: Tensor, input: Tensor, opts: Any) -> None:
        send, recv = operation.source(input), operation.target(output)
        self._check_whole("input", send, recv)
        send, op = _reductions.prepare(operation, opts.reduceOp, self._size, send, recv)
        operation.call_unless_empty(recv, "Reduce_scatter_block", _apart(send, recv), recv, op)

    def _allgather_list(self, operation: Operation, outputs: Tensors, input: Tensor) -> None:
        send = operation.source(input)
        counts = self._check_blocks("the list of outputs", outputs, send)
        recv = operation.joined(outputs, written=True)
        if len(set(counts)) == 1:
            operation.call_unless_empty(send, "Allgather", for_copy(send), for_copy(recv))
        else:
            blocks = Blocks(send.dtype, [send.numel()] * self._size, counts)
            operation.call_uneven(blocks, "Allgatherv", for_copy(send), counted(recv, counts))

    def _for_message(self, tensors: Tensors, peer: int | None, tag: int) -> Buffers:
        self._lane.check()
        tensor = _only(tensors)
        if peer is not None and not 0 <= peer < self._size:
            raise ValueError(f"there is no rank {peer} in a group of {self._size}")
        if not 0 <= tag <= _LARGEST_TAG:
            raise ValueError(f"a tag must be from 0 to {_LARGEST_TAG} on this MPI library, not {tag}")
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError("a send or a receive waits for the GPU, so it cannot be captured into a CUDA graph")
        return Buffers(tensor.device)

    def _is_root(self, opts: Any) -> bool:
        if not 0 <= opts.rootRank < self._size:
            raise ValueError(f"the root is {opts.rootRank}, in a group of {self._size} ranks")
        return bool(opts.rootRank == self._rank)

    def _check_whole(self, name: str, whole: Tensor, block: Tensor) -> None:
        check_types(whole, block)
        if whole.numel() != block.numel() * self._size:
            raise ValueError(
                f"the {name} has {whole.numel()} elements, not {block.numel()} for each of {self._size} ranks"
            )

    def _check_blocks(self, name: str, blocks: Tensors, own: Tensor | None, even: bool = False) -> list[int]:
        """The sizes of a list with a tensor for each rank. This rank's, or if `even` all, must be like `own`."""
        counts = [block.numel() for block in blocks]
        if len(counts) != self._size:
            raise ValueError(f"{name} has {len(counts)} tensors, in a group of {self._size} ranks")
        if own is not None:
            check_types(own, *blocks)
            for rank in range(self._size) if even else [self._rank]:
                if counts[rank] != own.numel():
                    raise ValueError(f"tensor {rank} of {name} has {counts[rank]} elements, not {own.numel()}")
        return counts

    def _split(self, name: str, tensor: Tensor, rows: list[int]) -> list[int]:
        """The number of elements for each rank, from the number of rows, which by default are divided evenly."""
        total = len(tensor) if tensor.dim() else 1
        rows = [int(each) for each in rows] or [total // self._size] * self._size
        if len(rows) != self._size or sum(rows) != total or min(rows) < 0:
            raise ValueError(f"the {name}'s {total} rows cannot be split as {rows} among {self._size} ranks")
        return [each * tensor.shape[1:].numel() for each in rows]


def _alltoallv(operation: Operation, send: Tensor, sent: list[int], recv: Tensor, received: list[int]) -> None:
    operation.call_uneven(Blocks(send.dtype, sent, received), "Alltoallv", counted(send, sent), counted(recv, received))


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"a call takes one tensor, or one list of them, for each process, not {len(items)}")
    return items[0]


def _flat(lists: Sequence[Tensors]) -> Tensors:
    return [tensor for each in lists for tensor in each]


def _apart(send: Tensor, recv: Tensor) -> Tensor:
    """`send`, or a copy if it shares memory with `recv`, which PyTorch allows and MPI does not."""
    return send.clone() if overlap(send, recv) else send


def _listed(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, _TENSOR) else list(tensors)


def _options(given: Any) -> Any:
    """A group's own methods also take a bare op or root."""
    if hasattr(given, "asyncOp"):
        return given
    opts = _c10d.ReduceOptions()
    setattr(opts, "rootRank" if isinstance(given, int) else "reduceOp", given)
    return opts
