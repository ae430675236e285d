"""The commands that write a trace in another form: convert and view."""

import argparse
import hashlib
import os
import uuid
from itertools import count

from ..model.errors import OptionError
from ..model.units import counted, format_duration, parse_duration
from ..view.document.cells import file_name
from ..view.document.output import say, tell
from . import FILE, argument, command


@command(
    "convert",
    "Write a trace, or a slice of it, as a clean export.",
    FILE,
    argument("output", metavar="OUT.json.gz", help="Where to write: .json.gz or .json."),
    argument("--start", metavar="TIME", help="Cut at this time on the timeline, such as 20ms."),
    argument("--end", metavar="TIME", help="Cut at this time on the timeline, such as 1.5s."),
)
def _convert(arguments: argparse.Namespace) -> None:
    from ..api.trace import open_trace
    from ..formats import check_writable

    start, end = (_time(text) for text in (arguments.start, arguments.end))
    if start is not None and end is not None and end <= start:
        raise OptionError(f"--end ({arguments.end}) must come after --start ({arguments.start}).")
    check_writable(arguments.output)
    trace = open_trace(arguments.file)
    if start is not None or end is not None:
        first, last = int(trace._events.start.min(initial=0)), int(trace._events.end.max(initial=0))
        start = first if start is None else start
        trace = trace.between(start, max(start, last + 1) if end is None else end)
        if not len(trace._events):
            raise OptionError(
                f"{arguments.file} has no event in that slice. Its timeline ends at {format_duration(last)}."
            )
    path = trace.save(arguments.output)
    tell(*trace._events.warnings, prefix="Warning: ")
    print(f"Wrote {counted(len(trace._events), 'event')} to {path}")


def _time(text: str | None) -> int | None:
    return None if text is None else 0 if text == "0" else parse_duration(text)


@command(
    "view",
    "Write a trace as one interactive HTML file, which needs no kernel or network.",
    FILE,
    argument(
        "-o",
        "--output",
        metavar="PAGE.html",
        help="Default: the trace's name with .html, in this folder. A number is added if it is taken.",
    ),
)
def _view(arguments: argparse.Namespace) -> None:
    from ..formats import check_writable, read
    from ..formats.files import storage
    from ..formats.registry import FORMATS
    from ..view.widget.page import save_page

    name = file_name(arguments.file.rstrip("/")).removesuffix(".gz")
    name = next((name.removesuffix(each.suffix) for each in FORMATS if name.endswith(each.suffix)), name)
    output = arguments.output or f"{name or 'trace'}.html"
    if not output.lower().endswith(".html"):
        raise OptionError(f"--output: {output!r} does not end in .html: give a name such as page.html.")
    check_writable(output if arguments.output else f"{uuid.uuid4().hex}.html")
    events = read(arguments.file)
    source = storage.locate(arguments.file)
    source = source if storage.is_url(source) else os.path.realpath(source)
    # Tells a later run that the page is its own, without naming the user's folders.
    mark = f"<!-- gpuprof view {hashlib.sha256(os.fsencode(source)).hexdigest()[:16]} -->\n".encode()
    if not arguments.output:
        output = _unclaimed(storage.expand(output, events.processes), mark)
    say(save_page(events, output, mark))


def _unclaimed(name: str, mark: bytes) -> str:
    """The first of p.html, p-2.html and so on that is free, or an earlier page of the same file."""
    names = (name if number == 1 else f"{name.removesuffix('.html')}-{number}.html" for number in count(1))
    return next(name for name in names if not os.path.lexists(name) or _ends_with(name, mark))


def _ends_with(path: str, mark: bytes) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        file.seek(max(os.path.getsize(path) - len(mark), 0))
        return file.read() == mark
