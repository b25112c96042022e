"""Data-parallel PyTorch training. Each layer's gradient is summed while the layers below it are still being worked on.

    mpirun -n 4 python examples/torch_overlap.py

It takes the GPU if there is one. The result is checked against one process that trains on the whole batch.
"""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
from mpi4py import MPI

import mpicache
from mpicache import comm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 120


def train(model: Any, inputs: Any, targets: Any, steps: int, after_backward: Callable[[], None]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
    for _ in range(steps):
        # Gradients that stay where they are need to be mapped by other ranks only once.
        optimizer.zero_grad(set_to_none=False)
        ((model(inputs) - targets).square().sum() / BATCH).backward()
        after_backward()
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    if min(arguments.width, arguments.steps) < 1:
        parser.error("--width and --steps must be at least 1")
    width, nn = arguments.width, torch.nn
    torch.set_num_threads(1)

    torch.manual_seed(comm.rank)
    model = nn.Sequential(nn.Linear(32, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))
    model.to(DEVICE)
    inputs = torch.randn(BATCH, 32, device=DEVICE)
    for tensor in (inputs, *model.parameters()):
        comm.Bcast(tensor.detach())
    targets = inputs[:, :4].sum(1, keepdim=True).sin() / 4
    reference = copy.deepcopy(model)

    requests: list[MPI.Request] = []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: requests.append(comm.Iallreduce(MPI.IN_PLACE, p.grad)))

    def wait_for_gradients() -> None:
        while requests:
            requests.pop().Wait()

    first_loss = (model(inputs) - targets).square().mean().item()
    mine = slice(comm.rank, None, comm.size)
    train(model, inputs[mine], targets[mine], arguments.steps, wait_for_gradients)
    train(reference, inputs, targets, arguments.steps, lambda: None)

    loss = (model(inputs) - targets).square().mean().item()
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    difference = max(comm.allgather(max((ours - theirs).abs().max().item() for ours, theirs in pairs)))
    if comm.rank == 0:
        calls = ", ".join(f"{n['count']} by {name}" for name, n in mpicache.stats()["calls"]["Iallreduce"].items())
        print(f"{comm.size} ranks on {DEVICE}: loss {first_loss:.4f} to {loss:.4f}. Iallreduce: {calls}")
        print(f"largest difference from one process: {difference:.1e}")
    if not (difference < 1e-4 and loss < first_loss):
        raise SystemExit("the result is wrong")


if __name__ == "__main__":
    main()
