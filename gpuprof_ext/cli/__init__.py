"""The gpuprof command. Each module here adds its subcommands with `command`."""

import argparse
import errno
import io
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from ..model.errors import GpuprofError
from ..model.version import VERSION
from ..view.document.output import tell

_Adder = Callable[[argparse.ArgumentParser], object]
_Run = Callable[[argparse.Namespace], int | None]
_commands: dict[str, tuple[_Run, Sequence[_Adder], dict[str, str]]] = {}


def argument(*names: str, **settings: Any) -> _Adder:
    return lambda parser: parser.add_argument(*names, **settings)


def switch(flag: str, help: str) -> _Adder:
    return argument(flag, action="store_true", help=help)


FILE = argument("file", metavar="FILE", help="A trace, as a path or URL.")


def command(name: str, help: str, *arguments: _Adder, **settings: str) -> Callable[[_Run], None]:
    """Makes a subcommand of a function, which may return an exit status."""

    def add(run: _Run) -> None:
        _commands[name] = run, arguments, {"help": help, "description": help, **settings}

    return add


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpuprof", description="Record, read and compare GPU traces.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands: Any = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(__path__):
        import_module(f".{module.name}", __name__)
    for name, (run, arguments, settings) in sorted(_commands.items()):
        subparser = commands.add_parser(name, **settings)
        subparser.set_defaults(run=run)
        for add in arguments:
            add(subparser)
    return parser


def print_json(value: Any) -> None:
    """What ``--json`` prints: one value. Dataclasses become objects."""
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def _is_closed_pipe(error: OSError) -> bool:
    as_windows_says = sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or as_windows_says


def main(argv: Sequence[str] | None = None) -> int:
    # Windows gives files and pipes a code page, which lacks characters of reports and is wrong for JSON.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        status = arguments.run(arguments) or 0
        sys.stdout.flush()
        return status
    except OSError as error:
        if not _is_closed_pipe(error):
            raise
        # The reader, such as head, has had enough. Python would otherwise try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except GpuprofError as error:
        tell(f"gpuprof: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
