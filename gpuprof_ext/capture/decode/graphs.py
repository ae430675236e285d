"""The stacks that captured the kernels of CUDA graphs. A graph outlives the trace that saw its capture."""

from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ...model.combine import intern
from ...model.source.stacks import Stack, replayed
from .passes import Passes, Sites
from .raw import Records

# By the id of a graph's node.
Captured = dict[int, Stack]
_MOST_NODES = 1_000_000


def note_captures(captured: Captured, records: Records, passes: Passes) -> None:
    """Instantiating clones a graph's nodes, and replayed kernels name the clones."""
    created = records[records["original"] == 0]
    stacks, which = passes.stacks_of(Sites.of(created))
    captured.update(zip(created["node"].tolist(), map(stacks.__getitem__, which.tolist()), strict=True))
    for node, original in records[records["original"] != 0][["node", "original"]].tolist():
        captured[node] = captured.get(original, ())
    for node in list(islice(captured, max(len(captured) - _MOST_NODES, 0))):
        del captured[node]


def with_captures(
    captured: Captured, table: dict[Stack, int], stack: NDArray[np.int32], node: NDArray[np.uint64]
) -> NDArray[np.int32]:
    """The stack column of GPU work, given that of its launches. `table` grows by the new stacks."""
    in_graph = np.flatnonzero(node)
    if not len(in_graph) or not captured:
        return stack
    nodes, which = np.unique(node[in_graph], return_inverse=True)
    distinct: dict[Stack, int] = {(): 0}
    capture = intern(distinct, (captured.get(each, ()) for each in nodes.tolist()))[which]
    pairs, which = np.unique(stack[in_graph].astype(np.int64) * len(distinct) + capture, return_inverse=True)
    replays, captures = list(table), list(distinct)
    both = ((replays[pair // len(distinct)], captures[pair % len(distinct)]) for pair in pairs.tolist())
    stack = stack.copy()
    stack[in_graph] = intern(table, (replayed(*pair) if pair[1] else pair[0] for pair in both))[which]
    return stack
