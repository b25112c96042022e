"""What the job has: its nodes, its GPUs, and what each rank lacks."""

import dataclasses
import importlib.metadata
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from ... import _core, _device, _params
from ..._control import shared_plane
from ..._device.host import shared_memory
from ..._diagnostics import wording
from ..._errors import ParameterError
from ..._mpi import select_device, wrap
from ..._params import Settings
from ..._transports import peer_access
from ..._transports.aware import detection
from .. import machine
from ..bench.contenders import Mpicache
from . import arrays
from .results import SelftestError
from .steps import Steps

_PACKAGES = re.compile(r"cupy.*|cuda.bindings|nvidia.nccl.*", re.IGNORECASE)
_VARIABLES = re.compile(
    r"NCCL_.*|CUDA_VISIBLE_DEVICES|UCX_TLS|MPICH_GPU_.*|MPIR_CVAR_NOLOCAL|OMPI_MCA_(pml|btl|opal_cuda|btl_smcuda_.*)"
)
_LAUNCHED_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_MOST_VARIANTS = 4


class Member(NamedTuple):
    """One rank. Each field that starts with `no` is the reason why it lacks something, or None."""

    node: int
    """The first rank of its node."""
    gpu: bytes = b""
    unreachable: tuple[bytes, ...] = ()
    nccl_host: str | None = None
    no_gpu: str | None = None
    no_peer_access: str | None = None
    no_nccl: str | None = None
    no_aware: str | None = None
    no_slots: str | None = None
    no_host_sharing: str | None = None


class Layout(NamedTuple):
    """The whole job, which is the same on all ranks but for `node`."""

    members: list[Member]
    node: list[Member]
    """The ranks of this rank's node."""
    in_words: str
    has_two_levels: bool
    threads: bool
    channels: bool
    """Every rank has what a channel needs."""

    @property
    def one_node(self) -> bool:
        return len(self.node) == len(self.members)


def parameters(world: MPI.Intracomm) -> Settings:
    """Collective. The user's parameters. All ranks raise if one is bad, or if the ranks are not one job."""
    launched = max(int(text) if (text := os.environ.get(name, "")).isdecimal() else 1 for name in _LAUNCHED_SIZES)
    if world.size == 1 < launched:
        raise SelftestError(
            f"{launched} ranks were started, but each is alone: use the launcher of {machine.mpi_library()}"
        )
    try:
        settings = _params.current().settings
        steering = tuple(parameter.show(settings) for parameter in _params.PARAMETERS if parameter.steers)
    except ParameterError:
        steering = None
    if len(set(world.allgather(steering))) > 1 or steering is None:
        # Set-up raises the error, and names the ranks and the source.
        wrap(world.Dup())
    return _params.current().settings


def layout(steps: Steps, settings: Settings) -> Layout:
    """Collective. Gives each rank a GPU, where there are any."""
    # The slots and the channels have checks of their own, for which a setting can be advised.
    probe = Mpicache(
        "mpicache", steps.world.Dup(), dataclasses.replace(settings, control_plane="mpi", direct_messages=False)
    )
    context = probe.planner.context
    probe.close()
    topology = context.topology
    mine = steps.run("starting CUDA", lambda: _member(topology.leader, len(topology.members), settings), True)
    members: list[Member] = steps.world.allgather(mine)
    gpus = len({member.gpu for member in members if member.gpu})
    declared = [f"coll_mpicache_{key}" for key in ("node_size", "own_gpu") if getattr(settings, key)]
    words = f"{topology} with {wording.counted(gpus, 'GPU') if gpus else 'no GPU'}"
    return Layout(
        members,
        [members[rank] for rank in topology.members],
        words + f", declared by {' and '.join(declared)}" * bool(declared),
        topology.has_two_levels,
        context.threads,
        context.compiled and context.gpus_possible,
    )


