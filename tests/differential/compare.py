"""Runs a program on plain mpi4py and on mpicache, and says how the runs differ."""

import itertools
import textwrap
from typing import NamedTuple

from . import job

MEMORIES = ("host", "gpu", "mixed")


class Failure(NamedTuple):
    memory: str
    """With plain, the fault is the MPI library's or the generator's, and nothing was compared."""
    summary: str
    details: str


def check(program, memories=MEMORIES, **options):
    """Yields a failure for each run that has one. The options are those of `job.run`."""
    plain = job.run(program, "plain", **options)
    if problem := _breakdown(program, plain):
        yield Failure("plain", f"THE PLAIN RUN FAILED, so nothing was compared: {problem[0]}", problem[1])
        return
    for memory in memories:
        result = job.run(program, memory, **options)
        if problems := list(filter(None, [_difference(program, plain, result), _breakdown(program, result)])):
            summaries, details = zip(*problems, strict=True)
            yield Failure(memory, "; then ".join(summaries), "\n".join(details))


def _difference(program, plain, result):
    """The first step in which a rank saw something else."""
    wrong = sorted(
        (step, rank) for rank, seen in enumerate(result.seen) for step in seen if seen[step] != plain.seen[rank][step]
    )
    if not wrong:
        return None
    step, rank = wrong[0]
    lines = [program.show_step(step)]
    for wanted, got in itertools.zip_longest(plain.seen[rank][step], result.seen[rank][step], fillvalue="nothing"):
        if wanted != got:
            lines += [f"rank {rank} on mpi4py:   {wanted}", f"rank {rank} on mpicache: {got}"]
    later = sorted({each for each, _ in wrong} - {step})
    return f"rank {rank} differs in step {step}", "\n".join(lines + [f"Later steps differ too: {later}"] * bool(later))


def _breakdown(program, result):
    """How a job failed to run all its steps and exit."""
    stopped = {}
    for number, step in enumerate(program.steps):
        for rank in step.source:
            if number not in result.seen[rank]:
                stopped.setdefault(rank, number)
    if not (stopped or result.hung or result.status):
        return None
    where = f"in step {min(stopped.values())}" if stopped else "at exit"
    shown = sorted(set(stopped.values()))
    if result.errors:
        rank = min(result.errors, key=stopped.get)
        summary = f"rank {rank} raised in step {stopped[rank]}: {result.errors[rank].splitlines()[-1]}"
        shown = [stopped[rank]]
    elif result.hung:
        summary = f"it hung {where}"
    else:
        summary = f"it ended {where} with status {result.status}"
    lines = [program.show_step(number) for number in shown]
    for rank, stack in enumerate(result.stacks):
        lines.append(f"rank {rank} " + (f"was in step {stopped[rank]}" if rank in stopped else "finished its steps"))
        if text := result.errors.get(rank, stack).strip():
            lines.append(textwrap.indent(text, "    "))
    if output := result.output.strip():
        lines += ["The job's output begins:", textwrap.indent(output[:2000], "    ")]
    return summary, "\n".join(lines)
