"""Every parameter, once. Parsing, ``mpicache info`` and the reference page all come from here."""

import functools
from dataclasses import dataclass, field, fields
from typing import Any

from . import kinds
from .kinds import Kind


@dataclass(frozen=True)
class Parameter:
    """The definition of one parameter: its name, its kind of value, its default and its help."""

    key: str
    """The name of its field in Settings."""
    framework: str
    component: str
    kind: Kind
    default: str
    help: str
    steers: bool
    """Whether all ranks of a communicator must have the same value."""

    @property
    def name(self) -> str:
        prefix = self.framework if self.component == "base" else f"{self.framework}_{self.component}"
        return f"{prefix}_{self.key}"

    def show(self, settings: "Settings") -> str:
        return self.kind.show(getattr(settings, self.key))

    def plain(self, settings: "Settings") -> str:
        """The value as scripts want it, with a size in bytes."""
        value = getattr(settings, self.key)
        return str(value) if type(value) is int else self.kind.show(value)


def _parameter(framework: str, component: str, kind: Kind, default: str, help: str, steers: bool = False) -> Any:
    return field(default=kind.parse(default), metadata={"spec": (framework, component, kind, default, help, steers)})


_cache = functools.partial(_parameter, "allocator", "devicebucket")
_coll = functools.partial(_parameter, "coll", "mpicache")
_steering = functools.partial(_coll, steers=True)
_base = functools.partial(_parameter, "mpicache", "base")


