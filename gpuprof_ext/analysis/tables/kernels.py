"""Kernels by name and copies by direction."""

from dataclasses import dataclass, field

import numpy as np

from ...model.events import DIRECTIONS, MEMORY_KINDS, Events, Kind
from ...model.kernel_names import short_name
from ..attribution import Activity, Charges, Sum, by_column
from ..chip.configurations import ConfigurationRow, configurations_by_name
from ..chip.loads import Bound
from ..chip.measured import totals_with_use
from ..folding.rows import with_folded
from .groups import classify, durations, of_kind


@dataclass(frozen=True)
class KernelRow:
    name: str
    short_name: str
    count: int
    total_ns: int
    mean_ns: int
    min_ns: int
    max_ns: int
    share: float  # of all kernel time, from 0 to 1
    tensor_share: float | None = None  # these three with --counters
    dram_share: float | None = None
    bound: Bound | None = None
    configurations: tuple[ConfigurationRow, ...] = field(default=(), repr=False)  # longest total first


@dataclass(frozen=True)
class CopyRow:
    direction: str  # HtoD, DtoH, DtoD, PtoP, ...
    source: str  # Pageable, Pinned, Device, ...
    destination: str
    count: int
    total_ns: int
    bytes: int | None  # the sum of known sizes; None if no size is known
    without_bytes: int  # copies of unknown size
    bandwidth: float | None  # bytes a second, over the copies of known size


_KERNEL_SUMS = {
    "count": Sum("count"),
    "total_ns": Sum("time"),
    "mean_ns": Sum("time", per=Sum("count")),
    "max_ns": Sum("longest"),
    "share": Sum("share", rounded=False),
}
_COPY_SUMS = {
    "count": Sum("count"),
    "total_ns": Sum("time"),
    "bytes": Sum("bytes", Activity.SIZED_COPY, blank=True),
    "without_bytes": Sum("count", Activity.UNSIZED_COPY),
    "bandwidth": Sum(
        "bytes", Activity.SIZED_COPY, per=Sum("whole_time", Activity.SIZED_COPY), scale=1e9, rounded=False
    ),
}


def kernel_charges(events: Events) -> Charges:
    kernels = of_kind(events, Kind.KERNEL)
    return by_column(events, kernels, events.name[kernels], events.names, _KERNEL_SUMS)


@with_folded("kernels", KernelRow, order=lambda row: -row.total_ns)
def kernel_rows(events: Events, charges: Charges | None = None) -> list[KernelRow]:
    """Longest total time first."""
    charges = charges or kernel_charges(events)
    shortest = np.full(len(events.names), np.iinfo(np.int64).max)
    np.minimum.at(shortest, events.name[charges.charged], durations(events, charges.charged))
    totals, launches = totals_with_use(events, charges), configurations_by_name(events)
    rows = [
        KernelRow(name, short_name(name), min_ns=least, configurations=launches.get(name, ()), **sums)
        for name, least, sums in zip(events.names, shortest.tolist(), totals, strict=True)
        if sums["count"]
    ]
    return sorted(rows, key=lambda row: (-row.total_ns, row.name))


def copy_charges(events: Events) -> Charges:
    copies = of_kind(events, Kind.MEMCPY)
    route = [events.detail_of(field, copies) for field in ("direction", "source", "destination")]
    rows, examples = classify(*route)
    keys = [(DIRECTIONS[way], MEMORY_KINDS[a], MEMORY_KINDS[b]) for way, a, b in np.stack(route).T[examples]]
    return by_column(events, copies, rows, keys, _COPY_SUMS)


@with_folded("copies", CopyRow, order=lambda row: -row.total_ns)
def copy_rows(events: Events, charges: Charges | None = None) -> list[CopyRow]:
    """One row for each direction and pair of memory kinds, longest total time first."""
    charges = charges or copy_charges(events)
    rows = [CopyRow(*route, **sums) for route, sums in zip(charges.keys, charges.totals(events), strict=True)]
    return sorted(rows, key=lambda row: -row.total_ns)
