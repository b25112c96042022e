"""One collective with its inputs and the result that NumPy gives. Every rank works out all ranks' parts alike."""

import contextlib
import itertools
import types
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal

import mpicache
import oracle
import places

REDUCTIONS = ["Allreduce", "Reduce", "Scan", "Exscan", "Reduce_scatter_block", "Reduce_scatter"]
COPIES = ["Bcast", *(name + v for name in ("Gather", "Scatter", "Allgather", "Alltoall") for v in ("", "v"))]
METHODS = REDUCTIONS + COPIES
FORMS = ["blocking", "nonblocking", "persistent"]
UNTOUCHED = 77
# The other transports carry all the methods.
CARRIED = {
    "twolevel": ["Allreduce", "Reduce", "Bcast", "Allgather", "Allgatherv", "Reduce_scatter", "Reduce_scatter_block"],
    "aware": ["Bcast", "Allgather", "Alltoall"],
}
CARRIED["nccl"] = [*CARRIED["twolevel"], "Alltoall"]
THROUGH_SCRATCH = CARRIED["twolevel"]
"""What `shared` can queue on a stream."""
# How the methods end under which stats() counts the stages of twolevel.
STAGES = (" within a node", " between nodes")


def _counts():
    stats = mpicache.stats()
    calls = {(name, key): tally["count"] for name, each in stats["calls"].items() for key, tally in each.items()}
    return calls, {(each["method"], each["transport"], each["reason"]): each["count"] for each in stats["fallbacks"]}


@contextlib.contextmanager
def counted():
    """Gives what stats() has gained by the block's end.

    `calls` has (method, transport), `fallbacks` has (method, transport, reason), and `transports` is the set of those
    that carried whole calls.
    """
    seen, before = types.SimpleNamespace(), _counts()
    yield seen
    seen.calls, seen.fallbacks = (
        [key for key, count in now.items() if count != then.get(key)]
        for now, then in zip(_counts(), before, strict=True)
    )
    # In an install with no compiler, every set-up says so.
    seen.fallbacks = [key for key in seen.fallbacks if "compiled module is missing" not in key[2]]
    seen.transports = {transport for method, transport in seen.calls if not method.endswith(STAGES)}


