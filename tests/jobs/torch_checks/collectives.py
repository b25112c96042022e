"""Every collective against Gloo's, and where Gloo has none, against the definition."""

import functools
import itertools

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

from .common import LAST, RANK, RANKS, SIZE, close, equal, finish, gloo, values, with_gaps

# A case gets `new(*shape, seed)`, which makes this rank's input, and the keywords of its call. It returns the results.


def all_reduce(new, **keywords):
    finish(dist.all_reduce(x := new(5, 3), **keywords))
    return [x]


def all_reduce_coalesced(new, **keywords):
    finish(dist.all_reduce_coalesced(xs := [new(5, 3), new(2, seed=1)], **keywords))
    return xs


def reduce(new, **keywords):
    finish(dist.reduce(x := new(5, 3), LAST, **keywords))
    return [x] * (RANK == LAST)


def reduce_scatter(new, **keywords):
    finish(dist.reduce_scatter(y := new(2, 3), [new(2, 3, seed=rank) for rank in RANKS], **keywords))
    return [y]


def reduce_scatter_tensor(new, **keywords):
    finish(dist.reduce_scatter_tensor(y := new(2, 3), x := new(2 * SIZE, 3, seed=1), **keywords))
    equal(x, new(2 * SIZE, 3, seed=1), "the input has changed")
    return [y]


def broadcast(new, **keywords):
    finish(dist.broadcast(x := new(5, 3), LAST, **keywords))
    return [x]


def all_gather(new, **keywords):
    finish(dist.all_gather(ys := [new(2, 3) for _ in RANKS], new(2, 3, seed=1), **keywords))
    return ys


def all_gather_into_tensor(new, **keywords):
    finish(dist.all_gather_into_tensor(y := new(2 * SIZE, 3), new(2, 3, seed=1), **keywords))
    return [y]


def all_gather_coalesced(new, **keywords):
    ys = [[new(2, 3), new(4)] for _ in RANKS]
    finish(dist.all_gather_coalesced(ys, [new(2, 3, seed=1), new(4, seed=2)], **keywords))
    return [y for of_rank in ys for y in of_rank]


def gather(new, **keywords):
    ys = [new(2, 3) for _ in RANKS] if RANK == LAST else None
    finish(dist.gather(new(2, 3, seed=1), ys, LAST, **keywords))
    return ys or []


def scatter(new, **keywords):
    xs = [new(2, 3, seed=rank + 1) for rank in RANKS] if RANK == LAST else None
    finish(dist.scatter(y := new(2, 3), xs, LAST, **keywords))
    return [y]


def all_to_all_single(new, **keywords):
    finish(dist.all_to_all_single(y := new(2 * SIZE, 3), new(2 * SIZE, 3, seed=1), **keywords))
    return [y]


def all_to_all_uneven(new, **keywords):
    """Rank 0 sends nothing at all."""
    sent, received = [RANK * (rank + 1) for rank in RANKS], [rank * (RANK + 1) for rank in RANKS]
    finish(dist.all_to_all_single(y := new(sum(received), 3), new(sum(sent), 3, seed=1), received, sent, **keywords))
    return [y]


REDUCTIONS = all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_tensor
COPIES = broadcast, all_gather, all_gather_into_tensor, all_gather_coalesced, gather, scatter
COPIES += all_to_all_single, all_to_all_uneven
FORMS = {"plain": lambda x: x, "gaps": with_gaps, "parameter": lambda x: torch.nn.Parameter(x, x.is_floating_point())}


def maker(dtype, device="cpu", form=FORMS["plain"], scale=1):
    return lambda *shape, seed=0: form(values((*shape[:-1], shape[-1] * scale), dtype, seed=seed).to(device))


def compare(case, device, dtype, expected, forms=("plain",), scale=1, **keywords):
    for form, async_op in itertools.product(forms, (False, True)):
        ours = case(maker(dtype, device, FORMS[form], scale), async_op=async_op, **keywords)
        equal(ours, expected, (case.__name__, dtype, form, async_op, keywords))


def check_every_collective_in_every_form(device):
    for case in *REDUCTIONS, *COPIES:
        compare(case, device, torch.float32, case(maker(torch.float32), group=gloo()), FORMS)


def check_large_tensors(device):
    for case in *REDUCTIONS, *COPIES:
        compare(case, device, torch.float32, case(maker(torch.float32, scale=20_001), group=gloo()), scale=20_001)


def check_empty_tensors(device):
    for case in *REDUCTIONS, *COPIES:
        shapes = [y.shape[:-1] for y in case(maker(torch.float32), group=gloo())]
        compare(case, device, torch.float32, [torch.empty(*shape, 0) for shape in shapes], scale=0)


