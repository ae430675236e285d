"""gpuprof view: write a trace as one interactive HTML file."""

import argparse

from ..model.errors import OptionError
from . import Commands


def register(commands: Commands) -> None:
    summary = "Write a trace as one interactive HTML file, which needs no kernel or network."
    parser = commands.add_parser("view", help=summary, description=summary)
    parser.add_argument("file", metavar="FILE", help="A trace file, as a path or URL.")
    parser.add_argument(
        "-o", "--output", metavar="PAGE.html", help="Default: the trace's name with .html, in this folder."
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from ..formats import check_writable, read
    from ..view.cells import file_name, printable
    from ..view.page import save_page

    name = file_name(arguments.file).removesuffix(".gz").removesuffix(".json")
    output = arguments.output or f"{name or 'trace'}.html"
    if not output.lower().endswith(".html"):
        raise OptionError(f"--output: {output!r} does not end in .html: give a name such as page.html.")
    check_writable(output)
    print(printable(save_page(read(arguments.file), output)))
