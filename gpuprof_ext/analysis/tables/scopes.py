"""GPU work per range and per operator: the two kinds of named scope on a host thread."""

from dataclasses import dataclass

import numpy as np

from ...model.events import Events, Indices, Kind
from ..attribution import Activity, Charges, Scopes, Sum, by_scope
from ..chip.computed import computed
from ..chip.loads import Bound
from ..chip.measured import totals_with_use
from ..folding.rows import with_folded
from .groups import classify, of_kind, sum_by
from .named_scopes import scope_counts, with_named_scopes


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
    tensor_share: float | None = None  # these three with --counters
    dram_share: float | None = None
    bound: Bound | None = None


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
    # Of products, convolutions and attention, computed from their shapes.
    tflops: float | None  # in 10**12 operations a second
    bytes: int | None  # of their inputs and results, each counted once
    bandwidth: float | None  # those bytes a second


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


@with_folded("ranges", RangeRow, order=lambda row: -row.gpu_ns)
def range_rows(events: Events, charges: Charges | None = None) -> list[RangeRow]:
    """Most GPU time first."""
    ranges, charges = ranges_of(events)[0], charges or range_charges(events)
    names, totals = charges.keys, totals_with_use(events, charges, "inclusive")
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


@with_folded("operators", OperatorRow, order=lambda row: -row.gpu_ns)
def operator_rows(events: Events, charges: Charges | None = None) -> list[OperatorRow]:
    """The operators that launched GPU work, most own time first."""
    (operators, keys), charges = _operators_of(events), charges or operator_charges(events)
    outer = operators.outermost(events)
    working = outer[operators.holding(events, events.launch[charges.charged])[outer]]
    work = computed(events)
    their_rows = operators.rows[np.searchsorted(operators.events, work.operators)]
    counted_ns, arithmetic, moved = (
        np.bincount(their_rows, amounts, len(keys)) for amounts in (work.time, work.operations, work.bytes)
    )
    moved[their_rows[work.bytes == 0]] = 0
    calls, totals, rows = _calls(events, operators, outer), charges.totals(events), []
    for row in np.unique(operators.rows[working]):
        (name, shapes), (count, host_ns), time = keys[row], calls[row], float(counted_ns[row])
        tflops, size = float(arithmetic[row]) / time / 1000 if time else None, int(moved[row]) or None
        figures = {"tflops": tflops, "bytes": size, "bandwidth": size and size / time * 1e9}
        rows.append(OperatorRow(name, shapes, count, host_ns=host_ns, **totals[row] | figures))
    return sorted(rows, key=lambda row: (-row.gpu_ns, -row.inclusive_gpu_ns, row.name))


def _calls(events: Events, scopes: Scopes, outer: Indices) -> list[tuple[int, int]]:
    """The count and the host's time of each row."""
    counts = np.bincount(scopes.rows)
    times = sum_by(scopes.rows[outer], events.duration_in_slice(scopes.events[outer]), len(counts))
    return list(zip(counts.tolist(), times.tolist(), strict=True))
