"""Replacing attributes of mpi4py. _mpi/patches.py says which."""

import ctypes
import gc
from collections.abc import Callable
from typing import Any

_FLAGS_AT = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)  # Of tp_flags in a PyTypeObject.
_IMMUTABLE = 1 << 8


def patch(owner: Any, replace: Callable[[Any], object], *names: str) -> None:
    """Put what `replace` makes of each attribute in its place, also in an extension type, which refuses setattr."""
    is_type = isinstance(owner, type)
    (attributes,) = gc.get_referents(owner.__dict__) if is_type else [vars(owner)]
    attributes.update({name: replace(getattr(owner, name)) for name in names})
    if is_type:
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    if "__setitem__" in names:
        _renew_slot(owner, "__setitem__")


def _renew_slot(owner: type, name: str) -> None:
    """An operator calls a slot of the type, which only setattr points at a new method."""
    flags = ctypes.c_ulong.from_address(id(owner) + _FLAGS_AT)
    if flags.value == owner.__flags__:
        immutable = flags.value & _IMMUTABLE
        flags.value ^= immutable
        setattr(owner, name, vars(owner)[name])
        flags.value |= immutable
