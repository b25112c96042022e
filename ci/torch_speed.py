"""Times the torch.distributed back end beside Gloo and prints Markdown tables. Training needs transformers.

    mpiexec -n 2 python ci/torch_speed.py [--tiny] [gpu] [cpu] [ddp] [fsdp]

With no part named, all run. Gloo talks over loopback, so the ranks must be on one machine.
"""

import argparse
import copy
import functools
import os
import statistics
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from mpi4py import MPI

import mpicache.torch
from mpicache import comm

PARTS = "gpu", "cpu", "ddp", "fsdp"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_STEPS, TIMED_STEPS = 3, 5
# Kernels that add in no fixed order move bfloat16 gradients by less. A rank left out of a sum moves them by far more.
MOST_DIFFERENCE = 0.02


def say(text=""):
    if comm.rank == 0:
        print(text, flush=True)


def row(*cells):
    say(f"| {' | '.join(cells)} |")


def table(title, *columns):
    say(f"\n{title}\n")
    row(*columns)
    row("---", *["--:"] * (len(columns) - 1))


def size_text(nbytes):
    return next(f"{nbytes >> bits} {unit}" for bits, unit in ((20, "MiB"), (10, "KiB"), (0, "B")) if nbytes >> bits)


def seconds(function, passes=1):
    """For a pass of a free-running loop with one wait for the GPU at its end, on the slowest rank."""
    comm.Barrier()
    start = time.perf_counter()
    for _ in range(passes):
        function()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return comm.allreduce(time.perf_counter() - start, MPI.MAX) / passes


def microseconds(function):
    """The median of three loops of about 50 ms."""
    function()
    passes = max(1, min(2000, int(0.05 / seconds(function, 2))))
    return statistics.median(seconds(function, passes) for _ in range(3)) * 1e6