@dataclass(frozen=True)
class Settings:
    """The value of every parameter, under the last part of its name."""

    min_cache_size: int = _cache(kinds.size(1), "4K", "Smaller requests round up to this size.")
    max_cache_size: int = _cache(
        kinds.size(),
        "1G",
        "Larger requests are allocated exactly and freed at once. 0 turns caching off.",
    )
    divisions: int = _cache(
        kinds.whole(1, 64), "4", "Size classes per power of two, from 1 to 64. 1 gives plain powers of two."
    )
    max_idle_size: int = _cache(
        kinds.size(),
        "1G",
        "Idle bytes kept per pool, outside open scopes and workspaces. The least recently used blocks go first.",
    )
    limit: int | None = _cache(
        kinds.optional(kinds.size(), "none", "unlimited"),
        "none",
        "Hard cap on live plus idle bytes per pool. Managed memory and spilled arrays are outside it.",
    )
    spill: str = _cache(
        kinds.one_of("raise", "managed", "pinned"),
        "raise",
        "What empty, cached and workspace do when device memory or the limit runs out: raise, or spill to managed "
        "or to mapped pinned memory. Where managed memory is refused, pinned memory follows.",
    )
    oversubscribe: bool = _cache(
        kinds.BOOLEAN,
        "false",
        "Allow more managed memory than the GPU has free. On some systems that hangs the GPU.",
    )
    transport: tuple[str, ...] = _steering(
        kinds.TRANSPORT_LIST,
        "all",
        "Transports to choose from, such as shared,staged or ^direct. "
        "A call that none of them can carry is staged, and counted as a fallback.",
    )
    control_plane: str = _steering(
        kinds.one_of("auto", "mpi"),
        "auto",
        "How the ranks of a node agree on a call. auto is through shared memory where they can. mpi is by messages.",
    )
    direct_messages: bool = _steering(
        kinds.BOOLEAN,
        "true",
        "Messages between device arrays on one node stay on the GPU, as do Alltoallw, the neighbour collectives and "
        "large arrays in lowercase calls. With false each is staged as it starts, and MPI alone matches messages.",
    )
    eager_limit: int | None = _steering(
        kinds.optional(kinds.size(), "auto"),
        "auto",
        "Messages up to this size go to the MPI library at once, with no exchange between ranks first: "
        "native from the host, staged from a GPU. With auto, none does where ranks agree through shared memory. "
        "Elsewhere auto is 2K on one node with GPUs, or when native is not allowed; "
        "just under 1M on several nodes with GPUs; and otherwise just under host_shared_threshold. "
        "Any value is capped at one host segment, and is 0 when neither native nor staged is allowed.",
    )
    shared_threshold: int = _steering(
        kinds.size(),
        "1M",
        "Smaller device messages that cannot go direct prefer staged to shared.",
    )
    host_shared_threshold: int | None = _steering(
        kinds.optional(kinds.size(), "auto"),
        "auto",
        "Smaller reductions of host arrays prefer native to shared and direct. auto is 2M for the calls that the "
        "slots in shared memory cannot carry.",
    )
    twolevel_threshold: int = _steering(
        kinds.size(),
        "2M",
        "On several nodes, device messages from this size are combined inside each node first.",
    )
    nccl_threshold: int = _steering(
        kinds.size(),
        "256K",
        "Where no two ranks share a GPU, messages from this size prefer nccl.",
    )
    aware_threshold: int | None = _steering(
        kinds.optional(kinds.size(), "auto"),
        "auto",
        "Point-to-point messages from this size go to a CUDA-aware MPI library as they are. So do Bcast, Allgather "
        "and Alltoall between nodes. auto is 1M, and never with Open MPI's ob1.",
    )
    gpu_combine_threshold: int = _steering(
        kinds.size(),
        "8M",
        "In staged reductions of device arrays from this size, the MPI library only moves bytes and the GPU combines. "
        "That is for up to 64 ranks, all on one node or each on its own, as the leaders in twolevel are.",
    )
    segment_size: int = _steering(
        kinds.size(4096),
        "256M",
        "The largest piece of a message that passes through scratch in one step; at least 4K. "
        "A call holds one segment per rank, or up to four when it is staged.",
    )
    host_segment_size: int = _steering(
        kinds.size(4096),
        "2M",
        "A further bound on segments in host and pinned memory, which are fastest while they fit the CPU's cache.",
    )
    gpu_combine_segment_size: int = _steering(
        kinds.size(4096),
        "4M",
        "That bound for the staged reductions that the GPU combines. Each segment costs a kernel launch.",
    )
    bucket_size: int = _steering(
        kinds.size(4096),
        "100M",
        "The most device scratch that a rank uses in Bcast_many, Allreduce_many and Bcast_sharded at memory level 1.",
    )
    memory_level: int = _steering(
        kinds.whole(0, 1),
        "1",
        "For those calls, 1 fills one bucket at a time and relays through pinned memory. "
        "0 is faster: it fills a whole segment at a time and relays on the GPU.",
    )
    node_size: int = _steering(
        kinds.whole(0),
        "0",
        "Treat each N consecutive ranks of COMM_WORLD as one node. 0 detects the nodes.",
    )
    own_gpu: bool = _steering(
        kinds.BOOLEAN,
        "false",
        "Treat each rank as having a GPU of its own, so that every rank launches kernels. It is for trying that "
        "layout on one card, and does not make nccl a default.",
    )
    reproducible: bool = _steering(
        kinds.BOOLEAN,
        "false",
        "Floating-point reductions give the bits of combining ranks 0, 1, 2 and so on in order, whatever the "
        "transport, the size or the layout. That does not cover the lowercase methods, a user's op, or a derived "
        "or Fortran datatype.",
    )
    max_mapped_size: int = _coll(
        kinds.size(),
        "16G",
        "Bytes of other ranks' arrays that a rank keeps mapped between calls, per communicator. Each keeps the whole "
        "allocation that it lies in.",
    )
    file_buffer_size: int = _coll(
        kinds.size(4096),
        "32M",
        "The most of a device array that a blocking or split collective of MPI.File passes to the MPI library. "
        "The rest goes before it, by independent calls of a quarter of this size.",
    )
    sync_device: bool = _coll(
        kinds.BOOLEAN,
        "true",
        "A call first waits for all of the rank's work on the array's GPU. With false it waits only for the "
        "stream that the array names, which for CuPy is the current one. The fused calls always wait for all.",
    )
    check: bool = _steering(
        kinds.BOOLEAN,
        "false",
        "Ranks compare every collective before it runs, however small, and a MismatchError gives each one's file "
        "and line.",
    )
    warn_after: float | None = _coll(
        kinds.optional(kinds.DURATION, "never", "none"),
        "300",
        "Seconds after which a collective that has not ended logs which ranks it waits for.",
    )
    timeout: float | None = _steering(
        kinds.optional(kinds.DURATION, "none", "never", "0"),
        "none",
        "Seconds after which a collective that waits for other ranks raises TimeoutError. It turns the check on too. "
        "0 is none.",
    )
    param_files: tuple[str, ...] = _base(
        kinds.PATHS,
        "~/.mpicache/mca-params.conf",
        "Parameter files, with commas between them. The leftmost one that sets a parameter wins.",
    )
    tuned_for: str = _base(
        kinds.TEXT,
        "any",
        "The layout that mpicache tune measured. A job with another layout gets a warning.",
    )
    tell_libraries: bool = _base(
        kinds.BOOLEAN,
        "true",
        "mpicache run tells the libraries that ask that MPI takes GPU arrays, where that is true. "
        "With false it changes nothing in them, in Get_info or in the environment.",
        steers=True,
    )
    verbose: int = _base(
        kinds.whole(0),
        "0",
        "1 logs each new choice of transport and each fallback, with its reason. 2 adds allocations and mappings.",
    )
    stats_dir: str | None = _base(
        kinds.optional(kinds.TEXT, "none", ""),
        "none",
        "A folder in which each rank writes its statistics at exit, for mpicache report. Calls are then timed.",
    )
    stats_summary: bool = _base(
        kinds.BOOLEAN, "false", "Rank 0 prints a summary of its statistics at exit. Calls are then timed."
    )
    nvtx: bool = _base(kinds.BOOLEAN, "false", "Calls show as NVTX ranges in NVIDIA's profilers.")
    show_mca_params: tuple[str, ...] = _base(
        kinds.SOURCE_LIST, "none", "Rank 0 prints the values that come from these sources."
    )

    @property
    def checks(self) -> bool:
        """Whether the consistency check runs. A timeout needs it, as nothing can end a wait inside the MPI library."""
        return self.check or self.timeout is not None

    @property
    def is_timed(self) -> bool:
        """Whether calls are timed, for a statistics file or the summary."""
        return self.stats_dir is not None or self.stats_summary


PARAMETERS = tuple(Parameter(entry.name, *entry.metadata["spec"]) for entry in fields(Settings))
BY_KEY = {parameter.key: parameter for parameter in PARAMETERS}
BY_NAME = {parameter.name: parameter for parameter in PARAMETERS}
