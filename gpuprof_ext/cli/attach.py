"""gpuprof attach"""

import argparse
import sys
from typing import TYPE_CHECKING

from ..api.options import MEMORY, QUIET, RECORDING, add_flags, chosen, resolve
from ..model.errors import OptionError
from ..remote.attach import flags
from . import Commands, print_json

if TYPE_CHECKING:
    from ..remote.attach.on_demand import OnDemand

_OPTIONS = (*RECORDING, *MEMORY)


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "attach",
        help="Take a window from running processes that listen.",
        description=f"A window lasts {flags.DEFAULT_DURATION} unless --duration or --iterations is given. "
        "--timeout is also how long a process may take to answer, or to take its steps.",
    )
    add_flags(parser, (*flags.TARGETS, *_OPTIONS, *flags.DYNO, QUIET))
    parser.add_argument(
        "--json", action="store_true", help="With --flight-recorder: print as `gpuprof hang`."
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from ..api.jobs.reducing import connected_ray
    from ..api.recording import export_target
    from ..remote.attach.on_demand import OnDemand
    from ..remote.saving import default_name, deliver

    given = vars(arguments)
    options = chosen(_OPTIONS, given) | flags.in_our_spelling(given)
    resolve(_OPTIONS, options)
    if arguments.json and "flight_recorder" not in given:
        raise OptionError("--json goes with --flight-recorder. For a window, use `gpuprof summary --json`.")
    request = OnDemand(given, options)
    if "ray" in given:
        connected_ray(may_connect=True)
    if "flight_recorder" in given:
        _dump(request, options.get("export") or default_name("-dumps"), arguments.json)
        return 0
    path = str(export_target({"export": options.get("export") or default_name()}))
    traces, unsaved = deliver(request.window(), path, sys.stdout, "quiet" in given)
    _say_who(request)
    return 0 if traces and not unsaved else 2


def _dump(request: "OnDemand", folder: str, as_json: bool) -> None:
    from ..view.document.text import as_text
    from ..view.reports.hangs import hang_page

    hang = request.flight_recorders(folder)
    if as_json:
        print_json(hang)
    else:
        print(as_text(hang_page(hang)), flush=True)
    _say_who(request, f"The dumps' folder is {folder}")


def _say_who(request: "OnDemand", *more: str) -> None:
    from ..view.document.cells import printable

    sys.stdout.flush()
    for sentence in (*request.report(), *more):
        print(printable(sentence), file=sys.stderr)
