"""The torch.distributed back end, and `mpicache run --torch`. The checks of its calls are in torch_checks."""

import configparser
import importlib.util
import os
import re
from pathlib import Path

import pytest

import internals
import places

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
ROOT = Path(__file__).parents[2]
RUN = ("-m", "mpicache", "run", "--torch")
WITH_CHECKS = f"{ROOT}{os.pathsep}{Path(__file__).parent}"
on_gpu = pytest.mark.skipif(not places.REAL_GPU, reason="the fake GPU does not serve PyTorch")


@pytest.mark.parametrize(
    ("device", "ranks", "parameters"),
    [
        ("cpu", 2, {}),
        pytest.param("cuda", 2, {}, marks=on_gpu),
        pytest.param("cpu", 3, {}, marks=pytest.mark.slow),
        pytest.param("cpu", 4, {"coll_mpicache_node_size": 2}, marks=pytest.mark.slow),
        pytest.param("cpu", 2, {"coll_mpicache_check": 1}, marks=pytest.mark.slow),
        pytest.param("cuda", 4, {}, marks=[on_gpu, pytest.mark.slow]),
        pytest.param("cuda", 2, {"coll_mpicache_own_gpu": 1}, marks=[on_gpu, pytest.mark.slow]),
    ],
)
def test_every_call_and_every_kind_of_training(launch, device, ranks, parameters):
    result = launch("-m", "torch_checks", device, ranks=ranks, path=WITH_CHECKS, check=False, **parameters)
    assert re.search(r"\d\d passed, failed: \[\]", result.stdout), result.stdout + result.stderr
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_the_example_has_the_loss_of_one_process(launch, ranks):
    output = launch(*RUN, ROOT / "examples/torch_train.py", "--width", 32, "--steps", 5, ranks=ranks).stdout
    assert re.findall(rf"(\w+) on {ranks} ranks .* as in one process", output) == ["DDP", "FSDP2"]


FOR_TORCHRUN = """
import os, sys
assert "torch" not in sys.modules, "too late for the program to set PyTorch's variables"
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
assert (os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"], os.environ["GROUP_RANK"]) == (str(rank), "2", "0")
assert os.environ["MASTER_ADDR"] and os.environ["MASTER_PORT"]
import torch, torch.distributed as dist
from torch.distributed import init_process_group, init_device_mesh

device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
starts = {
    "nccl": lambda: init_process_group("nccl", init_method="env://", rank=rank, world_size=size),
    "undefined": init_process_group,
    "cpu:gloo,cuda:nccl": lambda: init_process_group(backend="cpu:gloo,cuda:nccl"),
    "mpicache": lambda: init_process_group("mpicache", device_id=rank if device.type == "cuda" else None),
    None: lambda: init_device_mesh(device.type, (1, size)),
}
for name, start in starts.items():
    start()
    assert dist.is_torchelastic_launched() and name in (None, dist.get_backend())
    for group in dist.group.WORLD, dist.new_group([0, 1]), (on_cpu := dist.new_group(backend="gloo")):
        dist.all_reduce(x := torch.tensor([rank + 1], device=device), group=group)
        assert (group.name(), x.item()) == ("mpicache", 3)
    dist.monitored_barrier(on_cpu)
    dist.barrier(device_ids=[rank])
    dist.destroy_process_group()
if device.type == "cuda":
    here = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(rank)
    torch.cuda.synchronize(rank)
    torch.accelerator.set_device_index(rank)
    torch.save(x, f"{rank}.pt")
    made = x.cpu().to(rank), x.cpu().cuda(rank), x.to(f"cuda:{rank}"), torch.nn.Linear(1, 1).to(rank).weight
    made += torch.load(f"{rank}.pt", map_location=f"cuda:{rank}"), torch.cuda.Stream(rank)
    assert [each.device for each in made] == [here] * 6 and torch.cuda.current_device() == here.index
sys.stdout.write("all started\\n")
"""


def test_a_script_for_torchrun_gets_its_variables_and_our_back_end_however_it_starts(launch):
    assert launch(*RUN, "-c", FOR_TORCHRUN, ranks=2).stdout == "all started\n" * 2


WITH_ONE_GPU = """
import runpy, sys, torch

class Record(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (torch.Tensor.to, torch.Tensor.cuda, torch.zeros):
            return (keywords or {}).get("device", arguments[-1])
        return function(*arguments, **keywords or {})

torch.cuda.device_count = lambda: 1
sys.argv[1:] = "run", "--torch", "-c", '''
import torch
from torch.nn.parallel import distributed
x, first = torch.ones(2), torch.device("cuda:0")
assert [torch.device("cuda:1"), torch.device("cuda", 3), x.to("cuda:1"), torch.zeros(2, device="cuda:1")] == [first] * 4
assert [x.to(1), x.cuda(1), x.cuda(device=1), torch.zeros(2, device=1)] == [0] * 4
assert [x.to("cuda"), x.to("cpu"), x.to(torch.int8), torch.device("cpu", 1).index] == ["cuda", "cpu", torch.int8, 1]
assert [each._get_device_index(1) for each in (torch.cuda, torch.accelerator, distributed)] == [0] * 3
assert torch.cuda.device(1).idx == 0 and torch.cuda.device(-1).idx == -1
print("folded", end=" ", flush=True)
torch.distributed.init_process_group("nccl")
1 / torch.distributed.get_rank()
torch.distributed.barrier()
'''
with Record():
    runpy.run_module("mpicache", run_name="__main__")
"""


