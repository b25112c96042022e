"""Turns a seed into a program."""

import random

from . import collectives, communicators, messages, mishaps, traffic, waits
from .program import Builder, Program


def _overlap(b):
    """Some ranks wait for a collective at once, and the others only after a blocking call that needs them all."""
    waits.pause(b)
    name = collectives.nonblocking(b)
    b.end_step()
    for rank in b.shuffled(b.ranks)[: len(b.ranks) // 2]:
        waits.finish(b, rank, [each for each in b.pending[rank] if each.name == name])
    b.end_step()
    calls = [collectives.lowercase] * 3 * b.on("objects") + [communicators.make] * b.on("communicators")
    b.pick(collectives.blocking, *calls)(b)


# A kind of step, its weight, and the groups that it needs.
_GRAMMAR = [
    (collectives.blocking, 12, ["collectives"]),
    (collectives.barrier, 4, ["collectives"]),
    (collectives.nonblocking, 12, ["collectives", "nonblocking"]),
    (_overlap, 6, ["collectives", "nonblocking"]),
    (collectives.persistent, 3, ["collectives", "persistent_collectives"]),
    (collectives.lowercase, 7, ["objects"]),
    (messages.buffer, 7, ["messages"]),
    (messages.shift, 2, ["messages"]),
    (messages.cancel, 0.5, ["messages"]),
    (messages.persistent, 3, ["messages", "persistent_messages"]),
    (messages.lowercase, 3, ["objects"]),
    (traffic.conversation, 4, ["messages", "traffic"]),
    (traffic.halo, 1, ["messages", "traffic"]),
    (traffic.fan_in, 0.7, ["messages", "traffic"]),
    (traffic.threads, 0.7, ["messages", "traffic", "threads"]),
    (waits.wait, 14, []),
    (waits.start, 5, []),
    (waits.free, 2, []),
    (waits.pause, 2, []),
    (communicators.make, 7, ["communicators"]),
    (communicators.free, 3, ["communicators"]),
    (communicators.attribute, 3, ["attributes"]),
    (mishaps.error, 3, ["errors"]),
]
_SIGNALS = 2  # Each takes 0.3 s.
_STEPS_AT_EXIT = 12


def left_out(library):
    """The groups that an MPI library gets wrong or lacks on plain mpi4py, with the reasons."""
    name, version = library
    reasons = {}
    if name == "Open MPI":
        reasons["busy_idup"] = "it can hang or fail"
        reasons["free_under_collectives"] = "it crashes"
        reasons["idle_ranks"] = "later nonblocking collectives hang"
        reasons["lone_alltoallw"] = "it reads past the buffer if a displacement is not 0"
        reasons["nested_topologies"] = "Ineighbor_allgatherv crashes on it"
        reasons["sparse_in_place"] = "it delivers wrong data on four ranks"
    if name == "Open MPI" and version < (5,):
        reasons["persistent_bsend"] = "it sends stale data from the second start on"
        reasons["topology_alltoallw"] = "it crashes"
    if name in ("MPICH", "Intel MPI"):
        reasons["testall_persistent"] = "it reports an error where there is none"
    if name == "MPICH":
        reasons["truncation"] = "over UCX it does not always report an error"
        reasons["uneven_in_place"] = "it aborts on a memcpy that overlaps"
    if name == "Intel MPI":
        reasons["free_under_collectives"] = "a persistent one can then hang"
        reasons["persistent_gathers"] = "it delivers old values of a rank's own block"
        reasons["start_order"] = "it matches persistent collectives in the order of their starts"
    if (name == "Open MPI" and version < (5,)) or (name == "MPICH" and version < (4,)):
        reasons["persistent_collectives"] = reasons["isendrecv"] = "they came with MPI 4"
    return reasons


def generate(seed, ranks=None, length=200, off=(), more_traffic=1):
    """`length` counts draws from the grammar. A shorter program is a longer one's beginning, with another end."""
    layout = random.Random(f"layout {seed}")
    drawn = layout.choice([2, 2, 3, 4])
    b = Builder(seed, ranks or drawn, off if seed % 2 else [*off, "long_truncation"])
    # Weights vary by seed, so that some programs are thick with what is rare in most.
    weights = {step: weight * b.pick(0.3, 1, 1, 3) for step, weight, _ in _GRAMMAR}
    weights |= {step: weights[step] * more_traffic for step, _, groups in _GRAMMAR if "traffic" in groups}
    signals = [b.random.randrange(150) for _ in range(_SIGNALS)]
    for index in range(length):
        if index in signals and b.on("signals"):
            mishaps.signal(b)
            b.end_step()
        _draw(b, weights)
    _end(b, weights, layout)
    return Program(seed, len(b.ranks), _parameters(layout), b.steps, single_copy=not b.on("long_truncation"))


def _draw(b, weights):
    steps = [step for step, _, groups in _GRAMMAR if all(map(b.on, groups))]
    b.random.choices(steps, [weights[step] for step in steps])[0](b)
    b.end_step()


def _end(b, weights, layout):
    # mpi4py runs no callback once Python shuts down, and libraries differ in those that they run in MPI_Finalize.
    for comm in b.comms:
        b.write(comm.members, f"clear_attributes({comm.name})")
    b.off |= {"attributes"}
    b.end_step()
    # __del__ comes after an explicit MPI.Finalize, so a program has at most one of the two.
    phases = [layout.choice(["atexit", None]), layout.choice(["del", "del", "finalize", "finalize", None])]
    for phase in filter(b.on, filter(None, phases)):
        if phase == "finalize" or b.chance(0.5):
            waits.settle(b)
        if phase == "del":
            # pickle cannot import by then.
            waits.settle(b, lambda pending: pending.lowercase)
            b.off |= {"objects"}
        b.phase = phase
        for _ in range(_STEPS_AT_EXIT):
            _draw(b, weights)
    waits.settle(b)
    waits.free(b, b.persistent)
    for comm in b.comms[1:]:
        if not b.chance(0.3, "leaks"):
            communicators.free(b, comm)
    b.end_step()


def _parameters(layout):
    choices = {
        "coll_mpicache_eager_limit": [None, None, None, "0", "64", "16K"],
        "coll_mpicache_segment_size": [None, None, None, "256K"],
        "coll_mpicache_shared_threshold": [None, None, "4K"],
        "coll_mpicache_host_shared_threshold": [None, None, "4K"],
        "coll_mpicache_twolevel_threshold": [None, "4K"],
        "coll_mpicache_gpu_combine_threshold": [None, "16K"],
        "coll_mpicache_own_gpu": [None, None, None, "true"],
        "coll_mpicache_node_size": [None, None, None, None, "1", "2"],
        "coll_mpicache_control_plane": [None, None, None, "mpi"],
    }
    return {name: value for name, values in choices.items() if (value := layout.choice(values))}
