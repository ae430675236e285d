"""Rules about a GPU that waits for its host's launches and allocations."""

import re

import numpy as np

from ...model.events import Indices, Mask
from ...model.units import format_duration
from ..groups import covered, durations, named
from ..idle import STALL_NS
from . import remedies
from .finding import Finding
from .scene import LOOP, MANY, SUBSTANTIAL, Scene
from .waits import repeated_waits

# Waits that are further apart than this, as one in each step, leave enough between them to capture.
_LAUNCHES_OF_A_GRAPH = 100
# With this share of the kernels' time in graphs, the user has taken the advice to capture one.
_GRAPHED = 0.25
_GRAPH_LAUNCH = re.compile(r"GraphLaunch")
_PINNED = re.compile(r"Host")


def launch_bound(scene: Scene) -> Finding | None:
    events, gaps = scene.events, scene.gaps
    # Gaps around waits, allocations and transfers have rules of their own.
    otherwise = np.concatenate([scene.waits, scene.allocator_calls])
    chosen = (scene.starved_ns > 0) & (gaps.end - gaps.start < STALL_NS)
    chosen &= ~gaps.touching(covered(events, otherwise))
    chosen &= ~np.isin(gaps.next, scene.copies_going("HtoD", "DtoH"), kind="table")
    late, waited = gaps.next[chosen], scene.starved_ns[chosen]
    cost = int(waited.sum())
    if len(late) < MANY or not scene.matters(cost, SUBSTANTIAL):
        return None
    wait, work = float(np.median(waited)), float(np.median(durations(events, late)))
    if work > wait:  # the kernels are not short
        return None
    stops = len(repeated_waits(scene)[2])
    obstacle = ""
    if stops >= max(LOOP, len(late) / _LAUNCHES_OF_A_GRAPH):
        obstacle = f" A graph ends at each wait for the GPU, and there were {stops:,}: remove those first."
    return scene.finding(
        "launch-bound",
        f"The GPU waited for {len(late):,} launches, {scene.of_the_trace(cost)}: it typically waited "
        f"{format_duration(wait)} and then worked {format_duration(work)}.",
        _remedy_for_launches(scene, late) + obstacle,
        cost_ns=cost,
        culprits=late,
        weights=waited,
        zoom=scene.stretch(late, MANY),
        mirrored=True,
    )


def allocator_churn(scene: Scene) -> Finding | None:
    events, calls = scene.events, scene.allocator_calls
    if scene.allocator_rounds < LOOP:
        return None
    idle = np.maximum(
        scene.idle_within(calls) - scene.building.within(events.start[calls], events.end[calls]), 0
    )
    cost = int(idle.sum())
    if not scene.matters(cost):
        return None
    pinned = 2 * idle[named(events, calls, _PINNED.search)].sum() > cost
    return scene.finding(
        "allocator-churn",
        f"Memory went back to the driver and was asked for again {scene.allocator_rounds:,} times. The GPU "
        f"stood still in {len(calls):,} calls to allocate and free it, {scene.of_the_trace(cost)}.",
        "Pinning host memory is slow: pin one buffer before the loop, and reuse it."
        if pinned
        else scene.say(remedies.KEEP_MEMORY),
        cost_ns=cost,
        culprits=calls,
        weights=idle,
        zoom=scene.stretch(calls, 2 * LOOP),
    )


def _remedy_for_launches(scene: Scene, late: Indices) -> str:
    if scene.framework == "jax" or not len(scene.calls_named(_GRAPH_LAUNCH)):  # XLA makes its own graphs
        return scene.say(remedies.FEWER_LAUNCHES)
    if _in_graph(scene, late).mean() > 1 / 2:
        return "These launches are already CUDA graphs, but small ones. Capture more work in each."
    times = durations(scene.events, scene.kernels)
    if times[_in_graph(scene, scene.kernels)].sum() > _GRAPHED * times.sum():
        return (
            "Much of the work already runs in CUDA graphs, and these launches lie between them. Move them "
            "into the graphs, or give each round a larger batch."
        )
    return scene.say(remedies.FEWER_LAUNCHES)


def _in_graph(scene: Scene, work: Indices) -> Mask:
    launches = scene.events.launch[work]
    return np.isin(launches, scene.calls_named(_GRAPH_LAUNCH), kind="table")
