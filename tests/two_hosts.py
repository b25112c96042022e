"""What the ranks of ci/two-hosts run: an Allreduce must cross the link between the hosts once each way."""

import socket
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import internals
import mpicache
import places
from cases import Case

WORLD = MPI.COMM_WORLD
FLOATS_PER_MIB = 1 << 18


def link_bytes():
    """Sent and received by host A, while no rank is in a call."""
    WORLD.Barrier()
    rows = dict(line.strip().split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    counters = np.array(rows["wire"].split(), np.int64)[[8, 0]]
    WORLD.Bcast(counters)
    return counters


def crossings(comm, place, count):
    """The bytes that one Allreduce puts on the link each way, as a multiple of the message."""
    case, readings = Case("Allreduce", count).prepare(comm, place), [link_bytes()]
    for _ in range(4):
        case.run()
        readings.append(link_bytes())
    # TCP sends again what a rank that lacked a core was slow to acknowledge, so the least is taken.
    return np.diff(readings, axis=0).min(axis=0) / (4 * count)


def report(text):
    if WORLD.rank == 0:
        print(text, flush=True)
    # A rank that fails ends the job, perhaps before the line is out.
    WORLD.Barrier()


def main(mib):
    place, comm, count = places.gpu(), mpicache.comm, mib * FLOATS_PER_MIB
    hosts = WORLD.allgather(socket.gethostname())
    assert hosts == ["A", "B", "A", "B"], hosts
    node = WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    neighbours = node.allgather(WORLD.rank)
    assert neighbours == [WORLD.rank % 2, WORLD.rank % 2 + 2], neighbours

    # The default goes first, because stats() counts the calls of all communicators together.
    default = crossings(comm, place, count)
    transports = list(mpicache.stats()["calls"]["Allreduce"])
    flat = crossings(internals.set_up(WORLD.Dup(), transport=("staged",)), place, count)
    for name, (out, back) in ("flat", flat), (f"default ({', '.join(transports)})", default):
        report(f"Allreduce of {mib} MiB, {name}: {out:.3f} times the message from A to B, {back:.3f} from B to A")
    assert all(1.0 <= each <= 1.1 for each in default), default
    assert transports == ["twolevel"], transports

    for case in (
        Case("Bcast", 4 * FLOATS_PER_MIB, root=3),
        Case("Reduce", 4 * FLOATS_PER_MIB, root=2),
        Case("Allgather", FLOATS_PER_MIB),
        Case("Reduce_scatter_block", FLOATS_PER_MIB),
    ):
        case.prepare(comm, place).run()
        report(f"{case.method} is right")


if __name__ == "__main__":
    main(int(sys.argv[1]))
