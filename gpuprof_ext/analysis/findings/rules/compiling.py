"""Rules about compiling, loading and setting up."""

from functools import partial

import numpy as np

from ....model.compiler_events import GRAPH_BREAK, REASON, RECOMPILE
from ....model.events import UNKNOWN, Events, Indices, Kind, Mask, distinct
from ....model.intervals import Spans, Times, union
from ....model.units import counted, format_duration
from ...replay.plan import Plan
from ...tables.groups import covered, durations, launches_of, named, of_kind, sum_by
from .. import remedies
from ..evidence import SUBSTANTIAL, Evidence
from ..finding import Fault
from ..places import calls_of, line_groups
from ..repeats import PLANNED

# With a quarter of the trace gone to start-up, every other share in the report misleads.
_DOMINANT = 0.25
# Compiling or loading a library takes longer than this; a few first allocations do not.
_LEAST_STARTUP_NS = 10_000_000
# A warm-up need not skip the last of start-up, such as one more allocation.
_MOST_OF_IT = 0.99
# The calls on either side of a graph break that its finding zooms to.
_NEAR = 5


def first_call(evidence: Evidence) -> Fault | None:
    gaps = evidence.gaps
    lengths = evidence.startup.within(gaps.start, gaps.end)
    lengths[evidence.repeats.gaps] = 0
    lengths[gaps.touching(covered(evidence.events, _recorded(evidence.events, RECOMPILE)))] = 0
    cost = int(lengths.sum())
    if cost < _LEAST_STARTUP_NS or not evidence.matters(cost, _DOMINANT):
        return None
    earlier = int(evidence.startup.before(np.array([evidence.first_ns]))[0])
    before = f", besides {format_duration(earlier)} before it" if earlier >= _LEAST_STARTUP_NS else ""
    longest, last = np.argmax(lengths), np.searchsorted(np.cumsum(lengths), _MOST_OF_IT * cost)
    return evidence.fault(
        "first-call",
        f"Compiling, loading and setting up took {evidence.of_the_trace(cost)}{before}.",
        skip_the_start(evidence, (gaps.start[last] + gaps.end[last]) // 2),
        cost_ns=cost,
        change=lambda plan: plan.skip(Spans(gaps.start[lengths > 0], gaps.end[lengths > 0])),
        culprits=gaps.next[lengths > 0],
        weights=lengths[lengths > 0],
        zoom=(gaps.start[longest], gaps.end[longest]),
    )


def recompiling(evidence: Evidence) -> Fault | None:
    told, seen = _told_by_dynamo(evidence), _seen_in_stalls(evidence)
    # Both can be the same recompiles, of which dynamo knows more.
    return told if told and (not seen or seen.finding.cost_ns <= 2 * told.finding.cost_ns) else seen


def _told_by_dynamo(evidence: Evidence) -> Fault | None:
    events = evidence.events
    if not len(recompiles := _recorded(events, RECOMPILE)):
        return None
    lengths = durations(events, recompiles)
    worst = _at_worst_line(events, recompiles, lengths)
    return evidence.fault(
        "recompiling",
        f"torch.compile compiled code again {counted(len(recompiles), 'time')}, which took "
        f"{format_duration(int(lengths.sum()))}.{_reason(events, recompiles[worst][-1])}",
        remedies.COMPILE_ONCE.torch,
        cost_ns=int(lengths.sum()),
        change=lambda plan: plan.skip(covered(events, recompiles)),
        always=True,
        culprits=recompiles[worst],
        weights=lengths[worst],
    )


def _seen_in_stalls(evidence: Evidence) -> Fault | None:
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
    return evidence.fault(
        "recompiling",
        f"Code was compiled or planned {often}, which took {evidence.of_the_trace(cost)}. "
        "No warm-up removes it.",
        evidence.say(remedies.PLAN_ATTENTION_ONCE if attention else remedies.COMPILE_ONCE),
        cost_ns=cost,
        change=lambda plan: plan.skip(Spans(start, end)),
        culprits=following,
        weights=lengths,
        zoom=(start[typical], end[typical]),
    )


def graph_break(evidence: Evidence) -> Fault | None:
    events, gaps = evidence.events, evidence.gaps
    if not len(breaks := _recorded(events, GRAPH_BREAK)):
        return None
    # A break is told at the launch next to it, and the GPU runs dry before the launch that follows.
    times = events.start[breaks]
    waiting = Spans(events.end[calls_of(events, gaps.previous)], events.end[calls_of(events, gaps.next)])
    at = np.searchsorted(np.maximum.accumulate(waiting.end), times, side="right")
    at[np.append(waiting.start, 0)[at] > times] = len(gaps.start)
    idle = np.append(evidence.starved_ns, 0)
    worst = _at_worst_line(events, breaks, idle[at] + 1)
    places = len(np.unique(events.stack[breaks]))
    others = f" It breaks in {counted(places - 1, 'other place')} too." if places > 1 else ""
    chosen = breaks[worst]
    call = int(np.searchsorted(events.start[evidence.calls], times[worst][-1]))
    near = evidence.calls[max(call - _NEAR, 0) : call + _NEAR]
    return evidence.fault(
        "graph-break",
        f"torch.compile's graph breaks here, and the trace passes the break {counted(len(chosen), 'time')}."
        f"{_reason(events, chosen[0])}{others}",
        "Move what dynamo cannot trace out of the compiled function, so that kernels can fuse across it. "
        'TORCH_LOGS="graph_breaks" explains each break, and fullgraph=True makes them errors.',
        cost_ns=int(idle[np.unique(at)].sum()),
        change=partial(_mend, evidence, times),
        assuming="the host's time at the breaks goes, and a pointwise kernel after one joins that before it",
        always=True,
        culprits=chosen,
        weights=idle[at][worst],
        zoom=evidence.stretch(near, len(near)) if len(near) else None,
    )


def _mend(evidence: Evidence, times: Times, plan: Plan) -> None:
    events = evidence.events
    launches = distinct(launches_of(events, evidence.work))
    launches, at = _after_breaks(launches, events.end[launches], times)
    start = events.end[launches[at - 1]]
    plan.skip(union(start, np.maximum(start, events.start[launches[at]])))
    kernels = evidence.kernels[events.launch[evidence.kernels] != UNKNOWN]
    kernels, after = _after_breaks(kernels, events.end[events.launch[kernels]], times)
    pointwise = named(events, kernels, lambda name: name.startswith("triton_poi_"))
    plan.remove(kernels[after[pointwise[after] & pointwise[after - 1]]])


def _after_breaks(which: Indices, launched: Times, breaks: Times) -> tuple[Indices, Indices]:
    """The events in the order of their launches, and the positions of those that follow a break."""
    order = np.argsort(launched, kind="stable")
    at = distinct(np.searchsorted(launched[order], breaks, side="right"))
    return which[order], at[(at > 0) & (at < len(which))]


def _recorded(events: Events, name: str) -> Indices:
    others = of_kind(events, Kind.OTHER)
    return others[named(events, others, name.__eq__)]


def _at_worst_line(events: Events, which: Indices, weights: Times) -> Mask:
    line = line_groups(events, which)
    chosen: Mask = line == np.argmax(sum_by(line, weights))
    return chosen


def _reason(events: Events, event: int) -> str:
    reason = str(events.arg_sets[events.args[event]].get(REASON, ""))
    return f" Dynamo's reason: {reason.rstrip('.')}." if reason else ""


def skip_the_start(evidence: Evidence, until: int) -> str:
    """A warm-up by steps is advised only if it leaves a step to record."""
    advice = "Run the code once in the same process before you trace it"
    steps = max(int(np.searchsorted(evidence.step_starts, until, side="right")), 1)
    if steps >= len(evidence.step_starts):
        return f"{advice}."
    if evidence.is_foreign:
        return f"{advice}, or start the profiler {counted(steps, 'step')} later."
    return f"{advice}, or skip {counted(steps, 'step')} with --warmup {steps}."
