"""Stream-ordered messages: those of Sendrecv, and those that make up Alltoallw and the neighbour collectives.

A sender queues a signal and sends an offer, on the private communicator. The receiver queues a wait for that signal,
the copy and a signal of its own, and sends an answer. Then the sender queues a wait for that. So only the ranks at the
two ends take part. A message of Sendrecv's that cannot be queued is staged on that communicator.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mpi4py import MPI

from ..._calls.buffer import Buffer, Part
from ..._calls.on_stream import OnStream, words_for
from ..._calls.strided.layouts import may_overlap
from ..._control.consistency import different_calls
from ..._control.plane import Attempt
from ..._device import Device, flags
from ..._device.base import Launch
from ..._device.exports import AllocationId, IpcHandle
from ..._device.strides import Layout, StridedCopy
from ..._errors import CollectiveError, Error, MismatchError, error_text
from ..._memory.registration import RegistrationCache
from .. import peer_access
from ..bounce import Staging, received_bytes
from ..context import Context
from . import stream_ordered
from .stream_ordered import Mark

_SENDRECV_TAG, _COLLECTIVE_TAG, _ANSWER_TAG, _STAGED_TAG = range(8, 12)  # After those of the channels.


class Side(NamedTuple):
    """A buffer, and its messages in order, each with the rank at its other end."""

    buffer: Buffer | None = None
    messages: Sequence[tuple[int, Part]] = ()
    tag: int = 0

    def layouts(self) -> dict[int, list[Layout]]:
        """By rank, from the start of the buffer. An irregular one is empty."""
        found = defaultdict(list)
        for peer, part in self.messages:
            found[peer].append(part.layout or Layout(0, 0))
        return found


class Outcome(NamedTuple):
    """What a Sendrecv has received, and why one of its messages was not queued, if so."""

    obstacle: str | None
    source: int = MPI.PROC_NULL
    tag: int = MPI.ANY_TAG
    nbytes: int = 0


class _Offer(NamedTuple):
    """All that a rank sends to one other in a call. If it has an `obstacle`, the rest may be missing."""

    form: str
    tag: int
    obstacle: str | None
    nbytes: int
    layouts: Sequence[Layout] = ()
    address: int = 0
    memory: IpcHandle | None = None
    pattern: IpcHandle | None = None
    page: bytes = b""
    ready: Mark = 0
    freed: Sequence[AllocationId] = ()


class _Answer(NamedTuple):
    """A receiver's reply to an offer."""

    obstacle: str | None
    error: Error | None = None
    page: bytes = b""
    done: Mark = 0


