"""Steps for a trace in which none were marked, from what repeats in it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...model.causes.projection import positions_by, work_by_launch
from ...model.combine import intern
from ...model.events import Events, Indices, Kind, Mask, user_frames
from ...model.intervals import Times
from ...model.source.stacks import OPTIMIZER, modules_of
from .groups import classify, in_order, named, of_kind, split_by
from .modules import module_calls

# Arguments of an inferred step.
INFERRED_FROM, PHASE = "Inferred from", "Phase"
BY_OPTIMIZER = "the optimizer's steps"
# Anything may be called twice.
_LEAST_CALLS = 3
# A first or last step with less than this share of its neighbour's kernels was cut by the window.
_WHOLE = 0.9
_GENERATES = re.compile(r"\bgenerate\w*\(")


class _Launches(NamedTuple):
    """One process's GPU work, in the order of its launches."""

    time: Times
    end: Times
    form: Indices  # equal for the same kernel from the same code
    stack: Indices
    kernels: Indices  # how many came before each, and in all


class _Found(NamedTuple):
    source: str
    start: Times
    end: Times
    lane: int
    phases: list[str]


def with_inferred_steps(events: Events) -> Events:
    """Adds STEP events after all others. Nothing keeps them: an export holds only what was recorded."""
    if (events.kind == Kind.STEP).any():
        return events
    work = work_by_launch(events)
    found = list(filter(None, (_steps(events, *own) for own in split_by(events.process_of(work), work))))
    if not found:
        return events
    kinds: dict[tuple[str, str], int] = {}
    args = intern(kinds, ((each.source, phase) for each in found for phase in each.phases))
    numbers = np.concatenate([np.arange(len(each.start)) for each in found])
    added = Events.of(
        start=np.concatenate([each.start for each in found]),
        end=np.concatenate([each.end for each in found]),
        kind=np.full(len(args), Kind.STEP),
        name=len(events.names) + numbers,
        lane=np.concatenate([np.full(len(each.start), each.lane) for each in found]),
        args=len(events.arg_sets) + args,
    )
    return events.plus(
        added,
        names=(*events.names, *(f"Inferred step #{number}" for number in range(numbers.max() + 1))),
        arg_sets=(*events.arg_sets, *({INFERRED_FROM: source, PHASE: phase} for source, phase in kinds)),
    )


def _steps(events: Events, process: int, work: Indices) -> _Found | None:
    calls, stack = events.launch[work], events.stack[work].astype(np.intp)
    # Within a library, all work has the same line.
    form = classify(stack, events.name[work])[0]
    kernels = np.append(0, np.cumsum(events.kind[work] == Kind.KERNEL))
    launches = _Launches(events.start[calls], events.end[calls], form, stack, kernels)
    for source, anchors in _candidates(events, process, work, launches):
        if source == BY_OPTIMIZER:
            cuts = _ending_with(launches, events.end[anchors])
        else:
            cuts = _starting_with(launches, events.start[anchors])
        counts = np.diff(kernels[np.searchsorted(launches.time, cuts)])
        whole = counts > 0
        if source == BY_OPTIMIZER or not _begins_whole(launches, cuts):
            whole[0] &= counts[0] >= _WHOLE * counts[1:].min()
        whole[-1] &= source == BY_OPTIMIZER or counts[-1] >= _WHOLE * counts[-2]
        # Something that repeats in a corner of the trace is not its step.
        if whole.sum() >= 2 and 3 * counts[whole].sum() >= kernels[-1]:
            phases = np.full(len(counts), "") if source == BY_OPTIMIZER else _phases(events, launches, cuts)
            lane = int(events.lane[anchors[0]])
            return _Found(source, cuts[:-1][whole], cuts[1:][whole], lane, phases[whole].tolist())
    return None


