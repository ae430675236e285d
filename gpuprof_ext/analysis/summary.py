"""A trace in a dozen numbers. GPU events are kernels, copies and memsets."""

from dataclasses import dataclass

import numpy as np

from ..model.events import CALL_KINDS, GPU_KINDS, UNKNOWN, Events, Kind
from ..model.kernel_names import is_communication
from .groups import covered, durations, named, of_kind, shared_ns, split_by_device


@dataclass(frozen=True)
class DeviceRow:
    """One GPU of one process."""

    pid: int
    rank: int | None
    device: int
    name: str
    busy_ns: int


@dataclass(frozen=True)
class Summary:
    kernels: int
    memcpys: int
    memsets: int
    runtime_calls: int  # host calls to the CUDA runtime or driver
    kernel_ns: int  # the sum of kernel durations
    busy_ns: int  # the union of GPU events, all devices together
    span_ns: int  # first GPU start to last GPU end
    memcpy_bytes: int  # the sum of known sizes
    memcpys_without_bytes: int
    streams: int
    comm_ns: int  # the union of communication kernels
    overlap_ns: int  # the part of that during which another kind of kernel ran
    devices: list[DeviceRow]
    warnings: list[str]


def summarize(events: Events) -> Summary:
    counts = np.bincount(events.kind, minlength=len(Kind)).tolist()
    work = of_kind(events, *GPU_KINDS)
    kinds = events.kind[work]
    kernels = work[kinds == Kind.KERNEL]
    sizes = events.detail_of("bytes", work[kinds == Kind.MEMCPY])
    busy = covered(events, work)
    communicates = named(events, kernels, is_communication)
    communication = covered(events, kernels[communicates])
    overlap = shared_ns(covered(events, kernels[~communicates]), communication) if communicates.any() else 0
    return Summary(
        kernels=counts[Kind.KERNEL],
        memcpys=counts[Kind.MEMCPY],
        memsets=counts[Kind.MEMSET],
        runtime_calls=sum(counts[kind] for kind in CALL_KINDS),
        kernel_ns=int(durations(events, kernels).sum()),
        busy_ns=busy.total,
        span_ns=int(busy.end[-1] - busy.start[0]) if len(work) else 0,
        memcpy_bytes=int(sizes[sizes != UNKNOWN].sum()),
        memcpys_without_bytes=int((sizes == UNKNOWN).sum()),
        streams=int(np.count_nonzero(np.bincount(events.lane[work]))),
        comm_ns=communication.total,
        overlap_ns=overlap,
        devices=[
            _device_row(
                events, process, device, (busy if len(own) == len(work) else covered(events, own)).total
            )
            for process, device, own in split_by_device(events, work)
        ],
        warnings=list(events.warnings),
    )


def _device_row(events: Events, process: int, device: int, busy_ns: int) -> DeviceRow:
    owner = events.processes[process]
    name = next((gpu.name for gpu in owner.gpus if gpu.index == device), "")
    return DeviceRow(owner.pid, owner.rank, device, name, busy_ns)
