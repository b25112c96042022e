"""PyTorch's rules for CUDA streams, and graphs."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import internals
import mpicache

from .common import RANK, RANKS, SIZE, close, finish, with_gaps
from .training import problem, trained

COUNT, TOTAL = 1 << 18, SIZE * (SIZE + 1) / 2


def late_input():
    """A tensor that gets this rank's values after a kernel of about 0.1 s, on the current stream."""
    x = torch.zeros(COUNT, device="cuda")
    torch.cuda._sleep(200_000_000)
    return x.add_(RANK + 1)


def is_all(x, value):
    return bool((x == value).all())


def warm_up():
    """The first use of a kernel or an allocation may wait for the GPU."""
    for async_op in False, True:
        finish(dist.all_reduce(x := late_input(), async_op=async_op))
        assert is_all(x.clone(), TOTAL)
    dist.barrier()


def check_that_calls_follow_the_stream_and_do_not_wait_for_it(device):
    warm_up()
    for stream in torch.cuda.current_stream(), torch.cuda.Stream():
        for async_op in False, True:
            with torch.cuda.stream(stream):
                # The second pass has its memory from the allocator's cache.
                for is_warm in False, True:
                    x = y = None
                    dist.barrier()
                    work = dist.all_reduce(x := late_input(), async_op=async_op)
                    was_pending = not (async_op and work.is_completed())
                    finish(work)
                    was_pending &= not stream.query()
                    y = x.clone()
                    assert is_all(y, TOTAL), (stream, async_op)
                    assert was_pending or not is_warm, f"the call waited for the GPU: {stream}, {async_op}"


def check_that_another_stream_can_wait(device):
    warm_up()
    for wait in (
        lambda work: work.wait() and work.result()[0],
        lambda work: work.get_future().wait()[0],
        lambda work: work.get_future().then(lambda future: future.value()[0].clone()).wait(),
    ):
        work = dist.all_reduce(late_input(), async_op=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert is_all(wait(work).clone(), TOTAL)
        dist.barrier()


def check_that_the_current_stream_runs_beside_an_asynchronous_call_unless_the_gpu_is_shared(device):
    warm_up()
    own_gpu = internals.parameter("own_gpu") or torch.cuda.device_count() >= SIZE
    work = dist.all_reduce(x := torch.full((COUNT,), 1.0, device="cuda") if RANK == 0 else late_input(), async_op=True)
    torch.cuda.current_stream().synchronize()
    was_pending = not work.is_completed()
    work.wait()
    assert is_all(x, TOTAL) and (RANK or was_pending == own_gpu)


def check_that_the_calls_of_a_group_keep_their_order_on_any_streams(device):
    y = torch.empty(SIZE, COUNT, device="cuda")
    for async_op in False, True, False:
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(x := late_input(), async_op=True)
        finish(dist.all_gather_into_tensor(y, x, async_op=async_op))
        assert is_all(y, TOTAL)


def check_a_tensor_that_is_freed_at_once(device):
    warm_up()
    y = torch.empty(SIZE, COUNT, device="cuda")
    # This keeps the side stream busy, and leaves the current one free to reuse the input's memory.
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.all_reduce(late_input(), async_op=True)
    work = dist.all_gather_into_tensor(y, torch.full((COUNT,), RANK + 1.0, device="cuda"), async_op=True)
    others = [torch.full((COUNT,), -1.0, device="cuda") for _ in range(8)]
    work.wait()
    assert all(is_all(y[rank], rank + 1) for rank in RANKS) and all(is_all(each, -1) for each in others)


def check_that_a_barrier_waits_for_the_gpu(device):
    work = dist.all_reduce(x := late_input(), async_op=True)
    dist.barrier()
    assert work.is_completed() and is_all(x, TOTAL)


def check_messages_follow_the_stream(device):
    with torch.cuda.stream(torch.cuda.Stream()):
        works = [dist.irecv(y := late_input(), (RANK - 1) % SIZE), dist.isend(late_input(), (RANK + 1) % SIZE)]
        for work in works:
            work.wait()
        assert is_all(y, (RANK - 1) % SIZE + 1)


def replays(async_op):
    x, y = torch.zeros(COUNT, device="cuda"), torch.zeros(SIZE, 8, device="cuda")

    def step():
        finish(dist.all_reduce(z := x * (RANK + 1), async_op=async_op))
        finish(dist.all_reduce(mean := with_gaps(z[:8] + RANK), dist.ReduceOp.AVG, async_op=async_op))
        finish(dist.all_gather_into_tensor(y, mean + RANK, async_op=async_op))
        return z

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        z = step()
    for value in range(20):
        x.fill_(value)
        graph.replay()
        dist.all_reduce(between := torch.ones(4, device="cuda"))
        assert is_all(z, value * TOTAL) and is_all(between, SIZE)
        close(y[:, 0], value * TOTAL + (SIZE - 1) / 2 + torch.arange(SIZE))


def check_a_graph_of_synchronous_calls(device):
    replays(async_op=False)


def check_a_graph_of_asynchronous_calls(device):
    replays(async_op=True)


def check_a_graph_of_a_ddp_step(device):
    model, batches = problem(device)
    alone = copy.deepcopy(model)
    trained(alone, batches[:1])
    batch, stream = batches[1, RANK].clone(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        replica = DistributedDataParallel(model)
        # DDP times its first ten steps with events, which a capture forbids.
        for _ in range(11):
            replica(batch).square().mean().backward()
    torch.cuda.synchronize()
    replica.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        replica(batch).square().mean().backward()
    batch.copy_(batches[0, RANK])
    graph.replay()
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        close(ours.grad, theirs.grad)


def check_that_a_message_refuses_a_capture(device):
    x = torch.zeros(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(mpicache.UnsupportedError, match="cannot be captured"):
            dist.isend(x, (RANK + 1) % SIZE)


def check_synchronized_batch_norm(device):
    torch.manual_seed(0)
    batch = torch.randn(SIZE, 4, 3).to(device)
    close(
        torch.nn.SyncBatchNorm(3).to(device)(batch[RANK]),
        torch.nn.BatchNorm1d(3).to(device)(batch.flatten(0, 1)).view_as(batch)[RANK],
    )
