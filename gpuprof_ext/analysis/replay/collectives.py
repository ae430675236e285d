"""Ranks wait for each other in a collective: it ends its transfer time after the last of them arrived."""

from collections.abc import Sequence

import numpy as np

from ...model.combine import intern
from ...model.events import Events, Indices, Kind
from ...model.intervals import Times
from ...model.kernel_names import is_communication
from ..ranks.reduction import labels_of
from ..ranks.waits import SLACK_NS, meetings
from ..tables.groups import named, of_kind, split_by
from .items import Edges, Items


def collectives_of(events: Events) -> Indices:
    kernels = of_kind(events, Kind.KERNEL)
    return np.compress(named(events, kernels, is_communication), kernels)


def arrivals(ranks: Sequence[Items], order: Times, time: Times) -> tuple[Edges, Times]:
    """Edges from each member's start to the others' ends, and the transfer time at each of those ends.

    The nodes of all ranks are numbered through, as in `order` and `time`.
    """
    labels: dict[str, int] = {}
    columns, offset = [], 0
    for rank, items in enumerate(ranks):
        texts, label = labels_of(items.events, kernels := collectives_of(items.events))
        nodes = offset + 2 * items.of_event[kernels]
        columns.append(np.stack([intern(labels, texts)[label], np.full(len(nodes), rank), nodes]))
        offset += len(items.time)
    label, owner, node = np.concatenate(columns, axis=1)
    parts, transfers = [], [time[:0]]
    for _, alike in split_by(label, np.arange(len(node))):
        by_end, first = meetings(owner[alike], time[node[alike]], time[node[alike] + 1], SLACK_NS)
        starts, members = node[alike[by_end]], np.diff(first, append=len(alike))
        count = np.repeat(members, members)
        runs = np.cumsum(count) - count
        source = starts[np.repeat(np.repeat(first, members) - runs, count) + np.arange(count.sum())]
        target = np.repeat(starts + 1, count)
        # One that left before another came, as a broadcast's sender can, did not wait for that one.
        waited = (order[source] < order[target]) & (time[source] <= time[target]) | (source + 1 == target)
        last = np.maximum.reduceat(np.where(waited, time[source], time[target - 1]), runs)
        across = waited & (source + 1 != target)
        parts.append(Edges(source, target).where(across))
        transfers.append((time[target] - np.repeat(last, count))[across])
    return Edges.joined(*parts), np.concatenate(transfers)
