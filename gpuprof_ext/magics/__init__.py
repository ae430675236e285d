"""The magics: parse, call, show. Nothing heavy is imported until one runs."""

from contextlib import ExitStack
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from .awaiting import Awaiter
from .cells import CellWrapper
from .config import GpuProf
from .gpumem import MemoryMagics
from .gputrace import TraceMagics

_loaded: dict[InteractiveShell, ExitStack] = {}


def load(shell: InteractiveShell) -> None:
    unload(shell)
    undo = _loaded[shell] = ExitStack()

    configurables: list[Any] = shell.configurables
    config = GpuProf(parent=shell)
    configurables.append(config)
    undo.callback(configurables.remove, config)

    tracing, memory = TraceMagics(shell), MemoryMagics(shell)
    for magics in (tracing, memory):
        shell.register_magics(magics)
        undo.callback(configurables.remove, magics)
        for kind, table in magics.magics.items():
            for name in table:
                undo.callback(shell.magics_manager.magics[kind].pop, name, None)

    cells = CellWrapper(shell, {"gputrace": tracing.around_cell, "gpumem": memory.around_cell})
    cells.install()
    undo.callback(cells.uninstall)
    awaiter = Awaiter(shell, {"gputrace": tracing, "gpumem": memory})
    awaiter.install()
    undo.callback(awaiter.uninstall)
    undo.callback(tracing.close)


def unload(shell: InteractiveShell) -> None:
    if undo := _loaded.pop(shell, None):
        undo.close()
