"""`kvgate plan`: what a selection would cost, with no server started."""

import argparse
import json
import sys
from dataclasses import asdict

from kvgate.commands.collecting import add_selection_arguments, collect
from kvgate.core import one_line
from kvgate.reports.plan import render_plan
from kvgate.run.forecast import forecast


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    planned = forecast(collect(args, _progress))
    print(json.dumps({"version": 1} | asdict(planned)) if args.json else render_plan(planned))
    return 2 if any(cell.error for cell in planned.cells) else 0


def _progress(status: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{one_line(status)}\r", end="", file=sys.stderr)
