"""Dynamo's graph, as plain data. Dynamo runs even when inductor's cache is warm, so its lines are current."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)(?:\n    (.*))?')
_PATH_PART = re.compile(r"""\[['"]([^'"]*)['"]\]|, ['"]([^'"]*)['"]\)|\[(\d+)\]|\.(\w+)""")
# Comments, blanks, assignments, and names that are neither attributes nor called.
_INCIDENTAL = re.compile(r"#.*|^[\w\s,]+=(?!=)|(?<![\w.])[^\W\d]\w*\b(?!\()|\s")
_UNNAMED = ("_modules", "_orig_mod")
VIEWS = frozenset((
    *("view", "_unsafe_view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("expand", "expand_as", "permute", "transpose", "t", "as_strided", "alias", "detach", "getattr"),
    *("getitem", "slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "size"),
))  # fmt: skip
CASTS = frozenset(
    ("to", "type_as", "float", "half", "bfloat16", "contiguous", "convert_element_type", "clone")
)
_Item = TypeVar("_Item")


class Line(NamedTuple):
    file: str
    line: int
    function: str


class Module(NamedTuple):
    path: tuple[str, ...]  # a variable of the compiled function, and the attributes that lead on from it
    kind: str


class Origin(NamedTuple):
    """Both are outermost first."""

    lines: tuple[Line, ...] = ()
    modules: tuple[Module, ...] = ()


def _shared(runs: Iterable[tuple[_Item, ...]]) -> tuple[_Item, ...]:
    return tuple(same[0] for same in takewhile(lambda same: len(set(same)) == 1, zip(*runs, strict=False)))


def certain(origins: Iterable[Origin]) -> Origin:
    """What holds for work that came from one of these."""
    distinct = set(origins)
    lines = _shared(origin.lines for origin in distinct)
    # One line can be reached on several ways.
    if len(ends := {origin.lines[-1:] for origin in distinct}) == 1 and lines[-1:] not in ends:
        lines += ends.pop()
    return Origin(lines, _shared(origin.modules for origin in distinct))


class Traced:
    """Operations are numbered in the order in which they ran."""

    def __init__(self, module: Any) -> None:
        self.origins: list[Origin] = []
        self.operations: list[str] = []
        self.named: dict[str, list[int]] = defaultdict(list)  # names repeat in subgraphs
        self._written: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._worded: dict[str, list[int]] = defaultdict(list)
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        # For each input, the operations that read it or a view of it.
        self.readers: list[set[int]] = [set() for _ in inputs]
        self._add(module, {node: {at} for at, node in enumerate(inputs)})

    def written_as(self, function: str, text: str) -> list[int]:
        """By their text, since a cached graph can have the files and line numbers of another process."""
        return self._written.get((function, text.strip())) or self._worded.get(_INCIDENTAL.sub("", text), [])

    def of_stack_trace(self, stack_trace: str | None) -> tuple[list[int], bool]:
        """The operations of its line, and whether that line was edited since it was compiled."""
        if not (frames := _FRAME.findall(stack_trace or "")):
            return [], False
        *_, function, text = frames[-1]
        return self.written_as(function, text), (function, text.strip()) not in self._written

    def _add(self, module: Any, inputs_in: dict[Any, set[int]]) -> None:
        for node in module.graph.nodes:
            if not node.op.startswith("call_"):
                continue
            for body in _bodies(module, node):
                # As for activation checkpointing: the body comes first, and then its arguments.
                taken = [each for each in body.graph.nodes if each.op == "placeholder"]
                pairs = zip(taken, node.args[1:], strict=True) if len(taken) == len(node.args) - 1 else ()
                self._add(body, {inner: inputs_in.get(outer, set()) for inner, outer in pairs})
            number, operation = len(self.origins), getattr(node.target, "__name__", str(node.target))
            frames = _FRAME.findall(node.meta.get("stack_trace") or "")
            lines = tuple(Line(file, int(line), function) for file, line, function, _ in frames)
            modules = (node.meta.get("nn_module_stack") or {}).values()
            self.origins.append(Origin(lines, tuple(_module(*each) for each in modules)))
            self.operations.append(operation)
            self.named[node.name].append(number)
            if frames:
                self._written[frames[-1][2], frames[-1][3].strip()].append(number)
                if wording := _INCIDENTAL.sub("", frames[-1][3]):
                    self._worded[wording].append(number)
            read = {at for each in node.all_input_nodes for at in inputs_in.get(each, ())}
            for at in read:
                self.readers[at].add(number)
            if operation in VIEWS or operation in CASTS:
                inputs_in[node] = read


def _bodies(module: Any, node: Any) -> Iterator[Any]:
    for each in node.all_input_nodes:
        if each.op == "get_attr" and hasattr(body := getattr(module, each.target, None), "graph"):
            yield body


def _module(source: str, kind: Any) -> Module:
    """`source` is an expression, such as ``getattr(L['self'].layers, '0')._modules['up']``."""
    parts = ("".join(groups) for groups in _PATH_PART.findall(source))
    name = getattr(kind, "__name__", None) or str(kind).rpartition(".")[2]
    return Module(tuple(part for part in parts if part not in _UNNAMED), name)
