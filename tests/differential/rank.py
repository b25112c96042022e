"""One rank of a job: `rank.py FOLDER MEMORY` runs its share of FOLDER/steps.json, and logs to that folder."""

import atexit
import faulthandler
import json
import os
import signal
import sys
from pathlib import Path

import runtime
from mpi4py import MPI


class LastCalls:
    def __init__(self, rank, steps):
        self.rank, self.steps = rank, steps
        self.world = sys.modules["mpicache"].comm if "mpicache" in sys.modules else MPI.COMM_WORLD

    def __del__(self):
        # This frees nothing. But any call of mpicache's makes imports work again, which CuPy needs for a new array.
        self.world.free()
        self.rank.run(self.steps)


def start(folder, memory):
    number = MPI.COMM_WORLD.rank
    log, stacks = (os.open(folder / f"{number}.{kind}", os.O_WRONLY | os.O_CREAT) for kind in ("log", "stacks"))
    # These handlers need no GIL, so they also answer in a rank that hangs while it holds that.
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR2, stacks)
    world, wrap, gpu, product = MPI.COMM_WORLD, runtime.unwrapped, None, None
    aside = MPI.COMM_WORLD.Dup()
    if memory in ("gpu", "mixed"):
        import places

        gpu = places.gpu()
    if memory != "plain":
        import mpicache

        world, wrap, product = mpicache.comm, mpicache.wrap, mpicache.__file__
    rank = runtime.Rank(memory, log, world, aside, wrap, gpu)
    rank.write(pid=os.getpid(), product=product)
    phases = {"main": [], "atexit": [], "del": [], "finalize": []}
    for step, (phase, source) in enumerate(json.loads((folder / "steps.json").read_text())):
        if str(number) in source:
            phases[phase].append((step, compile(source[str(number)], f"<step {step}>", "exec")))
    return rank, phases


if __name__ == "__main__":
    rank, phases = start(Path(sys.argv[1]), sys.argv[2])
    # A callback that MPI still holds at exit would keep this alive if it were defined here, and not in runtime.py.
    last = LastCalls(rank, phases["del"])
    if phases["finalize"]:
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: rank.run(phases["finalize"])), None)
        atexit.register(MPI.Finalize)
    atexit.register(rank.run, phases["atexit"])
    rank.run(phases["main"])
    assert sys.argv[2] != "plain" or "mpicache" not in sys.modules
    if phases["finalize"] and not phases["atexit"]:
        atexit.unregister(MPI.Finalize)
        MPI.Finalize()