class StreamMessages:
    """One communicator's stream-ordered messages. One thread at a time may make them."""

    def __init__(self, context: Context) -> None:
        self._context, self._control = context, context.control
        # A request's plan holds the communicator's own while it waits for other ranks.
        self._registrations = RegistrationCache(context.settings.max_mapped_size)
        self._freed: dict[int, list[AllocationId]] = {}
        """For each rank that has had an offer, the freed allocations of which it has yet to hear."""
        self._links: dict[tuple[Device, int, bytes], bool] = {}

    def sendrecv(self, on: OnStream, send: Side, recv: Side) -> Outcome:
        """Each side has one message at most. Neither waits for the other, whose rank may come only after it."""
        if _overlap(send, recv):
            raise ValueError("the buffers of a stream-ordered Sendrecv overlap")
        control, outcome = self._control, Outcome(None)
        offers = self._offers(on, send, self._obstacle(on, send))
        requests = [control.send(offer, peer, _SENDRECV_TAG) for peer, offer in offers.items()]
        awaited = [(peer, _SENDRECV_TAG) for peer, _ in recv.messages] + [(peer, _ANSWER_TAG) for peer in offers]
        answers: list[_Answer] = []
        staged: list[_Staged] = []
        done: dict[int, tuple[bytes, Mark]] = {}
        while awaited:
            control.monitor.wait(lambda: any(itertools.starmap(control.comm.Iprobe, awaited)))
            awaited.remove(arrived := next(each for each in awaited if control.comm.Iprobe(*each)))
            peer, answer = control.receive(*arrived)
            if receives := arrived[1] == _SENDRECV_TAG:
                outcome = Outcome(None, peer, answer.tag, answer.nbytes)
                answer = self._serve(on, recv, {peer: answer}, {peer: recv.layouts()[arrived[0]]}, together=False)
                requests.append(control.send(answer, peer, _ANSWER_TAG))
            elif answer.page:
                done[peer] = answer.page, answer.done
            answers.append(answer)
            if answer.obstacle and not on.graph:
                staged.append(_Staged(self._context, on, (recv if receives else send).buffer, peer, receives))
        control.monitor.wait(lambda: MPI.Request.Testall(requests) and all(each.test() for each in staged))
        self._await(on, done)
        with contextlib.ExitStack() as ends:
            for each in staged:
                ends.callback(each.finish)
        return outcome._replace(obstacle=_verdict(answers))

    def collective(self, label: str, on: OnStream, send: Side, recv: Side) -> str | None:
        """Collective. Queues the messages of all ranks, or of none, and then returns the reason."""
        control = self._control
        obstacle = peer_access.several_nodes(self._context) or self._obstacle(on, send) or self._obstacle(on, recv)
        obstacle = obstacle or ("what is sent overlaps what is received" if _overlap(send, recv) else None)
        if obstacle := self.agree(label + words_for(on), obstacle):
            return obstacle
        made, rooms = self._offers(on, send, None), recv.layouts()
        requests = [control.send(offer, peer, _COLLECTIVE_TAG) for peer, offer in made.items()]
        answer = self._serve(on, recv, dict(control.receive(peer, _COLLECTIVE_TAG) for peer in rooms), rooms, True)
        requests += [control.send(answer, source, _ANSWER_TAG) for source in rooms]
        answers: dict[int, _Answer] = dict(control.receive(peer, _ANSWER_TAG) for peer in made)
        control.monitor.wait(lambda: MPI.Request.Testall(requests))
        self._await(on, {peer: (each.page, each.done) for peer, each in answers.items() if each.page})
        return _verdict([answer, *answers.values()])

    def agree(self, call: str, obstacle: str | None = None) -> str | None:
        """Collective. The first obstacle of any rank. Raises MismatchError unless all name the same call."""
        answers = self._control.collect((call, obstacle))
        if len({each for each, _ in answers.values()}) > 1:
            raise different_calls(self._control, call)
        return next((f"on rank {rank} {found}" for rank, (_, found) in answers.items() if found), None)

    def close(self) -> None:
        with self._registrations.lock:
            self._registrations.unmap_all()

    def _obstacle(self, on: OnStream, side: Side) -> str | None:
        """What this rank can see by itself against its sends, or against its receives."""
        parts = [part for _, part in side.messages if part.nbytes]
        if "direct" not in self._context.settings.transport:
            return "coll_mpicache_transport leaves direct out"
        if parts and side.buffer and side.buffer.device is not on.device:
            return "an array is not on the stream's GPU"
        if parts and not (side.buffer and side.buffer.address and all(part.layout for part in parts)):
            return "a datatype is irregular or has absolute addresses"
        return None

    def _serve(
        self, on: OnStream, recv: Side, offers: Mapping[int, _Offer], rooms: Mapping[int, list[Layout]], together: bool
    ) -> _Answer:
        """Queue the copies of all the offers, or of none. With `together` it is collective, and that holds for all."""
        if mismatch := next(filter(None, (_mismatch(on, recv, *each) for each in offers.items())), None):
            return _Answer(None, MismatchError(mismatch))
        obstacle = next((each.obstacle for each in offers.values() if each.obstacle), self._obstacle(on, recv))
        with self._mappings(on) as registrations:
            launch = None
            with Attempt() as attempt:
                self._unmap_freed(offers)
                if offers and not obstacle:
                    launch = self._prepare(on, registrations, recv, offers, rooms)
            obstacle = error_text(attempt.error) if attempt.error else obstacle
            if together and (problem := self._control.first_error(obstacle)):
                obstacle = str(problem)
            try:
                return self._queue_copies(on, launch, offers) if launch and not obstacle else _Answer(obstacle)
            except Exception as error:
                return _Answer(
                    None, CollectiveError(f"a copy failed on rank {self._control.rank}: {error_text(error)}")
                )

    def _offers(self, on: OnStream, send: Side, obstacle: str | None) -> dict[int, _Offer]:
        """Queue the signal that this rank's data is ready, and describe that for each of its receivers."""
        layouts = send.layouts()
        offer = _Offer(words_for(on), send.tag, obstacle, sum(part.nbytes for _, part in send.messages))
        if not set(layouts) <= set(self._context.topology.members):
            offer = offer._replace(obstacle="the other rank is on another node")
        if layouts and send.buffer and not offer.obstacle:
            others = [peer for peer in layouts if peer != self._control.rank]
            try:
                offer = offer._replace(address=send.buffer.address, page=flags.own().handle)
                offer = offer._replace(ready=stream_ordered.signal(on, others))
                if any(part.nbytes for peer, part in send.messages if peer in others):
                    memory = _export(self._registrations, send)
                    offer = offer._replace(memory=memory, pattern=_pattern_of(on.device))
            except Exception as error:
                offer = offer._replace(obstacle=f"the sender cannot export its array. {error_text(error)}")
        if freed := self._registrations.take_freed():
            for unheard in self._freed.values():
                unheard += freed
        offers = {peer: offer._replace(layouts=each, freed=self._freed.get(peer, ())) for peer, each in layouts.items()}
        self._freed.update({peer: [] for peer in layouts})
        return offers

    @contextlib.contextmanager
    def _mappings(self, on: OnStream) -> Iterator[RegistrationCache]:
        """The registration cache in which a call maps its senders' arrays."""
        with self._registrations.lock:
            if on.graph:
                on.graph.keep(private := RegistrationCache(self._context.settings.max_mapped_size))
                yield private
            else:
                if self._registrations.overfull:
                    self._registrations.unmap_all()
                yield self._registrations

    def _unmap_freed(self, offers: Mapping[int, _Offer]) -> None:
        if dead := {(source, each) for source, offer in offers.items() for each in offer.freed}:
            self._registrations.unmap(dead)

    def _prepare(
        self,
        on: OnStream,
        registrations: RegistrationCache,
        recv: Side,
        offers: Mapping[int, _Offer],
        rooms: Mapping[int, list[Layout]],
    ) -> Launch:
        """The copies of all that this rank receives. Raises if it cannot make one."""
        assert recv.buffer
        copies = []
        for source, offer in offers.items():
            flags.own().page_on(on.device, offer.page)
            base = offer.address
            if offer.memory and source != self._control.rank:
                self._test_link(on.device, source, offer)
                base = registrations.map(on.device, source, offer.memory, sum(each.nbytes for each in offer.layouts))
            for sent, room in zip(offer.layouts, rooms[source], strict=True):
                if sent.nbytes > room.nbytes:
                    raise ValueError("a message is longer than the place for it")
                copies.append(StridedCopy(room.moved(recv.buffer.address), sent.moved(base), sent.nbytes))
        stream_ordered.own_page(on.device)
        return on.stream.prepare_strided(copies)

    def _queue_copies(self, on: OnStream, launch: Launch, offers: Mapping[int, _Offer]) -> _Answer:
        self._await(on, {source: (offer.page, offer.ready) for source, offer in offers.items()})
        launch()
        senders = [source for source in offers if source != self._control.rank]
        return _Answer(None, None, flags.own().handle, stream_ordered.signal(on, senders))

    def _await(self, on: OnStream, signals: Mapping[int, tuple[bytes, Mark]]) -> None:
        me = self._control.rank
        if others := [each for rank, each in signals.items() if rank != me]:
            stream_ordered.wait(on, me, [(flags.own().page_on(on.device, page), mark) for page, mark in others])

    def _test_link(self, device: Device, source: int, offer: _Offer) -> None:
        """Raise unless this GPU reads the sender's rightly."""
        assert offer.pattern
        uuid = offer.pattern.allocation.uuid
        if uuid == device.uuid and not self._context.settings.own_gpu:
            return
        if reason := peer_access.disabled():
            raise RuntimeError(reason)
        if (link := (device, source, uuid)) not in self._links:
            base = device.open(offer.pattern.handle)
            try:
                self._links[link] = peer_access.reads_pattern(self._context, device, base + offer.pattern.offset)
            finally:
                device.close(base)
        if not self._links[link]:
            raise RuntimeError(f"peer access to the GPU of rank {source} corrupts data")


