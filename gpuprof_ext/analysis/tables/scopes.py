"""GPU work per range and per operator: the two kinds of named scope on a host thread."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...model.events import Events, Indices, Kind
from ..attribution import Activity, Charges, Scopes, Sum, by_scope
from .groups import classify, of_kind, sum_by
from .named_scopes import scope_counts, with_named_scopes
from .products import operations


@dataclass(frozen=True)
class RangeRow:
    """All ranges of one name, with what was launched inside them, and the backward work of that.

    Recursion adds only to `count`.
    """

    name: str
    count: int
    host_ns: int
    kernels: int
    gpu_ns: int  # kernels, copies and memsets
    memcpy_bytes: int
    own_gpu_ns: int  # without the ranges inside, and backward work that has a forward range
    forward_ns: int
    backward_ns: int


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


_RANGE_SUMS = {
    "kernels": Sum("count", Activity.KERNEL, "inclusive"),
    "gpu_ns": Sum("time", shares="inclusive"),
    "memcpy_bytes": Sum("bytes", Activity.SIZED_COPY, "inclusive"),
    "own_gpu_ns": Sum("time"),
    "forward_ns": Sum("time", Activity.FORWARD, "inclusive"),
    "backward_ns": Sum("time", Activity.BACKWARD, "inclusive"),
}
_OPERATOR_SUMS = {
    "kernels": Sum("count", Activity.KERNEL),
    "gpu_ns": Sum("time"),
    "inclusive_gpu_ns": Sum("time", shares="inclusive"),
}


def ranges_of(events: Events) -> tuple[Scopes, list[str]]:
    """A row for each name."""
    ranges = of_kind(events, Kind.RANGE)
    rows, examples = classify(events.name[ranges])
    names = [events.names[name] for name in events.name[ranges[examples]]]
    return Scopes(ranges, rows, across_threads=True), names


def range_charges(events: Events) -> Charges:
    return with_named_scopes(events, by_scope(events, *ranges_of(events), _RANGE_SUMS))


def range_rows(events: Events, charges: Charges | None = None) -> list[RangeRow]:
    """Most GPU time first."""
    ranges, charges = ranges_of(events)[0], charges or range_charges(events)
    names, totals = charges.keys, charges.totals(events)
    calls = _calls(events, ranges, ranges.outermost(events))
    calls += [(count, 0) for count in scope_counts(events, charges, len(calls))]
    rows = [RangeRow(name, *own, **sums) for name, own, sums in zip(names, calls, totals, strict=True)]
    return sorted(rows, key=lambda row: (-row.gpu_ns, -row.host_ns, row.name))


def _operators_of(events: Events) -> tuple[Scopes, list[tuple[str, str]]]:
    """A row for each name and shapes."""
    operators = of_kind(events, Kind.OPERATOR)
    dims = [str(args.get("Input Dims", "")) for args in events.arg_sets]
    shape = np.unique(dims, return_inverse=True)[1][events.args[operators]]
    rows, examples = classify(shape, events.name[operators])
    keys = [(events.names[events.name[call]], dims[events.args[call]]) for call in operators[examples]]
    return Scopes(operators, rows, across_threads=False), keys


def operator_charges(events: Events) -> Charges:
    return by_scope(events, *_operators_of(events), _OPERATOR_SUMS)


def operator_rows(events: Events, charges: Charges | None = None) -> list[OperatorRow]:
    """The operators that launched GPU work, most own time first."""
    (operators, keys), charges = _operators_of(events), charges or operator_charges(events)
    outer = operators.outermost(events)
    working = outer[operators.holding(events, events.launch[charges.charged])[outer]]
    arithmetic = np.bincount(operators.rows[working], _operations(events, operators.events[working]))
    calls, totals, rows = _calls(events, operators, outer), charges.totals(events), []
    for row in np.unique(operators.rows[working]):
        (name, shapes), (count, host_ns), time = keys[row], calls[row], totals[row]["inclusive_gpu_ns"]
        tflops = float(arithmetic[row]) / time / 1000 if arithmetic[row] and time else None
        rows.append(OperatorRow(name, shapes, count, host_ns=host_ns, tflops=tflops, **totals[row]))
    return sorted(rows, key=lambda row: (-row.gpu_ns, -row.inclusive_gpu_ns, row.name))


def _calls(events: Events, scopes: Scopes, outer: Indices) -> list[tuple[int, int]]:
    """The count and the host's time of each row."""
    counts = np.bincount(scopes.rows)
    times = sum_by(scopes.rows[outer], events.duration_in_slice(scopes.events[outer]), len(counts))
    return list(zip(counts.tolist(), times.tolist(), strict=True))


def _operations(events: Events, operators: Indices) -> NDArray[np.float64]:
    """Of each call, since calls with the same shapes may differ in their types."""
    forms, examples = classify(events.args[operators], events.name[operators])
    counts = [
        operations(events.names[events.name[call]], events.arg_sets[events.args[call]])
        for call in operators[examples]
    ]
    return np.array(counts, np.float64)[forms]
