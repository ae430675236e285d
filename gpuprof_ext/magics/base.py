"""What the two magics share: each runs the user's code inside a context manager of its own."""

from contextlib import AbstractContextManager
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import needs_local_scope, no_var_expand

from .arguments import Arguments
from .cells import Cell, compiled, running_cell


class Magic:
    arguments: Arguments
    about: str

    def __init__(self, shell: InteractiveShell) -> None:
        self.shell = shell

        # The collector reads no stack beyond a function of ours that has this name.
        def run_code(line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
            __tracebackhide__ = True
            given, text = self.arguments.parse(shell, line, cell)
            if not text:
                return self.without_code(given)
            source, body, last = compiled(shell, text)
            with self.around_code(given, source):
                exec(body, shell.user_global_ns, local_ns)
                return eval(last, shell.user_global_ns, local_ns)

        run_code.__name__, run_code.__doc__ = self.arguments.magic, self.about + self.arguments.help()
        self.function = no_var_expand(needs_local_scope(run_code))

    def without_code(self, given: dict[str, Any]) -> None:
        raise NotImplementedError

    def around_code(self, given: dict[str, Any], cell: Cell) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def around_cell(self, line: str) -> AbstractContextManager[Any]:
        return self.around_code(self.arguments.parse_cell(self.shell, line), running_cell(self.shell))
