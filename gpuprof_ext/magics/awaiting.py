"""Top-level await in a line magic's statement, and in a cell that `cells` does not rewrite.

IPython calls a magic synchronously, and in a kernel the event loop is already running. So where the magic's
code awaits, the call of the magic becomes an awaited call of ours, and IPython runs the cell as a coroutine.
"""

import ast
import inspect
import sys
from collections.abc import Coroutine, Mapping
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from .base import Magic
from .cells import compiled

NAME = "gpuprof_await"


class Awaiter:
    def __init__(self, shell: InteractiveShell, magics: Mapping[str, Magic]) -> None:
        self._shell, self._magics = shell, magics

    def rewrite(self, lines: list[str]) -> list[str]:
        cell = "".join(lines)
        may_await = "await" in cell or "async" in cell
        if not may_await or not any(f"_magic({name!r}" in cell for name in self._magics):
            return lines
        try:
            tree = ast.parse(cell)
        except (SyntaxError, ValueError):  # IPython will show it
            return lines
        # A tree counts columns in bytes.
        rows = cell.encode().splitlines(keepends=True)
        for node in ast.walk(tree):
            if (function := self._awaiting_magic(node)) and function.lineno == function.end_lineno:
                row = rows[function.lineno - 1]
                call = f"await get_ipython().{NAME}".encode()
                rows[function.lineno - 1] = row[: function.col_offset] + call + row[function.end_col_offset :]
        return [row.decode() for row in rows]

    def _awaiting_magic(self, node: ast.AST) -> ast.expr | None:
        """The function that the statement calls, if that runs one of our magics on code that awaits."""
        match node.value if isinstance(node, ast.Expr | ast.Assign | ast.AnnAssign) else None:
            case ast.Call(
                ast.Attribute(
                    ast.Call(ast.Name("get_ipython")), "run_line_magic" | "run_cell_magic"
                ) as function,
                [ast.Constant(name), *arguments],
            ) if name in self._magics:
                texts = [str(text.value) for text in arguments if isinstance(text, ast.Constant)]
                if len(texts) == len(arguments) in (1, 2):
                    code = self._magics[str(name)].arguments.code_of(*texts)
                    if self._shell.should_run_async(code, transformed_cell=self._shell.transform_cell(code)):
                        return function
        return None

    def call(self, name: str, line: str, cell: str | None = None) -> Coroutine[Any, Any, Any]:
        return self.run_code(self._magics[name], line, cell, sys._getframe(1).f_locals)

    # The collector knows this name: it reads no stack beyond it.
    async def run_code(self, magic: Magic, line: str, cell: str | None, local_ns: Mapping[str, Any]) -> Any:
        __tracebackhide__ = True
        given, text = magic.arguments.parse(self._shell, line, cell)
        with self._shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            source, *codes = compiled(self._shell, text)
        with magic.around_code(given, source):
            for code in codes:
                value = eval(code, self._shell.user_global_ns, local_ns)
                if code.co_flags & inspect.CO_COROUTINE:
                    value = await value
        return value
