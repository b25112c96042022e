"""Which ranks the others waited for: those that waited least themselves."""

import statistics

from ..._diagnostics.wording import duration, name_ranks
from .job import Job

# A smaller lead is noise, or only the different parts that ranks play in a collective.
_LEAST_SECONDS = 0.05
_LEAST_SHARE_OF_RUN = 0.05
_LEAST_SHARE_OF_WAIT = 0.25


def waits(job: Job) -> dict[int, float]:
    return {rank.rank: rank.waited_seconds for rank in job.ranks if rank.waited_seconds is not None}


def verdict(job: Job) -> tuple[list[int], str]:
    """The late ranks, and a sentence on them."""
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
