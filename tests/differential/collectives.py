"""Steps that make collectives, on buffers and on objects."""

from . import waits
from .program import DATATYPES, Pending, Persistent, itemsize

_REDUCTIONS = ["Allreduce", "Allreduce", "Allreduce", "Reduce"]
_INTRA_REDUCTIONS = ["Scan", "Exscan", "Reduce_scatter", "Reduce_scatter_block"]
_ROOTED = ["Gather", "Gatherv", "Scatter", "Scatterv"]
_EXCHANGES = ["Allgather", "Allgatherv", "Alltoall", "Alltoallv", "Alltoallw"]
_NEIGHBOUR = [f"Neighbor_{name.lower()}" for name in _EXCHANGES]
_OPS = {
    "i": ["SUM", "MAX", "MIN", "PROD", "BAND", "BOR", "BXOR"],
    "u": ["SUM", "MAX", "MIN", "PROD", "BAND", "BOR", "BXOR"],
    "f": ["SUM", "MAX", "MIN", "PROD"],
    "c": ["SUM", "PROD"],
    "b": ["LAND", "LOR", "LXOR"],
}


def _root_argument(comm, root, rank):
    if root in comm.peers(rank):
        return str(comm.index(root))
    return "MPI.ROOT" if rank == root else "MPI.PROC_NULL"


