"""Contiguous host buffers in place of a call's own, so that its data can ride in a slot."""

import copy
import threading

from mpi4py import MPI

from ..._calls.buffer import Buffer, ForLibrary
from ..._calls.call import Call
from ..._transports.bounce import Staging
from ..._transports.context import Context

_TAG = 4  # After those of _control.
# A thread that delivers an earlier call would otherwise exchange messages with the one that starts a new call.
_one_at_a_time = threading.RLock()
_at = MPI.buffer.fromaddress


class StandIns:
    """The copies for device arrays, for datatypes with gaps, and for a send buffer that overlaps the other."""

    def __init__(self, context: Context, call: Call) -> None:
        """Fills them. The call's producers must have finished."""
        self._comm, self._receives = context.control.comm, call.receives
        self._staging = staging = Staging(context, call.label, call.send, call.recv)
        self.close = staging.close
        self._memory: list[MPI.buffer] = []
        try:
            # A block with too large a count is not written in full.
            staging.fill(recv_too=not (call.kind.reduces or call.kind.elementwise))
            send, recv = staging.send, staging.recv
            self.call = copy.copy(call)
            self.call.recv = recv if recv is None or recv.plain else self._packed(recv)
            self.call.send = self.call.recv if send is recv else send and self._packed(send)
        except BaseException:
            self.close()
            raise

    def deliver(self, nbytes: int | None = None) -> None:
        """Copy what was received, or its first `nbytes`, to the call's own buffer."""
        own, packed = self._staging.recv, self.call.recv
        if own and packed and own is not packed and self._receives:
            copy_parts(self._comm, own, packed)
        self._staging.flush(self._receives if nbytes is None else min(nbytes, self._receives))

    def _packed(self, buffer: Buffer) -> Buffer:
        self._memory.append(memory := MPI.buffer.allocate(buffer.nbytes))
        copy_parts(self._comm, packed := buffer.packed_at(memory.address), buffer)
        return packed


def copy_parts(private: MPI.Intracomm, target: Buffer, source: Buffer) -> None:
    """Copy on the host by messages to this rank itself, as only the library knows every datatype's layout."""
    me = private.rank
    for to, origin in zip(target.parts(), source.parts(), strict=True):
        if origin.nbytes:
            outgoing = ForLibrary((_at(source.address + origin.offset, 0), origin.length, origin.element.datatype))
            incoming = ForLibrary((_at(target.address + to.offset, 0), to.length, to.element.datatype))
            with _one_at_a_time:
                private.Sendrecv(outgoing, me, _TAG, incoming, me, _TAG)
