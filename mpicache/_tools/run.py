"""Run an unmodified mpi4py program with MPI.COMM_WORLD and MPI.COMM_SELF wrapped. Start it with mpirun.

With --torch the program is one for torchrun: it gets torchrun's variables, and mpicache in place of NCCL and Gloo.
"""

import builtins
import contextlib
import ctypes
import importlib.machinery
import importlib.util
import inspect
import os
import pkgutil
import re
import signal
import socket
import sys
from types import ModuleType
from typing import Any

from .._errors import Error
from .._runtime.log import is_launched
from .switches import Switches

USAGE = "mpicache run [--torch] (SCRIPT | -m MODULE | -c COMMAND) [ARGS...]"


def main(words: list[str]) -> int:
    if for_torch := words[:1] == ["--torch"]:
        words = words[1:]
        _check_torch_command(words)
    if words and words[0][:2] in ("-m", "-c") and len(words[0]) > 2:
        words = [words[0][:2], words[0][2:], *words[1:]]
    if not words or words in (["-m"], ["-c"]):
        raise Error(f"there is nothing to run. Usage: {USAGE}")
    if words[0] in ("-n", "-np", "mpirun", "mpiexec") and not os.path.exists(words[0]):
        raise Error(f"cannot run {words[0]}: the launcher comes first, as in mpirun -n 4 mpicache run SCRIPT")
    if re.fullmatch(r"python[\d.]*", words[0]) and not os.path.exists(words[0]):
        raise Error(f"cannot run {words[0]}: leave it out, as in mpicache run SCRIPT")
    if words[0].startswith("-") and words[0] not in ("-m", "-c"):
        raise Error(f"cannot run {words[0]}: give it to the interpreter, as in python {words[0]} -m mpicache run")
    if not words[0].startswith("-") and not os.path.exists(words[0]):
        raise Error(f"cannot run {words[0]}: there is no such file")
    switches = Switches()
    sys.meta_path[:0] = _SwapOnImport(switches), switches
    try:
        if for_torch:
            _stand_in_for_torchrun()
        _execute(words)
    except SystemExit as exit:
        if exit.code is not None and not isinstance(exit.code, int):
            print(exit.code, file=sys.stderr)
        status = exit.code % 256 if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    else:
        status = 0
    if status and (is_launched() or "mpi4py.MPI" in sys.modules):
        _abort_at_exit(status)
    return status


def _check_torch_command(words: list[str]) -> None:
    if words and re.match(r"torchrun$|--(nproc|nnodes|standalone|rdzv|master|node.rank)", words[0]):
        raise Error(
            f"cannot run {words[0]}: mpirun takes torchrun's place, as in mpirun -n 4 mpicache run --torch SCRIPT"
        )
    if "TORCHELASTIC_RUN_ID" in os.environ and (size := os.environ.get("WORLD_SIZE", "1")) != "1" and not is_launched():
        raise Error(
            f"torchrun starts no MPI job. Launch it as: mpirun -n {size} mpicache run --torch {' '.join(words)}"
        )
    if not importlib.util.find_spec("torch"):
        raise Error("--torch needs PyTorch, which is not installed")


def _stand_in_for_torchrun() -> None:
    """Start MPI, and set the variables that torchrun would. PyTorch is left for the program to import."""
    world = importlib.import_module("mpi4py.MPI").COMM_WORLD
    machine = importlib.import_module("mpicache._control.topology").same_machine(world)
    local_rank, local_size, leader = machine.rank, machine.size, machine.bcast(world.rank)
    machine.Free()
    leaders = sorted(set(world.allgather(leader)))
    host, job = world.bcast((socket.gethostname(), f"mpicache-{os.getpid()}"))
    places = {
        "RANK": world.rank,
        "WORLD_SIZE": world.size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": leaders.index(leader),
        "GROUP_WORLD_SIZE": len(leaders),
        "ROLE_RANK": world.rank,
        "ROLE_WORLD_SIZE": world.size,
    }
    defaults = {
        "MASTER_ADDR": host if leaders[1:] else "127.0.0.1",
        "MASTER_PORT": "29500",
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": job,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        **({"OMP_NUM_THREADS": "1"} if local_size > 1 else {}),
    }
    os.environ.update({name: value for name, value in defaults.items() if name not in os.environ})
    os.environ.update({name: str(value) for name, value in places.items()})
    if "torch" in sys.modules:
        _take_torch_over()
    else:
        sys.meta_path.insert(0, _TorchOnImport())


