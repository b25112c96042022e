"""Steps in which a call raises: because of its arguments, or because a signal's handler does."""

from . import collectives, messages, waits

# Each is refused on every rank, before anything is sent. x and y are n floats, and beyond is no rank.
_REFUSED = [
    "Bcast{form}({x}, {beyond})",
    "Reduce{form}({x}, {y}, MPI.SUM, {beyond})",
    "Bcast{form}('text', 0)",
    "Bcast{form}([{x}, -1, MPI.FLOAT], 0)",
    "Bcast{form}([{x}, 1, 0, MPI.FLOAT, 0], 0)",
    "Allreduce{form}({x}, {y}, MPI.OP_NULL)",
    "Allreduce{form}({x}, {y}, MPI.BAND)",
    "Allreduce{form}({x}, {y}, 'sum')",
    "Allreduce{form}({x}, {y}[1:])",
    "Allreduce{form}({x}, [{y}, MPI.INT])",
    "Allreduce{form}({x}, bytes(4 * {n}))",
    "Allreduce{form}({x})",
    "Allgather{form}({x}, 3.5)",
    "Alltoallv{form}([{x}, [1] * {beyond}], [{y}, [1] * {beyond}])",
    "Reduce_scatter{form}({x}, {y}, [1] * {beyond})",
    "Send{form}({x}, {beyond})",
    "Send{form}({x}, 0, -7)",
    "Recv{form}({y}, {beyond})",
    "Recv{form}(bytes(8), 0)",
]
_REFUSED_OBJECTS = ["bcast([{x}], {beyond})", "send([{x}], {beyond})", "allgather([{x}, lambda: 0])", "alltoall([])"]


def error(b):
    comm = b.comm(lambda comm: not comm.inter)
    if b.chance(0.15, "objects"):
        call = b.pick(*_REFUSED_OBJECTS)
    else:
        call = b.pick(*_REFUSED, *["Bcast{form}([{x}, 1, MPI.DATATYPE_NULL], 0)"] * b.on("null_datatype"))
        if b.chance(0.3, "request_errors"):
            call, comm.early_request = "I" + call[0].lower() + call[1:], True
    form = "_init" * (call[0] not in "Iabs" and b.chance(0.2, "request_errors") and b.on("persistent_collectives"))
    comm.early_request |= bool(form)
    count = max(2, b.count("f4"))
    for rank in comm.members:
        x, y = (b.array(rank, count, "f4") for _ in range(2))
        text = call.format(form=form, x=x, y=y, n=count, beyond=len(comm.members) + 1)
        b.write(rank, f"refused(lambda: {b.handle(comm)}.{text})")
        b.record(rank, [x, y], [x, y])


def signal(b):
    """One rank's handler raises while it waits for a late one. On plain mpi4py the call ends first, and is complete.

    Lowercase calls are left out, as there mpi4py itself may run the handler halfway, in unpickling.
    """
    comm = b.comm(lambda comm: len(comm.members) > 1)
    if comm is None:
        return
    b.end_step()
    kinds = [_in_collective] * 3 + [_in_wait] * b.on("nonblocking") + [_in_message] * b.on("messages")
    b.pick(*kinds)(b, comm)


def _line_up(b, comm, late):
    b.write(comm.members, f"{comm.name}.Barrier()")
    b.write(late, "sleep(0.3)")


def _in_collective(b, comm):
    victim, late = b.shuffled(comm.members)[:2]
    call = collectives.Collective(b, comm, blocking=True)
    _line_up(b, comm, late)
    for rank in comm.members:
        text = f"{comm.name}.{call.kind}({call.arguments[rank]})"
        b.write(rank, f"interrupted(lambda: {text})" if rank == victim else text)
        b.record(rank, call.seen(rank), call.arrays[rank])
    call.note_blocking()


def _in_wait(b, comm):
    victim, late = b.shuffled(comm.members)[:2]
    _line_up(b, comm, late)
    name = collectives.nonblocking(b, comm)
    b.write(victim, f"interrupted(lambda: {b.pick(f'{name}.Wait()', f'MPI.Request.Waitall([{name}])')})")
    # The request may be null by now, which Wait accepts, but for which Waitany gives no index.
    request = b.pending[victim].pop()
    b.write(victim, f"{name}.Wait()")
    b.record(victim, request.seen, request.dropped)
    waits.settle(b, lambda pending: pending.name == name)


def _in_message(b, comm):
    m = messages.Message(b, comm)
    victim, late = b.shuffled([m.sender, m.receiver])
    send, recv, send_spec, recv_spec = m.arrays()
    _line_up(b, comm, late)
    for rank, name, call in (
        (m.sender, send, f"Ssend({send_spec}, {m.to})"),
        (m.receiver, recv, f"Recv({recv_spec}, {m.matching})"),
    ):
        text = f"{m.handle(rank)}.{call}"
        b.write(rank, f"interrupted(lambda: {text})" if rank == victim else text)
        b.record(rank, [name], [name])
