"""Calls from the finalizers that run while Python shuts down.

By then it has emptied sys.modules and can import nothing, which pickle, NumPy and a first kernel all need to do. So at
exit every method is made to put back the modules that are still alive.
"""

import builtins
import functools
import sys
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

_IMPORT_SYSTEM = ("meta_path", "path", "path_hooks", "path_importer_cache")


def prepare(*classes: type) -> None:
    """An exit action."""
    # Weak, so that the program's own modules are finalized when they would have been.
    modules = weakref.WeakValueDictionary({name: each for name, each in sys.modules.copy().items() if _is_module(each)})
    system, settings = sys, {name: getattr(sys, name) for name in _IMPORT_SYSTEM}
    names, opener = vars(builtins), open

    def restoring(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if system.meta_path is None or system.modules.get("sys") is None:
                vars(system).update(settings)
                system.modules.update(modules)
                # Python has put the builtins back as they were before it had this one.
                names.setdefault("open", opener)
            return method(*arguments, **keywords)

        return call

    for cls in {base for each in classes for base in each.__mro__ if base.__module__.startswith(__package__)}:
        for name, value in list(vars(cls).items()):
            if type(value) is FunctionType and not name.startswith("__"):
                setattr(cls, name, restoring(value))


def _is_module(entry: object) -> bool:
    """Unlike isinstance, this runs no code of a lazy stand-in."""
    return issubclass(type(entry), ModuleType)