def _take_torch_over() -> None:
    importlib.import_module("mpicache.torch._torchrun").take_over()


class _TorchOnImport:
    """An import hook that changes PyTorch once it has loaded. Until then the program may set its variables."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = _found_by_others(self, name, path, target) if name == "torch" else None
        if spec is not None:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_and_take_over(module: ModuleType) -> None:
                load(module)
                sys.meta_path.remove(self)
                _take_torch_over()

            loader.exec_module = load_and_take_over
        return spec


def _found_by_others(hook: object, name: str, path: Any, target: Any) -> importlib.machinery.ModuleSpec | None:
    others = (each for each in sys.meta_path if each is not hook and hasattr(each, "find_spec"))
    return next(filter(None, (each.find_spec(name, path, target) for each in others)), None)


def _abort_at_exit(status: int) -> None:
    """Have the job aborted at exit. Other ranks may wait for this one, even in MPI_Init, so MPI_Finalize would hang."""
    # With no set-up, for which the others may never come.
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _SwapOnImport)]
    from mpi4py import MPI, run

    if not MPI.Is_initialized():
        inspect.unwrap(MPI.Init)()
    run.set_abort_status(status)


class _SwapOnImport:
    """An import hook that wraps the predefined communicators when the program imports mpi4py.MPI. Until then the
    program may set mpi4py.rc, or the variables that NumPy reads as it loads."""

    def __init__(self, switches: Switches) -> None:
        self._switches = switches

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = _found_by_others(self, name, path, target) if name == "mpi4py.MPI" else None
        if spec is not None:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_and_swap(module: ModuleType) -> None:
                sys.meta_path.remove(self)
                # Requests on device arrays need it. mpi4py's variables in the environment still come first.
                sys.modules["mpi4py"].rc(threads=True, thread_level="multiple")
                # If a C library has started MPI, some ranks may never import this module.
                in_step = not _mpi_is_running(module.__file__)
                self._switches.before_mpi_loads(module.__file__)
                load(module)
                importlib.import_module("mpicache._mpi.patches").take_over(in_step)
                self._switches.after_take_over(module, in_step)

            loader.exec_module = load_and_swap
        return spec


def _mpi_is_running(extension: str | None) -> bool:
    """Whether MPI runs already, by the library that mpi4py's extension is linked to. Ask before the extension loads."""
    running = ctypes.c_int()
    # A library that is linked in and hidden has no other user.
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(extension).MPI_Initialized(ctypes.byref(running))
    return bool(running)


def _execute(words: list[str]) -> None:
    """Run the program as Python would. runpy would put the old __main__ back while threads and exit handlers run."""
    if words[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *words[2:]], ""
        module, code = ModuleType("__main__"), compile(words[1], "<string>", "exec")
    elif words[0] == "-m" or pkgutil.get_importer(words[0]):
        sys.argv, sys.path[0] = (words[1:], os.getcwd()) if words[0] == "-m" else (words, os.path.abspath(words[0]))
        spec: Any = _main_of(words[1]) if words[0] == "-m" else importlib.machinery.PathFinder.find_spec("__main__")
        if spec is None:
            raise SystemExit(f"cannot run {sys.argv[0]}: there is no such module, or it has no __main__")
        module, code = importlib.util.module_from_spec(spec), spec.loader.get_code(spec.name)
        sys.argv[0] = spec.origin if words[0] == "-m" else words[0]
    else:
        sys.argv, sys.path[0] = words, os.path.dirname(os.path.realpath(words[0]))
        module, file = ModuleType("__main__"), os.path.abspath(words[0])
        module.__file__, module.__loader__ = file, importlib.machinery.SourceFileLoader("__main__", file)
        with open(file, "rb") as source:
            found = pkgutil.read_code(source) if file.endswith(".pyc") else compile(source.read(), file, "exec")
        if found is None:
            raise SystemExit(f"cannot run {words[0]}: it was not compiled by this version of Python")
        code = found
    vars(module).update(__name__="__main__", __builtins__=builtins)
    sys.modules["__main__"] = module
    exec(code, vars(module))


def _main_of(name: str) -> importlib.machinery.ModuleSpec | None:
    spec = importlib.util.find_spec(name)
    return importlib.util.find_spec(f"{name}.__main__") if spec and spec.submodule_search_locations else spec
