"""Setting up a communicator. It is collective, so it waits for a call that is."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from mpi4py import MPI

from .. import _accelerator, _params
from .._errors import ParameterError
from .._log import launch_rank, log
from .._memory import pools
from . import threads
from .context import Context, Local
from .engine import Engine
from .links import Links
from .offer import ranks_text
from .team import Team

_warned: set[str] = set()


class _Facts(NamedTuple):
    """What each rank tells the others."""

    steering: dict[str, str]
    warnings: tuple[str, ...]
    warnings_printed: bool
    declared_node: int
    gpus_possible: bool
    threads: bool


def start(comm: MPI.Intracomm, local: Local | None = None) -> Engine:
    """Collective. With `local`, the engine has those parameters and caches instead of the process's."""
    team = Team(comm)
    try:
        resolved = _parameters(team)
        settings = local.settings if local else resolved.settings
        everyone = team.share(
            _Facts(
                {parameter.name: parameter.show(settings) for parameter in _params.PARAMETERS if parameter.steers},
                resolved.warnings,
                launch_rank() == 0,
                MPI.COMM_WORLD.rank // settings.node_size if settings.node_size else 0,
                _accelerator.gpus_possible(),
                threads.possible(),
            )
        )
        _repeat_warnings(team.rank, everyone)
        _check_agreement(everyone, resolved.sources)
    except ParameterError:
        team.close()
        raise
    context = Context(
        settings,
        local.pools if local else pools.default(),
        team,
        Links(team, settings.max_mapped_size),
        one_node=team.on_one_node() and len({facts.declared_node for facts in everyone}) == 1,
        gpus_possible=all(facts.gpus_possible for facts in everyone),
        threads=all(facts.threads for facts in everyone),
    )
    return Engine(context)


def _parameters(team: Team) -> _params.Resolved:
    try:
        resolved = _params.current()
    except ParameterError as error:
        team.agree(str(error))
        raise
    if problem := team.agree():
        raise ParameterError(f"a parameter is bad on {problem}")
    return resolved


def _check_agreement(everyone: list[_Facts], sources: Mapping[str, object]) -> None:
    for name in everyone[0].steering:
        groups: dict[str, list[int]] = {}
        for rank, facts in enumerate(everyone):
            groups.setdefault(facts.steering[name], []).append(rank)
        if len(groups) > 1:
            values_text = "; ".join(f"{value} on {ranks_text(ranks)}" for value, ranks in groups.items())
            raise ParameterError(
                f"ranks disagree on {name}: {values_text} (here {sources[name]}). "
                "It steers collectives, so give every rank the same value."
            )


def _repeat_warnings(me: int, everyone: list[_Facts]) -> None:
    """The job's rank 0 has printed its own. Any other comes from the first rank that has it."""
    for facts in everyone:
        _warned.update(facts.warnings if facts.warnings_printed else ())
    for rank, facts in enumerate(everyone):
        for warning in facts.warnings:
            if rank == me and warning not in _warned:
                log(logging.WARNING, warning)
            _warned.add(warning)
