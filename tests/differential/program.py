"""A generated program, and the state that the generator keeps while it writes one."""

import itertools
import random
from dataclasses import dataclass, field
from typing import NamedTuple

GROUPS = {
    "collectives": "collectives on buffers",
    "messages": "point to point on buffers",
    "traffic": "among those, many messages that compete for receives",
    "strided_messages": "vector types in such traffic",
    "truncation": "messages that are longer than their receives",
    "long_truncation": "among those, messages over 512 bytes, which only odd seeds have",
    "threads": "messages from several threads at once",
    "objects": "lowercase calls",
    "nonblocking": "nonblocking collectives",
    "persistent_collectives": "persistent collectives",
    "persistent_messages": "persistent sends and receives",
    "persistent_bsend": "Bsend_init",
    "persistent_gathers": "Gather_init and Allgather_init",
    "start_order": "ranks start persistent collectives in different orders",
    "testall_persistent": "Testall on persistent collectives",
    "lone_alltoallw": "Alltoallw on a communicator of one rank",
    "isendrecv": "Isendrecv and Isendrecv_replace",
    "sparse_in_place": "empty blocks in a nonblocking or persistent Alltoallv or Alltoallw in place",
    "uneven_in_place": "Reduce_scatter in place with unequal counts",
    "idle_ranks": "a nonblocking or persistent Bcast or Reduce in which a rank's root is PROC_NULL",
    "empty": "calls whose buffers are all empty",
    "float_extremes": "MAX and MIN of floats",
    "busy_reductions": "a communicator's first lowercase reduction while requests are pending",
    "class_waits": "MPI.Request.Wait(request) and Test",
    "class_starts": "MPI.Prequest.Start(request) and MPI.Request.Free(request)",
    "communicators": "making and freeing communicators",
    "topology_alltoallw": "a nonblocking Alltoallw on a communicator that has a topology",
    "nested_topologies": "a distributed graph made from a communicator that has a topology",
    "busy_idup": "collectives while an Idup is pending",
    "aliases": "second Python objects for a communicator",
    "free_under_messages": "Free with messages pending",
    "free_under_collectives": "Free with collectives pending, or persistent ones that are used afterwards",
    "free_under_persistent": "Free with persistent messages that are used afterwards",
    "leaks": "communicators that are never freed",
    "attributes": "attributes with copy and delete callbacks",
    "plain_ends": "messages, barriers and lowercase calls in which some ranks use a plain communicator",
    "errors": "calls that raise on all ranks",
    "null_datatype": "among those, MPI.DATATYPE_NULL in a buffer spec",
    "request_errors": "among those, nonblocking and persistent calls",
    "signals": "a signal handler that raises while a rank waits",
    "atexit": "calls from an atexit handler",
    "del": "calls from __del__ of a module-level object",
    "finalize": "calls from a delete callback of COMM_SELF, in MPI.Finalize",
}

DATATYPES = {
    "i1": "MPI.SIGNED_CHAR",
    "u1": "MPI.UNSIGNED_CHAR",
    "i2": "MPI.SHORT",
    "i4": "MPI.INT",
    "u4": "MPI.UNSIGNED",
    "i8": "MPI.LONG",
    "u8": "MPI.UNSIGNED_LONG",
    "f4": "MPI.FLOAT",
    "f8": "MPI.DOUBLE",
    "c8": "MPI.C_FLOAT_COMPLEX",
    "c16": "MPI.C_DOUBLE_COMPLEX",
    "b1": "MPI.C_BOOL",
}


def itemsize(dtype):
    return int(dtype[1:])


class Step(NamedTuple):
    phase: str
    """When it runs: main, atexit, del or finalize."""
    source: dict[int, str]
    """By rank in COMM_WORLD. Ranks that have no part in it are left out."""


@dataclass
class Program:
    seed: int
    ranks: int
    parameters: dict[str, str]
    steps: list[Step]
    single_copy: bool = True
    """Whether Open MPI may read a message from the sender's memory. It then writes past a receive that is too short."""

    def show_step(self, number):
        phase, source = self.steps[number]
        lines = [f"# step {number}" + (f", in {phase}" if phase != "main" else "")]
        for text in dict.fromkeys(source.values()):
            ranks = sorted(rank for rank in source if source[rank] == text)
            lines += [f"if rank in {ranks}:", *(f"    {line}" for line in text.splitlines())]
        return "\n".join(lines)

    def __str__(self):
        heading = f"# seed {self.seed}, {self.ranks} ranks, parameters {self.parameters}"
        return "\n".join([heading, *map(self.show_step, range(len(self.steps)))])


