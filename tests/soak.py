"""Seeded mixed calls, with every result checked. Fails unless the resources of every rank stay flat.

mpiexec -n 4 python tests/soak.py --calls 100000 --memory host
mpiexec -n 4 python tests/soak.py --calls 20000 --memory gpu
mpiexec -n 3 compute-sanitizer --report-api-errors no --error-exitcode 1 python tests/soak.py --kernels
"""

import argparse
import faulthandler
import gc
import signal
import sys
import time
import traceback

from mpi4py import MPI

import internals
import mpicache
import oracle
import places
from footprint import ALLOWED, MIB, growth, opened_mappings, resources
from kernel_tour import tour_of_kernels
from workload import PAIRS, Soak, transports

WORLD = MPI.COMM_WORLD
# Tables that empty_cache() leaves alone. At their real sizes they would still be filling when the run ends.
SHORTER_TABLES = {"plans": 128, "arrays in remembered lists": 64, "derived datatypes": 8}
WARM_UP, SAMPLES = 3, 9
IN_BYTES = ["busy RSS", "RSS", "malloc", "pools", "GPU"]


def say(*words, sep=" "):
    if WORLD.rank == 0:
        print(*words, sep=sep, flush=True)


def check_kernels():
    gpu = places.gpu()
    if places.REAL_GPU:
        # A pool's arrays lie side by side, where the sanitizer cannot see an access past the end of one.
        gpu.cupy.cuda.set_allocator(None)
    missed = tour_of_kernels(gpu, oracle.PAIRS)
    say("transports:", dict(transports()))
    return [f"{kernel} was not launched (convert needs three ranks)" for kernel in sorted(missed)]


def check_soak(calls, gpu, seed):
    # Each sample collects garbage, which would otherwise walk all the modules.
    gc.freeze()
    for name, size in SHORTER_TABLES.items():
        internals.set_bound(internals.FOR_GOOD, name, size)
    opened_mappings(gpu)
    if gpu:
        tour_of_kernels(gpu, PAIRS)
    before = transports()
    soak, samples, made, start = Soak(gpu, seed), [], 0, time.monotonic()
    say("The most on any rank, with bytes in MiB:")
    say("".join(f"{name:>10}" for name in ("calls", "seconds", *ALLOWED)))
    for number in range(1, WARM_UP + SAMPLES + 1):
        while made < calls * number // (WARM_UP + SAMPLES):
            try:
                made += soak.step()
            except Exception as error:
                error.add_note(f"on rank {WORLD.rank}, after {made} calls with seed {seed}")
                raise
        soak.kept.clear()
        samples.append(resources(gpu, soak.comms + soak.rings) | {"calls": made})
        everyone = WORLD.allgather(samples[-1])
        most = {name: max(each[name] for each in everyone) for name in ALLOWED}
        cells = [f"{value / MIB:10.2f}" if name in IN_BYTES else f"{value:10}" for name, value in most.items()]
        say(f"{made:10}{time.monotonic() - start:10.1f}{''.join(cells)}", "warm-up" * (number <= WARM_UP))
    taken = WORLD.allreduce(transports() - before)
    say("transports, over all ranks:", dict(taken))
    wanted = ["native", "staged", "shared", "direct"] if internals.is_on_one_node(mpicache.comm) else []
    grown = WORLD.allreduce([f"rank {WORLD.rank}: {line}" for line in growth(samples[WARM_UP:])])
    return grown + [f"no call took {name}" for name in wanted if not taken[name] and not (gpu and name == "native")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--memory", choices=["host", "gpu"], default="host")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kernels", action="store_true", help="only launch every kernel, for compute-sanitizer")
    options = parser.parse_args()
    faulthandler.enable()
    # A job that is ended for taking too long shows where it was.
    faulthandler.register(signal.SIGTERM, chain=True)
    try:
        if options.kernels:
            problems = check_kernels()
        else:
            problems = check_soak(options.calls, places.gpu() if options.memory == "gpu" else None, options.seed)
    except Exception:
        traceback.print_exc()
        WORLD.Abort(1)
    say("\n".join(f"FAILED: {problem}" for problem in problems) or "passed")
    WORLD.Barrier()
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
