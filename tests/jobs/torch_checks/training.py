"""PyTorch's parallel training, against one process that sees the whole batch."""

import copy
import os
import shutil
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from .common import RANK, SIZE, close, equal, values

GRID = (2, SIZE // 2) if SIZE % 2 == 0 else (1, SIZE)


def problem(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 12 * SIZE), nn.Tanh(), nn.Linear(12 * SIZE, 5)).to(device)
    return model, torch.randn(3, SIZE, 4, 7).to(device)


def trained(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return torch.cat([getattr(each, "full_tensor", each.detach)().flatten() for each in model.parameters()])


def check_ddp(device):
    model, batches = problem(device)
    expected = trained(copy.deepcopy(model), batches)
    for hook, options in (
        (None, {}),
        (None, {"find_unused_parameters": True, "gradient_as_bucket_view": True}),
        (None, {"static_graph": True}),
        (default_hooks.allreduce_hook, {}),
    ):
        replica = copy.deepcopy(model)
        replica[0].bias.data += RANK
        replica = DistributedDataParallel(replica, bucket_cap_mb=1e-4, **options)
        if hook:
            replica.register_comm_hook(None, hook)
        close(trained(replica, batches[:, RANK]), expected)


def check_ddp_with_uneven_inputs(device):
    model, batches = problem(device)
    replica = DistributedDataParallel(model)
    with replica.join():
        trained(replica, batches[: 1 + RANK % 3, RANK])
    dist.broadcast(first := model[0].weight.detach().clone(), 0)
    equal(model[0].weight, first)


def check_fsdp2_and_checkpoints(device):
    model, batches = problem(device)
    expected = trained(copy.deepcopy(model), batches)
    for shape, names in ((SIZE,), ("shard",)), (GRID, ("replicate", "shard")):
        sharded, mesh = copy.deepcopy(model), init_device_mesh(device, shape, mesh_dim_names=names)
        for module in sharded[0], sharded[2], sharded:
            fully_shard(module, mesh=mesh)
        close(trained(sharded, batches[:, RANK]), expected)
    dist.broadcast_object_list(folder := [None if RANK else tempfile.mkdtemp()])
    checkpoint.async_save(sharded.state_dict(), checkpoint_id=os.path.join(folder[0], "saved")).result()
    checkpoint.load(model.state_dict(), checkpoint_id=os.path.join(folder[0], "saved"))
    dist.barrier()
    if RANK == 0:
        shutil.rmtree(folder[0])
    close(trained(model, []), expected)


def check_dtensor(device):
    mesh, whole = init_device_mesh(device, GRID), values((13, 11), rank=0)
    x = distribute_tensor(values((13, 11)).to(device), mesh, [Shard(0), Shard(1)])
    for placements in [Replicate(), Shard(0)], [Shard(1), Shard(0)], [Replicate(), Shard(1)]:
        x = x.redistribute(mesh, placements)
        equal(x.full_tensor() + 0, whole)
    product = x @ x.t()
    assert Partial() in product.placements or GRID[1] == 1
    equal(product.redistribute(mesh, [Shard(0), Shard(0)]).full_tensor() + 0, whole @ whole.t())


def check_tensor_parallelism(device):
    model, batches = problem(device)
    expected = trained(copy.deepcopy(model), batches)
    parallelize_module(model, init_device_mesh(device, (SIZE,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    close(trained(model, batches), expected)


def check_a_hook_whose_callbacks_start_collectives(device):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(6)]).to(device)
    replica = DistributedDataParallel(layers, bucket_cap_mb=0.01)
    replica.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    torch.manual_seed(RANK)
    for _ in range(6):
        replica.zero_grad()
        replica(torch.randn(4, 64, device=device)).sum().backward()
        ours = torch.cat([each.grad.flatten() for each in layers.parameters()])
        dist.broadcast(first := ours.clone(), 0)
        torch.testing.assert_close(ours, first)
