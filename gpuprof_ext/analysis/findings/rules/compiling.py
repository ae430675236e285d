"""Rules about compiling, loading and setting up."""

import numpy as np

from ....model.units import counted, format_duration
from ...tables.groups import named
from .. import remedies
from ..evidence import SUBSTANTIAL, Evidence
from ..finding import Finding
from ..repeats import PLANNED

# With a quarter of the trace gone to start-up, every other share in the report misleads.
_DOMINANT = 0.25
# Compiling or loading a library takes longer than this; a few first allocations do not.
_LEAST_STARTUP_NS = 10_000_000
# A warm-up need not skip the last of start-up, such as one more allocation.
_MOST_OF_IT = 0.99


def first_call(evidence: Evidence) -> Finding | None:
    gaps = evidence.gaps
    lengths = evidence.startup.within(gaps.start, gaps.end)
    lengths[evidence.repeats.gaps] = 0
    cost = int(lengths.sum())
    if cost < _LEAST_STARTUP_NS or not evidence.matters(cost, _DOMINANT):
        return None
    earlier = int(evidence.startup.before(evidence.busy.start[:1])[0])
    before = f", besides {format_duration(earlier)} before it" if earlier >= _LEAST_STARTUP_NS else ""
    longest, last = np.argmax(lengths), np.searchsorted(np.cumsum(lengths), _MOST_OF_IT * cost)
    return evidence.finding(
        "first-call",
        f"Compiling, loading and setting up took {evidence.of_the_trace(cost)}{before}.",
        skip_the_start(evidence, (gaps.start[last] + gaps.end[last]) // 2),
        cost_ns=cost,
        culprits=gaps.next[lengths > 0],
        weights=lengths[lengths > 0],
        zoom=(gaps.start[longest], gaps.end[longest]),
    )


def recompiling(evidence: Evidence) -> Finding | None:
    chosen, rounds, steps = evidence.repeats
    start, end, following = (
        column[chosen] for column in (evidence.gaps.start, evidence.gaps.end, evidence.gaps.next)
    )
    lengths = end - start
    cost = int(lengths.sum())
    if cost < _LEAST_STARTUP_NS or not evidence.matters(cost, SUBSTANTIAL):
        return None
    often = (
        f"in {rounds:,} of {steps:,} steps" if steps else f"{rounds:,} times for kernels that had run before"
    )
    attention = 2 * lengths[named(evidence.events, following, PLANNED.search)].sum() > cost
    typical = np.argsort(lengths)[-max(rounds // 2, 1)]
    return evidence.finding(
        "recompiling",
        f"Code was compiled or planned {often}, which took {evidence.of_the_trace(cost)}. "
        "No warm-up removes it.",
        evidence.say(remedies.PLAN_ATTENTION_ONCE if attention else remedies.COMPILE_ONCE),
        cost_ns=cost,
        culprits=following,
        weights=lengths,
        zoom=(start[typical], end[typical]),
    )


def skip_the_start(evidence: Evidence, until: int) -> str:
    """A warm-up by steps is advised only if it leaves a step to record."""
    advice = "Run the code once in the same process before you trace it"
    steps = max(int(np.searchsorted(evidence.step_starts, until, side="right")), 1)
    if steps >= len(evidence.step_starts):
        return f"{advice}."
    if evidence.is_foreign:
        return f"{advice}, or start the profiler {counted(steps, 'step')} later."
    return f"{advice}, or skip {counted(steps, 'step')} with --warmup {steps}."
