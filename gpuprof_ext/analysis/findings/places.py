"""Where in the user's program most of a cost lies."""

from collections import Counter

import numpy as np

from ...model.causes.passes import forward_of
from ...model.combine import intern
from ...model.events import GPU_KINDS, UNKNOWN, Events, Frame, Indices, own_line
from ...model.intervals import Times
from ...model.source.callees import function_label, library_function
from ...model.source.stacks import modules_of, origins
from ..attribution import NO_LINE, Lines
from ..tables.groups import durations, sum_by
from ..tables.scopes import ranges_of


def calls_of(events: Events, culprits: Indices) -> Indices:
    """The launch of each GPU event, and any other event itself."""
    launches = events.launch[culprits]
    return np.where(launches == UNKNOWN, culprits, launches)


def line_groups(events: Events, which: Indices) -> Indices:
    """For each, a number that it shares with those of the same line of the user's.

    Stacks cannot tell that: a wait's has the libraries' frames too, and a launch's does not.
    """
    stacks, stack = np.unique(events.stack[which], return_inverse=True)
    return intern({}, (own_line(events.stacks[each]) for each in stacks.tolist())).astype(np.intp)[stack]


def line_of(events: Events, culprits: Indices, weights: Times) -> Frame | None:
    """The innermost line under which half of the weight lies; failing that, the heaviest."""
    totals = sum_by(events.stack[culprits], weights + 1)
    stacks = np.flatnonzero(totals).tolist()
    lines = Lines()
    # A tree of calls: each node is a parent node and a line, with the weight under it and its depth.
    nodes: dict[tuple[int, Frame], list[int]] = {}
    for stack in stacks:
        path = lines.of(origins(events.stacks[stack])[-1])
        parent, weight = UNKNOWN, int(totals[stack])
        for depth, row in enumerate(row for row in path if row.file and row is not NO_LINE):
            node = nodes.setdefault((parent, row), [len(nodes), 0, depth])
            node[1] += weight
            parent = node[0]
    half = totals.sum() / 2
    ranked = {
        key: (depth if weight >= half else -1, min(weight, half)) for key, (_, weight, depth) in nodes.items()
    }
    return max(ranked, key=ranked.__getitem__)[1] if ranked else None


def function_of(events: Events, culprits: Indices, weights: Times) -> str:
    """The library's function that has most of the weight, if it has a quarter."""
    totals, functions = sum_by(events.stack[culprits], weights), Counter[Frame]()
    for stack in np.flatnonzero(totals).tolist():
        if function := library_function(events.stacks[stack]):
            functions[function] += int(totals[stack])
    return "".join(function_label(at) for at, ns in functions.most_common(1) if 4 * ns >= totals.sum())


def module_types(events: Events, culprits: Indices, weights: Times) -> list[str]:
    """The classes of innermost modules that have a fifth of the weight or more, the heaviest first."""
    totals, types = sum_by(events.stack[culprits], weights), Counter[str]()
    for stack in np.flatnonzero(totals).tolist():
        for module in modules_of(events.stacks[stack])[-1:]:
            types[module.function] += int(totals[stack])
    return [name for name, ns in types.most_common() if 5 * ns >= totals.sum()]


def range_of(events: Events, culprits: Indices, weights: Times) -> str:
    """The same for the names of ranges; none if most of the weight lies outside all of them."""
    ranges, names = ranges_of(events)
    if not names:
        return ""
    calls = calls_of(events, culprits)
    if events.is_kind(*GPU_KINDS)[culprits].all():
        forward = forward_of(events, calls)
        calls = np.where(forward == UNKNOWN, calls, forward)
    order = np.argsort(events.start[calls], kind="stable")
    classes, own, inclusive = ranges.around(events, calls[order])
    of_class = sum_by(classes, weights[order] + 1)
    if 2 * own.total(of_class, len(names)).sum() < of_class.sum():
        return ""
    totals = inclusive.total(of_class, len(names))
    outer = ranges.outermost(events)
    held = outer[ranges.holding(events, calls[order])[outer]]
    lengths = sum_by(ranges.rows[held], durations(events, ranges.events[held]), len(names))
    rows = np.flatnonzero(totals >= min(of_class.sum() / 2, totals.max()))
    return names[int(rows[np.lexsort((lengths[rows], totals[rows]))[0]])]
