"""What follows from a job's figures: which parameters to change, and which ranks the others waited for."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._diagnostics.counters import NOT_ALLOWED
from ..._diagnostics.wording import counted, duration, name_ranks, size
from ..._memory.cache import OVERSIZE
from ..._params.registry import BY_KEY
from .job import Job
from .load import Bucket, Rank

_LEAST_REPEATS = 8
_LEAST_WASTE = 16 << 20
_LEAST_SHARE_WASTED = 0.1
# A smaller lead is noise, or only the different parts that ranks play in a collective.
_LEAST_SECONDS = 0.05
_LEAST_SHARE_OF_RUN = 0.05
_LEAST_SHARE_OF_WAIT = 0.25


class Change(NamedTuple):
    """A value that the report advises for a parameter, with the reason."""

    name: str
    value: str
    why: str

    @property
    def command(self) -> str:
        return f"export MPICACHE_MCA_{self.name}={self.value}"


class _Need(NamedTuple):
    """The least value of a parameter that one pool of one rank needs, with the reason."""

    key: str
    value: int
    why: str


def changes(job: Job) -> list[Change]:
    """The changes to advise. One value serves all ranks, so the rank and the pool that need most decide."""
    needs = sorted(need for rank in job.ranks for need in _needs(rank))
    found = []
    for key, value, why in {need.key: need for need in needs}.values():
        parameter = BY_KEY[key]
        shown = parameter.kind.show(value)
        if _parsed(key, shown) == value:
            found.append(Change(parameter.name, shown, why))
    refused = max(sum(each.count for each in rank.fallbacks if each.reason == NOT_ALLOWED) for rank in job.ranks)
    if refused:
        why = f"{counted(refused, 'call')} had no allowed transport and fell back to staging."
        found.append(Change(BY_KEY["transport"].name, "all", why))
    return found


def _needs(rank: Rank) -> Iterator[_Need]:
    for each in rank.refusals:
        if (needed := each.requested_bytes + each.live_bytes) > each.limit_bytes:
            wanted = size(each.requested_bytes)
            what = f"{each.method} wanted {wanted} of scratch" if each.method else f"Pool {each.pool} wanted {wanted}"
            why = f"{what} with {size(each.live_bytes)} in use, and the limit is {size(each.limit_bytes)}."
            yield _Need("limit", _round_up(needed), why)
    for pool, buckets in rank.buckets.items():
        yield from _to_keep_blocks(rank, pool, buckets)
        yield from _to_waste_less(rank, pool, buckets)


def _to_keep_blocks(rank: Rank, pool: str, buckets: dict[str, Bucket]) -> Iterator[_Need]:
    """The sizes with which a pool would have kept the blocks that it allocated again and again."""
    # A bucket that kept all its blocks would miss only `peak_blocks` times.
    repeats = {name: min(each.overflows, each.misses - each.peak_blocks) for name, each in buckets.items()}
    oversize = repeats.pop(OVERSIZE, 0)
    idle = _setting(rank, "max_idle_size")
    if idle is None:
        return
    room = sum(each.block_bytes * each.peak_blocks for name, each in buckets.items() if name != OVERSIZE)
    again = sum(repeats.values())
    needs = []
    if oversize >= _LEAST_REPEATS:
        bucket = buckets[OVERSIZE]
        largest = _round_up(bucket.block_bytes)
        room += largest * bucket.peak_blocks
        again += oversize
        why = f"Pool {pool} allocated and freed {counted(bucket.misses, 'block')} that were too large to cache"
        needs.append(_Need("max_cache_size", largest, f"{why}, of up to {size(bucket.block_bytes)}."))
    if again >= _LEAST_REPEATS and room > idle:
        why = f"Pool {pool} allocated {counted(again, 'block')} again that it had let go. Keeping all takes"
        needs.append(_Need("max_idle_size", _round_up(room), f"{why} {size(room)}, and it may keep {size(idle)}."))
    # Under a lower limit the blocks would be evicted all the same.
    if (limit := _setting(rank, "limit")) is None or room <= limit:
        yield from needs


def _to_waste_less(rank: Rank, pool: str, buckets: dict[str, Bucket]) -> Iterator[_Need]:
    divisions, smallest = _setting(rank, "divisions"), _setting(rank, "min_cache_size")
    if divisions is None or smallest is None or divisions > 8:
        return
    held = wasted = 0.0
    for name, each in buckets.items():
        blocks = each.block_bytes * each.peak_blocks
        held += blocks
        if each.block_bytes > smallest:
            wasted += blocks * waste(name, each)
    if wasted >= max(_LEAST_WASTE, _LEAST_SHARE_WASTED * held):
        why = (
            f"Rounding up to size classes wastes about {size(wasted)} of the {size(held)} in the blocks of pool {pool}."
        )
        yield _Need("divisions", 16, why)


def waste(name: str, bucket: Bucket) -> float:
    """The share of the bytes handed out that were not asked for."""
    given = bucket.block_bytes * (bucket.hits + bucket.misses)
    return max(0.0, 1 - bucket.requested_bytes / given) if given and name != OVERSIZE else 0.0


def _round_up(nbytes: int) -> int:
    """The next size that is short to write, and is a size class under the default parameters."""
    step = 1 << max(10, nbytes.bit_length() - 3)
    return nbytes + -nbytes % step


def _setting(rank: Rank, key: str) -> Any:
    return _parsed(key, rank.parameters.get(BY_KEY[key].name, ""))


def _parsed(key: str, text: str) -> Any:
    try:
        return BY_KEY[key].kind.parse(text[:80])
    except ValueError:
        return None


def waits(job: Job) -> dict[int, float]:
    return {rank.rank: rank.waited_seconds for rank in job.ranks if rank.waited_seconds is not None}


def late_ranks(job: Job) -> tuple[list[int], str]:
    """The ranks that the others waited for, which are those that waited least, and a sentence on them."""
    waited = waits(job)
    if not waited:
        return [], "Calls were not timed. Set mpicache_stats_dir."
    if not job.is_whole or len(waited) < job.size:
        return [], "Without every rank's final figures, the late rank cannot be named."
    least, *others = sorted(waited.values())
    if not others:
        return [], "A single rank waits for no other."
    usual = statistics.median(others)
    lead = usual - least
    if lead < max(_LEAST_SECONDS, _LEAST_SHARE_OF_RUN * job.duration, _LEAST_SHARE_OF_WAIT * usual):
        return [], f"No rank stands out: they spent from {duration(least)} to {duration(others[-1])} in collectives."
    late = [rank for rank, seconds in waited.items() if seconds <= least + lead / 4]
    usual = statistics.median(seconds for seconds in waited.values() if seconds > least + lead / 4)
    hosts = {rank.host for rank in job.ranks if waited[rank.rank] <= least + lead / 4}
    where = f" on {min(hosts)}" if len(hosts) == 1 < len({rank.host for rank in job.ranks}) else ""
    return late, (
        f"The others waited for {name_ranks(late)}{where}, which spent {'as little as ' * (len(late) > 1)}"
        f"{duration(least)} in collectives where they typically spent {duration(usual)}."
    )
