"""Which transports a grid of calls takes on the fake GPU, and which fallbacks it counts.

A change that is to keep every choice must keep this output, which has one call a line, for diff:

    mpiexec -n 4 python tests/grid.py > before.json

tests/jobs/test_grid.py compares a part of the planner's choices with a record. After a change that is meant:

    MPICACHE_MCA_coll_mpicache_control_plane=mpi mpiexec -n 3 python tests/grid.py --brief > tests/jobs/grid.txt

Each call is made twice, as a repeat goes through the caches. A count is shown where it is not 2.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import logging
import re
import sys
import textwrap
import traceback
from typing import NamedTuple

import numpy as np
import pytest
from mpi4py import MPI

import cases
import internals
import mpicache
import places

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
REPEATS = 2
KIB, MIB = 1 << 10, 1 << 20

# No two are equal, so a rule that reads the wrong one shows.
THRESHOLDS = {
    "eager_limit": 192,
    "shared_threshold": 768,
    "nccl_threshold": 1536,
    "twolevel_threshold": 3072,
    "host_shared_threshold": 6144,
    "aware_threshold": 12288,
    "gpu_combine_threshold": 24576,
}
STEP = 96  # Sizes are multiples of it, so that up to four ranks get whole blocks of any type.
SMALL, LARGE = STEP, 24576
EDGES = sorted({0, *(nbytes + step for nbytes in THRESHOLDS.values() for step in (-STEP, 0)), 192 + STEP})
BETWEEN = [SMALL, 384, 1152, 2304, 4608, 9216, LARGE]
# Those of the parameters' defaults.
DEFAULT_EDGES = [2 * KIB, 2 * KIB + 16, *(n + step for n in (256 * KIB, MIB, 2 * MIB) for step in (-16, 0))]

METHODS = [*cases.METHODS, "Alltoallw"]
FUSED = ["Allreduce_many", "Bcast_many", "Bcast_sharded"]
ON_STREAMS = ["Allreduce", "Bcast", "Allgather", "Reduce_scatter_block"]
REDUCTIONS = [*cases.REDUCTIONS, "Allreduce_many"]
LAYOUTS = {
    "host": lambda: places.HOST,
    "cache": lambda: places.HOST_CACHE,
    "gpu": places.gpu,
    "gpus": lambda: places.gpu(1),
    "mixed": lambda: places.gpu() if RANK % 2 else places.HOST,
    "unexportable": lambda: places.OfKind(places.gpu(), "async"),
}


# Only the path counts here. The other tests check the values.
USER_OP = MPI.Op.Create(lambda left, right, datatype: None, commute=True)


@functools.cache
def with_a_gap(count):
    """So many floats, and room for as many more."""
    return MPI.FLOAT.Create_contiguous(count).Create_resized(0, 8 * count).Commit()


class Call(NamedTuple):
    """One cell of the grid. `nbytes` counts all the blocks of the longer buffer."""

    method: str
    nbytes: int
    form: str = "blocking"
    data: str = "float32"
    in_place: bool = False

    @property
    def variant(self):
        unusual = [self.form] * (self.form != "blocking") + [self.data] * (self.data != "float32")
        return " ".join([str(self.nbytes), *unusual, *["in place"] * self.in_place])

    @property
    def label(self):
        """Its name in stats()."""
        names = {"nonblocking": f"I{self.method.lower()}", "persistent": f"{self.method}_init"}
        return names.get(self.form, self.method)

    def exists(self):
        return not (
            (self.form == "stream" and self.method not in ON_STREAMS)
            or (self.form != "blocking" and self.method in FUSED)
            or (self.data in ("MAX", "user op") and self.method not in REDUCTIONS)
            or (self.in_place and self.method in ("Bcast", *FUSED[:2]))
        )


class Setting(NamedTuple):
    """Where the arrays are, and how the communicator is set up."""

    layout: str
    transport: str = "all"
    node_size: int = 0
    switch: str = ""
    """own_gpu, reproducible, "aware library" or "default thresholds"."""

    def __str__(self):
        words = [self.layout, f"transport={self.transport}", f"node_size={self.node_size}", self.switch]
        return " ".join(word for word in words if word not in ("transport=all", "node_size=0", ""))

    def parameters(self):
        changes = {"node_size": self.node_size, "bucket_size": 64 * KIB}
        # The record is of the planner's choices, and holds for an install without the compiled module too.
        changes["direct_messages"] = internals.agrees_through_slots()
        changes |= {} if self.switch == "default thresholds" else THRESHOLDS
        changes |= {self.switch: True} if self.switch in ("own_gpu", "reproducible") else {}
        if self.transport.startswith("^"):
            changes["transport"] = tuple(name for name in internals.transports() if name != self.transport[1:])
        elif self.transport != "all":
            changes["transport"] = (self.transport,)
        return changes


def whole_grid():
    """Pairs of a setting and its calls. The full product would take hours, so few things vary at a time."""
    every = METHODS + FUSED
    usual = [Call(method, nbytes) for method in every for nbytes in (SMALL, LARGE)]
    usual += [Call(method, LARGE, in_place=True) for method in every]
    usual += [Call(method, nbytes, "stream") for method in ON_STREAMS for nbytes in (SMALL, LARGE)]
    usual += [
        Call(method, LARGE, form, data)
        for method in ("Allreduce", "Bcast", "Alltoallv", "Allreduce_many")
        for form, data in [
            *(("blocking", data) for data in ("float16", "derived", "MAX", "user op")),
            *((form, "float32") for form in ("nonblocking", "persistent")),
        ]
    ]
    telling = ("Allreduce", "Alltoall", "Alltoallv", "Allreduce_many")
    few = [call for call in usual if call.method in telling or call == Call(call.method, LARGE)]
    thorough = [*usual, *(Call(method, nbytes) for method in ("Allreduce", "Bcast") for nbytes in EDGES)]
    thorough += [Call(method, nbytes) for method in every for nbytes in BETWEEN]
    for method, nbytes in itertools.product(every, (SMALL, LARGE)):
        thorough += [Call(method, nbytes, form) for form in ("nonblocking", "persistent")]
        thorough += [Call(method, nbytes, data=data) for data in ("float16", "derived", "user op")]
    for method in every:
        thorough += [Call(method, LARGE, form, in_place=True) for form in ("nonblocking", "stream")]
        thorough += [Call(method, LARGE, "stream", data) for data in ("float16", "derived", "user op")]
    by_default = [Call(method, nbytes) for method in ("Allreduce", "Bcast") for nbytes in DEFAULT_EDGES]

    for layout, node_size in itertools.product(LAYOUTS, [size for size in (0, 1, 2) if size < SIZE]):
        main = layout in ("host", "gpu", "gpus")
        # Two levels are for a GPU in each node, and nodes of one rank for a GPU each.
        typical = not node_size or layout == ("gpus", "gpu")[node_size - 1]
        yield Setting(layout, node_size=node_size), thorough if typical else usual
        if typical:
            yield Setting(layout, "all", node_size, "default thresholds"), by_default
        if layout in ("gpu", "gpus"):
            yield Setting(layout, "all", node_size, "aware library"), thorough if node_size and typical else few
            yield Setting(layout, "aware", node_size, "aware library"), few
        if typical or layout == "host":
            for transport in (*internals.transports(), "^direct", "^staged"):
                yield Setting(layout, transport, node_size), usual if main and not node_size else few
            yield Setting(layout, "all", node_size, "reproducible"), usual
        if layout == "gpu":
            for transport in ("all", "nccl"):
                yield Setting(layout, transport, node_size, "own_gpu"), few if node_size else usual


def brief_grid():
    """Only calls whose outcome is the same with every MPI library."""
    methods = ["Allreduce", "Scan", "Bcast", "Alltoall", "Gatherv", "Alltoallw", "Allreduce_many", "Bcast_sharded"]
    calls = [Call(method, nbytes) for method in methods for nbytes in (SMALL, LARGE)]
    calls += [Call("Allreduce", nbytes) for nbytes in (192, 288, 672, 768, 1440, 1536, 2976, 3072, 6048, 6144)]
    calls += [Call("Allreduce", LARGE, form) for form in ("nonblocking", "persistent", "stream")]
    calls += [Call("Allreduce", LARGE, data=data) for data in ("float16", "MAX", "user op")]
    calls += [Call("Bcast", LARGE, data="derived"), Call("Alltoall", LARGE, in_place=True)]
    settings = [
        *map(Setting, LAYOUTS),
        *(Setting("gpu", transport) for transport in ("shared", "^direct")),
        Setting("gpus", switch="reproducible"),
        Setting("gpu", node_size=2),
        Setting("gpu", "all", 1, "aware library"),
    ]
    return [(setting, calls) for setting in settings]


class Buffers:
    """Cuts each call's arguments from two arrays of its type."""

    def __init__(self, place, nbytes):
        self.arrays = {dtype: [place.put(np.zeros(nbytes, dtype)) for _ in range(2)] for dtype in ("f2", "f4")}
        places.gpu().device.wait(None)
        places.gpu(1).device.wait(None)

    def arguments(self, call):
        """Positional and keyword ones."""
        method, derived = call.method, call.data == "derived"
        send, recv = self.arrays["f2" if call.data == "float16" else "f4"]
        total = call.nbytes // send.dtype.itemsize
        block = total // SIZE
        # The library applies its own ops to predefined types only.
        op = USER_OP if derived or call.data == "user op" else MPI.MAX if call.data == "MAX" else MPI.SUM
        keywords = {"op": op} if method in REDUCTIONS else {}

        if method in FUSED:
            sends, recvs = ([each[: total * (1 + derived) : 1 + derived], each[-SIZE:]] for each in (send, recv))
            if method != "Bcast_sharded":
                return [sends], {"op": MPI.SUM} if derived and keywords else keywords
            if call.in_place:
                return [sends, sends, [[rank] for rank in range(SIZE)]], {}
            return [sends, [each[: len(each) // SIZE] for each in recvs], [range(SIZE)], 0], {}

        # A derived type's element is a whole block, as the fake GPU is slow to copy many runs.
        datatype = with_a_gap(block) if derived else MPI.FLOAT if send.dtype == "f4" else MPI.SHORT
        counts = [1 if derived else block] * SIZE

        def spec(array, count, blocks=False):
            part = array[: count * (1 + derived)]
            if method == "Alltoallw":
                return [part, counts, [rank * counts[0] * datatype.extent for rank in range(SIZE)], [datatype] * SIZE]
            more = [counts] * (blocks and method.endswith("v")) + [datatype] * derived
            return [part, *more] if more else part

        if method == "Bcast":
            return [spec(send, total)], {}
        gathers, scatters, exchanges = "ather" in method, "catter" in method, "Alltoall" in method
        send_spec = spec(send, block) if gathers else spec(send, total, scatters or exchanges)
        recv_spec = spec(recv, block) if scatters else spec(recv, total, gathers or exchanges)
        keywords |= {"recvcounts": counts} if method == "Reduce_scatter" else {}
        rooted = method == "Reduce" or method.startswith(("Gather", "Scatter"))
        if rooted and RANK:
            return ([None, recv_spec] if scatters else [send_spec, None]), keywords
        if not call.in_place:
            return [send_spec, recv_spec], keywords
        if rooted and scatters:
            return [send_spec, MPI.IN_PLACE], keywords
        return [MPI.IN_PLACE, send_spec if scatters else recv_spec], keywords


def make(comm, call, arguments, keywords, gpu, stream):
    method = getattr(comm, call.label)
    if call.form == "persistent":
        request = method(*arguments, **keywords)
        for _ in range(REPEATS):
            request.Start()
            request.Wait()
        request.Free()
        return
    for _ in range(REPEATS):
        if call.form == "stream":
            method(*arguments, **keywords, stream=stream)
            gpu.finish(stream)
        elif request := method(*arguments, **keywords):
            request.Wait()


def counts():
    stats = mpicache.stats()
    found = collections.Counter()
    for method, tallies in stats["calls"].items():
        found.update({f"{method} takes {transport}": tally["count"] for transport, tally in tallies.items()})
    for each in stats["fallbacks"]:
        reason = re.sub(r"0x[0-9a-f]+|\b\d{7,}\b", "N", each["reason"])
        found[f"{each['method']} leaves {each['transport']}: {reason}"] += each["count"]
    return found


def outcomes(setting, calls):
    """Collective. For each call, what stats() has gained on each group of ranks that agree."""
    calls = [call for call in dict.fromkeys(calls) if call.exists()]
    gpu, mine = places.gpu(int(setting.layout == "gpus")), []
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if setting.switch == "aware library":
            internals.pretend_aware(patch)
        else:
            internals.pretend_not_aware(patch, "the MPI library is taken to have no CUDA support")
        comm = internals.set_up(WORLD.Dup(), **setting.parameters())
        stack.callback(internals.cache_of(comm).empty)
        buffers, stream = Buffers(LAYOUTS[setting.layout](), max(call.nbytes for call in calls)), gpu.new_stream()
        # A process keeps only so many reasons apart.
        internals.forget_fallbacks()
        before = counts()
        for call in calls:
            try:
                make(comm, call, *buffers.arguments(call), gpu, stream)
            except Exception:
                print(f"{setting}: {call} failed on rank {RANK}", traceback.format_exc(), file=sys.stderr, flush=True)
                WORLD.Abort(1)
            gained = (after := counts()) - before
            mine.append(tuple(event + f" (x{n})" * (n != REPEATS) for event, n in sorted(gained.items())))
            before = after
        comm.Free()
    return {call: grouped(events) for call, *events in zip(calls, *WORLD.allgather(mine), strict=True)}


def grouped(events_by_rank):
    ranks = collections.defaultdict(list)
    for rank, events in enumerate(events_by_rank):
        ranks[events].append(str(rank))
    return {"all" if len(each) == SIZE else f"rank {','.join(each)}": events for events, each in ranks.items()}


def as_json(results):
    lines = [
        f"{json.dumps(f'{setting} | {call.method} {call.variant}')}: {json.dumps(outcome)}"
        for setting, by_call in results.items()
        for call, outcome in by_call.items()
    ]
    return "{\n" + ",\n".join(lines) + "\n}"


def as_text(results):
    """Under each setting, each outcome once, and then the calls that have it."""
    lines = [f"# mpiexec -n {SIZE} python tests/grid.py --brief > tests/jobs/grid.txt"]
    for setting, by_call in results.items():
        alike = collections.defaultdict(lambda: collections.defaultdict(list))
        for call, outcome in by_call.items():
            parts = [
                f"{ranks}: " * (ranks != "all")
                + ("; ".join(event.removeprefix(f"{call.label} ") for event in events) or "counts nothing")
                for ranks, events in outcome.items()
            ]
            alike["\n".join(parts)][call.method].append(call.variant)
        lines += ["", f"[{setting}]"]
        for outcome, variants in sorted(alike.items()):
            calls = " ".join(f"{method}({', '.join(each)})" for method, each in variants.items())
            lines += [outcome, textwrap.indent(textwrap.fill(calls, 116), "    ")]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--brief", action="store_true", help="a part of the grid, as text")
    parser.add_argument("--only", default="", metavar="REGEX", help="the settings to keep, such as '^gpus.*node_size'")
    options = parser.parse_args()
    if places.REAL_GPU or not 2 <= SIZE <= 4:
        parser.error("the grid needs 2 to 4 ranks, and the fake GPU: hide a real one with CUDA_VISIBLE_DEVICES=''")
    logging.getLogger("mpicache").setLevel(logging.ERROR)
    places.gpu()
    grid = brief_grid() if options.brief else whole_grid()
    results = {setting: outcomes(setting, calls) for setting, calls in grid if re.search(options.only, str(setting))}
    if RANK == 0:
        print(as_text(results) if options.brief else as_json(results))


if __name__ == "__main__":
    main()