def test_numbers_of_missing_gpus_are_folded_and_a_rank_that_fails_ends_the_job(launch):
    result = launch("-c", WITH_ONE_GPU, ranks=2, check=False)
    assert result.stdout == "folded " * 2 and result.returncode and "ZeroDivisionError" in result.stderr, result.stderr


def test_under_torchrun_the_error_gives_the_launch_line(launch, tmp_path):
    (tmp_path / "train.py").write_text("import mpicache.torch, torch\ntorch.distributed.init_process_group('mpicache')")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    result = launch(*torchrun, "train.py", "--steps", 3, check=False)
    assert "starts no MPI job. Launch it as: mpirun -n 2 mpicache run --torch train.py --steps 3\n" in result.stderr


@pytest.mark.slow
def test_a_script_may_import_the_back_end_before_pytorch(launch):
    script = "import mpicache.torch, torch.distributed as d; d.init_process_group('gloo'); print(d.group.WORLD.name())"
    assert launch(*RUN, "-c", script).stdout == "mpicache\n"


@pytest.mark.slow
def test_the_sample_in_the_manual_runs(launch):
    (sample,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/torch.md").read_text(), re.DOTALL)
    assert launch("-c", sample, ranks=2).stdout.count("[2.0, 2.0, 2.0, 2.0]") == 2


BY_ENTRY_POINT = """
import importlib.metadata, sys, torch.distributed as dist
from datetime import timedelta
importlib.metadata.EntryPoint("mpicache", sys.argv[1], "torch.distributed.backends").load()()
assert "mpi4py.MPI" not in sys.modules
import pytest, mpicache, torch
rank = mpicache.comm.rank
with pytest.raises(mpicache.Error, match="rank 0 of the MPI job is rank 1 to PyTorch"):
    dist.init_process_group("mpicache", rank=1 - rank)
with pytest.raises(mpicache.Error, match="needs an MPI job of 3 ranks, and the MPI job has 2"):
    dist.init_process_group("mpicache", world_size=3)
dist.init_process_group("mpicache", timeout=timedelta(seconds=1))
if rank == 0:
    with pytest.raises(TimeoutError, match="has waited 0.1 s for rank 1"):
        dist.new_group(timeout=timedelta(seconds=0.1))
    dist.all_reduce(torch.ones(1))
mpicache.comm.recv()
"""


def test_the_entry_point_registers_and_a_missing_rank_ends_the_job(launch):
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    name, target = setup["options.entry_points"]["torch.distributed.backends"].strip().split(" = ")
    result = launch("-c", BY_ENTRY_POINT, target, ranks=2, check=False)
    assert name == "mpicache" and result.returncode
    assert re.search(r"TimeoutError: Allreduce .* has waited 1 s. Not arrived: rank 1", result.stderr), result.stderr


@pytest.mark.parametrize("words", [["torchrun", "train.py"], ["--nproc-per-node=2", "train.py"]])
def test_torchrun_and_its_options_are_refused(launch, words):
    assert "mpirun takes torchrun's place" in launch(*RUN, *words, check=False).stderr


@pytest.mark.slow
@pytest.mark.skipif(not internals.agrees_through_slots(), reason="needs the compiled module")
@pytest.mark.parametrize(("ending", "words"), [("", "has ended"), ("dist.destroy_process_group()", "has destroyed")])
def test_a_rank_that_has_finished_fails_the_next_collective_of_the_others(launch, ending, words):
    script = f"""
import torch, torch.distributed as dist
dist.init_process_group("gloo")
for _ in range(3 + dist.get_rank()):
    dist.all_reduce(torch.ones(4))
{ending}
"""
    result = launch(*RUN, "-c", script, ranks=2, check=False)
    assert result.returncode and f"rank 0 could not take part in this call. Error: it {words}" in result.stderr


@pytest.mark.slow
def test_a_group_may_be_destroyed_after_mpi_has_ended(launch):
    script = "import torch.distributed as d; from mpi4py import MPI; d.init_process_group(); MPI.Finalize()"
    assert not launch(*RUN, "-c", f"{script}; d.destroy_process_group()", ranks=2).stderr


def test_torchrun_cannot_launch_mpicache_run(launch, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    result = launch(*RUN, "-c", "print('ran')", check=False)
    assert result.returncode and not result.stdout and "mpirun -n 2 mpicache run --torch -c" in result.stderr
