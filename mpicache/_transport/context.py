"""Everything that a transport may use, for one communicator."""

import functools
from dataclasses import dataclass

from .. import _params
from .._memory import pools
from .links import Links
from .steps import round_down
from .team import Team


@dataclass(frozen=True)
class Local:
    """What staging needs, which a rank has without asking the others."""

    settings: _params.Settings
    pools: pools.Pools


@functools.cache
def process_defaults() -> Local:
    return Local(_params.current().settings, pools.default())


@dataclass(frozen=True)
class Context(Local):
    team: Team
    links: Links
    one_node: bool
    gpus_possible: bool
    """On every rank."""
    threads: bool
    """Every rank may call MPI from a thread of ours."""

    def segment_size(self, on_host: bool) -> int:
        settings = self.settings
        return round_down(min(settings.segment_size, settings.host_segment_size) if on_host else settings.segment_size)


class Unavailable(Exception):
    """A transport cannot carry this call. All ranks raise it together, before any buffer has changed."""
