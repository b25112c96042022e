"""Setting up a communicator. It is collective, so it waits for a call that is."""

import contextlib
from typing import NamedTuple

from mpi4py import MPI

from .. import _device, _params
from .._control import idups, layout, topology
from .._control.monitor import Monitor
from .._control.plan_cache import Links
from .._control.plane import Team
from .._errors import ParameterError
from .._memory import pools
from .._runtime import threads, world
from .._runtime.log import WARNING, launch_rank, log
from .._transports import levels
from .._transports.context import Context, Local
from .engine import Engine

_warned: set[str] = set()


class _Facts(NamedTuple):
    """What each rank tells the others."""

    steering: dict[str, str]
    warnings: tuple[str, ...]
    warnings_printed: bool
    gpus_possible: bool
    threads: bool
    room_for_levels: bool


def start(comm: MPI.Intracomm, monitor: Monitor, label: str, local: Local | None = None) -> Engine:
    """Collective. With `local`, the engine has those parameters and caches instead of the process's."""
    with contextlib.suppress(ParameterError):
        monitor.timeout = (local or _params.current()).settings.timeout
    idups.finish(comm, monitor, label)
    with monitor.during(f"the set-up for {label}"):
        return _engine(Team(comm, monitor), local)


def _helper(comm: MPI.Intracomm, monitor: Monitor, local: Local) -> Engine:
    return _engine(Team(comm, monitor, is_helper=True), local)


def _engine(team: Team, local: Local | None) -> Engine:
    try:
        resolved = _parameters(team)
        settings = local.settings if local else resolved.settings
        mine = _Facts(
            {parameter.name: parameter.show(settings) for parameter in _params.PARAMETERS if parameter.steers},
            resolved.warnings,
            launch_rank() == 0,
            _device.gpus_possible(),
            threads.possible(),
            levels.has_room(),
        )
        everyone = team.survey(mine)
        _repeat_warnings(team.rank, everyone)
        _check_agreement(team, mine, list(everyone.values()), resolved)
    except ParameterError:
        team.close()
        raise
    nodes = topology.find(team, settings.node_size)
    team.one_node = nodes.nodes == 1
    if not local and world.exists() and team.size == MPI.COMM_WORLD.size and team.rank == 0:
        _warn_once(layout.complaint(resolved, nodes))
    context = Context(
        settings,
        local.pools if local else pools.default(),
        team,
        Links(team, settings.max_mapped_size),
        nodes,
        gpus_possible=all(facts.gpus_possible for facts in everyone.values()),
        threads=all(facts.threads for facts in everyone.values()),
    )
    engine = Engine(context, _helper)
    # Host arrays take two levels only where they may not be staged.
    wanted = any(facts.gpus_possible for facts in everyone.values()) or "staged" not in settings.transport
    able = "twolevel" in settings.transport and all(facts.room_for_levels for facts in everyone.values())
    if nodes.has_two_levels and wanted and able:
        engine.levels = levels.Levels(engine)
    return engine


def _parameters(team: Team) -> _params.Resolved:
    try:
        resolved = _params.current()
    except ParameterError as error:
        team.agree(str(error))
        raise
    if problem := team.agree():
        raise ParameterError(f"a parameter is bad on {problem}")
    return resolved


def _check_agreement(team: Team, mine: _Facts, everyone: list[_Facts], resolved: _params.Resolved) -> None:
    for name, value in mine.steering.items():
        if any(facts.steering[name] != value for facts in everyone):
            values_text = "; ".join(f"{each} on {ranks}" for each, ranks in team.who_has(value).items())
            raise ParameterError(
                f"ranks disagree on {name}: {values_text} (on rank {team.rank} it is {resolved.sources[name]}). "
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
