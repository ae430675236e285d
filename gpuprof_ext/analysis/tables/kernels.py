"""Kernels by name and copies by direction."""

from dataclasses import dataclass

import numpy as np

from ...model.events import DIRECTIONS, MEMORY_KINDS, UNKNOWN, Events, Indices, Kind
from ...model.kernel_names import short_name
from .groups import durations, of_kind, split_by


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


def kernel_rows(events: Events) -> list[KernelRow]:
    """Longest total time first."""
    kernels = of_kind(events, Kind.KERNEL)
    whole = max(int(durations(events, kernels).sum()), 1)
    rows = []
    for index, same in split_by(events.name[kernels], kernels):
        name, times = events.names[index], durations(events, same)
        total, least, most = int(times.sum()), int(times.min()), int(times.max())
        mean = round(total / len(same))
        rows.append(KernelRow(name, short_name(name), len(same), total, mean, least, most, total / whole))
    return sorted(rows, key=lambda row: (-row.total_ns, row.name))


def copy_rows(events: Events) -> list[CopyRow]:
    """One row for each direction and pair of memory kinds, longest total time first."""
    copies = of_kind(events, Kind.MEMCPY)
    route = [events.detail_of(field, copies) for field in ("direction", "source", "destination")]
    keys = np.ravel_multi_index(route, (len(DIRECTIONS), len(MEMORY_KINDS), len(MEMORY_KINDS)))
    rows = [_copy_row(events, same) for _, same in split_by(keys, copies)]
    return sorted(rows, key=lambda row: -row.total_ns)


def _copy_row(events: Events, copies: Indices) -> CopyRow:
    route = events.details[events.detail[copies[0]]]
    sizes, times = events.detail_of("bytes", copies), durations(events, copies)
    known = sizes != UNKNOWN
    size, time = int(sizes[known].sum()), int(times[known].sum())
    return CopyRow(
        direction=DIRECTIONS[route["direction"]],
        source=MEMORY_KINDS[route["source"]],
        destination=MEMORY_KINDS[route["destination"]],
        count=len(copies),
        total_ns=int(times.sum()),
        bytes=size if known.any() else None,
        without_bytes=int((~known).sum()),
        bandwidth=size * 1e9 / time if time else None,
    )
