"""The ``mpicache`` logger. Lines carry the rank."""

import logging
import os
import sys
import weakref

from .shutdown import Step, at_exit

DEBUG, INFO, WARNING, ERROR = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR
logger = logging.getLogger("mpicache")

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")


def is_launched() -> bool:
    return any(name in os.environ for name in _RANK_VARIABLES)


def launch_rank() -> int:
    """This process's rank as the launcher gave it, which is known before MPI starts."""
    for name in _RANK_VARIABLES:
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return 0


def set_verbosity(level: int) -> None:
    """Apply ``mpicache_verbose``. At 0 the program's own logging set-up decides what shows."""
    if level and not sys.is_finalizing():
        logger.setLevel(logging.INFO if level == 1 else logging.DEBUG)
        if not logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.addFilter(_has_no_other_handler)
            logger.addHandler(handler)


def _has_no_other_handler(_: logging.LogRecord) -> bool:
    """Programs set logging up after their imports, and would then get each line twice."""
    return len(logger.handlers) == 1 and not (logger.propagate and logging.root.handlers)


def is_logged(level: int) -> bool:
    try:
        return logger.isEnabledFor(level)
    except ReferenceError:
        return False


def log(level: int, message: str) -> None:
    if is_logged(level):
        rank = launch_rank()
        logger.log(level, "mpicache[%d]: %s", rank, message, extra={"mpi_rank": rank})


def _let_go() -> None:
    """This module outlives Python's shutdown. Through logging it would keep the program's filters and formatters alive,
    and so its globals, whose finalizers would never run and whose files would never be flushed."""
    globals().update(logging=weakref.proxy(logging), logger=weakref.proxy(logger))


at_exit(Step.LOG, _let_go)
