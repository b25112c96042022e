"""Sends and receives."""

import gc

import torch
import torch.distributed as dist
from mpi4py import MPI

from .common import RANK, RANKS, SIZE, equal, gloo, values, with_gaps

NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def shift(x, y, group=None):
    batch = [dist.P2POp(dist.isend, x, NEXT, group), dist.P2POp(dist.irecv, y, PREVIOUS, group)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return y


def check_batches(device):
    for count in 1, 1000, 1 << 20:
        expected = shift(x := values((count,)), torch.empty(count), gloo())
        equal(shift(x.to(device).requires_grad_(), torch.empty(count, device=device)), expected)
        equal(shift(with_gaps(x.detach().to(device)), with_gaps(torch.zeros(count, device=device))), expected)
    for dtype in torch.bool, torch.bfloat16, torch.complex64, torch.float8_e5m2:
        y = shift(values((6,), dtype).to(device), torch.empty(6, dtype=dtype, device=device))
        equal(y, values((6,), dtype, PREVIOUS))
    equal(shift(torch.empty(0, device=device), torch.empty(0, device=device)), torch.empty(0))


def check_blocking_calls_and_any_source(device):
    x = torch.full((4,), RANK, device=device)
    if RANK:
        dist.send(x, 0, tag=5)
        assert dist.recv(x, 0) == 0 and x.tolist() == [-RANK] * 4
        dist.recv_object_list(items := [None], 0)
        assert items == [{"to": RANK}]
        return
    sources = []
    for _ in RANKS[1:]:
        sources.append(dist.recv(x, tag=5))
        assert x.tolist() == [sources[-1]] * 4
        dist.send(-x, sources[-1])
        dist.send_object_list([{"to": sources[-1]}], sources[-1])
    assert sorted(sources) == list(RANKS[1:])


def check_tags_futures_and_dropped_sends(device):
    futures = [
        dist.irecv(with_gaps(torch.zeros(50_000, device=device)), PREVIOUS, tag=tag).get_future() for tag in (2, 1)
    ]
    for tag in 1, 2:
        dist.isend(values((50_000,), seed=tag).to(device), NEXT, tag=tag)
    equal([future.wait()[0] for future in futures], [values((50_000,), rank=PREVIOUS, seed=tag) for tag in (2, 1)])
    dist.barrier()


def check_a_dropped_send_outlives_its_group(device):
    group = dist.new_group()
    if RANK == 0:
        dist.isend(torch.full((1 << 18,), 5.0, device=device), 1, group)
        dist.destroy_process_group(group)
        del group
        gc.collect()
        torch.zeros(1 << 18, device=device)
    MPI.COMM_WORLD.Barrier()
    if RANK == 1:
        dist.recv(x := torch.zeros(1 << 18, device=device), 0, group)
        assert bool((x == 5).all())
    if RANK:
        dist.destroy_process_group(group)


def check_that_a_receive_of_the_program_takes_nothing_from_a_new_group(device):
    request = MPI.COMM_WORLD.irecv()
    dist.destroy_process_group(dist.new_group())
    MPI.COMM_WORLD.send("ours", RANK)
    assert request.wait() == "ours"
