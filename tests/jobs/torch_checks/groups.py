"""Making and destroying groups."""

import os
import weakref

import pytest
import torch
import torch.distributed as dist

from .common import LAST, RANK, RANKS, SIZE, start


def sum_of_ranks(device, group=None):
    dist.all_reduce(x := torch.tensor([RANK], device=device), group=group)
    return x.item()


def check_subgroups(device):
    ends, alone = dist.new_group([0, LAST]), dist.new_group([LAST])
    if RANK in (0, LAST):
        assert (dist.get_backend(ends), ends.size(), ends.rank()) == ("mpicache", 2, int(RANK == LAST))
        assert sum_of_ranks(device, ends) == LAST
        dist.broadcast(x := torch.tensor([RANK], device=device), LAST, ends)
        assert x.item() == LAST
        dist.send(x, 0, ends) if RANK else None
        assert RANK or dist.recv(x, group=ends) == LAST
    if RANK == LAST:
        assert sum_of_ranks(device, alone) == LAST
    dist.destroy_process_group(ends)
    dist.destroy_process_group(alone)
    members = RANKS[RANK % 2 :: 2]
    half = dist.new_group(list(members), use_local_synchronization=True)
    assert sum_of_ranks(device, half) == sum(members)
    dist.destroy_process_group(half)
    with pytest.raises(ValueError, match="has been destroyed"):
        half.allreduce([torch.ones(1, device=device)])


def check_the_store_and_that_nothing_listens(device):
    dist.destroy_process_group()
    before = listeners()
    start()
    store = dist.distributed_c10d._get_default_store()
    store.set(f"from {RANK}", str(RANK))
    assert [store.get(f"from {rank}") for rank in RANKS] == [b"%d" % rank for rank in RANKS]
    assert (dist.get_rank(), dist.get_world_size(), sum_of_ranks(device)) == (RANK, SIZE, sum(RANKS))
    assert listeners() <= before


def listeners():
    """This process's listening TCP sockets."""
    ours = {os.path.realpath(f"/proc/self/fd/{name}").rpartition("/")[2] for name in os.listdir("/proc/self/fd")}
    rows = []
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as lines:
            rows += map(str.split, lines)
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in ours}


def check_that_calls_let_go_of_their_tensors(device):
    for wait in lambda work: work.wait(), lambda work: work.get_future().wait(), lambda work: None:
        x = torch.ones(8, device=device)
        storage = weakref.ref(x.untyped_storage())
        wait(dist.all_reduce(x, dist.ReduceOp.AVG, async_op=True))
        del x
        for _ in range(100):
            dist.barrier()
        assert storage() is None
