"""Rules about a GPU that waits for its host's launches and allocations."""

import re
from functools import partial

import numpy as np

from ....model.calls import GRAPH_LAUNCH
from ....model.events import Indices, Mask
from ....model.units import format_duration
from ...replay.plan import Plan
from ...tables.groups import covered, durations, launches_of, named
from ...tables.idle import STALL_NS
from .. import remedies, speeds
from ..evidence import LOOP, MANY, SUBSTANTIAL, Evidence
from ..finding import Fault

# Waits that are further apart than this, as one in each step, leave enough between them to capture.
_LAUNCHES_OF_A_GRAPH = 100
# With this share of the kernels' time in graphs, the user has taken the advice to capture one.
_GRAPHED = 0.25
# A sound loop has none at all, so even a little is worth knowing.
_CHURN_SHARE = 0.015
# These calls are short, but change the page tables, and so slow the host for this many times their length.
_ALLOCATORS_REACH = 8
_PINNED = re.compile(r"Host")


def launch_bound(evidence: Evidence) -> Fault | None:
    events, gaps = evidence.events, evidence.gaps
    # Gaps around waits, allocations and transfers have rules of their own.
    otherwise = np.concatenate([evidence.waits, evidence.allocator_calls])
    chosen = (evidence.starved_ns > 0) & (gaps.end - gaps.start < STALL_NS)
    chosen &= ~gaps.touching(covered(events, otherwise))
    chosen &= ~np.isin(gaps.next, evidence.copies_going("HtoD", "DtoH"), kind="table")
    late, waited = gaps.next[chosen], evidence.starved_ns[chosen]
    cost = int(waited.sum())
    if len(late) < MANY or not evidence.matters(cost, SUBSTANTIAL):
        return None
    wait, work = float(np.median(waited)), float(np.median(durations(events, late)))
    if work > wait:  # the kernels are not short
        return None
    stops = len(evidence.stops.times)
    obstacle = ""
    if stops >= max(LOOP, len(late) / _LAUNCHES_OF_A_GRAPH):
        obstacle = f" A graph ends at each wait for the GPU, and there were {stops:,}: remove those first."
    return evidence.fault(
        "launch-bound",
        f"The GPU waited for {len(late):,} launches, {evidence.of_the_trace(cost)}: it typically waited "
        f"{format_duration(wait)} and then worked {format_duration(work)}.",
        _remedy_for_launches(evidence, late) + obstacle,
        cost_ns=cost,
        change=partial(_capture, evidence),
        assuming="the work between two waits becomes one CUDA graph, with the same kernels",
        least_gain=SUBSTANTIAL,
        culprits=late,
        weights=waited,
        zoom=evidence.stretch(late, MANY),
        mirrored=True,
    )


def allocator_churn(evidence: Evidence) -> Fault | None:
    events, calls = evidence.events, evidence.allocator_calls
    if evidence.allocator_rounds < LOOP:
        return None
    idle = np.maximum(
        evidence.idle_within(calls) - evidence.building.within(events.start[calls], events.end[calls]), 0
    )
    cost = int(idle.sum())
    if not evidence.matters(cost, _CHURN_SHARE):
        return None
    pinned = 2 * idle[named(events, calls, _PINNED.search)].sum() > cost
    return evidence.fault(
        "allocator-churn",
        f"Memory went back to the driver and was asked for again {evidence.allocator_rounds:,} times. "
        f"The GPU stood still in {len(calls):,} calls to allocate and free it, "
        f"{evidence.of_the_trace(cost)}.",
        "Pinning host memory is slow: pin one buffer before the loop, and reuse it."
        if pinned
        else evidence.say(remedies.KEEP_MEMORY),
        cost_ns=cost,
        change=partial(_keep_memory, evidence),
        least_gain=_CHURN_SHARE,
        culprits=calls,
        weights=idle,
        zoom=evidence.stretch(calls, 2 * LOOP),
    )


def _keep_memory(evidence: Evidence, plan: Plan) -> None:
    plan.remove(evidence.allocator_calls)
    plan.warm_after(covered(evidence.events, evidence.allocator_calls), _ALLOCATORS_REACH)


def _capture(evidence: Evidence, plan: Plan) -> None:
    """Waits, allocations and transfers have rules of their own."""
    transfers = launches_of(evidence.events, evidence.copies_going("HtoD", "DtoH"))
    stay = np.concatenate([evidence.waits, evidence.allocator_calls, transfers])
    calls = evidence.calls[~np.isin(evidence.calls, stay, kind="table")]
    plan.capture(calls, speeds.GRAPH_NODE_NS, speeds.GRAPH_GAP_NS)


def _remedy_for_launches(evidence: Evidence, late: Indices) -> str:
    # XLA makes its own graphs.
    if evidence.framework == "jax" or not len(evidence.calls_named(GRAPH_LAUNCH)):
        return evidence.say(remedies.FEWER_LAUNCHES)
    if _in_graph(evidence, late).mean() > 1 / 2:
        return "These launches are already CUDA graphs, but small ones. Capture more work in each."
    times = durations(evidence.events, evidence.kernels)
    if times[_in_graph(evidence, evidence.kernels)].sum() > _GRAPHED * times.sum():
        return (
            "Much of the work already runs in CUDA graphs, and these launches lie between them. Move them "
            "into the graphs, or give each round a larger batch."
        )
    return evidence.say(remedies.FEWER_LAUNCHES)


def _in_graph(evidence: Evidence, work: Indices) -> Mask:
    launches = evidence.events.launch[work]
    return np.isin(launches, evidence.calls_named(GRAPH_LAUNCH), kind="table")
