"""gpuprof findings"""

import argparse
import sys

from . import Commands, print_json


def register(commands: Commands) -> None:
    parser = commands.add_parser("findings", help="Say what to fix in a trace, costliest first.")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="Print a JSON list of objects.")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from ..analysis.findings import find
    from ..formats import read
    from ..model.events import GPU_KINDS
    from ..model.units import format_duration
    from ..view.document.cells import printable

    events = read(arguments.file)
    findings = find(events)
    for warning in events.warnings:
        print(f"gpuprof: warning: {printable(warning)}", file=sys.stderr)
    if arguments.json:
        print_json(findings)
        return
    blocks = []
    for finding in findings:
        cost = f", about {format_duration(finding.cost_ns)}" if finding.cost_ns else ""
        lines = finding.rule + cost, finding.message, finding.place, finding.advice
        blocks.append("\n  ".join(printable(line) for line in lines if line))
    nothing = (
        "No findings." if events.is_kind(*GPU_KINDS).any() else "No findings: the trace holds no GPU work."
    )
    print("\n\n".join(blocks) or nothing)
