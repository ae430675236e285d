"""gpuprof summary"""

import argparse

from . import Commands, print_json


def register(commands: Commands) -> None:
    parser = commands.add_parser("summary", help="Show what the GPU did in a trace.")
    parser.add_argument("file", metavar="FILE", help="A trace, as a path or URL.")
    parser.add_argument("--json", action="store_true", help="Print the summary as a JSON object.")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from ..api.trace import load

    trace = load(arguments.file)
    if arguments.json:
        print_json(trace.summary())
    else:
        from ..view.reports.trace import text_report

        print(text_report(trace._events))
