"""The magics: parse, call, show. Nothing heavy is imported until one runs."""

from contextlib import ExitStack
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from . import awaiting, cells, remote
from .config import GpuProf
from .gpumem import GpuMem
from .gputrace import GpuTrace

_loaded: dict[InteractiveShell, ExitStack] = {}


def load(shell: InteractiveShell) -> None:
    unload(shell)
    undo = _loaded[shell] = ExitStack()

    def add(items: Any, item: object) -> None:
        items.append(item)
        undo.callback(items.remove, item)

    def attach(name: str, value: object) -> None:
        setattr(shell, name, value)
        undo.callback(delattr, shell, name)

    add(shell.configurables, GpuProf(parent=shell))
    tracing = GpuTrace(shell)
    magics = {"gputrace": tracing, "gpumem": GpuMem(shell)}
    for name, magic in magics.items():
        shell.register_magic_function(magic.function, "line_cell")
        for table in shell.magics_manager.magics.values():
            undo.callback(table.pop, name, None)

    wrapper = cells.CellWrapper({name: magic.around_cell for name, magic in magics.items()})
    attach("gpuprof", wrapper)
    add(shell.input_transformers_cleanup, remote.gputrace_first)
    add(shell.input_transformers_cleanup, wrapper.rewrite)
    add(shell.ast_transformers, cells.WrapInWith())
    awaiter = awaiting.Awaiter(shell, magics)
    attach(awaiting.NAME, awaiter.call)
    add(shell.input_transformers_post, awaiter.rewrite)
    undo.callback(tracing.close)


def unload(shell: InteractiveShell) -> None:
    if undo := _loaded.pop(shell, None):
        undo.close()