def _candidates(
    events: Events, process: int, work: Indices, launches: _Launches
) -> Iterator[tuple[str, Indices]]:
    """Host events that come once in each step, the most telling first."""

    def own(which: Indices) -> Indices:
        return in_order(events, which[events.process_of(which) == process])

    ranges, slices = own(of_kind(events, Kind.RANGE)), own(of_kind(events, Kind.PYTHON))
    optimizers = slices[named(events, slices, OPTIMIZER.function.__eq__)]
    if not len(optimizers):
        optimizers = ranges[named(events, ranges, lambda name: name.startswith("Optimizer.step#"))]
    if len(optimizers := _outermost(events, optimizers)):
        # Of several optimizers, each on its own line, the one that steps least often ends the step.
        first = np.minimum(np.searchsorted(launches.time, events.start[optimizers]), len(work) - 1)
        stacks = (events.stacks[stack] for stack in launches.stack[first].tolist())
        sites = intern({}, (tuple(user_frames(stack)) for stack in stacks))
        groups = [optimizers[part] for part in positions_by(sites).values() if len(part) >= 2]
        for group in sorted(groups, key=lambda group: (len(group), -events.start[group[-1]]))[:2]:
            yield BY_OPTIMIZER, group

    calls = own(module_calls(events))
    chains = {stack: modules_of(events.stacks[stack]) for stack in np.unique(events.stack[calls]).tolist()}
    is_model = np.isin(events.stack[calls], [stack for stack, chain in chains.items() if len(chain) == 1])
    # A model is the same wherever it is called: a prefill has its own line.
    model = np.zeros(len(events.stacks), np.intp)
    model[list(chains)] = intern({}, chains.values())
    if len(group := _busiest(events, launches, calls[is_model], model[events.stack[calls[is_model]]])):
        yield f"the calls of {chains[events.stack[group[0]]][0].function}", group
    runs = ranges[named(events, ranges, lambda name: name.startswith(("XlaModule", "jit(")))]
    if len(group := _busiest(events, launches, runs, events.name[runs])):
        yield "the runs of an XLA module", group
    graphs = events.detail_of("graph", work)
    if (graphs > 0).any():
        ids, counts = np.unique(graphs[graphs > 0], return_counts=True)
        replays = np.unique(events.launch[work[graphs == ids[counts.argmax()]]])
        if len(replays) >= _LEAST_CALLS:
            yield "the replays of a CUDA graph", in_order(events, replays)


def _outermost(events: Events, which: Indices) -> Indices:
    reached = np.maximum.accumulate(events.end[which])
    return np.append(which[:1], which[1:][events.start[which[1:]] >= reached[:-1]])


def _busiest(events: Events, launches: _Launches, scopes: Indices, keys: Any) -> Indices:
    """Of the groups of scopes that repeat, the one in which most kernels were launched."""
    groups = [_outermost(events, scopes[part]) for part in positions_by(keys).values()]

    def kernels(group: Indices) -> int:
        first, stop = np.searchsorted(launches.time, (events.start[group], events.end[group]))
        return int((launches.kernels[stop] - launches.kernels[first]).sum())

    return max((group for group in groups if len(group) >= _LEAST_CALLS), key=kernels, default=scopes[:0])


def _begins_whole(launches: _Launches, cuts: Times) -> bool:
    """A first call may launch less than the others, as a prefill does. A cut one begins in its middle."""
    first, second = np.minimum(np.searchsorted(launches.time, cuts[:2]), len(launches.time) - 1)
    return bool(first > 0 or launches.form[first] == launches.form[second])


def _ending_with(launches: _Launches, ends: Times) -> Times:
    """The first step begins with the first work that the second has too, and so without the set-up."""
    first, stop = np.searchsorted(launches.time, ends[:2])
    alike = np.isin(launches.form[:first], launches.form[first:stop])
    return np.append(launches.time[:first][alike].min(initial=ends[0]), ends)


def _starting_with(launches: _Launches, starts: Times) -> Times:
    """The last step ends with the last work that the one before has too."""
    first, stop = np.searchsorted(launches.time, starts[-2:])
    alike = np.isin(launches.form[stop:], launches.form[first:stop])
    return np.append(starts, launches.end[stop:][alike].max(initial=starts[-1]) + 1)


def _phases(events: Events, launches: _Launches, cuts: Times) -> Any:
    """Under generate(), a prefill is a call that follows more work, and other work, than tokens do."""
    count, bounds = len(cuts) - 1, np.searchsorted(launches.time, cuts)
    stack = launches.stack[bounds[0] : bounds[-1]]
    used = np.unique(stack).tolist()
    frames = {frame for index in used for frame in events.stacks[index]}
    if not any(frame.function == "generate" or _GENERATES.search(frame.source) for frame in frames):
        return np.full(count, "")
    step = np.repeat(np.arange(count), np.diff(bounds))
    outside = np.isin(stack, [index for index in used if not modules_of(events.stacks[index])])
    between = np.bincount(step[outside], minlength=count)
    form = launches.form[bounds[0] : bounds[-1]][outside]
    form, step = np.divmod(np.unique(form * count + step[outside]), count)
    is_prefill: Mask = np.zeros(count + 1, bool)
    is_prefill[1 + step[2 * np.bincount(form)[form] < count - 1]] = True
    is_prefill[1:] &= between > np.median(between)
    # A window that opens during the tokens has no prefill first: it lacks the set-up, and is no slower.
    times = np.diff(cuts)
    is_prefill[0] = events.provenance.sliced_from_ns is None and (
        not events.provenance.ends_early or bounds[0] > 0 or times[0] > 2 * np.median(times)
    )
    return np.where(is_prefill[:-1], "prefill", "token")
