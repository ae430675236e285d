"""Kernels, copies and memsets, from CUPTI's records."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model.builder import Builder
from ...model.events import DIRECTIONS, MEMORY_KINDS, UNKNOWN, Kind, Mask, copy_name
from .demangle import demangle
from .host import Calls, Window
from .raw import Columns, Raw, Stream

_KINDS = {Stream.KERNELS: Kind.KERNEL, Stream.COPIES: Kind.MEMCPY}
_KINDS |= {Stream.PEER_COPIES: Kind.MEMCPY, Stream.MEMSETS: Kind.MEMSET}
# A time further than this from the window comes from another clock, or from a record of another layout.
_PLAUSIBLE_NS = 86400 * 10**9
_STALE_NS = 10**6


class Tally(NamedTuple):
    outside_window: int
    without_time: int
    without_launch: int
    answered: Mask  # the calls that have a record
    earliest_ns: int  # the most by which work seems to start before its launch


def add_gpu_work(
    builder: Builder,
    raw: Raw,
    calls: Calls,
    stack: NDArray[np.int32],
    window: Window,
    with_captures: Callable[[NDArray[np.int32], NDArray[np.uint64]], NDArray[np.int32]],
) -> Tally:
    order = np.argsort(calls.correlation, kind="stable")
    # The last entry stands for "no call".
    ids, order = np.append(calls.correlation[order], 2**32), np.append(order, len(order))
    stack, launched = np.append(stack, 0), np.append(calls.start, 0)
    local_bytes = np.append(calls.local_bytes, UNKNOWN)
    first_call = calls.start.min(initial=window.closed)
    answered = np.zeros(len(ids), bool)
    outside_window = without_time = without_launch = earliest_ns = 0
    for stream, kind in _KINDS.items():
        records = raw.columns(stream)
        start, end = records["start"].view(np.int64), records["end"].view(np.int64)
        correlation = records["correlation_id"].astype(np.int64)
        at = np.searchsorted(ids, correlation)
        has_call = ids[at] == correlation
        call = order[np.where(has_call, at, -1)]
        answered[call] = True
        timed = (start > max(window.opened - _PLAUSIBLE_NS, 0)) & (start <= end)
        timed &= end < window.closed + _PLAUSIBLE_NS
        # A launch that races the window's end can come back stamped with the window's beginning.
        timed &= (start >= first_call) | (launched[call] - start < _STALE_NS)
        # Work from a call that is not recorded belongs to the window if the calls around it do.
        inside = has_call | ((at > 0) & (at < len(ids) - 1) & (start < window.closed))
        kept = inside & timed
        outside_window += int((~inside).sum())
        without_time += int((inside & ~timed).sum())
        without_launch += int((kept & ~has_call).sum())
        earliest_ns = max(earliest_ns, int((launched[call] - start)[kept].max(initial=0)))
        records = records if kept.all() else {name: column[kept] for name, column in records.items()}
        builder.add(
            start=records["start"].view(np.int64),
            end=records["end"].view(np.int64),
            kind=kind,
            lane=builder.stream_lanes(records["device_id"], records["stream_id"]),
            correlation=correlation[kept],
            stack=with_captures(stack[call[kept]], records["graph_node_id"]),
            args=_batches(builder, raw.batch_sizes()[kept]) if stream == Stream.COPIES else 0,
            **_described(builder, raw, stream, records, local_bytes[call[kept]]),
        )
    return Tally(outside_window, without_time, without_launch, answered[:-1], earliest_ns)


def _batches(builder: Builder, sizes: NDArray[np.uint32]) -> NDArray[np.intp]:
    args = np.zeros(len(sizes), np.intp)
    distinct, which = np.unique(sizes[sizes > 1], return_inverse=True)
    args[sizes > 1] = builder.args([{"Copies in batch": size} for size in distinct.tolist()])[which]
    return args


def _described(
    builder: Builder, raw: Raw, stream: Stream, records: Columns, local_bytes: NDArray[np.int64]
) -> Columns:
    """The name and detail columns."""
    details = {"graph": records["graph_id"]}
    if stream == Stream.KERNELS:
        name = builder.names(list(map(demangle, raw.texts(Stream.KERNEL_NAMES))), records["name"])
        for part in ("grid", "block"):
            details[part] = np.stack([records[f"{part}_{axis}"] for axis in "xyz"]).T
        details["registers"] = records["registers_per_thread"]
        details["shared_bytes"] = records["static_shared_memory"] + records["dynamic_shared_memory"]
        details["local_bytes"] = local_bytes
    elif stream == Stream.MEMSETS:
        details |= {"bytes": records["bytes"], "destination": _known(records["memory_kind"], MEMORY_KINDS)}
        name = builder.names([f"Memset ({kind})" for kind in MEMORY_KINDS], details["destination"])
    else:
        route = {
            "direction": _known(records["copy_kind"], DIRECTIONS),
            "source": _known(records["src_kind"], MEMORY_KINDS),
            "destination": _known(records["dst_kind"], MEMORY_KINDS),
        }
        routes, which = np.unique(np.stack(list(route.values()), axis=1), axis=0, return_inverse=True)
        name = builder.names([copy_name(*each) for each in routes.tolist()], which.reshape(-1))
        details |= {"bytes": records["bytes"], **route}
        if stream == Stream.PEER_COPIES:
            details |= {
                "source_device": records["src_device_id"],
                "destination_device": records["dst_device_id"],
            }
    return {"name": name, "detail": builder.details(**details)}


def _known(values: NDArray[Any], table: tuple[str, ...]) -> NDArray[Any]:
    """A value that a newer CUPTI added reads as unknown."""
    return np.where(values < len(table), values, 0)
