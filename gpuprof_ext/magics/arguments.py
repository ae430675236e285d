"""A magic's line: flags from the option table, then perhaps a statement."""

import argparse
import difflib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from ..api.options import Option, add_flags, resolve
from ..model.errors import GpuprofError
from ..model.source.secrets import mask_credentials

_WORD = re.compile(r"""\s*((?:"[^"]*"|'[^']*'|[^\s"'])+)""")
_QUOTED = re.compile(r"""(["'])(.*?)\1""")
# So that "--duration 1.5 s" needs no quotes.
_SPACED_QUANTITY = re.compile(r"\s*([0-9.]+ +(?:[nuµm]?s|sec|min|[mh]|[kKMG]i?B|steps?))(?=\s|$)")

# What people try, from other tools.
_MEANT = {"--steps": "--iterations", "--time": "--duration", "--save": "--export", "--file": "--export"}


@contextmanager
def usage_errors() -> Iterator[None]:
    """IPython shows a UsageError as one sentence, without a traceback."""
    try:
        yield
    except GpuprofError as error:
        raise UsageError(str(error)) from None


def present(shell: InteractiveShell, given: Mapping[str, Any], result: Any, show: Callable[[], Any]) -> None:
    """Do as --output and --quiet ask."""
    if "output" in given:
        shell.user_ns[given["output"]] = result
    if not given.get("quiet"):
        show()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = mask_credentials(message)
        raise UsageError(f"{message}{'' if message.endswith('?') else '.'} {self.prog}? lists the options.")


class Arguments:
    """The flags of one magic."""

    def __init__(self, magic: str, options: Sequence[Option]) -> None:
        self.magic = magic
        self._options = {option.name: option for option in options}
        self._valued = {flag for option in options if option.parse for flag in (option.short, option.flag)}
        self._parser = _Parser(f"%{magic}", argparse.SUPPRESS, add_help=False, allow_abbrev=False)
        add_flags(self._parser, options)
        self.help = self._parser.format_help

    @usage_errors()
    def _parse(self, shell: InteractiveShell, line: str) -> tuple[dict[str, Any], str]:
        """The options that were given, checked but still as text, and the statement after them.

        ``$name`` and ``{name}`` are expanded in the flags' values, and never in the statement.
        """
        words, statement = self._split(line)
        # Each expansion copies the whole namespace.
        expanded = [shell.var_expand(word) if "$" in word or "{" in word else word for word in words]
        given = vars(self._parser.parse_args(expanded)) if words else {}
        resolve([self._options[name] for name in given], given)
        return given, "" if statement.startswith("#") else statement

    def parse_cell(self, shell: InteractiveShell, line: str) -> dict[str, Any]:
        given, statement = self._parse(shell, line)
        if statement:
            self._parser.error(f"{statement!r} is not an option: the cell's code goes on the lines below")
        return given

    def parse(self, shell: InteractiveShell, line: str, cell: str | None) -> tuple[dict[str, Any], str]:
        """For a line magic or a cell magic. A cell's code keeps its line numbers."""
        return self._parse(shell, line) if cell is None else (self.parse_cell(shell, line), f"\n{cell}")

    def code_of(self, line: str, cell: str | None = None) -> str:
        """What `parse` would give to run, found without expanding or checking anything."""
        with suppress(UsageError):
            return self._split(line)[1] if cell is None else cell
        return ""

    def _check_spelling(self, flag: str) -> None:
        known = [option.flag for option in self._options.values()]
        if flag in ("-h", "--help"):
            raise UsageError(f"{self._parser.prog} takes these.\n{self.help()}")
        if flag.startswith("--") and flag not in known:
            for meant in difflib.get_close_matches(_MEANT.get(flag, flag), known, n=1, cutoff=0.7):
                self._parser.error(f"unrecognized arguments: {flag}. Did you mean {meant}?")

    def _split(self, line: str) -> tuple[list[str], str]:
        words: list[str] = []
        position = 0
        while (flag := _WORD.match(line, position)) and flag[1].startswith("-"):
            position = flag.end()
            if flag[1] == "--":
                break
            self._check_spelling(flag[1].partition("=")[0])
            words.append(flag[1])
            value = _SPACED_QUANTITY.match(line, position) or _WORD.match(line, position)
            if value and flag[1] in self._valued:
                position = value.end()
                words.append(value[1])
        # Not shlex, which would eat the backslashes of a Windows path.
        return [_QUOTED.sub(r"\2", word) for word in words], line[position:].strip()
