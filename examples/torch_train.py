"""Training with DDP and with FSDP2, written for torchrun and NCCL. It knows nothing of mpicache.

    torchrun --nproc-per-node 4 examples/torch_train.py            # needs 4 GPUs, or none
    mpirun -n 4 mpicache run --torch examples/torch_train.py       # also runs on one GPU

Each loss is checked against one process that trains on the whole batch.
"""

import argparse
import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

ROWS_PER_RANK, FEATURES = 32, 64


def losses(model: Any, inputs: Any, targets: Any, steps: int) -> Iterator[Any]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        yield loss.detach()


def sharded(model: Any, device: Any) -> Any:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    if min(arguments.width, arguments.steps) < 1:
        parser.error("--width and --steps must be at least 1")

    local_rank = int(os.environ["LOCAL_RANK"])
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank)
        device, device_ids = torch.device(f"cuda:{local_rank}"), [local_rank]
        dist.init_process_group("nccl", device_id=device)
    else:
        device, device_ids = torch.device("cpu"), None
        dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    width = arguments.width
    blocks = [nn.Sequential(nn.Linear(FEATURES, width), nn.Tanh(), nn.Linear(width, FEATURES)) for _ in range(3)]
    model = nn.Sequential(*blocks).to(device)
    inputs = torch.randn(size, ROWS_PER_RANK, FEATURES).to(device)
    targets = inputs.roll(1, -1).sin()
    expected = torch.stack([*losses(copy.deepcopy(model), inputs, targets, arguments.steps)])

    for name, replica in (
        ("DDP", DistributedDataParallel(copy.deepcopy(model), device_ids)),
        ("FSDP2", sharded(copy.deepcopy(model), device)),
    ):
        found = torch.stack([*losses(replica, inputs[rank], targets[rank], arguments.steps)])
        dist.all_reduce(found)
        found /= size
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
        if rank == 0:
            print(f"{name} on {size} ranks ({device.type}): loss {found[0]:.4f} to {found[-1]:.4f}, as in one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