def against_the_communicator():
    columns = "`dist.all_reduce`", "`comm.Allreduce`", "difference", "`comm.Allreduce` with `stream=`"
    table(f"A sum of float32 on {DEVICE}, in µs", "size", *columns)
    stream = torch.cuda.current_stream() if DEVICE == "cuda" else None
    for nbytes in 4, 16 << 10, 1 << 20:
        x = torch.zeros(nbytes // 4, device=DEVICE)
        ours = microseconds(functools.partial(dist.all_reduce, x))
        blocking = microseconds(functools.partial(comm.Allreduce, MPI.IN_PLACE, x))
        queued = stream and microseconds(functools.partial(comm.Allreduce, MPI.IN_PLACE, x, stream=stream))
        row(
            size_text(nbytes),
            f"{ours:.1f}",
            f"{blocking:.1f}",
            f"{ours - blocking:+.1f}",
            f"{queued:.1f}" if queued else "",
        )


def against_gloo(gloo, largest):
    table("`dist.all_reduce` of float32 on the CPU, in µs", "size", "mpicache", "Gloo", "speed-up")
    for nbytes in (each for each in (4, 1 << 10, 16 << 10, 128 << 10, 1 << 20, 16 << 20, 128 << 20) if each <= largest):
        x = torch.zeros(nbytes // 4)
        ours, theirs = (microseconds(functools.partial(dist.all_reduce, x, group=group)) for group in (None, gloo))
        row(size_text(nbytes), f"{ours:,.1f}", f"{theirs:,.1f}", f"{theirs / ours:.1f}")


class Training:
    """The forward and backward pass of GPT-2, in copies of one model."""

    def __init__(self, tiny):
        from transformers import GPT2Config, GPT2LMHeadModel, logging

        logging.set_verbosity_error()
        config = GPT2Config(n_embd=24, n_layer=2, vocab_size=101) if tiny else GPT2Config()
        torch.manual_seed(0)
        with torch.device(DEVICE):
            self.model = GPT2LMHeadModel(config)
            torch.manual_seed(comm.rank)
            self.tokens = torch.randint(config.vocab_size, (4, 8 if tiny else 256))

    def alone(self):
        return self._measure(copy.deepcopy(self.model))

    def ddp(self, group):
        return self._measure(torch.nn.parallel.DistributedDataParallel(copy.deepcopy(self.model), process_group=group))

    def fsdp(self, group):
        from torch.distributed.fsdp import fully_shard

        model, mesh = copy.deepcopy(self.model), dist.DeviceMesh.from_group(group, DEVICE)
        for module in *model.transformer.h, model:
            fully_shard(module, mesh=mesh)
        return self._measure(model)

    def _measure(self, model):
        """A step's milliseconds, and this rank's gradients."""

        def step():
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(self.tokens, labels=self.tokens, use_cache=False).loss
            loss.backward()

        # The same dropout in every copy.
        torch.manual_seed(comm.rank)
        times = []
        for _ in range(WARM_STEPS + TIMED_STEPS):
            model.zero_grad()
            times.append(seconds(step))
        gradients = [
            each.grad.to_local() if hasattr(each.grad, "to_local") else each.grad for each in model.parameters()
        ]
        return statistics.median(times[WARM_STEPS:]) * 1e3, gradients


def difference(ours, theirs):
    """The norm of the gradients' difference over that of the second, on the rank where that is largest."""
    ours, theirs = (torch.cat([each.flatten() for each in gradients]) for gradients in (ours, theirs))
    found = max(comm.allgather(((ours - theirs).norm() / theirs.norm()).nan_to_num(1).item()))
    if found > MOST_DIFFERENCE:
        raise SystemExit(f"the gradients differ from Gloo's by {found:.1e} of their norm")
    return f"{found:.0e}"


def train(parts, gloo, tiny):
    training = Training(tiny)
    model = "a tiny GPT-2" if tiny else "GPT-2 small, on 4 sequences of 256 tokens a rank"
    table(f"A step of {model} with bfloat16 autocast, on {DEVICE}", "", "ms", "speed-up", "difference of the gradients")
    row("no communication", f"{training.alone()[0]:.1f}", "", "")
    if "ddp" in parts:
        (ours, gradients), (theirs, expected) = training.ddp(None), training.ddp(gloo)
        row("DDP on Gloo", f"{theirs:.1f}", "", "")
        row("DDP on mpicache", f"{ours:.1f}", f"{theirs / ours:.1f}", difference(gradients, expected))
    if "fsdp" not in parts:
        return
    ours, gradients = training.fsdp(dist.group.WORLD)
    shards = [each.chunk(comm.size)[comm.rank] for each in expected] if "ddp" in parts else None
    row("FSDP2 on mpicache", f"{ours:.1f}", "", f"{difference(gradients, shards)} from DDP on Gloo" if shards else "")
    say("\nFSDP2 on Gloo comes last, as it may crash. If no line follows this one, Gloo cannot run it.")
    try:
        theirs, expected = training.fsdp(gloo)
    except Exception as error:
        say(f"Gloo cannot run FSDP2: {type(error).__name__}: {str(error).splitlines()[0]}")
    else:
        found = difference(gradients, expected)
        say(f"It takes {theirs:.1f} ms, so the speed-up is {theirs / ours:.1f}. The gradients differ by {found}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--tiny", action="store_true", help="a small model and short tensors, to try this script")
    arguments = parser.parse_args()
    if unknown := set(parts := arguments.parts or PARTS) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    # The launcher may bind a rank to one core, which Gloo's threads would have to share.
    os.sched_setaffinity(0, os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    mpicache.select_device()
    dist.init_process_group("mpicache", timeout=timedelta(minutes=2))
    gloo = dist.new_group(backend="gloo", timeout=timedelta(seconds=30))
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "no GPU"
    say(f"{comm.size} ranks, PyTorch {torch.__version__}, {where}, {len(os.sched_getaffinity(0))} cores")
    if "gpu" in parts:
        against_the_communicator()
    if "cpu" in parts:
        against_gloo(gloo, 1 << 20 if arguments.tiny else 128 << 20)
    if {"ddp", "fsdp"} & set(parts):
        train(parts, gloo, arguments.tiny)
    dist.destroy_process_group()


main()
