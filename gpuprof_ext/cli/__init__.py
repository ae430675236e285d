"""The gpuprof command. Each module here adds its subcommands through ``register(commands)``."""

import argparse
import errno
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

from ..model.errors import GpuprofError
from ..model.version import VERSION

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = Any


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpuprof", description="Record, read and compare GPU traces.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(__path__):
        import_module(f".{module.name}", __name__).register(commands)
    return parser


def print_json(value: Any) -> None:
    """What ``--json`` prints: one value. Dataclasses become objects."""
    import orjson

    print(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_NON_STR_KEYS).decode())


def _allow_any_text() -> None:
    """Windows gives files and pipes a code page, which lacks characters of reports and is wrong for JSON."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")


def _is_closed_pipe(error: OSError) -> bool:
    as_windows_says = sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or as_windows_says


def main(argv: Sequence[str] | None = None) -> int:
    """Run the chosen command's ``run(arguments)``, which may return an exit status."""
    _allow_any_text()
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
        from ..view.document.cells import printable

        print(printable(f"gpuprof: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
