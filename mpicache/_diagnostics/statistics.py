"""A rank's statistics file, and rank 0's summary. Nothing here is collective, starts MPI or CUDA, or fails the job."""

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import _params
from .._params import PARAMETERS, Settings, text
from .._runtime.log import WARNING, launch_rank, log
from .._runtime.shutdown import Step, at_exit
from . import findings
from .methods import Family, family_of
from .wording import counted, duration, percent, printable, size

FORMAT = "mpicache-stats"
VERSION = 1
FILE_PREFIX = "rank-"

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_JOB_VARIABLES = ("PMIX_NAMESPACE", "PMI_JOBID", "SLURM_JOB_ID")
_MOST_CALLS = 5

Collect = Callable[[bool], dict[str, Any]]
"""Returns what ``stats()`` does. Its argument says whether it may wait for the cache's locks."""
Clock = Callable[[], float]
"""Returns the seconds since mpicache was first used."""

_recorder: "Recorder | None" = None


def start(collect: Collect, clock: Clock) -> None:
    """Arrange for the file and the summary at exit, once the parameters have been read and if they ask for either."""

    def install(settings: Settings) -> None:
        global _recorder
        if _recorder is None and settings.is_timed:
            _recorder = Recorder(settings, collect, clock)
            at_exit(Step.STATISTICS, _recorder.finish)

    _params.when_read(install)
    if _recorder:
        _recorder.ask_mpi()


def save() -> None:
    """Write this rank's file now, if it has one. Any thread may, as it waits for no lock of the cache."""
    if _recorder:
        _recorder.write(finished=False)


class Recorder:
    """Writer of one rank's statistics. If its folder cannot be written, it logs one warning."""

    def __init__(self, settings: Settings, collect: Collect, clock: Clock) -> None:
        self._settings, self._collect, self._clock = settings, collect, clock
        self._pid = os.getpid()
        self._started = time.time() - clock()
        self._rank = launch_rank()
        ranks = _first_set(_SIZE_VARIABLES)
        self._size = int(ranks) if ranks.isdecimal() and int(ranks) > self._rank else None
        self._folder: Path | None = None
        self._has_warned = False
        if settings.stats_dir is not None:
            try:
                self._folder = Path(os.path.expanduser(os.path.expandvars(settings.stats_dir))).absolute()
                self._folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self._folder).close()
            except (OSError, ValueError) as error:
                self._warn(error)

    def ask_mpi(self) -> None:
        """Take the rank and the size from MPI, if the program has it running."""
        mpi: Any = sys.modules.get("mpi4py.MPI")
        if hasattr(mpi, "Is_finalized") and mpi.Is_initialized() and not mpi.Is_finalized():
            self._rank, self._size = mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size()

    def finish(self) -> None:
        self.ask_mpi()
        self.write(finished=True)
        if self._settings.stats_summary and self._rank == 0 and self._is_the_rank():
            lines = _summary(self._document(finished=True))
            # The program may have closed or removed the stream.
            with contextlib.suppress(OSError, ValueError, AttributeError):
                sys.stderr.write("".join(f"mpicache[0]: {line}\n" for line in lines))

    def write(self, finished: bool) -> None:
        if self._folder is None or not self._is_the_rank():
            return
        content = json.dumps(self._document(finished)) + "\n"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            text.write_atomically(self._folder / f"{FILE_PREFIX}{self._rank:05}.json", content)
        except (OSError, ValueError) as error:
            self._warn(error)

    def _is_the_rank(self) -> bool:
        """False in a forked child and in a worker of multiprocessing, which would write over the rank's file."""
        workers = sys.modules.get("multiprocessing")
        return os.getpid() == self._pid and not (workers and workers.parent_process())

    def _document(self, finished: bool) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "rank": self._rank,
            "size": self._size,
            "job": _first_set(_JOB_VARIABLES),
            "host": os.uname().nodename,
            "started": round(self._started, 6),
            "finished": finished,
            **self._collect(finished),
            "duration": self._clock(),
            "parameters": {parameter.name: parameter.show(self._settings) for parameter in PARAMETERS},
        }

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            cause = getattr(error, "strerror", None) or error
            log(WARNING, f"cannot write statistics to mpicache_stats_dir {self._settings.stats_dir!r}: {cause}")


def _summary(document: dict[str, Any]) -> Iterator[str]:
    """The lines of mpicache_stats_summary."""
    calls = [
        (document["seconds"].get(method, {}).get(transport, 0), each["count"], each["bytes"], method, transport)
        for method, transports in document["calls"].items()
        for transport, each in transports.items()
        if family_of(method) is not Family.STAGE
    ]
    yield (
        f"{counted(sum(call[1] for call in calls), 'call')} in {duration(document['duration'])}, "
        f"of which {duration(document['waited_seconds'] or 0)} waiting in collectives"
    )
    for seconds, count, nbytes, method, transport in sorted(calls, reverse=True)[:_MOST_CALLS]:
        took = f", {duration(seconds)}" if seconds else ""
        yield f"{method} ({transport}): {counted(count, 'call')}, {size(nbytes)}{took}"
    if len(calls) > _MOST_CALLS:
        yield f"and {counted(len(calls) - _MOST_CALLS, 'more kind')} of call"
    for name, pool in document["pools"].items():
        if requests := pool["hits"] + pool["misses"]:
            rate = percent(pool["hits"] / requests)
            yield f"pool {name}: peak {size(pool['peak_bytes'])}, {counted(requests, 'request')}, {rate} hits"
    if fallbacks := document["fallbacks"]:
        most = max(fallbacks, key=lambda each: each["count"])
        total = counted(sum(each["count"] for each in fallbacks), "fallback")
        yield printable(f"{total}, most often {most['method']} ({most['transport']}): {most['reason']}")
    for fact, remedy in findings.find([document]):
        yield f"{fact} {remedy}"


def _first_set(variables: tuple[str, ...]) -> str:
    return next(filter(None, map(os.environ.get, variables)), "")
