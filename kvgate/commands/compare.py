"""`kvgate compare`: a verdict from two files of scores."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from kvgate.analysis.compare import compare_files
from kvgate.analysis.readers.score_files import read_scores
from kvgate.analysis.readers.scores import Choice
from kvgate.core import InputError
from kvgate.reports.comparison import as_json, as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "reference",
        type=Path,
        metavar="REFERENCE",
        help="JSON Lines, CSV, lm-evaluation-harness samples or kvgate's results.json",
    )
    add("candidate", type=Path, metavar="CANDIDATE", help="the same items, after the change")
    add("--margin", type=float, default=0.05, help="the loss to rule out (default: %(default)s)")
    add("--allow-unpaired", action="store_true", help="pass though many rows have no partner")
    add("--json", action="store_true", help="print JSON instead of tables")
    add = parser.add_argument_group("when a file holds several sets of scores").add_argument
    add("--metric", metavar="NAME", help="the field that holds the score, such as acc_norm")
    add("--filter", metavar="NAME", help="the lm-evaluation-harness filter, such as strict-match")
    add("--arm", metavar="ARM", help="the arm to take from the candidate's results.json")
    add("--ref-arm", metavar="ARM", help="the arm to take from the reference's (default: --arm)")
    add("--gate", metavar="NAME", help="the gate to take from a results.json")
    add("--cell", metavar="NAME", help="one cell of that gate (default: all, pooled)")


def run(args: argparse.Namespace) -> int:
    if not 0 < args.margin < 1:
        raise InputError(
            f"--margin {args.margin:g} is not between 0 and 1. Write a fraction: 5 points is 0.05."
        )
    choice = Choice(args.metric, args.filter, args.gate, args.cell, args.arm)
    reference = read_scores(
        args.reference,
        replace(choice, arm=args.ref_arm or args.arm, other_arm=args.arm, arm_flag="--ref-arm"),
    )
    candidate = read_scores(args.candidate, choice)
    used = {*reference.chosen, *candidate.chosen, *(["ref_arm"] * ("arm" in reference.chosen))}
    for option in ("metric", "filter", "gate", "cell", "arm", "ref_arm"):
        if getattr(args, option) and option not in used:
            flag = option.replace("_", "-")
            raise InputError(f"--{flag} selects nothing in these files. Leave it out.")
    found = compare_files(reference, candidate, args.margin, allow_unpaired=args.allow_unpaired)
    print(json.dumps(as_json(found), indent=1) if args.json else as_text(found))
    return found.verdict.exit_code
