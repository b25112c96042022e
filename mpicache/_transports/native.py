"""The native transport: the MPI library works on the program's own host arrays."""

import functools

from .._calls.call import Call
from .._calls.peers import Peers
from . import library
from .base import Run, Transport


class Native(Transport):
    """The library's blocking collective, which takes any datatype and any op."""

    def unsupported(self, call: Call, peers: Peers) -> str | None:
        widens = "half types are accumulated in float32" if library.widens(call.reduction) else None
        return self.out_of_order(call) or library.too_long(peers) or widens

    def prepare(self, call: Call, peers: Peers) -> Run:
        return functools.partial(library.run_native, self.context.control.comm)


TRANSPORT = Native
