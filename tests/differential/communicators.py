"""Steps that make and free communicators, and use their attributes."""

import itertools

from . import collectives, messages, waits
from .program import Comm

_MAX_ALIVE = 8


def make(b):
    if len(b.comms) >= _MAX_ALIVE:
        free(b)
        b.end_step()
    parent, name = b.pick(b.comms[0], b.pick(*b.comms)), f"c{b.number()}"
    if parent.inter:
        makers = [_dup, _idup, _merge, _merge]
    else:
        makers = [_dup, _idup, _idup, _wrap, _split, _split_type, _create, _create_group, _cart]
        makers += [_sub] * 6 * bool(parent.dims)
        if len(parent.members) > 1:
            makers += [_graph, _intercomm] + [_dist_graph] * (not parent.sources or b.on("nested_topologies"))
    for child in b.pick(*makers)(b, parent, name):
        b.comms.append(child)
        b.write(child.members, f"see({name})")


def _call(b, parent, name, call):
    """`call` gives the method and its arguments for a rank."""
    for rank in parent.members:
        b.write(rank, f"{name} = {b.handle(parent)}.{call(rank)}")


def _copy(parent, name):
    return [Comm(name, parent.groups, parent.sources, parent.targets, parent.dims)]


def _dup(b, parent, name):
    call = b.pick("Dup()", "Clone()", "Dup_with_info(MPI.INFO_ENV)")
    _call(b, parent, name, lambda rank: call)
    return _copy(parent, name)


def _idup(b, parent, name):
    if not b.on("busy_idup"):
        waits.settle(b, lambda pending: pending.collective and pending.comm is parent)
    _call(b, parent, f"{name}, {name}_made", lambda rank: "Idup()")
    between = [messages.buffer] * b.on("messages") + [collectives.blocking] * (
        b.on("busy_idup") and b.on("collectives")
    )
    for _ in range(b.pick(0, 1, 2) if between else 0):
        b.end_step()
        b.pick(*between)(b)
    b.end_step()
    b.write(parent.members, f"{name}_made.Wait()")
    return _copy(parent, name)


def _wrap(b, parent, name):
    b.write(parent.members, f"{name} = wrap(MPI.Intracomm({parent.name}).Split())")
    return [Comm(name, parent.groups, set_up=True)]


def _split(b, parent, name):
    order = b.shuffled(parent.members)
    colors = {rank: b.pick(0, 0, 0, 0, 1, 1, "MPI.UNDEFINED") for rank in order}
    _call(b, parent, name, lambda rank: f"Split({colors[rank]}, {order.index(rank)})")
    parts = ([rank for rank in order if colors[rank] == color] for color in (1, 0))
    return [Comm(name, [part]) for part in parts if part]


def _split_type(b, parent, name):
    """A job runs on one machine, so all its ranks share memory."""
    order = b.shuffled(parent.members)
    _call(b, parent, name, lambda rank: f"Split_type(MPI.COMM_TYPE_SHARED, {order.index(rank)})")
    return [Comm(name, [order])]


def _most_of(b, parent):
    members = b.shuffled(parent.members)[: max(1, len(parent.members) - b.pick(0, 0, 1))]
    return members, f"{parent.name}.group.Incl({[parent.index(rank) for rank in members]})"


def _create(b, parent, name):
    members, group = _most_of(b, parent)
    _call(b, parent, name, lambda rank: f"Create({group})")
    return [Comm(name, [members])]


def _create_group(b, parent, name):
    members, group = _most_of(b, parent)
    # Open MPI sends this call's messages on the parent, where a pending receive with ANY_TAG could take them.
    waits.settle(b, lambda pending: pending.comm is parent and not pending.collective)
    b.write(members, f"{name} = {b.handle(parent)}.Create_group({group}, {b.number() % 32768})")
    return [Comm(name, [members])]


def _periods(dims):
    """In a shorter ring a rank has the same neighbour twice, and libraries disagree on which block is whose."""
    return [length > 2 for length in dims]


def _grid(name, members, dims):
    at = dict(zip(itertools.product(*map(range, dims)), members, strict=True))
    neighbours = {rank: [] for rank in members}
    for point, rank in at.items():
        for axis, step in itertools.product(range(len(dims)), (-1, 1)):
            moved = (point[axis] + step) % dims[axis] if _periods(dims)[axis] else point[axis] + step
            neighbours[rank].append(at.get((*point[:axis], moved, *point[axis + 1 :])))
    return Comm(name, [members], neighbours, neighbours, dims)


