"""gpuprof run"""

import argparse
import sys
from typing import Any

from ..api.options import MEMORY, QUIET, RECORDING, add_flags, chosen
from ..model.errors import GpuprofError, OptionError
from . import Commands

_OPTIONS = (*RECORDING, *MEMORY)


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "run",
        help="Run a command, and trace each of its processes that uses the GPU.",
        usage="gpuprof run [OPTIONS] -- COMMAND",
    )
    add_flags(parser, (*_OPTIONS, QUIET))
    parser.add_argument("--listen", action="store_true", help="Trace nothing until `gpuprof attach` asks.")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="What to run.")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    options = chosen(_OPTIONS, vars(arguments))
    if not command:
        raise OptionError("Give a command, as in `gpuprof run -- python train.py`.")
    if sys.platform != "linux":
        raise GpuprofError("Tracing needs Linux, though saved traces open anywhere.")
    if arguments.listen and options:
        raise OptionError("--listen takes no other option: give those to `gpuprof attach`.")
    try:
        return _listen(command) if arguments.listen else _trace(command, options, "quiet" in arguments)
    except (FileNotFoundError, PermissionError) as error:
        print(f"gpuprof: cannot run {command[0]!r}: {error.strerror}.", file=sys.stderr)
        # As a shell does.
        return 127 if isinstance(error, FileNotFoundError) else 126


def _listen(command: list[str]) -> int:
    from ..remote.attach.sockets import private_folder
    from ..remote.spawn import children, launch

    private_folder()
    launch.become(command, children.listening_environment())


def _trace(command: list[str], options: dict[str, Any], quiet: bool) -> int:
    from ..remote.spawn import launch

    held_before = launch.hold_signals()

    from ..api.recording import export_target
    from ..capture import guard
    from ..capture.settings import Refusal
    from ..remote.saving import default_name, deliver
    from ..remote.spawn.children import Children

    children = Children(options)
    path = str(export_target({"export": options.get("export") or default_name()}))
    try:
        guard.give_way_to_other_tools()
        guard.require_gpu()
    except Refusal as refusal:
        print(f"gpuprof: Not traced: {refusal}.", file=sys.stderr)
        status = launch.run_to_its_end(command, held_before)
    else:
        children.start()
        try:
            status = launch.run_to_its_end(command, held_before)
        except OSError:
            children.stop()
            raise
        # Standard output is the command's alone.
        traces, unsaved = deliver(children.results(), path, sys.stderr, quiet)
        if not traces:
            print("gpuprof: no GPU work was recorded in any process of the command.", file=sys.stderr)
        status = status or (2 if unsaved else 0)
    if status < 0:
        sys.stderr.flush()
        launch.die_of(-status)
    return status if status >= 0 else 128 - status
