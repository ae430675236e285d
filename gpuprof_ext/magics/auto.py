"""%gputrace --auto."""

import re
import sys
from collections.abc import Callable

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

from .cells import Cell, as_numbered
from .timing import times_code
from .traced import Traced

_TRACES_ITSELF = re.compile(r"%gputrace|\b(gp|gpuprof_ext)\.record\(")
_LEFT_ALONE = (
    "Not traced: this cell times code, which tracing would slow. %%gputrace above it traces it anyway."
)


class EveryCell:
    def __init__(self, shell: InteractiveShell, trace: Callable[[], Traced]) -> None:
        self._shell, self._trace = shell, trace
        self._running: tuple[ExecutionInfo, Traced] | None = None
        self._untraced: ExecutionInfo | None = None
        self._refusal: str | None = None
        # Bad options are refused now, and not under each cell.
        trace()
        shell.events.register("pre_run_cell", self._before)
        shell.events.register("post_run_cell", self._after)

    def _before(self, info: ExecutionInfo) -> None:
        cell = info.raw_cell or ""
        if self._running or self._untraced or _TRACES_ITSELF.search(cell):
            return
        if times_code(cell, self._shell.transform_cell, self._shell.user_ns):
            self._untraced = info
            print(_LEFT_ALONE, file=sys.stderr)
            return
        traced = self._trace()
        traced.__enter__()
        self._running = info, traced
        if traced.refusal not in (None, self._refusal):
            print(traced.refusal, file=sys.stderr)
        self._refusal = traced.refusal

    def _after(self, result: ExecutionResult | None) -> None:
        if not result or result.info is self._untraced:
            self._untraced = None
        # A magic such as %%capture runs a cell of its own inside the traced one.
        if self._running and result and result.info is self._running[0]:
            info, traced = self._running
            traced.cell = Cell(f"Cell In[{result.execution_count}]", as_numbered(info.raw_cell or ""))
            self._finish()

    def _finish(self) -> None:
        running, self._running = self._running, None
        if running:
            running[1].__exit__()

    def stop(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before)
        self._shell.events.unregister("post_run_cell", self._after)
        self._finish()
