"""Steps that send and receive.

Matching is determined: each message has a tag of its own, no receive has two wildcards, and both ends are posted in the
same step, so that the messages between two ranks are received in the order of sending.
"""

from .collectives import an_object
from .program import DATATYPES, Pending, Persistent, itemsize

_MAX_BUFFERED = 32 << 10  # Bytes in a Bsend. The buffer in runtime.py has room for two thousand of them.
_STATUS = "status := MPI.Status()"


class Message:
    """Picks two ends and a tag. They are one rank only on a communicator that has no other."""

    def __init__(self, b, comm=None):
        self.b, self.comm = b, comm or b.comm()
        self.sender = b.pick(*self.comm.members)
        others = [rank for rank in self.comm.peers(self.sender) if rank != self.sender]
        self.receiver = b.pick(*others or [self.sender])
        self.tag = b.number() % 32768  # The least upper bound that MPI allows.
        self.plain = b.pick(self.sender, self.receiver) if b.chance(0.25, "plain_ends") else None
        self.to = f"{self.comm.index(self.receiver)}, {self.tag}"
        source = self.comm.index(self.sender)
        self.exactly = f"{source}, {self.tag}"
        self.matching = b.pick(self.exactly, self.exactly, f"MPI.ANY_SOURCE, {self.tag}", f"{source}, MPI.ANY_TAG")

    def handle(self, rank):
        return self.b.handle(self.comm, rank == self.plain)

    def arrays(self, buffered=False):
        """Returns the names of the two arrays, and their buffer specs. The receiver's may have room to spare."""
        b, dtype = self.b, self.b.pick(*DATATYPES)
        count = min(b.count(dtype), _MAX_BUFFERED // itemsize(dtype)) if buffered else b.count(dtype)
        self.comm.buffered |= buffered
        room = count + b.pick(0, 0, 5)
        send = b.array(self.sender, count, dtype, host=self.sender == self.plain)
        recv = b.array(self.receiver, room, dtype, host=self.receiver == self.plain)
        return send, recv, b.spec(send, count, dtype), b.spec(recv, room, dtype)

    def post(self, rank, call, arrays=(), **kind):
        name = f"r{self.b.number()}"
        self.b.write(rank, f"{name} = {call}")
        self.b.pending[rank].append(Pending(name, self.comm, list(arrays), [name, *arrays], **kind))


def buffer(b):
    m = Message(b)
    alone = m.sender == m.receiver
    mode = b.pick("send", "send", "ssend", "bsend", *["rsend"] * (not alone))
    send, recv, send_spec, recv_spec = m.arrays(buffered=mode == "bsend")
    receiving = m.handle(m.receiver)
    if mode == "rsend":
        m.post(m.receiver, f"{receiving}.Irecv({recv_spec}, {m.matching})", [recv], has_status=True)
        b.write(m.receiver, f"{receiving}.Send(b'', {m.exactly})")
        b.write(m.sender, f"{m.handle(m.sender)}.Recv(bytearray(), {m.to})")
    if alone or b.chance(0.5):
        m.post(m.sender, f"{m.handle(m.sender)}.I{mode}({send_spec}, {m.to})", [send])
    else:
        b.write(m.sender, f"{m.handle(m.sender)}.{mode.title()}({send_spec}, {m.to})")
        b.record(m.sender, [send], [send])
    if mode == "rsend":
        return
    probe = b.pick(None, None, None, "Probe", "Iprobe", "Mprobe", "Improbe")
    if probe:
        call = f"{receiving}.{probe}({m.matching}, {_STATUS})"
        polled = f"while not (found := {call}): idle()"
        b.write(m.receiver, polled if probe[0] == "I" else f"found = {call}", "see(status)")
    through, arguments = receiving, f"{recv_spec}, {m.matching}"
    if probe in ("Mprobe", "Improbe"):
        through, arguments = "found", recv_spec
    if b.chance(0.5):
        m.post(m.receiver, f"{through}.Irecv({arguments})", [recv], has_status=True)
    else:
        b.write(m.receiver, f"{through}.Recv({arguments}, {_STATUS})")
        b.record(m.receiver, ["status", recv], [recv])


def persistent(b):
    m = Message(b, b.comm(lambda comm: len(comm.members) > 1))
    if m.sender == m.receiver:
        return
    mode, name = b.pick("Send", "Send", "Ssend", "Bsend" if b.on("persistent_bsend") else "Send"), f"p{b.number()}"
    send, recv, send_spec, recv_spec = m.arrays(buffered=mode == "Bsend")
    b.write(m.sender, f"{name} = {m.handle(m.sender)}.{mode}_init({send_spec}, {m.to})")
    # No ANY_TAG, as the two ends may start their requests in different orders.
    b.write(m.receiver, f"{name} = {m.handle(m.receiver)}.Recv_init({recv_spec}, {m.exactly})")
    runs = {m.sender: Pending(name, m.comm, [send]), m.receiver: Pending(name, m.comm, [recv], has_status=True)}
    b.persistent.append(Persistent(name, m.comm, False, runs, {m.sender: [send], m.receiver: [recv]}))


def lowercase(b):
    m = Message(b)
    mode = b.pick("send", "send", "ssend", "bsend")
    m.comm.buffered |= mode == "bsend"
    value = an_object(b, m.sender == m.plain, 100 if mode == "bsend" else None)
    if m.sender == m.receiver or b.chance(0.5):
        m.post(m.sender, f"{m.handle(m.sender)}.i{mode}({value}, {m.to})", lowercase=True)
    else:
        b.write(m.sender, f"{m.handle(m.sender)}.{mode}({value}, {m.to})")
    receiving = m.handle(m.receiver)
    if b.chance(0.4):
        posted = b.pick(f"irecv(bytearray(7 << 20), {m.matching})", f"mprobe({m.matching}).irecv()")
        m.post(m.receiver, f"{receiving}.{posted}", lowercase=True)
    else:
        call = b.pick(f"recv(None, {m.matching}, {_STATUS})", f"mprobe({m.matching}).recv({_STATUS})")
        # Not the status's count: a device array's pickle has another length.
        b.write(m.receiver, f"see({receiving}.{call}, status.source, status.tag)")


def shift(b):
    """Each rank sends to the next, in a ring or in a line that ends in PROC_NULL."""
    m = Message(b, b.comm(lambda comm: not comm.inter))
    size, ring, dtype = len(m.comm.members), b.chance(0.7), b.pick(*DATATYPES)
    count, objects = b.count(dtype), b.chance(0.2, "objects")
    for index, rank in enumerate(m.comm.members):
        target, source = (
            each % size if ring or 0 <= each < size else "MPI.PROC_NULL" for each in (index + 1, index - 1)
        )
        to, of, host = f"{target}, {m.tag}", f"{source}, {m.tag}", rank == m.plain
        if objects:
            b.write(rank, f"see({m.handle(rank)}.sendrecv({an_object(b, host)}, {to}, None, {of}))")
            continue
        arrays = [b.array(rank, count, dtype, host=host) for _ in range(b.pick(1, 2))]
        if len(arrays) == 1:
            method, arguments = "sendrecv_replace", f"{arrays[0]}, {to}, {of}"
        else:
            method, arguments = "sendrecv", f"{arrays[0]}, {to}, {arrays[1]}, {of}"
        if b.chance(0.3, "isendrecv") and ring:
            # Neither Open MPI nor MPICH fills in this request's status.
            m.post(rank, f"{m.handle(rank)}.I{method}({arguments})", arrays)
        else:
            b.write(rank, f"{m.handle(rank)}.{method.capitalize()}({arguments}, {_STATUS})")
            b.record(rank, ["status", *arrays], arrays)


def cancel(b):
    """A receive that nothing matches."""
    m = Message(b)
    name = b.array(m.receiver, b.count("f4"), "f4", host=m.receiver == m.plain)
    b.write(m.receiver, f"request = {m.handle(m.receiver)}.Irecv({name}, {m.exactly})", "request.Cancel()")
    b.write(m.receiver, f"request.Wait({_STATUS})")
    b.record(m.receiver, ["status.Is_cancelled()", name], [name])
