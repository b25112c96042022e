"""Stand-ins for mpi4py's own sends, receives and probes, which keep them in order with the transfers of a channel.

Importing this module installs them.
"""

import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .._core import native
from .._runtime.patching import patch

_MODES = ("send", "ssend", "bsend")
_SENDS = (
    *(name for mode in (*_MODES, "rsend") for name in (mode.capitalize(), f"I{mode}", f"{mode.capitalize()}_init")),
    *(name for mode in _MODES for name in (mode, f"i{mode}")),
)
_PROBES = ("Probe", "Iprobe", "probe", "iprobe")
_ON_COMM = {
    **dict.fromkeys(_SENDS, "comm buf dest"),
    **dict.fromkeys(("Recv", "Irecv", "Recv_init", "recv", "irecv"), "comm buf source tag"),
    **dict.fromkeys(("Sendrecv", "Isendrecv", "sendrecv"), "comm sendbuf dest sendtag recvbuf source recvtag"),
    **dict.fromkeys(("Sendrecv_replace", "Isendrecv_replace"), "comm buf dest sendtag source recvtag"),
    **dict.fromkeys((*_PROBES, "Mprobe", "Improbe", "mprobe", "improbe"), "comm source tag"),
}
"""The methods of a communicator, with their first parameters."""
_STANDARD = {"Rsend": MPI.Comm.Send, "Irsend": MPI.Comm.Isend, "Rsend_init": MPI.Comm.Send_init}


def install() -> None:
    if native:
        patch(MPI.Comm, lambda method: _guarded(method, _ON_COMM[method.__name__]), *_ON_COMM)
        patch(MPI.Message, lambda method: classmethod(_guarded(method.__func__, "cls comm source tag")), *_PROBES)


def _guarded(function: Callable[..., Any], parameters: str) -> Any:
    name = function.__name__.lower()
    is_persistent, returns_at_once = name.endswith("_init"), name.startswith("i")
    gives_request = is_persistent or (returns_at_once and not name.endswith("probe"))
    blocks = not (is_persistent or returns_at_once)
    # A ready send would find no receive in MPI, which does not know of one that a channel holds.
    standard = _STANDARD.get(function.__name__, function)
    guard = native.Guard(function, standard, parameters.split(), MPI.Comm, blocks, gives_request, is_persistent)
    return functools.wraps(function)(native.guard(guard))


install()
