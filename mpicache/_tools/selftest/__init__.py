"""Check every transport that this layout allows against NumPy, and measure the GPUs' links. Run it under mpirun."""

import argparse
import importlib

from ..._runtime.log import launch_rank
from .. import options
from .report import Report
from .results import SelftestError
from .watchdog import Watchdog


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=options.positive(float),
        default=30,
        metavar="SECONDS",
        help="a call that takes this long is stuck (default: %(default)s)",
    )
    parser.add_argument("--all-links", action="store_true", help="measure and list every pair of GPUs, however many")


def run(arguments: argparse.Namespace) -> int:
    report = Report(arguments.all_links)
    with Watchdog(arguments.timeout) as watchdog:
        watchdog.set_reporting(launch_rank() == 0)
        watchdog.expect(report.if_cut_short(None))
        watchdog.step("starting MPI", is_start_up=True)
        try:
            importlib.import_module("mpi4py.MPI")
        except (ImportError, RuntimeError) as error:
            raise SelftestError(f"MPI cannot be started: {error}") from error
        from .session import selftest

        return selftest(watchdog, report)
