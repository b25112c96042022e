"""Steps of many messages that compete for receives, in rounds that reuse tags, arrays and requests.

Matching is determined. MPI keeps the order of one sender's messages and of one rank's receives, so a receive gets the
earliest message that fits it and that no earlier receive has taken, however they are timed. A tag that comes back in
later steps belongs to one sender. All that a step posts it also finishes. Where one rank must post before another, it
says so on a plain communicator that is out of every wildcard's reach.
"""

from dataclasses import dataclass

from .program import DATATYPES, itemsize

_EAGER = 512  # Bytes that every library sends before the receive is posted.
_MAX_BUFFERED = 32 << 10
_MAX_RUNS = 300  # The fake GPU may copy them one by one.
_ANY_SOURCE, _ANY_TAG = "MPI.ANY_SOURCE", "MPI.ANY_TAG"
_STATUS = "status := MPI.Status()"
_WAITS = ["Waitall", "Waitall", "Waitall", "Waitany", "Waitsome", "Testall", "Testany", "Testsome"]


def _comm(b, test=lambda comm: True):
    """Mostly one that is set up, since only there can a message go from device to device."""
    comm = b.comm(test)
    if comm and not comm.set_up and not comm.inter and b.chance(0.8):
        b.write(comm.members, f"{comm.name}.Allreduce(MPI.IN_PLACE, array({b.number()}, 1, 'f4'))")
        b.end_step()
        comm.set_up = True
    return comm