@dataclass(eq=False)
class Comm:
    """Ranks are those of COMM_WORLD throughout. The parts of one Split have the same name."""

    name: str
    groups: list[list[int]]
    """One, or the two of an intercommunicator."""
    sources: dict[int, list[int | None]] | None = None
    """Each rank's neighbours in a topology, with None for PROC_NULL."""
    targets: dict[int, list[int | None]] | None = None
    dims: list[int] | None = None
    set_up: bool = False
    """True once mpicache must have set it up, by the manual."""
    early_request: bool = False
    buffered: bool = False
    """Whether it has had a Bsend, which may be pending long after its request has finished."""
    reduced: bool = False
    """Whether it has had a lowercase reduction."""

    @property
    def members(self):
        return [rank for group in self.groups for rank in group]

    @property
    def inter(self):
        return len(self.groups) == 2

    def peers(self, rank):
        """The group that `rank` addresses."""
        return self.groups[-1] if rank in self.groups[0] else self.groups[0]

    def index(self, rank):
        return next(group.index(rank) for group in self.groups if rank in group)


@dataclass(eq=False)
class Pending:
    """One rank's active request."""

    name: str
    comm: Comm
    seen: list[str] = field(default_factory=list)
    """Expressions to record when it has finished."""
    dropped: list[str] = field(default_factory=list)
    """Variables to delete then."""
    has_status: bool = False
    lowercase: bool = False
    collective: bool = False


@dataclass(eq=False)
class Persistent:
    name: str
    comm: Comm
    collective: bool
    runs: dict[int, Pending]
    arrays: dict[int, list[str]]
    op: str | None = None


class Builder:
    """Collects lines of source for each rank, and cuts them into steps."""

    def __init__(self, seed, ranks, off):
        self.random = random.Random(seed)
        self.ranks, self.off = range(ranks), frozenset(off)
        self.phase, self.steps = "main", []
        self.comms = [Comm("world", [list(self.ranks)])]
        self.pending = {rank: [] for rank in self.ranks}
        self.persistent = []
        self._lines = {}
        self._numbers = itertools.count(1)

    def on(self, group):
        assert group in GROUPS, group
        return group not in self.off

    def chance(self, probability, group=None):
        return self.random.random() < probability and (group is None or self.on(group))

    def pick(self, *choices):
        return self.random.choice(choices)

    def shuffled(self, items):
        items = list(items)
        return self.random.sample(items, len(items))

    def some(self, items):
        """At least one, in any order."""
        return self.random.sample(list(items), self.random.randint(1, len(items)))

    def number(self):
        """Never the same twice, so it serves as a name, a tag or the seed of an array's values."""
        return next(self._numbers)

    def comm(self, test=lambda comm: True):
        """Often the newest, as a communicator's first calls take paths of their own."""
        comms = list(filter(test, self.comms))
        if not comms:
            return None
        return comms[-1] if self.chance(0.5) else self.pick(*comms)

    def count(self, dtype, blocks=1):
        """Elements in a block, such that the block or all of them lie near an eager limit, or well off it."""
        low, high = self.random.choices(
            [(0, 0), (1, 200), (2040, 2056), (2057, 100_000), ((2 << 20) - 16, (2 << 20) + 16), (2 << 20, 3 << 20)],
            [int(self.on("empty")), 7, 2, 6, 1, 3],
        )[0]
        nbytes = self.random.randint(low, high) // (1 if self.chance(0.3) else max(blocks, 1))
        return max(-(-nbytes // itemsize(dtype)), min(low, 1))

    def array(self, rank, count, dtype, op=None, host=False):
        """Define an array on one rank, and return its name."""
        number = self.number()
        options = f", op={op!r}" * bool(op) + ", host=True" * host
        self.write(rank, f"a{number} = array({number}, {count}, {dtype!r}{options})")
        return f"a{number}"

    def spec(self, name, count, dtype):
        """One of the ways to name all of an array."""
        return self.pick(name, name, f"[{name}, {DATATYPES[dtype]}]", f"[{name}, {count}, {DATATYPES[dtype]}]")

    def handle(self, comm, plain=False):
        """An expression for the communicator."""
        if plain:
            return f"MPI.{'Inter' if comm.inter else 'Intra'}comm({comm.name})"
        return f"type({comm.name})({comm.name})" if self.chance(0.2, "aliases") else comm.name

    def plain_ranks(self, comm):
        """Ranks that make a barrier or a lowercase collective past mpicache, where the manual allows that."""
        allowed = comm.set_up or not comm.early_request
        return self.some(comm.members) if self.chance(0.25, "plain_ends") and allowed else []

    def write(self, ranks, *lines):
        for rank in [ranks] if isinstance(ranks, int) else ranks:
            self._lines.setdefault(rank, []).extend(lines)

    def record(self, rank, seen, dropped=()):
        if seen:
            self.write(rank, f"see({', '.join(seen)})")
        if dropped:
            self.write(rank, f"del {', '.join(dropped)}")

    def end_step(self):
        if self._lines:
            self.steps.append(Step(self.phase, {rank: "\n".join(self._lines[rank]) for rank in sorted(self._lines)}))
            self._lines = {}
