"""What dynamo has compiled in this process. Only plain data is kept, so no graph or module stays alive."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from .traced import Line, Traced
from .wrappers import Wrapper


class Break(NamedTuple):
    lines: tuple[Line, ...]
    reason: str

    @classmethod
    def of(cls, record: Any) -> "Break":
        lines = tuple(Line(frame.filename, frame.lineno or 0, frame.name) for frame in record.user_stack)
        return cls(lines, str(record.reason).strip().partition("\n")[0])


@dataclass(eq=False)
class Program:
    """One graph of one function."""

    start: Line
    own_name: str  # its first argument, which for a method is the module
    ends_in: Break | None
    traced: Traced | None = None
    wrappers: dict[str, Wrapper] = field(default_factory=dict)


class Compiled(NamedTuple):
    """A program's forward or backward code. It holds torch's objects, so it must not outlive the decoding."""

    program: Program
    module: Any
    graph: Any
    forward: Any  # the program's forward graph, or None

    @property
    def file(self) -> str:
        return f"{self.graph.cache_key}.py"

    @property
    def replays(self) -> bool:
        """Whether torch itself runs it as CUDA graphs."""
        return bool(self.graph.fx_kwargs.get("cudagraphs"))

    @property
    def wrapper(self) -> Wrapper:
        program, graph = self.program, self.graph
        if self.file not in program.wrappers:
            program.traced = program.traced or Traced(self.module)
            backward = graph.inductor_post_grad_graph_str if graph.fx_kwargs.get("is_backward") else None
            forward = self.forward.inductor_post_grad_graph_str if backward and self.forward else ""
            source, linemap = graph.source_code, graph.cache_linemap or ()
            program.wrappers[self.file] = Wrapper(source, program.traced, backward, linemap, forward)
        return program.wrappers[self.file]


# By the name of the global under which dynamo keeps each.
_programs: dict[str, Program] = {}


def all_compiled() -> list[Compiled]:
    """Oldest first."""
    cleanups = sys.modules["torch._dynamo.utils"].CleanupManager.instance
    known, found = _programs.copy(), []
    _programs.clear()
    for key, hooks in list(cleanups.values.items()):
        code = cleanups.refs[key]()
        for hook in hooks:
            if code and hook.name.startswith("__compiled_fn"):
                module, graphs = _graphs_in(hook.scope.get(hook.name))
                if module is not None:
                    program = _programs[hook.name] = known.get(hook.name) or _program(code, module)
                    forward = next((each for each in graphs if not each.fx_kwargs.get("is_backward")), None)
                    found += [Compiled(program, module, graph, forward) for graph in graphs]
    return found


def _program(code: CodeType, module: Any) -> Program:
    reason = getattr(module, "compile_subgraph_reason", None)
    return Program(
        Line(code.co_filename, code.co_firstlineno, code.co_name),
        code.co_varnames[0] if code.co_argcount else "",
        Break.of(reason) if reason and reason.graph_break and reason.user_stack else None,
    )


def _graphs_in(function: Any) -> tuple[Any, list[Any]]:
    """Dynamo's graph and inductor's, from under the wrappers, which differ with each version of torch."""
    torch = sys.modules["torch"]
    module, graphs, waiting, seen = None, [], [function], {id(function)}
    for each in waiting:
        if type(each).__name__ == "CompiledFxGraph":
            graphs.append(each)
        elif isinstance(each, torch.nn.Module):
            module = each if hasattr(each, "compile_subgraph_reason") else module
        else:
            new = {id(held): held for held in _held_by(each) if callable(held) and id(held) not in seen}
            seen.update(new)
            waiting += new.values()
    return module, graphs


def _held_by(holder: Any) -> Iterator[Any]:
    if isinstance(holder, MethodType):
        yield holder.__self__
    elif isinstance(holder, partial):
        yield from (holder.func, *holder.args)
    elif isinstance(holder, type):
        yield from (vars(holder).get(name) for name in ("compiled_fw", "compiled_bw"))
    else:
        yield from list(getattr(holder, "__dict__", {}).values())
    if isinstance(holder, FunctionType):
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # it is empty
                yield cell.cell_contents
        if "__name__" not in holder.__globals__:  # generated code has these in place of a closure
            yield from list(holder.__globals__.values())
