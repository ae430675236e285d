"""Rules about kernels that leave most of the GPU unused."""

import re

import numpy as np

from ....model.events import Events, Indices
from ....model.intervals import Times, union
from ....model.kernel_names import is_communication, short_name
from ....model.provenance import Gpu
from ....model.units import counted, format_duration, format_share
from ...replay.plan import Plan
from ...tables.groups import covered, durations, named, shared_ns, sum_by
from .. import remedies
from ..evidence import COSTLY_KERNEL_NS, SUBSTANTIAL, Evidence
from ..finding import Fault

# A block runs on one multiprocessor. Libraries choose grids of half the GPU on purpose, but not of a quarter.
_FEW_MULTIPROCESSORS = 0.25
# These have a block for each channel, however large the batch. Their remedy is another layout.
_BY_CHANNEL = re.compile(r"batch_norm_(backward|collect_statistics)_kernel|bn_(fw_tr|bw)_1C11")


def small_grid(evidence: Evidence) -> Fault | None:
    return worst([_small_grid(evidence, gpu, kernels) for gpu, kernels in evidence.devices()])


def exposed_communication(evidence: Evidence) -> Fault | None:
    return worst([_exposed_communication(evidence, kernels) for _, kernels in evidence.devices()])


def _small_grid(evidence: Evidence, gpu: Gpu, kernels: Indices) -> Fault | None:
    events = evidence.events
    if not gpu.multiprocessors:
        return None
    costly = kernels[durations(events, kernels) >= COSTLY_KERNEL_NS]
    grids = events.detail_of("grid", costly)
    blocks = np.where((grids > 0).all(axis=1), grids.prod(axis=1, dtype=float), np.inf)
    # Collectives use few blocks by design, to leave room for compute.
    small = (blocks <= _FEW_MULTIPROCESSORS * gpu.multiprocessors) & ~named(events, costly, is_communication)
    small &= ~named(events, costly, _BY_CHANNEL.search)
    if not small.any():
        return None
    culprits, blocks = costly[small], blocks[small]
    unused = (_alone_ns(events, culprits, kernels) * (1 - blocks / gpu.multiprocessors)).astype(np.int64)
    if not evidence.matters(int(unused.sum()), SUBSTANTIAL):
        return None
    name, its = costliest(events, culprits, unused)
    times = durations(events, culprits)
    return evidence.fault(
        "small-grid",
        f"{counted(len(culprits), 'kernel')} ran for {format_duration(times.sum())} "
        f"on a small part of the GPU. The costliest, {name}, has "
        f"{counted(int(np.median(blocks[its])), 'block')} for {gpu.multiprocessors} multiprocessors.",
        "Give each launch more independent work: a larger batch, many inputs in one call, or a grid of at "
        f"least {gpu.multiprocessors} blocks.",
        cost_ns=int(unused.sum()),
        change=lambda plan: plan.speed_up(culprits, times / (times - unused)),
        assuming="their work spreads over all multiprocessors",
        culprits=culprits[its],
        weights=unused[its],
    )


def _exposed_communication(evidence: Evidence, kernels: Indices) -> Fault | None:
    events = evidence.events
    communicates = named(events, kernels, is_communication)
    if not communicates.any():
        return None
    collectives = kernels[communicates]
    communication, compute = covered(events, collectives), covered(events, kernels[~communicates])
    cost = communication.total - shared_ns(compute, communication)
    if not evidence.matters(cost, SUBSTANTIAL):
        return None
    exposed = durations(events, collectives) - compute.within(
        events.start[collectives], events.end[collectives]
    )
    name, its = costliest(events, collectives, exposed)
    # Only compute that hides no collective yet can hide one.
    hidden = min((compute.total - shared_ns(compute, communication)) / cost, 1)
    return evidence.fault(
        "exposed-communication",
        f"{counted(len(collectives), 'collective')} took {format_duration(communication.total)}, "
        f"{format_share(cost, communication.total)} of it with no compute beside them, above all "
        f"{name}. That includes any wait for a slower rank.",
        f"Look for a straggler with `gpuprof ranks`. If there is none, {evidence.say(remedies.OVERLAP)}",
        cost_ns=cost,
        change=lambda plan: plan.hide(collectives, (exposed * (1 - hidden)).astype(np.int64)),
        assuming="they run beside the compute as far as there is any, and do not slow it",
        always=True,  # a straggler may be the cause, which one process cannot show
        culprits=collectives[its],
        weights=exposed[its],
    )


def worst(faults: list[Fault | None]) -> Fault | None:
    """Of a process's GPUs. The remedy is applied on all of them."""
    found = [fault for fault in faults if fault]

    def change(plan: Plan) -> None:
        for each in filter(None, (fault.change for fault in found)):
            each(plan)

    return max(found, key=lambda fault: fault.finding.cost_ns)._replace(change=change) if found else None


def _alone_ns(events: Events, chosen: Indices, kernels: Indices) -> Times:
    """How long each chosen kernel ran with no other beside it. Small grids side by side do fill a GPU."""
    start, end = np.sort(events.start[kernels])[1:], np.sort(events.end[kernels])[:-1]
    crowded = union(start[start < end], end[start < end])
    return durations(events, chosen) - crowded.within(events.start[chosen], events.end[chosen])


def costliest(events: Events, kernels: Indices, weights: Times) -> tuple[str, Indices]:
    """The short name that has the most weight, and its positions among the kernels."""
    name = np.argmax(sum_by(events.name[kernels], weights))
    return short_name(events.names[name]), np.flatnonzero(events.name[kernels] == name)