def _cart(b, parent, name):
    size = len(parent.members)
    dims = b.pick([size], *([rows, size // rows] for rows in range(1, size + 1) if size % rows == 0))
    _call(b, parent, name, lambda rank: f"Create_cart({dims}, {_periods(dims)})")
    return [_grid(name, parent.members, dims)]


def _sub(b, parent, name):
    dims, members = parent.dims, parent.members
    axis = b.random.randrange(len(dims))
    _call(b, parent, name, lambda rank: f"Sub({[each == axis for each in range(len(dims))]})")
    lines = {}
    for point, rank in zip(itertools.product(*map(range, dims)), members, strict=True):
        lines.setdefault(point[:axis] + point[axis + 1 :], []).append(rank)
    return [_grid(name, line, [dims[axis]]) for line in lines.values()]


def _graph(b, parent, name):
    """A star. Every rank has a neighbour, as mpi4py cannot infer a count for one that has none."""
    hub = b.pick(*parent.members)
    spokes = b.shuffled(rank for rank in parent.members if rank != hub)
    neighbours = {rank: spokes if rank == hub else [hub] for rank in parent.members}
    index = list(itertools.accumulate(map(len, neighbours.values())))
    edges = [parent.index(rank) for each in neighbours.values() for rank in each]
    _call(b, parent, name, lambda rank: f"Create_graph({index}, {edges})")
    return [Comm(name, parent.groups, neighbours, neighbours)]


def _dist_graph(b, parent, name):
    ring = b.shuffled(parent.members)
    edges = list(zip(ring, ring[1:] + ring[:1], strict=True))
    # Create_dist_graph leaves the order of several neighbours to the library, so it gets just the ring.
    adjacent = b.chance(0.6)
    if adjacent:
        edges += [edge for edge in itertools.permutations(ring, 2) if edge not in edges and b.chance(0.3)]
    sources = {rank: [source for source, target in edges if target == rank] for rank in ring}
    targets = {rank: [target for source, target in edges if source == rank] for rank in ring}

    def call(rank):
        before, after = ([parent.index(each) for each in side[rank]] for side in (sources, targets))
        if adjacent:
            return f"Create_dist_graph_adjacent({before}, {after})"
        return f"Create_dist_graph([{parent.index(rank)}], [1], {after})"

    _call(b, parent, name, call)
    return [Comm(name, parent.groups, sources, targets)]


def _intercomm(b, parent, name):
    order, cut = b.shuffled(parent.members), b.random.randrange(1, len(parent.members))
    child, tag = Comm(name, [order[:cut], order[cut:]]), b.number() % 32768
    _call(b, parent, "half", lambda rank: f"Split({int(rank in order[:cut])}, {order.index(rank)})")
    for rank in order:
        leader = parent.index(child.peers(rank)[0])
        b.write(rank, f"{name} = half.Create_intercomm(0, {parent.name}, {leader}, {tag})", "half.Free()")
    return [child]


def _merge(b, parent, name):
    low, high = b.shuffled(parent.groups)
    _call(b, parent, name, lambda rank: f"Merge({rank in high})")
    return [Comm(name, [low + high])]


def free(b, comm=None):
    if len(b.comms) == 1:
        return
    comm = comm or b.pick(*b.comms[1:])
    b.comms.remove(comm)
    under_collectives = b.chance(0.5, "free_under_collectives")
    under_messages, under_persistent = b.chance(0.5, "free_under_messages"), b.chance(0.7, "free_under_persistent")
    own = [each for each in b.persistent if each.comm is comm]
    waits.free(b, [each for each in own if not (under_collectives if each.collective else under_persistent)])
    waits.settle(b, lambda each: each.comm is comm and not (under_collectives if each.collective else under_messages))
    outliving = [each for each in own if each in b.persistent]
    if comm.buffered and not under_messages:
        b.write(comm.members, "flush_buffer()")
    if outliving or comm.buffered or any(each.comm is comm for pending in b.pending.values() for each in pending):
        # MPICH holds delete callbacks back until the last request is gone, and MPI does not say when they are due.
        b.write(comm.members, f"clear_attributes({comm.name}, copies_too=True)")
    for rank in comm.members:
        b.write(rank, f"(freed := {b.handle(comm)}).{b.pick('Free', 'Free', 'free')}()", "see(bool(freed))")
    if outliving:
        waits.start(b, outliving)


def attribute(b):
    comm, key = b.comm(), f"keys[{b.pick('copied', 'copied', 'dropped')!r}]"
    for rank in comm.members:
        handle = b.handle(comm)
        b.write(rank, f"see({handle}.Get_attr({key}))")
        if b.chance(0.8):
            b.write(rank, f"{handle}.Set_attr({key}, {b.number()})")
        else:
            b.write(rank, f"clear_attributes({handle})")
