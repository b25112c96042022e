"""Run seeded programs on plain mpi4py and on mpicache, and compare what they see. Not under mpiexec."""

import argparse
import shlex
import sys
import textwrap
from pathlib import Path

from . import compare, generator, job
from .program import GROUPS


def _seeds(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def _names(known):
    def names(text):
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}")
        return text.split(",")

    return names


def _setting(text):
    name, value = text.split("=", 1)
    return name, value


def _parser():
    parser = argparse.ArgumentParser(
        prog="python -m tests.differential",
        description=__doc__,
        epilog="groups of steps:\n" + "\n".join(f"  {name:24}{text}" for name, text in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("seeds", nargs="+", type=_seeds, help="such as 7 or 1-100")
    add("--ranks", type=int, choices=range(1, 7), help="default: 2 to 4, by the seed")
    add("--length", type=int, default=200, help="draws from the grammar; lower it to cut a program short (default 200)")
    add("--memory", type=_names(compare.MEMORIES), default=compare.MEMORIES, help="some of host,gpu,mixed")
    add("--off", type=_names(GROUPS), action="extend", default=[], metavar="GROUP,...", help="leave these steps out")
    add("--traffic", type=float, default=1, metavar="FACTOR", help="draw steps of competing messages this much more")
    add("--set", type=_setting, action="append", default=[], metavar="NAME=VALUE", help="a parameter of mpicache's")
    add("--tree", type=Path, default=job.ROOT, help="the checkout to test (default: this one)")
    add("--limit", type=float, default=20, help="seconds without progress that count as a hang (default 20)")
    add("--print", action="store_true", help="print the programs, and run nothing")
    return parser


def _replay(options, program, memory):
    words = [program.seed, "--ranks", program.ranks, "--length", options.length]
    words += ["--memory", memory] * (memory != "plain") + ["--off", ",".join(options.off)] * bool(options.off)
    words += ["--traffic", options.traffic] * (options.traffic != 1)
    words += [f"--set={name}={value}" for name, value in options.set]
    words += ["--tree", options.tree] * (options.tree != job.ROOT)
    return f"python -m tests.differential {shlex.join(map(str, words))}"


def main(arguments=None):
    options = _parser().parse_args(arguments)
    left_out = generator.left_out(job.library())
    for group, reason in left_out.items():
        print(f"# Left out for {job.library()[0]}: {GROUPS[group]}, as {reason}.")
    seeds, failed = [seed for each in options.seeds for seed in each], []
    for seed in seeds:
        program = generator.generate(seed, options.ranks, options.length, [*options.off, *left_out], options.traffic)
        program.parameters.update(options.set)
        if options.print:
            print(program)
            continue
        for failure in compare.check(program, options.memory, tree=options.tree, limit=options.limit):
            failed.append(seed)
            print(f"seed {seed}, {failure.memory}: {failure.summary}")
            print(textwrap.indent(f"{failure.details}\nParameters: {program.parameters}", "    "))
            print(f"    Replay, or add --print: {_replay(options, program, failure.memory)}", flush=True)
        if seed not in failed:
            print(f"seed {seed}: {len(program.steps)} steps on {program.ranks} ranks agree", flush=True)
    if not options.print:
        print(f"{len(set(failed))} of {len(seeds)} seeds failed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
