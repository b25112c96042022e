"""Writes one rank's file, and rank 0's summary. A failure here is logged, and never fails the job."""

import contextlib
import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from .._memory import history
from .._params import PARAMETERS, Settings
from .._runtime.log import WARNING, launch_rank, log
from . import summary

FORMAT = "mpicache-stats"
FILE_PREFIX = "rank-"

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_JOB_VARIABLES = ("PMIX_NAMESPACE", "PMI_JOBID", "SLURM_JOB_ID")


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pid = os.getpid()
        self._started = time.time() - history.now()
        self._rank = launch_rank()
        size = _first_set(_SIZE_VARIABLES)
        self._size = int(size) if size.isdecimal() and int(size) > self._rank else None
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
        """Only if the program has it running."""
        mpi: Any = sys.modules.get("mpi4py.MPI")
        if hasattr(mpi, "Is_finalized") and mpi.Is_initialized() and not mpi.Is_finalized():
            self._rank, self._size = mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size()

    def finish(self) -> None:
        self.ask_mpi()
        self.write(finished=True)
        if self._settings.stats_summary and self._rank == 0 and self._is_the_rank():
            lines = summary.lines(self._document(finished=True))
            # The program may have closed or removed the stream.
            with contextlib.suppress(OSError, ValueError, AttributeError):
                sys.stderr.write("".join(f"mpicache[0]: {line}\n" for line in lines))

    def write(self, finished: bool) -> None:
        if self._folder is None or not self._is_the_rank():
            return
        text = json.dumps(self._document(finished)) + "\n"
        path = self._folder / f"{FILE_PREFIX}{self._rank:05}.json"
        draft = path.with_name(f".{path.name}.{self._pid}.{threading.get_ident()}")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(text)
            draft.replace(path)
        except (OSError, ValueError) as error:
            self._warn(error)
            with contextlib.suppress(OSError, ValueError):
                draft.unlink()

    def _is_the_rank(self) -> bool:
        """A worker that multiprocessing has spawned has the rank's environment, and imports its program."""
        workers = sys.modules.get("multiprocessing")
        return os.getpid() == self._pid and not (workers and workers.parent_process())

    def _document(self, finished: bool) -> dict[str, Any]:
        # This imports NumPy, which a program may want to set up first.
        from .figures import collect

        return {
            "format": FORMAT,
            "rank": self._rank,
            "size": self._size,
            "job": _first_set(_JOB_VARIABLES),
            "host": os.uname().nodename,
            "started": round(self._started, 6),
            "finished": finished,
            **collect(settle=finished),
            "duration": history.now(),
            "parameters": {parameter.name: parameter.show(self._settings) for parameter in PARAMETERS},
        }

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            cause = getattr(error, "strerror", None) or error
            log(WARNING, f"cannot write statistics to mpicache_stats_dir {self._settings.stats_dir!r}: {cause}")


def _first_set(variables: tuple[str, ...]) -> str:
    return next(filter(None, map(os.environ.get, variables)), "")
