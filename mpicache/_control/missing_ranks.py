"""Finding out who else waits. Ranks that wait answer, so silence marks those that have not arrived."""

import contextlib
import hashlib
import pickle
from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from .._errors import Error
from .._runtime import world
from .._runtime.shutdown import outlive_python

_TAG = 2  # After the control plane's.
_MAX_ASKERS = 32
_MAX_NAMES = 256  # One server of the launcher's has to hold them all.
_SHORTEST_GRACE, _LONGEST_GRACE = 0.3, 3.0


def grace(limit: float) -> float:
    """The seconds that ranks get to answer."""
    return min(_LONGEST_GRACE, max(_SHORTEST_GRACE, limit / 10))


class RollCall:
    """A way to ask which ranks wait. This base can learn nothing. None is safe for two threads at once."""

    asks = True
    listens_at_once = False
    """Listening costs so little that any wait may do it."""
    notice: Error | None = None
    """Why another rank has left for good."""

    def listen(self, doing: str) -> None:
        """Let the others know, if they ask, that this rank waits in that call."""

    def ask(self) -> None:
        """Send the question. The answers take a while."""

    def answers(self) -> dict[int, str] | str:
        """What each rank that has answered is in, or why there is no telling."""
        return "An intercommunicator cannot tell which ranks are missing."

    def tell(self, notice: Error) -> None:
        """Tell the others that this rank has left for good."""

    def rest(self) -> None:
        """Stop answering, as the wait is over."""


class ByMessage(RollCall):
    """A roll call by messages on the private communicator."""

    listens_at_once = True

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        # If all of a large job asked, every pair of ranks would have to connect.
        self._stride = -(-comm.size // _MAX_ASKERS)
        self.asks = not comm.rank % self._stride
        self._question = 0
        self._answers: dict[int, str] = {}
        self._sends: list[MPI.Request] | None = None

    def listen(self, doing: str) -> None:
        status = MPI.Status()
        while self._comm.Iprobe(MPI.ANY_SOURCE, _TAG, status):
            self._comm.Recv(data := bytearray(status.Get_count()), status.source, _TAG)
            match pickle.loads(data):
                case int(question):
                    self._send((question, doing), [status.source])
                case (self._question, str(text)):
                    self._answers[status.source] = text
                case Error() as notice:
                    self.notice = self.notice or notice

    def ask(self) -> None:
        self._question, self._answers = self._question + 1, {}
        if self.asks:
            self._send(self._question, range(self._comm.size))

    def answers(self) -> dict[int, str] | str:
        if not self.asks:
            return f"Ranks 0, {self._stride}, {2 * self._stride} and so on say which are missing, if they wait too."
        return self._answers

    def tell(self, notice: Error) -> None:
        """Each rank that hears it tells as many, so it gets round those that do not listen."""
        rank, size = self._comm.rank, self._comm.size
        steps = range(1, size) if self._stride == 1 else [1 << bit for bit in range((size - 1).bit_length())]
        self._send(notice, [(rank + step) % size for step in steps])

    def is_silent(self) -> bool:
        """Whether nothing was sent. An unread message would reach a later communicator with the same context id."""
        return self._sends is None and not self._comm.Iprobe(MPI.ANY_SOURCE, _TAG)

    def _send(self, message: Any, ranks: Sequence[int]) -> None:
        if self._sends is None:
            self._sends = []
            outlive_python(self._sends)
        data = pickle.dumps(message)
        self._sends[:] = [request for request in self._sends if not request.Test()]
        self._sends += [self._comm.Isend(data, rank, _TAG) for rank in ranks]


class ByName(RollCall):
    """A roll call through MPI's name service, as before set-up an absent rank's own receive could take a message."""

    def __init__(self, comm: MPI.Comm) -> None:
        self._comm = comm
        self._prefix = ""
        self._published: tuple[str, str] | None = None
        self._works = comm.size <= _MAX_NAMES and world.exists()

    def listen(self, doing: str) -> None:
        if self._works and not self._published and _errors_return():
            members = str(world_ranks(self._comm, range(self._comm.size))).encode()
            self._prefix = f"mpicache-{hashlib.blake2b(members, digest_size=8).hexdigest()}-"
            # Some launchers cut a value at a space, or at 256 bytes.
            name = f"{self._prefix}{self._comm.rank}", doing.encode(errors="replace")[:120].hex()
            try:
                MPI.Publish_name(*name)
                self._published = name
            except (MPI.Exception, NotImplementedError):
                self._works = False

    def answers(self) -> dict[int, str] | str:
        if not self._published:
            return "Before set-up the ranks cannot ask each other: those that say nothing are missing."
        answers = {}
        for rank in range(self._comm.size):
            with contextlib.suppress(MPI.Exception, ValueError):
                answers[rank] = bytes.fromhex(MPI.Lookup_name(f"{self._prefix}{rank}")).decode(errors="replace")
        return answers

    def rest(self) -> None:
        if self._published:
            with contextlib.suppress(MPI.Exception):
                MPI.Unpublish_name(*self._published)
            self._published = None


def _errors_return() -> bool:
    """Whether MPI's errors are not fatal. A name that is missing is one, and so is having no name service."""
    handlers = [comm.Get_errhandler() for comm in (MPI.COMM_WORLD, MPI.COMM_SELF)]
    returns = all(handler == MPI.ERRORS_RETURN for handler in handlers)
    for handler in handlers:
        handler.Free()
    return returns


def world_ranks(comm: MPI.Comm, ranks: Sequence[int]) -> list[int]:
    if not world.exists():
        return [MPI.UNDEFINED] * len(ranks)
    ours, job = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    try:
        return ours.Translate_ranks(list(ranks), job)
    finally:
        ours.Free()
        job.Free()
