"""Ranks that disagree, bad arguments, and ranks that do not come."""

import functools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI
from torch.nn.parallel import DistributedDataParallel

from mpicache import MismatchError

from .common import LAST, RANK, SIZE, finish

ODD, SHORT = RANK == LAST, timedelta(seconds=0.3)
premul = dist._make_nccl_premul_sum


def still_works(device):
    dist.all_reduce(x := torch.ones(2, device=device))
    assert x.tolist() == [SIZE] * 2


def check_different_calls(device):
    ones = functools.partial(torch.ones, device=device)
    other_type = torch.int32 if ODD else torch.float32
    for async_op in False, True:
        for call in (
            functools.partial(dist.all_reduce, ones(4), dist.ReduceOp.MAX if ODD else dist.ReduceOp.SUM),
            functools.partial(dist.all_reduce, ones(4), dist.ReduceOp.AVG if ODD else dist.ReduceOp.SUM),
            functools.partial(dist.all_reduce, ones(4), premul(1.0) if ODD else dist.ReduceOp.AVG),
            functools.partial(dist.all_reduce, ones(4 + ODD)),
            functools.partial(dist.all_reduce, ones(4 * ODD)),
            functools.partial(dist.all_reduce, ones(1 << 20 + ODD)),
            functools.partial(dist.all_reduce, ones(4, dtype=other_type)),
            functools.partial(dist.broadcast, ones(4), int(ODD)),
            functools.partial(dist.broadcast, ones(4 + ODD), 0),
            functools.partial(dist.broadcast, ones(4, dtype=other_type), 0),
            functools.partial(dist.broadcast, ones(4), 0) if ODD else functools.partial(dist.all_reduce, ones(4)),
            functools.partial(dist.all_gather_into_tensor, ones(SIZE, 4 + ODD), ones(4 + ODD)),
            functools.partial(dist.all_to_all_single, ones(SIZE), ones(SIZE + ODD), [1] * SIZE, [1 + ODD] + [1] * LAST),
        ):
            with pytest.raises(MismatchError):
                finish(call(async_op=async_op))
                pytest.fail(f"no error from {call}, with async_op={async_op}")
            assert bool((call.args[0] == 1).all())
        with pytest.raises(MismatchError, match=f"rank 0 sends 1 elements .* to rank {LAST}, which expects 2"):
            dist.all_to_all([ones(1 + ODD * (rank == 0)) for rank in range(SIZE)], [ones(1)] * SIZE, async_op=async_op)
        with pytest.raises(MismatchError, match="stands for a barrier"):
            finish(dist.barrier(async_op=async_op) if ODD else dist.all_reduce(ones(4), async_op=async_op))
    still_works(device)


def check_that_a_coalesced_call_which_fails_leaves_the_ranks_in_step(device):
    ones = functools.partial(torch.ones, device=device)
    for sizes in [2 * SIZE + ODD, 2 * SIZE], [2 * SIZE] * (2 + ODD):
        with pytest.raises(ValueError):
            dist.group.WORLD.allgather_into_tensor_coalesced([*map(ones, sizes)], [ones(2) for _ in sizes]).wait()
        dist.all_gather_into_tensor(ranks := ones(2 * SIZE), ones(2) * RANK)
        assert ranks[::2].tolist() == [*range(SIZE)]


def check_that_a_receive_which_timed_out_takes_no_message(device):
    group, (first, second) = dist.new_group(), torch.zeros(2, 3, device=device)
    if RANK == 0:
        group.set_timeout(SHORT)
        with pytest.raises(TimeoutError):
            dist.recv(first, LAST, group)
        group.set_timeout(timedelta(seconds=60))
    MPI.COMM_WORLD.Barrier()
    if ODD:
        dist.send(second + 1, 0, group)
    elif RANK == 0:
        dist.recv(second, LAST, group)
        assert (first.tolist(), second.tolist()) == ([0] * 3, [1] * 3)
    dist.destroy_process_group(group)


def check_a_mismatch_in_ddp(device):
    replica = DistributedDataParallel(torch.nn.Linear(3, 3).to(device))
    loss = replica(torch.ones(3, device=device)).sum()
    with pytest.raises((MismatchError, RuntimeError), match="different calls"):
        dist.barrier() if ODD else loss.backward()
    still_works(device)


def check_bad_arguments_on_one_rank(device):
    x, whole = torch.ones(4, device=device), torch.ones(4 * SIZE, device=device)
    for good, bad, words in (
        ((dist.all_reduce, x), (dist.all_reduce, x.cpu().to_sparse()), "sparse"),
        ((dist.all_reduce, x), (dist.all_reduce, x.to("meta")), "on meta"),
        ((dist.all_reduce, x), (dist.all_reduce, x, dist.ReduceOp.BAND), "BAND does not apply to torch.float32"),
        ((dist.all_gather_into_tensor, whole, x), (dist.all_gather_into_tensor, x, x), "the output has 4 elements"),
        ((dist.reduce_scatter_tensor, x, whole), (dist.reduce_scatter_tensor, x, whole.double()), "one type"),
        ((dist.all_gather, [x] * SIZE, x), (dist.all_gather, [x] * LAST, x), f"has {LAST} tensors"),
        ((dist.all_to_all_single, whole, whole), (dist.all_to_all_single, x, x, [9] * SIZE), "cannot be split"),
    ):
        function, *arguments = bad if ODD else good
        for async_op in False, True:
            with pytest.raises((TypeError, ValueError) if ODD else MismatchError, match=words):
                finish(function(*arguments, async_op=async_op))
    with pytest.raises(ValueError, match="a tag must be"):
        dist.isend(x, 0, tag=-1)
    still_works(device)


def check_messages_of_the_wrong_size(device):
    for count, words in (3, "16 bytes, and 12 were sent"), (5, "16 bytes, and more were sent"):
        if RANK == 0:
            dist.send(torch.ones(count, device=device), LAST)
        elif ODD:
            with pytest.raises(MismatchError, match=words):
                dist.recv(torch.ones(4, device=device), 0)
    long = torch.zeros(100_000)
    if RANK == 0:
        dist.send(long + 1, LAST)
    elif ODD:
        with pytest.raises(MismatchError, match="more were sent"):
            dist.recv(long[:100], 0)
        assert not long[100:].any()
    still_works(device)


def check_timeouts(device):
    x = torch.ones(4, device=device)
    for call, words in (
        (lambda group: dist.all_reduce(x, group=group), f"Not arrived: rank {LAST}"),
        (lambda group: dist.broadcast(x, 0, group, async_op=True).get_future().wait(), f"Not arrived: rank {LAST}"),
        (lambda group: dist.barrier(group), f"Not arrived: rank {LAST}"),
        (lambda group: dist.recv(x, LAST, group), f"a receive from rank {LAST} .* has waited 0.3 s"),
    ):
        MPI.COMM_WORLD.Barrier()
        group = dist.new_group()
        group.set_timeout(SHORT)
        if not ODD:
            # An error that comes through a future is PyTorch's.
            with pytest.raises((TimeoutError, RuntimeError), match=words):
                call(group)
        MPI.COMM_WORLD.Barrier()
        dist.distributed_c10d._abort_process_group(group)
    still_works(device)
