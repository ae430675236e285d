"""Telling whether a cell times or profiles code. Tracing it would change its figures."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

_MAGICS = re.compile(r"time|timeit|[lm]?prun|memit|snakeviz|pyinstrument|scalene|scrun")
_TIMED_RUN = re.compile(r"(?:^|\s)-[tp]\b")
# These say so wherever they stand.
_TIMERS = re.compile(r"timeit|(?:blocked_|adaptive_)?autorange|do_bench\w*|cProfile|start_trace|emit_nvtx")
# These do if the cell calls them.
_CALLS = re.compile(
    r"\b(?:benchmark|profile|Profiler?|elapsed_time|get_elapsed_time)$|\b(?:profiler|proton)\.(?:trace|start)$"
)
_CLOCKS = re.compile(r"(?:time\.)?(?:(?:time|perf_counter|monotonic|process_time)(?:_ns)?|default_timer)")
_MODULES = re.compile(r"timeit|cProfile|triton\.testing|torch\.utils\.benchmark\..*")


def times_code(cell: str, transform: Callable[[str], str], namespace: Mapping[str, Any]) -> bool:
    """`transform` turns IPython's syntax into Python."""
    try:
        tree = ast.parse(transform(cell))
    except (SyntaxError, ValueError, RecursionError):
        return False
    clock_readings = 0
    for call in _calls(tree):
        name = _dotted(call.func)
        clock_readings += bool(_CLOCKS.fullmatch(name))
        if _CALLS.search(name) or any(map(_TIMERS.fullmatch, name.split("."))):
            return True
        if _is_timer(namespace.get(name), set()):
            return True
        match name.rpartition(".")[2], [part.value for part in call.args if isinstance(part, ast.Constant)]:
            case "run_line_magic" | "run_cell_magic", [str(magic), str(line), *body]:
                if _MAGICS.fullmatch(magic) or (magic == "run" and _TIMED_RUN.search(line)):
                    return True
                if magic in ("capture", "gpumem") and times_code(
                    str((body or [line])[0]), transform, namespace
                ):
                    return True
    return clock_readings > 1


def _calls(tree: ast.Module) -> Iterator[ast.Call]:
    """Those that may run now: a function that the cell only defines times nothing yet."""
    defined: dict[str, ast.AST] = {}
    used: set[str] = set()
    waiting: list[ast.AST] = [tree]
    while waiting:
        for node in ast.iter_child_nodes(waiting.pop()):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                defined[node.name] = node
                continue
            waiting.append(node)
            if isinstance(node, ast.Call):
                used.add(_dotted(node.func).rpartition(".")[2])
                yield node
        if not waiting:
            waiting = [defined.pop(name) for name in used & defined.keys()]


def _dotted(node: ast.expr) -> str:
    """Such as ``torch.profiler.profile``, or ``.timeit`` for a method of a value that has no name."""
    names = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    return ".".join([node.id if isinstance(node, ast.Name) else "", *reversed(names)])


def _is_timer(value: object, seen: set[CodeType]) -> bool:
    """A timer under another name, or a function from an earlier cell that uses one."""
    if type(value) is not FunctionType or value.__code__ in seen:
        return False
    seen.add(value.__code__)
    if value.__module__ != "__main__":
        return bool(_MODULES.fullmatch(value.__module__ or ""))
    names = value.__code__.co_names
    return any(_TIMERS.fullmatch(name) or _is_timer(value.__globals__.get(name), seen) for name in names)
