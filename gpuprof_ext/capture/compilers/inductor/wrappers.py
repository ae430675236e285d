"""The Python file in which inductor calls a graph's kernels, with the origins of each call."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from .gradients import Gradient, gradients
from .traced import VIEWS, Origin, Traced, certain

ENTRY = re.compile(r"call|partition_\d+")
_DEFINITION = re.compile(r"\s*def (\w+)\(")
_SOURCE_NODES = re.compile(r"\s+# .*Source Nodes: \[(.*?)\]")
_CALL = re.compile(
    r"\s+(?:\w+ = )?(?:(\w+)\.run|(cpp_\w+|\w+\.copy_|(?:extern_kernels|torch\.ops|aten)\.[\w.]+))\("
)
_PARTITION = re.compile(r"self\.partitions\[(\d+)\]\(")
_NO_WORK = re.compile(r"aten\.(view|reshape|set_|sym_|_assert|_local_scalar)|inductor\.resize|profiler\.")


class Call(NamedTuple):
    name: str  # of the Triton kernel, or of the function
    origins: tuple[Origin, ...]  # the most telling comes last


class Wrapper:
    def __init__(
        self,
        source: str,
        traced: Traced,
        backward_graph: str | None,
        linemap: Sequence[tuple[int, str | None]],
        forward_graph: str = "",
    ) -> None:
        self.is_backward = backward_graph is not None
        self.calls: dict[int, Call] = {}  # by line
        self.sequences: dict[str, list[Call]] = {}  # by function
        self.partitions: dict[int, str] = {}  # the function that a line calls, or replays as a CUDA graph
        nodes = gradients(backward_graph, forward_graph, traced) if backward_graph else {}
        function, mapped = "", [line for line, _ in linemap]
        names: list[str] = []
        for number, line in enumerate(source.split("\n"), 1):
            if defined := _DEFINITION.match(line):
                function, names = defined[1], []
            elif not ENTRY.fullmatch(function):
                continue
            elif comment := _SOURCE_NODES.match(line):
                names = comment[1].split(", ")
            elif partition := _PARTITION.search(line):
                self.partitions[number] = f"partition_{partition[1]}"
            elif called := _CALL.match(line):
                name = called[1] or called[2]
                found = _operations(names, name.startswith(("triton_", "cpp_")), traced, nodes)
                if names and (at := bisect_right(mapped, number)):
                    written, was_edited = traced.of_stack_trace(linemap[at - 1][1])
                    # Equal graphs share a cached file, whose nodes have the first one's variable names.
                    if not found or (was_edited and written and set(written).isdisjoint(chain(*found))):
                        found = [written]
                origins = (certain(traced.origins[each] for each in among) for among in found)
                self.calls[number] = Call(name, tuple(dict.fromkeys(filter(any, origins))))
                if not _NO_WORK.search(name):
                    self.sequences.setdefault(function, []).append(self.calls[number])
                names = []


def _operations(
    names: list[str], is_fused: bool, traced: Traced, nodes: dict[str, Gradient]
) -> list[Sequence[int]]:
    """For each source node that does work, the operations that it can be.

    The comment has dynamo's names for forward nodes, and the backward graph's for the others.
    """
    found = []
    for name in names:
        if name in nodes:
            found.append(nodes[name])
        elif among := traced.named.get(name):
            found.append(Gradient(among, all(traced.operations[each] in VIEWS for each in among)))
        elif not is_fused and not nodes:
            found.clear()  # a cached file can have the names of variables that were renamed since
    working = [each.forward for each in found if not each.is_view] or [each.forward for each in found]
    # A library's call also lists what made its arguments.
    return working if is_fused else working[-1:]
