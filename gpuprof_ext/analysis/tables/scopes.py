"""GPU work per range and per operator: the two kinds of named scope on a host thread."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model.events import UNKNOWN, Events, Indices, Kind
from ...model.intervals import innermost
from ...model.projection import calling_lanes, positions_by_thread, work_by_launch
from .groups import Counts, amounts, of_kind, reached_before, split_by, sum_by, sums_by
from .products import operations


@dataclass(frozen=True)
class RangeRow:
    """All ranges of one name, with everything launched inside them. Recursion adds only to `count`."""

    name: str
    count: int
    host_ns: int
    kernels: int
    gpu_ns: int  # kernels, copies and memsets
    memcpy_bytes: int
    own_gpu_ns: int  # without the ranges inside


@dataclass(frozen=True)
class OperatorRow:
    """All calls of one operator or, where shapes were recorded, those with the same shapes."""

    name: str
    shapes: str
    count: int
    kernels: int
    gpu_ns: int  # its own, as torch.profiler's self device time
    inclusive_gpu_ns: int  # with the operators that it called
    host_ns: int
    tflops: float | None  # achieved by a matrix product, in 10**12 operations a second


class _Group(NamedTuple):
    """Scopes that share a row. Amounts are kernels, GPU time and bytes copied."""

    example: int
    calls: int
    calls_with_work: int
    operations: float  # in those calls
    host_ns: int
    own: list[int]
    inclusive: list[int]


def range_rows(events: Events) -> list[RangeRow]:
    """Most GPU time first."""
    ranges = of_kind(events, Kind.RANGE)
    rows = []
    for group in _groups(events, ranges, events.name[ranges], np.zeros(len(ranges)), across_threads=True):
        name, (kernels, time, copied) = events.names[events.name[group.example]], group.inclusive
        rows.append(RangeRow(name, group.calls, group.host_ns, kernels, time, copied, group.own[1]))
    return sorted(rows, key=lambda row: (-row.gpu_ns, -row.host_ns, row.name))


def operator_rows(events: Events) -> list[OperatorRow]:
    """The operators that launched GPU work, most own time first."""
    operators = of_kind(events, Kind.OPERATOR)
    dims = [args.get("Input Dims", "") for args in events.arg_sets]
    shape = np.unique([str(entry) for entry in dims], return_inverse=True)[1][events.args[operators]]
    rows = []
    keys = events.name[operators] + shape * len(events.names)
    for group in _groups(events, operators, keys, _operations(events, operators)):
        if not group.calls_with_work:
            continue
        name, shapes = events.names[events.name[group.example]], dims[events.args[group.example]]
        time = group.inclusive[1]
        tflops = group.operations / time / 1000 if group.operations and time else None
        kernels, own = group.own[:2]
        rows.append(OperatorRow(name, str(shapes), group.calls, kernels, own, time, group.host_ns, tflops))
    return sorted(rows, key=lambda row: (-row.gpu_ns, -row.inclusive_gpu_ns, row.name))


def _operations(events: Events, operators: Indices) -> NDArray[np.float64]:
    """Of each call, since calls with the same shapes may differ in their types."""
    count = len(events.names)
    forms, which = np.unique(
        events.args[operators] * np.int64(count) + events.name[operators], return_inverse=True
    )
    counts = [
        operations(events.names[form % count], events.arg_sets[form // count]) for form in forms.tolist()
    ]
    return np.array(counts, np.float64)[which]


def _groups(
    events: Events,
    scopes: Indices,
    keys: NDArray[Any],
    arithmetic: NDArray[np.float64],
    across_threads: bool = False,
) -> Iterator[_Group]:
    if not len(scopes):
        return
    own, inclusive = _charges(events, scopes, across_threads)
    _, example, key, calls = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    outer, size = _outermost(events, scopes, key), len(example)
    worked = inclusive[outer].sum(axis=1) > 0
    columns = (
        scopes[example],
        calls,
        sum_by(key[outer], worked, size),
        np.bincount(key[outer], arithmetic[outer] * worked, size),
        sum_by(key[outer], events.duration_in_slice(scopes[outer]), size),
        sums_by(key, own.T, size),
        sums_by(key[outer], inclusive[outer].T, size),
    )
    yield from map(_Group, *(column.tolist() for column in columns))


def _outermost(events: Events, scopes: Indices, key: Indices) -> Indices:
    """The positions of the scopes that lie within no other of their key on their thread."""
    family, end = key * len(events.lanes) + events.lane[scopes], events.end[scopes]
    order = np.lexsort((-end, events.start[scopes], family))
    return np.compress(end[order] > reached_before(family[order], end[order]), order)


def _charges(events: Events, scopes: Indices, across_threads: bool) -> tuple[Counts, Counts]:
    """The own and the inclusive amounts of each scope."""
    work = work_by_launch(events)
    calls, charged = events.launch[work], amounts(events, work)
    lanes = events.lane[calls]
    callers = calling_lanes(events, calls) if across_threads else lanes
    of_thread = positions_by_thread(lanes, callers)
    owner = np.full(len(work), UNKNOWN, np.intp)
    inclusive = np.zeros((len(scopes), len(charged)), np.int64)
    for lane, part in split_by(events.lane[scopes], np.arange(len(scopes))):
        inside = of_thread[lane]
        times, start, end = events.start[calls[inside]], events.start[scopes[part]], events.end[scopes[part]]
        running = np.pad(charged[:, inside].cumsum(axis=1), ((0, 0), (1, 0)))
        inclusive[part] = (
            running[:, np.searchsorted(times, end)] - running[:, np.searchsorted(times, start)]
        ).T
        found = innermost(start, end, times)
        # A scope on the launching thread itself is closer than one around backward().
        closer = (found != UNKNOWN) & ((lanes[inside] == lane) | (owner[inside] == UNKNOWN))
        owner[inside[closer]] = part[found[closer]]
    scoped = owner != UNKNOWN
    return sums_by(owner[scoped], charged[:, scoped], len(scopes)), inclusive
