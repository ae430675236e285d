"""gpuprof compare"""

import argparse
import re
import sys
from dataclasses import asdict

from ..model.errors import GpuprofError
from . import Commands, print_json


def register(commands: Commands) -> None:
    parser = commands.add_parser("compare", help="Show what changed between two traces.")
    parser.add_argument("before", metavar="BEFORE")
    parser.add_argument("after", metavar="AFTER")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument(
        "--fail-above",
        type=_percentage,
        metavar="PERCENT",
        help="Exit with status 1 if the time grew by more than this, such as 5%%, and beyond noise; "
        "and with 2 if the traces cannot show that.",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from ..analysis.compare.changes import regression
    from ..api.comparison import compare

    found, limit = compare(arguments.before, arguments.after), arguments.fail_above
    if arguments.json:
        print_json(asdict(found))
    else:
        print(found)
    if limit is None:
        return 0
    if found.inconclusive:
        raise GpuprofError(" ".join(["--fail-above cannot judge these traces.", *found.inconclusive]))
    # A trace that recorded nothing must not pass as a fast one.
    for path, busy_ns in ((arguments.before, found.busy_ns.before), (arguments.after, found.busy_ns.after)):
        if not busy_ns:
            raise GpuprofError(f"{path} holds no GPU work, so --fail-above cannot judge it: record it again.")
    if not (grown := regression(found, limit / 100)):
        return 0
    print(f"gpuprof: {grown[0]} grew by {grown[1]:.1%}, which is above {limit:g}%.", file=sys.stderr)
    return 1


def _percentage(text: str) -> float:
    # A bare 0.05 could mean 5% or 0.05%.
    if not (match := re.fullmatch(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*%\s*", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage: give one with its sign, such as 5%.")
    return float(match[1])
