"""Everything that a transport may use, for one communicator."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from .. import _params
from .._calls.call import Call
from .._control.plan_cache import PlanCache
from .._control.plane import ControlPlane
from .._control.topology import Topology
from .._device import Device
from .._memory import pools
from .._memory.alignment import ALIGNMENT, round_down


@dataclass(frozen=True)
class Local:
    """The parameters and caches, which a rank has without asking the others. Staging needs no more."""

    settings: _params.Settings
    pools: pools.Pools


@functools.cache
def process_defaults() -> Local:
    return Local(_params.current().settings, pools.default())


class SubEngine(Protocol):
    """What a transport gets for running the parts of a call, each by the transport that suits it."""

    @property
    def context(self) -> "Context": ...

    def carry(self, call: Call) -> str:
        """Collective. Returns the transport, for the caller to count."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Context(Local):
    """What the ranks of a communicator have settled at set-up, and their means of agreeing on more."""

    control: ControlPlane
    plans: PlanCache
    topology: Topology
    gpus_possible: bool
    """On every rank."""
    threads: bool
    """Every rank may call MPI from a thread of ours."""
    compiled: bool
    """Every rank has the compiled module."""
    may_be_told: frozenset[str]
    """The libraries that every rank agrees to tell that MPI takes GPU arrays."""
    set_up: Callable[[ControlPlane, Local], SubEngine]
    flag_pages: dict[Device, list[int]] = field(default_factory=dict)
    """Where a GPU reaches each rank's flags, from its first stream-ordered call on."""

    @property
    def one_node(self) -> bool:
        return self.control.one_node

    def segment_size(self, on_host: bool, bucket: int = 0) -> int:
        settings = self.settings
        size = min(settings.segment_size, settings.host_segment_size) if on_host else settings.segment_size
        if bucket:
            # A staged call holds up to four segments.
            size = min(size, bucket // 4 if on_host else bucket)
        return max(ALIGNMENT, round_down(size))

    def split(self, color: int | None, key: int, local: Local) -> SubEngine | None:
        """Collective. A sub-engine for the ranks that give the same color. `close` ends it."""
        if (control := self.control.split(color, key)) is None:
            return None
        engine = self.set_up(control, local)
        self.plans.children.append(engine.context.plans)
        return engine

    def close(self, *engines: SubEngine | None) -> None:
        """Collective."""
        for engine in filter(None, engines):
            self.plans.children.remove(engine.context.plans)
            engine.close()
