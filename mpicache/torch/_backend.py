"""Registering the back end with torch.distributed. Nothing here starts MPI until a group is made."""

import functools
import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from .._errors import Error
from .._runtime.log import is_launched

NAME = "mpicache"


@functools.cache
def register() -> None:
    """Also the entry point that PyTorch 2.14 and later call when a program names the back end."""
    dist.Backend.register_backend(NAME, _new_group, extended_api=True, devices=["cpu", "cuda"])
    # The public function refuses a scheme that has a handler.
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    handlers["env"] = functools.partial(_by_environment, handlers["env"])


def rendezvous(url: str, timeout: timedelta = dist.default_pg_timeout, **_: Any) -> Iterator[tuple[Any, int, int]]:
    """A rendezvous handler that asks MPI. A rank in the URL is passed on, for the back end to check."""
    given = {name: values[0] for name, values in parse_qs(urlparse(url).query).items()}
    size = given.get("world_size") or os.environ.get("WORLD_SIZE")
    job = _job_of(int(size)) if size else _load("_job")
    job.meet(range(job.WORLD.size), timeout, "init_process_group")
    yield _load("_store").shared_by(job.WORLD), int(given.get("rank", job.WORLD.rank)), job.WORLD.size


def _by_environment(theirs: Callable[..., Any], url: str, **keywords: Any) -> Any:
    """MPI answers only where PyTorch would raise for want of a variable, as the back end may be another one."""
    given = parse_qs(urlparse(url).query)
    wanted = ["MASTER_ADDR", "MASTER_PORT", *(name.upper() for name in ("rank", "world_size") if name not in given)]
    return (theirs if all(map(os.environ.get, wanted)) else rendezvous)(url, **keywords)


def _new_group(options: Any, _: object) -> Any:
    members = options.global_ranks_in_group
    rank, size = (dist.get_rank(), dist.get_world_size()) if members else (options.group_rank, options.group_size)
    comm = _job_of(size).communicator(members or range(size), rank, options.timeout, options.group_id)
    return _load("_group").Group(options.store, comm, options.timeout)


def _job_of(size: int) -> Any:
    """The module of the MPI job, if that has `size` ranks."""
    # Under torchrun, starting MPI would make each process a job of its own, if it worked at all.
    job = None if size > 1 and dist.is_torchelastic_launched() and not is_launched() else _load("_job")
    if job is None or job.WORLD.size != size:
        found = f"the MPI job has {job.WORLD.size}" if job else "torchrun starts no MPI job"
        raise Error(
            f"the mpicache back end needs an MPI job of {size} ranks, and {found}. "
            f"Launch it as: mpirun -n {size} mpicache run --torch {_program()}"
            + ("\nThe script must not start ranks of its own." if multiprocessing.parent_process() else "")
        )
    return job


def _program() -> str:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return " ".join([f"-m {spec.name}" if spec else sys.argv[0], *sys.argv[1:]])


def _load(name: str) -> Any:
    """Import a module of this package, and so start MPI."""
    # First by itself: under `mpicache run` this import goes on to import ours, which must not be half done.
    importlib.import_module("mpi4py.MPI")
    return importlib.import_module(f".{name}", __package__)
