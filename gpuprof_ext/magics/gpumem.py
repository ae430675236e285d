"""%gpumem and %%gpumem."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand

from ..api.options import MEMORY, REPORTING, Option
from ..view.document.output import tell
from .arguments import Arguments, present, usage_errors
from .cells import Source
from .config import with_defaults

RELEASE = Option("release", "Clear Out[n], _ and the last traceback of GPU memory, and torch's cache.", False)

_ARGUMENTS = Arguments("gpumem", (*MEMORY, *REPORTING, RELEASE))
_HELP = """Show how much GPU memory is in use, and who holds it.

    %gpumem                        each GPU now, and the variables that hold its memory
    %gpumem --release              free what only IPython and torch's cache hold
    %%gpumem [OPTIONS]             the cell's start, peak and end
    %gpumem [OPTIONS] STATEMENT    the same for one statement

"""


@magics_class
class MemoryMagics(Magics):
    shell: InteractiveShell
    arguments = _ARGUMENTS

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def gpumem(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        __tracebackhide__ = True
        given, text = _ARGUMENTS.parse(self.shell, line, cell)
        if not text:
            return self._now(given)
        if text.isidentifier():
            tell(f"This measures the statement `{text}`. %gpumem alone shows what it holds.")
        source = Source(self.shell, text)
        with _Measured(self.shell, given):
            return source.run_code(local_ns)

    gpumem.__doc__ = _HELP + _ARGUMENTS.help()

    def around_cell(self, line: str) -> AbstractContextManager[Any]:
        return _Measured(self.shell, _ARGUMENTS.parse_cell(self.shell, line))

    def around_code(self, given: dict[str, Any], file: str, source: str) -> AbstractContextManager[Any]:
        return _Measured(self.shell, given)

    def _now(self, given: dict[str, Any]) -> None:
        from ..api.measurement import MemoryState, Release

        if flags := [option.flag for option in MEMORY if option.name in given]:
            raise UsageError(f"{flags[0]} needs code to measure: add a statement, or use %%gpumem.")
        _report(self.shell, given, Release(self.shell) if "release" in given else MemoryState(self.shell))


class _Measured:
    """Measures the code inside it, then reports."""

    def __init__(self, shell: InteractiveShell, given: dict[str, Any]) -> None:
        from ..api.measurement import measure_memory

        if "release" in given:
            raise UsageError("--release takes no code: write `%gpumem --release` on a line of its own.")
        self._shell = shell
        self._given = given
        with usage_errors():
            self._measurement = measure_memory(**with_defaults(shell, MEMORY, given))

    def __enter__(self) -> None:
        self._measurement.__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._measurement.__exit__(kind, error, traceback)
        _report(self._shell, self._given, self._measurement)
        if explanation := self._measurement.out_of_memory:
            _after_cell(self._shell, explanation.show)


def _report(shell: InteractiveShell, given: dict[str, Any], result: Any) -> None:
    present(shell, given, result, result.show)
    if "quiet" in given:
        tell(*result.warnings, prefix="Warning: ")


def _after_cell(shell: InteractiveShell, action: Callable[[], None]) -> None:
    """Run the action once the cell has ended and its traceback has been shown."""

    def once(result: Any) -> None:
        shell.events.unregister("post_run_cell", once)
        action()

    if shell.displayhook.exec_result:
        shell.events.register("post_run_cell", once)
    else:  # called from Python, outside any cell
        action()