def _member(node: int, node_size: int, settings: Settings) -> Member:
    member = Member(node, no_slots=shared_plane.why_not(node_size), no_host_sharing=shared_memory.unavailable())
    if select_device() is None:
        return member._replace(no_gpu=machine.gpus()[1] or "there is no GPU")
    arrays.try_gpu()
    device = _device.frontend().current()[0]
    return member._replace(
        gpu=device.uuid,
        unreachable=device.unreachable(),
        nccl_host=os.environ.get("NCCL_HOSTID"),
        no_peer_access=peer_access.disabled(),
        no_nccl=_why_no_nccl() if "nccl" in settings.transport else None,
        no_aware=detection.unsupported() if "aware" in settings.transport else None,
    )


def _why_no_nccl() -> str | None:
    if os.environ.get("NCCL_COMM_BLOCKING") == "1":
        return "mpicache does not use NCCL with NCCL_COMM_BLOCKING=1"
    try:
        _device.frontend().nccl()
    except (ImportError, OSError) as error:
        return f"{error}: install nvidia-nccl-cu12 or nvidia-nccl-cu13"
    return None


def software(world: MPI.Intracomm) -> Iterator[tuple[str, str]]:
    """Collective. The versions and parameters for a bug report, by topic. This does not start CUDA."""
    resolved = _params.current()
    changed = [each for each in _params.PARAMETERS if resolved.sources[each.name].group != "default"]
    library = " ".join(MPI.Get_library_version().strip("\0\n ").splitlines()[0].split())
    pml = f", pml {layer}" if (layer := detection.open_mpi_layer()) else ""
    mine = {
        "compiled": "yes" if _core.native else f"no: {_core.why_missing}",
        "MPI": f"{machine.mpi_library()}{pml}, thread level {MPI.Query_thread()} ({library})",
        "CPU": machine.cpu(),
        "driver": _driver(),
        "parameters": ", ".join(f"{each.name}={each.show(resolved.settings)}" for each in changed) or "the defaults",
    }
    # Only rank 0 looks for packages, as that reads many files.
    yield "packages", ", ".join([f"numpy {np.__version__}", *(_gpu_packages() if world.rank == 0 else ())])
    yield from _by_rank(world, mine)
    if variables := [f"{name}={value}" for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)]:
        yield "environment", f"on rank {world.rank}: {' '.join(variables)}"


def hardware(world: MPI.Intracomm, layout: Layout) -> Iterator[tuple[str, str]]:
    """Collective. The layout and the GPUs for a bug report."""
    yield "layout", layout.in_words
    if any(member.gpu for member in layout.members):
        lines, ordinal = machine.gpus()[0], _device.frontend().current()[0].ordinal if _device.has_gpu() else -1
        model = (
            f"{lines[ordinal]}, of {len(lines)} visible" if 0 <= ordinal < len(lines) else "none that the driver lists"
        )
        yield from _by_rank(world, {"GPU": model})


def _by_rank(world: MPI.Intracomm, mine: dict[str, str]) -> Iterator[tuple[str, str]]:
    everyone = world.gather(mine) or [mine]
    for topic in mine:
        variants: dict[str, list[int]] = {}
        for rank, theirs in enumerate(everyone):
            variants.setdefault(theirs[topic], []).append(rank)
        for text, ranks in list(variants.items())[:_MOST_VARIANTS]:
            yield topic, f"{wording.name_ranks(ranks)}: {text}" if len(variants) > 1 else text
        if len(variants) > _MOST_VARIANTS:
            yield topic, f"and {len(variants) - _MOST_VARIANTS} more"


def _gpu_packages() -> list[str]:
    found = (each for each in importlib.metadata.distributions() if _PACKAGES.fullmatch(each.name or ""))
    return sorted({f"{each.name} {each.version}" for each in found})


def _driver() -> str:
    try:
        return " ".join(Path("/proc/driver/nvidia/version").read_text().partition("\n")[0].split())
    except OSError:
        return "no NVIDIA kernel module is listed"
