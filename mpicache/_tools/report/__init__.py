"""Summarize the statistics files of a job, in the terminal and as a web page."""

import argparse
from pathlib import Path

from ..._diagnostics.wording import printable
from . import job, page, sections, terminal
from .load import ReportError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="FILE-OR-FOLDER", help="the job's mpicache_stats_dir, or files from it"
    )
    parser.add_argument("--html", type=Path, metavar="PAGE", help="also write one self-contained page, with charts")


def run(arguments: argparse.Namespace) -> int:
    report = sections.build(job.find(arguments.paths))
    if arguments.html:
        if arguments.html.suffix.lower() == ".json":
            raise ReportError(f"--html names the page to write, which would replace {arguments.html}")
        try:
            arguments.html.write_text(page.render(report), encoding="utf-8")
        except OSError as error:
            raise ReportError(f"cannot write {arguments.html}: {error.strerror}") from None
    for line in terminal.lines(report):
        print(printable(line))
    return 0
