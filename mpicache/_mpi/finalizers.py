"""Calls from the finalizers that run while Python shuts down.

By then it has emptied sys.modules and can import nothing, which pickle, NumPy and a first kernel all need to do. So at
exit every method is made to put back the modules that are still alive. The very last finalizers run when our modules
and the builtins have lost their names too. Their calls on host data go to mpi4py.
"""

import builtins
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

from mpi4py import MPI

from .._calls.kinds import KINDS, Form
from .._core import native

_IMPORT_SYSTEM = ("meta_path", "path", "path_hooks", "path_importer_cache")
_REDUCTIONS = {kind.label(form) for kind in KINDS if kind.reduces for form in Form} | {"Allreduce_many"}
_Method = Callable[..., Any]
_namespaces: list[dict[str, Any]] = []

restorers: list[Callable[[], None]] = []
"""From the exit on, the function that makes imports work again."""


def names_are_gone(namespaces: list[dict[str, Any]] = _namespaces) -> bool:
    """Whether Python has begun to clear our modules or the builtins. A caller keeps this function in its closure."""
    for namespace in namespaces:  # noqa: SIM110
        if namespace["__name__"] is None:
            return True
    return False


def any_on_gpu(values: Any, attribute: Any = getattr, kind: Any = type, specs: Any = (list, tuple)) -> bool:
    """Whether any is a device array, or the spec of one. It uses no global name, and is kept as `names_are_gone` is."""
    for each in values:
        array = each[0] if kind(each) in specs and each else each
        # CuPy's interface raises AttributeError once its own names are gone, and mpi4py then asks DLPack.
        device = attribute(array, "__dlpack_device__", None)
        if attribute(array, "__cuda_array_interface__", None) or (device and device()[0] == 2):  # kDLCUDA
            return True
    return False


def prepare(compiled: Sequence[Any], *classes: type) -> None:
    """At exit, make the methods of these classes safe for finalizers. Each of `compiled` has a `fallback`."""
    # It has no use any more. A hook that aborts the job would keep the program's module for the very last.
    sys.excepthook = sys.__excepthook__
    _namespaces.extend(vars(each) for name, each in sys.modules.copy().items() if name.startswith("mpicache.") and each)
    _namespaces.append(vars(builtins))
    restorers[:] = [restore := _keep_imports()]
    for cls in {base for each in classes for base in each.__mro__ if base.__module__.startswith(__package__)}:
        theirs = next(base for base in cls.__mro__ if base.__module__ == "mpi4py.MPI")
        for name, value in list(vars(cls).items()):
            if type(value) is FunctionType and not name.startswith("__"):
                setattr(cls, name, _at_shutdown(value, getattr(theirs, name, None), restore))
    for method in compiled:
        theirs = getattr(MPI.Topocomm, method.label, None) or getattr(MPI.Request, method.label)
        method.fallback = _at_shutdown(method.fallback, theirs, restore)
    if compiled:
        is_finalizing, is_gone = sys.is_finalizing, names_are_gone
        native.before_each_call(lambda: is_finalizing() and (is_gone() or restore()))


def _at_shutdown(ours: _Method, theirs: _Method | None, restore: Callable[[], None]) -> _Method:
    is_finalizing, is_gone, on_gpu, attribute, kind = sys.is_finalizing, names_are_gone, any_on_gpu, getattr, type
    specs, extrema = (list, tuple), (MPI.MAX, MPI.MIN)
    reduces = ours.__name__ in _REDUCTIONS

    @functools.wraps(ours)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not is_finalizing():
            return ours(*arguments, **keywords)
        if not is_gone():
            restore()
            return ours(*arguments, **keywords)
        values = (*arguments, *keywords.values())
        method = ours if not theirs or on_gpu(values) else theirs
        for each in values:
            array = each[0] if kind(each) in specs and each else each
            # A rank on which this finalizer runs sooner would encode its values, so an error is better.
            if reduces and (each is extrema[0] or each is extrema[1] or attribute(array, "itemsize", 4) <= 2):
                method = ours
        return method(*arguments, **keywords)

    return call


def _keep_imports() -> Callable[[], None]:
    # Weak, so that the program's own modules are finalized when they would have been. And issubclass, unlike
    # isinstance, runs no code of a lazy stand-in.
    modules = weakref.WeakValueDictionary(
        {name: each for name, each in sys.modules.copy().items() if issubclass(type(each), ModuleType)}
    )
    settings = {name: getattr(sys, name) for name in _IMPORT_SYSTEM}
    settings["meta_path"] = [each for each in sys.meta_path if getattr(each, "__module__", "") != "__main__"]
    system, loaded, names, opener = vars(sys), sys.modules, vars(builtins), open

    def restore() -> None:
        if system["meta_path"] is None or loaded.get("sys") is None:
            system.update(settings)
            loaded.update(modules)
            # Python has put the builtins back as they were before it had this one.
            names.setdefault("open", opener)

    return restore
