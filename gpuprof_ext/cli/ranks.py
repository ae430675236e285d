"""gpuprof ranks"""

import argparse
from dataclasses import asdict

from ..model.errors import OptionError
from . import Commands, print_json


def register(commands: Commands) -> None:
    parser = commands.add_parser("ranks", help="Compare the ranks of a job, and find its stragglers.")
    parser.add_argument(
        "folder", metavar="FOLDER", help="A folder, URL or pattern with a trace for each rank."
    )
    parser.add_argument("--json", action="store_true", help="Print every rank's values as a JSON object.")
    parser.add_argument(
        "--engine", choices=("local", "ray"), default="local", help="Where the files are read."
    )
    parser.add_argument("--export", metavar="FILE", help="Save some ranks' timelines side by side.")
    parser.add_argument(
        "--timeline",
        type=int,
        nargs="+",
        default=[],
        metavar="RANK",
        help="The ranks for --export. Default: the worst straggler and the rank that waits most.",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from ..api.job import Job
    from ..api.jobs.reducing import connected_ray
    from ..api.recording import export_target

    if not (export := export_target(vars(arguments))) and arguments.timeline:
        raise OptionError("--timeline needs --export, with a name that ends in .html or .json.gz.")
    if arguments.engine == "ray":
        connected_ray(may_connect=True)
    job = Job(arguments.folder, arguments.engine)
    if arguments.json:
        late = job.stragglers()
        print_json(asdict(job._ranks) | {"stragglers": [row.rank for row in late], "straggling": list(late)})
    else:
        job.show()
    if export:
        job.timeline(*arguments.timeline).save(export)