def check_copies_of_any_type(device):
    types = torch.bool, torch.int16, torch.uint32, torch.float16, torch.bfloat16, torch.float8_e4m3fn
    for case in COPIES:
        for dtype in types:
            compare(
                case, device, dtype, [y.to(dtype) for y in case(maker(dtype, form=torch.Tensor.float), group=gloo())]
            )
        pairs = case(maker(torch.complex64, form=torch.view_as_real), group=gloo())
        compare(case, device, torch.complex64, [torch.view_as_complex(y) for y in pairs])


def check_every_op(device):
    arithmetic = ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX
    pairs = [*itertools.product(arithmetic, (torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.int64))]
    pairs += itertools.product((ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR), (torch.uint8, torch.int32))
    for op, dtype in [*pairs, (ReduceOp.SUM, torch.complex64)]:
        for case in all_reduce, reduce:
            compare(case, device, dtype, case(maker(dtype), group=gloo(), op=op), op=op)
    for case, op in itertools.product(REDUCTIONS, arithmetic):
        # Gloo's list form has had only SUM.
        if case is not reduce_scatter:
            compare(case, device, torch.int32, case(maker(torch.int32), group=gloo(), op=op), op=op)


def check_ops_on_bool(device):
    everyone = [values((5, 3), torch.bool, rank) for rank in RANKS]
    for names, function in (
        ("SUM MAX BOR", torch.logical_or),
        ("PRODUCT MIN BAND", torch.logical_and),
        ("BXOR", torch.ne),
    ):
        for name in names.split():
            compare(all_reduce, device, torch.bool, [functools.reduce(function, everyone)], op=getattr(ReduceOp, name))


