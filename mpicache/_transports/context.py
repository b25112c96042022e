"""Everything that a transport may use, for one communicator."""

import functools
from dataclasses import dataclass

from .. import _params
from .._calls.alignment import ALIGNMENT, round_down
from .._control.plan_cache import Links
from .._control.plane import Team
from .._control.topology import Topology
from .._memory import pools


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
    topology: Topology
    gpus_possible: bool
    """On every rank."""
    threads: bool
    """Every rank may call MPI from a thread of ours."""

    @property
    def one_node(self) -> bool:
        return self.team.one_node

    def segment_size(self, on_host: bool, bucket: int = 0) -> int:
        settings = self.settings
        size = min(settings.segment_size, settings.host_segment_size) if on_host else settings.segment_size
        if bucket:
            # A staged call holds up to four segments.
            size = min(size, bucket // 4 if on_host else bucket)
        return max(ALIGNMENT, round_down(size))


class Unavailable(Exception):
    """A transport cannot carry this call. All ranks raise it together, before any buffer has changed."""

    trouble = True


class Unsuited(Unavailable):
    """That is how the job is set up, and no failure."""

    trouble = False
