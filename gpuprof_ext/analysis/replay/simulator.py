"""The graphs of all processes as one network, and what comes of running it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model.events import GPU_KINDS, Events, Indices
from ...model.intervals import Times
from ..tables.groups import split_by
from .collectives import arrivals, collectives_of
from .graph import Graph
from .items import Edges, Items
from .network import ABSENT, Network, Solved
from .plan import Change, Plan

# Each with the number of the part that it is for.
Changes = Iterable[tuple[int, Change]]


class Part(NamedTuple):
    """A process with GPU work."""

    process: int
    events: Events  # as if it were alone
    within: Indices | slice  # where those are among all


class Solution(NamedTuple):
    plans: list[Plan]
    without: Collection[int]
    solved: Solved


class Simulator:
    """It has at least one part."""

    def __init__(self, events: Events) -> None:
        self.events, self.parts = events, list(_parts(events))
        meet = len(self.parts) > 1 and len(collectives_of(events)) > 0
        items = [Items(part.events, meet) for part in self.parts]
        self.graphs = list(map(Graph, items))
        self.offsets = np.cumsum([0, *(len(each.time) for each in items)])  # of each part's nodes
        order = _joined([each.order for each in items])
        self._arrivals = Edges.joined()
        if meet:
            self._arrivals, transfers = arrivals(items, order, _joined([each.time for each in items]))
            for part, own in split_by(self.part_of(self._arrivals.target), np.arange(len(transfers))):
                self.graphs[part].own[(self._arrivals.target[own] - self.offsets[part]) // 2] = transfers[own]
        placed = list(zip(self.graphs, self.offsets.tolist(), strict=False))
        edges = (graph.edges(at) for graph, at in placed)
        bounds = np.concatenate([*(2 * graph.items.bounds[:-1] + at for graph, at in placed), [len(order)]])
        self.network = Network(bounds, order, *Edges.joined(*edges, self._arrivals))
        for each in items:
            each.drop_caches()
        self._plans = list(map(Plan, self.graphs))

    def part_of(self, nodes: Indices) -> Indices:
        return np.searchsorted(self.offsets, nodes, side="right") - 1

    @cached_property
    def recorded_ns(self) -> int:
        work = self.events.is_kind(*GPU_KINDS)
        return int(self.events.end[work].max() - self.events.start[work].min())

    @property
    def untraced(self) -> "Outcome":
        return Outcome(self, self._unchanged)

    @cached_property
    def _unchanged(self) -> Solution:
        """An Outcome here would be a cycle, and keep all of this until a garbage collection."""
        return self._solve((), ())

    def run(self, changes: Changes, without: Collection[int] = ()) -> "Outcome":
        """Nobody waits for the parts that are left out."""
        return Outcome(self, self._solve(changes, without))

    def _solve(self, changes: Changes, without: Collection[int]) -> Solution:
        of_part = defaultdict[int, list[Change]](list)
        for part, change in changes:
            of_part[part].append(change)
        plans = [plan.changed(*of_part[at]) if at in of_part else plan for at, plan in enumerate(self._plans)]
        return Solution(plans, without, self.network.solve(*self.lengths(plans, without)))

    def lengths(self, plans: list[Plan], without: Collection[int]) -> tuple[Times, Times]:
        """The step to each of the network's nodes, and the weight of each of its edges."""
        steps, weights = map(_joined, zip(*(plan.lengths() for plan in plans), strict=True))
        source, target = self._arrivals
        if len(source):
            waits = _joined([plan.waiting for plan in plans])[target // 2]
            waits &= ~np.isin(self.part_of(source), list(without))
            weights = np.append(weights, np.where(waits, steps[target], ABSENT))
        return steps, weights


class Outcome:
    """What a replay gives. As in a report, the wall time runs from the first GPU event to the last."""

    def __init__(self, simulator: Simulator, solution: Solution) -> None:
        self.simulator, (self.plans, self._without, self._solved) = simulator, solution
        self.kept = [part for part in range(len(self.plans)) if part not in self._without]
        first, last, _ = self._solved
        starts, ending = [], []  # the chain that ends each part
        chains = pairwise(simulator.network.bounds.searchsorted(simulator.offsets).tolist())
        for plan, (first_chain, stop) in zip(self.plans, chains, strict=True):
            streams = slice(first_chain + plan.items.threads, stop)
            starts.append(int(first[streams].min()))
            ending.append(streams.start + int(np.argmax(last[streams])))
        self.spans_ns = [int(last[chain]) - start for start, chain in zip(starts, ending, strict=True)]
        self._start = min(starts[part] for part in self.kept)
        self._ending = max((ending[part] for part in self.kept), key=last.item)
        self.wall_ns = int(last[self._ending]) - self._start

    @cached_property
    def _lengths(self) -> tuple[Times, Times]:
        return self.simulator.lengths(self.plans, self._without)

    @cached_property
    def time(self) -> Times:
        """Of each node."""
        return self.simulator.network.times(*self._lengths, self._solved)

    def times_of(self, part: int) -> Times:
        return self.time[slice(*self.simulator.offsets[part : part + 2])]

    def path(self) -> tuple[Indices, Times]:
        """In order, the nodes that take a part of the wall time, and the part that leads up to each."""
        network = self.simulator.network
        nodes, before = network.path(*self._lengths, self.time, network.bounds.item(self._ending + 1) - 1)
        ns = self.time[nodes].clip(self._start)
        ns -= before.clip(self._start, out=before)
        return (nodes, ns) if ns.all() else (nodes[ns != 0], ns[ns != 0])


def simulator_for(events: Events) -> Simulator | None:
    """None without GPU work."""
    return Simulator(events) if events.is_kind(*GPU_KINDS).any() else None


def _parts(events: Events) -> Iterator[Part]:
    if len(events.processes) == 1:
        yield Part(0, events, slice(None))
        return
    is_work = events.is_kind(*GPU_KINDS)
    for process, own in split_by(events.process_of(), np.arange(len(events))):
        if is_work[own].any():
            # Without the others' lanes, which would be gone through for each process.
            used, lane = np.unique(events.lane[own], return_inverse=True)
            lanes = tuple(events.lanes[number]._replace(process=0) for number in used)
            alone = replace(events.take(own), lane=lane.astype(np.int32), lanes=lanes, counters=())
            yield Part(process, replace(alone, processes=(events.processes[process],)), own)


def _joined(arrays: Any) -> NDArray[Any]:
    joined: NDArray[Any] = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    return joined