@dataclass
class Case:
    method: str
    count: int
    dtype: str = "f4"
    op: str = "SUM"
    root: int = 0
    in_place: bool = False
    seed: int = 0
    turn: int = 0
    """Changes the values, and not the counts."""

    def prepare(self, comm, place):
        """Sets `arguments`. In the v forms some blocks are empty, and they lie in reverse order with holes between."""
        self.comm, self.place = comm, place
        method, me, size, root = self.method, comm.rank, comm.size, self.root
        ranks, random = range(size), np.random.default_rng(self.seed)
        self.uneven = method.endswith("v") or method == "Reduce_scatter"
        counts = np.full((size, size), self.count)
        if self.uneven:
            counts = random.choice([0, 1, self.count // 3, self.count, self.count], (size, size))
            counts = np.maximum(counts, counts.T) if self.in_place else counts
            counts[0] = np.maximum(counts[0], np.eye(size, dtype=int)[0] * self.count)

        def block(rank, number, count):
            return oracle.values(rank, count, self.dtype, (self.seed + 1000 * self.turn) * size + number)

        # Each of these is a list of blocks, or None where the rank has no such buffer.
        own = 0
        match method.removesuffix("v").removesuffix("_block"):
            case "Bcast":
                sends, results = None, [block(root, 0, self.count)]
            case "Allreduce" | "Reduce" | "Scan" | "Exscan":
                sends = [block(me, 0, self.count)]
                sources = {"Scan": ranks[: me + 1], "Exscan": ranks[:me], "Reduce": ranks if me == root else []}
                inputs = [block(rank, 0, self.count) for rank in sources.get(method, ranks)]
                results = [oracle.combined(self.op, inputs)] if inputs else None
            case "Reduce_scatter":
                sends = [block(me, to, counts[0, to]) for to in ranks]
                results = [oracle.combined(self.op, [block(rank, me, counts[0, me]) for rank in ranks])]
            case "Gather" | "Allgather":
                sends, own = [block(me, 0, counts[0, me])], me
                results = [block(rank, 0, counts[0, rank]) for rank in ranks]
                results = results if me == root or method.startswith("All") else None
            case "Scatter":
                sends = [block(root, to, counts[0, to]) for to in ranks] if me == root else None
                results = [block(root, me, counts[0, me])]
            case "Alltoall":
                sends = [block(me, to, counts[me, to]) for to in ranks]
                results = [block(rank, me, counts[rank, me]) for rank in ranks]

        send_is_v = method in ("Scatterv", "Alltoallv")
        recv_is_v = method in ("Gatherv", "Allgatherv", "Alltoallv")
        blank = results and [np.full_like(each, UNTOUCHED) for each in results]
        self.checks, self.inputs = [], []
        if method == "Bcast":
            buffers = [self._spec(results if me == root else blank, results)]
        elif method == "Exscan" and me == 0:
            both = self._spec(sends, sends), self._spec(sends, None)
            buffers = [MPI.IN_PLACE if self.in_place else both[0], both[1]]
        elif not (self.in_place and sends and results):
            buffers = [sends and self._spec(sends, sends, send_is_v), results and self._spec(blank, results, recv_is_v)]
        elif method.startswith("Scatter"):
            buffers = [self._spec(sends, sends, send_is_v), MPI.IN_PLACE]
        else:
            before = [*blank[:own], *sends, *blank[own + 1 :]] if "ather" in method else sends
            if method.startswith("Reduce_scatter") and self.op in ("MAX", "MIN"):
                # MPI leaves the rest open, but mpi4py's own tests expect it to stay.
                results = [*results, np.concatenate(sends)[len(results[0]) :]]
            buffers = [MPI.IN_PLACE, self._spec(before, results, recv_is_v)]
        self.arguments = buffers
        self.keywords = {
            **({"recvcounts": counts[0].tolist()} if method == "Reduce_scatter" else {}),
            **({"op": getattr(MPI, self.op)} if method in REDUCTIONS else {}),
            **({"root": root} if method == "Reduce" or method.startswith(("Bcast", "Gather", "Scatter")) else {}),
        }
        return self

    def _spec(self, before, after, v_form=False):
        """An array that holds the blocks `before`, and must start with the blocks `after` in the end."""
        hole = np.full(3, UNTOUCHED).astype(before[0].dtype)

        def laid_out(blocks):
            return np.concatenate([part for each in blocks[::-1] for part in (hole, each)] if v_form else blocks)

        array = self.place.put(laid_out(before))
        self.inputs.append((array, laid_out(before)))
        if after:
            self.checks.append((array, laid_out(after)))
        if not v_form:
            return array
        counts = [len(each) for each in before]
        ends = list(itertools.accumulate(count + len(hole) for count in counts[::-1]))[::-1]
        return [array, (counts, [end - count for end, count in zip(ends, counts, strict=True)])]

    def call(self, form="blocking"):
        name = {"blocking": self.method, "nonblocking": f"I{self.method.lower()}", "persistent": f"{self.method}_init"}
        return getattr(self.comm, name[form])(*self.arguments, **self.keywords)

    def run(self, form="blocking"):
        request = self.call(form)
        if form == "persistent":
            request.Start()
        if form != "blocking":
            request.Wait()
        if form == "persistent":
            request.Free()
        self.check()

    def fill_late(self, stream):
        """Spoil the arrays, and have the current stream give them their values again. One rank's is slow."""
        gpu = self.place
        self.sources = [gpu.put(values) for _, values in self.inputs]
        gpu.device.wait(None)
        for array, _ in self.inputs:
            gpu.fill(array, 99)
        gpu.finish(stream)
        if MPI.COMM_WORLD.rank == self.seed % MPI.COMM_WORLD.size:
            gpu.pause()
        self.refill()

    def refill(self):
        for (array, _), source in zip(self.inputs, self.sources, strict=True):
            self.place.copy(array, source)

    def check(self, stream=None):
        """With a `stream` it waits for nothing else."""
        if stream:
            places.gpu().finish(stream)
        for array, expected in self.checks:
            found = places.gpu().peek(array) if stream else self.place.get(array)
            assert_array_equal(found[: len(expected)], expected, repr(self), strict=True)
