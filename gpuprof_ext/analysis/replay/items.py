"""One process's host calls and GPU work, as queues. Item `i` lasts from node `2i` to node `2i + 1`."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...model.calls import GRAPH_LAUNCH, HOST_FUNCTION, WAITING_FOR_JAX, blocking_calls
from ...model.events import CALL_KINDS, GPU_KINDS, UNKNOWN, Events, Indices, Mask
from ...model.intervals import Times
from ..tables.groups import NEVER, in_order, named, of_kind, split_by
from .network import running_max

# The GPU's clock and the host's may disagree by this much without a wait losing its cause.
_SKEW_NS = 20_000
# Between ranks, a collective can end this soon after the last one launched it.
_MEETING_NS = 10_000
# An allocator also asks about a few events in a row, but takes only some µs over it.
_LEAST_POLLS, _LEAST_POLLING_NS = 5, 200_000
# A graph's nodes follow each other within this time, if nothing holds them up.
_BETWEEN_NODES_NS = 3_000
_POLL = re.compile(r"(Event|Stream)Query")


class Edges(NamedTuple):
    source: Indices
    target: Indices

    @classmethod
    def joined(cls, *parts: "Edges") -> "Edges":
        return cls(*(np.concatenate([np.empty(0, np.intp), *(part[at] for part in parts)]) for at in (0, 1)))

    def where(self, chosen: Mask | Indices) -> "Edges":
        return Edges(self.source[chosen], self.target[chosen])


class Items:
    """The calls come first, thread by thread, and then the work, stream by stream.

    Within a queue nothing overlaps: a kernel counts from the end of the one before, and a call that lies
    within another is part of that.
    """

    def __init__(self, events: Events, meets_others: bool = False) -> None:
        self.events, self.blocking = events, blocking_calls(events)
        self._skews = (_MEETING_NS, _MEETING_NS) if meets_others else (_SKEW_NS, 2 * _SKEW_NS)
        work = in_order(events, of_kind(events, *GPU_KINDS))
        self.of_event = np.full(len(events) + 1, UNKNOWN, np.intp)  # the spare entry answers for UNKNOWN
        threads, ends, count = [], [], 0
        for _, calls in self._threads(work):
            outer, end = self._outermost(calls)
            self.of_event[calls] = count + np.cumsum(outer) - 1
            threads.append(calls[outer])
            ends.append(end)
            count += len(end)
        streams = [own for _, own in split_by(events.lane[work], work)]
        self.event = np.concatenate(threads + streams)
        self.bounds = np.cumsum([0, *map(len, threads + streams)])
        self.threads, self.calls = len(threads), int(self.bounds[len(threads)])
        self.work = np.arange(self.calls, len(self.event))
        self.of_event[self.event[self.calls :]] = self.work
        self.queue = np.repeat(np.arange(len(self.bounds) - 1, dtype=np.int32), np.diff(self.bounds))
        self.is_first = np.zeros(len(self.event), bool)
        self.is_first[self.bounds[:-1]] = True
        self.launch = np.full(len(self.event), UNKNOWN, np.intp)
        self.launch[self.calls :] = self.of_event[events.launch[self.event[self.calls :]]]

        self.time = np.empty(2 * len(self.event), np.int64)
        self.start, self.end = self.time[::2], self.time[1::2]
        ends += [events.end[own] for own in streams]
        for first, own, end in zip(self.bounds.tolist(), threads + streams, ends, strict=False):
            self.start[first : first + len(own)], self.end[first : first + len(own)] = events.start[own], end
        running_max(self.time, 2 * self.bounds)

    def _threads(self, work: Indices) -> Iterator[tuple[int, Indices]]:
        """Those that launch or wait. The others, such as a watchdog, hold nothing up."""
        events = self.events
        active = np.zeros(len(events.lanes), bool)
        launches = events.launch[work]
        active[events.lane[launches[launches != UNKNOWN]]] = active[events.lane[self.blocking]] = True
        calls = np.flatnonzero((events.is_kind(*CALL_KINDS) | self.blocking) & active[events.lane])
        for lane, own in split_by(events.lane[calls], calls):
            if (events.start[own[1:]] <= events.start[own[:-1]]).any():
                own = own[np.lexsort((-events.end[own], events.start[own]))]
            yield lane, own

    def _outermost(self, calls: Indices) -> tuple[Mask, Times]:
        """Which calls lie within no other, and their ends. A loop of polls is one call, which waits."""
        start, reached = self.events.start[calls], np.maximum.accumulate(self.events.end[calls])
        outer = np.append(True, (start[1:] >= reached[:-1]) | (reached[1:] > reached[:-1]))
        polls = named(self.events, calls, _POLL.search)
        if polls.any():
            first, stop = np.flatnonzero(np.diff(polls, prepend=False, append=False)).reshape(-1, 2).T
            long = (stop - first >= _LEAST_POLLS) & (reached[stop - 1] - start[first] >= _LEAST_POLLING_NS)
            inside = np.zeros(len(calls) + 1, np.int8)
            inside[first[long] + 1], inside[stop[long]] = 1, -1
            outer &= np.cumsum(inside[:-1]) == 0
            self.blocking[calls[first[long]]] = True
        return outer, reached[np.append(outer[1:], True)]

    def __len__(self) -> int:
        return len(self.event)

    def drop_caches(self) -> None:
        """Those that serve only to find edges."""
        for name in ("order", "launched", "latest_work", "by_end"):
            vars(self).pop(name, None)

    @property
    def has_several_streams(self) -> bool:
        return len(self.bounds) - 1 - self.threads > 1

    def pauses(self, count: int, origin: int) -> Times:
        """Before each of the first items. Those that head a queue count from `origin`."""
        pauses, heads = self.start[:count].copy(), self.bounds[self.bounds < count]
        pauses[1:] -= self.end[:count][:-1]
        pauses[heads] = self.start[heads] - origin
        return pauses

    def streams(self) -> Iterator[tuple[int, slice]]:
        for queue in range(self.threads, len(self.bounds) - 1):
            yield queue, slice(*self.bounds[queue : queue + 2].tolist())

    def calls_named(self, pattern: re.Pattern[str]) -> Indices:
        return np.flatnonzero(named(self.events, self.event[: self.calls], pattern.search))

    def blocks(self, calls: Indices) -> Mask:
        return np.take(self.blocking, self.event[calls])

    def waits_for_jax(self, calls: Indices) -> Mask:
        return named(self.events, self.event[calls], WAITING_FOR_JAX.__eq__)

    def queue_named_by(self, calls: Indices) -> Indices:
        """The stream that each call names. One without work gets a number beyond the queues'."""
        ids = [self.events.lanes[self.events.lane[self.event[own.start]]].id for _, own in self.streams()]
        # Other tools give each GPU a stream 7, and do not say which of them a call meant.
        known: dict[int | str, int] = {UNKNOWN: UNKNOWN}
        for queue, stream in enumerate(ids, self.threads):
            known[stream] = UNKNOWN if stream in known else queue
        used, which = np.unique(self.events.detail_of("stream", self.event[calls]), return_inverse=True)
        queues = [known.get(stream, len(self.bounds) + at) for at, stream in enumerate(used.tolist())]
        return np.array(queues, np.intp)[which]

    @cached_property
    def launched(self) -> Times:
        """For work, the time by which it and all before it in its stream had been launched."""
        launch, launched = self.launch[self.calls :], np.zeros(len(self), np.int64)
        launched[self.calls :] = self.start[launch]
        launched[self.calls :][launch == UNKNOWN] = NEVER
        return running_max(launched, self.bounds[self.threads :])

    def last_launched(self, queues: Indices, times: Times) -> Indices:
        """The work that each stream had been given last, before each time; else UNKNOWN."""
        found = np.full(len(queues), UNKNOWN, np.intp)
        for queue, asking in split_by(queues, np.arange(len(queues))):
            if self.threads <= queue < len(self.bounds) - 1:
                first, stop = self.bounds[queue : queue + 2]
                count = np.searchsorted(self.launched[first:stop], times[asking])
                found[asking] = np.where(count > 0, first + count - 1, UNKNOWN)
        return found

    @cached_property
    def latest_work(self) -> Indices:
        """For each call, the work that its thread launched last, by that call at the latest; else UNKNOWN."""
        own = np.full(self.calls + 1, UNKNOWN, np.intp)
        own[self.launch[self.by_end]] = self.by_end
        launching = np.where(own[:-1] == UNKNOWN, UNKNOWN, np.arange(self.calls))
        return own[running_max(launching, self.bounds[: self.threads + 1])]

    @cached_property
    def host_functions(self) -> Indices:
        """The calls that queue one behind work of their own thread."""
        calls = self.calls_named(HOST_FUNCTION)
        return calls[self.latest_work[calls] != UNKNOWN] if len(calls) else calls

    @cached_property
    def by_end(self) -> Indices:
        return self.calls + np.argsort(self.end[self.calls :], kind="stable")

    def last_ended(self, times: Times) -> Indices:
        """Positions in `by_end`; UNKNOWN where no work had ended yet."""
        return np.searchsorted(self.end[self.by_end], times, side="right") - 1

    @cached_property
    def handed_over(self) -> Indices:
        """The nodes that waited for their graph's launch, which under a profiler gives them out in pieces."""
        if not len(graphs := self.calls_named(GRAPH_LAUNCH)):
            return graphs
        nodes = self.work[np.isin(self.launch[self.calls :], graphs, kind="table")]
        nodes = nodes[self.start[nodes] < self.end[self.launch[nodes]]]
        return nodes[self.is_first[nodes] | (self.start[nodes] - self.end[nodes - 1] > _BETWEEN_NODES_NS)]

    @property
    def work_counts(self) -> Indices:
        """For each call, how many pieces of work it launched."""
        return np.bincount(self.launch[self.calls :] + 1, minlength=self.calls + 1)[1:]

    @cached_property
    def launches(self) -> Edges:
        """From a call's return or, if its work began sooner, its start. A graph needs one for each stream."""
        launch = self.launch[self.calls :]
        new = (launch != UNKNOWN) & (self.is_first[self.calls :] | (launch != np.roll(launch, 1)))
        new[self.handed_over - self.calls] = True
        work, calls = self.work[new], launch[new]
        return Edges(2 * calls + (self.end[calls] <= self.start[work]), 2 * work)

    @cached_property
    def order(self) -> Times:
        """For each node, about its time, but rising strictly along each queue and each launch."""
        count, split = np.arange(len(self.time), dtype=np.uint32), 2 * self.calls
        order = self.time - count
        order[1:split:2] -= 1
        order[split::2] -= self._skews[0]
        order[split + 1 :: 2] -= self._skews[1]
        running_max(order, 2 * self.bounds[: self.threads + 1])
        source, target = self.launches
        order[target] = np.maximum(order[target], order[source] + source + 1 - target)
        running_max(order, 2 * self.bounds[self.threads :])
        order += count
        return order

    def possible(self, edges: Edges) -> Edges:
        """Without those from no item, and those that the recorded times contradict."""
        edges = edges.where(edges.source >= 0)
        return edges.where(self.order[edges.source] < self.order[edges.target])


def ends_of(items: Indices) -> Indices:
    """Negative for UNKNOWN."""
    return 2 * items + 1
