"""Replacing attributes of mpi4py. _mpi/patches.py says which."""

import ctypes
import gc
from collections.abc import Callable
from typing import Any


def patch(owner: Any, replace: Callable[[Any], object], *names: str) -> None:
    """Put what `replace` makes of each attribute in its place, also in an extension type, which refuses setattr."""
    is_type = isinstance(owner, type)
    (attributes,) = gc.get_referents(owner.__dict__) if is_type else [vars(owner)]
    attributes.update({name: replace(getattr(owner, name)) for name in names})
    if is_type:
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
