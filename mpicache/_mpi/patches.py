"""Changing a method of one of mpi4py's own classes, for the few places that a subclass cannot reach."""

import ctypes
import gc


def amend(cls: type, name: str, replacement: object) -> None:
    """Like setattr, which an extension type refuses. The replacement must leave other uses as they were."""
    (attributes,) = gc.get_referents(cls.__dict__)
    attributes[name] = replacement
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))
