"""`report`: the curves, samples and settings of one or more runs, as one HTML file."""

import argparse
from pathlib import Path
from typing import Any

from oxjax.console import printable
from oxjax.errors import UserError


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("report", help="the curves, samples and settings of runs, as one HTML file")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, finished or not; several are overlaid")
    text = "default: report.html, in the run's folder or, for several runs, in the current one"
    parser.add_argument("-o", "--output", metavar="FILE", help=text)
    parser.set_defaults(run=report)


def report(args: argparse.Namespace) -> None:
    from oxjax.reporting.report import FILE, write_page

    runs = list(dict.fromkeys(Path(run).expanduser() for run in args.runs))
    usual = runs[0] / FILE if len(runs) == 1 else Path(FILE)
    path = usual if args.output is None else Path(args.output).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():  # A slip must not cost a run its records.
        raise UserError(f"cannot write the page to {path}: give -o the name of a file that ends in .html")
    write_page(runs, path)
    print(printable(str(path)))
