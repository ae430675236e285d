"""gpuprof convert"""

import argparse
import sys

from ..model.errors import OptionError
from ..model.units import counted, format_duration, parse_duration
from . import Commands


def register(commands: Commands) -> None:
    parser = commands.add_parser("convert", help="Write a trace, or a slice of it, as a clean export.")
    parser.add_argument("file", metavar="FILE", help="A trace, as a path or URL.")
    parser.add_argument("output", metavar="OUT.json.gz", help="Where to write: .json.gz or .json.")
    parser.add_argument("--start", metavar="TIME", help="Cut at this time on the timeline, such as 20ms.")
    parser.add_argument("--end", metavar="TIME", help="Cut at this time on the timeline, such as 1.5s.")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from ..api.trace import load
    from ..formats import check_writable
    from ..view.document.cells import printable

    start, end = (_time(text) for text in (arguments.start, arguments.end))
    if start is not None and end is not None and end <= start:
        raise OptionError(f"--end ({arguments.end}) must come after --start ({arguments.start}).")
    check_writable(arguments.output)
    trace = load(arguments.file)
    if start is not None or end is not None:
        first, last = int(trace._events.start.min(initial=0)), int(trace._events.end.max(initial=0))
        start = first if start is None else start
        trace = trace.between(start, max(start, last + 1) if end is None else end)
        if not len(trace._events):
            raise OptionError(
                f"{arguments.file} has no event in that slice. Its timeline ends at {format_duration(last)}."
            )
    path = trace.save(arguments.output)
    for warning in trace._events.warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    print(f"Wrote {counted(len(trace._events), 'event')} to {path}")


def _time(text: str | None) -> int | None:
    return None if text is None else 0 if text == "0" else parse_duration(text)
