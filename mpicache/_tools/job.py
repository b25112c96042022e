"""What the tools that run on every rank have in common."""

import contextlib
import sys
import traceback
from collections.abc import Iterator

from mpi4py import MPI

from .._errors import Error, ParameterError
from . import machine

_world = MPI.COMM_WORLD


def say(line: object) -> None:
    if _world.rank == 0:
        print(line, flush=True)


def first_problem(mine: str | None) -> str | None:
    """Collective. The problem of the lowest rank that has one."""
    return next(filter(None, _world.allgather(mine)), None)


def check(problem: str | None, kind: type[Error]) -> None:
    """Collective. All ranks raise if one has a problem."""
    if first := first_problem(problem):
        raise kind(first)


def why_no_gpu() -> str | None:
    """Collective. Why some rank cannot use a GPU, or None if all can."""
    return first_problem(machine.gpus()[1])


@contextlib.contextmanager
def ending_on_failure(sizes_option: str, common: type[Error]) -> Iterator[None]:
    """Abort the job on an error, but for ParameterError and `common`, which all ranks raise together."""
    try:
        yield
    except (ParameterError, common):
        raise
    except MemoryError as error:
        print(f"The arrays do not fit, so lower {sizes_option}: {error}", file=sys.stderr, flush=True)
        _world.Abort(1)
    except Exception:
        # The other ranks are in a collective that this one will never join.
        traceback.print_exc()
        _world.Abort(1)
