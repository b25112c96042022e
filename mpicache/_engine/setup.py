"""Setting up a communicator. It is collective, so it waits for a call that is."""

import contextlib
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from .. import _device, _params
from .._control import consistency, idups, layout, shared_plane, topology
from .._control.consistency import Signature
from .._control.monitor import Monitor
from .._control.mpi_plane import MpiControlPlane
from .._control.plan_cache import PlanCache
from .._control.plane import ControlPlane
from .._core import native
from .._diagnostics import libraries
from .._diagnostics.flight_recorder import OUTCOME
from .._errors import ParameterError
from .._memory import pools
from .._runtime import threads, world
from .._runtime.log import WARNING, launch_rank, log
from .._transports.context import Context, Local
from .channels import Channels
from .planner import Planner

_warned: set[str] = set()


class _Facts(NamedTuple):
    """What each rank tells the others."""

    steering: dict[str, str]
    warnings: tuple[str, ...]
    warnings_printed: bool
    gpus_possible: bool
    threads: bool
    compiled: bool
    may_be_told: tuple[str, ...]


def start(
    comm: MPI.Comm, monitor: Monitor, label: str, local: Local | None, call: Signature | None
) -> tuple[Planner, Channels | None] | None:
    """Collective. With `local`, the planner has those parameters and caches instead of the process's.

    It starts with a vote. If all ranks give a `call` that can do without set-up, and those match, the result is None.
    """
    with contextlib.suppress(ParameterError):
        monitor.timeout = (local or _params.current()).settings.timeout
    idups.finish(comm, monitor, label)
    mine = call and consistency.summands(call, comm.rank)
    with monitor.during(f"the set-up for {label}") as entry:
        sums = monitor.own(np.array(mine or consistency.NO_MATCH, np.uint64))
        monitor.wait(comm.Iallreduce(MPI.IN_PLACE, sums).Test)
        if mine and consistency.all_match(mine, sums.tolist(), comm.size):
            entry[OUTCOME] = "put off"
            return None
        planner = _planner(MpiControlPlane(MPI.Intracomm(comm), monitor), local)
        context = planner.context
        has_channels = context.settings.direct_messages and context.compiled and context.gpus_possible
        return planner, Channels(context, comm) if has_channels else None


def _planner(control: ControlPlane, local: Local | None) -> Planner:
    try:
        resolved = _parameters(control)
        settings = local.settings if local else resolved.settings
        mine = _Facts(
            {parameter.name: parameter.show(settings) for parameter in _params.PARAMETERS if parameter.steers},
            resolved.warnings,
            launch_rank() == 0,
            _device.gpus_possible(),
            threads.possible(),
            bool(native),
            tuple(sorted(libraries.may_be_told)),
        )
        everyone = control.collect(mine)
        _repeat_warnings(control.rank, everyone)
        _check_agreement(control, mine, list(everyone.values()), resolved)
    except ParameterError:
        control.close()
        raise
    nodes = topology.find(control, settings.node_size)
    control.one_node = nodes.nodes == 1
    if control.one_node and settings.control_plane == "auto" and type(control) is MpiControlPlane:
        control = shared_plane.instead_of(control)
    if not local and world.exists() and control.size == MPI.COMM_WORLD.size and control.rank == 0:
        _warn_once(layout.complaint(resolved, nodes))
    context = Context(
        settings,
        local.pools if local else pools.default(),
        control,
        PlanCache(control, settings.max_mapped_size),
        nodes,
        gpus_possible=all(facts.gpus_possible for facts in everyone.values()),
        threads=all(facts.threads for facts in everyone.values()),
        compiled=all(facts.compiled for facts in everyone.values()),
        may_be_told=frozenset(mine.may_be_told).intersection(*(facts.may_be_told for facts in everyone.values())),
        set_up=_planner,
    )
    return Planner(context)


def _parameters(control: ControlPlane) -> _params.Resolved:
    try:
        resolved = _params.current()
    except ParameterError as error:
        control.first_error(str(error))
        raise
    if problem := control.first_error():
        raise ParameterError(f"a parameter is bad on {problem}")
    return resolved


def _check_agreement(control: ControlPlane, mine: _Facts, everyone: list[_Facts], resolved: _params.Resolved) -> None:
    for name, value in mine.steering.items():
        if any(facts.steering[name] != value for facts in everyone):
            values_text = "; ".join(f"{each} on {ranks}" for each, ranks in control.who_has(value).items())
            raise ParameterError(
                f"ranks disagree on {name}: {values_text} (on rank {control.rank} it is {resolved.sources[name]}). "
                "It steers collectives, so give every rank the same value."
            )


def _repeat_warnings(me: int, everyone: dict[int, _Facts]) -> None:
    """The job's rank 0 has printed its own. Any other comes from the first rank that has it."""
    for facts in everyone.values():
        _warned.update(facts.warnings if facts.warnings_printed else ())
    for rank, facts in everyone.items():
        for warning in facts.warnings:
            if rank == me:
                _warn_once(warning)
            _warned.add(warning)


def _warn_once(warning: str | None) -> None:
    if warning and warning not in _warned:
        _warned.add(warning)
        log(WARNING, warning)
