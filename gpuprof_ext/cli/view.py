"""gpuprof view: write a trace as one interactive HTML file."""

import argparse
import hashlib
import os
import uuid
from itertools import count

from ..model.errors import OptionError
from . import Commands


def register(commands: Commands) -> None:
    summary = "Write a trace as one interactive HTML file, which needs no kernel or network."
    parser = commands.add_parser("view", help=summary, description=summary)
    parser.add_argument("file", metavar="FILE", help="A trace file, as a path or URL.")
    parser.add_argument(
        "-o",
        "--output",
        metavar="PAGE.html",
        help="Default: the trace's name with .html, in this folder. A number is added if it is taken.",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from ..formats import check_writable, read
    from ..formats.files import storage
    from ..view.document.cells import file_name, printable
    from ..view.widget.page import save_page

    name = file_name(arguments.file).removesuffix(".gz").removesuffix(".json")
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
    print(printable(save_page(events, output, mark)))


def _unclaimed(name: str, mark: bytes) -> str:
    """The first of p.html, p-2.html and so on that is free, or an earlier page of the same file."""
    names = (name if number == 1 else f"{name.removesuffix('.html')}-{number}.html" for number in count(1))
    return next(name for name in names if not os.path.lexists(name) or _ends_with(name, mark))


def _ends_with(path: str, mark: bytes) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            file.seek(-len(mark), os.SEEK_END)
            return file.read() == mark
    except OSError:
        return False
