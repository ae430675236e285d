"""%gpumem and %%gpumem."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from ..api.options import MEMORY, REPORTING, Option
from ..view.document.output import tell
from .arguments import Arguments, present, usage_errors
from .base import Magic
from .cells import Cell
from .config import with_defaults

RELEASE = Option("release", "Clear Out[n], _ and the last traceback of GPU memory, and torch's cache.", False)

_HELP = """Show how much GPU memory is in use, and who holds it.

    %gpumem                        each GPU now, and the variables that hold its memory
    %gpumem --release              free what only IPython and torch's cache hold
    %%gpumem [OPTIONS]             the cell's start, peak and end
    %gpumem [OPTIONS] STATEMENT    the same for one statement

"""


class GpuMem(Magic):
    arguments = Arguments("gpumem", (*MEMORY, *REPORTING, RELEASE))
    about = _HELP

    def without_code(self, given: dict[str, Any]) -> None:
        from ..api.measurement import MemoryState, Release

        if flags := [option.flag for option in MEMORY if option.name in given]:
            raise UsageError(f"{flags[0]} needs code to measure: add a statement, or use %%gpumem.")
        self._report(given, Release(self.shell) if "release" in given else MemoryState(self.shell))

    @contextmanager
    def around_code(self, given: dict[str, Any], cell: Cell) -> Iterator[None]:
        from ..api.measurement import measure_memory

        if cell.source.isidentifier():
            tell(f"This measures the statement `{cell.source}`. %gpumem alone shows what it holds.")
        if "release" in given:
            raise UsageError("--release takes no code: write `%gpumem --release` on a line of its own.")
        with usage_errors():
            measurement = measure_memory(**with_defaults(self.shell, MEMORY, given))
        measurement.__enter__()
        try:
            with ExitStack() as running:
                running.push(measurement)
                yield
        finally:
            self._report(given, measurement)
            if explanation := measurement.out_of_memory:
                _after_cell(self.shell, explanation.show)

    def _report(self, given: dict[str, Any], result: Any) -> None:
        present(self.shell, given, result, result.show)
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
