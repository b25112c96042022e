"""Which ranks share a node. Nothing here starts CUDA."""

import operator
from collections import Counter
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from .._runtime import world
from .._runtime.log import launch_rank
from .plane import ControlPlane


class Topology(NamedTuple):
    """How the ranks of a communicator are spread over nodes."""

    leader: int
    """The first rank of this rank's node."""
    node_sizes: Counter[int]
    """How many nodes there are with each number of ranks."""
    neighbours: tuple[int, ...]
    """The ranks on this machine. They are the node, unless coll_mpicache_node_size divides them."""
    members: tuple[int, ...]
    """The ranks of this rank's node."""

    @property
    def nodes(self) -> int:
        return self.node_sizes.total()

    @property
    def has_two_levels(self) -> bool:
        return self.nodes > 1 and max(self.node_sizes) > 1

    def __str__(self) -> str:
        sizes = sorted(self.node_sizes.items(), reverse=True)
        return " and ".join(f"{n} node{'s' * (n > 1)} of {size} rank{'s' * (size > 1)}" for size, n in sizes)


def same_machine(comm: MPI.Intracomm) -> MPI.Comm:
    """Collective. A communicator of the ranks on this machine, which the caller frees."""
    return MPI.Comm.Split_type(MPI.Intracomm(comm), MPI.COMM_TYPE_SHARED)


def find(control: ControlPlane, node_size: int) -> Topology:
    """Collective."""
    declared = (MPI.COMM_WORLD.rank if world.exists() else launch_rank()) // node_size if node_size else 0
    machine = same_machine(control.comm)
    pairs = np.empty((machine.size, 2), np.int64)
    machine.Allgather(np.array([control.rank, declared], np.int64), pairs)
    machine.Free()
    members = {rank: number for rank, number in pairs.tolist()}  # noqa: C416
    node = [rank for rank, number in members.items() if number == declared]
    sizes = control.allreduce(Counter([len(node)] if control.rank == min(node) else []), operator.add)
    return Topology(min(node), sizes, tuple(members), tuple(sorted(node)))


def gpus_apart(control: ControlPlane, topology: Topology, uuid: bytes) -> bool:
    """Collective. Whether no two ranks name one GPU. Numbers would not do: a scheduler may call every rank's 0."""
    uuids = control.allgather_among(topology.neighbours, uuid)
    return control.allreduce(len(set(uuids)) == len(uuids), operator.and_)