def check_scaled_sums(device):
    by_tensor = dist._make_nccl_premul_sum(torch.tensor([0.25], device=device))
    for case, form, async_op in itertools.product(REDUCTIONS, FORMS.values(), (False, True)):
        sums = case(maker(torch.float32), group=gloo())
        for op, factor in (ReduceOp.AVG, 1 / SIZE), (dist._make_nccl_premul_sum(0.5), 0.5), (by_tensor, 0.25):
            ours = case(maker(torch.float32, device, form), op=op, async_op=async_op)
            for y, total in zip(ours, sums, strict=True):
                close(y, total * factor)
    (total,) = all_reduce(maker(torch.int64), group=gloo())
    compare(all_reduce, device, torch.int64, [total // SIZE], op=ReduceOp.AVG)
    dist.all_reduce(x := torch.tensor(49152.0, dtype=torch.float16, device=device), ReduceOp.AVG)
    assert x.item() == 49152
    dist.reduce(x := torch.ones(3, device=device), 0, dist._make_nccl_premul_sum(RANK + 1.0))
    assert x.tolist() == [SIZE * (SIZE + 1) / 2 if RANK == 0 else 1] * 3


def check_uneven_lists(device):
    for async_op in False, True:
        ys = [torch.empty(rank, 2, device=device) for rank in RANKS]
        finish(dist.all_gather(ys, values((RANK, 2)).to(device), async_op=async_op))
        equal(ys, [values((rank, 2), rank=rank) for rank in RANKS])
        xs = [values((rank, 2), seed=rank).to(device) for rank in RANKS]
        finish(dist.reduce_scatter(y := torch.empty(RANK, 2, device=device), xs, async_op=async_op))
        equal(y, sum(values((RANK, 2), rank=rank, seed=RANK) for rank in RANKS))
        ys = [torch.empty(RANK + 2 * rank, device=device) for rank in RANKS]
        finish(
            dist.all_to_all(ys, [values((rank + 2 * RANK,), seed=rank).to(device) for rank in RANKS], async_op=async_op)
        )
        equal(ys, [values((RANK + 2 * rank,), rank=rank, seed=RANK) for rank in RANKS])


def check_inputs_inside_outputs(device):
    everyone = torch.stack([values((SIZE, 4), rank=rank) for rank in RANKS])
    for async_op in False, True:
        x = everyone[RANK].to(device, copy=True)
        finish(dist.all_gather_into_tensor(x, x[RANK], async_op=async_op))
        equal(x, everyone[RANKS, RANKS])
        x = everyone[RANK].to(device, copy=True)
        finish(dist.reduce_scatter_tensor(x[RANK], x, async_op=async_op))
        equal(x[RANK], everyone.sum(0)[RANK])
        x = everyone[RANK].to(device, copy=True)
        finish(dist.all_to_all_single(x, x, async_op=async_op))
        equal(x, everyone[:, RANK])


def check_odd_tensors(device):
    total = sum(values((4, 3), torch.complex64, rank) for rank in RANKS)
    dist.group.WORLD.allreduce(x := values((4, 3), torch.complex64).to(device).conj()).wait()
    equal(x.resolve_conj(), total.conj().resolve_conj())
    x = values((4, 3)).to(device)
    dist.all_reduce(x.t() if RANK else (x := x.t().contiguous()))
    equal(x.t() if RANK else x, total.real.t())
    with torch.inference_mode():
        future = dist.all_reduce(x := with_gaps(values((4, 3)).to(device)), async_op=True).get_future()
    future.wait()
    equal(x, total.real)
    dist.group.WORLD.broadcast(x := torch.tensor(RANK, device=device), LAST).wait()
    assert x.item() == LAST
    dist.group.WORLD.allreduce([x := torch.tensor(RANK, device=device)], ReduceOp.MAX).wait()
    assert x.item() == LAST


def check_coalescing(device):
    for where, async_ops in itertools.product((None, torch.device(device)), (False, True)):
        xs, ys = ([values((count * SIZE,), seed=count).to(device) for count in (1, 2)] for _ in range(2))
        parts = [torch.empty(count, device=device) for count in (1, 2)]
        for calls in (
            [functools.partial(dist.reduce_scatter_tensor, part, x) for part, x in zip(parts, xs, strict=True)],
            [functools.partial(dist.all_gather_into_tensor, x, part) for part, x in zip(parts, xs, strict=True)],
            [functools.partial(dist.all_reduce, y) for y in ys],
        ):
            with dist._coalescing_manager(device=where, async_ops=async_ops) as manager:
                for call in calls:
                    call()
            manager.wait()
        totals = [sum(values((count * SIZE,), rank=rank, seed=count) for rank in RANKS) for count in (1, 2)]
        equal(xs + ys, totals * 2)


def check_objects(device):
    dist.all_gather_object(everyone := [None] * SIZE, {"rank": "x" * RANK})
    assert everyone == [{"rank": "x" * rank} for rank in RANKS]
    dist.broadcast_object_list(items := [RANK, "y" * RANK], LAST, device=torch.device(device))
    assert items == [LAST, "y" * LAST]
    dist.gather_object(RANK, everyone if RANK == LAST else None, LAST)
    assert everyone == list(RANKS) or RANK != LAST
    dist.scatter_object_list(mine := [None], ["z" * rank for rank in RANKS], 0)
    assert mine == ["z" * RANK]


def check_futures_and_dropped_work(device):
    total = sum(values((9,), rank=rank) for rank in RANKS)

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0] * 2

    equal(dist.all_reduce(values((9,)).to(device), async_op=True).get_future().then(again).wait(), total * SIZE * 2)
    works = [dist.all_reduce(values((9,)).to(device), async_op=True) for _ in range(100)]
    futures = [work.get_future() for work in works]
    equal([future.wait()[0] for future in reversed(futures)], [total] * 100)
    dist.all_reduce(x := with_gaps(values((9,)).to(device)), async_op=True)
    dist.barrier()
    equal(x, total)
    assert all(work.is_completed() for work in works)
    finish(dist.all_reduce(x := values((9,)).to(device), async_op=RANK == 0))
    finish(dist.barrier(async_op=RANK == 0))
    equal(x, total)


def check_functional_collectives(device):
    def results(x, group):
        return [
            functional.all_reduce(x, "max", group),
            functional.broadcast(x, LAST, group),
            functional.all_gather_tensor(x, 1, group),
            functional.reduce_scatter_tensor(x, "sum", 0, group),
            functional.all_to_all_single(x, None, None, group),
            functional.permute_tensor(x.flatten(), [(rank + 1) % SIZE for rank in RANKS], group),
            *functional.all_reduce_coalesced([x, x[0]], "sum", group),
            *functional.all_gather_into_tensor_coalesced([x, x[0]], group),
            *functional.reduce_scatter_tensor_coalesced([x, x + 1], "sum", [0, 0], group),
        ]

    x, world = values((2 * SIZE, 3)), dist.group.WORLD
    equal([y + 0 for y in results(x.to(device), world)], [y + 0 for y in results(x, gloo())])
    pending = functional.all_reduce(torch.ones(3, device=device), "avg", world)
    dist.all_reduce(pending)
    assert pending.tolist() == [SIZE] * 3


def check_ops_that_compiled_code_calls(device):
    everyone = torch.cat([values((2, SIZE), rank=rank) for rank in RANKS])
    x, ops = values((2, SIZE)).to(device), torch.ops._c10d_functional
    for group, where in (dist.group.WORLD, device), (gloo(), "cpu"):
        y = torch.empty(2 * SIZE, SIZE, device=where)
        equal(ops.wait_tensor(ops.all_gather_into_tensor_out(x.to(where), SIZE, group.group_name, out=y)), everyone)
    column = torch.ops._dtensor.shard_dim_alltoall(x, 0, 1, dist.group.WORLD.group_name)
    equal(column, everyone[:, RANK : RANK + 1])
