"""The forward operation behind each node of a backward graph, of which torch keeps only the printed form.

That gives a node's line, which all the layers of a class share. The parameter that a node reads, or whose
gradient it is, tells them apart. The others lie between those, since gradients flow from later to earlier.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from .traced import CASTS, VIEWS, Traced

_PLACE = re.compile(r"\s*# File: .*?:\d+ in (\S+), code: ?(.*)")
_NODE = re.compile(r'\s+(\w+)(?:: "[^"]*")? = (?:torch\.ops\.\w+\.(\w+))?([^;]*)')
_INPUT = re.compile(r"primals_(\d+)")
_WORD = re.compile(r"(?<![\w.])[a-z_]\w*\b(?! =)")
_PASSING = VIEWS | CASTS
# The gradients of these forward operations are products, sums and views, and none of the arithmetic below.
_LINEAR = _PASSING | {"add", "add_", "iadd", "linear", "conv1d", "conv2d", "conv3d"}
_ARITHMETIC = frozenset(("mul", "div", "sub", "where", "exp", "erf", "pow", "neg"))


class Gradient(NamedTuple):
    forward: Sequence[int]  # the operations that it can belong to, in order
    is_view: bool


class _Node(NamedTuple):
    operation: str
    inputs: list[str]
    written: Sequence[int]


def gradients(printed: str, forward_graph: str, traced: Traced) -> dict[str, Gradient]:
    """By name, the nodes that depend on a gradient. The others repeat the forward pass."""
    nodes, results = _parse(printed, traced)
    flowing: dict[str, Sequence[int]] = {}
    for name, node in nodes.items():
        if any(each in flowing or each.startswith("tangents_") for each in node.inputs):
            flowing[name] = node.written
    # Tensor subclasses and repeated arguments number the inputs in another way.
    if len(results) == len(traced.readers):
        saved, _ = _parse(forward_graph, traced)
        for name, readers in _anchors(nodes, saved, results, traced):
            if name in flowing:
                flowing[name] = sorted(each for each in readers if _has(flowing[name], each)) or flowing[name]

    latest: dict[str, int] = {}
    for name, among in flowing.items():
        bound = min((latest[each] for each in nodes[name].inputs if each in latest), default=among[-1])
        flowing[name] = among[: bisect_right(among, bound)] or among
        latest[name] = flowing[name][-1]
    earliest: dict[str, int] = {}
    for name, among in reversed(flowing.items()):
        among = among[bisect_left(among, earliest.get(name, 0)) :] or among
        if nodes[name].operation in _ARITHMETIC:
            among = [each for each in among if traced.operations[each] not in _LINEAR] or among
        flowing[name] = among
        for each in nodes[name].inputs:
            earliest[each] = max(earliest.get(each, 0), among[0])
    return {name: Gradient(among, nodes[name].operation in VIEWS) for name, among in flowing.items()}


def _has(ordered: Sequence[int], number: int) -> bool:
    return bisect_left(ordered, number) != bisect_right(ordered, number)


def _parse(printed: str, traced: Traced) -> tuple[dict[str, _Node], list[str]]:
    nodes: dict[str, _Node] = {}
    anywhere = range(len(traced.origins))
    written: Sequence[int] = anywhere
    for line in printed.splitlines():
        if place := _PLACE.match(line):
            written = traced.written_as(*place.groups()) or anywhere
        elif line.lstrip().startswith("# No stacktrace"):
            written = anywhere
        elif line.lstrip().startswith("return "):
            return nodes, re.findall(r"\w+", line)[1:]
        elif node := _NODE.match(line):
            operation = node[2] or ("getitem" if node[3].endswith("]") else "")
            nodes[node[1]] = _Node(operation, _WORD.findall(node[3]), written)
    return nodes, []


def _anchors(
    nodes: dict[str, _Node], saved: dict[str, _Node], results: list[str], traced: Traced
) -> list[tuple[str, set[int]]]:
    found = [
        (name, traced.readers[at]) for at, result in enumerate(results) for name in _behind(result, nodes)
    ]
    for name, node in nodes.items():
        for each in node.inputs:
            # Under autocast it reads no parameter, but a cast of one that the forward graph has saved.
            source = _behind(_behind(each, nodes)[-1], saved)[-1]
            if (read := _INPUT.fullmatch(source)) and int(read[1]) <= len(results):
                found.append((name, traced.readers[int(read[1]) - 1]))
    return found


def _behind(name: str, nodes: dict[str, _Node]) -> list[str]:
    """The value, and those of which it is a view or a cast."""
    chain = [name]
    while (node := nodes.get(chain[-1])) and node.inputs and node.operation in _PASSING:
        chain.append(node.inputs[0])
    return chain
