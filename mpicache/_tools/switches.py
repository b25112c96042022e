"""How `mpicache run` tells libraries that MPI takes GPU arrays, where that is true.

An answer goes into the module that asks, and never into the environment. From there it would reach the MPI library,
code that calls MPI from C, and child processes that run without mpicache.
"""

import contextlib
import ctypes
import functools
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import _params
from .._diagnostics import libraries
from .._diagnostics.libraries import LIBRARIES, OPEN_MPI_SWITCH, Library
from .._errors import ParameterError
from .._runtime.log import INFO, log
from .._runtime.patching import patch

_KINDS_KEY, _ASSERTED_KINDS_KEY = "mpi_memory_alloc_kinds", "mpi_assert_memory_alloc_kinds"
_GPU_KINDS = ("cuda", "gpu")  # The MPI Forum's name, and the one that quatrex looks for.
_NOT_SET_UP = "MPI was started outside mpi4py, so the ranks could not agree on it"


class Switches:
    """An import hook that answers each known library once its module has run and MPI has started."""

    def __init__(self) -> None:
        self._watched = {each.asks_in or each.module: each for each in LIBRARIES if each.asks_in or each.bypasses}
        self._searching: set[str] = set()
        self._waiting: list[tuple[Library, ModuleType]] = []
        self._world: Any = None
        """What the ranks have settled at the start of MPI."""
        self._extension: str | None = None

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        # Another hook may search the whole list too.
        if name not in self._watched or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            loader: Any = _Loader(spec.loader, functools.partial(self._load, self._watched[name]))
            spec.loader = loader
        return spec

    def before_mpi_loads(self, extension: str | None) -> None:
        self._extension = extension
        _shield_open_mpi(extension)
        _vote()

    def after_take_over(self, mpi: ModuleType, in_step: bool) -> None:
        patch(mpi.Comm, self._naming_gpu_kinds, "Get_info")
        patch(mpi, self._starting, "Init", "Init_thread")
        if in_step and mpi.Is_initialized():
            self._started()

    def _starting(self, init: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(init)
        def start(*arguments: Any, **keywords: Any) -> Any:
            _shield_open_mpi(self._extension)
            _vote()
            provided = init(*arguments, **keywords)
            self._started()
            return provided

        return start

    def _started(self) -> None:
        # Set-up is done, so this exchanges nothing. Other ranks may have wrapped COMM_WORLD by hand.
        self._world = sys.modules["mpi4py.MPI"].COMM_WORLD._open_engine().set_up("run").context
        while self._waiting:
            self._answer(*self._waiting.pop(0))

    def _load(self, library: Library, module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
        # A library that warns as it loads would do so before it has the answer.
        with warnings.catch_warnings(record=True) if library.complaint else contextlib.nullcontext() as caught:
            if library.complaint:
                warnings.filterwarnings("always", library.complaint)
            execute(module)
        mpi, told = sys.modules.get("mpi4py.MPI"), False
        if mpi and mpi.Is_initialized():
            told = self._answer(library, module)
        else:
            self._waiting.append((library, module))
        for each in caught or ():
            if not (told and str(each.message).startswith(library.complaint or "")):
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno, module.__name__)

    def _answer(self, library: Library, module: ModuleType) -> bool:
        why_not = self._why_not(library) or _TELLERS.get(library.name, _set_flag)(library, module)
        if why_not:
            log(INFO, f"{library.name} is not told that MPI takes GPU arrays: {why_not}")
        else:
            log(INFO, f"{library.name} is told that MPI takes GPU arrays: {library.asks_in}.{library.flag} = True")
        return not why_not

    def _why_not(self, library: Library) -> str | None:
        why_not = "it calls MPI from C" if library.bypasses else _set_by_user(library) or self._why_untrue()
        if not why_not and library.steers and library.name not in self._world.may_be_told:
            return "some rank has it turned off, cannot use a GPU, or does not run under mpicache run"
        return why_not

    def _why_untrue(self) -> str | None:
        if not _is_on():
            return "mpicache_tell_libraries is false"
        if self._world is None:
            return _NOT_SET_UP
        if not self._world.gpus_possible:
            return "some rank has no NVIDIA driver, or no CuPy"
        if not self._world.threads:
            return "MPI runs below THREAD_MULTIPLE on some rank, and requests on device arrays need that level"
        return _why_no_gpu_here()

    def _naming_gpu_kinds(self, native: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A Get_info whose copy of the hints names GPU memory. The communicator's own stay as C code finds them."""
        log_once = functools.cache(functools.partial(log, INFO))

        @functools.wraps(native)
        def get_info(comm: Any) -> Any:
            info = native(comm)
            why_not = self._why_untrue()
            if callers := [each.name for each in libraries.imported() if each.bypasses]:
                why_not = why_not or f"{callers[0]} is imported, which calls MPI from C"
            if _ASSERTED_KINDS_KEY in info:
                why_not = why_not or f"the program has set {_ASSERTED_KINDS_KEY}"
            if why_not:
                log_once(f"Get_info leaves {_KINDS_KEY} as the MPI library has it: {why_not}")
            else:
                kinds = info.get(_KINDS_KEY, "mpi,system").split(",")
                info[_KINDS_KEY] = ",".join(filter(None, dict.fromkeys([*kinds, *_GPU_KINDS])))
                log_once(f"Get_info says that MPI takes GPU arrays: {_KINDS_KEY} = {info[_KINDS_KEY]}")
            return info

        return get_info


class _Loader:
    """Stands in for a module's loader until the module runs. A loader may serve many modules, so it is not patched."""

    def __init__(self, loader: Any, load: Callable[[ModuleType, Callable[[ModuleType], None]], None]) -> None:
        self._loader, self._load = loader, load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._load(module, self._loader.exec_module)


def _is_on() -> bool:
    try:
        return _params.current().settings.tell_libraries
    except ParameterError:
        # Set-up raises it on all ranks. The default holds until then.
        return True


def _vote() -> None:
    """Say what holds on this rank alone, before set-up tells the others."""
    libraries.may_be_told.clear()
    for library in LIBRARIES:
        if library.steers and all(os.environ.get(name, "1") == "1" for name in library.variables):
            libraries.may_be_told.update([] if _why_no_gpu_here() else [library.name])


def _set_by_user(library: Library) -> str | None:
    return next((f"{name}={os.environ[name]} is set" for name in library.variables if name in os.environ), None)


def _why_no_gpu_here() -> str | None:
    """What is known without starting CUDA, after which a program could no longer choose its visible GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip()[:1] in ("", "-"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    return None if _has_cuda_bindings() else "cuda-bindings is not installed (see mpicache's cuda12 and cuda13 extras)"


@functools.cache
def _has_cuda_bindings() -> bool:
    try:
        return "cuda.bindings" in sys.modules or bool(importlib.util.find_spec("cuda.bindings"))
    except (ImportError, ValueError):
        return False


def _shield_open_mpi(extension: str | None) -> None:
    """Keep the user's request for CUDA support from an Open MPI that has none, as it would abort in MPI_Init."""
    if OPEN_MPI_SWITCH not in os.environ:
        return
    # Other libraries lack the symbol, and do not read the variable.
    with contextlib.suppress(OSError, ValueError):
        if not ctypes.c_bool.in_dll(ctypes.CDLL(extension), "opal_built_with_cuda_support") and _is_on():
            # os.environ keeps its own copy, in which Python code still finds the user's setting.
            os.unsetenv(OPEN_MPI_SWITCH)
            log(INFO, f"{OPEN_MPI_SWITCH} is kept from Open MPI, which was built without CUDA. Python still sees it")


def _unknown_version(library: Library) -> str:
    return f"this version does not ask as the known ones do, by {library.asks_in}.{library.flag}"


def _set_flag(library: Library, module: ModuleType) -> str | None:
    """Like the other tellers, it returns the reason if it has set nothing."""
    if not hasattr(module, library.flag):
        return _unknown_version(library)
    setattr(module, library.flag, True)
    return None


def _tell_heat(library: Library, module: ModuleType) -> str | None:
    if not getattr(module, "TORCH_CUDA_IS_AVAILABLE", True) or getattr(module, "CUDA_IS_ACTUALLY_ROCM", False):
        return "PyTorch finds no NVIDIA GPU"
    # The other libraries run on CuPy themselves. Heat works beside a broken one, and must go on doing so.
    try:
        importlib.import_module("cupy")
    except Exception as error:
        return f"CuPy cannot be imported ({error})"
    return _set_flag(library, module)


def _tell_fbpic(library: Library, module: ModuleType) -> str | None:
    """With its flag set FBPIC exchanges its device buffers, even in a simulation on the CPU, which never fills them."""
    owner: Any = getattr(module, "BoundaryCommunicator", None)
    if not (hasattr(owner, "exchange_fields") and hasattr(module, library.flag)):
        return _unknown_version(library)
    native = owner.exchange_fields

    @functools.wraps(native)
    def exchange_fields(self: Any, interp: Any, *arguments: Any, **keywords: Any) -> Any:
        wanted = getattr(module, library.flag)
        setattr(module, library.flag, wanted and interp[0].use_cuda)
        try:
            return native(self, interp, *arguments, **keywords)
        finally:
            setattr(module, library.flag, wanted)

    owner.exchange_fields = exchange_fields
    # The others hold the copies from which it prints its set-up.
    for name in (module.__name__, "fbpic.utils.mpi", "fbpic.utils.printing"):
        if name in sys.modules:
            _set_flag(library, sys.modules[name])
    return None


def _tell_tike(library: Library, module: ModuleType) -> str | None:
    """Each of its communicators reads the environment when it is made."""
    owner_name, attribute = library.flag.split(".")
    owner: Any = getattr(module, owner_name, None)
    native = vars(owner).get("__init__") if owner else None
    if native is None or attribute not in native.__code__.co_names:
        return _unknown_version(library)

    @functools.wraps(native)
    def init(self: Any, *arguments: Any, **keywords: Any) -> None:
        if _set_by_user(library):
            native(self, *arguments, **keywords)
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "GPU-Aware Open MPI not detected")
            native(self, *arguments, **keywords)
        setattr(self, attribute, True)

    owner.__init__ = init
    return None


_TELLERS = {"Heat": _tell_heat, "FBPIC": _tell_fbpic, "tike": _tell_tike}
