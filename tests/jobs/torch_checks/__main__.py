import sys
import time
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI

import mpicache.torch  # noqa: F401

from . import collectives, errors, groups, messages, streams, training
from .common import start

device, *words = sys.argv[1:]
world, failed, passed = MPI.COMM_WORLD, [], 0
torch.set_num_threads(1)
warnings.simplefilter("ignore", FutureWarning)
if device == "cuda":
    torch.cuda.set_device(world.rank % torch.cuda.device_count())
start()
for module in collectives, messages, groups, training, *[streams] * (device == "cuda"), errors:
    for name, check in list(vars(module).items()):
        label = f"{module.__name__.partition('.')[2]}.{name}"
        if not name.startswith("check_") or (words and not any(word in label for word in words)):
            continue
        begun, problem = time.monotonic(), None
        try:
            check(device)
        except (Exception, pytest.fail.Exception):
            problem = traceback.format_exc(limit=-6)
        problems = {rank: text for rank, text in enumerate(world.allgather(problem)) if text}
        if world.rank == 0:
            print(f"{'FAILED' if problems else 'ok'} {label} ({time.monotonic() - begun:.1f} s)", flush=True)
            for text in dict.fromkeys(problems.values()):
                print(f"on ranks {[rank for rank in problems if problems[rank] == text]}: {text}", flush=True)
        passed += not problems
        if problems:
            failed.append(label)
            # The ranks may be out of step in the old groups.
            if dist.is_initialized():
                dist.distributed_c10d._abort_process_group()
            start()
dist.destroy_process_group()
if world.rank == 0:
    print(f"PyTorch {torch.__version__}, {world.size} ranks, {device}: {passed} passed, failed: {failed}", flush=True)
sys.exit(bool(failed))