class _Staged:
    """One end of a message that goes through the host, once the stream is idle."""

    def __init__(self, context: Context, on: OnStream, buffer: Buffer | None, peer: int, receives: bool) -> None:
        assert buffer
        on.stream.synchronize()
        if buffer.device is not on.device:
            buffer.device.wait(None)
        ends = (None, buffer) if receives else (buffer, None)
        self._staging = staging = context.control.monitor.own(Staging(context, "Sendrecv", *ends))
        staging.fill()
        post, host = (MPI.Comm.Irecv, staging.recv) if receives else (MPI.Comm.Isend, staging.send)
        assert host
        self._request: MPI.Request | None = post(context.control.comm, host.spec(), peer, _STAGED_TAG)
        self._status, self._attempt = MPI.Status(), Attempt()

    def test(self) -> bool:
        with self._attempt:
            if self._request and not self._request.Test(self._status):
                return False
        self._request = None
        return True

    def finish(self) -> None:
        with contextlib.closing(self._staging):
            if self._attempt.error:
                raise self._attempt.error
            if self._staging.recv:
                self._staging.flush(received_bytes(self._status, self._staging.recv))


def _verdict(answers: Sequence[_Answer]) -> str | None:
    """The first obstacle. Raises the first error."""
    for answer in answers:
        if answer.error:
            raise answer.error
    return next((each.obstacle for each in answers if each.obstacle), None)


