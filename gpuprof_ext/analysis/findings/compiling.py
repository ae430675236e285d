"""Rules about compiling, loading and setting up."""

import numpy as np

from ...model.units import counted, format_duration
from ..groups import named
from . import remedies
from .finding import Finding
from .repeats import PLANNED
from .scene import SUBSTANTIAL, Scene

# With a quarter of the trace gone to start-up, every other share in the report misleads.
_DOMINANT = 0.25
# Compiling or loading a library takes longer than this; a few first allocations do not.
_LEAST_STARTUP_NS = 10_000_000
# A warm-up need not skip the last of start-up, such as one more allocation.
_MOST_OF_IT = 0.99


def first_call(scene: Scene) -> Finding | None:
    gaps = scene.gaps
    lengths = scene.startup.within(gaps.start, gaps.end)
    lengths[scene.repeats.gaps] = 0
    cost = int(lengths.sum())
    if cost < _LEAST_STARTUP_NS or not scene.matters(cost, _DOMINANT):
        return None
    earlier = int(scene.startup.before(scene.busy.start[:1])[0])
    before = f", besides {format_duration(earlier)} before it" if earlier >= _LEAST_STARTUP_NS else ""
    longest, last = np.argmax(lengths), np.searchsorted(np.cumsum(lengths), _MOST_OF_IT * cost)
    return scene.finding(
        "first-call",
        f"Compiling, loading and setting up took {scene.of_the_trace(cost)}{before}.",
        skip_the_start(scene, (gaps.start[last] + gaps.end[last]) // 2),
        cost_ns=cost,
        culprits=gaps.next[lengths > 0],
        weights=lengths[lengths > 0],
        zoom=(gaps.start[longest], gaps.end[longest]),
    )


def recompiling(scene: Scene) -> Finding | None:
    chosen, rounds, steps = scene.repeats
    start, end, following = (column[chosen] for column in (scene.gaps.start, scene.gaps.end, scene.gaps.next))
    lengths = end - start
    cost = int(lengths.sum())
    if cost < _LEAST_STARTUP_NS or not scene.matters(cost, SUBSTANTIAL):
        return None
    often = (
        f"in {rounds:,} of {steps:,} steps" if steps else f"{rounds:,} times for kernels that had run before"
    )
    attention = 2 * lengths[named(scene.events, following, PLANNED.search)].sum() > cost
    typical = np.argsort(lengths)[-max(rounds // 2, 1)]
    return scene.finding(
        "recompiling",
        f"Code was compiled or planned {often}, which took {scene.of_the_trace(cost)}. "
        "No warm-up removes it.",
        scene.say(remedies.PLAN_ATTENTION_ONCE if attention else remedies.COMPILE_ONCE),
        cost_ns=cost,
        culprits=following,
        weights=lengths,
        zoom=(start[typical], end[typical]),
    )


def skip_the_start(scene: Scene, until: int) -> str:
    """A warm-up by steps is advised only if it leaves a step to record."""
    advice = "Run the code once in the same process before you trace it"
    steps = max(int(np.searchsorted(scene.step_starts, until, side="right")), 1)
    if steps >= len(scene.step_starts):
        return f"{advice}."
    if scene.is_foreign:
        return f"{advice}, or start the profiler {counted(steps, 'step')} later."
    return f"{advice}, or skip {counted(steps, 'step')} with --warmup {steps}."
