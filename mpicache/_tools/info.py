"""Show the MPI, GPUs and transports found, and each parameter's value, source and help."""

import argparse
import platform
import textwrap
from collections.abc import Iterator

import mpi4py

from .. import __version__, _core, _device, _params
from .._device.host import shared_memory
from .._params.kinds import TRANSPORTS
from . import machine

_WITHOUT_CORE = (
    "Ranks then agree by MPI messages. Small calls, and calls on new arrays, take several times as long and small ones "
    "are not compared; requests need a thread; and virtual memory, such as JAX's, is copied. To get it, install a "
    "C compiler and Python's headers, then install mpicache again with pip's --force-reinstall --no-deps --no-cache-dir"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--parsable", action="store_true", help="lines for scripts, as ompi_info's; sizes in bytes")
    form.add_argument("--markdown", action="store_true", help="the reference table of parameters and defaults")


def run(arguments: argparse.Namespace) -> int:
    if arguments.markdown:
        print(*reference_table(), sep="\n")
        return 0
    resolved = _params.current()
    findings = list(_findings(resolved.settings))
    print(*(_parsable if arguments.parsable else _readable)(findings, resolved), sep="\n")
    return 0


def reference_table() -> Iterator[str]:
    yield "| name | default | same on all ranks | meaning |"
    yield "| --- | --- | --- | --- |"
    for parameter in _params.PARAMETERS:
        yield f"| `{parameter.name}` | `{parameter.default}` | {'yes' * parameter.steers} | {parameter.help} |"


def _findings(settings: _params.Settings) -> Iterator[tuple[str, str]]:
    yield "version", f"{__version__}, on Python {platform.python_version()}"
    mpi4py.rc.initialize = False
    no_mpi = None
    try:
        yield "mpi", machine.mpi_library()
    except (ImportError, RuntimeError) as error:
        no_mpi = "no MPI library"
        cause = str(error).partition("\n")[0]
        yield "mpi", f"unavailable: {cause}. Install an MPI, or mpicache's openmpi or mpich extra"
    gpus, no_gpu = machine.gpus()
    for ordinal, line in enumerate(gpus):
        yield f"gpu {ordinal}", line
    if no_gpu:
        yield "gpu", f"unavailable: {no_gpu}"

    yield "compiled module", "available" if _core.native else f"unavailable: {_core.why_missing}. {_WITHOUT_CORE}"
    no_host_sharing = shared_memory.unavailable()
    for name in TRANSPORTS:
        reason, note = no_mpi, ""
        if name not in settings.transport:
            reason = "left out of coll_mpicache_transport" + ", except as the last resort" * (name == "staged")
        elif name == "direct" and no_gpu:
            reason = reason or (no_host_sharing and no_gpu)
            has_slots = _core.native and settings.control_plane == "auto"
            note = f" only for host arrays{' from mpicache.empty' * (not has_slots)}: {no_gpu}"
        elif name == "nccl":
            reason = reason or no_gpu or _why_no_nccl()
        elif name == "aware":
            reason, note = reason or no_gpu, " if the MPI library reports CUDA support in the job"
        elif name == "shared" and no_host_sharing:
            reason = reason or (no_gpu and no_host_sharing)
            note = f" for device arrays only: {no_host_sharing}"
        elif name != "native" and no_gpu:
            note = " for host arrays"
        yield f"transport {name}", f"unavailable: {reason}" if reason else f"available{note}"


def _why_no_nccl() -> str | None:
    try:
        _device.frontend().nccl()
    except ImportError as error:
        return f"{error}: install nvidia-nccl-cu12 or nvidia-nccl-cu13"
    return None


def _readable(findings: list[tuple[str, str]], resolved: _params.Resolved) -> Iterator[str]:
    for topic, text in findings:
        yield f"{topic:<18} {text}"
    for parameter in _params.PARAMETERS:
        yield f"\n{resolved.describe(parameter)}"
        yield textwrap.fill(parameter.help, 100, initial_indent="    ", subsequent_indent="    ")


def _parsable(findings: list[tuple[str, str]], resolved: _params.Resolved) -> Iterator[str]:
    for topic, text in findings:
        yield f"mpicache:{topic.replace(' ', ':')}:{text}"
    for parameter in _params.PARAMETERS:
        prefix = f"mca:{parameter.framework}:{parameter.component}:param:{parameter.name}"
        yield f"{prefix}:value:{parameter.plain(resolved.settings)}"
        yield f"{prefix}:source:{resolved.sources[parameter.name].place}"
        yield f"{prefix}:help:{parameter.help}"
