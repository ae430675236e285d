"""Longest paths through chains of moments, with edges between the chains."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...model.events import UNKNOWN, Indices
from ...model.intervals import Times

ABSENT = -(2**61)  # the weight of an edge that holds nothing up


def running_max(values: Times, bounds: Indices) -> Times:
    """In place, and anew from each bound on."""
    for first, stop in pairwise(bounds.tolist()):
        np.maximum.accumulate(values[first:stop], out=values[first:stop])
    return values


class Solved(NamedTuple):
    first: Times  # of each chain's first node
    last: Times
    delays: Times  # of each key


class Network:
    """A node comes its step after the one before it in its chain, and no sooner than its edges allow.

    A node's delay, which is its time less the steps so far, changes only where an edge enters. So Python
    visits only the keys: each chain's ends, and the last such nodes before an edge leaves. A thread has one
    for each wait, and a stream one for each piece of work that is waited for, however many launches lie
    between them.
    """

    def __init__(self, bounds: Indices, order: Times, source: Indices, target: Indices) -> None:
        """`bounds` has each chain's first node, then the count. `order` rises along all chains and edges."""
        self.bounds, self.source, self.target = bounds, source, target
        heads, lasts, is_key = bounds[:-1], bounds[1:] - 1, np.zeros(len(order), bool)
        is_key[heads] = is_key[target] = True
        anchors = np.flatnonzero(is_key)[np.cumsum(is_key, dtype=np.int32)[source] - 1]
        is_key[target] = False
        is_key[heads] = is_key[lasts] = is_key[anchors] = True
        keys, so_far = np.flatnonzero(is_key), np.cumsum(is_key, dtype=np.int32)
        self._keys, self._from = len(keys), so_far[source] - 1
        self._head_keys, self._last_keys = so_far[heads] - 1, so_far[lasts] - 1
        into = so_far[target] - is_key[target]
        self._runs = np.flatnonzero(np.diff(into, prepend=-1) | np.diff(self._from, prepend=-1))
        chained = np.delete(np.arange(len(keys)), self._head_keys)
        tails: Indices = np.append(self._from[self._runs], chained - 1)
        tips: Indices = np.append(into[self._runs], chained)
        self._turns = np.argsort(order[keys[tips]], kind="stable")
        self._tails, self._tips = tails[self._turns], tips[self._turns]

    def solve(self, steps: Times, weights: Times) -> Solved:
        """The step of a chain's first node is its earliest time. `steps` is overwritten."""
        heads, lasts, delays = self.bounds[:-1], self.bounds[1:] - 1, np.full(self._keys, ABSENT)
        earliest, along = steps[heads], np.cumsum(steps, out=steps)
        delays[self._head_keys] = earliest - along[heads]
        best = np.maximum.reduceat(self._gains(along, weights), self._runs)
        best = np.append(best, np.zeros(self._keys, np.int64))[self._turns]
        found = delays.data  # a memoryview gives Python's integers one at a time, where a list holds them all
        for tail, tip, delay in zip(self._tails.data, self._tips.data, best.data, strict=True):
            delay += found[tail]
            if delay > found[tip]:
                found[tip] = delay
        return Solved(along[heads] + delays[self._head_keys], along[lasts] + delays[self._last_keys], delays)

    def times(self, steps: Times, weights: Times, solved: Solved) -> Times:
        """Of every node. Most replays are asked only for their length, and never need these."""
        along, delays = np.cumsum(steps), np.full(len(steps), ABSENT)
        delays[self.bounds[:-1]] = solved.delays[self._head_keys]
        np.maximum.at(delays, self.target, self._gains(along, weights) + solved.delays[self._from])
        along += running_max(delays, self.bounds)
        return along

    def _gains(self, along: Times, weights: Times) -> Times:
        """By how much each edge's target is delayed more than its source, at least."""
        gains: Times = along[self.source]
        gains += weights
        gains -= along[self.target]
        return gains

    def path(self, steps: Times, weights: Times, times: Times, last: int) -> tuple[Indices, Times]:
        """The nodes that set the time of `last`, and the time of what came before each."""
        entries, sources = self._entries(steps, weights, times)
        marks, used = np.zeros(len(times) + 1, np.int8), []
        while last != UNKNOWN:
            used.append(at := int(entries.searchsorted(last, "right")) - 1)
            marks[entries[at]] += 1
            marks[last + 1] -= 1
            last = sources.item(at)
        nodes = np.flatnonzero(np.cumsum(marks[:-1], dtype=np.int8))
        before, sources = times[nodes - 1], sources[used]
        before[nodes.searchsorted(entries[used])] = np.where(sources == UNKNOWN, ABSENT, times[sources])
        return nodes, before

    def _entries(self, steps: Times, weights: Times, times: Times) -> tuple[Indices, Indices]:
        """In order, the nodes whose time the one before did not set, and the node that did, or UNKNOWN."""
        heads, is_held = self.bounds[:-1], np.empty(len(times), bool)
        is_held[1:] = np.diff(times) != steps[1:]
        is_held[heads] = times[heads] != steps[heads]
        held = np.flatnonzero(is_held[self.target])
        held = held[times[self.source[held]] + weights[held] == times[self.target[held]]]
        entries = np.append(heads, self.target[held])
        order = np.argsort(entries, kind="stable")
        return entries[order], np.append(np.full(len(heads), UNKNOWN), self.source[held])[order]
