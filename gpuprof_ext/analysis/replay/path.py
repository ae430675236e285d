"""The chain of host work and GPU work that sets the wall time, by line."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ...model.events import Frame, Indices, Kind, Mask
from ...model.intervals import Spans, Times, union
from ...model.source.stacks import as_run, origins
from ..attribution import Lines
from ..tables.groups import in_order, split_by, sum_by
from ..tables.starving import one_at_a_time
from .graph import Graph
from .simulator import Outcome


@dataclass(frozen=True)
class PathRow:
    """A line's part of the critical path. The rows add up to the wall time, without the tracer's cost."""

    file: str
    line: int
    function: str
    source: str
    path_ns: int
    host_ns: int  # in which all waited for the host on this line
    gpu_ns: int  # its kernels and copies, and the pauses before them


class Path:
    def __init__(self, outcome: Outcome) -> None:
        simulator, (nodes, ns) = outcome.simulator, outcome.path()
        self._stacks = simulator.events.stacks
        self._host, self._gpu = np.zeros((2, len(self._stacks)), np.int64)
        self.events: Mask = np.zeros(len(simulator.events), bool)
        nodes, ns = nodes[ns != 0], ns[ns != 0]
        for part, own in split_by(simulator.part_of(nodes), np.arange(len(nodes))):
            on_path = np.zeros(len(simulator.parts[part].events), bool)
            on_path[self._add(simulator.graphs[part], nodes[own] - simulator.offsets[part], ns[own])] = True
            self.events[simulator.parts[part].within] = on_path

    def _add(self, graph: Graph, nodes: Indices, ns: Times) -> Indices:
        """Returns the events that are on the path."""
        items, events, size = graph.items, graph.items.events, len(self._stacks)
        which, by_host = items.event[nodes // 2], nodes < 2 * items.calls
        self._gpu += sum_by(events.stack[which[~by_host]], ns[~by_host], size)
        # The way to a call goes to that call's line, but for the part in which Python was seen elsewhere.
        ways, found = np.flatnonzero(by_host & (nodes % 2 == 0)), [which[nodes % 2 == 1]]
        seen = np.flatnonzero(events.is_kind(Kind.SAMPLE, Kind.PYTHON) & (events.stack > 0))
        seen = seen[(events.kind[seen] == Kind.SAMPLE) | (not events.provenance.is_ours)]
        for lane, own in split_by(events.lane[which[ways]], ways):
            if len(here := in_order(events, seen[events.lane[seen] == lane])):
                end = items.time[nodes[own]]
                start = end - np.minimum(ns[own], graph.gap[nodes[own] // 2])
                here, first, last = one_at_a_time(events, here)
                spent = union(start, end).within(first, last)
                self._host += sum_by(events.stack[here], spent, size)
                ns[own] -= Spans(first, last).within(start, end)
                found.append(here[(spent > 0) & (events.kind[here] == Kind.SAMPLE)])
        self._host += sum_by(events.stack[which[by_host]], ns[by_host], size)
        return np.concatenate(found)

    def rows(self) -> list[PathRow]:
        """Longest first."""
        lines, totals = Lines(), defaultdict[Frame, list[int]](lambda: [0, 0])
        for index in np.flatnonzero(self._host | self._gpu).tolist():
            stack = self._stacks[index]
            totals[lines.of(as_run(stack))[-1]][0] += int(self._host[index])
            sharing = dict.fromkeys(lines.of(each)[-1] for each in reversed(origins(stack)))
            each, remainder = divmod(int(self._gpu[index]), len(sharing))
            for part, line in enumerate(sharing):
                totals[line][1] += each + (part < remainder)
        rows = (PathRow(at.file, at.line, at.function, at.source, sum(ns), *ns) for at, ns in totals.items())
        return sorted(
            (row for row in rows if row.path_ns), key=lambda row: (-row.path_ns, row.file, row.line)
        )