def _overlap(send: Side, recv: Side) -> bool:
    reads, writes = (
        [part.layout.moved(side.buffer.address) for _, part in side.messages if side.buffer and part.layout]
        for side in (send, recv)
    )
    return any(itertools.starmap(may_overlap, itertools.product(reads, writes)))


def _mismatch(on: OnStream, recv: Side, source: int, offer: _Offer) -> str | None:
    if offer.form != words_for(on):
        return f"only one end of a message from rank {source} is captured into a graph"
    if recv.tag not in (offer.tag, MPI.ANY_TAG):
        return f"the next stream-ordered message from rank {source} has tag {offer.tag}, and its receive has {recv.tag}"
    return None


def _export(registrations: RegistrationCache, send: Side) -> IpcHandle:
    """The handle of the start of a buffer. In virtual memory it covers all the chunks that the messages lie in."""
    assert send.buffer
    extents = [layout.extent() for layout in itertools.chain(*send.layouts().values()) if layout.run]
    low, high = min(low for low, _ in extents), max(high for _, high in extents)
    handle = registrations.export(send.buffer.device, send.buffer.address + low, high - low)
    return handle._replace(offset=handle.offset - low)


@functools.cache
def _pattern_of(device: Device) -> IpcHandle:
    return device.exports.ipc_handle(peer_access.pattern_on(device)[0])
