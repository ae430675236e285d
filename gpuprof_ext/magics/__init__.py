"""The magics: parse, call, show. Nothing heavy is imported until one runs."""

from contextlib import ExitStack
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from . import awaiting, cells, remote
from .config import GpuProf
from .gpumem import MemoryMagics
from .gputrace import TraceMagics

_loaded: dict[InteractiveShell, ExitStack] = {}


def load(shell: InteractiveShell) -> None:
    unload(shell)
    undo = _loaded[shell] = ExitStack()

    def add(items: list[Any], item: object) -> None:
        items.append(item)
        undo.callback(items.remove, item)

    def attach(name: str, value: object) -> None:
        setattr(shell, name, value)
        undo.callback(delattr, shell, name)

    configurables: list[Any] = shell.configurables
    add(configurables, GpuProf(parent=shell))
    tracing, memory = TraceMagics(shell), MemoryMagics(shell)
    for magics in (tracing, memory):
        shell.register_magics(magics)
        undo.callback(configurables.remove, magics)
        for kind, table in magics.magics.items():
            for name in table:
                undo.callback(shell.magics_manager.magics[kind].pop, name, None)

    wrapper = cells.CellWrapper({"gputrace": tracing.around_cell, "gpumem": memory.around_cell})
    attach("gpuprof", wrapper)
    add(shell.input_transformers_cleanup, remote.gputrace_first)
    add(shell.input_transformers_cleanup, wrapper.rewrite)
    add(shell.ast_transformers, cells.WrapInWith())
    awaiter = awaiting.Awaiter(shell, {"gputrace": tracing, "gpumem": memory})
    attach(awaiting.NAME, awaiter.call)
    add(shell.input_transformers_post, awaiter.rewrite)
    undo.callback(tracing.close)


def unload(shell: InteractiveShell) -> None:
    if undo := _loaded.pop(shell, None):
        undo.close()
