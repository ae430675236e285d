"""GPU work per range and per operator: the two kinds of named scope on a host thread."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..model.events import UNKNOWN, Events, Indices, Kind
from ..model.intervals import pack_rows
from ..model.projection import calling_lanes, work_by_launch
from .groups import Counts, amounts, durations, of_kind, reached_before, split_by, sum_by, sums_by

# Where the two matrices are among each product's inputs.
_FIRST_MATRIX = {"aten::mm": 0, "aten::bmm": 0, "aten::_scaled_mm": 0, "aten::_int_mm": 0}
_FIRST_MATRIX |= {"aten::addmm": 1, "aten::baddbmm": 1, "aten::addbmm": 1, "aten::_addmm_activation": 1}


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
    host_ns: int
    own: list[int]
    inclusive: list[int]


def range_rows(events: Events) -> list[RangeRow]:
    """Most GPU time first."""
    ranges = of_kind(events, Kind.RANGE)
    rows = []
    for group in _groups(events, ranges, events.name[ranges], across_threads=True):
        name, (kernels, time, copied) = events.names[events.name[group.example]], group.inclusive
        rows.append(RangeRow(name, group.calls, group.host_ns, kernels, time, copied, group.own[1]))
    return sorted(rows, key=lambda row: (-row.gpu_ns, -row.host_ns, row.name))


def operator_rows(events: Events) -> list[OperatorRow]:
    """The operators that launched GPU work, most own time first."""
    operators = of_kind(events, Kind.OPERATOR)
    dims = [args.get("Input Dims", "") for args in events.arg_sets]
    shape = np.unique([str(entry) for entry in dims], return_inverse=True)[1][events.args[operators]]
    rows = []
    for group in _groups(events, operators, events.name[operators] + shape * len(events.names)):
        if not group.calls_with_work:
            continue
        name, shapes = events.names[events.name[group.example]], dims[events.args[group.example]]
        flops, time = _flops(name, shapes) * group.calls_with_work, group.inclusive[1]
        tflops = flops / time / 1000 if flops and time else None
        kernels, own = group.own[:2]
        rows.append(OperatorRow(name, str(shapes), group.calls, kernels, own, time, group.host_ns, tflops))
    return sorted(rows, key=lambda row: (-row.gpu_ns, -row.inclusive_gpu_ns, row.name))


def _flops(name: str, dims: Any) -> int:
    """The operations in one call of a matrix product; 0 for anything else."""
    first = _FIRST_MATRIX.get(name)
    match dims[first : first + 2] if first is not None and isinstance(dims, list | tuple) else ():
        case [[_, _, *_] as left, [*_, int(columns)]] if all(isinstance(size, int) for size in left):
            return 2 * prod(left) * columns
    return 0


def _groups(
    events: Events, scopes: Indices, keys: NDArray[Any], across_threads: bool = False
) -> Iterator[_Group]:
    if not len(scopes):
        return
    own, inclusive = _charges(events, scopes, across_threads)
    _, example, key, calls = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    outer, size = _outermost(events, scopes, key), len(example)
    columns = (
        scopes[example],
        calls,
        sum_by(key[outer], inclusive[outer].sum(axis=1) > 0, size),
        sum_by(key[outer], durations(events, scopes[outer]), size),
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
    innermost = np.full(len(work), UNKNOWN, np.intp)
    inclusive = np.zeros((len(scopes), len(charged)), np.int64)
    for lane, part in split_by(events.lane[scopes], np.arange(len(scopes))):
        inside = np.flatnonzero((lanes == lane) | (callers == lane))
        times, start, end = events.start[calls[inside]], events.start[scopes[part]], events.end[scopes[part]]
        running = np.pad(charged[:, inside].cumsum(axis=1), ((0, 0), (1, 0)))
        inclusive[part] = (
            running[:, np.searchsorted(times, end)] - running[:, np.searchsorted(times, start)]
        ).T
        found = _innermost(start, end, times)
        # A scope on the launching thread itself is closer than one around backward().
        closer = (found != UNKNOWN) & ((lanes[inside] == lane) | (innermost[inside] == UNKNOWN))
        innermost[inside[closer]] = part[found[closer]]
    scoped = innermost != UNKNOWN
    return sums_by(innermost[scoped], charged[:, scoped], len(scopes)), inclusive


def _innermost(start: Counts, end: Counts, times: Counts) -> Indices:
    found = np.full(len(times), UNKNOWN, np.intp)
    order = np.argsort(start, kind="stable")
    for _, level in split_by(pack_rows(start, end)[order], order):
        latest = level[np.searchsorted(start[level], times, side="right") - 1]
        found = np.where((start[latest] <= times) & (times < end[latest]), latest, found)
    return found