class Collective:
    """Picks a collective, and writes the lines that make its arrays. Each attribute that is a dict is by rank."""

    def __init__(self, b, comm, blocking, never=()):
        self.b, self.comm = b, comm
        kinds = ["Barrier", "Barrier", "Bcast", "Bcast", *_REDUCTIONS, *_ROOTED, *_EXCHANGES]
        kinds += _INTRA_REDUCTIONS * (not comm.inter) + _NEIGHBOUR * 3 * bool(comm.sources)
        self.root = b.pick(*comm.members)
        has_idle_ranks = comm.inter and [self.root] not in comm.groups
        if has_idle_ranks and not blocking and not b.on("idle_ranks"):
            never += ("Bcast", "Reduce")
        if len(comm.members) == 1 and not b.on("lone_alltoallw"):
            never += ("Alltoallw",)
        if comm.sources and not blocking and not b.on("topology_alltoallw"):
            never += ("Alltoallw",)
        self.kind = kind = b.pick(*(kind for kind in kinds if kind not in never))
        self.dtype = b.pick(*DATATYPES, "f4", "f4", "f8", "f8")
        self.in_place = b.chance(0.3) and not comm.inter and kind not in _NEIGHBOUR
        self.may_be_sparse = blocking or not self.in_place or b.on("sparse_in_place")
        self.op = None
        self.arrays = {rank: [] for rank in comm.members}
        self.defined = {}
        """How many elements of an array MPI defines after the call, where that is not all."""
        if kind == "Barrier":
            arguments = {rank: [] for rank in comm.members}
        elif kind == "Bcast":
            arguments = self._bcast()
        elif kind in _REDUCTIONS + _INTRA_REDUCTIONS:
            arguments = self._reduction()
        else:
            arguments = self._rooted() if kind in _ROOTED else self._exchange()
        self.arguments = {rank: ", ".join(each) for rank, each in arguments.items()}

    def seen(self, rank):
        """Send buffers too, which must not change."""
        return [f"get({a})[:{self.defined[a]}]" if a in self.defined else a for a in self.arrays[rank]]

    def note_blocking(self):
        self.comm.set_up |= self.kind in _REDUCTIONS + _INTRA_REDUCTIONS + ["Bcast"] and not self.comm.inter

    def _array(self, rank, count):
        self.arrays[rank].append(self.b.array(rank, count, self.dtype, self.op))
        return self.arrays[rank][-1]

    def _whole(self, rank, count):
        # In this one call a spec's count is that of a block, and not of the buffer.
        blocks = len(self.comm.members) if self.kind == "Reduce_scatter_block" else 1
        return self.b.spec(self._array(rank, count), count // blocks, self.dtype)

    def _blocks(self, rank, counts):
        """A buffer of blocks. In a v or w form they lie in any order, with gaps."""
        if self.kind[-1] not in "vw":
            return self._array(rank, sum(counts))
        starts, end = [0] * len(counts), 0
        order = self.b.shuffled(range(len(counts))) if self.b.chance(0.4) else range(len(counts))
        gap = self.b.pick(0, 0, 3)
        for index in order:
            starts[index], end = end + gap, end + gap + counts[index]
        name, datatype = self._array(rank, end + gap), DATATYPES[self.dtype]
        if self.kind[-1] == "w":
            starts = [start * itemsize(self.dtype) for start in starts]
            datatype = f"[{datatype}] * {len(counts)}"
        return f"[{name}, {counts}, {starts}, {datatype}]"

    def _counts(self, keys):
        """A count for each key: all the same, except in a v or w form."""
        count = self.b.count(self.dtype, len(self.comm.members))
        uneven = self.kind == "Reduce_scatter" and (not self.in_place or self.b.on("uneven_in_place"))
        if self.kind[-1] not in "vw" and not uneven:
            return dict.fromkeys(keys, count)
        least = int(not self.may_be_sparse)
        return {key: max(least, self.b.pick(0, count // 2, count, count, count + 1)) for key in keys}

    def _bcast(self):
        count, arguments = self.b.count(self.dtype), {}
        for rank in self.comm.members:
            root = _root_argument(self.comm, self.root, rank)
            arguments[rank] = ["None" if root == "MPI.PROC_NULL" else self._whole(rank, count), root]
        return arguments

    def _reduction(self):
        b, comm, kind = self.b, self.comm, self.kind
        ops = _OPS[self.dtype[0]]
        self.op = b.pick(*(["SUM", "PROD"] if self.dtype[0] == "f" and not b.on("float_extremes") else ops))
        scatters = kind.startswith("Reduce_scatter")
        counts = self._counts(comm.members) if scatters else dict.fromkeys(comm.members, b.count(self.dtype))
        arguments = {}
        for rank in comm.members:
            total = sum(counts.values()) if scatters else counts[rank]
            sends = kind != "Reduce" or self.root in comm.peers(rank)
            receives = kind != "Reduce" or rank == self.root
            in_place = self.in_place and receives
            send = "MPI.IN_PLACE" if in_place else self._whole(rank, total) if sends else "None"
            recv = self._array(rank, total if in_place else counts[rank]) if receives else "None"
            if scatters and in_place:
                self.defined[recv] = counts[rank]
            if kind == "Exscan" and comm.index(rank) == 0:
                self.defined[recv] = 0
            arguments[rank] = [send, recv, *[str(list(counts.values()))] * (kind == "Reduce_scatter"), f"MPI.{self.op}"]
            arguments[rank] += [_root_argument(comm, self.root, rank)] * (kind == "Reduce")
        return arguments

    def _rooted(self):
        counts, arguments = self._counts(self.comm.peers(self.root)), {}
        for rank in self.comm.members:
            if rank == self.root and self.in_place:
                own = "MPI.IN_PLACE"
            else:
                own = self._whole(rank, counts[rank]) if rank in counts else "None"
            every = self._blocks(rank, list(counts.values())) if rank == self.root else "None"
            buffers = [own, every] if self.kind.startswith("Gather") else [every, own]
            arguments[rank] = [*buffers, _root_argument(self.comm, self.root, rank)]
        return arguments

    def _exchange(self):
        comm, gathers = self.comm, "gather" in self.kind
        ends = [*comm.members, None]
        counts = self._counts([(source, target) for source in ends for target in ends])

        def count(source, target):
            if gathers:
                return counts[source, None]
            return counts[min(source, target), max(source, target)] if self.in_place else counts[source, target]

        arguments = {}
        for rank in comm.members:
            sources = targets = comm.peers(rank)
            if self.kind in _NEIGHBOUR:
                sources, targets = comm.sources[rank], comm.targets[rank]
            if self.in_place:
                send = "MPI.IN_PLACE"
            elif gathers:
                send = self._whole(rank, count(rank, None))
            else:
                send = self._blocks(rank, [count(rank, target) for target in targets])
            arguments[rank] = [send, self._blocks(rank, [count(source, rank) for source in sources])]
        return arguments


def blocking(b):
    comm = b.comm()
    call = Collective(b, comm, blocking=True)
    plain = b.plain_ranks(comm) if call.kind == "Barrier" else []
    for rank in comm.members:
        b.write(rank, f"{b.handle(comm, rank in plain)}.{call.kind}({call.arguments[rank]})")
        b.record(rank, call.seen(rank), call.arrays[rank])
    call.note_blocking()


def barrier(b):
    comm = b.comm()
    plain = b.plain_ranks(comm)
    for rank in comm.members:
        b.write(rank, f"{b.handle(comm, rank in plain)}.{b.pick('Barrier', 'Barrier', 'barrier')}()")


def nonblocking(b, comm=None):
    """Returns the request's name."""
    comm = comm or b.comm()
    call, name = Collective(b, comm, blocking=False), f"r{b.number()}"
    comm.early_request = True
    for rank in comm.members:
        b.write(rank, f"{name} = {b.handle(comm)}.I{call.kind.lower()}({call.arguments[rank]})")
        b.pending[rank].append(Pending(name, comm, call.seen(rank), [name, *call.arrays[rank]], collective=True))
    return name


def persistent(b):
    comm = b.comm()
    never = () if b.on("persistent_gathers") else ("Gather", "Allgather")
    call, name = Collective(b, comm, blocking=False, never=never), f"p{b.number()}"
    comm.early_request = True
    for rank in comm.members:
        b.write(rank, f"{name} = {b.handle(comm)}.{call.kind}_init({call.arguments[rank]})")
    runs = {rank: Pending(name, comm, call.seen(rank), collective=True) for rank in comm.members}
    b.persistent.append(Persistent(name, comm, True, runs, call.arrays, call.op))


def an_object(b, host=False, count=None):
    """An expression for an object, which mostly holds arrays."""

    def array():
        dtype = b.pick("f4", "i8", "u1", "c16")
        return f"array({b.number()}, {b.count(dtype, 8) if count is None else count}, {dtype!r}{', host=True' * host})"

    return b.pick(array(), f"[{array()}]", f"{{'x': {array()}, 'y': ({b.number()}, [{array()}])}}", str(b.number()))


def lowercase(b):
    comm = b.comm()
    kinds = ["bcast", "gather", "scatter", "allgather", "alltoall", "reduce", "allreduce", "allreduce"]
    kinds += ["scan", "exscan"] * (not comm.inter) + ["neighbor_allgather", "neighbor_alltoall"] * bool(comm.sources)
    kind, root = b.pick(*kinds), b.pick(*comm.members)
    reduces = kind in ("reduce", "allreduce", "scan", "exscan")
    if reduces and not comm.reduced and not b.on("busy_reductions"):
        waits.settle(b)
    comm.reduced |= reduces
    plain = [] if kind.startswith("neighbor") else b.plain_ranks(comm)
    count, adds_arrays = b.count("f8", 8), b.chance(0.5)
    # Host and device arrays cannot be added. And a plain rank would pickle sums on the GPU without waiting for them.
    place = "host=True" if plain else f"beside={b.number()}"
    for rank in comm.members:
        host = rank in plain
        if reduces and adds_arrays:
            value = f"array({b.number()}, {count}, 'f8', {place})"
        elif reduces:
            value = f"[{an_object(b, bool(plain))}]"
        elif kind in ("bcast", "scatter") and rank != root:
            value = "None"
        elif kind in ("scatter", "alltoall", "neighbor_alltoall"):
            targets = comm.targets[rank] if kind == "neighbor_alltoall" else comm.peers(rank)
            value = f"[{', '.join(an_object(b, host) for _ in targets)}]"
        else:
            value = an_object(b, host)
        rooted = f", root={_root_argument(comm, root, rank)}" * (kind in ("bcast", "gather", "scatter", "reduce"))
        b.write(rank, f"see({b.handle(comm, host)}.{kind}({value}{rooted}))")
