"""``mpicache`` and ``python -m mpicache``."""

import argparse
import io
import os
import sys

from .. import __version__
from .._errors import Error
from . import run


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    try:
        # All that follows the script is the script's, which argparse cannot be told.
        if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
            return run.main(words[1:])
        # Paths and values from files may have letters that the locale lacks.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        arguments = _parser().parse_args(words)
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except Error as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader, such as head, has what it wanted. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status


def _parser() -> argparse.ArgumentParser:
    # These import NumPy, which must be left to the program of `run`.
    from . import bench, info, report, selftest, tune

    parser = argparse.ArgumentParser(prog="mpicache", description="GPU arrays for mpi4py, on any MPI build.")
    parser.add_argument("--version", action="version", version=f"mpicache {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help=run.__doc__, description=run.__doc__, usage=run.USAGE)
    for name, tool in (("info", info), ("selftest", selftest), ("bench", bench), ("tune", tune), ("report", report)):
        command = commands.add_parser(name, help=tool.__doc__, description=tool.__doc__, allow_abbrev=False)
        tool.add_arguments(command)
        command.set_defaults(run=tool.run)
    return parser