def _count(b, dtype):
    """Elements in a message, often close to 4 KiB or 64 KiB, where its way changes."""
    low, high = b.random.choices(
        [(1, 200), (4080, 4112), (4113, 65_000), (65_520, 65_552), (65_553, 300_000), (1 << 20, 5 << 18)],
        [3, 2, 5, 2, 4, 0.5],
    )[0]
    return -(-b.random.randint(low, high) // itemsize(dtype))


def _own_tag(rank, which=0):
    """One of the tags that only this rank sends."""
    return 32767 - 8 * which - rank


def _new_tag(b):
    return b.number() % 32000


def _signal(b, first, then):
    b.write(first, f"aside.Send(b'', {then})")
    b.write(then, f"aside.Recv(bytearray(), {first})")


class Space:
    """An array on one rank, and a spec of `count` elements in it. A strided one has just that many if it is `exact`."""

    def __init__(self, b, rank, count, dtype, host, strided=0, exact=True):
        """`strided` is the chance that it is."""
        self.b, self.rank, self.host, self.dtype, self.count = b, rank, host, dtype, count
        self.layout, self.length = None, count + b.pick(0, 0, 3)
        if b.chance(strided, "strided_messages"):
            rows = [each for each in range(1, min(count, _MAX_RUNS) + 1) if not exact or count % each == 0]
            width = -(-count // b.pick(rows[-1], b.pick(*rows)))
            self.layout = -(-count // width), width, width + b.pick(1, 3)
            self.length = self.layout[0] * self.layout[2]
        self.name = b.array(rank, self.length, dtype, host=host)

    @property
    def spec(self):
        if self.layout:
            return f"[{self.name}, 1, vector({DATATYPES[self.dtype]}, {', '.join(map(str, self.layout))})]"
        if self.length > self.count:
            return f"[{self.name}, {self.count}, {DATATYPES[self.dtype]}]"
        return self.b.spec(self.name, self.count, self.dtype)

    def overwrite(self):
        """By work that is only queued, which the next call must wait for. The array must live until then."""
        self.b.write(self.rank, f"overwrite({self.name}, {self.b.number()})")

    def spoil(self, may_free=True):
        """Write at once to memory that MPI has given back: through this array, or through the next one allocated."""
        if may_free and self.b.chance(0.5):
            self.b.write(self.rank, f"del {self.name}")
            self.name = self.b.array(self.rank, self.length, self.dtype, host=self.host)
        else:
            self.overwrite()
        self.b.write(self.rank, f"get({self.name})")


@dataclass(eq=False)
class Letter:
    """One message of a conversation. An object has no spaces."""

    count: int
    dtype: str
    sent: Space | None = None
    room: Space | None = None
    truncated: bool = False
    tag: int = 0
    pattern: str = ""
    """The source and the tag that its receive names."""

    @property
    def nbytes(self):
        return self.count * itemsize(self.dtype)


class Conversation:
    """Messages from one rank to another, or to itself."""

    def __init__(self, b):
        self.b, self.comm = b, _comm(b)
        self.sender = b.pick(*self.comm.members)
        others = [rank for rank in self.comm.peers(self.sender) if rank != self.sender]
        self.alone = not others or (not self.comm.inter and b.chance(0.1))
        self.receiver = self.sender if self.alone else b.pick(*others)
        self.only_source = not self.alone and set(self.comm.peers(self.receiver)) - {self.receiver} == {self.sender}
        self.on_host = b.pick(0, 0.3)
        self.letters = [self._letter() for _ in range(b.random.randint(1, 5))]

    def _letter(self):
        b, dtype = self.b, self.b.pick(*DATATYPES)
        letter = Letter(_count(b, dtype), dtype)
        if b.chance(0.12, "objects"):
            return letter
        # To itself, Open MPI always copies a long message whole.
        is_safe = letter.nbytes <= _EAGER or (b.on("long_truncation") and not self.alone)
        letter.truncated = is_safe and letter.count > 1 and b.chance(0.12, "truncation")
        room = b.pick(1, letter.count // 2, letter.count - 1) if letter.truncated else letter.count
        room += 0 if letter.truncated else b.pick(0, 0, 5, _count(b, dtype))
        letter.sent = Space(b, self.sender, letter.count, dtype, b.chance(self.on_host), 0.2)
        strided = 0 if letter.truncated else 0.25
        letter.room = Space(b, self.receiver, room, dtype, b.chance(self.on_host), strided, exact=False)
        return letter

    def round(self):
        """The early receives are posted, then the early sends, and then the other sends race the other receives."""
        b, letters = self.b, self.letters
        receives = self._match()
        early_receives, early_sends = (b.pick(0, len(letters), b.random.randint(0, len(letters))) for _ in range(2))
        if self.alone:
            early_sends = len(letters)
        self.posted, self.sending, self.receiving, self.taken = receives[:early_receives], [], [], []

        self._post_early_receives()
        if not self.alone and (early_receives or self.cancelled):
            _signal(b, self.receiver, self.sender)
        for letter in letters[:early_sends]:
            self._send(letter, may_block=letter in self.posted)
        if not self.alone and early_sends:
            _signal(b, self.sender, self.receiver)
        for letter, name, _ in self.receiving:
            if letter in self.taken and letter.room and not letter.truncated and b.chance(0.5):
                b.write(self.receiver, f"{name}.Cancel()")

        # A send may block unless the receiver waits for a later message before it posts the receive.
        awaited, in_time = -1, list(self.posted)
        for letter in receives[early_receives:]:
            in_time += [letter] * (awaited < letters.index(letter))
            if self._receive(letter, may_block=True):
                awaited = max(awaited, letters.index(letter))
        for letter in letters[early_sends:]:
            self._send(letter, may_block=letter in in_time)
        for finish in b.shuffled([self._finish_sends, self._finish_receives]):
            finish()

    def _match(self):
        """Give the letters tags and patterns. Returns them in the order of their receives."""
        b, source = self.b, self.comm.index(self.sender)
        tags = [b.pick(_own_tag(self.sender, which), _new_tag(b)) for which in range(b.pick(1, 1, 2, 3))]
        for letter in self.letters:
            letter.tag = b.pick(*tags)
        waiting, order = list(self.letters), []
        while waiting:
            tag = b.pick(*(letter.tag for letter in waiting)) if b.chance(0.7) else _ANY_TAG
            order.append(letter := next(each for each in waiting if tag in (each.tag, _ANY_TAG)))
            waiting.remove(letter)
            any_source = b.chance(0.3) and (tag != _ANY_TAG or self.only_source)
            letter.pattern = f"{_ANY_SOURCE if any_source else source}, {tag}"
        return order

    def _handle(self, space):
        return self.b.handle(self.comm, (not space or space.host) and self.b.chance(0.5, "plain_ends"))

    def _post_early_receives(self):
        """Among them may stand one that is cancelled before anything is sent, and that would have had a message."""
        b = self.b
        self.cancelled = b.chance(0.25)
        place = b.random.randint(0, len(self.posted)) if self.cancelled else len(self.posted)
        for letter in self.posted[:place]:
            self._receive(letter, may_block=False)
        if not self.cancelled:
            return
        room = Space(b, self.receiver, _count(b, "f4"), "f4", b.chance(self.on_host))
        b.write(self.receiver, f"request = {self._handle(room)}.Irecv({room.spec}, {b.pick(*self.letters).pattern})")
        for letter in self.posted[place:]:
            self._receive(letter, may_block=False)
        b.write(self.receiver, "request.Cancel()", f"request.Wait({_STATUS})")
        b.record(self.receiver, ["status.Is_cancelled()", room.name], [room.name])

    def _send(self, letter, may_block):
        b, name, to = self.b, f"r{self.b.number()}", f"{self.comm.index(self.receiver)}, {letter.tag}"
        may_block &= not self.alone
        if not letter.sent:
            plain = b.chance(0.2, "plain_ends")
            value = f"[array({b.number()}, {letter.count}, {letter.dtype!r}, host={plain})]"
            if may_block and b.chance(0.5):
                b.write(self.sender, f"{b.handle(self.comm, plain)}.send({value}, {to})")
            else:
                b.write(self.sender, f"{name} = {b.handle(self.comm, plain)}.isend({value}, {to})")
                self.sending.append((letter, name, False))
            return
        modes = ["send"] * 4 + ["ssend"] + ["rsend"] * (letter in self.posted)
        mode = b.pick(*modes, *["bsend"] * (letter.nbytes <= _MAX_BUFFERED))
        self.comm.buffered |= mode == "bsend"
        may_block |= mode == "bsend" or (mode == "send" and letter.nbytes <= _EAGER and not self.alone)
        handle, arguments = self._handle(letter.sent), f"({letter.sent.spec}, {to})"
        if may_block and b.chance(0.6):
            b.write(self.sender, b.pick(f"{handle}.{mode.title()}{arguments}", f"{handle}.I{mode}{arguments}.Wait()"))
            letter.sent.spoil()
            # Its receive has begun, so a Cancel comes too late.
            self.taken += [letter] * (mode == "ssend")
        elif mode != "bsend" and b.chance(0.15, "persistent_messages"):
            b.write(self.sender, f"{name} = {handle}.{mode.title()}_init{arguments}", f"{name}.Start()")
            self.sending.append((letter, name, True))
        else:
            b.write(self.sender, f"{name} = {handle}.I{mode}{arguments}")
            self.sending.append((letter, name, False))

    def _receive(self, letter, may_block):
        """Returns whether the receiver waits for the message."""
        b, rank, name = self.b, self.receiver, f"r{self.b.number()}"
        through, pattern = self._handle(letter.room), [letter.pattern]
        probes = ["Probe", "Iprobe", "probe", "iprobe"]
        if not letter.truncated:
            probes += ["Mprobe", "Improbe"] if letter.room else ["mprobe", "improbe"] * 2
        probe = may_block and b.chance(0.35) and b.pick(*probes)
        if probe:
            matched = "m" in probe.lower()
            prober = through if matched else b.handle(self.comm, b.chance(0.2, "plain_ends"))
            call = f"found := {prober}.{probe}({letter.pattern}, {_STATUS})"
            b.write(rank, f"while not ({call}): idle()" if probe[0] in "Ii" else f"({call})")
            # A device array's pickle has another length.
            b.write(rank, "see(status)" if letter.room else "see(status.source, status.tag)")
            through, pattern = ("found", []) if matched else (through, pattern)
        blocks = may_block and b.chance(0.4)
        if not letter.room:
            room = [] if not pattern else ["None" if blocks else f"bytearray({letter.nbytes + 4096})"]
            arguments = ", ".join(room + pattern)
            b.write(rank, f"see({through}.recv({arguments}))" if blocks else f"{name} = {through}.irecv({arguments})")
            self.receiving += [(letter, name, False)] * (not blocks)
            return blocks or probe
        arguments = ", ".join([letter.room.spec, *pattern])
        if blocks and letter.truncated:
            self._truncated(letter, f"lambda: {through}.Recv({arguments})")
        elif blocks:
            b.write(rank, f"{through}.Recv({arguments}, {_STATUS})", f"see(status, {letter.room.name})")
            letter.room.spoil()
        elif pattern and not letter.truncated and b.chance(0.15, "persistent_messages"):
            b.write(rank, f"{name} = {through}.Recv_init({arguments})", f"{name}.Start()")
            self.receiving.append((letter, name, True))
        else:
            b.write(rank, f"{name} = {through}.Irecv({arguments})")
            self.receiving.append((letter, name, False))
        return blocks or probe

    def _truncated(self, letter, call):
        """What the buffer then holds is undefined, but what lies past it is not."""
        room = letter.room
        self.b.write(self.receiver, f"see(error_class({call}), get({room.name})[{room.count} :])")
        room.spoil()

    def _finish_sends(self):
        b = self.b
        together = b.chance(0.5) and [name for letter, name, _ in self.sending if letter.sent]
        if together:
            b.write(self.sender, f"finish({b.pick(*_WAITS)!r}, [{', '.join(together)}])")
        for letter, name, persistent in b.shuffled(self.sending):
            if not letter.sent:
                b.write(self.sender, f"{name}.wait()")
                continue
            b.write(self.sender, *[f"{name}.Wait()"] * (not together), *[f"{name}.Free()"] * persistent, f"del {name}")
            letter.sent.spoil()

    def _finish_receives(self):
        b, rank = self.b, self.receiver
        whole = [name for letter, name, _ in self.receiving if letter.room and not letter.truncated]
        together = whole if b.chance(0.5) else []
        if together:
            b.write(rank, f"statuses = finish({b.pick(*_WAITS)!r}, [{', '.join(together)}])")
        for letter, name, persistent in b.shuffled(self.receiving):
            if not letter.room:
                b.write(rank, f"see({name}.wait())")
            elif letter.truncated:
                self._truncated(letter, f"{name}.Wait")
            else:
                waited = f"status = statuses[{together.index(name)}]" if together else f"{name}.Wait({_STATUS})"
                b.write(rank, waited, *[f"{name}.Free()"] * persistent)
                b.record(rank, ["status", "status.Is_cancelled()", letter.room.name], [name])
                letter.room.spoil()


def conversation(b):
    talk = Conversation(b)
    spaces = [space for letter in talk.letters if letter.sent for space in (letter.sent, letter.room)]
    for _ in range(b.pick(1, 2, 3)):
        for space in spaces:
            if b.chance(0.3):
                space.overwrite()
        talk.round()
        b.end_step()
    for space in spaces:
        b.write(space.rank, f"del {space.name}")


def halo(b):
    """Every rank exchanges faces with its two neighbours in a ring, for some rounds and in a style of its own."""
    comm = _comm(b, lambda comm: not comm.inter)
    dtype, size, on_host = b.pick(*DATATYPES), len(comm.members), b.pick(0, 0.3)
    counts = [_count(b, dtype) for _ in range(b.pick(2, 2, 4, 6))]
    persistent = [rank for rank in comm.members if b.chance(0.4, "persistent_messages")]
    # Startall may start its requests in any order, so they need tags of their own.
    tagging = "apart" if persistent else b.pick("apart", "changing", "same")
    spaces = {
        (rank, face, kind): Space(b, rank, count, dtype, b.chance(on_host), 0.2)
        for rank in comm.members
        for face, count in enumerate(counts)
        for kind in ("recv", "send")
    }

    def calls(rank, kind, form, shift):
        for face in range(len(counts)):
            space, step = spaces[rank, face, kind], (-1) ** (face + (kind == "recv"))
            peer = (comm.index(rank) + step) % size
            tag = _own_tag(rank if kind == "send" else comm.members[peer], face * (tagging != "same"))
            handle = b.handle(comm, space.host and b.chance(0.5, "plain_ends"))
            method = f"I{kind}" if form == "nonblocking" else f"{kind.title()}_init"
            yield f"{handle}.{method}({space.spec}, {peer}, {shift + face if shift else tag})"

    def post(rank, form, shift=0):
        kinds = b.shuffled(["recv", "send"])
        b.write(rank, f"requests = [{', '.join(call for kind in kinds for call in calls(rank, kind, form, shift))}]")
        return kinds.index("recv") * len(counts)

    first_receive = {rank: post(rank, "persistent") for rank in persistent}
    for _ in range(b.pick(2, 3, 4)):
        shift = min(_new_tag(b) for _ in counts) if tagging == "changing" else 0
        for rank in comm.members:
            if b.chance(0.5):
                spaces[rank, b.random.randrange(len(counts)), b.pick("recv", "send")].overwrite()
            if rank in persistent:
                b.write(rank, "MPI.Prequest.Startall(requests)")
            else:
                first_receive[rank] = post(rank, "nonblocking", shift)
            statuses = f"finish({b.pick(*_WAITS)!r}, requests)[{first_receive[rank]} :][: {len(counts)}]"
            b.write(rank, f"statuses = {statuses}")
            for face in range(len(counts)):
                spaces[rank, face, "send"].spoil(may_free=rank not in persistent)
            b.record(rank, ["statuses", *(spaces[rank, face, "recv"].name for face in range(len(counts)))])
        b.end_step()
    b.write(persistent, "for request in requests: request.Free()")
    for rank in comm.members:
        b.record(rank, [], ["requests", *(space.name for space in spaces.values() if space.rank == rank)])


def fan_in(b):
    """Several ranks send on one tag to receives from any source, which are alike so that their order cannot show."""
    comm, dtype, tag, seed = _comm(b), b.pick(*DATATYPES), _new_tag(b), b.number()
    receiver = b.pick(*comm.members)
    senders = [rank for rank in comm.peers(receiver) if rank != receiver for _ in range(b.pick(1, 2, 3))]
    counts = [_count(b, dtype) for _ in senders]
    if not senders:
        return
    for rank, count in zip(senders, counts, strict=True):
        plain = b.chance(0.2, "plain_ends")
        array = b.array(rank, count, dtype, host=plain)
        b.write(rank, f"{b.handle(comm, plain)}.Send({array}, {comm.index(receiver)}, {tag})", f"del {array}")
    plain = [b.chance(0.2, "plain_ends") for _ in senders]
    rooms = [f"array({seed}, {max(counts)}, {dtype!r}, host={host}, beside={b.number()})" for host in plain]
    posts = [f"{b.handle(comm, host)}.Irecv(rooms[{n}], {_ANY_SOURCE}, {tag})" for n, host in enumerate(plain)]
    b.write(receiver, f"rooms = [{', '.join(rooms)}]", f"statuses = finish({b.pick(*_WAITS)!r}, [{', '.join(posts)}])")
    b.record(receiver, ["sorted(zip(statuses, rooms), key=lambda pair: pair[0].source)"], ["rooms"])


def threads(b):
    """Threads of two ranks send back and forth at once, each pair on a tag of its own."""
    comm = b.phase == "main" and _comm(b, lambda comm: len(comm.members) > 1)
    if not comm:
        return
    first = b.pick(*comm.members)
    second = b.pick(*(rank for rank in comm.peers(first) if rank != first))
    bodies, spaces = {first: [], second: []}, []
    for _ in range(b.pick(2, 3, 4)):
        tag, lines = _new_tag(b), {first: [], second: []}
        for _ in range(b.pick(1, 2, 4)):
            (sender, receiver), dtype = b.shuffled(lines), b.pick(*DATATYPES)
            count = _count(b, dtype)
            for rank, peer, method in (sender, receiver, b.pick("send", "ssend")), (receiver, sender, "recv"):
                spaces.append(space := Space(b, rank, count, dtype, b.chance(0.15)))
                handle = b.handle(comm, space.host and b.chance(0.5, "plain_ends"))
                other = _ANY_SOURCE if method == "recv" and b.chance(0.3) else comm.index(peer)
                call = b.pick(f"{method.title()}({{}})", f"I{method}({{}}).Wait()")
                lines[rank].append(f"{handle}.{call.format(f'{space.spec}, {other}, {tag}')}")
        for rank in lines:
            bodies[rank].append(f"lambda: [{', '.join(lines[rank])}]")
    for rank in bodies:
        names = [space.name for space in spaces if space.rank == rank]
        b.write(rank, f"in_threads({', '.join(b.shuffled(bodies[rank]))})")
        b.record(rank, names, names)
