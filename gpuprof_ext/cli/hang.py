"""gpuprof hang"""

import argparse

from . import Commands, print_json


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "hang", help="Name the ranks that hold up a job, from flight-recorder dumps."
    )
    parser.add_argument(
        "folder", metavar="FOLDER", help="A folder, URL or pattern with a dump for each rank."
    )
    parser.add_argument("--json", action="store_true", help="Print the diagnosis as a JSON object.")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from ..api.jobs.dumps import diagnose_folder
    from ..view.document.text import as_text
    from ..view.reports.hangs import hang_page

    hang = diagnose_folder(arguments.folder)
    if arguments.json:
        print_json(hang)
    else:
        print(as_text(hang_page(hang)))
